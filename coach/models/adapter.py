"""LoRA adapters on disk, in PEFT's format, and how their base models are found and recognised."""

import hashlib
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import PreTrainedModel

from coach.config.model import LoraConfig, source_of
from coach.errors import CoachError
from coach.models import families, origin, stored
from coach.models.lora import add_lora, mark_start, target_of
from coach.models.lora_layers import ADAPTER_SUFFIX, TOKEN_ADAPTER, Adapter, LoraExperts, add_token_rows
from coach.runs import checkpoint

log = logging.getLogger(__name__)

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
RECORD_FILE = "base_model.json"
"""Beside an adapter: the fingerprints of its base, the settings that decide its results, and a key to its place.

An adapter is made to be shared, so it names no local path. With the key, coach finds a local base in the checkpoints
beside the adapter, or in a note that it left in its cache."""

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

_KNOWN_INITS = (True, False, "gaussian", "eva", "orthogonal")
"""The values of `init_lora_weights` that leave the base's weights alone, as PiSSA, OLoRA and LoftQ do not."""


def is_adapter(name: str | Path) -> bool:
    """Whether `name` is a folder with an adapter."""
    return (Path(name) / CONFIG_FILE).exists()


def read_weights(folder: Path) -> dict[str, Tensor]:
    """An adapter's tensors, named as coach's layers name them. `attach` works out the names of the experts'."""
    if not (folder / WEIGHTS_FILE).exists():
        raise CoachError(f"{folder} has an {CONFIG_FILE} but no {WEIGHTS_FILE}")
    weights = {}
    for key, value in origin.read_tensor_file(folder / WEIGHTS_FILE).items():
        name = key.removeprefix(_PREFIX).replace(_PEFT_ROWS, _ROWS)
        if ".original_module." in name:  # the base's weight, beside a copy that trained
            continue
        name = name.replace(".modules_to_save.", ".")
        weights[name.removesuffix(".weight") if ".lora_" in name else name.replace(_WRAPPED, "")] = value
    return weights


def vocabulary_size(folder: Path) -> int | None:
    """The vocabulary size of an adapter that brings its own embeddings, as one with added tokens does."""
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
    origin.of(model)  # fingerprint it before any of its weights is replaced
    rank, alpha = config["r"], config["lora_alpha"] * (config["r"] ** 0.5 if config.get("use_rslora") else 1)
    weights, rows = _fold_embeddings(model, weights, config, alpha / rank)
    from_peft = {peft_name: name for name, peft_name in _wrappers(_targeted_experts(model, folder, config)).items()}
    weights = {_renamed(name, from_peft) if ".lora_" in name else name: weight for name, weight in weights.items()}
    targets = [target_of(name.removesuffix(".lora_A")) for name in weights if name.endswith(".lora_A")]
    add_lora(model, LoraConfig(lora_rank=rank, lora_alpha=alpha, lora_targets=targets))
    for name, ids in rows.items():
        add_token_rows(model, ids, [model.get_submodule(name)])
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
    origin.write_json(folder / CONFIG_FILE, config)


def _targeted_experts(model: PreTrainedModel, folder: Path, config: dict[str, Any]) -> list[str]:
    """The fused weights that an adapter names, in the model's order. Its names may be those of a model with a head."""
    fused, targeted = list(families.expert_weights(model)), set()
    for target in config.get("target_parameters") or ():
        named = {name for name in fused if f".{name}".endswith(f".{target}") or target.endswith(f".{name}")}
        if not named:
            raise CoachError(f"{folder} adapts {target}, which is no weight of experts: merge it with PEFT first")
        targeted |= named
    return [name for name in fused if name in targeted]


def _wrappers(fused: list[str]) -> dict[str, str]:
    """PEFT's name for the adapter of each fused weight. It wraps the experts once for each, the first innermost."""
    names, depths = {}, Counter[str]()
    for weight in reversed(fused):
        experts = weight.rpartition(".")[0]
        names[weight + ADAPTER_SUFFIX] = experts + _WRAPPED * depths[experts]
        depths[experts] += 1
    return names


