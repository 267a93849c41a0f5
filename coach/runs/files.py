"""Writes that survive a kill: files and folders that appear whole or not at all, and logs in JSON Lines."""

import errno
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from coach.errors import CoachError

PRIVATE = 0o600

LOGS = "metrics.jsonl", "evaluations.jsonl", "samples.jsonl", "rollouts.jsonl"
METRICS, EVALUATIONS, SAMPLES, ROLLOUTS = LOGS
"""A run's logs. Every row has the step that wrote it."""
STAGES = "stages.jsonl"
"""A pipeline's log of the seconds that each stage took. It has no steps."""


def staging_path(path: Path) -> Path:
    """Where `path` is written before it gets its name."""
    return path.with_name(f".{path.name}.partial")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Report a failure to write `path`, such as a full disk, as a `CoachError`."""
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers write from Rust, and wrap the system's error in types of their own.
        if isinstance(error, CoachError) or not (isinstance(error, OSError) or "(os error" in str(error)):
            raise
        full = getattr(error, "errno", None) in (None, errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        advice = "Free some space or choose" if full else "Mend that or choose"
        raise CoachError(f"cannot write {path}: {error}. {advice} another place") from error


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A place to write a file or folder, which becomes `path` if nothing fails."""
    staged = staging_path(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            remove(staged)
            yield staged
            commit(staged, path)
    finally:
        remove(staged)


def write_text(path: Path, text: str, private: bool = False) -> None:
    """Write a file whole. A `private` one is readable by its owner alone, from its first byte."""
    with replacing(path) as staged:
        staged.touch(PRIVATE if private else 0o666)
        staged.write_text(text, encoding="utf-8", errors="backslashreplace")


def names_in(folder: Path) -> list[str]:
    """The files in `folder` and below it."""
    return sorted(file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file())


def commit(staged: Path, path: Path) -> None:
    """Flush `staged` to the disk and rename it to `path`."""
    for written in (*staged.rglob("*"), staged):
        flush(written)
    if path.is_dir() and staged.is_dir():  # a file never replaces a folder
        discard(path)
    staged.replace(path)
    flush(path.parent)


def set_aside(path: Path, name: str) -> Path:
    """Rename `path` to `name`, with a number if that is taken."""
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return path.replace(next(free for candidate in names if not os.path.lexists(free := path.with_name(candidate))))


def discard(folder: Path) -> None:
    """Remove `folder` without ever leaving a part of it under its name."""
    renamed = folder.with_name(f".{folder.name}.old.partial")
    remove(renamed)
    remove(folder.replace(renamed))


def flush(path: Path) -> None:
    """Make what was written to `path` survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """Remove a file or folder if it is there. Of a link, only the link goes."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()


def append_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Add `rows` to a log. JSON has no NaN or infinity, so such a number becomes null."""
    with writing(path), path.open("a", encoding="utf-8") as file:
        for row in rows:
            finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
            file.write(json.dumps(finite, default=str) + "\n")


def read_rows(path: Path) -> Iterator[dict[str, Any]]:
    """A log's rows, if the file is there, without a last line that is still being written."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                row = json.loads(line)
            except ValueError as error:
                if line.isspace() or not line.endswith(b"\n"):
                    continue
                raise CoachError(f"{path}, line {number}: it is damaged ({error}): mend or delete it") from error
            if not isinstance(row, dict) or not row.keys() & {"step", "stage"}:
                raise CoachError(f"{path}, line {number}: it is not an object with a step: mend or delete it")
            yield row


def truncate_log(path: Path, step: int) -> None:
    """End the log with its last whole row up to `step`. A kill or a power cut may have left anything after that."""
    if not path.exists():
        return
    with path.open("r+b") as file:
        end = 0
        for line in file:
            with suppress(ValueError, KeyError, TypeError):  # not a row
                if json.loads(line)["step"] > step:
                    break
                if line.endswith(b"\n"):
                    end = file.tell()
        file.truncate(end)
