"""Files and Arrow tables to records.

The text formats are read with the standard library. The loaders of `datasets` give each column one type (`007` becomes
7 and a date a timestamp), skip blank rows uncounted, hold a JSON list in memory whole, and name no row when they fail.
ijson refuses NaN, keeps the last of two equal keys, turns half a surrogate pair into `?`, names no line, and puts no
bound on a row.
"""

import codecs
import gzip
import zlib
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from coach.config.data import DataConfig
from coach.data.cells import fold
from coach.data.columns import CHOSEN, CONVERSATIONS, HISTORIES, REJECTED, TOOLS
from coach.data.json_files import read_json
from coach.data.records import MAX_DEPTH, Dropped, Record, place
from coach.data.tables import read_table
from coach.data.text_files import lines
from coach.errors import CoachError

FORMATS = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet", ".txt")

MAX_EXPANSION = 500
MAX_BLANK_ROWS = 2**20
"""One after another. It is as many rows as a spreadsheet has."""

_ANY_ARCHIVE_MAY_HOLD = 2**24
_SAMPLED = 2**18
# The columns that hold messages or schemas.
_NESTED = {*CONVERSATIONS, *CHOSEN, *REJECTED, *HISTORIES, *TOOLS, "prompt", "completion"}


def format_of(path: Path) -> str | None:
    """The suffix that says how to read the file, or None if it has no such suffix."""
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    return suffix if suffix in FORMATS else None


def read_file(path: Path, config: DataConfig, is_column: Callable[[str], bool]) -> Iterator[Record]:
    """The rows of a file, one at a time. `is_column` tells a table's header from a title above it."""
    if not (suffix := format_of(path)):
        raise CoachError(f"{path}: cannot tell the format: the name must end in {', '.join(FORMATS)}, or that and .gz")
    packed = path.suffix.lower() == ".gz"
    opener: Callable[..., IO[Any]] = gzip.open if packed else open
    encoding = "utf-8-sig" if codecs.lookup(config.encoding).name == "utf-8" else config.encoding
    try:
        if packed:
            _check_expansion(path)
        if suffix == ".parquet":
            from coach.data.parquet_files import read_parquet

            with opener(path, "rb") as file:
                yield from _arrow_records(read_parquet(file, path), path, config)
            return
        # Bad bytes are let through as surrogates, so that the reader which meets them can name their line.
        with opener(path, "rt", encoding=encoding, errors="surrogateescape") as file:
            if suffix == ".txt":
                yield from _without_long_gap(_read_text(file, path))
            elif suffix in (".csv", ".tsv"):
                yield from _without_long_gap(read_table(file, path, is_column, usual="\t" if suffix == ".tsv" else ","))
            else:
                yield from read_json(file, path)
    except UnicodeError as error:
        raise CoachError(f"{path}: the file is not {config.encoding} ({error}): name its --encoding") from None
    except (OSError, EOFError, zlib.error) as error:
        raise CoachError(f"{path}: cannot read the file: {error}") from None


def read_dataset(dataset: Any, name: object, config: DataConfig) -> Iterator[Record]:
    """The rows of a `datasets.Dataset`, as its features decode them."""
    return _arrow_records(dataset if dataset.format["type"] == "custom" else dataset.with_format(None), name, config)


def _read_text(file: IO[str], path: Path) -> Iterator[Record]:
    name = str(path)
    for number, line in enumerate(lines(file, path), 1):
        yield Record(place(name, number), line.removesuffix("\n") if line.strip() else Dropped("blank"))


def _check_expansion(path: Path) -> None:
    """Refuse an archive whose start is packed as no text is. Reading its rows to find that out would take minutes."""
    with path.open("rb") as packed, gzip.open(packed) as file:
        while packed.tell() < _SAMPLED and file.read(2**20):
            if file.tell() > max(MAX_EXPANSION * packed.tell(), _ANY_ARCHIVE_MAY_HOLD):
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


def _arrow_records(rows: Iterable[dict[str, Any]], name: object, config: DataConfig) -> Iterator[Record]:
    """Arrow gives every object of a column the keys of all the others, as nulls, which a template would print."""
    mapped = {fold(theirs) for ours, theirs in config.columns.items() if ours in _NESTED}
    name, nested = str(name), None
    for number, row in enumerate(rows, 1):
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
