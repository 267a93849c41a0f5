"""Groups as the input of one forward pass: end to end where the model allows, and padded where it does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from coach.data.groups import Group
from coach.models import families
from coach.models.attention import GroupAttention, attention_inputs
from coach.models.transfer import to_device


@dataclass(frozen=True)
class Layout:
    """The model's inputs, and where the groups' tokens are in them. Indices count through the flattened batch."""

    inputs: dict[str, Any]
    predicting: np.ndarray
    """For every weighted token, in order, the index of the hidden state that predicts it."""
    last: np.ndarray
    """For every continuation, the index of its last hidden state."""
    row_counts: np.ndarray
    """For every position, how many rows have its token: none for padding, and several for a shared prefix."""


def lay_out(model: PreTrainedModel, groups: Sequence[Group], device: torch.device, *, feed_last: bool) -> Layout:
    """Lay out `groups`. A continuation's last token predicts nothing, so it is fed only if `feed_last`."""
    arrange = _packed if families.packs(model.config) else _padded
    feed_last |= families.rope_depends_on_length(model.config)  # there the last token counts for the length
    return arrange(model, groups, device, None if feed_last else -1)


def target_ids(groups: Sequence[Group]) -> np.ndarray:
    """The ids of all weighted tokens, in order."""
    continuations = (continuation for group in groups for continuation in group.continuations)
    return np.concatenate([np.asarray(continuation.ids)[continuation.trained] for continuation in continuations])


def token_inputs(model: PreTrainedModel, ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """`input_ids`, and `position_ids` for a model that takes them. `positions` count from 0."""
    if not families.takes(model, "position_ids"):
        return {"input_ids": ids}
    return {"input_ids": ids, "position_ids": positions + families.first_position(model.config)}


def pad(
    rows: Sequence[Sequence[int] | np.ndarray], device: torch.device, *, left: bool, value: int = 0
) -> tuple[Tensor, Tensor]:
    """Ids and their attention mask, both int64 [rows, longest]."""
    mask = _mask([len(row) for row in rows], left)
    ids = np.full(mask.shape, value, dtype=np.int64)
    ids[mask] = np.concatenate([np.asarray(row) for row in rows])
    return to_device(ids, device), to_device(mask.astype(np.int64), device)


def _mask(lengths: Sequence[int], left: bool = False) -> np.ndarray:
    columns = np.arange(max(lengths))
    return (columns[::-1] if left else columns) < np.array(lengths)[:, None]


def _packed(model: PreTrainedModel, groups: Sequence[Group], device: torch.device, end: int | None) -> Layout:
    """One row, which has each group's prefix once and then its continuations."""
    ids, positions, predicting, last, row_counts, segments, length = [], [], [], [], [], [], 0
    for group in groups:
        ids.append(prefix := np.asarray(group.prefix))
        positions.append(np.arange(len(prefix)))
        row_counts.append(np.full(len(prefix), len(group.continuations)))
        segments.append([len(prefix)])
        length += len(prefix)
        prefix_end = length - 1
        for continuation in group.continuations:
            ids.append(fed := np.asarray(continuation.ids)[:end])
            positions.append(np.arange(len(prefix), len(prefix) + len(fed)))
            row_counts.append(np.full(len(fed), 1))
            segments[-1].append(len(fed))
            trained = np.asarray(continuation.trained, dtype=np.int64)
            predicting.append(np.where(trained == 0, prefix_end, length + trained - 1))
            length += len(fed)
            last.append(length - 1)
    row_ids, row_positions = (to_device(np.concatenate(parts)[None], device, torch.long) for parts in (ids, positions))
    inputs = token_inputs(model, row_ids, row_positions) | attention_inputs(GroupAttention(segments), length, device)
    return Layout(inputs, np.concatenate(predicting), np.array(last), np.concatenate(row_counts))


def _padded(model: PreTrainedModel, groups: Sequence[Group], device: torch.device, end: int | None) -> Layout:
    """A row for each continuation, with its own copy of the prefix, padded on the right."""
    rows, columns = [], []
    for group in groups:
        prefix = np.asarray(group.prefix)
        for continuation in group.continuations:
            rows.append(np.concatenate([prefix, np.asarray(continuation.ids)[:end]]))
            columns.append(len(prefix) + np.asarray(continuation.trained, dtype=np.int64) - 1)
    ids, mask = pad(rows, device, left=False)
    lengths, starts = [len(row) for row in rows], np.arange(len(rows)) * ids.shape[1]
    inputs = token_inputs(model, ids, mask.cumsum(dim=1) - 1)  # padding adds nothing to a row's length
    return Layout(
        inputs | {"attention_mask": mask, "use_cache": False},
        predicting=np.concatenate(columns) + starts.repeat([len(part) for part in columns]),
        last=starts + lengths - 1,
        row_counts=_mask(lengths).flatten().astype(np.int64),
    )
