"""The README.md of an exported model: what it was trained from, and with which settings."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from coach.config.base import PRIVATE
from coach.runs import files
from coach.runs.settings import as_stored, library_versions, shareable, shown, stated_settings

CARD = "README.md"

_MARK = "generated_from_coach"
# They say nothing of the model.
_LEFT_OUT = re.compile(r"output|progress|report|callback.*|dry_run.*|check_memory|save_.*|keep_checkpoints")
_UNEDITED = re.compile(
    rb"---\nlibrary_name: \w+\n(base_model: .*\n)?tags:\n- generated_from_coach\n---\n\n# Model card\n\nTrained.*\n\n"
    rb"## Settings\n\n````yaml\n(?s:.*)````\n\n(## Versions\n\n.*\n)?"
)
_MODEL_NAME = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)(?:@[\w./-]+)?")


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
            name: value for name, value in stated_settings(settings, identity).items() if not _LEFT_OUT.fullmatch(name)
        }
        base = "" if settings.get("from_scratch") else str(settings.get("pretrain", base))
        on_hub = None if Path(base).exists() else _MODEL_NAME.fullmatch(base)  # it has just been loaded, after all
        base = on_hub[1] if on_hub else ""
        return cls(identity["trainer"], base, shareable(as_stored(kept)), library_versions(), harmless=True)

    def write(self, folder: Path, when: str) -> None:
        """Put it into a model or adapter folder. `when` is such as `step 5`. A README with a user's text stays."""
        if (path := folder / CARD).exists() and not is_unedited(path):
            return
        if not self.harmless:
            base = "" if shown("pretrain", self.base) == PRIVATE else self.base
            replace(self, base=base, settings=shareable(self.settings), harmless=True).write(folder, when)
            return
        library = "peft" if (folder / "adapter_config.json").exists() else "transformers"
        header = {"library_name": library, **({"base_model": self.base} if self.base else {}), "tags": [_MARK]}
        origin = f" from `{self.base}`" if self.base else ""
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        text = (
            f"---\n{_dumped(header)}---\n\n# Model card\n\n"
            f"Trained{origin} with coach's `{self.trainer}`. These are the weights of {when}.\n\n"
            f"## Settings\n\n````yaml\n{_dumped(self.settings)}````\n\n"
            + (f"## Versions\n\n{versions}\n" * bool(versions))
        )
        with files.replacing(path) as staged:
            staged.write_text(text, encoding="utf-8")


def copy_card(adapter: Path, merged: Path) -> None:
    """Give the model that an adapter was merged into the adapter's card, if coach wrote one.

    What a user added to it stays. The private values, which an older coach wrote into it, do not.
    """
    if not ((adapter / CARD).exists() and _MARK.encode() in (adapter / CARD).read_bytes()):
        return
    text = (adapter / CARD).read_text(encoding="utf-8", errors="replace").replace("name: peft", "name: transformers", 1)
    origin = re.search(r"^Trained from `(.*)` with coach's", text, re.MULTILINE)
    if origin and shown("pretrain", origin[1]) == PRIVATE:
        text = text.replace(origin[0], "Trained with coach's").replace(_dumped({"base_model": origin[1]}), "")
    text = re.sub(r"(?<=^````yaml\n).*?(?=^````$)", _harmless_block, text, count=1, flags=re.MULTILINE | re.DOTALL)
    (merged / CARD).write_text(text, encoding="utf-8")


def _harmless_block(block: re.Match[str]) -> str:
    try:
        return _dumped(shareable(yaml.safe_load(block[0])))
    except (yaml.YAMLError, AttributeError):  # edited, so that its private values cannot be told from the rest
        return ""


def is_unedited(path: Path) -> bool:
    """Whether `path` is a card that has no text but coach's."""
    return path.is_file() and bool(_UNEDITED.fullmatch(path.read_bytes()))


def _dumped(content: Mapping[str, Any]) -> str:
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)
