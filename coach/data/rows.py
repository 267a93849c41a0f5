"""Prepared rows, and their form as bytes."""

import datetime
import decimal
import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeVar, overload

import numpy as np

from coach.data.groups import Group
from coach.data.report import Report


@dataclass(frozen=True)
class Prompt:
    """What an online trainer samples from."""

    ids: tuple[int, ...]
    content: Any
    """What a reward gets as the prompt: the text or the messages, uncut."""
    columns: dict[str, Any] = field(default_factory=dict)
    """The row's other columns, for rewards."""


T = TypeVar("T", Group, Prompt)


class PromptKey(NamedTuple):
    """Hashes by which rows with the same prompt are found."""

    opening: int
    """Of the first thing that the user says."""
    asked: int
    """Of all that the system and the user say."""


class Prepared(NamedTuple):
    """An item, whether it is the first of those from its row, and that row's prompt."""

    item: Group | Prompt
    starts_row: bool
    prompt: PromptKey


@dataclass(frozen=True, eq=False)
class Part(Generic[T]):
    """The prepared rows of one source."""

    items: Sequence[T]
    digests: np.ndarray
    """[items] A hash of each."""
    origins: np.ndarray
    """[items] Which of the source's rows each came from, counting from 0. A conversation may give several."""
    report: Report
    prompts: np.ndarray
    """[items, 2] The `PromptKey` of each."""

    @classmethod
    def in_memory(cls, prepared: Iterable[Prepared], report: Report) -> "Part[Any]":
        """Keeps the items as they are."""
        items, starts, prompts = [list(column) for column in zip(*prepared, strict=True)] or ([], [], [])
        digests = np.array([digest(to_json(item).encode()) for item in items], np.uint64)
        return cls(items, digests, np.cumsum(starts, dtype=np.int64) - 1, report, np.array(prompts, np.uint64))


class Rows(Sequence[T]):
    """Prepared rows in a fixed order. Those from files stay on disk until they are asked for."""

    def __init__(self, parts: Sequence[Part[T]], picks: np.ndarray, report: Report) -> None:
        """`picks` indexes the items of all the parts, laid end to end."""
        self._parts: Sequence[Part[T]] = parts
        self._picks = picks
        self._starts = np.cumsum([0, *(len(part.items) for part in parts)])
        self.report = report

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the rows and their order, wherever they came from."""
        digests = np.concatenate([part.digests for part in self._parts])
        return hashlib.blake2b(digests[self._picks].astype("<u8").tobytes(), digest_size=16).hexdigest()

    @classmethod
    def of(cls, items: Sequence[T], digests: Sequence[int], report: Report) -> "Rows[T]":
        """Items that come from no source, each with a hash that also stands for its prompt."""
        hashes, numbers = np.array(digests, np.uint64), np.arange(len(items))
        return cls([Part(items, hashes, numbers, report, np.stack([hashes, hashes], axis=1))], numbers, report)

    @property
    def prompts(self) -> np.ndarray:
        """[rows, 2] The `PromptKey` of each."""
        return np.concatenate([part.prompts for part in self._parts])[self._picks]

    def select(self, kept: np.ndarray, report: Report) -> "Rows[T]":
        """The rows for which `kept` is true."""
        return Rows(self._parts, self._picks[kept], report)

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
            {"prefix": item.ids, "continuations": [], "content": item.content, "columns": item.columns}
        )
    continuations = [{"ids": one.ids, "weights": list(map(float, one.weights))} for one in item.continuations]
    sizes = {"sizes": item.sizes} if item.sizes else {}
    return _ENCODER.encode({"prefix": item.prefix, "continuations": continuations} | sizes)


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
