"""JSON Lines and JSON lists, whatever the file is named, one row in memory at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from coach.data.records import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, Record, place
from coach.data.text_files import check_decoded
from coach.errors import CoachError

_CHUNK = 2**16
_LONGEST_LITERAL = len("\\ud83d\\ude00")
# Files that were joined end to end have a byte-order mark where each began.
_SPACE = re.compile(r"[\s\ufeff]*")


class _Decimal(float):
    """A number that still reads `1.50` where it is used as text."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        return _Decimal, (self.text,)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise CoachError(f"the key {Counter(keys).most_common(1)[0][0]!r} occurs twice in one object: keep one")
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_object, parse_float=_Decimal)


def read_json(file: IO[str], path: Path) -> Iterator[Record]:
    """Each top-level value is a row, except that a list is a list of rows."""
    stream = _Stream(file, path)
    while first := stream.peek():
        if first != "[":
            yield stream.row()
            continue
        stream.skip()
        while stream.peek() not in ("]", ""):
            yield stream.row()
            if stream.peek() == ",":
                stream.skip()
            elif stream.peek() not in ("]", ""):
                raise CoachError(f"{stream.next_place()}: broken JSON: a comma is missing before this row")
        if not stream.peek():
            raise CoachError(f"{stream.next_place()}: the file ends before its list does: it may have been cut off")
        stream.skip()


class _Stream:
    """A window on the file that grows until it holds a whole row."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path, self._name = file, path, str(path)
        self._text = ""
        self._at = self._rows = 0
        self._line = 1

    def next_place(self) -> str:
        return place(self._name, self._rows + 1, self._line)

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end of the file."""
        skipped = 0
        while True:
            end = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if (skipped := skipped + end - self._at) > MAX_CHARACTERS:
                raise CoachError(
                    f"{self.next_place()}: more than the limit of {MAX_CHARACTERS:,} blank characters come before this "
                    "row: remove them"
                )
            self._move(end)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def skip(self) -> None:
        self._at += 1

    def row(self) -> Record:
        where = self.next_place()
        while not (decoded := self._decode(where)):
            pass
        self._rows += 1
        self._move(decoded[1])
        return Record(where, decoded[0])

    def _decode(self, where: str) -> tuple[Any, int] | None:
        """The next value and its end, or None after reading more of it."""
        try:
            return _DECODER.raw_decode(self._text, self._at)
        except json.JSONDecodeError as error:
            line = self._line + self._text.count("\n", self._at, error.pos)
            unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
            if unfinished and len(self._text) - self._at > MAX_CHARACTERS:
                raise CoachError(f"{where}: {TOO_LARGE}") from None
            if unfinished and self._read_more():
                return None
            found = error.doc[error.pos : error.pos + 20]
            cause = f"{error.msg.removesuffix(' at')} at {repr(found) if found else 'the end of the file'}"
            raise CoachError(f"{where}: broken JSON on line {line}: {cause}") from None
        except RecursionError:
            raise CoachError(f"{where}: {TOO_DEEP}") from None
        except ValueError as error:
            raise CoachError(f"{where}: {error}") from None

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        rest = self._text[self._at :]
        # Doubling keeps the repeated attempts at a long row linear in its length.
        more = self._file.read(max(_CHUNK, len(rest)))
        check_decoded(more, self._path, self._line + rest.count("\n"))
        self._text, self._at = rest + more, 0
        return bool(more)
