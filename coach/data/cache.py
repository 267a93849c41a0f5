"""Prepared rows in Arrow files, in a folder that many processes share.

One process builds an entry, on all cores through `datasets`. Every process reads it through a memory map.
"""

import fcntl
import hashlib
import json
import os
import pickle
import re
import shutil
import sys
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from importlib.metadata import version
from itertools import accumulate, chain, pairwise
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from coach.data.cells import Record
from coach.data.files import file_digest
from coach.data.groups import Continuation, Group
from coach.data.rows import INDEX, Prepared, Prompt, Report, SourceItems, index_of, values_json
from coach.errors import CoachError
from coach.locks import Lock
from coach.watchdog import LocalWork

_DEFAULT_GIB = 20
_ENTRY = re.compile(r"[0-9a-f]{32}(\.partial)?")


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
"""Worker processes take about this long to start, so they get only the records that are left after this time."""
_BATCH_TOKENS, _CHUNK_BYTES = 2**18, 2**18

Item = TypeVar("Item")
Prepare = Callable[[Iterable[Record], Report], Iterable[Prepared]]


def cached(identity: object, write: Callable[[Path], Report]) -> SourceItems[Any]:
    """The rows that `identity` names. One process has them written into a new folder while the others wait."""
    root = Path(os.environ.get("COACH_CACHE") or "~/.cache/coach").expanduser() / "data"
    key = hashlib.sha256(json.dumps([_code_version(), identity], sort_keys=True, default=str).encode()).hexdigest()[:32]
    folder, unfinished, limit = root / key, root / f"{key}.partial", _size_limit()
    if part := _open_if_whole(folder):
        return part
    try:
        root.mkdir(parents=True, exist_ok=True)
        # A process that dies loses this lock, and the next holder clears what that one left.
        with LocalWork(f"the data to be prepared in {root}"), Lock(root / f"{key}.lock"):
            if part := _open_if_whole(folder):
                return part
            try:
                for stale in (folder, unfinished):
                    shutil.rmtree(stale, ignore_errors=True)
                unfinished.mkdir()
                (unfinished / REPORT).write_text(json.dumps(vars(write(unfinished))))
                for path in unfinished.iterdir():
                    with path.open("r+b") as written:
                        os.fsync(written.fileno())
                part = _memory_map(unfinished.rename(folder))
            finally:
                shutil.rmtree(unfinished, ignore_errors=True)
    except OSError as error:
        raise CoachError(f"cannot write the data cache in {root}: {error}. Set COACH_CACHE to another folder") from None
    _prune(root, limit)
    return part


def _memory_map(folder: Path) -> SourceItems[Any]:
    """The entry, which holds a shared lock on its report for as long as it lives, so that it is not pruned."""
    report = (folder / REPORT).open("rb")
    try:
        with suppress(OSError):  # where nothing can be locked, nothing is pruned either
            fcntl.flock(report, fcntl.LOCK_SH)
        part = _read_rows(folder)
    except BaseException:
        report.close()
        raise
    weakref.finalize(part, report.close)
    with suppress(OSError):  # the cache may be read-only
        os.utime(folder)
    return part


def _open_if_whole(folder: Path) -> SourceItems[Any] | None:
    """None if the entry is absent, or has lost a file or the end of one."""
    try:
        return _memory_map(folder)
    except (OSError, ValueError):
        return None


def _size_limit() -> float:
    setting = os.environ.get("COACH_CACHE_GIB") or str(_DEFAULT_GIB)
    if not re.fullmatch(r"\d+(\.\d+)?", setting):
        raise CoachError(f"COACH_CACHE_GIB must be the size of the data cache in GiB, such as 20, not {setting!r}")
    return float(setting) * 2**30


