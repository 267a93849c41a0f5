"""Data that is read as it is needed: mixed, shuffled in a buffer, and resumed from a bookmark in each source.

A *window* is the rows that the buffer holds at one time. Its order depends on the seed and its number alone, and its
rows are tokenised a chunk at a time. So a position is the sources' bookmarks, a window and a chunk.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice
from typing import Any, Generic, NamedTuple

import numpy as np

from coach.data.cells import Bookmark, Record
from coach.data.files import arrow_records, read_file
from coach.data.inputs import Input, is_dataset
from coach.data.preparing import Preparer
from coach.data.rows import Report, Rows, SourceItems, T, index_of
from coach.errors import CoachError
from coach.keys import permutation

CHUNK_ROWS = 512

State = dict[str, Any]
"""JSON data."""


class _Reader:
    """One source's records, pass after pass. Each pass has its files in another order."""

    def __init__(self, source: Input, preparer: Preparer[Any], key: tuple[int | str, ...]) -> None:
        self._source, self._preparer, self._key = source, preparer, key
        self._pass = self._file = 0
        self._bookmark = Bookmark()
        self._records: Iterator[Record] | None = None

    def state(self) -> State:
        """Where the next record lies."""
        return {"pass": self._pass, "file": self._file, **self._bookmark.state()}

    def seek(self, state: State) -> None:
        """Go to where `state` was taken."""
        if isinstance(self._source.rows, Iterator):  # it cannot go back
            if (ahead := state["rows"] - self._bookmark.rows) < 0:
                raise CoachError(f"{self._source.name} can be read only once: pass an object that can be iterated anew")
            for _ in range(ahead):
                self.take(1, across_passes=True)
        elif state != self.state():
            self._pass, self._file, self._records = state["pass"], state["file"], None
            self._bookmark = Bookmark(state["rows"], state["offset"], state["size"])

    def take(self, count: int, across_passes: bool) -> list[Record]:
        """The next `count` records, or fewer if the pass ends first and it may not go `across_passes`."""
        taken, files, empty = list[Record](), len(self._source.files or [None]), 0
        while len(taken) < count:
            self._records = self._records or self._open()
            more = list(islice(self._records, count - len(taken)))
            self._bookmark.rows += len(more)
            taken += more
            if len(taken) == count:
                break
            if (empty := 0 if self._bookmark.rows else empty + 1) >= 2 * files:
                raise CoachError(f"{self._source.name} has no more rows, and does not start again: lower max_steps")
            passes, self._file = divmod(self._file + 1, files)
            self._pass, self._bookmark, self._records = self._pass + passes, Bookmark(), None
            if passes and taken and not across_passes:
                break
        return taken

    def _open(self) -> Iterator[Record]:
        source, config, bookmark = self._source, self._preparer.config, self._bookmark
        if source.files:
            path = source.files[permutation(len(source.files), *self._key, self._pass)[self._file]]
            return read_file(path, config, self._preparer.layouts.is_column, bookmark)
        rows, first = source.rows, bookmark.rows
        if is_dataset(rows, "IterableDataset"):
            rows = rows.skip(0)  # a copy, so that the user's keeps its state
            if bookmark.offset:
                rows.load_state_dict(bookmark.offset)
            bookmark.tell = rows.state_dict
            return arrow_records(rows, source.name, config, first)
        return source.rows_after(first, config)


class _Chunk(NamedTuple, Generic[T]):
    start: State
    """The `readers` before its window, the numbers of that `window` and of this `chunk`, and its first `draw`."""
    rows: Rows[T]


