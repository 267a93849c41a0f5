"""An export's tokenizer. It keeps the base's own files, which older releases of transformers and other tools read."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coach.models import source

CONFIG_FILE = "tokenizer_config.json"
_SPECIAL_FILE = "special_tokens_map.json"
_VOCABULARIES = ("tokenizer.model", "vocab.json", "merges.txt", "vocab.txt")
STATE_FILES = (CONFIG_FILE, _SPECIAL_FILE, "tokenizer.json", "added_tokens.json")
"""They also hold what a program may change, such as added tokens."""

_LOCAL = re.compile(r"_?name_or_path|.*_file|is_local|local_files_only|cache_dir")
_SETTINGS = ("pad_token", "padding_side")
"""What an export of a reward model changes."""


@dataclass(frozen=True)
class _Loaded:
    """A tokenizer's files, and what it was when it had just been read from them."""

    files: dict[str, bytes]
    state: str
    settings: dict[str, Any]

    def __deepcopy__(self, memo: Any) -> "_Loaded":
        return self


def remember(tokenizer: Any, name: str) -> None:
    """Let a tokenizer that was just loaded from `name` keep its files."""
    files = source.read_files(name, (*STATE_FILES, *_vocabularies(tokenizer)))
    tokenizer.coach_loaded = _Loaded(files, _state(tokenizer), _settings(tokenizer))


def write(tokenizer: Any, folder: Path) -> None:
    """Save it: as it was loaded, but for its template and its padding, unless more of it has changed."""
    tokenizer.save_pretrained(folder)
    if not hasattr(tokenizer, "backend_tokenizer"):
        return
    loaded = getattr(tokenizer, "coach_loaded", None)
    unchanged = loaded is not None and loaded.state == _state(tokenizer) and CONFIG_FILE in loaded.files
    if loaded is not None:
        files = loaded.files
    else:  # the user loaded it
        files = source.read_files(tokenizer.name_or_path, _vocabularies(tokenizer)) if tokenizer.name_or_path else {}
    for name, content in files.items():
        if unchanged or name not in STATE_FILES:
            (folder / name).write_bytes(content)
    config = source.read_json(folder / CONFIG_FILE)
    if loaded is not None and unchanged:
        changes = {name: value for name, value in _settings(tokenizer).items() if value != loaded.settings[name]}
        config |= changes
        # transformers may have chosen the class by the model's name or config, which do not go with these files.
        if (kind := type(tokenizer).__name__).removesuffix("Fast") != _class_in(config):
            config |= {"tokenizer_class": kind} | tokenizer.special_tokens_map
        if "pad_token" in changes and _SPECIAL_FILE in files:
            source.write_json(
                folder / _SPECIAL_FILE, json.loads(files[_SPECIAL_FILE]) | {"pad_token": changes["pad_token"]}
            )
    if config.pop("chat_template", None) and (template := tokenizer.chat_template):  # older tools look only here
        named = isinstance(template, dict)
        config["chat_template"] = [{"name": key, "template": template[key]} for key in template] if named else template
    source.write_json(folder / CONFIG_FILE, _portable(config, tokenizer, saved_anew=not unchanged))


def _portable(config: dict[str, Any], tokenizer: Any, saved_anew: bool) -> dict[str, Any]:
    """Without local paths, and under the names that transformers 4 and 5 both know."""
    config = {name: value for name, value in config.items() if not _LOCAL.fullmatch(name)}
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
        config.setdefault("model_input_names", list(tokenizer.model_input_names))
    elif saved_anew or "backend" in config:  # release 4 would add those that its class adds by default
        ids = tokenizer("a")["input_ids"]
        config["add_bos_token"] = len(ids) > 1 and ids[0] == tokenizer.bos_token_id
        config["add_eos_token"] = len(ids) > 1 and ids[-1] == tokenizer.eos_token_id
    return config


def _class_in(config: dict[str, Any]) -> str:
    name = str(config.get("tokenizer_class")).removesuffix("Fast")
    return "TokenizersBackend" if name == "PreTrainedTokenizer" else name


def _vocabularies(tokenizer: Any) -> tuple[str, ...]:
    own = (name for name in getattr(tokenizer, "vocab_files_names", {}).values() if name not in STATE_FILES)
    return (*_VOCABULARIES, *own)


def _settings(tokenizer: Any) -> dict[str, Any]:
    return {name: getattr(tokenizer, name) for name in _SETTINGS}


def _state(tokenizer: Any) -> str:
    """All that a program is likely to change, but for the template and `_SETTINGS`."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    steps = [getattr(backend, step, None) for step in ("normalizer", "pre_tokenizer", "post_processor", "decoder")]
    special = {name: token for name, token in tokenizer.special_tokens_map.items() if name not in _SETTINGS}
    plain = [getattr(tokenizer, name) for name in ("model_max_length", "truncation_side", "added_tokens_decoder")]
    return repr([len(tokenizer), special, plain, [step and step.__getstate__() for step in steps]])
