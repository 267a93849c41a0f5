"""Questions and databases in Spider's layout, and their splits."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from coach.config.data import DataConfig
from coach.data.files import read_file
from coach.data.records import Record
from coach.environments.base import Task, drawn_split
from coach.errors import CoachError

_TRAIN_FILES = ("train_spider.json", "train_others.json")
_TEST_SHARE = 0.2
# The keys of the database, the question and the gold query: Spider's, and InterCode's.
_LAYOUTS = (("db_id", "question", "query"), ("db", "query", "gold"))


@dataclass(frozen=True)
class Question:
    """One task."""

    place: str
    database: Path
    text: str
    gold: str
    split: str


class _Row(NamedTuple):
    """A question as its file has it, with the database by name."""

    place: str
    database: str
    text: str
    gold: str


@functools.cache
def load_questions(
    folder: Path, train_file: str | None, test_file: str, databases: tuple[str, ...] | None, validation_share: float
) -> dict[Task, Question]:
    """The questions by id. That is the index in the file that training draws from, as in IPR's expert data."""
    if not (folder / "database").is_dir():
        raise CoachError(f"{folder} is not in Spider's layout: it needs {test_file} and database/NAME/NAME.sqlite")
    train_files = [train_file] if train_file else [name for name in _TRAIN_FILES if (folder / name).exists()]
    if folder / test_file in [folder / name for name in train_files]:
        raise CoachError(f"train and test questions come from the same file, {test_file}: name another for one of them")
    test_share = 0.0 if train_files else _TEST_SHARE
    rows: dict[Task, tuple[_Row, str]] = {}
    for index, row in enumerate(_read(folder, train_files or [test_file])):
        rows[index] = row, _split(row, validation_share, test_share)
    if train_files:
        rows |= {f"test-{index}": (row, "test") for index, row in enumerate(_read(folder, [test_file]))}
    names = {row.database for row, _ in rows.values()}
    if unknown := sorted(set(databases or ()) - names):
        raise CoachError(
            f"{folder} has no question on {unknown[0]!r}: choose databases from {', '.join(sorted(names))}"
        )
    files = {name: _database_file(folder, name) for name in sorted(databases or names)}
    return {
        task: Question(row.place, files[row.database], row.text, row.gold, split)
        for task, (row, split) in rows.items()
        if row.database in files
    }


def _split(row: _Row, validation_share: float, test_share: float) -> str:
    """Spider asks most queries in two wordings. Drawing by the query keeps both in one split."""
    query = "".join(row.gold.lower().split()).rstrip(";")
    return drawn_split("sql", row.database, query, validation_share=validation_share, test_share=test_share)


def _read(folder: Path, names: list[str]) -> Iterator[_Row]:
    for name in names:
        if not (rows := [_row(record) for record in read_file(folder / name, DataConfig(), _is_key)]):
            raise CoachError(f"{folder / name} holds no question")
        yield from rows


def _is_key(name: str) -> bool:
    return any(name in keys for keys in _LAYOUTS)


def _row(record: Record) -> _Row:
    row = record.value if isinstance(record.value, dict) else {}
    for keys in _LAYOUTS:
        if all(isinstance(row.get(key), str) and row[key].strip() for key in keys):
            return _Row(record.place, *(row[key].strip() for key in keys))
    raise CoachError(f"{record.place}: a question needs the texts db_id, question and query, or db, query and gold")


def _database_file(folder: Path, name: str) -> Path:
    file = (folder / "database" / name / f"{name}.sqlite").resolve()
    if not file.is_file():
        raise CoachError(f"there is no database {file}: add it, or list the ones to use in `databases`")
    if _header(file) != b"SQLite format 3\0":
        raise CoachError(f"{file} is not a SQLite database")
    for log in (Path(f"{file}-wal"), Path(f"{file}-journal")):
        # Reading these would write beside the database, and leaving them out would give stale rows.
        if log.exists() and any(_header(log)):
            raise CoachError(
                f"{log} holds unfinished changes: close the program that has the database open, or open and close it "
                "once with sqlite3"
            )
    return file


def _header(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(16)
    except OSError as error:
        raise CoachError(f"{file}: cannot read the file: {error}") from None
