"""Judging a saved model by its tensors: how they are quantised, and which of them transformers leaves unused."""

import logging
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer

from coach.errors import CoachError
from coach.models import families

log = logging.getLogger(__name__)

_DEQUANTIZED = ("fp8", "mxfp4")
"""The methods whose weights transformers can turn back into plain ones as it loads them."""

_SIGNS = {".quant_state.bitsandbytes": "bitsandbytes", ".SCB": "bitsandbytes", ".g_idx": "GPTQ"}
_SIGNS |= {".qweight": "GPTQ or AWQ", ".weight_packed": "compressed-tensors"}
_COMPUTED = re.compile(r"(inv_freq|position_ids|_cached|masked_bias|causal_mask|(attn|attention)\.bias)$")
"""Tables and masks that earlier releases of transformers saved with the weights."""


def quantization_of(config: PreTrainedConfig) -> dict[str, Any]:
    """What the config says about it, with the method under `quant_method`. Empty for plain weights."""
    for part in (config, config.get_text_config()):
        if settings := getattr(part, "quantization_config", None):
            settings = dict(settings) if isinstance(settings, dict) else settings.to_dict()
            method = settings.get("quant_method") or (
                "bitsandbytes" if "load_in_4bit" in settings else "an unknown method"
            )
            return settings | {"quant_method": getattr(method, "value", method)}
    return {}


def set_quantization(config: PreTrainedConfig, settings: dict[str, Any] | None) -> None:
    """Replace what the config says about it."""
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    if settings:
        config.quantization_config = settings


def check_quantization(name: str | Path, config: PreTrainedConfig, tensors: Mapping[str, Tensor]) -> None:
    """Refuse quantised weights that would not load as the numbers that they stand for."""
    method = quantization_of(config).get("quant_method")
    if method and method not in _DEQUANTIZED:
        raise quantized(name, method)
    for key, tensor in tensors.items():
        if sign := next((sign for sign in _SIGNS if sign in key), None):
            raise quantized(name, _SIGNS[sign])
        narrow = tensor.element_size() == 1 and tensor.dtype != torch.bool
        if key.endswith(".weight") and narrow and not (method and f"{key}_scale_inv" in tensors):
            kind = "FP8" if tensor.is_floating_point() else "integers"
            raise quantized(name, f"{kind}, in a form that transformers does not unpack ({key})")


def quantized(name: str | Path, method: str) -> CoachError:
    """The error for such weights."""
    return CoachError(
        f"{name} is quantised with {method}, and coach cannot use those weights. Give the model that it was made from; "
        "to train that in 4 bits, add --lora_rank 8 --quantize nf4"
    )


def unused(
    name: str | Path, model: PreTrainedModel, tensors: Mapping[str, Tensor], unexpected: Collection[str]
) -> dict[str, Tensor]:
    """Those of the files' `tensors` that `model` did not take. `unexpected` are the ones that transformers reports.

    One that belongs inside a layer of the model shows that the config describes another model, and is refused.
    """
    prefix = f"{model.base_model_prefix}."
    modules = dict(model.named_modules()) | dict(model.base_model.named_modules())
    modules |= dict(model.base_model.named_modules(prefix=model.base_model_prefix))
    inside = {
        module
        for layer in model.modules()
        if isinstance(layer, GradientCheckpointingLayer)
        for module in layer.modules()
    }
    parts = set()
    for key in (key for key in unexpected if not _COMPUTED.search(key)):
        owner, part = _first_missing(key, modules)
        if (owner in inside and key.endswith(".weight")) or (owner is not None and families.is_linear(owner)):
            raise CoachError(
                f"{name} has the tensor {key}, for which a {type(model).__name__} with its config has no place, so it "
                "would compute something else. Correct its config.json, or if the model has code of its own, pass "
                "--trust_remote_code"
            )
        parts.add(f"{part}.")
    # transformers does not report what it is known to skip.
    skipped = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]
    taken = model.state_dict(keep_vars=True).keys()
    return {
        key: tensor
        for key, tensor in tensors.items()
        if f"{key}.".startswith(tuple(parts)) or any(pattern.search(key) for pattern in skipped)
        if not (_COMPUTED.search(key) or key in taken or prefix + key in taken)
    }


def report_unused(model: PreTrainedModel, keys: Collection[str], fate: str) -> None:
    """Name trained tensors that the model runs without, and say what becomes of them."""
    if keys:
        names = ", ".join(sorted(keys)[:3]) + f" and {len(keys) - 3} more" * (len(keys) > 3)
        log.warning("the files of this %s have tensors that it does not use, %s: %s", type(model).__name__, fate, names)


def _first_missing(key: str, modules: Mapping[str, nn.Module]) -> tuple[nn.Module | None, str]:
    """The innermost module on the path of `key`, and the path up to the first name that it lacks."""
    names, owner = key.split("."), None
    for depth in range(1, len(names)):
        if (path := ".".join(names[:depth])) not in modules:
            return owner, path
        owner = modules[path]
    return owner, key
