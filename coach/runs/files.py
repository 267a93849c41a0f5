"""Writing files and folders so that they appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from coach.errors import CoachError

PRIVATE = 0o600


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
    """Give `path` the `name`, with a number if that is taken."""
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    return path.replace(next(free for one in names if not os.path.lexists(free := path.with_name(one))))


def discard(folder: Path) -> None:
    """Remove `folder` without ever leaving a part of it under its name."""
    doomed = folder.with_name(f".{folder.name}.old.partial")
    remove(doomed)
    remove(folder.replace(doomed))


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
