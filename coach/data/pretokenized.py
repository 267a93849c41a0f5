"""Rows and prompts that are token ids already, in the columns that TRL and ColossalChat write."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from math import inf
from numbers import Number
from typing import Any

from coach.data.cells import Dropped, brief, fold, is_blank, refuse_media, to_list
from coach.data.groups import Continuation, Group, shared_length
from coach.data.marks import MARKS, number_in, weight_by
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
        return [_group([sequence], 0) for sequence in _unpacked(parts["row"])]
    prompt = _weighted(parts.pop("prompt"))[0] if "prompt" in parts else []
    sides = [_after(prompt, part) for part in parts.values()]
    marked = any(key not in ("input_ids", "attention_mask") for part in parts.values() for key in part)
    # Two whole texts with no marks are read as plain ones are: the prompt is what they both start with.
    group = _group(sides, 0 if prompt or marked or len(sides) == 1 else shared_length(*(ids for ids, _ in sides)))
    return [group if pairs else Group(group.prefix, group.continuations[:1])]


def is_id_pair(row: Any) -> bool:
    """Whether a row has the ids of a chosen and a rejected side."""
    return bool(_parts(row, pairs=True))


def other_columns(row: Mapping[Any, Any], *, pairs: bool) -> tuple[list[str], bool]:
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
    parts = {part: {key: cells[name] for name, key in names.items() if name in cells} for part, names in _PARTS.items()}
    parts = {part: fields for part, fields in parts.items() if "input_ids" in fields}
    if "row" in parts and not pairs:
        # As in TRL, labels stand in the place of the masks.
        labelled = "labels" in parts["row"]
        return {"row": {key: cell for key, cell in parts["row"].items() if not (labelled and key in _MASKS)}}
    for sides in [("chosen", "rejected")] if pairs else [("chosen", "rejected"), ("completion",)]:
        if all(side in parts for side in sides):
            return {part: parts[part] for part in ("prompt", *sides) if part in parts}
    return {}


def _weighted(part: _Part) -> _Weighted:
    """The ids with their weights, without those that the attention mask hides."""
    column, cell = part["input_ids"]
    ids = to_list(cell, column)
    if not all(type(token) is int and token >= 0 for token in ids):
        raise CoachError(f"{column} must be a list of whole numbers from 0, not {brief(cell)}")
    weights = [1.0] * len(ids)
    if "labels" in part:
        labels = _numbers(*part["labels"], len(ids), lowest=_IGNORED)
        if wrong := [i for i, label in enumerate(labels) if label not in (_IGNORED, ids[i])]:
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
    kept = [i for i, bit in enumerate(_numbers(*part["attention_mask"], len(ids))) if bit]
    return [ids[i] for i in kept], [weights[i] for i in kept]


def _numbers(column: str, cell: Any, count: int, lowest: int = 0) -> list[Any]:
    numbers = to_list(cell, column)
    if not all(isinstance(number, int | float) and lowest <= number < inf for number in numbers):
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
    first = min(next((i for i, weight in enumerate(weights) if weight), len(weights)) for _, weights in sequences)
    if not (cut := min(shared_length(*(ids[:-1] for ids, _ in sequences)), max(first, untrained, 1))):
        raise CoachError("the two sides start with different ids: start both with their prompt, or with the BOS")
    continuations = tuple(Continuation(tuple(ids[cut:]), tuple(weights[cut:])) for ids, weights in sequences)
    return Group(tuple(sequences[0][0][:cut]), continuations)


def is_ids(value: Any) -> bool:
    """Whether a row is a tensor, an array or a list of numbers, or has them as its `input_ids`."""
    if isinstance(value, Mapping):
        return (ids := value.get("input_ids")) is not None and not (isinstance(ids, str) and not ids)
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Number)
    return hasattr(value, "tolist") and not isinstance(value, str)


def ids_of(ids: Any, mask: Any = None) -> tuple[int, ...]:
    """The ids that the mask keeps. Without one, all: a pad id is often also the EOS."""
    ids, mask = (part.tolist() if hasattr(part, "tolist") else part for part in (ids, mask))
    if isinstance(ids, str):
        ids, mask = to_list(ids, "input_ids"), to_list(mask, "attention_mask") if mask else None
    if not isinstance(ids, list | tuple) or not all(hasattr(token, "__index__") and token >= 0 for token in ids):
        raise CoachError(f"a prompt of ids must be a list of whole numbers from 0, not {brief(ids)}")
    if mask is not None and len(mask) != len(ids):
        raise CoachError(f"the prompt has {len(ids)} ids, but its attention_mask has {len(mask)} entries")
    if not (kept := tuple(int(token) for i, token in enumerate(ids) if mask is None or mask[i])):
        raise CoachError("the prompt has no tokens")
    return kept


def tokenize_with_callable(tokenizer: Callable[[list[Any]], Any], prompt: Any) -> tuple[int, ...]:
    """The ids that the callable gives a batch of one, so that they cannot depend on a prompt's neighbours."""
    batch = tokenizer([prompt])
    if not isinstance(batch, Mapping) or len(batch.get("input_ids", ())) != 1:
        raise CoachError(
            f"the tokenizer must return input_ids and attention_mask with a row for each prompt, not {brief(batch)}"
        )
    return ids_of(batch["input_ids"][0], batch["attention_mask"][0] if "attention_mask" in batch else None)
