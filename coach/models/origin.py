"""What a model was loaded from: enough to know its base again, and to export what training does not change."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from coach.models import families, source, stored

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


@dataclass(frozen=True)
class Origin:
    """It is read when the model is loaded, since by the end of a run the hub or the folder may be away."""

    name: str = ""
    """An absolute path or a hub name, if it is known with @COMMIT. Empty for weights that lie nowhere."""
    files: dict[str, bytes] = field(default_factory=dict)
    """The config as it was written, the model's own code, its processor and its licence."""
    unused: dict[str, Tensor] = field(default_factory=dict)
    """Tensors of its files that transformers does not run, such as layers for multi-token prediction."""
    weights: dict[str, str] = field(default_factory=dict)
    """Fingerprints of the `body`, and of a language model's `head`, before any adapter or training."""

    def __deepcopy__(self, memo: Any) -> "Origin":
        return self


def read(name: str | Path, config: PreTrainedConfig) -> Origin:
    """That of the model `name`, without its tensors."""
    place = source.pinned(name)
    return Origin(place, source.read_files(place, _FILES + _PROCESSOR_FILES * (config.get_text_config() is not config)))


def of(model: PreTrainedModel) -> Origin:
    """The origin of `model`. The first call takes the fingerprints, so it must come before anything is changed."""
    origin = getattr(model.base_model, "coach_origin", None)
    if origin is None:  # the user loaded it, from a revision that transformers does not record
        name = model.name_or_path
        origin = read(name, model.config) if name else Origin()
        origin = origin if Path(name).is_dir() else replace(origin, name=name)
    if not origin.weights:
        origin = replace(origin, weights=_fingerprints(model))
    assign(model, origin)
    return origin


def assign(model: PreTrainedModel, origin: Origin) -> None:
    """The body keeps it, so that it survives a change of head."""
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
    found = {"body": _fingerprint(parameters[name] for name in parameters if not name.startswith("pooler."))}
    return found | ({"head": _fingerprint(head)} if head else {})


def _fingerprint(parameters: Iterable[Tensor]) -> str:
    """Every value counts, but not its type in the files, nor the tensor's name, which releases of transformers change.

    A sum of integers is exact, and many times faster than a hash.
    """
    digests = []
    for parameter in parameters:
        values = stored.data_of(parameter).flatten()
        sums = [int(part.float().view(torch.int32).sum()) for part in values.split(2**20)]
        digests.append(str([sums, values[:: max(1, len(values) // 16) | 1].float().tolist()]))
    return hashlib.sha256("".join(sorted(digests)).encode()).hexdigest()[:16]
