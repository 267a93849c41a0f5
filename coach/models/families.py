"""What differs between model families. Nothing outside `coach.models` needs to know."""

import functools
import inspect
import sys
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
    PreTrainedModel,
)
from transformers.activations import NewGELUActivation
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
)
from transformers.pytorch_utils import Conv1D

from coach.config.model import source_of
from coach.errors import CoachError

# These apply the config's `sliding_window` in every layer, and these in the layers that `layer_types` names.
_ALL_SLIDING = {"mistral", "ministral3", "mixtral", "phi3", "qwen3_moe", "starcoder2"}
_SOME_SLIDING = {
    *("cohere2", "exaone4", "gemma2", "gemma3_text", "gpt_oss", "ministral", "olmo3"),
    *("qwen2", "qwen2_moe", "qwen3", "smollm3"),
}
# These keep their positions in `position_ids`, and do nothing in attention beyond `AttentionOptions`.
_PACKABLE = {
    *("cohere", "gemma", "glm", "glm4", "glm4_moe", "gpt2", "gpt_neox", "granite", "granitemoe", "llama", "olmo"),
    *("olmo2", "olmoe", "opt", "phi", "roberta", "seed_oss"),
    *_ALL_SLIDING,
    *_SOME_SLIDING,
}
# These only put images before a text model.
_WRAPPERS = {"gemma3", "mistral3"}
# These have their layers under this name, and each ends by adding the output of its `mlp` to the states.
_DENSE_LAYERS = {"gpt2": "h", "llama": "layers", "mistral": "layers", "qwen2": "layers", "qwen3": "layers"}
# These count positions from just after the pad index.
_ROBERTAS = {"roberta", "xlm-roberta", "camembert", "data2vec-text", "roberta-prelayernorm", "xlm-roberta-xl"}
# These take no `position_ids` but read the distances that ALiBi needs from the mask.
_ALIBI = {"bloom", "mpt"}

# The config fields by which a family changes its logits after the output layer.
_DIVISORS = ("logits_scaling",)
_FACTORS = ("logit_scale",)
_CAPS = ("final_logit_softcapping",)


def auto_class(config: PreTrainedConfig, language_model: bool) -> Any:
    """The transformers auto class that loads a whole language model, or else its body."""
    if language_model:  # `AutoModelForCausalLM` would drop some families' vision tower
        multimodal = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(config.model_type)
        text_only = any(name.endswith("ForCausalLM") and name != multimodal for name in config.architectures or ())
        has_tower = multimodal and not text_only and not config.is_encoder_decoder
        return AutoModelForImageTextToText if has_tower else AutoModelForCausalLM
    # A model's remote code may offer the body only under a language-modelling head.
    offered = getattr(config, "auto_map", None) or {} if source_of(config.name_or_path).trust_remote_code else {}
    return AutoModelForCausalLM if "AutoModelForCausalLM" in offered and "AutoModel" not in offered else AutoModel


def is_remote_code(kind: type) -> bool:
    """Whether a class came with a model, under `trust_remote_code`."""
    return kind.__module__.startswith("transformers_modules.")


def packs(config: PreTrainedConfig) -> bool:
    """Whether groups can be laid end to end. Whatever is not known to be safe is padded instead."""
    text = config.get_text_config() if config.model_type in _WRAPPERS else config
    known = text.model_type in _PACKABLE and not is_remote_code(type(config)) and is_causal(text)
    both_ways = getattr(text, "use_bidirectional_attention", False) or getattr(text, "is_causal", None) is False
    return known and not both_ways and not rope_depends_on_length(config)


def is_causal(config: PreTrainedConfig) -> bool:
    """False for an encoder such as RoBERTa, unless it was made a decoder."""
    return config.model_type not in MODEL_FOR_MASKED_LM_MAPPING_NAMES or getattr(config, "is_decoder", False)


def make_causal(model: PreTrainedModel) -> None:
    """An encoder that attends both ways would see the token that it predicts."""
    if not is_causal(model.config):
        model.config.is_decoder = True
        for module in model.modules():
            if hasattr(module, "is_causal"):
                module.is_causal = True


def needs_eager_attention(config: PreTrainedConfig) -> bool:
    """Whether transformers' `sdpa` attention would leave out a soft cap or sinks."""
    return config.model_type == "gpt_oss" or bool(getattr(config.get_text_config(), "attn_logit_softcapping", None))


def eager_attention(block: nn.Module) -> Callable[..., tuple[Tensor, Tensor | None]]:
    """The attention function of the block's own family."""
    return sys.modules[type(block).__module__].eager_attention_forward