def _prune(root: Path, limit: float) -> None:
    """Remove the entries that were used longest ago, until the rest fit. One in use or being built stays."""
    entries = []
    for folder in root.iterdir():
        with suppress(OSError):  # another process may be pruning too
            if _ENTRY.fullmatch(folder.name):
                entries.append((folder.stat().st_mtime, sum(path.stat().st_size for path in folder.iterdir()), folder))
    total = sum(size for _, size, _ in entries)
    for _, size, folder in sorted(entries):
        if total <= limit and not folder.suffix:
            continue
        with suppress(OSError), ExitStack() as held:
            if not (lock := Lock(folder.with_suffix(".lock"))).acquire(outwait_killed=False):
                continue
            held.callback(lock.release)
            for report in folder.glob(REPORT):
                fcntl.flock(held.enter_context(report.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
            total -= size


@cache
def _code_version() -> list[str]:
    """Any change to this package, or to what renders and tokenises for it, may change the tokens."""
    return [
        version("transformers"),
        version("tokenizers"),
        *map(file_digest, sorted(Path(__file__).parent.glob("*.py"))),
    ]


def write_rows(folder: Path, records: Iterator[Record], prepare: Prepare, report: Report, name: str) -> Report:
    """Write what `prepare`, which must pickle, makes of the records. Gives `report` with all that was counted."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    first = _for_seconds(records, SERIAL_SECONDS) if cores > 1 else records
    with pa.ipc.new_stream(str(folder / "rows-0.arrow"), SCHEMA) as writer:
        for batch in _batches(prepare(first, report), _token_count, _BATCH_TOKENS):
            writer.write_table(_table(batch))
    chunks = _batches(map(pickle.dumps, records), len, _CHUNK_BYTES)
    if (chunk := next(chunks, None)) is None:
        return report
    counted = list(_write_in_parallel(folder, chain([chunk], chunks), prepare, cores, name))
    return sum(counted, report)  # reading counts into `report` until the last record


def _read_rows(folder: Path) -> SourceItems[Any]:
    """Raises `OSError` or `ValueError` if the entry is not whole."""
    report = Report.from_json(json.loads((folder / REPORT).read_bytes()))
    files = sorted(folder.glob("rows-*.arrow"))
    batches = [batch for path in files for batch in pa.ipc.open_stream(pa.memory_map(str(path))) if len(batch)]
    if sum(map(len, batches)) != report.kept:
        raise ValueError(f"{folder} has lost rows")
    index = np.concatenate([batch["index"].flatten().to_numpy() for batch in batches]).view(INDEX)
    return SourceItems[Any](_ArrowItems(batches), index, report)


class _ArrowItems(Sequence[Group | Prompt]):
    def __init__(self, batches: list[pa.RecordBatch]) -> None:
        self._batches, self._starts = batches, np.cumsum([0, *map(len, batches)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Group | Prompt:  # type: ignore[override]
        number = int(self._starts.searchsorted(index, side="right")) - 1
        batch, row = self._batches[number], int(index - self._starts[number])
        prefix, ids, weights, lengths, sizes, labels = (batch.column(i)[row].values.to_numpy() for i in range(6))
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


def _lists(rows: list[list[Sequence[float]]], dtype: str) -> pa.ListArray:
    """A list for each row, with its arrays end to end. No Python number is made for a token."""
    offsets = list(accumulate((sum(map(len, row)) for row in rows), initial=0))
    return pa.ListArray.from_arrays(offsets, np.concatenate([np.empty(0, dtype), *chain.from_iterable(rows)]))


def _token_count(prepared: Prepared) -> int:
    item = prepared.item
    return len(item.ids) if isinstance(item, Prompt) else len(item.prefix) + sum(len(c.ids) for c in item.continuations)


def _batches(items: Iterable[Item], size_of: Callable[[Item], int], limit: int) -> Iterator[list[Item]]:
    batch, size = [], 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _for_seconds(records: Iterator[Record], seconds: float) -> Iterator[Record]:
    """The first record, and those that are asked for within `seconds` of its being done with."""
    deadline = None
    for record in records:
        yield record
        deadline = deadline or time.monotonic() + seconds
        if time.monotonic() >= deadline:
            return
