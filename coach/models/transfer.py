"""Getting a tensor ready to compute with: onto the device, and out of an engine's wrapping.

An engine may wrap parameters in a tensor subclass, and free their storage after each operation or after the model's
forward. ColossalAI's Gemini does both. `plain_tensor` and `materialize` are all that the models need for any such
engine, and they do nothing to ordinary tensors.
"""

import os
from typing import Any

import torch
from torch import Tensor, nn


def compute_device() -> torch.device:
    """This process's GPU if it has one, also before a strategy has selected it, and otherwise the CPU."""
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device()))
    return torch.device("cuda", index % torch.cuda.device_count())


def copy_to(weight: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A copy of `weight` that is converted on `device`. One call of `to` would convert it on the host."""
    moved = weight.to(device)
    return moved.to(dtype, copy=moved is weight)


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
