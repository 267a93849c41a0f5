"""Names for data: files, folders and hub datasets, each with a proportion."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

from coach.data.files import format_of
from coach.data.folders import files_in
from coach.errors import CoachError

MAX_PROPORTION = 1000

_PROPORTION = re.compile(r"(.+):(-?[\d.]+(?:/\d+|[eE][-+]?\d+)?)")
_PARTS = re.compile(r"(.+?)(?:@([\w.-]+))?(?:#([^#/]+))?", re.DOTALL)
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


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

    def locate(self, *, evaluation: bool = False) -> Any:
        """The list of files to read, or a `datasets.Dataset`."""
        path = Path(self.name).expanduser()
        if not _exists(self.name):
            if format_of(path) or not _HUB_NAME.fullmatch(self.name):
                raise CoachError(f"{self.name}: no such file or folder (a hub dataset is named OWNER/NAME)")
            return self._from_hub(evaluation)
        if self.subset or (self.split and not path.is_dir()):
            raise CoachError(f"{self.spec}: only a hub dataset has subsets, and only it or a folder has splits")
        if not path.is_dir():
            return [path]
        if (path / "dataset_dict.json").exists() or (path / "dataset_info.json").exists():
            return self._from_disk(path)
        return files_in(path, self.split)

    def _proportion(self, text: str) -> Fraction:
        # A Fraction works out the whole power of ten, however long that takes.
        with suppress(ValueError, ZeroDivisionError):
            if abs(int(text.lower().partition("e")[2] or 0)) < 100 and 0 <= Fraction(text) <= MAX_PROPORTION:
                return Fraction(text)
        raise CoachError(
            f"{self.spec}: the proportion must be a number of at least 0 and at most {MAX_PROPORTION:,}, such as 0.25, "
            "1/4 or 2. It is a number of copies, not of rows: for that, set max_rows"
        )

    def _from_disk(self, folder: Path) -> Any:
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

    def _from_hub(self, evaluation: bool) -> Any:
        import datasets

        if evaluation and not self.split:
            raise CoachError(f"{self.name}: no such file or folder. A hub dataset to evaluate on needs a #SPLIT")
        try:
            return datasets.load_dataset(self.name, self.subset, split=self.split or "train")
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


def sources(*specs: str | os.PathLike[str] | Source) -> Sources:
    """Name data without reading it: `sources("a.jsonl:0.25", "folder", "openai/gsm8k@main#test")`."""
    return Sources(tuple(spec if isinstance(spec, Source) else Source(spec) for spec in specs))


def _exists(name: str) -> bool:
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111 (pathlib raises on a name that is too long)
