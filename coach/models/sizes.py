"""How large a model is, worked out from its config alone."""

import math
from collections.abc import Collection, Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from coach.config.model import TuningConfig
from coach.config.strategy import Mesh
from coach.models import adapter, families, fusions, loading, lora
from coach.models.parallel import tensor
from coach.models.parallel.limits import MeshLimits
from coach.models.quantize import Nf4


@dataclass(frozen=True)
class Sizes:
    """Counts of values, unless the name says bytes."""

    trained: int
    frozen: int
    """Without the quantised weights."""
    quantized: int
    adapted: bool
    """Whether it has LoRA adapters."""
    holds_reference: bool
    largest: int
    """The largest weight."""
    layer: int
    """The weights of the largest layer."""
    rest: int
    """The weights outside the layers: mostly the embeddings and the output layer."""
    experts: int
    """The fused weights of a mixture, which loading puts together from one for each expert."""
    file_bytes: int
    """The bytes of one weight in the model's files."""
    layers: int
    width: int
    logits: int
    """The logits of one token. 0 for a model with a scalar head."""
    kept: int
    """What backward keeps for each token, over all layers."""
    score_heads: int
    """The attention heads of a layer whose scores exist as a whole matrix. 0 with a fused kernel."""
    cache: int
    """The keys and values of one token."""
    packs: bool
    embedding: int
    splittable: float
    """The share of a layer's weights that tensor parallelism splits."""
    limits: MeshLimits

    def on_a_rank(self, mesh: Mesh) -> "Sizes":
        """What is left on the fullest rank of `mesh`, before FSDP splits it."""
        _, slices, stages = self.limits.usable(mesh)
        if slices == stages == 1:
            return self
        layers, kept_share = math.ceil(self.layers / stages), 1 - self.splittable * (1 - 1 / slices)
        layer, rest = self.layer * kept_share, (self.rest if stages == 1 else self.embedding) / slices
        share = (layers * layer + rest) / (self.layers * self.layer + self.rest)
        # The inputs and outputs of a layer's two norms are whole on every rank, and so are adapters.
        whole = min(4 * self.width, self.kept / self.layers)
        counts: dict[str, Any] = {
            "trained": self.trained * (layers / self.layers if self.adapted else share),
            "frozen": self.frozen * share,
            "kept": layers * (whole + (self.kept / self.layers - whole) * kept_share),
            "logits": self.logits / slices,
            "cache": self.cache * kept_share,
        }
        counts |= {"layer": layer, "rest": rest, "layers": layers, "largest": self.largest / slices}
        return replace(self, **{name: round(count) for name, count in counts.items()})

    @property
    def total(self) -> int:
        """All weights."""
        return self.trained + self.frozen + self.quantized


_architectures: dict[tuple[type, str], dict[str, Any]] = {}


def sizes_of(name: str | Path, settings: TuningConfig, *, actor: bool) -> Sizes:
    """The sizes of an actor, or of a critic or reward model, from `name`. Settings that do not fit it are refused."""
    config, loaded = loading.load_config(name), adapter.is_adapter(name)
    file_bytes = getattr(config.dtype, "itemsize", 4)
    with torch.device("meta"):
        model = loading.from_config(config, language_model=actor)
    architecture = _architecture(model, config)
    _tune(model, TuningConfig(quantize=settings.quantize) if loaded else settings, frozen=loaded)
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    trained = adapter.read_weights(Path(name)) if loaded else trained
    frozen = _count(parameter for parameter in model.parameters() if not parameter.requires_grad)
    return _sizes(
        model, {name: weight.numel() for name, weight in trained.items()}, frozen, actor, file_bytes, architecture
    )


def sizes_of_loaded(
    model: PreTrainedModel, counts: Mapping[str, int], trained: Collection[str], *, actor: bool
) -> Sizes:
    """The sizes of a model whose weights may be split by now. `counts` has the values in each whole parameter."""
    if (key := (type(model), repr(model.config.to_dict()))) not in _architectures:
        with torch.device("meta"):  # adapters, quantisation and sharding have changed the modules of `model`
            _architectures[key] = _architecture(type(model)(deepcopy(model.config)), model.config)
    training = {name: counts[name] for name in trained}
    return _sizes(model, training, sum(counts.values()) - sum(training.values()), actor, 4, _architectures[key])


