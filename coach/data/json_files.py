"""JSON and JSON Lines, a row at a time.

ijson refuses NaN, keeps the last of two equal keys, turns half a surrogate pair into `?`, names no line, and puts no
bound on a row.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from coach.data.cells import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, Bookmark, Record, check_decoded, place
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


def _without_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise CoachError(f"the key {Counter(keys).most_common(1)[0][0]!r} occurs twice in one object: keep one")
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicate_keys, parse_float=_Decimal)


def read_json(file: IO[str], path: Path, bookmark: Bookmark | None = None) -> Iterator[Record]:
    """JSON Lines or a JSON list, whatever the suffix. Each top-level value is a row, or a list of rows."""
    stream, in_list = _JsonStream(file, path), False

    def rest_of_list(after_row: bool) -> Iterator[Record]:
        while stream.peek() not in ("]", ""):
            if not after_row:
                yield stream.row()
            elif stream.peek() == ",":
                stream.skip()
            else:
                raise CoachError(f"{stream.next_place()}: broken JSON: a comma is missing before this row")
            after_row = not after_row
        if not stream.peek():
            raise CoachError(f"{stream.next_place()}: the file ends before its list does: it may have been cut off")
        stream.skip()

    if bookmark:
        bookmark.tell = lambda: [in_list, *stream.tell()]
        if bookmark.offset:
            in_list = bookmark.offset[0]
            stream.seek(*bookmark.offset[1:])
            yield from rest_of_list(after_row=True) if in_list else ()
    while first := stream.peek():
        if in_list := first == "[":
            stream.skip()
            yield from rest_of_list(after_row=False)
        else:
            yield stream.row()


class _JsonStream:
    """A window on the file that grows until it holds a whole row."""

    def __init__(self, file: IO[str], path: Path) -> None:
        self._file, self._path, self._name = file, path, str(path)
        self._text = ""
        self._pos = self._rows = 0
        self._line = 1
        self._reads: list[tuple[int, int]] = []
        """For each read that the window has text of: the file's offset before it, and the length of its text."""

    def tell(self) -> list[int]:
        """The arguments of `seek`."""
        unread = len(self._text) - self._pos
        return [self._reads[0][0], sum(length for _, length in self._reads) - unread, self._rows, self._line]

    def seek(self, offset: int, characters: int, rows: int, line: int) -> None:
        self._file.seek(offset)
        self._reads, self._rows, self._line = [(offset, len(self._file.read(characters)))], rows, line

    def next_place(self) -> str:
        return place(self._name, self._rows + 1, self._line)

    def peek(self) -> str:
        """The next character that is not a space, or "" at the end of the file."""
        skipped = 0
        while True:
            end = _SPACE.match(self._text, self._pos).end()  # type: ignore[union-attr]
            if (skipped := skipped + end - self._pos) > MAX_CHARACTERS:
                raise CoachError(
                    f"{self.next_place()}: more than the limit of {MAX_CHARACTERS:,} blank characters come before this "
                    "row: remove them"
                )
            self._move(end)
            if self._pos < len(self._text) or not self._read_more():
                return self._text[self._pos : self._pos + 1]

    def skip(self) -> None:
        self._pos += 1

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
            return _DECODER.raw_decode(self._text, self._pos)
        except json.JSONDecodeError as error:
            line = self._line + self._text.count("\n", self._pos, error.pos)
            unfinished = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_LITERAL
            if unfinished and len(self._text) - self._pos > MAX_CHARACTERS:
                raise CoachError(f"{where}: {TOO_LARGE}") from None
            if unfinished and self._read_more():
                return None
            excerpt = error.doc[error.pos : error.pos + 20]
            cause = f"{error.msg.removesuffix(' at')} at {repr(excerpt) if excerpt else 'the end of the file'}"
            raise CoachError(f"{where}: broken JSON on line {line}: {cause}") from None
        except RecursionError:
            raise CoachError(f"{where}: {TOO_DEEP}") from None
        except ValueError as error:
            raise CoachError(f"{where}: {error}") from None

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._pos, to)
        self._pos = to

    def _read_more(self) -> bool:
        rest = self._text[self._pos :]
        # Doubling keeps the repeated attempts at a long row linear in its length.
        offset, more = self._file.tell(), self._file.read(max(_CHUNK, len(rest)))
        while self._reads and sum(length for _, length in self._reads[1:]) >= len(rest):
            del self._reads[0]
        self._reads.append((offset, len(more)))
        check_decoded(more, self._path, self._line + rest.count("\n"))
        self._text, self._pos = rest + more, 0
        return bool(more)
