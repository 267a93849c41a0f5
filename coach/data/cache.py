"""The folder of prepared rows that many processes share: who builds an entry, and which entries stay."""

import fcntl
import hashlib
import json
import os
import re
import shutil
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from coach.data.rows import Part
from coach.errors import CoachError

_DEFAULT_GIB = 20
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial)?")


def cached(identity: Any, write: Callable[[Path], None]) -> Part[Any]:
    """The rows that `identity` names. One process has them written into a new folder while the others wait."""
    from filelock import FileLock

    root = Path(os.environ.get("COACH_CACHE") or "~/.cache/coach").expanduser() / "data"
    key = hashlib.sha256(json.dumps([_code_version(), identity], sort_keys=True, default=str).encode()).hexdigest()[:32]
    folder, partial, limit = root / key, root / f"{key}.partial", _size_limit()
    if part := _open(folder):
        return part
    try:
        root.mkdir(parents=True, exist_ok=True)
        # The system releases this lock when its process dies, and the next holder clears what that one left.
        with FileLock(root / f"{key}.lock"):
            if part := _open(folder):
                return part
            try:
                for stale in (folder, partial):
                    shutil.rmtree(stale, ignore_errors=True)
                partial.mkdir()
                write(partial)
                for path in partial.iterdir():
                    with path.open("r+b") as written:
                        os.fsync(written.fileno())
                part = _map(partial.rename(folder))
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise CoachError(f"cannot write the data cache in {root}: {error}. Set COACH_CACHE to another folder") from None
    _prune(root, limit)
    return part


def file_digest(path: Path) -> str:
    """A hash of a file's bytes. Its size and modification time would not do: an edit can leave both as they were."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise CoachError(f"{path}: cannot read the file: {error}") from None


def _map(folder: Path) -> Part[Any]:
    """The entry, which holds a shared lock on its report for as long as it lives, so that it is not pruned."""
    from coach.data import arrow

    report = (folder / arrow.REPORT).open("rb")
    try:
        with suppress(OSError):  # where nothing can be locked, nothing is pruned either
            fcntl.flock(report, fcntl.LOCK_SH)
        part = arrow.read(folder)
    except BaseException:
        report.close()
        raise
    weakref.finalize(part, report.close)
    with suppress(OSError):  # the cache may be read-only
        os.utime(folder)
    return part


def _open(folder: Path) -> Part[Any] | None:
    """None if the entry is absent, or has lost a file or the end of one."""
    try:
        return _map(folder)
    except (OSError, ValueError):
        return None


def _size_limit() -> float:
    given = os.environ.get("COACH_CACHE_GIB") or str(_DEFAULT_GIB)
    if not re.fullmatch(r"\d+(\.\d+)?", given):
        raise CoachError(f"COACH_CACHE_GIB must be the size of the data cache in GiB, such as 20, not {given!r}")
    return float(given) * 2**30


def _prune(root: Path, limit: float) -> None:
    """Remove the entries that were used longest ago, until the rest fit. One in use or being built stays."""
    from filelock import FileLock

    entries = []
    for folder in root.iterdir():
        with suppress(OSError):  # another process may be pruning too
            if _ENTRY.fullmatch(folder.name):
                entries.append((folder.stat().st_mtime, sum(path.stat().st_size for path in folder.iterdir()), folder))
    total = sum(size for _, size, _ in entries)
    for _, size, folder in sorted(entries):
        if total <= limit and not folder.suffix:
            continue
        lock = folder.with_suffix(".lock")
        with suppress(OSError), FileLock(lock, timeout=0), ExitStack() as held:
            for report in folder.glob("report.json"):
                fcntl.flock(held.enter_context(report.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
            total -= size


@cache
def _code_version() -> list[str]:
    """Any change to this package, or to what renders and tokenises for it, may change the tokens."""
    from importlib.metadata import version

    return [
        version("transformers"),
        version("tokenizers"),
        *map(file_digest, sorted(Path(__file__).parent.glob("*.py"))),
    ]
