"""Which files of a folder are its data. None is left out in silence, and splits are never pooled by accident."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from coach.data.files import FORMATS, format_of
from coach.errors import CoachError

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


def files_in(folder: Path, split: str | None) -> list[Path]:
    """The data files of the folder, or of one of its splits, in the order of their names."""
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
        raise CoachError(
            f"{unreadable[0]} {cause}, so its rows would be missing{_and_others(len(unreadable) - 1)}. Save it as "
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
        files = [path for path, own in splits.items() if own == wanted]
    else:
        files = [path for path in splits if named.search(str(path.relative_to(folder)))]
    if not files and wanted in ("train", "all"):
        files = [path for path, own in splits.items() if wanted == "all" or not _is_held_out(own)]
    if not files:
        raise CoachError(f"{folder}#{split}: no file in the folder is of {split!r}, by its name")
    return files


def _refuse_mix(folder: Path, splits: dict[Path, str | None]) -> None:
    held = {own: path for path, own in reversed(splits.items()) if own and _is_held_out(own)}
    rest = [path for path, own in splits.items() if not _is_held_out(own)]
    if held and len(held) + bool(rest) > 1:
        examples = dict(sorted(held.items())) | ({"train": _of_split(folder, "train", splits)[0]} if rest else {})
        choices = " or ".join(f"{folder}#{own} (with {path.relative_to(folder)})" for own, path in examples.items())
        raise CoachError(
            f"{folder}: the folder has the splits {', '.join(examples)}: name one, as {choices}. To pool them all the "
            f"same, name {folder}#all"
        )


def _and_others(count: int) -> str:
    return f", like those of {count:,} more" if count else ""