def _renamed(name: str, owners: dict[str, str]) -> str:
    owner, dot, attribute = name.rpartition(".")
    return owners.get(owner, owner) + dot + attribute


def _read_config(folder: Path) -> dict[str, Any]:
    config = origin.read_json(folder / CONFIG_FILE)
    if config.get("peft_type") != "LORA":
        raise unsupported(folder, f"the peft_type {config.get('peft_type')}")
    for option, value in config.items():
        known = value in _KNOWN_INITS if option == "init_lora_weights" else option in _KNOWN_OPTIONS or not value
        if not known:
            raise unsupported(folder, f"{option}={value!r}")
    return {"r": 8, "lora_alpha": 8} | config  # PEFT's defaults


def reshape_embeddings(model: PreTrainedModel, size: int, tied: bool) -> None:
    """Give `model` a vocabulary of `size`, and unless it is to stay `tied`, an output layer of its own."""
    if size != len(model.get_input_embeddings().weight):
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(size, mean_resizing=False)
    if families.has_tied_embeddings(model) and not tied:
        output = model.get_output_embeddings()
        output.weight = nn.Parameter(stored.data_of(output.weight).to(torch.float32, copy=True))
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def _fold_embeddings(
    model: PreTrainedModel, weights: Mapping[str, Tensor], config: Mapping[str, Any], scaling: float
) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """Turn what an adapter does to the embedding and the output layer into full weights, and reshape `model` for them.

    PEFT may adapt those layers, add tokens to them, or untie them. The rows of single tokens stay rows if nothing else
    changes the layers. Returns the new `weights`, and the ids of such rows by layer.
    """
    layers = {name: layer for name, layer in model.named_modules() if layer is model.get_input_embeddings()}
    layers |= {name: layer for name, layer in model.named_modules() if layer is model.get_output_embeddings()}
    weights = {key.replace(f".{TOKEN_ADAPTER}.weight", ".weight"): value for key, value in weights.items()}
    rows = {name: _token_ids(name, config) for name in layers if f"{name}.{TOKEN_ADAPTER}{_ROWS}" in weights}
    parts = ("weight", "lora_A", "lora_embedding_A")
    if not any(f"{name}.{part}" in weights for name in layers for part in parts):
        return weights, rows

    saved, tied = tuple(f".{name}" for name in config.get("modules_to_save") or ()), families.has_tied_embeddings(model)
    copied = {name for name in layers if f".{name}".endswith(saved)}  # PEFT trains a copy, which is tied to nothing
    replaced = {name: weights.pop(f"{name}.weight") for name in layers if f"{name}.weight" in weights}
    shared = [replaced[name] for name in replaced if tied and (name not in copied or config.get("ensure_weight_tying"))]
    folded = {}
    for name, layer in layers.items():
        full = replaced.get(name, shared[0] if shared else stored.data_of(layer.weight)).float()
        if f"{name}.lora_A" in weights:
            full = full + weights.pop(f"{name}.lora_B").float() @ weights.pop(f"{name}.lora_A").float() * scaling
        if f"{name}.lora_embedding_A" in weights:
            a, b = (weights.pop(f"{name}.lora_embedding_{matrix}").float() for matrix in "AB")
            full = full + (b @ a).T * scaling
        for owner in rows.keys() if tied else rows.keys() & {name}:
            full = full.index_copy(0, torch.tensor(rows[owner]), weights[f"{owner}.{TOKEN_ADAPTER}{_ROWS}"].float())
        folded[name] = full
    changed = {name for name in layers if not torch.equal(folded[name], stored.data_of(layers[name].weight).float())}
    first, *others = folded.values()
    reshape_embeddings(model, len(first), tied=all(torch.equal(first, other) for other in others))
    if changed - copied:
        log.info("the adapter changes %s, which is therefore trained in full", " and ".join(sorted(changed - copied)))
    rest = {key: value for key, value in weights.items() if not key.endswith(TOKEN_ADAPTER + _ROWS)}
    return rest | {f"{name}.weight": folded[name] for name in changed | copied}, {}


