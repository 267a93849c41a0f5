"""Groups as the input of one forward pass, and attention over them inside stock transformers models.

Groups are packed end to end where the model allows that, with each prefix computed once. Otherwise they are padded.
"""

import inspect
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from coach.data.groups import Group
from coach.errors import CoachError
from coach.models import families
from coach.models.attention import AttentionOptions, attend, attend_in_blocks, repeat_heads
from coach.models.transfer import materialize, plain_tensor, to_device

log = logging.getLogger(__name__)

IMPLEMENTATION = "coach"

_VARLEN_SHARES_KEYS = "enable_gqa" in inspect.signature(varlen_attn).parameters

# transformers hands these keywords on to attention, where they change nothing: a scorer has no dropout, and the window
# is read from the config, as transformers' own masks read it.
_IGNORED = {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict"}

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
        sinks = options.sinks is not None
        if not (supports(query) and _kernel_agrees(query.device, query.dtype, query.shape[-1], sinks)):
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
    aligns its mask at the last query and the last key, so a window reaches back into the prefix. It cannot cap its
    scores: under a soft cap the same sequences go through blocks of queries.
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
        query_starts = to_device([0, *accumulate(queries)], device, torch.int32)
        # Newer releases of torch use their fastest kernel only if the two are one tensor.
        key_starts = query_starts if keys == queries else to_device([0, *accumulate(keys)], device, torch.int32)
        self._sequences = (query_starts, key_starts, max(queries), max(keys))
        self._first_keys = np.repeat(np.cumsum(keys) - keys, queries)
        self._own_keys = np.arange(start) + np.repeat(np.cumsum(keys) - np.cumsum(queries), queries)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """All tensors are [1, heads, tokens, head size]."""
        q, k, v = (plain_tensor(tensor)[0].transpose(0, 1) for tensor in (query, key, value))
        if self._order is not None:
            k, v = k.index_select(0, self._order), v.index_select(0, self._order)
        if options.softcap:
            key, value = k.transpose(0, 1)[None], v.transpose(0, 1)[None]
            return attend_in_blocks(query, key, value, options, self._first_keys, self._own_keys)
        if not _VARLEN_SHARES_KEYS:
            k, v = repeat_heads(q, k, v)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        # The kernel's window does not count the query's own key.
        before = options.window - 1 if options.window and options.window < self._sequences[-1] else -1
        keywords: dict[str, Any] = {"scale": options.scale, "window_size": (before, 0)}
        if q.shape[1] != k.shape[1]:
            keywords["enable_gqa"] = True
        if options.sinks is None:
            output = varlen_attn(q, k, v, *self._sequences, **keywords)
        else:
            output = _VarlenWithSinks.apply(q, k, v, options.sinks.float(), self._sequences, keywords)
        assert isinstance(output, Tensor)
        return output.transpose(0, 1)[None]


class _VarlenWithSinks(torch.autograd.Function):
    """A sink takes its share of each softmax, which follows from the kernel's log-sum-exp.

    torch passes no gradient through that. But the kernel's backward rebuilds the probabilities from the output and the
    log-sum-exp that it is given, so it is exact when both include the sinks.
    """

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor,
        sequences: tuple[Tensor, Tensor, int, int],
        keywords: dict[str, Any],
    ) -> Tensor:
        output, lse = varlen_attn(q, k, v, *sequences, return_aux=AuxRequest(lse=True), **keywords)
        total = torch.logaddexp(lse, sinks[:, None])  # [heads, tokens]
        output.mul_((lse - total).exp().T[..., None])
        ctx.save_for_backward(q, k, v, output, total, sinks)
        ctx.sequences, ctx.scale, ctx.window = sequences, keywords["scale"], keywords["window_size"]
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, output, total, sinks), gradient = ctx.saved_tensors, plain_tensor(gradient).contiguous()
        causal, rng_state = ctx.window == (-1, 0), torch.zeros(2, dtype=torch.uint64, device=q.device)
        gradients = torch.ops.torch_attn._varlen_attn_backward(
            gradient, q, k, v, output, total, *ctx.sequences, causal, rng_state, ctx.scale, list(ctx.window)
        )
        sinks_gradient = -((sinks[:, None] - total).exp() * (gradient.float() * output).sum(dim=2).T).sum(dim=1)
        return *gradients, sinks_gradient, None, None


