"""Prompts that are ids already, or that a plain callable turns into ids."""

from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

from coach.data.cells import brief, to_list
from coach.errors import CoachError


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
    if not isinstance(ids, list | tuple) or not all(hasattr(one, "__index__") and one >= 0 for one in ids):
        raise CoachError(f"a prompt of ids must be a list of whole numbers from 0, not {brief(ids)}")
    if mask is not None and len(mask) != len(ids):
        raise CoachError(f"the prompt has {len(ids)} ids, but its attention_mask has {len(mask)} entries")
    if not (kept := tuple(int(one) for at, one in enumerate(ids) if mask is None or mask[at])):
        raise CoachError("the prompt has no tokens")
    return kept


def through_callable(tokenizer: Callable[[list[Any]], Any], prompt: Any) -> tuple[int, ...]:
    """The ids that the callable gives a batch of one, so that they cannot depend on a prompt's neighbours."""
    batch = tokenizer([prompt])
    if not isinstance(batch, Mapping) or len(batch.get("input_ids", ())) != 1:
        raise CoachError(
            f"the tokenizer must return input_ids and attention_mask with a row for each prompt, not {brief(batch)}"
        )
    return ids_of(batch["input_ids"][0], batch["attention_mask"][0] if "attention_mask" in batch else None)
