"""A narrow copy of a model, on which its self-checks take a moment however large the model is.

The copy has the model's class and every one of its modules, under the same names. Only the widths differ.
"""

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from coach.models import families, loading, lora, quantize
from coach.models.lora_layers import add_token_rows, patch_experts, token_rows_of

_HEADS = 3
"""No published model is three heads wide, so a scale that depends on the width does not become 1 by chance."""

_HEAD_SIZE, _INNER, _VOCABULARY, _EXPERTS = 16, 16, 512, 32

_WIDTH_FIELDS = re.compile(r"(?!.*position).*(hidden|embd|embed|d_model|width|channels)|dim$")
_INNER_FIELDS = re.compile(
    r".*(intermediate_size|ffn_(dim|hidden_size)|n_inner|d_?ff|_lora_rank)|(rotary_dim|(mamba_)?chunk_size)$"
)
_HEAD_FIELDS = re.compile(r"(.*_)?(n|num)_(.*heads?(_kv)?|groups|query_groups)$|multi_query_group_num|mamba_d_ssm")
_EXPERT_FIELDS = re.compile(r"(moe_)?(n|num)_(local_|routed_)?experts$")
_TOKEN_FIELDS = re.compile(r".*_(token_id|token_index)$")


def count_weights(model: nn.Module) -> int:
    """The values of all parameters, quantised ones included."""
    weights: list[Any] = [*model.parameters(), *quantize.packed(model).values()]
    return sum(weight.shape.numel() for weight in weights)


def configs_of(model: PreTrainedModel) -> Iterator[PreTrainedConfig]:
    """Narrow forms of its config, the cheapest first. Some families tie other sizes to that of an attention head."""
    for keep_head_size in (False, True):
        _narrow(narrowed := deepcopy(model.config), keep_head_size, fused_experts=bool(families.expert_weights(model)))
        if any(vars(module).get("is_decoder") is False for module in model.modules()):
            narrowed.is_decoder = False  # it was built as an encoder, and is made causal afterwards
        yield narrowed


def build(model: PreTrainedModel, config: PreTrainedConfig) -> PreTrainedModel:
    """A new model of the class of `model`. Its size is checked before it takes any memory."""
    with torch.device("meta"), loading.quietly():
        if count_weights(type(model)(deepcopy(config))) > count_weights(model) / 2:
            raise ValueError("its config has widths under names that coach does not know")
    copy = type(model)(config).float()
    return families.body_of(copy) if model.base_model is model and getattr(model, "pooler", None) is None else copy


@torch.no_grad()
def tune_like(copy: PreTrainedModel, model: PreTrainedModel) -> None:
    """Give `copy` the adapters and the quantisation of `model`, and weights at which every layer matters."""
    lora.adapt(copy, map(lora.target_of, lora.adapters(model)), rank=1, alpha=1)
    for name in token_rows_of(model):
        (layer := copy.get_submodule(name.rpartition(".")[0])).requires_grad_(False)
        add_token_rows(copy, [0], [layer])
    for weight in copy.parameters():
        if weight.ndim > 1:  # at the usual deviation of 0.02, so narrow a model would ignore positions
            bound = (3 / weight.shape[-1]) ** 0.5
            weight.uniform_(-bound, bound)
    for owner, _, name in (key.rpartition(".") for key in quantize.packed(model)):
        quantize.pack_weight(copy.get_submodule(owner), name)
    patch_experts(copy)
    copy.requires_grad_(True)


def structure(model: nn.Module) -> tuple[Any, ...]:
    """All of `model` that a config decides, but for sizes. It shows replaced modules, hooks and flipped switches."""
    return tuple(
        (
            name,
            type(module),
            tuple(key for key, _ in module.named_parameters(recurse=False)),
            (len(module._forward_pre_hooks), len(module._forward_hooks), "forward" in vars(module)),
            frozenset(key for key, value in vars(module).items() if value is True and not key.startswith("_")),
        )
        for name, module in model.named_modules()
    ), tuple(name for name, _ in model.named_parameters())  # tied weights are named once


def _narrow(config: PreTrainedConfig, keep_head_size: bool, fused_experts: bool) -> None:
    """Shrink the widths in place. Counts of heads keep their ratios to each other, as far as they can."""
    fields: dict[str, Any] = vars(config)
    width = getattr(config, "hidden_size", None) or 0
    heads = getattr(config, "num_attention_heads", None)
    heads = max(_HEADS, heads if isinstance(heads, int) else width // 64)
    new_width = _HEADS * (width // heads if keep_head_size else _HEAD_SIZE)

    def narrowed(name: str, value: Any) -> Any:
        if isinstance(value, list):
            return [narrowed(name, item) for item in value]
        if type(value) is not int or value <= 0:
            return value
        if _INNER_FIELDS.match(name):
            return min(value, _INNER)
        if _HEAD_FIELDS.match(name):
            return max(1, value * _HEADS // heads)
        if fused_experts and _EXPERT_FIELDS.match(name):  # otherwise each is a module
            return min(value, _EXPERTS)
        if "vocab_size" in name:
            return min(value, _VOCABULARY)
        if _TOKEN_FIELDS.match(name) and value >= _VOCABULARY:
            return _VOCABULARY // 2 + value % (_VOCABULARY // 2)  # the checks use low ids, which must stay plain text
        return min(value, new_width) if value == width and _WIDTH_FIELDS.match(name) else value

    for name, value in fields.items():
        if isinstance(value, PreTrainedConfig):
            _narrow(value, keep_head_size, fused_experts)
        else:
            fields[name] = narrowed(name, value)
