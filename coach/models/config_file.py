"""An export's config.json. It keeps the base's own form, which older releases of transformers read too.

transformers 5 moves entries such as `rope_theta`, and release 4 takes its defaults for them without a word.
"""

from collections.abc import Mapping
from copy import deepcopy
from json import loads
from typing import Any

from transformers import PreTrainedConfig

from coach.models import origin

_DROPPED = ("_name_or_path", "quantization_config")


def content(config: PreTrainedConfig, written: bytes | None, dtype: str) -> dict[str, Any]:
    """The entries of `config`, for weights of `dtype`. `written` is the file that it was once loaded from."""
    entries = loads(config.to_json_string())
    if written and (base := loads(written)).get("model_type") == config.model_type:
        updated = _updated(base, _entries(_parsed(config, base)), _entries(config))
        updated.pop("num_labels", None)  # id2label says it
        if config.num_labels != 2:
            updated |= {name: entries[name] for name in ("id2label", "label2id")}
        # A setting that the base has in an older form would override a change to its newer one.
        if origin.result_settings(_parsed(config, updated)) == origin.result_settings(config):
            entries = updated
    return _portable(entries | _older_rope(entries) | {"dtype": dtype}, dtype)


def _parsed(like: PreTrainedConfig, entries: dict[str, Any]) -> PreTrainedConfig:
    return type(like).from_dict(deepcopy(entries))


def _entries(config: PreTrainedConfig) -> dict[str, Any]:
    return loads(config.to_json_string(use_diff=False))


def _updated(written: Mapping[str, Any], loaded: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """`written`, with what has changed between `loaded` and `now`."""
    result = {name: value for name, value in written.items() if name in now or name not in loaded}
    for name, value in now.items():
        if name not in loaded or loaded[name] != value:
            part = name.endswith("_config") and all(isinstance(one.get(name), dict) for one in (written, loaded, now))
            result[name] = _updated(written[name], loaded[name], value) if part else value
    return result


def _portable(entries: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    result = {
        name: _portable(value, dtype) if name.endswith("_config") and isinstance(value, dict) else value
        for name, value in entries.items()
        if name not in _DROPPED
    }
    return result | {name: dtype for name in ("dtype", "torch_dtype") if name in result}


def _older_rope(entries: Mapping[str, Any]) -> dict[str, Any]:
    """What release 4 reads, for a base that release 5 wrote."""
    if "rope_theta" not in (rope := entries.get("rope_parameters") or {}):
        return {}
    older = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    scaled = rope.get("rope_type", "default") != "default"
    return older | ({"rope_scaling": {name: rope[name] for name in rope if name not in older}} if scaled else {})
