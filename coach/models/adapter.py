"""LoRA adapters on disk, in PEFT's format."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedModel

from coach.config.model import LoraConfig
from coach.errors import CoachError
from coach.models import embeddings, families, origin, source, token_rows
from coach.models.experts import ADAPTER_SUFFIX
from coach.models.lora import add_lora, mark_start, target_of
from coach.models.lora_layers import Adapter, LoraExperts

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."
_WRAPPED = ".base_layer"
_ROWS, _PEFT_ROWS = ".lora_rows", ".trainable_tokens_delta"
_VOCABULARY = re.compile(r"(embed_tokens|embed_in|embed_out|wte|word_embeddings|lm_head)(\.token_adapter)?\.weight$")

_KNOWN_OPTIONS = {
    # coach follows these.
    *("peft_type", "base_model_name_or_path", "revision", "r", "lora_alpha", "use_rslora", "target_parameters"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying"),
    # The tensors show what these chose.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias", "fan_in_fan_out"),
    # These change no result of a trained adapter, or only together with an option that is not listed.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "runtime_config"),
    *("eva_config", "megatron_core", "qalora_group_size"),
}
"""An adapter that sets any other of PEFT's options is refused."""

_KNOWN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base's weights alone, as PiSSA, OLoRA and LoftQ do not."""


def is_adapter(name: str | Path) -> bool:
    """Whether `name` is a folder with an adapter."""
    return (Path(name) / CONFIG_FILE).exists()


def read_weights(folder: Path) -> dict[str, Tensor]:
    """An adapter's tensors, named as coach's layers name them. `attach` works out the names of the experts'."""
    if not (folder / WEIGHTS_FILE).exists():
        raise CoachError(f"{folder} has an {CONFIG_FILE} but no {WEIGHTS_FILE}")
    weights = {}
    for key, value in source.read_tensor_file(folder / WEIGHTS_FILE).items():
        name = key.removeprefix(_PREFIX).replace(_PEFT_ROWS, _ROWS)
        if ".original_module." in name:  # the base's own, beside a copy that trained
            continue
        name = name.replace(".modules_to_save.", ".")
        weights[name.removesuffix(".weight") if ".lora_" in name else name.replace(_WRAPPED, "")] = value
    return weights


def vocabulary_size(folder: Path) -> int | None:
    """That of an adapter which brings its own embeddings, as one with added tokens does."""
    weights = read_weights(folder) if (folder / WEIGHTS_FILE).exists() else {}
    return next((len(weights[name]) for name in weights if _VOCABULARY.search(name)), None)


def unsupported(folder: Path, what: str) -> CoachError:
    """The error for an adapter that coach would run otherwise than PEFT does."""
    return CoachError(
        f"{folder} is not a plain LoRA adapter: it has {what}. Merge it with PEFT, and start from the merged model: "
        "`PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(folder)`, with the tokenizer"
    )


@torch.no_grad()
def attach(model: PreTrainedModel, folder: Path, weights: dict[str, Tensor]) -> None:
    """Put the adapter of `folder` on `model`, trainable, and make it part of the reference."""
    config = _read_config(folder)
    origin.of(model)  # before any of its weights is replaced
    rank, alpha = config["r"], config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
    weights, rows = embeddings.fold(model, weights, config, alpha / rank)
    ours = {theirs: ours for ours, theirs in _wrappers(_targeted_experts(model, folder, config)).items()}
    weights = {_renamed(name, ours) if ".lora_" in name else name: weight for name, weight in weights.items()}
    targets = [target_of(name.removesuffix(".lora_A")) for name in weights if name.endswith(".lora_A")]
    add_lora(model, LoraConfig(lora_rank=rank, lora_alpha=alpha, lora_targets=targets))
    for name, ids in rows.items():
        token_rows.add(model, ids, [model.get_submodule(name)])
    parameters = dict(model.named_parameters(remove_duplicate=False))
    for name, weight in weights.items():
        if name not in parameters or parameters[name].shape != weight.shape:
            raise CoachError(
                f"the adapter in {folder} does not fit its base model at {name}: name the model that it was trained "
                "on with --base"
            )
        parameters[name].requires_grad_(True).copy_(weight)
    for name, weight in weights.items():
        if not torch.equal(parameters[name], weight.float()):
            raise unsupported(folder, f"a {name} of its own, which the base shares with another module")
    mark_start(model, parameters)


