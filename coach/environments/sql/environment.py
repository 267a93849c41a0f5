"""InterCode-SQL on files in Spider's layout: answer a question by querying a database, then submit the result."""

import ast
import copy
import functools
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from coach.config.data import DataConfig
from coach.data.cells import Record
from coach.data.files import read_file
from coach.environments import react
from coach.environments.base import Message, Step, Task, check_split, drawn_split
from coach.environments.sql.sandbox import Limits, run
from coach.errors import CoachError

INSTRUCTIONS = """Answer a question by querying a read-only SQLite database. SHOW TABLES lists its tables, and DESC \
followed by a table's name lists the columns. To run a query, reply:

Thought: your reasoning
Action:
```sql
your query
```

You will see the result. Once the last result answers the question, reply:

Thought: your reasoning
Action: submit"""

_INVALID_ACTION = "Error: write Action: and then either a ```sql block or submit."
_OBSERVATION_CHARACTERS = 350
_SCHEMA_CHARACTERS = 2**20
_BLOCK = re.compile(r"```sql(?:ite)?(.*?)```", re.DOTALL | re.IGNORECASE)
_SUBMIT = re.compile(r"[\s`]*(?:sql\s+)?submit\b", re.IGNORECASE)
_QUOTED = re.compile(r"""'[^']*'|"[^"]*"|`[^`]*`""")
_COLUMNS = """
    SELECT name, (SELECT group_concat(c.name, ', ') FROM pragma_table_info(t.name) AS c) FROM sqlite_master AS t
    WHERE type IN ('table', 'view') AND name NOT GLOB 'sqlite_*' ORDER BY name COLLATE NOCASE"""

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


class SQLEnvironment:
    """Questions on the SQLite databases of the folder `path`, which is laid out as Spider is.

    `train_file` and `test_file` name the files of questions in it, and `databases` keeps those on some databases.
    `show_schema` puts the tables and columns before the question. One block of SQL may take `time_limit` seconds of
    CPU and `memory_limit` megabytes.
    """

    max_turns = 10
    stop_strings = react.STOP_STRINGS

    def __init__(
        self,
        path: str | Path,
        *,
        train_file: str | None = None,
        test_file: str = "dev.json",
        databases: Sequence[str] | None = None,
        validation_share: float = 0.1,
        show_schema: bool = False,
        instructions: str = INSTRUCTIONS,
        time_limit: float = 5.0,
        memory_limit: int = 512,
    ) -> None:
        _check_within("validation_share", validation_share, 0, 0.5)
        _check_within("time_limit", time_limit, 0.01, 3600)
        _check_within("memory_limit", memory_limit, 64, 2**20)
        if databases is not None and (isinstance(databases, str) or not databases):
            raise CoachError(f"databases must be a list of one or more names, not {databases!r}")
        names = None if databases is None else tuple(databases)
        self._questions = _load_questions(Path(path).resolve(), train_file, test_file, names, validation_share)
        self._limits = Limits(time_limit, int(memory_limit))
        self._show_schema, self._instructions = show_schema, instructions
        self._question: Question | None = None
        self._score = 0.0

    def tasks(self, split: str) -> list[Task]:
        """The questions of `split`, in the order of their file."""
        check_split(split)
        return [task for task, question in self._questions.items() if question.split == split]

    def reset(self, task: Task) -> list[Message]:
        """Start `task`."""
        self._question, self._score = (question := self._find(task)), 0.0
        _gold_rows(question, self._limits)
        tables = _tables(question.database, self._limits) if self._show_schema else {}
        lines = [f"{table}({columns})" for table, columns in tables.items()]
        return react.opening(self._instructions, "\n".join([*lines, question.text]))

    def step(self, message: Message) -> Step:
        """Run the turn's block of SQL. On `submit`, end the episode with the reward of the last result."""
        if not (question := self._question):
            raise CoachError("call reset before step")
        action = react.action_of(message) or ""
        if _SUBMIT.match(action):
            return Step(reward=self._score, done=True)
        if not (block := _BLOCK.search(action)) or not block[1].strip():
            return Step(react.observation(_INVALID_ACTION), invalid=True)
        result = run(question.database, block[1], self._limits, _OBSERVATION_CHARACTERS + 1)
        if result.rows is None:
            text, self._score = f"Error executing query: {result.text}", 0.0
        else:
            gold = _gold_rows(question, self._limits)
            text, self._score = result.text, reward(result.rows, gold, is_ordered(question.gold))
        shown = text if len(text) <= _OBSERVATION_CHARACTERS else f"{text[:_OBSERVATION_CHARACTERS]}..."
        return Step(react.observation(shown), errors=[shown] if result.rows is None else [])

    def expert(self, task: Task) -> list[str] | None:
        """Look at the gold query's tables unless the schema is shown, run it, and submit. None if it fails."""
        question = self._find(task)
        try:
            _gold_rows(question, self._limits)
        except _GoldQueryError:
            return None
        turns = [] if self._show_schema else self._schema_turns(question)[: self.max_turns - 2]
        return [*turns, _turn("I can write the query.", question.gold), "Thought: That is the answer.\nAction: submit"]

    def copy(self) -> Self:
        """Another environment in the same state. The database is read-only, so only the last score is copied."""
        return copy.copy(self)

    def close(self) -> None:
        """An episode holds nothing to free."""

    def _find(self, task: Task) -> Question:
        if task not in self._questions:
            raise CoachError(f"the sql environment has no task {task!r}: an id is a question's index in its file")
        return self._questions[task]

    def _schema_turns(self, question: Question) -> list[str]:
        named = re.findall(r"""\b(?:from|join)\s+[`"]?(\w+)""", question.gold, re.IGNORECASE)
        tables = {name.lower(): name for name in _tables(question.database, self._limits)}
        used = dict.fromkeys(tables[name.lower()] for name in named if name.lower() in tables)
        described = [_turn(f"I need the columns of {table}.", f"DESC {table}") for table in used]
        return [_turn("I need the names of the tables.", "SHOW TABLES"), *described]


