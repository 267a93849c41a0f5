"""Stock `vllm serve` servers as a sampler. Every rank sends its own requests, and rank 0 the weights."""

import tempfile
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor

from coach.config.rollouts import SamplingConfig
from coach.errors import CoachError
from coach.models import Actor
from coach.runs import files
from coach.sampling.sampler import Request, Response
from coach.sampling.vllm import weights
from coach.sampling.vllm.base import LABEL, Probe, VLLMSampler
from coach.sampling.vllm.client import Client, NotFound, ServerInfo, Unavailable, with_retries
from coach.strategies import model_files, network
from coach.strategies.prepared import PreparedModel, unwrap
from coach.strategies.signals import abandonable
from coach.strategies.world import World
from coach.threads import DaemonExecutor
from coach.watchdog import Wait

T = TypeVar("T")

_IN_FLIGHT = 512
"""The most requests that a rank has open. Each takes a thread and a socket."""
_POLL_SECONDS = 0.5


class VLLMServers(VLLMSampler):
    """A prompt's samples and an episode's turns go to one server, whose prefix cache has their start."""

    remote = True

    def __init__(self, actor: Actor | PreparedModel, config: SamplingConfig, world: World) -> None:
        super().__init__(actor, config, world)
        self._clients = [Client(url, config.sampler_timeout) for url in config.sampler_url]
        self._infos: dict[Client, ServerInfo] = {}
        self._threads, self._cancelled = DaemonExecutor(), threading.Event()
        self._queued, self._open = deque[Request](), set[futures.Future[Response]]()
        self._adapter, self._has_base = "", False
        self._nccl: Any = None
        self._parent = config.sampler_dir or getattr(config, "output", None)
        self._folder: Path | None = None

    def update_weights(self, actor: PreparedModel, version: int) -> None:
        super().update_weights(actor, version)
        self._load()  # now, since the requests may come from a thread, which makes no collective call

    @contextmanager
    def sampling(self, config: SamplingConfig, multi_turn: bool = False) -> Iterator[None]:
        if not self._label:
            self._load()
        self.config, self._cancelled = config, threading.Event()
        try:
            with Wait(str(self._clients[0]) if len(self._clients) == 1 else "the vLLM servers"):
                yield
        finally:
            self._abandon()
            self._queued, self._open, self.running = deque(), set(), 0

    def submit(self, request: Request) -> None:
        self._queued.append(request)
        self._send_queued()

    def collect(self) -> list[Response]:
        done, self._open = futures.wait(self._open, _POLL_SECONDS, futures.FIRST_COMPLETED)
        if self._cancelled.is_set():
            raise CoachError("the sampler was closed")
        responses = [future.result() for future in done]
        self._send_queued()
        return responses

    def close(self) -> None:
        """It talks to no other rank, and waits for no server that is down."""
        self._abandon()
        self._threads.shutdown()
        if self._folder:
            files.remove(self._folder)
        self._folder, self._label = None, ""

    def _abandon(self) -> None:
        self._cancelled.set()
        for client in self._clients:
            client.abandon()

    def _send_queued(self) -> None:
        while self._queued and len(self._open) < _IN_FLIGHT:
            self._open.add(self._threads.submit(self._with_retries, self._queued.popleft(), self._cancelled))
        self.running = len(self._open)

    def _with_retries(self, request: Request, cancelled: threading.Event) -> Response:
        """A retry goes to the next server."""
        clients, first = self._clients, request.id // self.config.num_samples + self._world.rank
        return with_retries(lambda n: self._draw(clients[(first + n) % len(clients)], request, self.config), cancelled)

    def _draw(self, client: Client, request: Request, config: SamplingConfig) -> Response:
        info, restarted = self._infos[client], f"{client} has lost the weights of step {self._version}"
        restarted += ", since it was restarted or another run uses it. A resume sends them again"
        if (length := len(request.prompt) + request.max_new_tokens) > info.max_model_len:
            raise CoachError(
                f"a row may grow to {length:,} tokens, and {client} takes {info.max_model_len:,}: raise its "
                "--max-model-len, or lower max_length"
            )
        body: dict[str, Any] = {
            "model": self._adapter or info.model,
            "prompt": list(request.prompt),
            "cache_salt": self._label,
        }
        body |= {"return_token_ids": True, "return_weight_versions": True, **self._parameters(request, config)}
        try:
            [choice] = client.call("/v1/completions", body)["choices"]
        except NotFound:
            raise CoachError(restarted) from None
        if choice["finish_reason"] not in ("stop", "length"):
            raise Unavailable(f"{client} has ended a request with {choice['finish_reason']!r}")
        if not self._adapter and {span["version"] for span in choice["weight_versions"]} != {self._label}:
            raise CoachError(restarted)
        log_probs = choice["logprobs"]["token_logprobs"]
        return self._response(request, choice["token_ids"], log_probs, choice["finish_reason"])

    def _probe(self, requests: Sequence[Request], config: SamplingConfig) -> list[Probe]:
        def probe(client: Client) -> Probe:
            drawn = [with_retries(lambda _, one=one: self._draw(client, one, config)) for one in requests]  # type: ignore[misc]
            return Probe(str(client), drawn)

        return self._on_all(probe) if self._world.rank == 0 else []

    def _position_limit(self) -> int:
        return min(super()._position_limit(), *(info.max_model_len for info in self._infos.values()))

    # Weights.

    def _send_weights(self) -> None:
        world, actor = self._world, self._actor
        if not self._infos:
            self._connect()
        rank = weights.adapter_rank(actor)
        adapts = bool(rank) and all(info.max_lora_rank >= rank for info in self._infos.values())
        if not (adapts and self._has_base):  # no probe could tell a base from one that was tuned a little
            self._has_base = False
            self._send_whole(weights.checkpoint_parts(actor, merged=not adapts))
            self._has_base = adapts
        if adapts:
            assert isinstance(actor, PreparedModel)
            tensors = weights.adapter_tensors(actor)
            world.once(lambda: self._send_adapter(actor, tensors))
        self._adapter = self._label if adapts else ""

    def _connect(self) -> None:
        model = unwrap(self._actor).model
        infos = self._world.once(lambda: self._on_all(lambda client: client.describe(model)))
        self._infos = dict(zip(self._clients, infos, strict=True))
        self._engine_is_half = any(info.is_half for info in infos)
        if (rank := weights.adapter_rank(self._actor)) > min(info.max_lora_rank for info in infos):
            self._world.warn(
                "vLLM gets whole merged weights at every step. For the adapter alone, start it with "
                f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and a --max-lora-rank of at least {rank}"
            )

    def _send_whole(self, parts: Iterator[dict[str, Tensor]]) -> None:
        world = self._world
        if all(info.takes_nccl for info in self._infos.values()):
            world.once(self._join_nccl)
            world.once(lambda: self._tell_all({"/pause?mode=wait": {}, "/start_weight_update": {}}))
            for part in parts:
                world.once(lambda: self._broadcast(part))  # noqa: B023
            calls: dict[str, Mapping[str, Any]] = {"/finish_weight_update": {}}
        else:
            folder = world.once(self._version_folder)
            for number, part in enumerate(parts):
                world.once(lambda: model_files.write_tensors(folder / f"model-{number:05}.safetensors", part))  # noqa: B023
            reload = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
            calls = {"/pause?mode=wait": {}, "/collective_rpc": reload}
        calls |= {"/update_weight_version": {"new_version": self._label}, "/resume": {}}
        world.once(lambda: self._tell_all(calls))

    def _send_adapter(self, actor: PreparedModel, tensors: dict[str, Tensor]) -> None:
        def replace(client: Client) -> None:
            client.patiently("/resume", {})  # a run may have been killed while the server was paused
            for model in client.patiently("/v1/models")["data"]:
                if model["id"].startswith(LABEL) and model.get("parent"):
                    client.patiently("/v1/unload_lora_adapter", {"lora_name": model["id"]})
            load = {"lora_name": self._label, "lora_path": str(folder), "load_inplace": True}
            client.patiently("/v1/load_lora_adapter", load)

        weights.write_adapter(folder := self._version_folder(), actor, tensors)
        with self._reading_files():
            self._on_all(replace)

    def _tell_all(self, calls: Mapping[str, Mapping[str, Any]]) -> None:
        with self._reading_files():
            self._on_all(lambda client: [client.patiently(route, body) for route, body in calls.items()])

    @contextmanager
    def _reading_files(self) -> Iterator[None]:
        try:
            yield
        except CoachError as error:
            if not self._folder or str(self._folder) not in str(error):
                raise
            raise CoachError(f"{error}\nThe server must see the files there: give a shared sampler_dir") from None

    def _version_folder(self) -> Path:
        """A new folder in place of the last. In a run folder the next start removes what a kill has left."""
        if self._folder:
            files.remove(self._folder)
        self._folder = files.staging_path(Path(self._parent or tempfile.gettempdir(), self._label).absolute())
        with files.writing(self._folder):
            self._folder.mkdir(parents=True)
        return self._folder

    def _join_nccl(self) -> None:
        """One group of rank 0 and the workers of all servers."""
        if self._nccl is not None:
            return
        try:
            from vllm.distributed.weight_transfer.nccl_common import trainer_init
        except ImportError:
            raise CoachError("the server takes its weights over NCCL, which needs coach's extra `vllm`") from None
        for client in self._clients:
            with suppress(CoachError):  # it fails, unless an earlier run was killed within an update
                client.call("/finish_weight_update", {})
        sizes = self._on_all(lambda client: client.patiently("/get_world_size")["world_size"])
        address, port = network.free_address_toward(str(self._clients[0].address.hostname))
        group = {"master_address": address, "master_port": port, "world_size": 1 + sum(sizes)}
        infos = ({"init_info": group | {"rank_offset": 1 + sum(sizes[:number])}} for number in range(len(sizes)))
        self._nccl = self._meeting("/init_weight_transfer_engine", list(infos), lambda: trainer_init(group))

    def _broadcast(self, part: dict[str, Tensor]) -> None:
        def send() -> None:
            for weight in part.values():
                self._nccl.broadcast(weight.to(self._world.device).contiguous(), src=0)
            synchronize()

        def synchronize() -> None:
            if self._world.device.type == "cuda":
                torch.cuda.synchronize()

        synchronize()  # the thread sends on a stream of its own, which does not wait for the gathering
        dtypes = [str(weight.dtype).removeprefix("torch.") for weight in part.values()]
        info = {"names": list(part), "dtype_names": dtypes, "shapes": [list(w.shape) for w in part.values()]}
        self._meeting("/update_weights", [{"update_info": info}] * len(self._clients), send)

    def _meeting(self, route: str, bodies: Sequence[Mapping[str, Any]], own_part: Callable[[], T]) -> T:
        """Calls in which the servers wait for `own_part`. That runs in a thread, since it hangs if one has failed."""

        def on_device() -> T:
            with torch.accelerator.device_index(self._world.device.index):
                return own_part()

        own, by_client = self._threads.submit(on_device), dict(zip(self._clients, bodies, strict=True))
        self._on_all(lambda client: client.call(route, by_client[client]), own)
        return own.result()

    @abandonable()
    def _on_all(self, work: Callable[[Client], T], *others: futures.Future[Any]) -> list[T]:
        """`work` for all servers at once. The first error, also of the `others`, is raised without waiting."""
        calls = [self._threads.submit(work, client) for client in self._clients]
        with Wait("vLLM's new weights"):
            for call in futures.as_completed([*calls, *others]):
                call.result()
        return [call.result() for call in calls]
