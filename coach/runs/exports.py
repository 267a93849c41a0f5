"""A run's model/ and adapter/. Users keep files of their own in them, so coach notes which ones it wrote."""

import hashlib
import json
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from coach.runs import files
from coach.runs.card import CARD, is_unedited

log = logging.getLogger(__name__)

NAMES = ("model", "adapter")
LEDGER = ".exported.json"

PAPERS = (CARD, "LICENSE", "LICENSE.txt", "NOTICE")
"""A model loads without them, so a user's own stay in place."""

_CONFIGS = ("config.json", "adapter_config.json")
"""Without its config a folder does not load, so a kill cannot leave a mix of two models that does."""

WEIGHTS = re.compile(r"(adapter_model|value_head|model(-\d+-of-\d+)?)\.safetensors(\.index\.json)?")
"""The names under which coach writes weights."""

_BLOCK, _BLOCKS = 2**20, 64

Digests = dict[str, list[str]]
"""For each file that coach wrote, the digests that it may have: two while it is being replaced."""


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
            old, new = _noted(path), {name: [_digest(staged / name)] for name in files.names_in(staged)}
            _note(path, {name: old.get(name, []) + new.get(name, []) for name in old | new})
            if is_new:
                files.commit(staged, path)
            else:
                _merge(staged, path, old, new)
            _note(path, new)
    finally:
        files.remove(staged)


def holds_weights(path: Path) -> bool:
    """Whether a model or an adapter lies in `path`."""
    return any(path.glob("*.safetensors"))


def is_whole(path: Path) -> bool:
    """Whether `path` still has the files that were written into it."""
    return holds_weights(path) and all((path / name).exists() for name in _noted(path) if name not in PAPERS)


def adopt(path: Path) -> None:
    """Note the weights and the card of a release that kept no notes. Other files may be the user's."""
    if path.is_dir() and not _noted(path):
        names = [name for name in files.names_in(path) if WEIGHTS.fullmatch(name)]
        if is_unedited(path / CARD):
            names.append(CARD)
        _note(path, {name: [_digest(path / name)] for name in names})


def _merge(staged: Path, path: Path, old: Digests, new: Digests) -> None:
    for name in sorted(old | new, key=lambda name: name not in _CONFIGS):
        if not (file := path / name).exists():
            continue
        if file.is_file() and _digest(file) in old.get(name, []) + new.get(name, []):
            file.unlink()
        elif name in new and name not in PAPERS:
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


def _noted(path: Path) -> Digests:
    return _ledger(path.parent).get(path.name, {})


def _note(path: Path, digests: Digests) -> None:
    files.write_text(path.parent / LEDGER, json.dumps(_ledger(path.parent) | {path.name: digests}))


def _digest(file: Path) -> str:
    """Of the size and the content, or for a large file of blocks that are spread over it."""
    size = file.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with file.open("rb") as opened:
        for start in range(0, size, max(_BLOCK, size // _BLOCKS)):
            opened.seek(start)
            digest.update(opened.read(_BLOCK))
    return digest.hexdigest()[:16]
