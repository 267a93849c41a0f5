"""Finds the data that a user names or passes: files, the splits of a folder, hub datasets, and rows in memory."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coach.config.data import DataConfig
from coach.data import reasoning_gym
from coach.data.cells import Record, place
from coach.data.files import FORMATS, arrow_records, file_digest, format_of, read_file
from coach.downloads import downloading
from coach.errors import CoachError

if TYPE_CHECKING:
    from datasets import Dataset
    from pandas import DataFrame

MAX_PROPORTION = 1000

_PROPORTION = re.compile(r"(.+):(-?[\d.]+(?:/\d+|[eE][-+]?\d+)?)")
_PARTS = re.compile(r"(.+?)(?:@([\w.-]+))?(?:#([^#/]+))?", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SPLIT = re.compile(
    r"(?<![a-z])(train(ing)?|test(s|ing|mini)?|val(id(ation|ate)?)?|dev(test)?|eval(s|uation)?|h[eo]ld[-_ ]?out)"
    r"(set|data)?(?![a-z])"
)
_WORD_START = re.compile(r"(?<=[a-z])(?=[A-Z])")
# What lies beside data without being any: words about it, the code that made it, and what an operating system leaves.
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|copying|notice|changelog|citation|authors|contributing)([-_.][\w.-]*\.txt|\.txt|[-_]\w+)?"
    r"|requirements\.txt|makefile|dataset_infos\.json|thumbs\.db|desktop\.ini|~\$.*"
    r"|.*\.(md|rst|pdf|cff|bib|py|pyc|ipynb|sh|ya?ml|toml|cfg|lock|log|md5|sha256|png|jpe?g|gif|svg|webp)"
)


class Source:
    """A file, a folder or a hub dataset, as `NAME[@SUBSET][#SPLIT][:PROPORTION]`. Nothing is read yet."""

    def __init__(self, spec: str | os.PathLike[str]) -> None:
        self.spec = name = os.fspath(spec)
        self.proportion = Fraction(1)
        self.subset: str | None = None
        self.split: str | None = None
        if not name:
            raise CoachError("the name of the data is empty: give a file, a folder or a hub name")
        if len(name) > 4096 or "\n" in name:
            raise CoachError(f"{name[:40]!r}... is not the name of a file: texts go in a list")
        # A file may have any of the separators in its name.
        if not _exists(name) and (match := _PROPORTION.fullmatch(name)):
            name, self.proportion = match[1], self._proportion(match[2])
        if not _exists(name) and (match := _PARTS.fullmatch(name)):
            name, self.subset, self.split = match.groups()
        self.name = name

    def __repr__(self) -> str:
        return f"Source({self.spec!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Source) and self.spec == other.spec

    def __hash__(self) -> int:
        return hash(self.spec)

    def locate(self, *, evaluation: bool = False, streaming: bool = False) -> list[Path] | Dataset:
        """The files to read, or the dataset."""
        if self.name == reasoning_gym.NAME and not (_exists(self.name) and not self.subset):
            return reasoning_gym.Tasks(self.subset, self.split or ("validation" if evaluation else "train"), streaming)
        path = Path(self.name).expanduser()
        if not _exists(self.name):
            if format_of(path) or not _HUB_NAME.fullmatch(self.name):
                raise CoachError(f"{self.name}: no such file or folder (a hub dataset is named OWNER/NAME)")
            return self._from_hub(evaluation, streaming)
        if self.subset or (self.split and not path.is_dir()):
            raise CoachError(f"{self.spec}: only a hub dataset has subsets, and only it or a folder has splits")
        if not path.is_dir():
            return [path]
        if (path / "dataset_dict.json").exists() or (path / "dataset_info.json").exists():
            return self._from_disk(path)
        return _files_in(path, self.split)

    def _proportion(self, text: str) -> Fraction:
        # A Fraction works out the whole power of ten, however long that takes.
        with suppress(ValueError, ZeroDivisionError):
            if abs(int(text.lower().partition("e")[2] or 0)) < 100 and 0 <= Fraction(text) <= MAX_PROPORTION:
                return Fraction(text)
        raise CoachError(
            f"{self.spec}: the proportion must be a number of at least 0 and at most {MAX_PROPORTION:,}, such as 0.25, "
            "1/4 or 2. It is a number of copies, not of rows: for that, set max_rows"
        )

    def _from_disk(self, folder: Path) -> Dataset:
        import datasets

        try:
            saved = datasets.load_from_disk(str(folder))
        except (OSError, ValueError) as error:
            raise CoachError(f"{folder}: cannot open the saved dataset: {error}") from error
        splits = saved if isinstance(saved, datasets.DatasetDict) else {None: saved}
        if self.split not in splits:
            choices = " or ".join(f"{folder}#{split}" if split else str(folder) for split in splits)
            raise CoachError(f"{self.spec}: name this saved dataset as {choices}")
        return splits[self.split]

    def _from_hub(self, evaluation: bool, streaming: bool) -> Dataset:
        import datasets

        if evaluation and not self.split:
            raise CoachError(f"{self.name}: no such file or folder. A hub dataset to evaluate on needs a #SPLIT")
        try:
            with downloading(self.name, self.subset, cache=datasets.config.HF_DATASETS_CACHE):
                return datasets.load_dataset(self.name, self.subset, split=self.split or "train", streaming=streaming)
        except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
            raise CoachError(
                f"{self.name}: no such file or folder, and it does not load from the hub as NAME@SUBSET#SPLIT: {error}"
            ) from error


@dataclass(frozen=True)
class Sources:
    """Several sources, to be mixed by their proportions."""

    items: tuple[Source, ...]

    def __post_init__(self) -> None:
        if not any(source.proportion for source in self.items):
            raise CoachError("there is no data: name at least one file, folder or hub dataset, at a proportion above 0")


Data = str | os.PathLike | Source | Sources | Iterable[Any]
"""Names of data, or the rows themselves: a list, a `Dataset`, a DataFrame or `Rows`."""


def sources(*specs: str | os.PathLike[str] | Source) -> Sources:
    """Name data without reading it: `sources("a.jsonl:0.25", "folder", "openai/gsm8k@main#test")`."""
    return Sources(tuple(spec if isinstance(spec, Source) else Source(spec) for spec in specs))


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (pathlib raises on a name that is too long)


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
        else:
            yield from self.rows_after(0, config)

    def rows_after(self, skipped: int, config: DataConfig) -> Iterator[Record]:
        """Those of a dataset, or of rows in memory. The first `skipped` are not read if the rows have an index."""
        rows = self.rows
        if (is_arrow := is_dataset(rows)) and rows.format["type"] != "custom":
            rows = rows.with_format(None)  # as its features decode them
        if skipped:
            indexed = is_arrow or isinstance(rows, Sequence)
            rows = map(rows.__getitem__, range(skipped, len(rows))) if indexed else islice(rows, skipped, None)
        if is_arrow:
            return arrow_records(rows, self.name, config, skipped)
        return (Record(place(self.name, number), row) for number, row in enumerate(rows, skipped + 1))

    def identity(self) -> list[Any] | None:
        """What names the rows in the cache. Rows in memory have no such name."""
        if self.files is not None:
            return [[str(path), file_digest(path)] for path in self.files]
        return [self.name, self.rows._fingerprint] if is_dataset(self.rows) else None


def inputs_of(data: Data, name: str, streaming: bool = False) -> list[Input]:
    """The sources in `data`, which is the value of the setting `name`. Those at a proportion of 0 are left out."""
    if isinstance(data, str | os.PathLike | Source):
        data = sources(data)
    elif isinstance(data, list | tuple) and data and all(isinstance(item, os.PathLike | Source) for item in data):
        data = sources(*data)
    if isinstance(data, Sources):
        if name == "data":
            refuse_pooled(
                [Path(item.name) for item in data.items if item.spec == item.name and format_of(Path(item.name))]
            )
        return [_located(source, name == "eval_data", streaming) for source in data.items if source.proportion]
    if isinstance(data, Mapping):
        raise CoachError(f"{name} is a mapping of {', '.join(map(str, data))}: pass one split, or a list of rows")
    if (pandas := sys.modules.get("pandas")) and isinstance(data, pandas.DataFrame):
        data = _from_frame(data, name)
    if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        raise CoachError(f"{name} must be the name of a file, a dataset or a list of rows, not {type(data).__name__}")
    return [Input(name, rows=data)]


def _located(source: Source, evaluation: bool, streaming: bool) -> Input:
    located = source.locate(evaluation=evaluation, streaming=streaming)
    files, rows = (located, None) if isinstance(located, list) else (None, located)
    return Input(source.name, files, rows, source.proportion)


def _from_frame(frame: DataFrame, name: str) -> Dataset:
    import datasets

    try:
        return datasets.Dataset.from_pandas(frame, preserve_index=False)
    except (TypeError, ValueError) as error:
        raise CoachError(
            f"{name}: give each column of the DataFrame one type, or pass a list of dicts: {error}"
        ) from None


def is_dataset(data: object, kind: str = "Dataset") -> bool:
    """Importing `datasets` is slow, and whoever has a dataset has done so already."""
    datasets = sys.modules.get("datasets")
    return datasets is not None and isinstance(data, getattr(datasets, kind))


def _files_in(folder: Path, split: str | None) -> list[Path]:
    """The data files of the folder, or of one of its splits, in the order of their names.

    No file is left out in silence, and splits are never pooled by accident.
    """
    files = [path for path in sorted(_walk(folder, frozenset())) if not _NOT_DATA.fullmatch(path.name.lower())]
    # A MoTIF folder keeps view hierarchies beside its rows.
    files = [path for path in files if path.name.removesuffix(".gz").endswith("_steps.json")] or files
    if not any(map(format_of, files)):
        raise CoachError(f"{folder}: the folder has no data files ({', '.join(FORMATS)})")
    splits = {path: _split_of(str(path.relative_to(folder))) for path in files}
    if split:
        files = _of_split(folder, split, splits)
    else:
        _refuse_mix(folder, splits)
    if unreadable := [path for path in files if not (format_of(path) and path.is_file())]:
        cause = "has no known format" if unreadable[0].is_file() else "is not a file, or is a link to none"
        others = f", like those of {len(unreadable) - 1:,} more" if len(unreadable) > 1 else ""
        raise CoachError(
            f"{unreadable[0]} {cause}, so its rows would be missing{others}. Save it as "
            f"one of {', '.join(FORMATS)}, move it out of the folder, or name the files to read instead of the folder"
        )
    return files


def refuse_pooled(files: list[Path]) -> None:
    """Refuse held-out files among others of their folder, as a shell's `data/*.jsonl` gives them."""
    held = [path for path in files if _is_held_out(_split_of(path.name))]
    others = {path.parent for path in files if path not in held}
    if pooled := next((path for path in held if path.parent in others), None):
        raise CoachError(
            f"{pooled} is held out, by its name, and data has it among other files of its folder: give it as "
            f"eval_data instead. To train on it all the same, name it as {pooled}:1"
        )


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    """All but hidden files, through links too."""
    try:
        entries = [entry for entry in os.scandir(folder) if not entry.name.startswith((".", "__MACOSX"))]
        folders = {entry.name for entry in entries if entry.is_dir()}
    except OSError as error:
        raise CoachError(f"{folder}: cannot read the folder: {error}") from None
    above |= {folder.resolve()}
    for entry in entries:
        if entry.name not in folders:
            yield folder / entry.name
        elif (folder / entry.name).resolve() not in above:
            yield from _walk(folder / entry.name, above)


