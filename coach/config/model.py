"""Which model, and how much of it trains."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from coach.config.base import Config, shared_values
from coach.errors import CoachError


@dataclass(frozen=True, kw_only=True)
class SourceConfig(Config):
    """Where the model comes from."""

    revision: str | None = None
    """The branch, tag or commit of pretrain on the hub, or of an adapter's base. Name another model's as
    NAME@REVISION."""

    base: str | None = None
    """The base of the adapter or LoRA checkpoint in pretrain, if it has moved. It must have the same weights."""

    trust_remote_code: bool = False
    """Run the Python code that a model brings with it. This holds for every model that is loaded."""

    def source_options(self) -> dict[str, Any]:
        """The settings that are set, as keywords for `from_pretrained` and `load_tokenizer`."""
        return {name: value for name, value in shared_values(self, SourceConfig).items() if value}


# One model is read in many places: for its config, its tokenizer, its memory and its weights. All must agree.
_sources: ContextVar[tuple[tuple[str, SourceConfig], ...]] = ContextVar("sources", default=())


@contextmanager
def loading_from(name: str | Path, **options: Any) -> Iterator[None]:
    """In here, whatever reads the model `name` follows `options`, which are fields of `SourceConfig`."""
    changes: dict[str, Any] = {
        key: str(value) if isinstance(value, Path) else value for key, value in options.items() if value
    }
    source = replace(source_of(name), **changes)
    token = _sources.set(((str(name), source), *_sources.get()))
    try:
        yield
    finally:
        _sources.reset(token)


def loading_pretrain(settings: Config) -> AbstractContextManager[None]:
    """`loading_from`, for the `pretrain` of a command's settings."""
    return loading_from(getattr(settings, "pretrain", ""), **shared_values(settings, SourceConfig))


def source_of(name: str | Path) -> SourceConfig:
    """What `loading_from` says of the model `name`."""
    sources = _sources.get()
    options = next((source for named, source in sources if Path(named) == Path(name)), SourceConfig())
    return options.part(SourceConfig, trust_remote_code=any(source.trust_remote_code for _, source in sources))


ExportDtype = Literal["fp32", "bf16", "fp16"]


@dataclass(frozen=True, kw_only=True)
class LoraConfig(Config):
    """LoRA."""

    lora_rank: int = 0
    """Train low-rank adapters of this rank instead of the weights. 0 trains the weights."""

    lora_alpha: float | None = None
    """An adapter's output is scaled by alpha / rank. By default, twice the rank."""

    lora_targets: list[str] = field(default_factory=list)
    """The layers that get an adapter, by the end of their names, such as q_proj or experts. By default, all linear
    layers of the body, and a mixture's experts."""

    lora_train_modules: list[str] = field(default_factory=list)
    """Modules that train in full beside the adapters, by the end of their names."""

    lora_train_bias: Literal["none", "all", "lora_only"] = "none"
    """Which biases train: none, all, or those of the layers with an adapter."""

    lora_train_tokens: list[int] | None = None
    """The ids of tokens whose embeddings train beside the adapters. By default, a stop token that the base never
    learned, and the tokens that it cannot tell from it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "lora_rank")
        self.check_positive("lora_alpha")
        customized = self.lora_alpha or self.lora_targets or self.lora_train_modules or self.lora_train_bias != "none"
        if (customized or self.lora_train_tokens) and not self.lora_rank:
            raise CoachError("the other lora_* settings have no effect without lora_rank: set it, or leave them out")


@dataclass(frozen=True, kw_only=True)
class TuningConfig(LoraConfig):
    """Quantisation, and mixtures of experts."""

    quantize: Literal["nf4"] | None = None
    """Hold the frozen weights under the adapters in 4 bits (QLoRA). Needs bitsandbytes, and naive or ddp."""

    router_aux_loss_coef: float | None = None
    """The weight of the loss that keeps a mixture's experts equally busy. By default, the one in the model's config."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "router_aux_loss_coef")

    @property
    def lora(self) -> LoraConfig:
        """The LoRA settings alone."""
        return self.part(LoraConfig)


def check_quantized_strategy(strategy: str) -> None:
    """Refuse a strategy that has not been made to hold quantised weights."""
    if strategy not in ("auto", "naive", "ddp"):
        raise CoachError(f"quantize works under naive and ddp, not under {strategy}: choose one, or leave quantize out")


@dataclass(frozen=True, kw_only=True)
class ModelConfig(TuningConfig, SourceConfig):
    """The model."""

    pretrain: str
    """The model to start from: a hub name, a transformers folder, or a folder with a LoRA adapter."""

    from_scratch: bool = False
    """Start from random weights, drawn from the seed. pretrain then needs only a config and a tokenizer."""

    gradient_checkpointing: bool | None = None
    """Compute each layer's activations again in the backward pass, to save memory. By default, only if the run needs
    that to fit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize and not self.lora_rank and not Path(self.pretrain, "adapter_config.json").exists():
            raise CoachError("quantised weights cannot train, so quantize needs LoRA: set lora_rank")

    def model_options(self) -> dict[str, Any]:
        """The keywords for a model's `from_pretrained`."""
        optional = {name: getattr(self, name) for name in ("from_scratch", "quantize", "router_aux_loss_coef")}
        options = {name: value for name, value in optional.items() if value is not None and value is not False}
        options |= self.source_options()
        return shared_values(self, LoraConfig) | options | {"checkpoint": bool(self.gradient_checkpointing)}


@dataclass(frozen=True, kw_only=True)
class ExportConfig(Config):
    """What a run writes at its end."""

    export_dtype: ExportDtype = "fp32"
    """The type of the exported weights. bf16 and fp16 take half the space, and round small updates away."""

    adapter_only: bool = False
    """Write only adapter/ of a LoRA run, and no merged model/."""
