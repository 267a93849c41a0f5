"""Files and Arrow tables to records.

The text formats are read with the standard library. The loaders of `datasets` give each column one type (`007` becomes
7 and a date a timestamp), skip blank rows uncounted, hold a JSON list in memory whole, and name no row when they fail.
"""

from __future__ import annotations

import codecs
import csv
import gzip
import hashlib
import io
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any

from coach.config.data import DataConfig
from coach.data.cells import (
    MAX_CHARACTERS,
    MAX_DEPTH,
    TOO_LARGE,
    Bookmark,
    Dropped,
    Record,
    check_columns,
    check_decoded,
    fold,
    naming,
    place,
)
from coach.data.columns import CHOSEN, CONVERSATIONS, HISTORIES, REJECTED, TOOLS
from coach.data.json_files import read_json
from coach.errors import CoachError

FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt")

MAX_EXPANSION = 500
MAX_BLANK_ROWS = 2**20
"""The most blank rows in a run. It is as many rows as a spreadsheet has."""

_ALWAYS_ALLOWED_BYTES = 2**24
_SAMPLED_BYTES = 2**18
# The columns that hold messages or schemas.
_NESTED = {*CONVERSATIONS, *CHOSEN, *REJECTED, *HISTORIES, *TOOLS, "prompt", "completion"}

_HEADER_WITHIN = 30
_DELIMITERS = ",;\t|"


def format_of(path: Path) -> str | None:
    """The suffix that says how to read the file, or None if it has no such suffix."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in FORMATS else None


def read_file(
    path: Path, config: DataConfig, is_column: Callable[[str], bool], bookmark: Bookmark | None = None
) -> Iterator[Record]:
    """The rows of a file, one at a time. `is_column` tells a table's header from a title above it."""
    bookmark = bookmark or Bookmark()
    if not (suffix := format_of(path)):
        raise CoachError(f"{path}: cannot tell the format: the name must end in {', '.join(FORMATS)}, or that and .gz")
    compressed = path.suffix.lower() == ".gz"
    opener: Callable[..., IO[Any]] = gzip.open if compressed else open
    encoding = "utf-8-sig" if codecs.lookup(config.encoding).name == "utf-8" else config.encoding
    try:
        if (size := path.stat().st_size) != bookmark.size:
            bookmark.offset, bookmark.size = None, size
        if compressed:
            _check_expansion(path)
        if suffix == ".parquet":
            from coach.data.parquet_files import read_parquet

            with opener(path, "rb") as file:
                yield from arrow_records(read_parquet(file, path, bookmark.rows), path, config, bookmark.rows)
            return
        # Bad bytes are let through as surrogates, so that the reader which meets them can name their line.
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            if suffix == ".txt":
                records = _read_text(file, path, bookmark)
            elif suffix in (".csv", ".tsv"):
                records = _read_table(file, path, is_column, bookmark, usual="\t" if suffix == ".tsv" else ",")
            else:
                records = read_json(file, path, bookmark)
            yield from islice(_without_long_gap(records), 0 if bookmark.offset else bookmark.rows, None)
    except UnicodeError as error:
        raise CoachError(f"{path}: the file is not {config.encoding} ({error}): name its --encoding") from None
    except (OSError, EOFError, zlib.error) as error:
        raise CoachError(f"{path}: cannot read the file: {error}") from None


def file_digest(path: Path) -> str:
    """A hash of a file's bytes. Its size and modification time would not do: an edit can leave both as they were."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise CoachError(f"{path}: cannot read the file: {error}") from None


def _read_text(file: IO[str], path: Path, bookmark: Bookmark) -> Iterator[Record]:
    name, first, bookmark.tell = str(path), 1, file.tell
    if bookmark.offset:
        file.seek(bookmark.offset)
        first += bookmark.rows
    for number, line in enumerate(_lines(file, path, first), first):
        yield Record(place(name, number), line.removesuffix("\n") if line.strip() else Dropped("blank"))


def _check_expansion(path: Path) -> None:
    """Refuse an archive that is compressed far more than text can be, before minutes go into reading its rows."""
    with path.open("rb") as compressed:
        sample = compressed.read(_SAMPLED_BYTES)
    with gzip.open(io.BytesIO(sample)) as file, suppress(EOFError):  # the sample may end within the stream
        while file.read(2**20):
            if file.tell() > max(MAX_EXPANSION * len(sample), _ALWAYS_ALLOWED_BYTES):
                raise CoachError(
                    f"{path}: the file unpacks to more than the limit of {MAX_EXPANSION} times its size, so it holds "
                    "little but repeats. If that is meant, unpack it first"
                )


def _without_long_gap(records: Iterable[Record]) -> Iterator[Record]:
    gap = 0
    for record in records:
        gap = gap + 1 if isinstance(record.value, Dropped) else 0
        if gap > MAX_BLANK_ROWS:
            raise CoachError(
                f"{record.place}: more than the limit of {MAX_BLANK_ROWS:,} blank rows end here: remove them"
            )
        yield record


def arrow_records(
    rows: Iterable[dict[str, Any]], name: object, config: DataConfig, skipped: int = 0
) -> Iterator[Record]:
    """Arrow gives every object of a column the keys of all the others, as nulls, which a template would print."""
    mapped = {fold(column) for part, column in config.columns.items() if part in _NESTED}
    name, nested = str(name), None
    for number, row in enumerate(rows, skipped + 1):
        if nested is None:
            nested = [column for column in row if fold(column) in _NESTED or fold(column) in mapped]
        cleaned = {column: _without_nulls(row[column]) for column in nested if column in row}
        if isinstance(request := row.get("input"), dict) and "messages" in request:
            cleaned["input"] = _without_nulls(request)
        yield Record(place(name, number), row | cleaned)


def _without_nulls(value: Any, depth: int = MAX_DEPTH) -> Any:
    """A row that nests deeper is refused later."""
    if isinstance(value, dict) and depth:
        return {key: _without_nulls(item, depth - 1) for key, item in value.items() if item is not None}
    return [_without_nulls(item, depth - 1) for item in value] if isinstance(value, list) and depth else value


def _lines(file: IO[str], path: Path, first: int = 1) -> Iterator[str]:
    """The lines of a file, with their ends."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_CHARACTERS + 1), ""), first):
        check_decoded(line, path, number)
        if len(line) > MAX_CHARACTERS:
            raise CoachError(f"{path}, line {number}: {TOO_LARGE}")
        yield line


