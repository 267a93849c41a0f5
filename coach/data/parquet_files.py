"""Parquet files, measured before they are unpacked: a kilobyte can hold one long text for each of a million rows."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.compute
import pyarrow.parquet

from coach.data.cells import MAX_CHARACTERS, TOO_DEEP, TOO_LARGE, check_columns, naming
from coach.errors import CoachError

MAX_EXPANSION = 10_000
_ALWAYS_ALLOWED_BYTES = 2**28
_BATCH_ROWS, _BATCH_BYTES = 256, 2**25
# A larger part of a column is ordinary data, and measuring it would hold all of it in memory.
_MEASURED_UP_TO = 2**24


def read_parquet(file: IO[bytes], path: Path, skip: int = 0) -> Iterator[dict[str, Any]]:
    """The rows of the file, after the first `skip`."""
    if not file.read(1):
        return
    try:
        parquet = pyarrow.parquet.ParquetFile(file)
        with naming(str(path)):
            check_columns(len(parquet.schema_arrow))
        written = {field.name: field.type for field in parquet.schema_arrow if "arrow.json" in str(field.type)}
        metadata, first = parquet.metadata, 0
        while first < metadata.num_row_groups and skip >= metadata.row_group(first).num_rows:
            skip, first = skip - metadata.row_group(first).num_rows, first + 1
        for group, rows in _batch_sizes(file, metadata, path, first):
            for batch in parquet.iter_batches(rows, [group], use_threads=False):
                wanted, skip = batch.slice(min(skip, len(batch))), max(0, skip - len(batch))
                for row in wanted.to_pylist():
                    yield row | {name: _decoded(row[name], kind) for name, kind in written.items()} if written else row
    except (pyarrow.ArrowException, json.JSONDecodeError) as error:
        raise CoachError(f"{path}: not a whole Parquet file: {error}") from None
    except RecursionError:
        raise CoachError(f"{path}: {TOO_DEEP}") from None


def _batch_sizes(
    file: IO[bytes], metadata: pyarrow.parquet.FileMetaData, path: Path, first: int
) -> Iterator[tuple[int, int]]:
    """Each row group's number, and how many of its rows to unpack at once."""
    texts = [i for i in range(metadata.num_columns) if metadata.schema.column(i).physical_type == "BYTE_ARRAY"]
    packed = pyarrow.parquet.ParquetFile(file, metadata=metadata, read_dictionary=texts, arrow_extensions_enabled=False)
    allowed, total = max(MAX_EXPANSION * path.stat().st_size, _ALWAYS_ALLOWED_BYTES), 0
    for number in range(first, metadata.num_row_groups):
        group = metadata.row_group(number)
        chunks, rows = [group.column(i) for i in range(group.num_columns)], max(group.num_rows, 1)
        size, largest = sum(chunk.total_uncompressed_size + chunk.num_values for chunk in chunks), 1
        for chunk in (chunks[i] for i in texts):
            if "DELTA_BYTE_ARRAY" in chunk.encodings:  # each text may repeat all of the one before
                largest = max(largest, chunk.total_uncompressed_size)
            elif _is_measurable(chunk) and total + size <= allowed and size <= 4 * MAX_CHARACTERS * rows:
                column = packed.read_row_group(number, [chunk.path_in_schema], use_threads=False).column(0)
                for lengths in (array for part in column.chunks for array in _lengths(part)):
                    size += pyarrow.compute.sum(lengths).as_py() or 0
                    largest = max(largest, pyarrow.compute.max(lengths).as_py() or 0)
        if size > 4 * MAX_CHARACTERS * rows:  # a character has at most four bytes
            raise CoachError(f"{path}, row group {number + 1}: {TOO_LARGE}")
        if (total := total + size) > allowed:
            raise CoachError(
                f"{path}: the file unpacks to {total:,} bytes or more, past the limit of {MAX_EXPANSION:,} times its "
                "size. If its rows are meant to repeat so much, save it as JSON Lines"
            )
        yield number, min(max(_BATCH_BYTES // max(largest, size // rows), 1), _BATCH_ROWS)


def _is_measurable(chunk: pyarrow.parquet.ColumnChunkMetaData) -> bool:
    plain = not any(encoding.startswith("DELTA") for encoding in chunk.encodings)
    return plain and chunk.has_dictionary_page and chunk.total_compressed_size <= _MEASURED_UP_TO


def _lengths(array: pyarrow.Array) -> Iterator[pyarrow.Array]:
    """The number of bytes in each text of an array, which holds each distinct one once."""
    if isinstance(array, pyarrow.DictionaryArray):
        yield pyarrow.compute.binary_length(array.dictionary).take(array.indices)
    elif isinstance(array, pyarrow.StructArray):
        for field in array.flatten():
            yield from _lengths(field)
    elif hasattr(array, "values"):
        yield from _lengths(array.values)


def _decoded(value: Any, kind: pyarrow.DataType) -> Any:
    """`datasets` saves a field that has several types, such as a content that is text or blocks, as JSON."""
    if value is None:
        return None
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if pyarrow.types.is_struct(kind):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    is_list = isinstance(value, list) and hasattr(kind, "value_type")
    return [_decoded(item, kind.value_type) for item in value] if is_list else value