def _split_of(name: str) -> str | None:
    """A file or folder that has no other name comes first, as in `train/unit_tests.jsonl`, and then the last word."""
    name = _WORD_START.sub("_", name).lower()
    whole = [part for part in (part.partition(".")[0] for part in Path(name).parts) if _SPLIT.fullmatch(part)]
    return next(reversed(whole or [match[0] for match in _SPLIT.finditer(name)]), None)


def _is_held_out(split: str | None) -> bool:
    return split is not None and not split.startswith("train")


def _of_split(folder: Path, split: str, splits: dict[Path, str | None]) -> list[Path]:
    named = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    if _SPLIT.fullmatch(wanted := split.lower()):
        files = [path for path, name in splits.items() if name == wanted]
    else:
        files = [path for path in splits if named.search(str(path.relative_to(folder)))]
    if not files and wanted in ("train", "all"):
        files = [path for path, name in splits.items() if wanted == "all" or not _is_held_out(name)]
    if not files:
        raise CoachError(f"{folder}#{split}: no file in the folder is of {split!r}, by its name")
    return files


def _refuse_mix(folder: Path, splits: dict[Path, str | None]) -> None:
    held = {split: path for path, split in reversed(splits.items()) if split and _is_held_out(split)}
    rest = [path for path, split in splits.items() if not _is_held_out(split)]
    if held and len(held) + bool(rest) > 1:
        examples = dict(sorted(held.items())) | ({"train": _of_split(folder, "train", splits)[0]} if rest else {})
        choices = " or ".join(f"{folder}#{split} (with {path.relative_to(folder)})" for split, path in examples.items())
        raise CoachError(
            f"{folder}: the folder has the splits {', '.join(examples)}: name one, as {choices}. To pool them all the "
            f"same, name {folder}#all"
        )
