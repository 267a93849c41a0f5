"""The marks with which other trainers say what not to train on, as weights."""

from collections.abc import Mapping
from math import inf, prod
from typing import Any

from coach.data.cells import brief, fold, is_blank, to_list
from coach.errors import CoachError

# Only true and false count under these names: a `loss` of 2.3 is a measurement.
_SWITCHES = ("train", "training", "trainable", "loss", "loss_mask", "step_loss_mask")
_INVERTED = ("masked",)
_WEIGHTS = ("weight", "loss_weight", "loss_scale")
MARKS = frozenset((*_SWITCHES, *_INVERTED, *_WEIGHTS))
LABELS = ("label", "kto_tag")
"""The columns with which KTO's data says whether a reply is a good one."""

_WORDS = {"true": 1, "false": 0}

Piece = tuple[str, float]
"""Some text and its weight."""


def number_in(cell: Any) -> float | None:
    """The number that a cell holds or spells, with 1 and 0 for true and false."""
    try:
        return float(_WORDS.get(fold(cell), cell) if isinstance(cell, str) else cell)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None


def to_label(cells: Mapping[Any, Any]) -> bool:
    """Whether a completion is desirable, by its row's label columns. Anything unclear is an error."""
    if not (filled := {name: cell for name, cell in cells.items() if not is_blank(cell)}):
        raise CoachError(
            "the row has a completion but no label. Give it a label that is true (desirable) or false, map another "
            "column with --columns '{label: NAME}', or make it a pair with chosen and rejected"
        )
    for name, cell in filled.items():
        if number_in(cell) not in (0, 1):
            raise CoachError(f"{name} must be true or 1 (desirable), or false or 0 (undesirable), not {brief(cell)}")
    if len(labels := set(map(number_in, filled.values()))) > 1:
        raise CoachError(f"{' and '.join(filled)} disagree: name the one that counts with --columns '{{label: NAME}}'")
    return labels == {1}


def weight_by(mark: str, cell: Any) -> float | None:
    """The weight that one of `MARKS` gives, or None if its value is no such mark."""
    number = number_in(cell)
    if mark in _WEIGHTS:
        return number if number is not None and 0 <= number < inf else None
    if number not in (0, 1):
        return None
    return float(number != (mark in _INVERTED))


def pop_marks(fields: dict[str, Any], what: str) -> dict[str, float]:
    """Take the marks out of a message or a block, and give the weight of each."""
    weights = {}
    for mark in [key for key in fields if key in MARKS]:
        if (weight := weight_by(mark, fields[mark])) is not None:
            weights[mark] = weight
            del fields[mark]
        elif mark in _WEIGHTS:
            raise CoachError(
                f"{what} has the {mark} {brief(fields[mark])}: use 1 to train on it, 0 not to, or another number "
                "above 0 to weight it"
            )
    return weights


def combined(marks: Mapping[str, float]) -> float:
    """The weight of several marks on one thing. Two names for the same weight do not square it."""
    return prod(set(marks.values()), start=1.0)


def detailed(text: str, details: Any, what: str) -> list[Piece]:
    """The text as axolotl's `train_detail` cuts it: both offsets are inclusive, and what none covers is context."""
    ranges = sorted(_range(detail, what) for detail in to_list(details, f"the train_detail of {what}"))
    pieces, done = [], 0
    for begin, end, weight in ranges:
        if not done <= begin < len(text):
            raise CoachError(
                f"the train_detail of {what} has a range that begins at {begin}, "
                + ("inside another" if begin < done else f"past its {len(text)} characters")
                + ": give ranges within the text that do not overlap, with end_offset on the last character of each"
            )
        pieces += [(text[done:begin], 0.0), (text[begin : end + 1], weight)]
        done = end + 1
    return [*pieces, (text[done:], 0.0)]


def _range(detail: Any, what: str) -> tuple[int, int, float]:
    fields = {key: value for key, value in detail.items() if value is not None} if isinstance(detail, Mapping) else {}
    begin, end = (number_in(fields.get(key)) for key in ("begin_offset", "end_offset"))
    marks = pop_marks(fields, what)
    if begin is None or end is None or not (marks and begin.is_integer() and end.is_integer() and 0 <= begin <= end):
        raise CoachError(
            f"each entry in the train_detail of {what} needs a begin_offset, an end_offset that is no smaller, and "
            f"train, not {brief(detail)}"
        )
    return int(begin), int(end), combined(marks)
