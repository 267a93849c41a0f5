"""Where a model comes from: its files, in a folder or on the hub, and a record of them on the loaded model.

The record is enough to recognise the base again, and to export what training does not change.
"""

import hashlib
import json
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_relative_imports
from transformers.utils.hub import cached_file, cached_files

from coach.config.model import source_of
from coach.downloads import downloading
from coach.errors import CoachError
from coach.models import families, stored

_FILES = ("config.json", "LICENSE", "LICENSE.txt", "NOTICE")
_PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
    "chat_template.json",
)
# Paths and versions; what only transformers' own heads, losses and outputs read; and what coach sets or turns off.
_NO_EFFECT = re.compile(
    r"_.*|.*_version|(torch_)?dtype|architectures|auto_map|quantization_config|tokenizer_class|task_specific_params"
    r"|use_cache|return_dict|output_(attentions|hidden_states|router_logits)|gradient_checkpointing"
    r"|id2label|label2id|problem_type|(bos|pad)_token_id|is_decoder|score_statistics|scores_after_eos"
    r"|.*dropout.*|.*_pdrop|layerdrop|initializer_range|init_std"
)


def locate(name: str | Path) -> tuple[str, str | None]:
    """The folder or the repository that `name` stands for, and the revision that is meant."""
    revision = source_of(name).revision
    if Path(name).is_dir():
        if revision and not Path(name, "adapter_config.json").exists():  # an adapter's is that of its base
            raise CoachError(f"revision has no effect on the folder {name}, only on a hub name: leave it out")
        return str(name), None
    repository, _, suffix = str(name).partition("@")
    if suffix and revision and suffix != revision:
        raise CoachError(f"{name} names a revision, and revision is {revision}: keep one")
    return repository, suffix or revision


def pinned(name: str | Path) -> str:
    """A name that means the same model later and elsewhere: an absolute path, or NAME@COMMIT."""
    if Path(name).is_dir():
        return str(Path(name).resolve())
    config = find_file(name, "config.json")
    return f"{locate(name)[0]}@{config.parent.name}" if config else str(name)


def find_file(name: str | Path, file: str) -> Path | None:
    """One of the model's files, downloaded if need be, or None if it has none of that name."""
    place, revision = locate(name)
    if Path(place).is_dir():
        return Path(place, file) if Path(place, file).is_file() else None
    with downloading(place, revision, file) as fetched:
        try:
            return Path(cached_file(place, file, revision=revision, local_files_only=fetched))
        except (OSError, ValueError):
            return None


def read_files(name: str | Path, files: tuple[str, ...]) -> dict[str, bytes]:
    """Those of `files` that the model has, and the Python code that their `auto_map` names."""
    contents, pending = dict[str, bytes](), list(files)
    while pending:
        if (file := pending.pop()) in contents or (path := find_file(name, file)) is None:
            continue
        contents[file] = path.read_bytes()
        if file.endswith(".py"):
            modules = get_relative_imports(path)
        else:
            modules = _named_modules(read_json(path)) if file.endswith("config.json") else []
        # One that is in another repository, as in owner/name--module.Class, is fetched from there.
        pending += (f"{module}.py" for module in modules if module.isidentifier())
    return contents


def read_json(path: Path) -> dict[str, Any]:
    """A file with one JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise CoachError(f"{path} is not JSON: {error}") from error
    if not isinstance(content, dict):
        raise CoachError(f"{path} must hold a JSON object, not {type(content).__name__}")
    return content


def write_json(path: Path, content: Any) -> None:
    """Write `content` as transformers would."""
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_tensors(name: str | Path) -> dict[str, Tensor]:
    """All tensors of a model, under their names in its files. They are mapped, so only their use reads them."""
    for weights_file in ("model.safetensors", "pytorch_model.bin"):
        if path := find_file(name, weights_file):
            return read_tensor_file(path)
        if index := find_file(name, f"{weights_file}.index.json"):
            parts = sorted(set(read_json(index).get("weight_map", {}).values()))
            place, revision = locate(name)
            try:
                with downloading(place, revision, *parts) as fetched:
                    paths = cached_files(place, parts, revision=revision, local_files_only=fetched)  # several at a time
            except OSError as error:
                raise CoachError(f"{name} lacks some of its weights: {str(error).splitlines()[0]}") from error
            return {key: tensor for path in paths for key, tensor in read_tensor_file(Path(path)).items()}
    return {}


def read_tensor_file(path: Path) -> dict[str, Tensor]:
    """A safetensors file, or a torch file of plain tensors."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        with path.open("rb") as file:
            mapped = file.read(2) == b"PK"  # torch's first format cannot be mapped
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mapped)
    except (OSError, RuntimeError, EOFError, SafetensorError, pickle.UnpicklingError) as error:
        raise CoachError(f"cannot read {path} as a file of tensors: {str(error).partition(chr(10))[0]}") from error


