"""A row as it was read, the limits on its size, and its cells as texts, lists and objects.

A file may hold a list or an object as such, and a table holds it as JSON text.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from coach.errors import CoachError

MAX_CHARACTERS = 2**23
MAX_COLUMNS = 10_000
MAX_DEPTH = 64
MAX_MESSAGES = 1000

TOO_LARGE = f"the row is longer than the limit of {MAX_CHARACTERS:,} characters: split it into several"
TOO_DEEP = f"the row nests lists and objects deeper than the limit of {MAX_DEPTH} levels"

_UNDECODED = re.compile("[\0\udc80-\udcff]")
_MEDIA = re.compile(r"(input_)?(image|video|audio)s?(_(url|path|file)s?)?|pixel_values")
# Python's parser needs hundreds of bytes for each character.
_LONGEST_LITERAL = 2**19


class Dropped(CoachError):
    """A well-formed row that there is nothing to learn from. The message is the reason that it is counted under."""


class Record(NamedTuple):
    """A row as it was read, or a `Dropped` for a line that is no row. Errors about it start with `place`."""

    place: str
    value: Any


@dataclass
class Bookmark:
    """A place in a source, after so many `rows`. Whoever takes rows counts them, and a reader sets `tell`."""

    rows: int = 0
    offset: Any = None
    """What the reader needs to go there without reading those rows, if it can."""
    size: int | None = None
    """That of the file. Once it differs, only `rows` holds."""
    tell: Callable[[], Any] | None = None

    def state(self) -> dict[str, Any]:
        """The keywords for a bookmark at the place that is reached."""
        return {"rows": self.rows, "offset": self.tell() if self.tell else self.offset, "size": self.size}


def place(name: object, row: int, line: int | None = None) -> str:
    """Where a row is, in words. Rows and lines count from 1."""
    return f"{name}, row {row}" if line in (None, row) else f"{name}, row {row} (line {line})"


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Start the message of a `CoachError` from the block with the place of its row."""
    try:
        yield
    except CoachError as error:
        raise CoachError(f"{where}: {error}") from error.__cause__


def check_decoded(text: str, path: Path, line: int) -> None:
    """Refuse text, starting on `line`, that holds bytes which the encoding does not have."""
    if ("\0" in text or not text.isascii()) and (match := _UNDECODED.search(text)):
        line += text.count("\n", 0, match.start())
        raise CoachError(
            f"{path}, line {line}: the byte 0x{ord(match[0]) & 0xFF:02x} is not text in the encoding that the file is "
            "read with. Save it as UTF-8, or name its --encoding, such as cp1252 or utf-16"
        )


def check_columns(count: int) -> None:
    """Refuse a table, or a row, that is far wider than any that holds training data."""
    if count > MAX_COLUMNS:
        raise CoachError(f"there are {count:,} columns, past the limit of {MAX_COLUMNS:,}: keep those that are used")


def check_size(value: Any) -> None:
    """Refuse a row that would take minutes to tokenise, or overflow the stack of whatever walks it."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, (list, tuple)):
                inner += item
            elif item is not None and not isinstance(item, (int, float)) and isinstance(item, Mapping):
                inner += item.values()
            if len(inner) > MAX_CHARACTERS:
                break
        size += len(inner)
        if size > MAX_CHARACTERS:
            raise CoachError(TOO_LARGE)
        if not (level := inner):
            return
    raise CoachError(TOO_DEEP)


def to_text(value: Any, what: str) -> str:
    """A text, or a number as it was written."""
    if is_text(value):
        return str(value)
    raise CoachError(f"{what} must be text, not {brief(value)}")


def to_list(value: Any, what: str) -> list[Any]:
    """A list, which a table's cell holds as JSON. One object is a list of one."""
    if type(value) is list:
        return value
    if isinstance(value, str):
        value = from_json(value, what) if value.strip() else []
    if isinstance(value, Mapping):
        return [value]
    if hasattr(value, "tolist"):
        value = value.tolist()
    if not isinstance(value, list | tuple):
        raise CoachError(f"{what} must be a list, not {brief(value)}")
    return list(value)


def to_object(value: Any, what: str) -> dict[str, Any]:
    """An object, which a table's cell holds as JSON."""
    parsed = from_json(value, what) if isinstance(value, str) else value
    if not isinstance(parsed, Mapping):
        raise CoachError(f"{what} must be a JSON object, not {brief(value)}")
    return dict(parsed)


def from_json(text: str, what: str) -> Any:
    """JSON, or the Python literal that pandas and `datasets` write in its place when they save a table."""
    try:
        value = json.loads(text)
    except RecursionError:
        raise CoachError(f"{what}: {TOO_DEEP}") from None
    except ValueError as error:
        if (value := _from_literal(text)) is None:
            raise CoachError(f"{what} must be JSON, but {brief(text)} is not: {error}") from None
    check_size(value)
    return value


def is_text(value: Any) -> bool:
    """Whether `to_text` takes the value."""
    return isinstance(value, (str, int, float)) and not isinstance(value, bool) and value == value


def is_blank(cell: Any) -> bool:
    """Whether a cell holds what some format writes where a row has no value."""
    if isinstance(cell, str):
        return cell.strip() in ("", "[]", "{}", "null")
    if isinstance(cell, (list, tuple)):
        return not cell
    if isinstance(cell, dict):
        return all(item is None for item in cell.values())
    return cell is None or (isinstance(cell, float) and cell != cell)


def fold(name: object) -> str:
    """A name apart from its case and the spaces around it."""
    return str(name).strip().lower()


def brief(value: Any) -> str:
    """A value, short enough for an error."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def refuse_media(holder: Mapping[Any, Any], what: str) -> None:
    """Refuse a row, a message or a part of one that holds an image, a video or a sound: its text is about them."""
    for name in filter(is_media, holder):
        if _holds_media(holder[name]):
            raise CoachError(
                f"{what} has {name!r}, which is not text: coach trains on text only, without images, video or sound. "
                "Leave such rows out, or remove or rename that field if the text stands without it"
            )


@lru_cache(maxsize=1024)
def is_media(name: object) -> bool:
    """Whether a field, or a part of a message, with this name is an image, a video or a sound."""
    return bool(_MEDIA.fullmatch(fold(name)))


def _holds_media(cell: Any) -> bool:
    """Rows without any have null or an empty list, and a lone number is a count or NaN."""
    if isinstance(cell, Mapping):
        return any(map(_holds_media, cell.values()))
    if isinstance(cell, str):
        return cell.strip() not in ("", "[]")
    if isinstance(cell, list | tuple):
        return any(isinstance(item, int | float) or _holds_media(item) for item in cell)
    return cell is not None and not isinstance(cell, int | float)


def _from_literal(text: str) -> Any:
    if len(text) > _LONGEST_LITERAL or not text.lstrip().startswith(("[", "{")):
        return None
    try:
        # numpy parts the objects of an array with a line break, which no string in a literal has.
        value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        return None
    return value if isinstance(value, list | dict) else None