def _read_table(
    file: IO[str], path: Path, is_column: Callable[[str], bool], bookmark: Bookmark, *, usual: str
) -> Iterator[Record]:
    """The rows of a CSV or TSV file, as dicts of texts. `usual` is the delimiter that the file's suffix suggests."""
    rest = _lines(file, path)
    top = list(islice(rest, _HEADER_WITHIN))
    if not any(line.strip() for line in top):
        return
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    with naming(f"{path}, line 1"):
        check_columns(1 + max(map(top[0].count, _DELIMITERS)))
    start, delimiter = _find_header(top, path, is_column, usual)
    for number in range(0 if bookmark.offset else start):
        yield Record(f"{path}, line {number + 1}", Dropped("above the header"))
    # A space at the start of a cell matters to a tokenizer, unless the header shows that it belongs to the delimiter.
    spaced = all(cell.startswith(" ") for cell in top[start].split(delimiter)[1:]) and delimiter in top[start]
    rows_of = partial(csv.reader, delimiter=delimiter, skipinitialspace=spaced, strict=True)
    reader = rows_of(chain(top[start:], rest))
    where = f"{path}, line {start + 1}"
    try:
        header = _column_names(next(reader), where)
        name, number = str(path), 1
        if bookmark.offset:
            offset, number, start = bookmark.offset
            file.seek(offset)
            reader = rows_of(_lines(file, path, start + 1))
        # The first lines were read ahead.
        bookmark.tell = lambda: (
            [file.tell(), number + 1, lines] if (lines := start + reader.line_num) >= len(top) else None
        )
        where = place(name, number, start + reader.line_num + 1)
        for cells in reader:
            yield Record(where, _table_row(header, cells, where, delimiter))
            number += 1
            where = place(name, number, start + reader.line_num + 1)
    except csv.Error as error:
        raise CoachError(
            f"{where}: broken quoting ({error}). A cell that starts with a quote must end with one, and double any "
            "inside it"
        ) from None


def _find_header(top: list[str], path: Path, is_column: Callable[[str], bool], usual: str) -> tuple[int, str]:
    """The first line with the most known column names, and the delimiter that shows them."""

    def cells(number: int, delimiter: str) -> list[str]:
        return list(filter(None, next(csv.reader([top[number]], delimiter=delimiter, skipinitialspace=True), [])))

    def known(option: tuple[int, str]) -> int:
        return sum(map(is_column, set(cells(*option))))

    best = max(((number, delimiter) for number in range(len(top)) for delimiter in (usual, *_DELIMITERS)), key=known)
    start, delimiter = best
    # Directly below a line of the same width, one known word is more likely a cell that says "question" than a header.
    if not known(best) or (known(best) == 1 and start and len(cells(start - 1, delimiter)) == len(cells(*best)) > 1):
        first = next(line for line in top if line.strip()).strip()
        raise CoachError(
            f"{path}, line 1: no header with a known column, such as prompt, question or text; the file starts with "
            f"{first[:80]!r}. Put a header on the first line, or map its names: --columns '{{question: NAME}}'"
        )
    return best


def _column_names(cells: list[str], where: str) -> list[str]:
    names = [cell.strip() for cell in cells]
    while not names[-1]:
        names.pop()
    with naming(where):
        check_columns(len(names))
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise CoachError(f"{where}: the header has {twice[0]!r} twice: rename one")
    return names


def _table_row(header: list[str], cells: list[str], where: str, delimiter: str) -> dict[str, str] | Dropped:
    if not any(cell.strip() for cell in cells):
        return Dropped("blank")
    if len(cells) < len(header) or any(cell.strip() for cell in cells[len(header) :]):
        raise CoachError(
            f"{where}: the row has {len(cells)} cells and the header {len(header)}. Give every row the header's "
            f"cells, and put a cell that contains {delimiter!r} or a line break in double quotes"
        )
    row = {name: cell for name, cell in zip_longest(header, cells) if name}
    return Dropped("repeated header") if all(name == cell.strip(" \ufeff") for name, cell in row.items()) else row
