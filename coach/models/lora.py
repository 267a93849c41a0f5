"""Which weights get a LoRA adapter, and merging. The live weights are never rewritten."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import loralib
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from coach.config.model import LoraConfig
from coach.errors import CoachError
from coach.models import families, token_rows
from coach.models.experts import ADAPTER_SUFFIX
from coach.models.lora_layers import Adapter, LoraExperts, LoraLinear

log = logging.getLogger(__name__)


def add_lora(model: PreTrainedModel, config: LoraConfig) -> None:
    """Give the targets an adapter and freeze everything else that `config` does not name."""
    if loaded := next(iter(adapters(model).values()), None):
        given = replace(config, lora_train_tokens=None)
        if given not in [LoraConfig(lora_rank=loaded.r, lora_alpha=alpha) for alpha in (None, loaded.lora_alpha)]:
            raise CoachError(
                f"this model has LoRA adapters already, of rank {loaded.r} and alpha {loaded.lora_alpha}: leave the "
                "lora_* settings out to go on training them, or merge them first"
            )
        return
    in_full = _named(dict(model.named_modules()), config.lora_train_modules, "lora_train_modules").values()
    kept = {inner for module in in_full for inner in module.modules()}
    fused, size = families.expert_weights(model), (config.lora_rank, config.lora_alpha or 2 * config.lora_rank)
    for name, layer in _targets(model, config.lora_targets, kept).items():
        if name in fused:
            adapter = LoraExperts(getattr(*fused[name]), getattr(layer, "is_transposed", False), *size)
            layer.add_module(fused[name][1] + ADAPTER_SUFFIX, adapter)
        else:
            model.set_submodule(name, LoraLinear(layer, *size))
    model.requires_grad_(True)
    loralib.mark_only_lora_as_trainable(model, config.lora_train_bias)
    for module in in_full:
        module.requires_grad_(True)
    _mention_frozen_experts(model)


def adapters(model: nn.Module) -> dict[str, Adapter]:
    """The adapters, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, Adapter)}


def target_of(name: str) -> str:
    """What `lora_targets` calls the layer, or the experts' weight, that has the adapter `name`."""
    return name.removesuffix(ADAPTER_SUFFIX)


def mark_start(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Make the adapters, with the values that `weights` has under their names, part of the reference."""
    for name, layer in adapters(model).items():
        layer.mark_start(weights[f"{name}.lora_A"], weights[f"{name}.lora_B"])
    for name, rows in token_rows.layers(model).items():
        rows.mark_start(weights[f"{name}.lora_rows"])


@contextmanager
def as_reference(model: nn.Module) -> Iterator[None]:
    """Run the model as it was before training: a new adapter off, a loaded one as it was loaded."""
    layers: list[Any] = [*adapters(model).values(), *token_rows.layers(model).values()]
    for layer in layers:
        layer.as_reference = True
    try:
        yield
    finally:
        for layer in layers:
            layer.as_reference = False


def merge(model: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """`weights`, which are named as in `model`, with the adapters among them added into what they adapt."""
    merged = dict(weights)
    for name, layer in adapters(model).items():
        if f"{name}.lora_A" in merged:
            key = target_of(name) if isinstance(layer, LoraExperts) else f"{name}.weight"
            merged[key] = layer.added_to(merged[key], merged.pop(f"{name}.lora_A"), merged.pop(f"{name}.lora_B"))
    for name, rows in token_rows.layers(model).items():
        if f"{name}.lora_rows" in merged:
            old = merged[f"{name.removesuffix(token_rows.NAME)}weight"]
            new = old.index_copy(0, torch.tensor(rows.tokens, device=old.device), merged.pop(f"{name}.lora_rows"))
            merged = {key: new if weight is old else weight for key, weight in merged.items()}
    return merged


def _targets(model: PreTrainedModel, endings: Sequence[str], kept: set[nn.Module]) -> dict[str, Any]:
    """By name, the linear layers to adapt, and for each fused weight to adapt the experts that have it."""
    fused = {name: experts for name, (experts, _) in families.expert_weights(model).items()}
    places = dict(model.named_modules()) | fused
    eligible = {*families.linear_layers(model), *fused.values()} - kept
    if endings:
        named = _named(places, endings, "lora_targets")
        named |= {name: experts for name, experts in fused.items() if name.rpartition(".")[0] in named}
    else:
        text = eligible.intersection(families.text_body(model).modules())
        named = {name: module for name, module in places.items() if module in text}
    if not named:
        raise CoachError(f"{type(model).__name__} has no linear layer that LoRA can adapt: set lora_rank to 0")
    for name, layer in named.items():
        if layer not in eligible:
            raise CoachError(
                f"lora_targets: {name} is not a linear layer of the model's body, or trains in full already; "
                "name it in lora_train_modules alone"
            )
    return {name: layer for name, layer in named.items() if name in fused or families.is_linear(layer)}


def _named(modules: Mapping[str, nn.Module], endings: Sequence[str], setting: str) -> dict[str, nn.Module]:
    for ending in endings:
        if not any(f".{name}".endswith(f".{ending}") for name in modules):
            weighted = (name for name, module in modules.items() if [*module.parameters(recurse=False)])
            known = sorted({name.rpartition(".")[2] for name in weighted})
            raise CoachError(f"{setting}: the model has no module {ending!r}; it has {', '.join(known)}")
    return {name: module for name, module in modules.items() if f".{name}".endswith(tuple(f".{e}" for e in endings))}


def _mention_frozen_experts(model: PreTrainedModel) -> None:
    """They are most of the model, and a list of targets that was written for a dense one passes them by."""
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if families.is_mixture(model) and not any(".experts." in name and ".router." not in name for name in trained):
        remedy = ": add `experts` to lora_targets" if families.expert_weights(model) else ""
        log.warning("LoRA does not reach the experts of this model, so they stay as they are%s", remedy)
