"""Many small tensors in one kernel launch, in bounded memory."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import torch
from torch import Tensor

K = TypeVar("K")

_DEVICE_VALUES, _HOST_VALUES = 2**24, 2**16
"""The values in a batch. A GPU then spends longer on a kernel than on its launch, and a CPU stays in its cache."""


def batches(tensors: Mapping[K, Tensor]) -> Iterator[list[K]]:
    """The keys of `tensors`, in order and in batches of a bounded size. A larger tensor is a batch of its own."""
    batch, values = list[K](), 0
    for key, tensor in tensors.items():
        if batch and values + tensor.numel() > (_HOST_VALUES if tensor.is_cpu else _DEVICE_VALUES):
            yield batch
            batch, values = [], 0
        batch.append(key)
        values += tensor.numel()
    if batch:
        yield batch


def converted(tensors: Sequence[Tensor], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    """`tensors` on `device` and in `dtype`. They are copied only if need be."""
    moved = [tensor.to(device) for tensor in tensors]
    if all(tensor.dtype == dtype for tensor in moved):
        return moved
    results = [torch.empty_like(tensor, dtype=dtype) for tensor in moved]
    torch._foreach_copy_(results, moved)
    return results
