"""A run's model/ and adapter/, and the model card in each.

Users keep files of their own in these folders, so a ledger records those that coach wrote and may replace.
"""

import hashlib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from coach.config.base import PRIVATE
from coach.runs import files
from coach.runs.settings import as_stored, library_versions, shareable, shown, stated_settings

log = logging.getLogger(__name__)

NAMES = ("model", "adapter")
LEDGER = ".exported.json"
CARD = "README.md"

DOCUMENTS = (CARD, "LICENSE", "LICENSE.txt", "NOTICE")
"""A model loads without them, so a user's own stay in place."""

_CONFIGS = ("config.json", "adapter_config.json")
"""Without its config a folder does not load, so a kill cannot leave a mix of two models that does."""

WEIGHTS = re.compile(r"(adapter_model|value_head|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?")
"""The names under which coach writes weights."""

_BLOCK, _BLOCKS = 2**20, 64

Digests = dict[str, list[str]]
"""For each file that coach wrote, the digests that it may have: two while it is being replaced."""

_CARD_TAG = "generated_from_coach"
# These settings say nothing about the model.
_NOT_IN_CARD = re.compile(r"output|progress|report|callback.*|dry_run.*|check_memory|save_.*|keep_checkpoints")
_UNEDITED_CARD = re.compile(
    rb"---\nlibrary_name: \w+\n(base_model: .*\n)?tags:\n- generated_from_coach\n---\n\n# Model card\n\nTrained.*\n\n"
    rb"## Settings\n\n````yaml\n(?s:.*)````\n\n(## Versions\n\n.*\n)?"
)
_MODEL_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@[\w./-]+)?")


@contextmanager
def updating(path: Path) -> Iterator[Path]:
    """A place to write a model to, whose files then take the place of those that coach last wrote into `path`.

    Other files stay. `path` may be a link or a mount point.
    """
    is_new = not path.exists() and not path.is_symlink()
    staged = files.staging_path(path if is_new else path / path.name)
    try:
        with files.writing(path):
            files.remove(staged)
            staged.mkdir(parents=True)
            yield staged
            old, new = _recorded(path), {name: [_digest(staged / name)] for name in files.names_in(staged)}
            _record(path, {name: old.get(name, []) + new.get(name, []) for name in old | new})
            if is_new:
                files.commit(staged, path)
            else:
                _merge(staged, path, old, new)
            _record(path, new)
    finally:
        files.remove(staged)


def holds_weights(path: Path) -> bool:
    """Whether a model or an adapter lies in `path`."""
    return any(path.glob("*.safetensors"))


def is_whole(path: Path) -> bool:
    """Whether `path` still has the files that were written into it."""
    return holds_weights(path) and all((path / name).exists() for name in _recorded(path) if name not in DOCUMENTS)


def adopt(path: Path) -> None:
    """Record the weights and the card that a release without a ledger wrote. Other files may be the user's."""
    if path.is_dir() and not _recorded(path):
        names = [name for name in files.names_in(path) if WEIGHTS.fullmatch(name)]
        if _is_unedited_card(path / CARD):
            names.append(CARD)
        _record(path, {name: [_digest(path / name)] for name in names})


def _merge(staged: Path, path: Path, old: Digests, new: Digests) -> None:
    for name in sorted(old | new, key=lambda name: name not in _CONFIGS):
        if not (file := path / name).exists():
            continue
        if file.is_file() and _digest(file) in old.get(name, []) + new.get(name, []):
            file.unlink()
        elif name in new and name not in DOCUMENTS:
            kept = files.set_aside(file, f"{file.name}.bak")
            log.warning("%s may have been changed since coach wrote it, so it is kept as %s", file, kept.name)
    for name in sorted(new, key=lambda name: name in _CONFIGS):
        if not (path / name).exists():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            files.commit(staged / name, path / name)


def _ledger(run: Path) -> dict[str, Digests]:
    with suppress(FileNotFoundError, ValueError):  # without it, every file counts as the user's
        return json.loads((run / LEDGER).read_bytes())
    return {}


