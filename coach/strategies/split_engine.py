"""FSDP over a model that tensor or pipeline parallelism has split first."""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from coach.config.strategy import Mesh
from coach.models.compiling import compile_blocks
from coach.models.parallel import pipeline, tensor
from coach.models.parallel.collectives import join_columns, part_of
from coach.models.scorer import Scorer
from coach.strategies.engine import Shard
from coach.strategies.torch_engines import FSDPEngine


@dataclass(frozen=True)
class _Placement:
    """Where one weight lies."""

    stages: list[int]
    dimension: int | None
    """Along which the tensor axis splits it."""
    is_partial: bool
    """Whether the gradients of its whole copies on that axis add up. Otherwise they are the same."""


class SplitEngine(FSDPEngine):
    """A weight of another stage is empty here. Along an axis that `mesh` leaves at 1, all ranks do the same."""

    module: Scorer

    def __init__(self, module: Scorer, *args: Any, mesh: Mesh) -> None:
        self._mesh = mesh
        super().__init__(module, *args)

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        scorer, world, parameters = self.module, self.world, dict(self.module.named_parameters())
        dimensions, partial, stages = dict[nn.Parameter, int](), set[nn.Parameter](), None
        if self._mesh.tensor > 1:
            dimensions, partial = tensor.split_dimensions(scorer.model), tensor.partial_gradients(scorer.model)
            scorer.vocabulary = tensor.split_modules(scorer.model, world.tensor)
        self._sampling_copy = self._copy_without_weights()
        if self._mesh.pipeline > 1:
            stages, scorer.pipeline = pipeline.stages_of(scorer.model, scorer.head, world.pipeline.size), world.pipeline
            pipeline.keep_stage(scorer.model, world.pipeline)
            world.pipeline.connect()
        self._placements = {
            name: _Placement(stages[p] if stages else [world.pipeline.rank], dimensions.get(p), p in partial)
            for name, p in parameters.items()
        }
        for name, parameter in parameters.items():
            if self._adam and not (parameter.requires_grad or self._is_exact(parameter)):
                self._round_frozen(name, parameter.data)  # it keeps the whole original, which the export needs
            if not self._holds(name):
                parameter.data = torch.empty(0, dtype=self.dtype, device=world.device)
        super()._wrap(weights)

    def _holds(self, name: str) -> bool:
        return self.world.pipeline.rank in self._placements[name].stages

    def _block(self, name: str) -> tuple[slice, ...]:
        if (dimension := self._placements[name].dimension) is None:
            return ()
        own = part_of(self.shapes[name][dimension], self.world.tensor.rank, self.world.tensor.size)
        return (*[slice(None)] * dimension, own)

    def _local_shape(self, name: str) -> torch.Size:
        return torch.empty(self.shapes[name], device="meta")[self._block(name)].shape

    def _on_device(self, name: str, weight: nn.Parameter) -> Tensor:
        own = weight.data[self._block(name)].to(self.world.device)
        return own.to(torch.float32 if weight.requires_grad else self.dtype, copy=True).contiguous()

    def _shard(self, name: str) -> Shard:
        shard, placement, block = super()._shard(name), self._placements[name], self._block(name)
        copied = (self.world.tensor.rank and not block) or self.world.pipeline.rank != placement.stages[0]
        if len(block) == 1:  # whole rows are one interval, which is saved without gathering
            return replace(
                shard, offset=shard.offset + block[0].start * self.shapes[name][1:].numel(), duplicate=copied
            )
        return replace(shard, block=block, duplicate=bool(copied))

    def gradients(self) -> dict[str, Tensor]:
        """Copies of a weight get the mean of their gradients, which also keeps rounding from parting them.

        A second call changes nothing, even after further micro-batches. A sum would count the earlier ones again.
        """
        gradients, places = super().gradients(), self._placements
        if whole := [gradient for name, gradient in gradients.items() if places[name].dimension is None]:
            self._average(whole, self.world.tensor, self.world.tensor.size)
        for name in (name for name in self.trained if len(places[name].stages) > 1):
            # A stage between the two joins in with zeros.
            size = part_of(self._local_shape(name)[0], self.world.replicas.rank, self.world.replicas.size)
            zeros = torch.zeros(
                (size.stop - size.start) * self._local_shape(name)[1:].numel(), device=self.master_device
            )
            self._average([gradients.setdefault(name, zeros) if self._holds(name) else zeros], self.world.pipeline, 2)
        copies = {n: len(places[n].stages) * (self._mesh.tensor if places[n].is_partial else 1) for n in gradients}
        return {name: own if copies[name] == 1 else own * copies[name] for name, own in gradients.items()}

    def _average(self, gradients: list[Tensor], axis: Any, copies: int) -> None:
        if axis.size > 1:
            means = axis.all_reduce(torch.cat(gradients).to(self.world.device)).div_(copies).to(self.master_device)
            torch._foreach_copy_(gradients, means.split([len(gradient) for gradient in gradients]))

    def working_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in self._slices(names):
            if (dimension := self._placements[name].dimension) is not None:
                width = self.shapes[name][dimension]
                weight = join_columns(weight.movedim(dimension, -1), self.world.tensor, width).movedim(-1, dimension)
            yield name, weight.contiguous()

    def _slices(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """The working weights of all stages, each as this rank's slice along the tensor axis."""
        for name in (name for name in self._parameters if name in names):
            if self._holds(name):
                [(_, weight)] = super().working_weights([name])
            else:
                weight = torch.empty(self._local_shape(name), dtype=self.dtype, device=self.world.device)
            first = self._placements[name].stages[0]
            yield name, self.world.pipeline.broadcast(weight, first) if self._mesh.pipeline > 1 else weight

    def compile(self) -> None:
        super().compile()
        if self.world.device.type != "cpu":
            compile_blocks(self._sampling_copy)

    def gathered(self, whole: bool = False) -> AbstractContextManager[Any]:
        if whole or self._mesh.tensor == 1:
            return super().gathered()
        shapes = {name: self._local_shape(name) for name in self.shapes}
        return self._filled(self._sampling_copy, shapes, self._slices(shapes))

    def _split_weights(self) -> Collection[str]:
        return self.shapes.keys()

    def _write_frozen(self, name: str, parameter: nn.Parameter, value: Tensor) -> None:
        if self._holds(name):
            super()._write_frozen(name, parameter, value)
