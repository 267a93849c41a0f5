"""Rows that are tokenised already, in the columns that TRL and ColossalChat write."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from math import inf
from typing import Any

from coach.data.cells import brief, fold, is_blank, refuse_media, to_list
from coach.data.groups import Continuation, Group
from coach.data.marks import MARKS, number_in, weight_by
from coach.data.pairs import shared_length
from coach.data.records import Dropped
from coach.errors import CoachError

_IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "response_mask", "action_mask")
CONTEXT_MARKS = {"labels": _IGNORED} | dict.fromkeys(_MASKS, 0)
"""What each of these columns has for a token that is not trained on."""
_FIELDS = ("input_ids", "attention_mask", "labels", *_MASKS)
# For each part of a row, what its columns may be called and the field that each holds.
_PARTS = {
    part: {f"{part}_ids": "input_ids"} | {name: key for key in _FIELDS for name in (f"{part}_{key}", f"{key}_{part}")}
    for part in ("prompt", "chosen", "rejected", "completion")
} | {"row": {key: key for key in (*_FIELDS, "seq_lengths")}}
_ID_COLUMNS = frozenset(name for names in _PARTS.values() for name, key in names.items() if key == "input_ids")
COLUMNS = frozenset().union(*_PARTS.values())

_Part = dict[str, tuple[str, Any]]
"""For each field, its column's name and its cell."""
_Weighted = tuple[list[int], list[float]]


def groups_of_ids(row: Any, *, pairs: bool) -> list[Group] | None:
    """The groups of a tokenised row, or None for any other. A packed row has several, and SFT takes a chosen side."""
    if not (parts := _parts(row, pairs)):
        return None
    refuse_media(row, "the row")
    if "row" in parts:
        return [_group([one], 0) for one in _unpacked(parts["row"])]
    prompt = _weighted(parts.pop("prompt"))[0] if "prompt" in parts else []
    sides = [_after(prompt, part) for part in parts.values()]
    marked = any(key not in ("input_ids", "attention_mask") for part in parts.values() for key in part)
    # Two whole texts with no marks are read as plain ones are: the prompt is what they both start with.
    group = _group(sides, 0 if prompt or marked or len(sides) == 1 else shared_length(*(ids for ids, _ in sides)))
    return [group if pairs else Group(group.prefix, group.continuations[:1])]


def is_id_pair(row: Any) -> bool:
    """Whether a row has the ids of a chosen and a rejected side."""
    return bool(_parts(row, pairs=True))


def beside_ids(row: Mapping[Any, Any], *, pairs: bool) -> tuple[list[str], bool]:
    """The filled columns of a tokenised row that go unread, and whether one says not to train on the row."""
    read = {name for part in _parts(row, pairs).values() for name, _ in part.values()}
    others = {name: _weight_of_row(fold(name), row[name], pairs) for name in row if name not in read}
    unread = [str(name) for name, weight in others.items() if weight not in (0, 1) and not is_blank(row[name])]
    return unread, 0 in others.values()


def _weight_of_row(column: str, cell: Any, pairs: bool) -> float | None:
    """A `label` of 0 or 1 is more likely a class."""
    if not pairs and (column == "kto_tag" or (column == "label" and fold(cell) in ("true", "false"))):
        return number_in(cell)
    return weight_by(column, cell) if column in MARKS else None


def _parts(row: Any, pairs: bool) -> dict[str, _Part]:
    if not isinstance(row, Mapping) or _ID_COLUMNS.isdisjoint(map(fold, row)):
        return {}
    cells = {fold(name): (name, cell) for name, cell in row.items() if not is_blank(cell)}
    found = {part: {key: cells[name] for name, key in names.items() if name in cells} for part, names in _PARTS.items()}
    found = {part: fields for part, fields in found.items() if "input_ids" in fields}
    if "row" in found and not pairs:
        # As in TRL, labels stand in the place of the masks.
        labelled = "labels" in found["row"]
        return {"row": {key: cell for key, cell in found["row"].items() if not (labelled and key in _MASKS)}}
    for sides in [("chosen", "rejected")] if pairs else [("chosen", "rejected"), ("completion",)]:
        if all(side in found for side in sides):
            return {part: found[part] for part in ("prompt", *sides) if part in found}
    return {}


