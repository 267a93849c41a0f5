"""Groups as the input of one forward pass: end to end where the model allows, and padded where it does not."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from coach.data.groups import Group
from coach.models import families
from coach.models.attention import GroupAttention, attention_inputs
from coach.models.transfer import to_device


@dataclass(frozen=True)
class Layout:
    """The model's inputs, and where each token of each continuation went."""

    inputs: dict[str, Any]
    before: list[int]
    """For every weighted token, in order, the flat index of the state that predicts it."""
    last: list[int]
    """For every continuation, the flat index of its last state."""
    rows: list[int]
    """For every position, how many rows have its token: none for padding, and several for a shared prefix."""


def lay_out(model: PreTrainedModel, groups: Sequence[Group], device: torch.device, *, feed_last: bool) -> Layout:
    """Lay out `groups`. A continuation's last token predicts nothing, so it is fed only if `feed_last`."""
    arrange = _packed if families.packs(model.config) else _padded
    whole = feed_last or families.rope_depends_on_length(model.config)  # there the last token counts for the length
    return arrange(model, groups, device, None if whole else -1)


def _packed(model: PreTrainedModel, groups: Sequence[Group], device: torch.device, end: int | None) -> Layout:
    ids: list[int] = []
    positions: list[int] = []
    before: list[int] = []
    rows: list[int] = []
    last, segments = [], []
    for group in groups:
        ids += group.prefix
        positions += range(len(group.prefix))
        rows += [len(group.continuations)] * len(group.prefix)
        prefix_end = len(ids) - 1
        segments.append([len(group.prefix)])
        for continuation in group.continuations:
            fed = continuation.ids[:end]
            before += (len(ids) + t - 1 if t else prefix_end for t in continuation.trained)
            ids += fed
            rows += [1] * len(fed)
            positions += range(len(group.prefix), len(group.prefix) + len(fed))
            last.append(len(ids) - 1)
            segments[-1].append(len(fed))
    inputs = token_inputs(model, to_device([ids], device), to_device([positions], device))
    return Layout(inputs | attention_inputs(GroupAttention(segments), len(ids), device), before, last, rows)


def _padded(model: PreTrainedModel, groups: Sequence[Group], device: torch.device, end: int | None) -> Layout:
    pairs = [(group.prefix, continuation) for group in groups for continuation in group.continuations]
    rows = [prefix + continuation.ids[:end] for prefix, continuation in pairs]
    ids, mask = pad(rows, device, left=False)
    width = ids.shape[1]
    before = [i * width + len(prefix) + t - 1 for i, (prefix, own) in enumerate(pairs) for t in own.trained]
    last = [i * width + len(row) - 1 for i, row in enumerate(rows)]
    inputs = token_inputs(model, ids, mask.cumsum(dim=1) - 1)  # padding adds nothing to a row's length
    real = [int(column < len(row)) for row in rows for column in range(width)]
    return Layout(inputs | {"attention_mask": mask, "use_cache": False}, before, last, real)


def token_inputs(model: PreTrainedModel, ids: Tensor, positions: Tensor) -> dict[str, Any]:
    """`input_ids`, and `position_ids` for a model that takes them. `positions` count from 0."""
    if not families.takes(model, "position_ids"):
        return {"input_ids": ids}
    return {"input_ids": ids, "position_ids": positions + families.first_position(model.config)}


def pad(rows: Sequence[Sequence[int]], device: torch.device, *, left: bool, value: int = 0) -> tuple[Tensor, Tensor]:
    """Ids and their mask, both [rows, longest]."""
    width = max(map(len, rows))

    def fill(row: Sequence[int], filler: int) -> list[int]:
        padding = [filler] * (width - len(row))
        return [*padding, *row] if left else [*row, *padding]

    ids = to_device([fill(row, value) for row in rows], device)
    return ids, to_device([fill([1] * len(row), 0) for row in rows], device)
