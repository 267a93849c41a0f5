"""Groups as the input of one forward pass, and attention over them inside stock transformers models.

Groups are packed end to end where the model allows that, with each prefix computed once. Otherwise they are padded.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from coach.data.groups import Group
from coach.models import families
from coach.models.transfer import plain_tensor, to_device

log = logging.getLogger(__name__)

IMPLEMENTATION = "coach"


class AttentionOptions(NamedTuple):
    """What a layer does to its attention scores."""

    scale: float | None = None
    window: int | None = None
    """A query sees only so many keys, its own included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads] A further score in each softmax, which has no value."""


Attend = Callable[[int, Tensor, Tensor, Tensor, AttentionOptions], Tensor]
"""(layer, query, key, value, options) to the output, all tensors being [batch, heads, tokens, head size]."""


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


def attention_inputs(attend: Attend, tokens: int = 0, device: torch.device | None = None) -> dict[str, Any]:
    """The keywords that make a body attend through `attend`."""
    # transformers hands a four-dimensional mask on as it is, where it would otherwise build one of tokens x tokens.
    # Only the head of a mixture of experts reads it, and wants an entry for each of the `tokens`.
    mask = torch.ones(1, 1, 1, tokens, dtype=torch.bool, device=device)
    return {"coach_attend": attend, "attention_mask": mask, "use_cache": False}


class GroupAttention:
    """A prefix attends to itself; a continuation attends to its prefix and to itself."""

    def __init__(self, segments: Sequence[Sequence[int]]) -> None:
        """`segments` has for each group the length of its prefix, then those of its continuations."""
        # A lone continuation is one causal run with its prefix, which needs no mask.
        self._groups = [[sum(lengths)] if len(lengths) <= 2 else [n for n in lengths if n] for lengths in segments]
        self._lengths = [length for lengths in self._groups for length in lengths]
        self._varlen: VarlenAttention | None = None

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if not (supports(query) and _kernel_agrees(query.device, query.dtype, query.shape[-1])):
            return self.per_segment(query, key, value, options)
        self._varlen = self._varlen or VarlenAttention(self._groups, query.device)
        return self._varlen(query, key, value, options)

    def per_segment(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """One call of torch's attention for each prefix and each continuation."""
        # `split` has one concatenation as its backward, where every slice would have a full-size tensor of zeros.
        pieces = zip(*(tensor.split(self._lengths, dim=2) for tensor in (query, key, value)), strict=True)
        outputs = []
        for lengths in self._groups:
            q, prefix_k, prefix_v = next(pieces)
            outputs.append(attend(q, prefix_k, prefix_v, options))
            for _ in lengths[1:]:
                q, k, v = next(pieces)
                outputs.append(attend(q, torch.cat([prefix_k, k], 2), torch.cat([prefix_v, v], 2), options))
        return torch.cat(outputs, dim=2)


class VarlenAttention:
    """All packed groups in one call of flash attention's variable-length kernel, on GPUs that have it.

    Each segment is one sequence to the kernel. A continuation's keys are its prefix's and then its own. The kernel
    aligns its causal mask at the last query and the last key, so every query sees all of the prefix.
    """

    def __init__(self, groups: Sequence[Sequence[int]], device: torch.device) -> None:
        """`groups` has for each the length of its prefix, then those of its continuations."""
        queries, keys, order, start = list[int](), list[int](), list[Tensor](), 0
        for lengths in groups:
            prefix = torch.arange(start, start + lengths[0])
            for number, length in enumerate(lengths):
                order += [prefix, torch.arange(start, start + length)] if number else [prefix]
                queries.append(length)
                keys.append(length + lengths[0] if number else length)
                start += length
        self._order = None if keys == queries else to_device(torch.cat(order), device)
        query_starts, key_starts = (
            to_device([0, *accumulate(lengths)], device, torch.int32) for lengths in (queries, keys)
        )
        self._starts, self._longest = (query_starts, key_starts), (max(queries), max(keys))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """All tensors are [1, heads, tokens, head size]."""
        q, k, v = (plain_tensor(tensor)[0].transpose(0, 1) for tensor in (query, key, value))
        if self._order is not None:
            k, v = k.index_select(0, self._order), v.index_select(0, self._order)
        if (shared := q.shape[1] // k.shape[1]) > 1:  # older releases of torch do not share keys between heads
            k, v = k.repeat_interleave(shared, dim=1), v.repeat_interleave(shared, dim=1)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        output = varlen_attn(q, k, v, *self._starts, *self._longest, scale=options.scale, window_size=(-1, 0))
        assert isinstance(output, Tensor)
        return output.transpose(0, 1)[None]


def supports(query: Tensor) -> bool:
    """Whether flash attention's variable-length kernel takes this device, type and head size."""
    half, size = query.dtype in (torch.bfloat16, torch.float16), query.shape[-1]
    return query.is_cuda and half and size <= 256 and not size % 8 and torch.cuda.get_device_capability() >= (8, 0)


@cache
@torch.no_grad()
def _kernel_agrees(device: torch.device, dtype: torch.dtype, head_size: int) -> bool:
    """torch does not document where the kernel aligns its mask, and a wrong one would train without an error."""
    groups = [[3, 2, 4], [5]]
    q, k, v = torch.randn(3, 1, 2, 14, head_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    try:
        output = VarlenAttention(groups, device)(q, k, v, AttentionOptions())
        torch.testing.assert_close(
            output, GroupAttention(groups).per_segment(q, k, v, AttentionOptions()), atol=0.05, rtol=0
        )
    except (AssertionError, RuntimeError) as error:  # a build without flash attention raises RuntimeError
        log.warning("torch's variable-length attention fails here, so rows are attended to in turn: %s", error)
        return False
    return True


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Causal attention of the last tokens of a sequence to all of its keys."""
    new, past = query.shape[2], key.shape[2] - query.shape[2]
    visible = torch.ones(new, past + new, dtype=torch.bool, device=query.device).tril(past) if past else None
    grouped = query.shape[1] != key.shape[1]
    if grouped and query.is_cuda and (visible is not None or query.dtype == torch.float32):
        # Of the fused GPU kernels only flash attention shares keys between heads, and it takes no mask and no fp32.
        key, value = (tensor.repeat_interleave(query.shape[1] // tensor.shape[1], dim=1) for tensor in (key, value))
        grouped = False
    return nn.functional.scaled_dot_product_attention(
        query, key, value, attn_mask=visible, is_causal=visible is None, scale=options.scale, enable_gqa=grouped
    )


def _attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    coach_attend: Attend | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if coach_attend is None:  # the transformers model was called directly
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    layer: Any = module.layer_idx
    return coach_attend(layer, query, key, value, AttentionOptions(options.get("scaling"))).transpose(
        1, 2
    ).contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
AttentionMaskInterface.register(IMPLEMENTATION, sdpa_mask)