class RowStream(Generic[T]):
    """Rows by the running number of their draw, without end. `without` takes rows out of each chunk."""

    def __init__(
        self,
        inputs: Sequence[Input],
        preparer: Preparer[T],
        buffer: int,
        seed: int,
        without: Callable[[Rows[T]], Rows[T]],
    ) -> None:
        self._readers = [_Reader(source, preparer, (seed, "files", n)) for n, source in enumerate(inputs)]
        self._shares = [source.proportion / sum(other.proportion for other in inputs) for source in inputs]
        self._preparer: Preparer[T] = preparer
        self._without: Callable[[Rows[T]], Rows[T]] = without
        self._buffer, self._seed = buffer, seed
        self._window: tuple[int, list[Record]] = -1, []
        self._beginning = {"readers": [reader.state() for reader in self._readers], "window": 0, "chunk": 0}
        self._chunks: list[_Chunk[T]] = [self._prepare(self._beginning | {"draw": 0, "dropped": 0})]
        self.first: Rows[T] = self._chunks[0].rows

    def __getitem__(self, draw: int) -> T:
        chunk = self._chunk_of(draw)
        return chunk.rows[draw - chunk.start["draw"]]

    def state(self, draw: int) -> State:
        """What `seek` needs to go on with `draw`. Earlier chunks are forgotten."""
        while self._chunks[1:] and self._chunks[1].start["draw"] <= draw:
            del self._chunks[0]
        return self._chunks[0].start

    def seek(self, draw: int, state: State | None) -> None:
        """Go on with `draw`. Without a `state`, that is the stream's first row."""
        if (state := state or self._beginning | {"draw": draw, "dropped": 0}) != self._chunks[0].start:
            self._chunks = [self._prepare(state)]

    def dropped(self, draw: int) -> int:
        """How many rows were dropped up to the end of the chunk that has `draw`."""
        chunk = self._chunk_of(draw)
        return chunk.start["dropped"] + chunk.rows.report.dropped.total()

    def _chunk_of(self, draw: int) -> _Chunk[T]:
        while draw >= (last := self._chunks[-1]).start["draw"] + len(last.rows):
            start = last.start | {"chunk": last.start["chunk"] + 1, "draw": last.start["draw"] + len(last.rows)}
            start["dropped"] += last.rows.report.dropped.total()
            if start["chunk"] * CHUNK_ROWS >= len(self._window[1]):
                start |= {"readers": [one.state() for one in self._readers], "window": start["window"] + 1, "chunk": 0}
            self._chunks[len(self._chunks) - (not last.rows) :] = [self._prepare(start)]
        return next(chunk for chunk in reversed(self._chunks) if chunk.start["draw"] <= draw)

    def _prepare(self, start: State) -> _Chunk[T]:
        if self._window[0] != (number := start["window"]):
            records: list[Record] = []
            for reader, share, state in zip(self._readers, self._shares, start["readers"], strict=True):
                reader.seek(state)
                count = int((number + 1) * self._buffer * share) - int(number * self._buffer * share)
                records += reader.take(count, across_passes=len(self._readers) > 1)
            self._window = number, [records[at] for at in permutation(len(records), self._seed, "buffer", number)]
        records = self._window[1][start["chunk"] * CHUNK_ROWS :][:CHUNK_ROWS]
        prepared = list(self._preparer.prepare(records, report := Report(read=len(records))))
        part: SourceItems[Any] = SourceItems([each.item for each in prepared], index_of(prepared), report)
        return _Chunk(start, self._without(Rows([part], np.arange(len(prepared)), report)))


class StreamedRows(Rows[T]):
    """As a sequence these are the first rows of `stream`, which stand for all in a run's checks."""

    def __init__(self, stream: RowStream[Any], inputs: Sequence[Input]) -> None:
        first = stream.first
        notes = first.report.notes + Counter({"only these first rows are read so far": len(first)})
        super().__init__(first._parts, first._picks, replace(first.report, notes=notes))
        self.stream: RowStream[T] = stream
        self._mix = [(len(source.files or ()), str(source.proportion)) for source in inputs]

    @cached_property
    def fingerprint(self) -> str:
        """It leaves later rows out, so that a run can go on once a bad one is mended."""
        return f"{self.stream.first.fingerprint} {self._mix}"
