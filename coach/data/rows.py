"""Prepared rows, the report of what became of the source's rows, and their fingerprints."""

import datetime
import decimal
import hashlib
import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np

from coach.data.groups import Group, Tokens

_MOST_NAMES = 40


@dataclass
class Report:
    """Every row is accounted for: kept = read + added - dropped - left_out - held_out + repeated."""

    read: int = 0
    added: int = 0
    """Further rows from conversations whose earlier turns the template rewrites."""
    left_out: int = 0
    """By a proportion below 1."""
    held_out: int = 0
    repeated: int = 0
    """By a proportion above 1."""
    kept: int = 0
    desirable: int = 0
    """The completions in the kept rows whose label is true."""
    undesirable: int = 0
    conversations: int = 0
    """The rows read that went through the chat template."""
    capped: int = 0
    """The sources that have more rows than `max_rows`."""
    layouts: Counter[str] = field(default_factory=Counter)
    cut: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, str] = field(default_factory=dict)
    """For each reason, where the first such row is."""
    mapped: Counter[str] = field(default_factory=Counter)
    """For each name in the `columns` setting, the sources that have its column."""
    unread: Counter[str] = field(default_factory=Counter)
    """The columns and the keys of messages that nothing reads, each with the rows that have it."""
    for_rewards: Counter[str] = field(default_factory=Counter)
    """Likewise, the columns of prompts that only a reward can read."""
    with_tools: int = 0
    """The prompts that list their own tools."""
    notes: Counter[str] = field(default_factory=Counter)
    """Where the rows are not what the chat template alone would make of them."""

    @property
    def layout(self) -> str:
        """The layouts found, the commonest first."""
        return ", ".join(name for name, _ in self.layouts.most_common())

    def drop(self, reason: str, place: str, count: int = 1) -> None:
        """Count rows that are not trained on."""
        self.dropped[reason] += count
        self.first_dropped.setdefault(reason, place)

    def __add__(self, other: "Report") -> "Report":
        summed = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "first_dropped"}
        return Report(**summed, first_dropped=other.first_dropped | self.first_dropped)

    @property
    def remarks(self) -> list[tuple[str, str]]:
        """What else a user should know about the rows, each with a heading."""
        names = {"Not read": self.unread, "For rewards only": self.for_rewards}
        listed = [(heading, _list_names(counts)) for heading, counts in names.items() if counts]
        return listed + [("Note", f"{_count_rows(count)}: {note}") for note, count in sorted(self.notes.items())]

    def __str__(self) -> str:
        return "\n  ".join([self.summary, *(f"{heading}: {text}" for heading, text in self.remarks)])

    @property
    def summary(self) -> str:
        """The counts, in one line."""
        counts = {
            "added by splitting conversations": self.added,
            "left out by a proportion": self.left_out,
            "repeated by a proportion": self.repeated,
            "held out": self.held_out,
            **{f"cut ({reason})": count for reason, count in self.cut.items()},
            **{f"dropped ({reason})": count for reason, count in self.dropped.items()},
        }
        parts = [f"{self.read:,} read" + (" (stopped at max_rows)" if self.capped else "")]
        parts += [f"{count:,} {what}" for what, count in counts.items() if count]
        labels = f"; {self.desirable:,} desirable and {self.undesirable:,} undesirable completions"
        return f"{_count_rows(self.kept)} of {self.layout}: {', '.join(parts)}" + labels * any(
            (self.desirable, self.undesirable)
        )

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Report":
        """The report whose `vars` these are."""
        counters: dict[str, Any] = {
            item.name: Counter(values[item.name]) for item in fields(cls) if item.default_factory is Counter
        }
        return cls(**values | counters)


def _count_rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def _list_names(names: Counter[str]) -> str:
    shown = [f"{name} ({_count_rows(count)})" for name, count in names.most_common(_MOST_NAMES)]
    return ", ".join(shown) + (f", and {len(names) - len(shown):,} more" if len(names) > len(shown) else "")


@dataclass(frozen=True, init=False)
class Prompt:
    """What an online trainer samples from."""

    ids: Tokens
    content: Any
    """What a reward gets as the prompt: the text or the messages, uncut."""
    columns: dict[str, Any]
    """The row's other columns, for rewards."""

    def __init__(self, ids: Iterable[int], content: Any, columns: dict[str, Any] | None = None) -> None:
        object.__setattr__(self, "ids", Tokens(ids))
        object.__setattr__(self, "content", content)
        object.__setattr__(self, "columns", {} if columns is None else columns)


T = TypeVar("T", Group, Prompt)


class PromptKey(NamedTuple):
    """Hashes by which rows with the same prompt are found."""

    opening: int
    """Of the first thing that the user says."""
    asked: int
    """Of all that the system and the user say."""