def _named_modules(config: dict[str, Any]) -> list[str]:
    entries = config.get("auto_map") or ()
    entries = entries.values() if isinstance(entries, dict) else entries
    classes = [name for entry in entries for name in (entry if isinstance(entry, list) else [entry]) if name]
    return [name.rpartition(".")[0] for name in classes]


@dataclass(frozen=True)
class Origin:
    """What a model was loaded from. It is read at once, since the hub or the folder may be gone by the run's end."""

    name: str = ""
    """An absolute path or a hub name, if it is known with @COMMIT. Empty for weights that are in no file."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The config as it was written, the model's own code, its processor and its licence."""
    unused: dict[str, Tensor] = field(default_factory=dict)
    """Tensors of its files that transformers does not run, such as layers for multi-token prediction."""
    weights: dict[str, str] = field(default_factory=dict)
    """Fingerprints of the `body`, and of a language model's `head`, before any adapter or training."""

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self


def read(name: str | Path, config: PreTrainedConfig) -> Origin:
    """The origin of the model `name`, without its tensors."""
    place = pinned(name)
    return Origin(place, read_files(place, _FILES + _PROCESSOR_FILES * (config.get_text_config() is not config)))


def of(model: PreTrainedModel) -> Origin:
    """The origin of `model`. The first call takes the fingerprints, so it must come before anything is changed."""
    recorded = getattr(model.base_model, "coach_origin", None)
    if recorded is None:  # the user loaded it, from a revision that transformers does not record
        name = model.name_or_path
        recorded = read(name, model.config) if name else Origin()
        recorded = recorded if Path(name).is_dir() else replace(recorded, name=name)
    if not recorded.weights:
        recorded = replace(recorded, weights=_fingerprints(model))
    assign(model, recorded)
    return recorded


def assign(model: PreTrainedModel, origin: Origin) -> None:
    """Set the origin of `model`. The body keeps it, so that it survives a change of head."""
    model.base_model.coach_origin = origin


def result_settings(config: PreTrainedConfig) -> dict[str, Any]:
    """What in a config decides the model's results, as JSON data. A part's settings are named as in `text_config.x`."""
    settings: dict[str, Any] = {"first_position": families.first_position(config)}

    def add(prefix: str, entries: Mapping[str, Any]) -> None:
        for name, value in entries.items():
            if _NO_EFFECT.fullmatch(name):
                continue
            if isinstance(value, dict) and name.endswith("_config"):
                add(f"{prefix}{name}.", value)
            elif name == "rope_parameters" and value:
                settings[f"{prefix}rope_theta"] = value.get("rope_theta")
                settings[prefix + name] = {key: value[key] for key in value if key not in ("rope_theta", "type")}
            else:
                settings[prefix + name] = value

    add("", json.loads(config.to_json_string(use_diff=False)))
    return settings


def changed_settings(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[str]:
    """The names in which two `result_settings` differ. A release of transformers may add and remove names."""
    return [name for name in before if name in after and before[name] != after[name]]


def has_weights(model: PreTrainedModel, expected: Mapping[str, str]) -> bool:
    """Whether `model` was loaded with the `expected` fingerprints, in the parts that it has."""
    return all(of(model).weights.get(part, fingerprint) == fingerprint for part, fingerprint in expected.items())


def _fingerprints(model: PreTrainedModel) -> dict[str, str]:
    parameters = dict(model.base_model.named_parameters())
    body = {id(parameter) for parameter in parameters.values()}
    head = [parameter for parameter in model.parameters() if id(parameter) not in body and model.can_generate()]
    fingerprints = {"body": _fingerprint(parameters[name] for name in parameters if not name.startswith("pooler."))}
    return fingerprints | ({"head": _fingerprint(head)} if head else {})


def _fingerprint(parameters: Iterable[Tensor]) -> str:
    """Every value counts, but not its type in the files, nor the tensor's name, which releases of transformers change.

    A sum of integers is exact, and many times faster than a hash.
    """
    digests = []
    for parameter in parameters:
        values = stored.data_of(parameter).flatten()
        sums = [_sum_of_bits(part) for part in values.split(2**20)]
        digests.append(str([sums, values[:: max(1, len(values) // 16) | 1].float().tolist()]))
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:16]


def _sum_of_bits(values: Tensor) -> int:
    """The sum of the values' fp32 forms, each read as an integer."""
    if values.dtype != torch.bfloat16 or len(values) % 2**11:
        return int(values.float().view(torch.int32).sum())
    # A bf16 value is the upper half of its fp32 form, and short rows of those halves cannot overflow an int32.
    return int(values.view(torch.int16).view(-1, 2**11).sum(dim=1, dtype=torch.int32).sum()) << 16
