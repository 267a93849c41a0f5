"""Getting a tensor ready to compute with: onto the device, and out of an engine's wrapping.

An engine may wrap parameters in a tensor subclass, and free their storage after each operation or after the model's
forward. ColossalAI's Gemini does both. `plain_tensor` and `materialize` are all that the models need for any such
engine, and they do nothing to ordinary tensors.
"""

import ctypes
import mmap
import os
from typing import Any

import torch
from torch import Tensor, nn

_HUGE_PAGE = 2**21


def compute_device() -> torch.device:
    """This process's GPU if it has one, also before a strategy has selected it, and otherwise the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return torch.device("cuda", index % torch.cuda.device_count())


def copy_to(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A copy of `weight` that is converted on `device`. One call of `to` would convert it on the host."""
    if device.type == "cpu":
        return _in_huge_pages(torch.empty_like(weight, dtype=dtype, device=device)).copy_(weight)
    moved = weight.to(device)
    return moved.to(dtype, copy=moved is weight)


def _in_huge_pages(tensor: Tensor) -> Tensor:
    """Ask Linux for huge pages under a new tensor. Faults on small ones take longer than filling them does."""
    if hasattr(mmap, "MADV_HUGEPAGE") and tensor.nbytes >= _HUGE_PAGE:
        before = tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() - before), ctypes.c_size_t(tensor.nbytes + before)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


def to_device(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """`values`, a list, array or tensor, on `device`. `torch.tensor(values, device=...)` would wait for the GPU."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)


def plain_tensor(tensor: Tensor) -> Tensor:
    """`tensor` without an engine's subclass, which would spread to every result and may drop in-place operations."""
    return tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)


def materialize(parameter: Tensor, copy: bool = False) -> Tensor:
    """`parameter` as a tensor that several operations can read. Gradients flow back to it.

    A wrapped parameter is read once, into a copy. With `copy` any parameter is, so that it outlives the forward.
    """
    return parameter if type(parameter) is nn.Parameter and not copy else plain_tensor(parameter.clone())