def sliding_window(config: PreTrainedConfig, layer: int) -> int | None:
    """How many keys a query sees in this layer of a family that packs, or None if it sees all."""
    kind = config.model_type
    slides = kind in _ALL_SLIDING or (kind in _SOME_SLIDING and config.layer_types[layer] == "sliding_attention")
    return config.sliding_window if slides else None


def reads_device_values(model: PreTrainedModel) -> bool:
    """Whether the forward of a model that packs reads tensors on the host, so that no CUDA graph can hold it.

    Experts read how many tokens each has got, except in torch's grouped kernel for bf16 on Hopper and Blackwell.
    """
    if not is_mixture(model):
        return False
    weight = model.get_input_embeddings().weight
    implementation = model.config.get_text_config()._experts_implementation  # auto takes that or a batched product
    grouped = implementation in ("grouped_mm", "auto") and weight.dtype == torch.bfloat16
    return not (grouped and weight.is_cuda and torch.cuda.get_device_capability(weight.device)[0] in (9, 10))


def fuse_activations(model: PreTrainedModel) -> None:
    """GPT-2's GELU is written as eight operations, each with a backward. torch has the same function as one."""
    for name, module in list(model.named_modules()):
        if type(module) is NewGELUActivation:
            model.set_submodule(name, nn.GELU(approximate="tanh"))


def last_dense_layer(model: PreTrainedModel) -> nn.Module | None:
    """The last layer of a model that packs, if it ends in an `mlp` that treats each position on its own."""
    name = _DENSE_LAYERS.get(model.config.model_type)
    return getattr(model.base_model, name)[-1] if name and packs(model.config) else None


def first_position(config: PreTrainedConfig) -> int:
    """The position id of a sequence's first token."""
    return config.pad_token_id + 1 if config.model_type in _ROBERTAS else 0


def position_limit(config: PreTrainedConfig) -> int | None:
    """The longest sequence that the model takes, or None if it sets no limit."""
    positions = _first(config.get_text_config(), ("max_position_embeddings", "max_seq_len"))
    if not positions or positions < 0:
        return None
    return min((_scaled(positions, rope) for rope in _ropes(config)), default=positions) - first_position(config)


def rope_types(config: PreTrainedConfig) -> set[str]:
    """How the rotary positions are scaled. Each kind of layer may have its own way."""
    return {rope.get("rope_type", "default") for rope in _ropes(config)}


def rope_depends_on_length(config: PreTrainedConfig) -> bool:
    """Whether a token's rotation changes with the length of its row, so that rows can share no prefix."""
    return not rope_types(config).isdisjoint(("dynamic", "longrope"))


def longrope_switches(config: PreTrainedConfig) -> list[int]:
    """The lengths above which all tokens of a row get the long frequencies."""
    return [rope["original_max_position_embeddings"] for rope in _ropes(config) if rope.get("rope_type") == "longrope"]


def takes(model: PreTrainedModel, argument: str) -> bool:
    """Whether the model's forward names this argument. Most ignore unknown ones silently."""
    return argument in _arguments(type(model).forward)


def pads_left(model: PreTrainedModel) -> bool:
    """Whether padding before a prompt is known to change nothing."""
    return takes(model, "position_ids") or model.config.model_type in _ALIBI


def cache_argument(model: PreTrainedModel) -> str | None:
    """The name under which the model takes and returns its cache. It differs by family and by release."""
    return next((name for name in ("cache", "past_key_values", "cache_params") if takes(model, name)), None)


def before_output_layer(model: PreTrainedModel, hidden: Tensor) -> Tensor:
    """The layers that a family has between its body and its output layer."""
    if model.config.model_type not in _ROBERTAS:
        return hidden
    return model.lm_head.layer_norm(nn.functional.gelu(model.lm_head.dense(hidden)))


def after_output_layer(config: PreTrainedConfig, logits: Tensor) -> Tensor:
    """The scale and the soft cap that a family gives its logits."""
    config = config.get_text_config()
    if divisor := _first(config, _DIVISORS):
        logits = logits / divisor
    if factor := _first(config, _FACTORS):
        logits = logits * factor
    if cap := _first(config, _CAPS):
        logits = (logits / cap).tanh() * cap
    return logits


def is_linear(module: nn.Module) -> bool:
    """Whether `module` is a product with its weight, a bias, and nothing else. A subclass may do more."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The repeated blocks of the transformers models in `model`."""
    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def linear_layers(model: PreTrainedModel) -> list[nn.Module]:
    """The linear layers of the body."""
    output = model.get_output_embeddings()
    return [module for module in model.base_model.modules() if is_linear(module) and module is not output]


