"""LoRA and QLoRA on a model: which weights get an adapter, and merging. The live weights are never rewritten."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import loralib
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from coach.config.model import LoraConfig, TuningConfig, check_quantized_strategy
from coach.errors import CoachError
from coach.models import families, quantize
from coach.models.lora_layers import (
    ADAPTER_SUFFIX,
    TOKEN_ADAPTER,
    Adapter,
    LoraExperts,
    LoraLinear,
    TokenRows,
    add_token_rows,
    patch_experts,
    token_rows_of,
)

log = logging.getLogger(__name__)


def apply_tuning(model: PreTrainedModel, settings: TuningConfig) -> None:
    """Add the adapters, and quantise what is then frozen. Without adapters, a quantised model is frozen as a whole."""
    if settings.lora_rank:
        add_lora(model, settings.lora)
    if settings.lora_train_tokens:
        add_token_rows(model, sorted(set(settings.lora_train_tokens)))
    if settings.quantize:
        if not adapters(model):
            model.requires_grad_(False)
        adapted = [layer for layer in adapters(model).values() if isinstance(layer, LoraLinear)]
        quantize.quantize(model, [*families.linear_layers(model), *adapted])
    patch_experts(model)


def check_preparable(model: nn.Module, strategy: str, trains: bool) -> None:
    """Refuse a quantised model that the strategy cannot hold, or that has nothing to train."""
    if quantize.packed(model):
        check_quantized_strategy(strategy)
        if trains and not adapters(model):
            raise CoachError("quantised weights cannot train, so quantize needs LoRA: set lora_rank")


def add_lora(model: PreTrainedModel, config: LoraConfig) -> None:
    """Give the targets an adapter and freeze everything else that `config` does not name."""
    if loaded := next(iter(adapters(model).values()), None):
        requested = replace(config, lora_train_tokens=None)
        if requested not in [LoraConfig(lora_rank=loaded.r, lora_alpha=alpha) for alpha in (None, loaded.lora_alpha)]:
            raise CoachError(
                f"this model has LoRA adapters already, of rank {loaded.r} and alpha {loaded.lora_alpha}: leave the "
                "lora_* settings out to go on training them, or merge them first"
            )
        return
    in_full = _matching(dict(model.named_modules()), config.lora_train_modules, "lora_train_modules").values()
    excluded = {inner for module in in_full for inner in module.modules()}
    targets = _targets(model, config.lora_targets, excluded)
    adapt(model, targets, config.lora_rank, config.lora_alpha or 2 * config.lora_rank)
    model.requires_grad_(True)
    loralib.mark_only_lora_as_trainable(model, config.lora_train_bias)
    for module in in_full:
        module.requires_grad_(True)
    _warn_of_frozen_experts(model)


def adapt(model: PreTrainedModel, targets: Iterable[str], rank: int, alpha: float) -> None:
    """Give an adapter to each linear layer or fused weight whose full name is among `targets`."""
    fused = families.expert_weights(model)
    for name in targets:
        if name in fused:
            experts, weight = fused[name]
            adapter = LoraExperts(getattr(experts, weight), getattr(experts, "is_transposed", False), rank, alpha)
            experts.add_module(weight + ADAPTER_SUFFIX, adapter)
        else:
            model.set_submodule(name, LoraLinear(model.get_submodule(name), rank, alpha))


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
    for name, rows in token_rows_of(model).items():
        rows.mark_start(weights[f"{name}.lora_rows"])


@contextmanager
def as_reference(model: nn.Module) -> Iterator[None]:
    """Run the model as it was before training: a new adapter off, a loaded one as it was loaded."""
    layers: list[Adapter | TokenRows] = [*adapters(model).values(), *token_rows_of(model).values()]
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
    for name, rows in token_rows_of(model).items():
        if f"{name}.lora_rows" in merged:
            old = merged[f"{name.removesuffix(TOKEN_ADAPTER)}weight"]
            new = old.index_copy(0, torch.tensor(rows.tokens, device=old.device), merged.pop(f"{name}.lora_rows"))
            merged = {key: new if weight is old else weight for key, weight in merged.items()}
    return merged


def _targets(model: PreTrainedModel, endings: Sequence[str], excluded: set[nn.Module]) -> dict[str, Any]:
    """By name, the linear layers to adapt, and for each fused weight to adapt the experts that have it."""
    fused = {name: experts for name, (experts, _) in families.expert_weights(model).items()}
    candidates = dict(model.named_modules()) | fused
    eligible = {*families.linear_layers(model), *fused.values()} - excluded
    if endings:
        named = _matching(candidates, endings, "lora_targets")
        named |= {name: experts for name, experts in fused.items() if name.rpartition(".")[0] in named}
    else:
        text = eligible.intersection(families.text_body(model).modules())
        named = {name: module for name, module in candidates.items() if module in text}
    if not named:
        raise CoachError(f"{type(model).__name__} has no linear layer that LoRA can adapt: set lora_rank to 0")
    for name, layer in named.items():
        if layer not in eligible:
            raise CoachError(
                f"lora_targets: {name} is not a linear layer of the model's body, or trains in full already; "
                "name it in lora_train_modules alone"
            )
    return {name: layer for name, layer in named.items() if name in fused or families.is_linear(layer)}


def _matching(modules: Mapping[str, nn.Module], endings: Sequence[str], setting: str) -> dict[str, nn.Module]:
    for ending in endings:
        if not any(f".{name}".endswith(f".{ending}") for name in modules):
            weighted = (name for name, module in modules.items() if [*module.parameters(recurse=False)])
            known = sorted({name.rpartition(".")[2] for name in weighted})
            raise CoachError(f"{setting}: the model has no module {ending!r}; it has {', '.join(known)}")
    return {name: module for name, module in modules.items() if f".{name}".endswith(tuple(f".{e}" for e in endings))}


def _warn_of_frozen_experts(model: PreTrainedModel) -> None:
    """Experts are most of a mixture, and a list of targets that was written for a dense model misses them."""
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if families.is_mixture(model) and not any(".experts." in name and ".router." not in name for name in trained):
        remedy = ": add `experts` to lora_targets" if families.expert_weights(model) else ""
        log.warning("LoRA does not reach the experts of this model, so they stay as they are%s", remedy)
