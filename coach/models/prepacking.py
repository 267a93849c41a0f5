"""Linear layers on prepacked weights, for decoding on an x86 CPU.

BLAS copies a weight into a layout of its own at every product. For a few rows that takes longer than the product, so
a round of sampling keeps those copies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from coach.models.forwards import Forward

ROWS = range(2, 513)
"""One row reads a weight in place, and for more than these the copy does not matter."""
SMALL_WEIGHT = 2**16
"""Below this nothing is gained."""
HOST_SHARE = 1 / 8
"""A model is prepacked if it takes no more of the host's memory. Going by what is free would vary the rounding."""

_USUAL_ROWS = 16
_Product = Callable[[Tensor, Tensor | None], Tensor]
_products: dict[int, _Product | None] = {}
"""By a weight's address. One is prepacked at its first use."""
_joined: dict[nn.Module, Callable[[Tensor], Sequence[Tensor]] | None] = {}
"""For each plain linear layer, the product of those that `outputs` is given with it as the first."""


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's `linear` up to rounding. It is faster for the weights of a model that is `prepacked`."""
    if _gains(x) and type(weight) in (Tensor, nn.Parameter) and (address := weight.data_ptr()) in _products:
        product = _products[address] = _products[address] or _prepack(weight)
        return product(x, bias)
    return nn.functional.linear(x, weight, bias)


def outputs(x: Tensor, *layers: nn.Module) -> Sequence[Tensor]:
    """Each layer's output for `x`. Those of a model that is `prepacked` come from one product."""
    if not (_gains(x) and (_joined.get(layers[0]) or all(layer in _joined for layer in layers))):
        return [layer(x) for layer in layers]
    product = _joined[layers[0]] = _joined[layers[0]] or _join(layers)
    return product(x)


def _gains(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or not _products:
        return False
    return type(x) is Tensor and x.numel() // x.shape[-1] in ROWS


@contextmanager
def prepacked(model: nn.Module) -> Iterator[None]:
    """Within this the weights of `model` must not change, and its linear layers take twice their memory."""
    layers: list[Any] = [one for one in model.modules() if isinstance(one, nn.Linear | Conv1D) and _suits(one.weight)]
    plain = [layer for layer in layers if type(layer) in _FORWARDS and "forward" not in vars(layer)]
    addresses = {layer.weight.data_ptr() for layer in layers} - _products.keys()
    _products.update(dict.fromkeys(addresses))
    for layer in plain:
        layer.forward = Forward(_FORWARDS[type(layer)], layer)
        if type(layer) is nn.Linear and not (layer._forward_hooks or layer._forward_pre_hooks):
            _joined[layer] = None
    try:
        yield
    finally:
        for layer in plain:
            del layer.forward
            _joined.pop(layer, None)
        for address in addresses:
            del _products[address]


_FORWARDS: dict[type, Callable[[Any, Tensor], Tensor]] = {
    nn.Linear: lambda layer, x: linear(x, layer.weight, layer.bias),
    Conv1D: lambda layer, x: linear(x, layer.weight.T, layer.bias),
}


def _suits(weight: Any) -> bool:
    ordinary = type(weight) in (Tensor, nn.Parameter) and weight.is_cpu and weight.numel() >= SMALL_WEIGHT
    return ordinary and library_for(weight.dtype) is not None


@cache
def library_for(dtype: torch.dtype) -> str | None:
    """The faster one. In fp32 that depends on the processor's maker."""
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return None
    if dtype == torch.float32:
        return "MKL" if "Intel" in torch.cpu.get_capabilities()["cpu_name"] else "oneDNN"
    return "oneDNN" if dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported() else None


def _join(layers: Sequence[Any]) -> Callable[[Tensor], Sequence[Tensor]]:
    """The layers all have a bias, or none has."""
    sizes = [len(layer.weight) for layer in layers]
    product = _prepack(torch.cat([layer.weight for layer in layers]) if len(layers) > 1 else layers[0].weight)
    bias = None if layers[0].bias is None else torch.cat([layer.bias for layer in layers])
    return lambda x: product(x, bias).split_with_sizes(sizes, -1) if len(sizes) > 1 else (product(x, bias),)


def _prepack(weight: Tensor) -> _Product:
    weight = weight.detach()
    if library_for(weight.dtype) == "oneDNN":
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
        pointwise = torch.ops.mkldnn._linear_pointwise.default
        return lambda x, bias: pointwise(x, packed, bias, "none", [], "")
    packed = torch.ops.mkl._mkl_reorder_linear_weight(weight.contiguous(), _USUAL_ROWS)
    compute, shape_only = torch.ops.mkl._mkl_linear.default, weight.new_empty(()).expand(weight.shape)
    # torch uses the copy only for the number of rows that it is told. MKL's layout serves any number.
    return lambda x, bias: compute(x, packed, shape_only, bias, x.numel() // x.shape[-1])
