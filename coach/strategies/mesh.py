"""The ranks as a `DeviceMesh`, and the collectives along one of its axes.

From the outside in, the axes are pipeline, data, context and tensor, so those that send most join neighbouring ranks.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from coach.config.strategy import Mesh
from coach.strategies.hardware import patient_threads

if TYPE_CHECKING:
    from coach.strategies.world import World

T = TypeVar("T")

_built: dict[tuple[dist.ProcessGroup | None, Mesh], dict[str, DeviceMesh]] = {}
"""Process groups are never freed, so a script's runs share them."""


def build_axes(shape: Mesh, device: torch.device, timeout: float) -> dict[str, DeviceMesh]:
    """A mesh of one dimension for `data` and for each other axis of more than one rank. A collective call.

    `replicas` are the data and context axes as one. A pipeline's `gradients` go back through a group of their own,
    since NCCL would make them wait for the states that go forward.
    """
    if (key := (dist.group.WORLD, shape)) not in _built:
        sizes = {"pipeline": shape.pipeline, "data": shape.data(dist.get_world_size())}
        sizes |= {"context": shape.context, "tensor": shape.tensor}
        names = tuple(name for name, size in sizes.items() if size > 1 or name == "data")
        with patient_threads():
            mesh = init_device_mesh(device.type, tuple(sizes[name] for name in names), mesh_dim_names=names)
            axes, ranks = {name: mesh[name] for name in names}, mesh.mesh.view(shape.pipeline, -1, shape.tensor)
            axes["replicas"] = _along(ranks, 1, device) if shape.context > 1 else axes["data"]
            _built[key] = axes | ({"gradients": _along(ranks, 0, device)} if shape.pipeline > 1 else {})
    for group in {axis.get_group() for axis in _built[key].values()} - {dist.group.WORLD}:
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=timeout), group)
    return _built[key]


def _along(ranks: Tensor, dimension: int, device: torch.device) -> DeviceMesh:
    group = dist.new_subgroups_by_enumeration(ranks.movedim(dimension, -1).flatten(0, 1).tolist())[0]
    return DeviceMesh.from_group(group, device.type)


@dataclass(eq=False)
class Axis:
    """The ranks along one axis that this process is among. `rank` and `size` count along that axis.

    In a world of size 1, such as rank 0's after the others were lost, every axis has size 1 and sends nothing.
    """

    world: "World"
    name: str
    _sending: dict[int, tuple[Any, Tensor]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        exists = self.world.size > 1 and self.name in self.world.axes
        self._world_ranks = dist.get_process_group_ranks(self.group) if exists else [self.world.rank]
        self.rank, self.size = self._world_ranks.index(self.world.rank), len(self._world_ranks)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    @property
    def is_last(self) -> bool:
        """Whether this is its last rank."""
        return self.rank == self.size - 1

    @property
    def mesh(self) -> DeviceMesh:
        """This axis as a mesh of one dimension, as FSDP and DTensor take it."""
        return self.world.axes[self.name]

    @property
    def group(self) -> dist.ProcessGroup:
        """The process group of these ranks."""
        return self.mesh.get_group()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over this axis."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def broadcast(self, tensor: Tensor, source: int) -> Tensor:
        """Replace `tensor` by that of the rank `source` of this axis."""
        if self.size > 1:
            dist.broadcast(tensor, self._world_ranks[source], self.group)
        return tensor

    def stack(self, tensor: Tensor) -> Tensor:
        """[size, ...] Every rank's `tensor`."""
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous(), self.group)
        return stacked

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Rank r gets `sent[r]` rows of `tensor`, and gives `received[r]` rows of the result."""
        result = tensor.new_empty(sum(received), *tensor.shape[1:])
        dist.all_to_all_single(result, tensor.contiguous(), list(received), list(sent), self.group)
        return result

    def send(self, tensor: Tensor, step: int) -> None:
        """To the next rank for a `step` of 1, and to the one before for -1. It waits only for the send before."""
        if earlier := self._sending.pop(step, None):
            earlier[0].wait()
        tensor = tensor.detach().contiguous()
        self._sending[step] = dist.isend(tensor, self._world_ranks[self.rank + step], self._group_for(step)), tensor

    def receive(self, tensor: Tensor, step: int) -> Tensor:
        """Fill `tensor` with what was sent in that direction."""
        dist.recv(tensor, self._world_ranks[self.rank - step], self._group_for(step))
        return tensor

    def connect(self) -> None:
        """Send once in each direction. NCCL sets a link up at its first use, and waits there for the other side."""
        for step in (1, -1):
            token = torch.zeros(1, device=self.world.device)
            if 0 <= self.rank - step < self.size:
                self.receive(token, step)
            if 0 <= self.rank + step < self.size:
                self.send(token, step)
                self._sending.pop(step)[0].wait()

    def _group_for(self, step: int) -> dist.ProcessGroup:
        return self.group if step > 0 else self.world.axes["gradients"].get_group()


@dataclass(frozen=True)
class Subgroup:
    """Some ranks, which exchange objects without the others."""

    rank: int
    size: int
    group: dist.ProcessGroup

    def all_gather(self, value: T) -> list[T]:
        """The `value` of each."""
        values = [value] * self.size
        dist.all_gather_object(values, value, self.group)
        return values