class _GoldQueryError(CoachError):
    """A question that nothing can be scored against."""


def _turn(thought: str, sql: str) -> str:
    return f"Thought: {thought}\nAction:\n```sql\n{sql}\n```"


def _check_within(name: str, value: object, low: float, high: float) -> None:
    if not isinstance(value, int | float) or not low <= value <= high:
        raise CoachError(f"{name} must be a number between {low} and {high}, not {value!r}")


@functools.lru_cache(maxsize=1024)
def _gold_rows(question: Question, limits: Limits) -> list[str]:
    result = run(question.database, question.gold, limits, _OBSERVATION_CHARACTERS)
    if result.rows is None:
        raise _GoldQueryError(f"{question.place}: the gold query fails: {result.text}")
    return result.rows


@functools.cache
def _tables(database: Path, limits: Limits) -> dict[str, str]:
    """The names of the columns of each table."""
    result = run(database, _COLUMNS, limits, _SCHEMA_CHARACTERS)
    if result.rows is None or len(result.text) == _SCHEMA_CHARACTERS:
        raise CoachError(f"cannot list the tables of {database}: {result.text[:_OBSERVATION_CHARACTERS]}")
    return dict(ast.literal_eval(result.text))


def is_ordered(query: str) -> bool:
    """Whether the query has ORDER BY."""
    return bool(re.search(r"\border\s+by\b", _QUOTED.sub(" ", query), re.IGNORECASE))


def reward(rows: Sequence[Hashable], gold: Sequence[Hashable], ordered: bool) -> float:
    """InterCode's: the multiset intersection over union, times Kendall's τ of the shared rows if their order counts."""
    if not rows and not gold:
        return 1.0
    shared = (Counter(rows) & Counter(gold)).total()
    score = shared / (len(rows) + len(gold) - shared)
    if ordered and shared > 1:
        score *= 1 - 4 * _inversions(_positions(rows, gold)) / (shared * (shared - 1))
    return round(score, 2) + 0.0  # Adding zero turns -0.0 into 0.0.


def _positions(rows: Sequence[Hashable], gold: Sequence[Hashable]) -> np.ndarray:
    """Where each shared row stands in `gold`. Equal rows are matched in order."""
    places: dict[Hashable, list[int]] = defaultdict(list)
    for place in reversed(range(len(gold))):
        places[gold[place]].append(place)
    return np.array([places[row].pop() for row in rows if places.get(row)])


def _inversions(values: np.ndarray) -> int:
    """The number of pairs that are out of order."""
    if len(values) <= 64:
        return int(np.triu(values[:, None] > values).sum())
    left, right = np.array_split(values, 2)
    return _inversions(left) + _inversions(right) + int(np.searchsorted(np.sort(right), left).sum())


class _Row(NamedTuple):
    """A question as its file has it, with the database by name."""

    place: str
    database: str
    text: str
    gold: str


@functools.cache
def _load_questions(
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
    for index, row in enumerate(_read_questions(folder, train_files or [test_file])):
        rows[index] = row, _draw_split(row, validation_share, test_share)
    if train_files:
        rows |= {f"test-{index}": (row, "test") for index, row in enumerate(_read_questions(folder, [test_file]))}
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


def _draw_split(row: _Row, validation_share: float, test_share: float) -> str:
    """Spider asks most queries in two wordings. Drawing by the query keeps both in one split."""
    query = "".join(row.gold.lower().split()).rstrip(";")
    return drawn_split("sql", row.database, query, validation_share=validation_share, test_share=test_share)


def _read_questions(folder: Path, names: list[str]) -> Iterator[_Row]:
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
