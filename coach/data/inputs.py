"""Whatever a user passes as data, as sources of records."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from coach.config.data import DataConfig
from coach.data.cache import file_digest
from coach.data.files import format_of, read_dataset, read_file
from coach.data.folders import refuse_pooled
from coach.data.records import Record, place
from coach.data.specs import Source, Sources, sources
from coach.errors import CoachError


@dataclass(frozen=True)
class Input:
    """One source, found but not read: files, a dataset, or rows in memory."""

    name: str
    files: list[Path] | None = None
    rows: Any = None
    proportion: Fraction = Fraction(1)

    def records(self, config: DataConfig, is_column: Callable[[str], bool]) -> Iterator[Record]:
        """The rows, one at a time. `is_column` tells a table's header from a title above it."""
        if self.files is not None:
            for path in self.files:
                yield from read_file(path, config, is_column)
        elif _is_dataset(self.rows):
            yield from read_dataset(self.rows, self.name, config)
        else:
            yield from (Record(place(self.name, number), row) for number, row in enumerate(self.rows, 1))

    def identity(self) -> list[Any] | None:
        """What names the rows in the cache. Rows in memory have no such name."""
        if self.files is not None:
            return [[str(path), file_digest(path)] for path in self.files]
        return [self.name, self.rows._fingerprint] if _is_dataset(self.rows) else None


def inputs_of(data: Any, name: str) -> list[Input]:
    """The sources in `data`, which is the value of the setting `name`. Those at a proportion of 0 are left out."""
    if isinstance(data, str | os.PathLike | Source):
        data = sources(data)
    elif isinstance(data, list | tuple) and data and all(isinstance(item, os.PathLike | Source) for item in data):
        data = sources(*data)
    if isinstance(data, Sources):
        if name == "data":
            refuse_pooled([Path(one.name) for one in data.items if one.spec == one.name and format_of(Path(one.name))])
        return [_located(source, name == "eval_data") for source in data.items if source.proportion]
    if isinstance(data, Mapping):
        raise CoachError(f"{name} is a mapping of {', '.join(map(str, data))}: pass one split, or a list of rows")
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        data = _from_frame(data, name)
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise CoachError(f"{name} must be the name of a file, a dataset or a list of rows, not {type(data).__name__}")
    return [Input(name, rows=data)]


def _located(source: Source, evaluation: bool) -> Input:
    found = source.locate(evaluation=evaluation)
    files, rows = (found, None) if isinstance(found, list) else (None, found)
    return Input(source.name, files, rows, source.proportion)


def _from_frame(frame: Any, name: str) -> Any:
    import datasets

    try:
        return datasets.Dataset.from_pandas(frame, preserve_index=False)
    except (TypeError, ValueError) as error:
        raise CoachError(
            f"{name}: give each column of the DataFrame one type, or pass a list of dicts: {error}"
        ) from None


def _is_dataset(data: Any) -> bool:
    """Importing `datasets` is slow, and whoever has a dataset has done so already."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(data, datasets.Dataset)