def supports(query: Tensor) -> bool:
    """Whether flash attention's variable-length kernel takes this device, type and head size."""
    half, size = query.dtype in (torch.bfloat16, torch.float16), query.shape[-1]
    return query.is_cuda and half and size <= 256 and not size % 8 and torch.cuda.get_device_capability() >= (8, 0)


@cache
def _kernel_agrees(device: torch.device, dtype: torch.dtype, head_size: int, sinks: bool = False) -> bool:
    """torch does not document where the kernel aligns its mask, and a wrong one would train without an error."""
    try:
        # The first call may come from a checkpointed layer, whose hooks must not count what this check saves.
        with torch.inference_mode(False), torch.enable_grad(), saved_tensors_hooks(Tensor.detach, Tensor.detach):
            # torch changes kernels above 128 tokens, and when no prefix is shared.
            for groups, window in product(([[150, 5, 140], [9]], [[160], [9]]), (None, 20)):
                _compare_kernel(groups, AttentionOptions(window=window), device, dtype, head_size, sinks)
    except torch.OutOfMemoryError:
        raise
    except (AssertionError, AttributeError, RuntimeError) as error:  # a build may lack the kernel or its operators
        log.warning("torch's variable-length attention fails here, so rows are attended to in turn: %s", error)
        return False
    return True


def _compare_kernel(
    groups: list[list[int]], options: AttentionOptions, device: torch.device, dtype: torch.dtype, size: int, sinks: bool
) -> None:
    """Raise unless the kernel's output and gradients are those of `per_segment`, with two heads to each key."""
    generator, tokens = torch.Generator().manual_seed(0), sum(map(sum, groups))
    gradient, q, k, v = (
        to_device(torch.randn(1, heads, tokens, size, generator=generator), device, dtype).requires_grad_()
        for heads in (4, 4, 2, 2)
    )
    inputs = [q, k, v]
    if sinks:
        inputs.append(torch.arange(4.0, device=device).requires_grad_())
        options = options._replace(sinks=inputs[-1])
    outputs = VarlenAttention(groups, device)(q, k, v, options), GroupAttention(groups).per_segment(q, k, v, options)
    results = ([output, *torch.autograd.grad(output, inputs, gradient)] for output in outputs)
    for found, expected in zip(*results, strict=True):
        if not (error := float((found - expected).detach().float().norm() / expected.detach().float().norm())) < 0.05:
            raise AssertionError(f"its results are off by {error:.0%}")


def attention_options(
    module: Any,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> AttentionOptions:
    """The options of an attention block, from the keywords that it passes to transformers' attention functions."""
    unknown = [
        name
        for name, value in others.items()
        if value is not None and name not in _IGNORED and not name.startswith(("coach_", "output_"))
    ]
    if unknown or is_causal is False:
        raise CoachError(
            f"{type(module).__name__} asks its attention for {', '.join(unknown or ['is_causal=False'])}, which coach "
            "does not implement: use a release of transformers that coach supports"
        )
    window = families.sliding_window(module.config, module.layer_idx)
    return AttentionOptions(scaling, window, softcap, None if s_aux is None else materialize(s_aux))


def _attention_forward(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    coach_attend: Attend | None = None,
    **keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    if coach_attend is None:  # the transformers model was called directly
        eager = families.needs_eager_attention(module.config)
        forward = families.eager_attention(module) if eager else sdpa_attention_forward
        return forward(module, query, key, value, attention_mask, **keywords)
    output = coach_attend(module.layer_idx, query, key, value, attention_options(module, **keywords))
    return output.transpose(1, 2).contiguous(), None


def _attention_mask(*, config: PreTrainedConfig, **keywords: Any) -> Tensor | None:
    """The mask for a direct call of the transformers model."""
    return (eager_mask if families.needs_eager_attention(config) else sdpa_mask)(config=config, **keywords)


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
AttentionMaskInterface.register(IMPLEMENTATION, _attention_mask)
