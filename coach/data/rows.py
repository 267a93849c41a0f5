"""Prepared rows, and their form as bytes."""

import datetime
import decimal
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np

from coach.data.groups import Group, Tokens
from coach.data.report import Report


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
class Part(Generic[T]):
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

    def __init__(self, parts: Sequence[Part[T]], picks: np.ndarray, report: Report) -> None:
        """`picks` indexes the items of all the parts, laid end to end."""
        self._parts: Sequence[Part[T]] = parts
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
        return cls([Part(items, index_of(prepared, digests), report)], np.arange(len(items)), report)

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
            return [self[at] for at in range(len(self))[index]]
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


def _plain(value: Any) -> Any:
    """What stands for a value that JSON lacks. Not its `repr`, which may hold an address that differs by process."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | decimal.Decimal):
        return str(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    return value.hex() if isinstance(value, bytes) else f"<{type(value).__name__}>"


_ENCODER = json.JSONEncoder(default=_plain, skipkeys=True)
