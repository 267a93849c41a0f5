"""Frozen weights in 4 bits, for QLoRA, and the checks of models that were saved quantised.

bitsandbytes only packs and unpacks the weights. Its own layers would not do: on a processor with AVX512-BF16 they
repack their weights in eval mode, which coach is always in, for a kernel that rounds to bf16 and has no backward.
"""

import functools
import importlib.util
import logging
import sys
from collections.abc import Mapping
from copy import copy, deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from coach.errors import CoachError
from coach.models import families, stored
from coach.models.forwards import Forward
from coach.models.transfer import compute_device

BLOCK = 64
"""So many weights share one fp32 scale."""

BYTES_PER_WEIGHT = 1 / 2 + 4 / BLOCK

_SLICE_BLOCKS = 2**16
"""Packing makes several fp32 copies of what it is given, so it gets a weight in slices."""


class Nf4(nn.Module):
    """Stands in a parameter's place, and unpacks it for each use.

    The state dict has the weight from before packing. It stays on the CPU, or in the file that it was mapped from.
    """

    codes: Tensor
    scales: Tensor

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        blocks = -(-weight.numel() // BLOCK)
        self.register_buffer("codes", weight.new_empty(blocks * BLOCK // 2, dtype=torch.uint8), persistent=False)
        self.register_buffer("scales", weight.new_empty(blocks, dtype=torch.float32), persistent=False)
        self.shape, self.original = weight.shape, weight
        if not weight.is_meta:
            self.pack(weight)

    @torch.no_grad()
    def pack(self, weight: Tensor) -> None:
        """Hold `weight` from now on. A GPU packs the slices if there is one, wherever the results are kept."""
        self.original, device = weight.cpu(), compute_device()
        parts = weight.flatten().split(_SLICE_BLOCKS * BLOCK)
        slots = self.codes.split(_SLICE_BLOCKS * BLOCK // 2), self.scales.split(_SLICE_BLOCKS)
        for part, codes, scales in zip(parts, *slots, strict=True):
            blocks = nn.functional.pad(part.to(device).float(), (0, -len(part) % BLOCK))
            nibbles, state = _library().quantize_4bit(blocks, blocksize=BLOCK, quant_type="nf4")
            codes.copy_(nibbles.flatten())
            scales.copy_(state.absmax)

    def forward(self, dtype: torch.dtype) -> Tensor:
        """The unpacked weight."""
        shape = torch.Size((len(self.scales), BLOCK))  # the CPU's fast kernel wants rows of whole blocks
        state = _library().QuantState(self.scales.float(), shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
        return _library().dequantize_4bit(self.codes, state).flatten()[: self.shape.numel()].view(self.shape)

    def linear(self, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        """A linear layer with this weight, which is [inputs, outputs] if `transposed`."""
        product = _Product.apply(x, self, transposed)
        return product if bias is None else product + bias

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination[prefix.removesuffix(".")] = self.original

    def __deepcopy__(self, memo: dict[int, Any]) -> "Nf4":
        """A copy shares the original, which is never written to."""
        clone, memo[id(self.original)] = copy(self), self.original
        vars(clone).update(deepcopy(vars(self), memo))
        return clone

    def _refuse(self, *_: Any) -> NoReturn:
        raise CoachError("this model multiplies by a layer's weight itself, so it cannot be quantised: use plain LoRA")

    __matmul__ = __rmatmul__ = _refuse


class _Product(torch.autograd.Function):
    """Unpacks again in backward. Autograd would keep the unpacked weights of the whole model."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Nf4, transposed: bool) -> Tensor:
        ctx.weight, ctx.transposed = weight, transposed
        return x @ (weight(x.dtype) if transposed else weight(x.dtype).T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        matrix = ctx.weight(gradient.dtype)
        return gradient @ (matrix.T if ctx.transposed else matrix), None, None


def quantize(model: PreTrainedModel, layers: list[nn.Module]) -> None:
    """Pack the frozen weights of the linear `layers`, and of the model's fused experts."""
    if importlib.util.find_spec("bitsandbytes") is None:
        raise CoachError("quantize needs bitsandbytes, which is not installed: run `pip install bitsandbytes`")
    slots = [(layer, "weight") for layer in layers] + list(families.expert_weights(model).values())
    for module, name in slots:
        if isinstance(parameter := getattr(module, name), Tensor) and not parameter.requires_grad:
            pack_weight(module, name)


def pack_weight(module: nn.Module, name: str) -> None:
    """Replace the parameter `name` of `module` by its quantised form."""
    parameter = getattr(module, name)
    delattr(module, name)
    module.add_module(name, Nf4(stored.data_of(parameter)))
    module.register_load_state_dict_pre_hook(functools.partial(_load, name))
    if families.is_linear(module):
        module.forward = Forward(_linear, module)


def packed(model: nn.Module) -> dict[str, Nf4]:
    """The quantised weights, by their names in the state dict."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Nf4)}


def _linear(layer: Any, x: Tensor) -> Tensor:
    return layer.weight.linear(x, layer.bias, isinstance(layer, Conv1D))


def _load(name: str, module: nn.Module, state: dict[str, Tensor], prefix: str, *report: Any) -> None:
    _, _, missing, _, errors = report
    quantized, weight = getattr(module, name), state.pop(prefix + name, None)
    if weight is None:
        missing.append(prefix + name)
    elif weight.shape != quantized.shape:
        errors.append(f"{prefix}{name} has the shape {tuple(weight.shape)}, and must have {tuple(quantized.shape)}")
    else:
        quantized.pack(weight.detach().clone())


@functools.cache
def _library() -> ModuleType:
    """`bitsandbytes.functional`.

    On a processor with AVX512-BF16 its import fetches a kernel from the hub through the package `kernels`, and warns if
    it cannot. That kernel is never used here.
    """
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    kernels, sys.modules["kernels"] = sys.modules.get("kernels"), None  # type: ignore[assignment]
    try:
        return importlib.import_module("bitsandbytes.functional")
    finally:
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels


_DEQUANTIZED = ("fp8", "mxfp4")
"""The methods whose weights transformers can turn back into plain ones as it loads them."""

_TENSOR_NAME_HINTS = {".quant_state.bitsandbytes": "bitsandbytes", ".SCB": "bitsandbytes", ".g_idx": "GPTQ"}
_TENSOR_NAME_HINTS |= {".qweight": "GPTQ or AWQ", ".weight_packed": "compressed-tensors"}


def quantization_of(config: PreTrainedConfig) -> dict[str, Any]:
    """The config's quantisation settings, with the method under `quant_method`. Empty for plain weights."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            settings = dict(settings) if isinstance(settings, dict) else settings.to_dict()
            method = settings.get("quant_method") or (
                "bitsandbytes" if "load_in_4bit" in settings else "an unknown method"
            )
            return settings | {"quant_method": getattr(method, "value", method)}
    return {}


def set_quantization(config: PreTrainedConfig, settings: dict[str, Any] | None) -> None:
    """Replace the config's quantisation settings."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if settings:
        config.quantization_config = settings


def check_quantization(name: str | Path, config: PreTrainedConfig, tensors: Mapping[str, Tensor]) -> None:
    """Refuse quantised weights that would not load as the numbers that they stand for."""
    method = quantization_of(config).get("quant_method")
    if method and method not in _DEQUANTIZED:
        raise quantized_error(name, method)
    for key, tensor in tensors.items():
        if hint := next((hint for hint in _TENSOR_NAME_HINTS if hint in key), None):
            raise quantized_error(name, _TENSOR_NAME_HINTS[hint])
        narrow = tensor.element_size() == 1 and tensor.dtype != torch.bool
        if key.endswith(".weight") and narrow and not (method and f"{key}_scale_inv" in tensors):
            kind = "FP8" if tensor.is_floating_point() else "integers"
            raise quantized_error(name, f"{kind}, in a form that transformers does not unpack ({key})")


def quantized_error(name: str | Path, method: str) -> CoachError:
    """The error for a model that was saved with quantised weights."""
    return CoachError(
        f"{name} is quantised with {method}, and coach cannot use those weights. Give the model that it was made from; "
        "to train that in 4 bits, add --lora_rank 8 --quantize nf4"
    )