def has_tied_embeddings(model: PreTrainedModel) -> bool:
    """Whether the output layer multiplies by the embedding's weight."""
    output = model.get_output_embeddings()
    return output is not None and output.weight is model.get_input_embeddings().weight


def text_body(model: PreTrainedModel) -> PreTrainedModel:
    """The body without its towers for images or sound."""
    return getattr(model.base_model, "language_model", model.base_model)


def is_mixture(model: nn.Module) -> bool:
    """Whether some layer routes its tokens to experts."""
    return any(name.endswith((".experts", ".router")) for name, _ in model.named_modules())


def expert_count(model: PreTrainedModel) -> int:
    """How many experts a router chooses among."""
    return _first(model.config.get_text_config(), ("num_experts", "num_local_experts", "n_routed_experts"))


def expert_weights(model: nn.Module) -> dict[str, tuple[nn.Module, str]]:
    """The fused weights, with a matrix for each expert: by full name, their module and their name in it."""
    return {
        f"{name}.{attribute}": (module, attribute)
        for name, module in model.named_modules()
        if name.endswith(".experts")
        for attribute, weight in (*module.named_parameters(recurse=False), *module.named_children())
        if len(getattr(weight, "shape", ())) == 3
    }


def router_coefficient(model: PreTrainedModel, override: float | None) -> float | None:
    """The weight of the routers' auxiliary loss, by default the config's. None for a model without that loss."""
    config = model.config.get_text_config()
    reports = "router_logits" in (text_body(model)._can_record_outputs or ())
    routes = reports and is_mixture(model) and getattr(config, "num_experts_per_tok", None)
    default = getattr(config, "router_aux_loss_coef", None) if routes else None
    if default is None and override is not None:
        raise CoachError(
            f"router_aux_loss_coef has no effect on this {model.config.model_type} model, which has no routers with an "
            "auxiliary loss: leave it out"
        )
    return default if override is None else override


def body_of(model: PreTrainedModel) -> PreTrainedModel:
    """The model without its head, and without a pooler: the engines refuse a parameter that gets no gradient."""
    body = model.base_model
    if getattr(body, "pooler", None) is not None:
        body.pooler = None
    return body


def score_classifier(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The family's sequence classifier, if that is a `score` layer on the last token, and otherwise None."""
    kind = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING.get(type(config), None)
    if kind is None or not is_causal(config):
        return None
    with torch.device("meta"):
        return kind if hasattr(kind(deepcopy(config)), "score") else None


def hidden_width(config: PreTrainedConfig) -> int:
    """The width of the body's output. OPT may project it down."""
    config = config.get_text_config()
    return _first(config, ("word_embed_proj_dim", "hidden_size"))


def stop_ids(model: PreTrainedModel) -> frozenset[int]:
    """Every token with which the model ends a response."""
    stops: set[int] = set()
    for source in (model.config.get_text_config(), getattr(model, "generation_config", None)):
        ids = getattr(source, "eos_token_id", None)
        stops.update([ids] if isinstance(ids, int) else ids or ())
    return frozenset(stops)


def small_config(family: str) -> PreTrainedConfig:
    """The config of a model of `family`, such as "gpt2", that is small enough to train anywhere in seconds."""
    widths: dict[str, Any] = {
        "opt": {"ffn_dim": 256, "word_embed_proj_dim": 64},
        "roberta": {"intermediate_size": 256},
        "llama": {"intermediate_size": 256},
    }
    sizes = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    return AutoConfig.for_model(family, bos_token_id=0, eos_token_id=2, **sizes, **widths.get(family, {}))


def _ropes(config: PreTrainedConfig) -> list[dict[str, Any]]:
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return [rope for rope in parameters.values() if isinstance(rope, dict)] or [parameters]


def _scaled(positions: int, rope: dict[str, Any]) -> int:
    """Some configs state the length before scaling. Llama 3's and LongRoPE's always state the one after it."""
    if rope.get("rope_type") not in ("yarn", "linear", "dynamic") or not rope.get("factor"):
        return positions
    return max(positions, int((rope.get("original_max_position_embeddings") or positions) * rope["factor"]))


@functools.cache
def _arguments(forward: Callable[..., Any]) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def _first(config: PreTrainedConfig, names: tuple[str, ...]) -> Any:
    return next((value for name in names if (value := getattr(config, name, None))), None)
