"""Finding the base of an adapter, and knowing it again.

An adapter is made to be shared, so it names no local path. coach finds such a base in the checkpoints beside the
adapter, or in a note that it left in its cache.
"""

import hashlib
import logging
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from coach.config.model import source_of
from coach.errors import CoachError
from coach.models import adapter, origin, source
from coach.runs import checkpoint

log = logging.getLogger(__name__)

RECORD_FILE = "base_model.json"
"""Beside an adapter: the fingerprints of its base, the settings that decide its results, and a key to its place."""


def base_of(name: str | Path) -> str | None:
    """The model that the adapter in the folder `name` belongs to, or None if `name` is no adapter."""
    folder, given = Path(name), source_of(name)
    if not adapter.is_adapter(name):
        if given.base:
            raise CoachError(f"base has no effect, since {name} is no adapter: leave it out")
        return None
    config = source.read_json(folder / adapter.CONFIG_FILE)
    named = config.get("base_model_name_or_path")
    if named and config.get("revision") and not Path(named).is_dir():
        named = f"{named}@{config['revision']}"
    return chosen(name, named or next((place for place in _places(folder) if Path(place).is_dir()), ""))


def chosen(name: str | Path, recorded: str) -> str:
    """The base of the adapter or checkpoint `name`: the `recorded` one, unless the user names another."""
    given = source_of(name)
    base = given.base or recorded
    if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
        where = f"is no longer in {base}" if base else "was a local folder, which cannot be found from here"
        raise CoachError(f"the base model of {name} {where}: name it with --base")
    if adapter.is_adapter(base):
        raise CoachError(f"{base} is an adapter, so it cannot be the base of {name}: merge it with `coach export`")
    if given.revision and Path(base).is_dir():
        raise CoachError(f"revision has no effect on the folder {base}, the base of {name}: leave it out")
    return f"{base.partition('@')[0]}@{given.revision}" if given.revision else base


def record_of(folder: Path) -> dict[str, Any]:
    """What coach wrote about the base of the adapter in `folder`. Empty if the adapter is from elsewhere."""
    return source.read_json(folder / RECORD_FILE) if (folder / RECORD_FILE).exists() else {}


def check(folder: Path, base: PreTrainedModel) -> None:
    """Refuse a base with other weights than those that the adapter in `folder` was trained on."""
    if not origin.has_weights(base, record_of(folder).get("weights", {})):
        raise CoachError(
            f"the base {origin.of(base).name} has other weights than those that {folder} was trained on. Name a copy "
            "of the original with --base, or merge the adapter into this one with `coach export --accept_changes`"
        )


def write_record(folder: Path, model: PreTrainedModel) -> dict[str, str | None]:
    """Describe the base of `model` beside its adapter. Gives the entries that name it in PEFT's config."""
    base = origin.of(model)
    record: dict[str, Any] = {"weights": base.weights, "settings": origin.result_settings(model.config)}
    if local := Path(base.name).is_absolute():
        record["key"] = _key(base.name, base.weights)
        note = _note(record["key"])
        try:
            note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.write_text(base.name, encoding="utf-8")
        except OSError as error:
            log.warning("cannot note where this adapter's base lies, so loading it may need --base: %s", error)
    source.write_json(folder / RECORD_FILE, record)
    repository, _, revision = ("" if local else base.name).partition("@")
    return {"base_model_name_or_path": repository or None, "revision": revision or None}


def _places(folder: Path) -> Iterator[str]:
    if not (key := str(record_of(folder).get("key", ""))).isalnum():
        return
    for path in checkpoint.find(folder.absolute().parent / "checkpoints").values():
        with suppress(checkpoint.DamagedCheckpoint):
            for saved in checkpoint.Manifest.read(path).models.values():
                if _key(saved.description["base"], saved.description.get("base_weights", {})) == key:
                    yield saved.description["base"]
    with suppress(OSError):
        yield _note(key).read_text(encoding="utf-8")


def _key(path: str, weights: dict[str, str]) -> str:
    return hashlib.sha256(f"{path} {weights.get('body')}".encode()).hexdigest()[:16]


def _note(key: str) -> Path:
    return Path(os.environ.get("COACH_CACHE") or "~/.cache/coach").expanduser() / "bases" / key