INDEX = np.dtype([("digest", "u8"), ("starts_row", "?"), ("prompt", "u8", 2), ("labels", "u4", 2)])
"""What mixing and fingerprints need of an item, so that they do not read its tokens: its hash, whether it is the first
item from its source row, that row's `PromptKey`, and its numbers of desirable and undesirable completions."""


class Prepared(NamedTuple):
    """An item, whether it is the first of those from its row, and that row's prompt."""

    item: Group | Prompt
    starts_row: bool
    prompt: PromptKey


def index_of(prepared: Sequence[Prepared], digests: Sequence[int] | None = None) -> np.ndarray:
    """[items] The `INDEX` entry of each. By default an item's digest is that of its JSON."""
    entries = []
    for number, (item, starts_row, prompt) in enumerate(prepared):
        labels = item.labels if isinstance(item, Group) else ()
        hashed = digest(to_json(item).encode()) if digests is None else digests[number]
        entries.append((hashed, starts_row, prompt, (labels.count(True), labels.count(False))))
    return np.array(entries, INDEX)


@dataclass(frozen=True, eq=False)
class SourceItems(Generic[T]):
    """The prepared items of one source, and the `INDEX` entry of each."""

    items: Sequence[T]
    index: np.ndarray
    report: Report

    @cached_property
    def origins(self) -> np.ndarray:
        """[items] Which of the source's rows each came from, counting from 0. A conversation may give several."""
        return np.cumsum(self.index["starts_row"], dtype=np.int64) - 1


class Rows(Sequence[T]):
    """Prepared rows in a fixed order. Those from files stay on disk until they are asked for."""

    def __init__(self, parts: Sequence[SourceItems[T]], picks: np.ndarray, report: Report) -> None:
        """`picks` indexes the items of all the parts, laid end to end."""
        self._parts: Sequence[SourceItems[T]] = parts
        self._picks = picks
        self._starts = np.cumsum([0, *(len(part.items) for part in parts)])
        desirable, undesirable = self._column("labels").sum(axis=0).tolist()
        self.report = replace(report, desirable=desirable, undesirable=undesirable)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the rows and their order, wherever they came from."""
        return hashlib.blake2b(self._column("digest").astype("<u8").tobytes(), digest_size=16).hexdigest()

    @classmethod
    def of(cls, items: Sequence[T], digests: Sequence[int], report: Report) -> "Rows[T]":
        """Items that come from no source, each with a hash that also stands for its prompt."""
        prepared = [Prepared(item, True, PromptKey(key, key)) for item, key in zip(items, digests, strict=True)]
        return cls([SourceItems(items, index_of(prepared, digests), report)], np.arange(len(items)), report)

    @property
    def prompts(self) -> np.ndarray:
        """[rows, 2] The `PromptKey` of each."""
        return self._column("prompt")

    def select(self, kept: np.ndarray, report: Report) -> "Rows[T]":
        """The rows for which `kept` is true."""
        return Rows(self._parts, self._picks[kept], report)

    def _column(self, name: str) -> np.ndarray:
        return np.concatenate([part.index[name] for part in self._parts])[self._picks]

    def __len__(self) -> int:
        return len(self._picks)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> list[T]: ...
    def __getitem__(self, index: int | slice) -> T | list[T]:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        pick = self._picks[index]
        part = int(self._starts.searchsorted(pick, side="right")) - 1
        return self._parts[part].items[int(pick - self._starts[part])]

    def __repr__(self) -> str:
        return f"<Rows: {self.report.summary}>"


def to_json(item: Group | Prompt) -> str:
    """One line of `coach data --json`. Its hash is in the fingerprints that runs have stored, so it must not change."""
    if isinstance(item, Prompt):
        return _ENCODER.encode(
            {"prefix": item.ids.tolist(), "continuations": [], "content": item.content, "columns": item.columns}
        )
    continuations = [{"ids": each.ids.tolist(), "weights": each.weights.tolist()} for each in item.continuations]
    optional = {name: value for name, value in (("sizes", item.sizes), ("labels", item.labels)) if value}
    return _ENCODER.encode({"prefix": item.prefix.tolist(), "continuations": continuations} | optional)


def values_json(prompt: Prompt) -> str:
    """A prompt's content and columns."""
    return _ENCODER.encode([prompt.content, prompt.columns])


def digest(line: bytes) -> int:
    """A 64-bit hash of one row."""
    return int.from_bytes(hashlib.blake2b(line, digest_size=8).digest(), "little")


def _json_default(value: Any) -> Any:
    """What stands for a value that JSON lacks. Not its `repr`, which may hold an address that differs by process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.hex() if isinstance(value, bytes) else f"<{type(value).__name__}>"


_ENCODER = json.JSONEncoder(default=_json_default, skipkeys=True)
