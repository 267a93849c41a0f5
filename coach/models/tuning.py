"""The settings that say how a model trains, put into effect on a transformers model."""

from contextlib import AbstractContextManager, nullcontext

from torch import nn
from transformers import PreTrainedModel

from coach.config.model import TuningConfig, check_quantized_strategy
from coach.errors import CoachError
from coach.models import experts, families, lora, quantize, stored, token_rows
from coach.models.lora_layers import LoraLinear


def apply(model: PreTrainedModel, settings: TuningConfig) -> None:
    """Add the adapters, and quantise what is then frozen. Without adapters, a quantised model is frozen as a whole."""
    if settings.lora_rank:
        lora.add_lora(model, settings.lora)
    if settings.lora_train_tokens:
        token_rows.add(model, sorted(set(settings.lora_train_tokens)))
    if settings.quantize:
        if not lora.adapters(model):
            model.requires_grad_(False)
        adapted = [layer for layer in lora.adapters(model).values() if isinstance(layer, LoraLinear)]
        quantize.quantize(model, [*families.linear_layers(model), *adapted])
    experts.take_over(model)


def loading_for(quantize: str | None) -> AbstractContextManager[None]:
    """Around loading a model. One that will be quantised stays in its files, and is never in fp32 as a whole."""
    return stored.keeping() if quantize else nullcontext()


def router_coefficient(model: PreTrainedModel, settings: TuningConfig) -> float | None:
    """The weight of the routers' auxiliary loss, or None for a model that has none."""
    own, given = families.router_coefficient(model), settings.router_aux_loss_coef
    if own is None and given is not None:
        raise CoachError(
            f"router_aux_loss_coef has no effect on this {model.config.model_type} model, which has no routers with an "
            "auxiliary loss: leave it out"
        )
    return own if given is None else given


def check_preparable(model: nn.Module, strategy: str, trains: bool) -> None:
    """Refuse a quantised model that the strategy cannot hold, or that has nothing to train."""
    if quantize.packed(model):
        check_quantized_strategy(strategy)
        if trains and not lora.adapters(model):
            raise CoachError("quantised weights cannot train, so quantize needs LoRA: set lora_rank")