def _token_ids(layer: str, config: Mapping[str, Any]) -> list[int]:
    ids = config.get("trainable_token_indices") or []
    if isinstance(ids, dict):  # its names may be those of a model with a head
        return next((ids[name] for name in ids if layer.endswith(name) or name.endswith(layer)), [])
    return ids


def base_of(name: str | Path) -> str | None:
    """The model that the adapter in the folder `name` belongs to, or None if `name` is no adapter."""
    folder, options = Path(name), source_of(name)
    if not is_adapter(name):
        if options.base:
            raise CoachError(f"base has no effect, since {name} is no adapter: leave it out")
        return None
    config = origin.read_json(folder / CONFIG_FILE)
    named = config.get("base_model_name_or_path")
    if named and config.get("revision") and not Path(named).is_dir():
        named = f"{named}@{config['revision']}"
    local = (place for place in _candidate_folders(folder) if Path(place).is_dir())
    return resolve_base(name, named or next(local, ""))


def resolve_base(name: str | Path, recorded: str) -> str:
    """The base of the adapter or checkpoint `name`: the `recorded` one, unless the user names another."""
    options = source_of(name)
    base = options.base or recorded
    if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        where = f"is no longer in {base}" if base else "was a local folder, which cannot be found from here"
        raise CoachError(f"the base model of {name} {where}: name it with --base")
    if is_adapter(base):
        raise CoachError(f"{base} is an adapter, so it cannot be the base of {name}: merge it with `coach export`")
    if options.revision and Path(base).is_dir():
        raise CoachError(f"revision has no effect on the folder {base}, the base of {name}: leave it out")
    return f"{base.partition('@')[0]}@{options.revision}" if options.revision else base


def record_of(folder: Path) -> dict[str, Any]:
    """What coach wrote about the base of the adapter in `folder`. Empty if the adapter is from elsewhere."""
    return origin.read_json(folder / RECORD_FILE) if (folder / RECORD_FILE).exists() else {}


def check_base(folder: Path, base: PreTrainedModel) -> None:
    """Refuse a base with other weights than those that the adapter in `folder` was trained on."""
    if not origin.has_weights(base, record_of(folder).get("weights", {})):
        raise CoachError(
            f"the base {origin.of(base).name} has other weights than those that {folder} was trained on. Name a copy "
            "of the original with --base, or merge the adapter into this one with `coach export --accept_changes`"
        )


def write_record(folder: Path, model: PreTrainedModel) -> dict[str, str | None]:
    """Describe the base of `model` beside its adapter. Returns the entries that name it in PEFT's config."""
    base = origin.of(model)
    record: dict[str, Any] = {"weights": base.weights, "settings": origin.result_settings(model.config)}
    if local := Path(base.name).is_absolute():
        record["key"] = _base_key(base.name, base.weights)
        note = _note_path(record["key"])
        try:
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.write_text(base.name, encoding="utf-8")
        except OSError as error:
            log.warning("cannot note where this adapter's base lies, so loading it may need --base: %s", error)
    origin.write_json(folder / RECORD_FILE, record)
    repository, _, revision = ("" if local else base.name).partition("@")
    return {"base_model_name_or_path": repository or None, "revision": revision or None}


def _candidate_folders(folder: Path) -> Iterator[str]:
    if not (key := str(record_of(folder).get("key", ""))).isalnum():
        return
    for path in checkpoint.find(folder.absolute().parent / "checkpoints").values():
        with suppress(checkpoint.DamagedCheckpoint):
            for saved in checkpoint.Manifest.read(path).models.values():
                if _base_key(saved.description["base"], saved.description.get("base_weights", {})) == key:
                    yield saved.description["base"]
    with suppress(OSError):
        yield _note_path(key).read_text(encoding="utf-8")


def _base_key(path: str, weights: dict[str, str]) -> str:
    return hashlib.sha256(f"{path} {weights.get('body')}".encode()).hexdigest()[:16]


def _note_path(key: str) -> Path:
    return Path(os.environ.get("COACH_CACHE") or "~/.cache/coach").expanduser() / "bases" / key