def _weighted(part: _Part) -> _Weighted:
    """The ids with their weights, without those that the attention mask hides."""
    column, cell = part["input_ids"]
    ids = to_list(cell, column)
    if not all(type(one) is int and one >= 0 for one in ids):
        raise CoachError(f"{column} must be a list of whole numbers from 0, not {brief(cell)}")
    weights = [1.0] * len(ids)
    if "labels" in part:
        labels = _numbers(*part["labels"], len(ids), lowest=_IGNORED)
        if wrong := [at for at, label in enumerate(labels) if label not in (_IGNORED, ids[at])]:
            raise CoachError(
                f"{part['labels'][0]} has {labels[wrong[0]]} at position {wrong[0]}, where {column} has "
                f"{ids[wrong[0]]}. Each label must be the id at its own position, or {_IGNORED}: do not shift them"
            )
        weights = [float(label != _IGNORED) for label in labels]
    for key in _MASKS:
        if key in part:
            weights = [weight * bit for weight, bit in zip(weights, _numbers(*part[key], len(ids)), strict=True)]
    if "attention_mask" not in part:
        return ids, weights
    kept = [at for at, bit in enumerate(_numbers(*part["attention_mask"], len(ids))) if bit]
    return [ids[at] for at in kept], [weights[at] for at in kept]


def _numbers(column: str, cell: Any, count: int, lowest: int = 0) -> list[Any]:
    numbers = to_list(cell, column)
    if not all(isinstance(one, int | float) and lowest <= one < inf for one in numbers):
        raise CoachError(f"{column} must be a list of numbers from {lowest}, not {brief(cell)}")
    if len(numbers) != count:
        raise CoachError(f"{column} has {len(numbers):,} entries for {count:,} ids: give it one for each")
    return numbers


def _unpacked(part: _Part) -> list[_Weighted]:
    """The sequences that TRL packed into one row, which must not attend to each other."""
    ids, weights = _weighted(part)
    if "seq_lengths" not in part:
        return [(ids, weights)]
    column, cell = part["seq_lengths"]
    lengths = to_list(cell, column)
    if not all(type(length) is int and length > 0 for length in lengths) or sum(lengths) != len(ids):
        raise CoachError(f"{column} must be the lengths of the sequences in the {len(ids):,} ids, not {brief(cell)}")
    bounds = [(start, end) for start, end in pairwise([0, *accumulate(lengths)]) if end - start > 1]
    return [(ids[start:end], weights[start:end]) for start, end in bounds] or [([], [])]


def _after(prompt: list[int], part: _Part) -> _Weighted:
    """A side with its prompt before it. One whose marks cover the prompt has it already."""
    ids, weights = _weighted(part)
    if ids[: len(prompt)] == prompt and not any(weights[: len(prompt)]):
        return ids, weights
    return prompt + ids, [0.0] * len(prompt) + weights


def _group(sequences: list[_Weighted], untrained: int) -> Group:
    """The prefix is what all start with, up to the first trained token. Nothing predicts the very first."""
    if any(len(ids) < 2 for ids, _ in sequences):
        raise Dropped("no trained token")
    first = min(next((at for at, weight in enumerate(weights) if weight), len(weights)) for _, weights in sequences)
    if not (cut := min(shared_length(*(ids[:-1] for ids, _ in sequences)), max(first, untrained, 1))):
        raise CoachError("the two sides start with different ids: start both with their prompt, or with the BOS")
    continuations = tuple(Continuation(tuple(ids[cut:]), tuple(weights[cut:])) for ids, weights in sequences)
    return Group(tuple(sequences[0][0][:cut]), continuations)
