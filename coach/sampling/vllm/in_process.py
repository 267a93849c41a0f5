"""vLLM inside the ranks. It holds the GPU's memory only while it samples."""

import gc
import os
import random
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any, get_args
from unittest import mock
from weakref import WeakSet

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from coach.config.rollouts import SamplingConfig
from coach.errors import CoachError
from coach.models import Actor, export
from coach.models.sizes import cache_values
from coach.runs import files
from coach.sampling.actor_sampler import default_cache_tokens
from coach.sampling.rows import BURST
from coach.sampling.sampler import Request, Response
from coach.sampling.vllm import weights
from coach.sampling.vllm.base import Probe, VLLMSampler
from coach.strategies import signals
from coach.strategies.hardware import DTYPES
from coach.strategies.prepared import PreparedModel, dtype_of, unwrap
from coach.strategies.world import World

_DEFAULT_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "VLLM_LOGGING_LEVEL": "WARNING"}
_SPARE_TOKENS = 1024
"""vLLM keeps a page of its cache to itself, and rounds a row up to whole pages."""


def check_installed() -> None:
    """Refuse a run that needs vLLM in this process, where there is none."""
    if find_spec("vllm") is None:
        raise CoachError("sampler vllm needs vLLM: install coach's extra `vllm`, or give a server with --sampler_url")


