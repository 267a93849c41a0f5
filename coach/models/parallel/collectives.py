"""Collectives that have a backward pass.

What follows a sum or a gather is computed alike on all ranks of the axis, so each of them has its whole gradient.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from coach.models.transfer import plain_tensor


class Axis(Protocol):
    """The ranks along one axis of the mesh that this process is among."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum."""

    def stack(self, tensor: Tensor) -> Tensor:
        """[size, ...] Every rank's `tensor`."""

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Rank r gets `sent[r]` rows of `tensor`, and gives `received[r]` rows of the result."""

    def send(self, tensor: Tensor, step: int) -> None:
        """To the next rank for a `step` of 1, and to the one before for -1. It does not wait for that rank."""

    def receive(self, tensor: Tensor, step: int) -> Tensor:
        """Fill `tensor` with what was sent in that direction."""


def part_of(length: int, rank: int, size: int) -> slice:
    """A rank's part of so many rows, as `torch.chunk` deals them."""
    rows = -(-length // size)
    return slice(min(length, rank * rows), min(length, (rank + 1) * rows))


def sum_gradients(x: Tensor, axis: Axis) -> Tensor:
    """`x`, which all ranks have and each uses for a part of the work."""
    return _SumGradients.apply(plain_tensor(x), axis) if x.requires_grad else x


def all_reduce(x: Tensor, axis: Axis, gradient_scale: int = 1) -> Tensor:
    """The sum of the ranks' `x`."""
    return _AllReduce.apply(plain_tensor(x), axis, gradient_scale)


def all_gather(x: Tensor, axis: Axis, gradient_scale: int = 1) -> Tensor:
    """[size, ...] The ranks' `x`."""
    return _AllGather.apply(plain_tensor(x), axis, gradient_scale)


def join_columns(x: Tensor, axis: Axis, width: int) -> Tensor:
    """[..., width] from each rank's `part_of` the last dimension."""
    padded = torch.nn.functional.pad(x, (0, -(-width // axis.size) - x.shape[-1]))
    return all_gather(padded, axis).movedim(0, -2).flatten(-2)[..., :width]


def all_to_all(x: Tensor, axis: Axis, sent: Sequence[int] = (), received: Sequence[int] = ()) -> Tensor:
    """As the axis's own. By default each rank gets one row."""
    return _AllToAll.apply(plain_tensor(x), axis, sent or [1] * axis.size, received or [1] * axis.size)


class _SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis) -> Tensor:
        ctx.axis = axis
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.axis.all_reduce(gradient.clone(memory_format=torch.contiguous_format)), None


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, gradient_scale: int) -> Tensor:
        ctx.scale = gradient_scale
        return axis.all_reduce(x.clone(memory_format=torch.contiguous_format))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient if ctx.scale == 1 else gradient * ctx.scale, None, None


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, gradient_scale: int) -> Tensor:
        ctx.rank, ctx.scale = axis.rank, gradient_scale
        return axis.stack(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient[ctx.rank] * ctx.scale, None, None


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: Axis, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        ctx.axis, ctx.sent, ctx.received = axis, sent, received
        return axis.all_to_all(x, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.axis.all_to_all(plain_tensor(gradient), ctx.received, ctx.sent), None, None, None