def _recorded(path: Path) -> Digests:
    return _ledger(path.parent).get(path.name, {})


def _record(path: Path, digests: Digests) -> None:
    files.write_text(path.parent / LEDGER, json.dumps(_ledger(path.parent) | {path.name: digests}))


def _digest(file: Path) -> str:
    """A hash of the file's size and content. Of a large file it reads only blocks that are spread over it."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as opened:
        for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
            opened.seek(start)
            digest.update(opened.read(_BLOCK))
    return digest.hexdigest()[:16]


@dataclass(frozen=True)
class Card:
    """What a model card says. It is all JSON data, so that a checkpoint can keep it."""

    trainer: str
    base: str
    settings: dict[str, Any]
    versions: dict[str, str]
    harmless: bool = False
    """Whether the private values are left out already. A checkpoint of format 1 has them."""

    @classmethod
    def of(cls, settings: Mapping[str, Any], identity: Mapping[str, Any], base: str) -> "Card":
        """For a run with these settings and this identity, which started from the model `base`."""
        kept = {
            name: value
            for name, value in stated_settings(settings, identity).items()
            if not _NOT_IN_CARD.fullmatch(name)
        }
        base = "" if settings.get("from_scratch") else str(settings.get("pretrain", base))
        on_hub = None if Path(base).exists() else _MODEL_NAME.fullmatch(base)  # it has loaded, so it is on the hub
        base = on_hub[1] if on_hub else ""
        return cls(identity["trainer"], base, shareable(as_stored(kept)), library_versions(), harmless=True)

    def write(self, folder: Path, when: str) -> None:
        """Put it into a model or adapter folder. `when` is such as `step 5`. A README with a user's text stays."""
        if (path := folder / CARD).exists() and not _is_unedited_card(path):
            return
        if not self.harmless:
            base = "" if shown("pretrain", self.base) == PRIVATE else self.base
            replace(self, base=base, settings=shareable(self.settings), harmless=True).write(folder, when)
            return
        library = "peft" if (folder / "adapter_config.json").exists() else "transformers"
        header = {"library_name": library, **({"base_model": self.base} if self.base else {}), "tags": [_CARD_TAG]}
        origin = f" from `{self.base}`" if self.base else ""
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        text = (
            f"---\n{_to_yaml(header)}---\n\n# Model card\n\n"
            f"Trained{origin} with coach's `{self.trainer}`. These are the weights of {when}.\n\n"
            f"## Settings\n\n````yaml\n{_to_yaml(self.settings)}````\n\n"
            + (f"## Versions\n\n{versions}\n" * bool(versions))
        )
        files.write_text(path, text)


def copy_card(adapter: Path, merged: Path) -> None:
    """Give the model that an adapter was merged into the adapter's card, if coach wrote one.

    What a user added to it stays. The private values, which an older coach wrote into it, do not.
    """
    if not ((adapter / CARD).exists() and _CARD_TAG.encode() in (adapter / CARD).read_bytes()):
        return
    text = (adapter / CARD).read_text(encoding="utf-8", errors="replace").replace("name: peft", "name: transformers", 1)
    origin = re.search(r"^Trained from `(.*)` with coach's", text, re.MULTILINE)
    if origin and shown("pretrain", origin[1]) == PRIVATE:
        text = text.replace(origin[0], "Trained with coach's").replace(_to_yaml({"base_model": origin[1]}), "")
    text = re.sub(r"(?<=^````yaml\n).*?(?=^````$)", _redact_settings, text, count=1, flags=re.MULTILINE | re.DOTALL)
    (merged / CARD).write_text(text, encoding="utf-8")


def _redact_settings(block: re.Match[str]) -> str:
    try:
        return _to_yaml(shareable(yaml.safe_load(block[0])))
    except (yaml.YAMLError, AttributeError):  # after such an edit its private values cannot be found
        return ""


def _is_unedited_card(path: Path) -> bool:
    """Whether `path` is a card that has no text but coach's."""
    return path.is_file() and bool(_UNEDITED_CARD.fullmatch(path.read_bytes()))


def _to_yaml(content: Mapping[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