class InProcessVLLM(VLLMSampler):
    """The engine is built at its first use, with no weights but those that it is sent.

    The ranks of a tensor-parallel engine must make the same calls, which `PooledSampler` sees to.
    """

    def __init__(
        self,
        actor: Actor | PreparedModel,
        tokenizer: PreTrainedTokenizerBase | None,
        config: SamplingConfig,
        world: World,
        sleeps: bool = True,
    ) -> None:
        super().__init__(actor, config, world)
        check_installed()
        self._tokenizer, self._sleeps = tokenizer if hasattr(tokenizer, "save_pretrained") else None, sleeps
        self._llm: Any = None
        self._adapter: Any = None
        self._numbers, self._open = count(1), dict[str, Request]()
        self._base_of = WeakSet[Any]()
        """The actor whose weights under LoRA the engine has, if any."""

    @contextmanager
    def sampling(self, config: SamplingConfig, multi_turn: bool = False) -> Iterator[None]:
        self.config = config
        if self._world.device.type == "cuda":
            torch.cuda.empty_cache()  # vLLM cannot use what torch keeps for later
        if self._llm is None:
            self._build()
        try:
            if not self._label:
                self._load()
            elif self._sleeps:
                self._llm.wake_up()
            yield
        finally:
            self._llm.llm_engine.abort_request(list(self._open))
            self._open, self.running = {}, 0
            if self._sleeps:  # level 1 keeps the weights in the host's memory, and level 2 drops them
                self._llm.sleep(level=1 if self._adapter else 2)
                self._label = self._label if self._adapter else ""

    def submit(self, request: Request) -> None:
        self._submit(request, self.config)

    @signals.postponed()
    def collect(self) -> list[Response]:
        """Step until a response ends, or for a short while."""
        responses: list[Response] = []
        for _ in range(BURST):
            if responses or not self._open:
                break
            for output in filter(lambda output: output.finished, self._llm.llm_engine.step()):
                [drawn] = output.outputs
                log_probs = [options[id].logprob for id, options in zip(drawn.token_ids, drawn.logprobs, strict=True)]
                request = self._open.pop(output.request_id)
                responses.append(self._response(request, drawn.token_ids, log_probs, drawn.finish_reason))
        self.running = len(self._open)
        return responses

    def close(self) -> None:
        if llm := self._llm:
            self._llm, self._adapter, self._label = None, None, ""
            self._base_of.clear()
            with self._closing:
                llm.llm_engine.model_executor.shutdown()
            del llm
            gc.collect()

    @signals.postponed()
    def _submit(self, request: Request, config: SamplingConfig) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        if (length := len(request.prompt) + request.max_new_tokens) > self._position_limit():
            raise CoachError(
                f"a row may grow to {length:,} tokens, and vLLM's cache holds {self._position_limit():,}: raise "
                "cache_tokens, or lower max_length"
            )
        options = {"detokenize": bool(request.stop_strings), "output_kind": RequestOutputKind.FINAL_ONLY}
        parameters = SamplingParams(**self._parameters(request, config), **options)
        prompt = {"type": "token", "prompt_token_ids": list(request.prompt), "cache_salt": self._label}
        self._llm.llm_engine.add_request(name := str(next(self._numbers)), prompt, parameters, None, self._adapter)
        self._open[name] = request

    def _probe(self, requests: Sequence[Request], config: SamplingConfig) -> list[Probe]:
        responses: list[Response] = []
        for request in requests:
            self._submit(request, config)
        while self._open:
            responses += self.collect()
        return [Probe(f"vLLM on rank {self._world.rank}", responses)]

    def _position_limit(self) -> int:
        return self._llm.model_config.max_model_len

    def _send_weights(self) -> None:
        from vllm.lora.request import LoRARequest

        llm, actor = self._llm, self._actor
        adapts = bool(llm.llm_engine.vllm_config.lora_config and weights.adapter_rank(actor))
        if self._sleeps:  # the cache wakes last, so that gathering has its room
            llm.wake_up(["weights"])
        if not (adapts and actor in self._base_of):
            self._base_of = WeakSet([actor] * adapts)
            llm.start_weight_update()
            for part in weights.checkpoint_parts(actor, merged=not adapts):
                llm.update_weights({"update_info": {"weights": part.items()}})
            llm.finish_weight_update()
        if self._adapter:
            llm.llm_engine.remove_lora(self._adapter.lora_int_id)
            files.remove(Path(self._adapter.lora_path))
            self._adapter = None
        if adapts:
            assert isinstance(actor, PreparedModel)
            weights.write_adapter(folder := self._folder / self._label, actor, weights.adapter_tensors(actor))
            self._adapter = LoRARequest(self._label, next(self._numbers), str(folder))
        if self._sleeps:
            llm.wake_up()
        llm.reset_prefix_cache()

    def _build(self) -> None:
        """A collective call, since vLLM makes process groups."""
        world, module, dtype = self._world, unwrap(self._actor), dtype_of(self._actor)
        self._closing = ExitStack()
        self._folder = Path(self._closing.enter_context(tempfile.TemporaryDirectory(prefix="coach-vllm-")))
        precision: Any = next(name for name in DTYPES if DTYPES[name] == dtype)
        export.write_rest(self._folder, module, self._tokenizer, precision)
        with _process_kept_as_it_is(world):
            import vllm

            try:
                self._llm = vllm.LLM(str(self._folder), **self._arguments() | self.config.sampler_args)
            except (TypeError, ValueError, NotImplementedError) as error:
                raise CoachError(f"vLLM cannot be built for this model, or with these sampler_args: {error}") from error
        # Once the engine is collected, this would destroy the process group that training uses.
        self._llm.llm_engine.engine_core._finalizer.detach()
        self._llm.init_weight_transfer_engine({"init_info": {}})
        self._engine_is_half = self._llm.model_config.dtype != torch.float32
        if self._sleeps:
            self._llm.sleep(level=2)

    def _arguments(self) -> dict[str, Any]:
        from vllm.config.lora import MaxLoRARanks

        actor, module, dtype, config = self._actor, unwrap(self._actor), dtype_of(self._actor), self.config
        shapes = actor.engine.shapes.values() if isinstance(actor, PreparedModel) else module.parameters()
        share = dtype.itemsize * sum(shape.numel() for shape in shapes) // config.sampler_tensor_parallel
        tokens = min(self._world.all_gather(config.cache_tokens or default_cache_tokens(actor, taken=share)))
        key_heads = getattr(module.model.config.get_text_config(), "num_key_value_heads", None) or 1
        limits = [actor.position_limit, config.max_length, tokens * min(config.sampler_tensor_parallel, key_heads)]
        arguments = {
            "dtype": dtype,
            "load_format": "dummy",
            "skip_tokenizer_init": self._tokenizer is None,
            "trust_remote_code": bool(getattr(config, "trust_remote_code", False)),
            "generation_config": "vllm",
            "logprobs_mode": "processed_logprobs",
            "distributed_executor_backend": "external_launcher",
            "tensor_parallel_size": config.sampler_tensor_parallel,
            "weight_transfer_config": {"backend": "inproc"},
            "max_model_len": max(min(filter(None, limits)), min(64, actor.position_limit or 64)),
            "kv_cache_memory_bytes": (tokens + _SPARE_TOKENS) * dtype.itemsize * cache_values(module.model),
            "seed": 0,
        }
        if self._world.device.type == "cuda":  # vLLM refuses to start with less than that share free
            free, total = torch.cuda.mem_get_info()
            arguments |= {"enable_sleep_mode": self._sleeps, "gpu_memory_utilization": 0.9 * free / total}
        if (rank := weights.adapter_rank(actor)) and config.sampler_args.get("enable_lora", True):
            largest = next((size for size in get_args(MaxLoRARanks) if size >= rank), rank)
            arguments |= {"enable_lora": True, "max_lora_rank": largest}
        return arguments


@contextmanager
def _process_kept_as_it_is(world: World) -> Iterator[None]:
    """Building an engine seeds every generator, freezes the heap, and changes the environment and torch's settings.

    It also needs a process group.
    """
    precision, threads = torch.get_float32_matmul_precision(), torch.get_num_threads()
    for name, value in _DEFAULT_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_FLOAT32_MATMUL_PRECISION": precision}
    launch = {"RANK": str(World.default_group_rank()), "LOCAL_RANK": str(world.device.index or 0)}
    with ExitStack() as restore:
        restore.callback(gc.unfreeze)
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        restore.callback(torch.set_float32_matmul_precision, precision)
        restore.callback(torch.set_num_threads, threads)
        restore.enter_context(mock.patch.object(torch, "set_num_threads", torch.set_num_threads))  # it may replace that
        restore.enter_context(mock.patch.dict(os.environ, launch))
        restore.enter_context(torch.random.fork_rng([world.device] * (world.device.type == "cuda")))
        yield
