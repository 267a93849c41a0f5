"""Prepared rows in Arrow files: written on all cores through `datasets`, and read through a memory map."""

import json
import os
import pickle
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from coach.data.groups import Continuation, Group
from coach.data.records import Record
from coach.data.report import Report
from coach.data.rows import INDEX, Part, Prepared, Prompt, index_of, values_json

REPORT = "report.json"

SCHEMA = pa.schema(
    {
        "prefix": pa.list_(pa.int32()),
        # All continuations end to end, and their lengths.
        "ids": pa.list_(pa.int32()),
        "weights": pa.list_(pa.float64()),
        "lengths": pa.list_(pa.int32()),
        "sizes": pa.list_(pa.int32()),
        "labels": pa.list_(pa.int8()),
        "values": pa.large_string(),  # a prompt's content and columns, as JSON, since they may have any type
        "index": pa.list_(pa.uint8()),  # the bytes of the item's `INDEX` entry
    }
)
_STAGED = pa.schema({"records": pa.list_(pa.binary())})

SERIAL_SECONDS = 1.0
"""Workers take about as long to start, so only what is left after this time is shared out."""
_BATCH_TOKENS, _CHUNK_BYTES = 2**18, 2**18

T = TypeVar("T")
Prepare = Callable[[Iterable[Record], Report], Iterable[Prepared]]


def write(folder: Path, records: Iterator[Record], prepare: Prepare, report: Report, name: str) -> Report:
    """Write what `prepare`, which must pickle, makes of the records. Gives `report` with all that was counted."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    first = _within(records, SERIAL_SECONDS) if cores > 1 else records
    with pa.ipc.new_stream(str(folder / "rows-0.arrow"), SCHEMA) as writer:
        for batch in _batches(prepare(first, report), _tokens, _BATCH_TOKENS):
            writer.write_table(_table(batch))
    chunks = _batches(map(pickle.dumps, records), len, _CHUNK_BYTES)
    if (chunk := next(chunks, None)) is None:
        return report
    counted = list(_write_in_parallel(folder, chain([chunk], chunks), prepare, cores, name))
    return sum(counted, report)  # reading counts into `report` until the last record


def read(folder: Path) -> Part[Any]:
    """Raises `OSError` or `ValueError` if the entry is not whole."""
    report = Report.from_json(json.loads((folder / REPORT).read_bytes()))
    files = sorted(folder.glob("rows-*.arrow"))
    batches = [batch for path in files for batch in pa.ipc.open_stream(pa.memory_map(str(path))) if len(batch)]
    if sum(map(len, batches)) != report.kept:
        raise ValueError(f"{folder} has lost rows")
    index = np.concatenate([batch["index"].flatten().to_numpy() for batch in batches]).view(INDEX)
    return Part(_Items(batches), index, report)


class _Items(Sequence[Any]):
    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        self._batches, self._starts = batches, np.cumsum([0, *map(len, batches)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: Any) -> Any:
        number = int(self._starts.searchsorted(index, side="right")) - 1
        batch, row = self._batches[number], int(index - self._starts[number])
        prefix, ids, weights, lengths, sizes, labels = (batch.column(at)[row].values.to_numpy() for at in range(6))
        if not len(lengths):
            return Prompt(prefix, *json.loads(batch["values"][row].as_py()))
        bounds = pairwise(accumulate(lengths.tolist(), initial=0))
        continuations = [Continuation(ids[start:end], weights[start:end]) for start, end in bounds]
        return Group(prefix, continuations, sizes.tolist(), labels.tolist())


def _write_in_parallel(
    folder: Path, chunks: Iterable[list[bytes]], prepare: Prepare, cores: int, name: str
) -> Iterator[Report]:
    """The records are stored as they were read: as Arrow values, a column would have to have one type."""
    import datasets

    staged = folder / "records.arrow"
    with pa.ipc.new_stream(str(staged), _STAGED) as writer:
        for chunk in chunks:
            writer.write_table(pa.table([[chunk]], schema=_STAGED))
    dataset = datasets.Dataset.from_file(str(staged)).with_format("arrow")
    hidden = not sys.stderr.isatty() and not datasets.are_progress_bars_disabled()
    try:
        if hidden:
            datasets.disable_progress_bars()
        dataset.map(
            partial(_prepare_chunk, prepare=prepare, folder=folder),
            batched=True,
            batch_size=1,
            with_indices=True,
            num_proc=min(cores, len(dataset)) if len(dataset) > 1 else None,
            remove_columns="records",
            features=datasets.Features.from_arrow_schema(SCHEMA),
            cache_file_name=str(folder / "rows-1.arrow"),
            new_fingerprint="rows",
            desc=f"Preparing {name}",
        )
    finally:
        if hidden:
            datasets.enable_progress_bars()
    for number in range(len(dataset)):
        path = folder / f"report-{number}.json"
        yield Report.from_json(json.loads(path.read_bytes()))
        path.unlink()
    staged.unlink()


def _prepare_chunk(chunk: pa.Table, indices: list[int], *, prepare: Prepare, folder: Path) -> pa.Table:
    records, report = map(pickle.loads, chunk["records"][0].as_py()), Report()
    table = _table(list(prepare(records, report)))
    (folder / f"report-{indices[0]}.json").write_text(json.dumps(vars(report)))
    return table


def _table(batch: list[Prepared]) -> pa.Table:
    items = [prepared.item for prepared in batch]
    groups = [item for item in items if isinstance(item, Group)]
    continuations = [group.continuations for group in groups] or [()] * len(items)
    empty = [()] * len(items)
    columns = [
        _lists([[item.prefix if isinstance(item, Group) else item.ids] for item in items], "i"),
        _lists([[each.ids for each in row] for row in continuations], "i"),
        _lists([[each.weights for each in row] for row in continuations], "d"),
        [[len(each.ids) for each in row] for row in continuations],
        [group.sizes for group in groups] or empty,
        [list(map(int, group.labels)) for group in groups] or empty,
        [values_json(item) if isinstance(item, Prompt) else "" for item in items],
        pa.ListArray.from_arrays(np.arange(len(items) + 1) * INDEX.itemsize, index_of(batch).view(np.uint8)),
    ]
    return pa.table(columns, schema=SCHEMA)


def _lists(rows: list[list[Any]], dtype: str) -> pa.ListArray:
    """A list for each row, with its arrays end to end. No Python number is made for a token."""
    offsets = list(accumulate((sum(map(len, row)) for row in rows), initial=0))
    return pa.ListArray.from_arrays(offsets, np.concatenate([np.empty(0, dtype), *chain.from_iterable(rows)]))


def _tokens(prepared: Prepared) -> int:
    item = prepared.item
    return len(item.ids) if isinstance(item, Prompt) else len(item.prefix) + sum(len(c.ids) for c in item.continuations)


def _batches(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> Iterator[list[T]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _within(records: Iterator[Record], seconds: float) -> Iterator[Record]:
    """The first record, and those that are asked for within `seconds` of its being done with."""
    deadline = None
    for record in records:
        yield record
        deadline = deadline or time.monotonic() + seconds
        if time.monotonic() >= deadline:
            return