def _sizes(
    model: PreTrainedModel,
    trained: Mapping[str, int],
    frozen: int,
    actor: bool,
    file_bytes: int,
    architecture: Mapping[str, Any],
) -> Sizes:
    return Sizes(
        trained=sum(trained.values()),
        frozen=frozen,
        quantized=sum(module.shape.numel() for module in model.modules() if isinstance(module, Nf4)),
        adapted=any(".lora_" in name for name in trained),
        holds_reference=bool(trained) and all(".lora_" in name for name in trained),
        file_bytes=file_bytes,
        logits=model.config.get_text_config().vocab_size if actor else 0,
        **architecture,
    )


def _architecture(model: PreTrainedModel, config: PreTrainedConfig) -> dict[str, Any]:
    """The fields of `Sizes` that no tuning changes, from a model as transformers builds it."""
    text, layers = config.get_text_config(), families.layers_of(families.text_body(model))
    fused = families.packs(config) or (model._supports_sdpa and not families.needs_eager_attention(config))
    # Backward keeps about the inputs and outputs of the linear layers, and more where blocks are not fused.
    kept_share = 0.9 if families.packs(config) and fusions.has_llama_blocks(model) else 1.25
    limits, in_layers = MeshLimits.of(model), {weight for layer in layers for weight in layer.parameters()}
    split = in_layers.intersection(tensor.split_dimensions(model)) if len(limits.tensor_sizes) > 1 else set()
    return {
        "embedding": getattr(text, "vocab_size", 0) * families.hidden_width(config),
        "splittable": _count(split) / max(1, _count(in_layers)),
        "limits": limits,
        "largest": max(parameter.numel() for parameter in model.parameters()),
        "layer": max((_count(layer.parameters()) for layer in layers), default=0),
        "rest": _count(model.parameters())
        - _count(p for layer in families.layers_of(model) for p in layer.parameters()),
        "experts": _count(getattr(*place) for place in families.expert_weights(model).values()),
        "layers": len(layers) or 1,
        "width": families.hidden_width(config),
        "kept": round(kept_share * sum(_linear_activations(layer, text) for layer in layers or [model.base_model])),
        "score_heads": 0 if fused else getattr(text, "num_attention_heads", 0),
        "cache": cache_values(model),
        "packs": families.packs(config),
    }


def _tune(model: PreTrainedModel, settings: TuningConfig, frozen: bool) -> None:
    """Add adapters and freeze weights as a `Scorer` does, including a vision tower, which text never reaches."""
    families.router_coefficient(model, settings.router_aux_loss_coef)  # it refuses a setting without effect
    lora.apply_tuning(model, settings)
    towers = set(model.base_model.parameters()).difference(families.text_body(model).parameters())
    for parameter in model.parameters() if frozen else towers:
        parameter.requires_grad_(False)


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)


def _linear_activations(layer: nn.Module, text: PreTrainedConfig) -> int:
    linear: list[Any] = [module for module in layer.modules() if families.is_linear(module)]
    dense = sum(sum(module.weight.shape) for module in linear)
    experts = sum(sum(getattr(*place).shape[1:]) for place in families.expert_weights(layer).values())
    return dense + experts * (getattr(text, "num_experts_per_tok", None) or 1)


def cache_values(model: PreTrainedModel) -> int:
    """The keys and values of one token. A recurrent layer's state does not grow with the tokens."""
    text, layers = model.config.get_text_config(), len(families.layers_of(families.text_body(model)))
    heads = getattr(text, "num_attention_heads", 0)
    if kinds := getattr(text, "layer_types", None):
        layers = sum(kind in ("full_attention", "sliding_attention", "chunked_attention") for kind in kinds)
    size = heads and (getattr(text, "head_dim", None) or getattr(text, "hidden_size", 0) // heads)
    return 2 * layers * (getattr(text, "num_key_value_heads", None) or heads) * size
