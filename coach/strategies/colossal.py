"""The engines on ColossalAI: Gemini (ZeRO-3), and ZeRO-2."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from coach.models.sizes import Sizes
from coach.models.transfer import copy_to
from coach.strategies import colossal_compat as compat
from coach.strategies.engine import HOST, Engine, Shard

if TYPE_CHECKING:
    from colossalai.zero.gemini.chunk import Chunk

_CHUNK_VALUES = 2**25
"""How far Gemini searches for a chunk size, and so about the size of a large model's chunks."""


class _ColossalEngine(Engine):
    """Removes ColossalAI's gradient hooks when it is deleted: they form a cycle that Python cannot collect."""

    compiles_layers = False

    _hooks: Collection[tuple[dict[int, Any], int]] = ()

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        foreign_hooks = {key for p in module.parameters() for key in p._backward_hooks or ()}
        super().__init__(module, *args, **kwargs)
        tables = [p._backward_hooks for p in module.parameters() if p._backward_hooks]
        self._hooks = [(table, key) for table in tables for key in table if key not in foreign_hooks]

    def __del__(self) -> None:
        for table, key in self._hooks:
            table.pop(key, None)


class GeminiEngine(_ColossalEngine):
    """Parameters, gradients and optimizer state are split in chunks, which are gathered as operations need them."""

    splits_weights = needs_half_precision = True

    @classmethod
    def buffer_bytes(cls, sizes: Sizes, itemsize: int) -> float:
        chunk = min(sizes.trained, max(_CHUNK_VALUES, sizes.trained / sizes.total * sizes.largest))
        return 6 * itemsize * chunk

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        if self._adam is None:  # Gemini splits only what wants a gradient
            self.module.requires_grad_(True)
        self._place_frozen()
        zero = compat.load(self.world.device)
        buffers = [(buffer, buffer.data) for buffer in self.module.buffers()]
        # Gemini does not shard frozen parameters, but would size its chunks by them.
        zero.GeminiDDP.set_params_to_ignore(p for p in self.module.parameters() if not p.requires_grad)
        search_range = min(sum(p.numel() for p in self.module.parameters() if p.requires_grad) // 8, _CHUNK_VALUES)
        self.gemini = zero.GeminiDDP(
            self.module,
            zero_group=self.world.replicas.group,
            chunk_init_device=self.world.device,
            mixed_precision=self.dtype,
            master_weights=self._adam is not None,
            offload_optim_frac=float(self.offload),
            offload_param_frac=float(self.offload),
            enable_gradient_accumulation=True,  # without it a second micro-batch overwrites the weights
            min_chunk_size_m=0,  # a model below this size stays gathered, and then accumulates wrongly
            search_range_m=search_range / 2**20,
            hidden_dim=max(1, search_range // 1024),  # the step of the search for a chunk size
            **compat.gemini_options(),
        )
        for buffer, data in buffers:  # Gemini rounded them
            buffer.data = data
        # Gemini's own list is a set, whose order differs between ranks.
        self._chunks = self.gemini.chunk_manager.get_chunks(self.gemini.fp16_params)
        if self.offload and self.world.device == HOST:
            compat.offload_on_cpu(self.gemini)
        if self._adam is None:
            self.module.requires_grad_(False)
            return
        self._optimizer = zero.GeminiOptimizer(self.adam, self.gemini)
        self._optimizer.mix_precision_mixin = compat.without_scaling()
        self.set_masters(weights)  # Gemini made them from the rounded weights

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self._adam is not None:
            return self.gemini(*args, **kwargs)
        try:
            self.module.requires_grad_(True)  # or Gemini's hooks gather nothing
            with torch.no_grad():
                return self.gemini(*args, **kwargs)
        finally:
            self.module.requires_grad_(False)

    def backward(self, loss: Tensor) -> None:
        self._optimizer.backward(loss)

    def _locations(self) -> Iterator[tuple[str, int, Tensor, "Chunk", slice]]:
        """For each shard: its name, its offset, its key in the optimizer, its chunk, and its span in that chunk."""
        for index, key in self._optimizer.id_to_fake_params.items() if self._adam else ():
            start, offset, size = map(int, self._optimizer.get_offsets(index))
            name = self.gemini.param2name[self._optimizer.id_to_real_params[index]]
            yield name, offset, key, self._optimizer.param_to_chunk16[key], slice(start, start + size)

    def shards(self) -> list[Shard]:
        return [
            Shard(name, at, chunk.paired_chunk.payload[span], key) for name, at, key, chunk, span in self._locations()
        ]

    def gradients(self) -> dict[str, Tensor]:
        return {name: chunk.grad_chunk.payload[span] for name, _, _, chunk, span in self._locations()}

    def step(self) -> None:
        self._optimizer.step()

    def zero_grad(self) -> None:
        compat.accumulation_owner(self.gemini).accumulating_grads = False
        for chunk in self._chunks:  # Gemini would keep the old gradients through sampling and export
            if chunk.grad_chunk is not None:
                chunk.grad_chunk.cuda_shard = chunk.grad_chunk.cpu_shard = None

    def publish(self) -> None:
        for chunk in self._chunks if self._adam else ():
            chunk.optim_update()

    def working_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        yield from super().working_weights(set(names).difference(self._split_weights()))
        for chunk in self._chunks:
            if wanted := [p for p in chunk.get_tensors() if self.gemini.param2name[p] in names]:
                with self._gathered_chunk(chunk):
                    weights = [(self.gemini.param2name[p], p.data.clone()) for p in wanted]
                yield from weights

    def _split_weights(self) -> Collection[str]:
        return [self.gemini.param2name[parameter] for parameter in self.gemini.fp16_params]

    def _write_frozen(self, name: str, parameter: nn.Parameter, value: Tensor) -> None:
        if self._adam is not None:
            super()._write_frozen(name, parameter, value)
            return
        with self._gathered_chunk(self.gemini.chunk_manager.get_chunk(parameter)):
            parameter.data.copy_(value)

    @contextmanager
    def _gathered_chunk(self, chunk: "Chunk") -> Iterator[None]:
        self.gemini.chunk_manager.access_chunk(chunk)
        yield
        self.gemini.chunk_manager.release_chunk(chunk)
        if self.offload:
            self.gemini.chunk_manager.move_chunk(chunk, HOST)


class Zero2Engine(_ColossalEngine):
    """Whole working weights on every rank; gradients, masters and optimizer state are split.

    It uses `Engine.step`, since ZeRO's own step would first widen all gradients to fp32.
    """

    @classmethod
    def buffer_bytes(cls, sizes: Sizes, itemsize: int) -> float:
        return 5 * itemsize * (sizes.trained / sizes.total) * sizes.largest

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        self._place_frozen()
        self._parameters = {name: p for name, p in self.module.named_parameters() if name in weights}
        for parameter in self._parameters.values():
            parameter.data = copy_to(parameter.data, self.world.device, self.dtype)
        self.zero = compat.load(self.world.device).LowLevelZeroOptimizer(
            self.adam,
            dp_process_group=self.world.replicas.group,
            partition_grad=True,
            cpu_offload=self.offload,
            overlap_communication=self.world.device.type == "cuda" and self.world.replicas.size > 1,  # on a CUDA stream
            reduce_bucket_size=12 * 2**20,
        )
        self.zero.mixed_precision_mixin = None  # coach scales the loss
        for shard in self.shards():  # ZeRO made the masters from the rounded weights
            shard.master.copy_(shard.of(weights[shard.name]).to(shard.master.device))

    def backward(self, loss: Tensor) -> None:
        self.zero.backward(loss)

    def shards(self) -> list[Shard]:
        masters, shards = self.zero.get_working_to_master_map(), []
        for name, parameter in self._parameters.items():
            padded = masters[id(parameter)]
            offset = min(self.world.replicas.rank * len(padded), parameter.numel())
            shards.append(Shard(name, offset, padded[: parameter.numel() - offset], key=padded))
        return shards

    def gradients(self) -> dict[str, Tensor]:
        groups = compat.gradient_store(self.zero)._grads_of_params.values()
        held = {parameter: parts[0] for group in groups for parameter, parts in group.items()}
        ids = {name: id(parameter) for name, parameter in self._parameters.items()}
        return {s.name: held[ids[s.name]][: len(s.master)] for s in self.shards() if ids[s.name] in held}

    def zero_grad(self) -> None:
        compat.gradient_store(self.zero).reset_all_gradients()

    @torch.no_grad()
    def publish(self) -> None:
        for shard in self.shards():
            rounded, working = shard.key.to(self.world.device).to(self.dtype), self._parameters[shard.name]
            whole = rounded.new_empty(len(rounded) * self.world.replicas.size)
            dist.all_gather(list(whole.chunk(self.world.replicas.size)), rounded, self.world.replicas.group)
            working.view(-1).copy_(whole[: working.numel()])
