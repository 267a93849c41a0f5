"""The checkpoint format: slices of flattened tensors in safetensors files, and a manifest that lists them."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import safe_open

from coach.errors import CoachError
from coach.runs import files

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer"
WEIGHT = "weight"

Slices = dict[str, tuple[int, int]]
"""For each parameter in a file: the offset and the length of its slice."""


class DamagedCheckpoint(CoachError):
    """A checkpoint whose files are not the ones that were written."""


@dataclass(frozen=True)
class SavedModel:
    """What a checkpoint holds of one model that trains."""

    shapes: dict[str, list[int]]
    files: dict[str, Slices]
    optimizer: dict[str, Any]
    description: dict[str, Any]
    """Enough to build the model again, for an export."""


@dataclass(frozen=True)
class Manifest:
    """Everything in a checkpoint but its tensors."""

    state: dict[str, Any]
    models: dict[str, SavedModel]
    checksums: dict[str, str]

    def write(self, folder: Path) -> None:
        """Write the manifest, with a checksum of its own. It is private: it holds the arguments of a user's code."""
        content = json.loads(json.dumps({"format": FORMAT} | asdict(self)))
        files.write_text(folder / MANIFEST, json.dumps(content | {"checksum": _digest(content)}), private=True)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """The manifest in `folder`, if it is whole."""
        try:
            content = json.loads((folder / MANIFEST).read_bytes())
            intact = content.pop("checksum") == _digest(content)
        except PermissionError as error:
            raise CoachError(
                f"only its owner may read {folder / MANIFEST}: ask them for a copy or an export"
            ) from error
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: cannot read {MANIFEST} ({error})") from error
        if content.get("format", FORMAT) > FORMAT:
            raise CoachError(f"{folder} has format {content['format']}, and this coach reads {FORMAT}: upgrade coach")
        if not intact:
            raise DamagedCheckpoint(f"the checkpoint {folder} is damaged: {MANIFEST} does not match its checksum")
        models = {role: SavedModel(**saved) for role, saved in content["models"].items()}
        return cls(content["state"], models, content["checksums"])

    def damaged(self, folder: Path, names: Iterable[str]) -> list[str]:
        """Those of the files `names` that are missing or changed."""
        return [n for n in names if not (folder / n).is_file() or checksum(folder / n) != self.checksums[n]]


class TensorReader(ExitStack):
    """Reads any range of a saved tensor, touching only the slices that overlap it."""

    def __init__(self, folder: Path, saved: SavedModel) -> None:
        super().__init__()
        self._folder, self._saved = folder, saved
        self._open: dict[str, safe_open] = {}

    def read_into(self, target: "Tensor", name: str, kind: str, offset: int) -> None:
        """Fill the flat tensor `target` with the `kind` (weight, or a moment) of `name`, from `offset` on."""
        for file, slices in self._saved.files.items():
            first, length = slices.get(name, (0, 0))
            start, end = max(first, offset), min(first + length, offset + len(target))
            if start < end:
                if file not in self._open:
                    self._open[file] = self.enter_context(safe_open(self._folder / file, framework="pt"))
                piece = self._open[file].get_slice(tensor_key(name, kind))[start - first : end - first]
                target[start - offset : end - offset].copy_(piece)


def tensor_key(name: str, kind: str) -> str:
    """A master weight is under its parameter's name, and its moments under that name and theirs."""
    return name if kind == WEIGHT else f"{name}:{kind}"


def safetensors_header(lengths: Mapping[str, int]) -> bytes:
    """The start of a file in which flat fp32 tensors of `lengths` follow, in that order.

    The library's own writer wants all tensors in the host's memory at once, and does not show the bytes for a hash.
    """
    entries, end = {}, 0
    for key, length in lengths.items():
        entries[key] = {"dtype": "F32", "shape": [length], "data_offsets": [end, end := end + 4 * length]}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def checksum(path: Path) -> str:
    """The SHA-256 of a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def path_of(parent: Path, step: int) -> Path:
    """Where the checkpoint of `step` lies in `parent`."""
    return parent / f"step-{step}"


def find(parent: Path) -> dict[int, Path]:
    """The checkpoints in `parent` by step, the latest first."""
    steps = [int(match[1]) for path in parent.glob("step-*") if (match := re.fullmatch(r"step-(\d+)", path.name))]
    return {step: path_of(parent, step) for step in sorted(steps, reverse=True)}


def candidates(path: Path) -> list[Path]:
    """The checkpoint `path`, or those of a run folder or a folder of checkpoints, the latest first."""
    if (path / MANIFEST).exists() or (path.is_dir() and re.fullmatch(r"step-\d+", path.name)):
        return [path]
    if not (by_step := find(path / "checkpoints") or find(path)):
        raise CoachError(f"there is no checkpoint at {path}: give a run folder, or a step-N folder in one")
    return list(by_step.values())


def remove(folder: Path) -> None:
    """Remove a checkpoint. Files that a user has put into it stay, in a folder whose name is no checkpoint's."""
    written = {MANIFEST}
    with suppress(CoachError):  # then none of its files is known
        written.update(Manifest.read(folder).checksums)
    if folder.is_symlink():
        files.set_aside(folder, f"kept-{folder.name}")
    elif written.issuperset(files.names_in(folder)):
        files.discard(folder)
    else:
        kept = files.set_aside(folder, f"kept-{folder.name}")
        for name in written:
            (kept / name).unlink(missing_ok=True)


def _digest(content: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