def write(
    folder: Path,
    weights: dict[str, Tensor],
    trained: Collection[str],
    layers: dict[str, Adapter],
    *,
    options: Mapping[str, Any],
) -> None:
    """Write the `trained` ones of `weights` as an adapter. `options` are further entries of its config."""
    owner = {name: name.rpartition(".")[0] for name in weights}
    in_full = {owner[name] for name in trained if owner[name] not in layers and not name.endswith(("bias", _ROWS))}
    biased = {owner[name] for name in trained if name.endswith("bias")} - in_full
    fused = [target_of(name) for name, layer in layers.items() if isinstance(layer, LoraExperts)]
    wrappers, tensors = _wrappers(fused), {}
    depths = Counter(name.rpartition(".")[0] for name in fused) + Counter(layers.keys())
    for name, weight in weights.items():
        if name in trained or owner[name] in in_full:
            inner = {owner[name]: owner[name] + _WRAPPED * depths[owner[name]]}
            key = f"{_renamed(name, wrappers)}.weight" if ".lora_" in name else _renamed(name, inner)
            key = name.removesuffix(_ROWS) + _PEFT_ROWS if name.endswith(_ROWS) else key
            tensors[_PREFIX + key] = weight.clone()  # safetensors refuses tied tensors
    first = next(iter(layers.values()))
    config = {
        "peft_type": "LORA",
        **options,
        "r": first.r,
        "lora_alpha": first.lora_alpha,
        "target_modules": [name for name in layers if name not in wrappers],
        "fan_in_fan_out": first.fan_in_fan_out,
        "bias": "none" if not biased else "lora_only" if biased <= layers.keys() else "all",
        "modules_to_save": sorted(in_full) or None,
    }
    if fused:
        config["target_parameters"] = fused
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})
    source.write_json(folder / CONFIG_FILE, config)


def _targeted_experts(model: PreTrainedModel, folder: Path, config: dict[str, Any]) -> list[str]:
    """The fused weights that an adapter names, in the model's order. Its names may be those of a model with a head."""
    fused, found = list(families.expert_weights(model)), set()
    for target in config.get("target_parameters") or ():
        named = {name for name in fused if f".{name}".endswith(f".{target}") or target.endswith(f".{name}")}
        if not named:
            raise CoachError(f"{folder} adapts {target}, which is no weight of experts: merge it with PEFT first")
        found |= named
    return [name for name in fused if name in found]


def _wrappers(fused: list[str]) -> dict[str, str]:
    """PEFT's name for the adapter of each fused weight. It wraps the experts once for each, the first innermost."""
    names, depths = {}, Counter[str]()
    for weight in reversed(fused):
        experts = weight.rpartition(".")[0]
        names[weight + ADAPTER_SUFFIX] = experts + _WRAPPED * depths[experts]
        depths[experts] += 1
    return names


def _renamed(name: str, owners: dict[str, str]) -> str:
    owner, dot, own = name.rpartition(".")
    return owners.get(owner, owner) + dot + own


def _read_config(folder: Path) -> dict[str, Any]:
    config = source.read_json(folder / CONFIG_FILE)
    if config.get("peft_type") != "LORA":
        raise unsupported(folder, f"the peft_type {config.get('peft_type')}")
    for option, value in config.items():
        known = value in _KNOWN_STARTS if option == "init_lora_weights" else option in _KNOWN_OPTIONS or not value
        if not known:
            raise unsupported(folder, f"{option}={value!r}")
    return {"r": 8, "lora_alpha": 8} | config  # PEFT's defaults
