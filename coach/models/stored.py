"""Weights that stay memory-mapped in their files, in the files' dtypes, until something needs them in fp32.

`Strategy.prepare` reads only its rank's part of them, so no rank ever holds the whole model in fp32.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers import core_model_loading

from coach.models.transfer import compute_device

_keeping = ContextVar("keeping", default=False)
_per_operation = ContextVar("per_operation", default=False)

_HALF_DTYPES = (torch.bfloat16, torch.float16)
_METADATA_METHODS = {
    "size",
    "dim",
    "numel",
    "stride",
    "is_contiguous",
    "is_floating_point",
    "requires_grad_",
    "__len__",
}
_METADATA_ATTRIBUTES = {"shape", "ndim", "device", "is_cuda", "is_meta", "is_leaf", "requires_grad", "grad", "grad_fn"}


class Stored(nn.Parameter):
    """A parameter that reports fp32 as its dtype. The first use of its values upcasts it to an ordinary one."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        attribute = func.__self__.__name__ if name in ("__get__", "__set__") else None
        with torch._C.DisableTorchFunctionSubclass():
            if attribute == "dtype":
                return torch.float32
            if name in _METADATA_METHODS or attribute in _METADATA_ATTRIBUTES:
                return func(*args, **kwargs)
            if _per_operation.get() and name in (
                "embedding",
                "__getitem__",
                "clone",
            ):  # it is cheaper to upcast the result
                return func(*args, **kwargs).float()
            if _per_operation.get() and name in ("linear", "addmm") and (device := compute_device()).type != "cpu":
                args, kwargs = tree_map_only(Tensor, lambda operand: operand.to(device).float(), (args, kwargs))
                return func(*args, **kwargs).cpu()
            args, kwargs = tree_map_only(cls, Tensor.float if _per_operation.get() else _upcast, (args, kwargs))
            return func(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A copy shares the file, which is never written to."""
        return memo.setdefault(id(self), Stored(data_of(self), self.requires_grad))


@contextmanager
def keeping() -> Iterator[None]:
    """Models that are loaded in here get `Stored` parameters."""
    yield from _switched_on(_keeping)


@contextmanager
def upcast_per_operation() -> Iterator[None]:
    """In here each operation reads an fp32 copy of a `Stored` parameter, and leaves the parameter as it is.

    If there is a GPU, it makes the copies for linear layers and multiplies by them.
    """
    yield from _switched_on(_per_operation)


@contextmanager
def in_file_dtypes(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Under `keeping`, transformers loads the files' `tensors` in their own dtypes, and builds all else in fp32.

    No option of its does that: dtype="auto" would round all tensors and computed tables to one type. So a private
    function is replaced, for the loads that have half-precision tensors to keep.
    """
    if not (_keeping.get() and any(tensor.dtype in _HALF_DTYPES for tensor in tensors)):
        yield
        return
    original = core_model_loading._materialize_copy

    def as_stored(tensor: Any, device: Any = None, dtype: torch.dtype | None = None) -> Tensor:
        loaded = original(tensor, device, None)
        return (
            loaded if dtype is None or (dtype == torch.float32 and loaded.dtype in _HALF_DTYPES) else loaded.to(dtype)
        )

    with mock.patch.object(core_model_loading, "_materialize_copy", as_stored):
        yield


def mark(model: nn.Module) -> None:
    """Make the parameters of a model that was loaded under `in_file_dtypes` look like fp32 ones."""
    for parameter in model.parameters() if _keeping.get() else ():
        if type(parameter) is nn.Parameter and parameter.is_floating_point():
            parameter.__class__ = Stored


def to_fp32(model: nn.Module) -> None:
    """`model.float()`, but for the `Stored` parameters."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point() and tensor.dtype != torch.float32:
            tensor.data = tensor.data.float()


def data_of(parameter: Tensor) -> Tensor:
    """The values as they are held. Copies of the model may share them, so they are only for reading."""
    with torch._C.DisableTorchFunctionSubclass():
        return parameter.data


def unmark(model: nn.Module) -> None:
    """Make the `Stored` parameters ordinary ones of their files' types, whose values are only for reading."""
    for parameter in model.parameters():
        if type(parameter) is Stored:
            parameter.__class__ = nn.Parameter  # type: ignore[assignment]


def _upcast(parameter: Tensor) -> Tensor:
    parameter.__class__ = nn.Parameter
    parameter.data = parameter.data.to(torch.float32, copy=True)
    return parameter


def _switched_on(switch: ContextVar[bool]) -> Iterator[None]:
    token = switch.set(True)
    try:
        yield
    finally:
        switch.reset(token)
