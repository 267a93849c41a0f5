"""Causal attention with a sliding window, a soft cap and sinks, in torch's portable operations."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from coach.models.transfer import plain_tensor, to_device

CPU_BLOCK_QUERIES, GPU_BLOCK_QUERIES = 128, 512
"""A smaller block computes fewer masked scores, and a larger one takes fewer calls."""

BLOCK_SCORES = 2**25
"""A block has fewer queries if its scores, in all heads, would be more than this."""


class AttentionOptions(NamedTuple):
    """What a layer does to its attention scores."""

    scale: float | None = None
    window: int | None = None
    """A query sees only so many keys, its own included."""
    softcap: float | None = None
    sinks: Tensor | None = None
    """[heads] A further score in each softmax, which has no value."""


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Within this, `scaled_dot_product_attention` does not choose cuDNN, which builds a plan for each new shape.

    Backward uses the forward's kernel. A checkpointed forward must run within this both times.
    """
    if torch.compiler.is_compiling() or not torch.backends.cuda.cudnn_sdp_enabled():
        yield
        return
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(True)


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    """Causal attention of the last tokens of a sequence to its keys. All are [batch, heads, tokens, head size]."""
    new, total = query.shape[2], key.shape[2]
    if _changes_scores(options) or (options.window or total) < total:
        return attend_in_blocks(query, key, value, options, np.zeros(new, np.int64), np.arange(total - new, total))
    visible = torch.ones(new, total, dtype=torch.bool, device=query.device).tril(total - new) if total > new else None
    if query.is_cuda and (visible is not None or query.dtype == torch.float32):
        key, value = repeat_heads(query, key, value)
    return _fused(query, key, value, visible, options.scale)


def attend_in_blocks(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, first: np.ndarray, last: np.ndarray
) -> Tensor:
    """Query i attends to the keys from `first[i]` to `last[i]`, which is its own. Neither array may decrease.

    Each block of queries reads only the keys that it can see, and backward keeps no scores.
    """
    query, key, value = map(plain_tensor, (query, key, value))
    if options.window:
        first = np.maximum(first, last - options.window + 1)
    if query.is_cuda and not _changes_scores(options):
        key, value = repeat_heads(query, key, value)
    blocks = list(_blocks(first, last, query))
    sizes = [size for size, _ in blocks]
    bounds = to_device(np.stack([first, last])[..., None], query.device).split(sizes, dim=1)
    recompute, outputs = torch.is_grad_enabled() and _changes_scores(options), []
    for (_, keys), queries, bound in zip(blocks, query.split(sizes, dim=2), bounds, strict=True):
        inputs = (queries, key[:, :, keys], value[:, :, keys], bound - keys.start, options)
        if recompute:
            outputs.append(checkpoint(_attend_block, *inputs, use_reentrant=False, preserve_rng_state=False))
        else:
            outputs.append(_attend_block(*inputs))
    return torch.cat(outputs, dim=2)


def repeat_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """A head of keys and values for each head of `query`, along dimension 1.

    Of the fused GPU kernels only flash attention shares keys between heads, and it takes no mask and no fp32.
    """
    if (shared := query.shape[1] // key.shape[1]) == 1:
        return key, value
    return key.repeat_interleave(shared, dim=1), value.repeat_interleave(shared, dim=1)


def _changes_scores(options: AttentionOptions) -> bool:
    """Whether the options need more than the mask that `scaled_dot_product_attention` takes."""
    return bool(options.softcap) or options.sinks is not None


def _blocks(first: np.ndarray, last: np.ndarray, query: Tensor) -> Iterator[tuple[int, slice]]:
    """The number of queries in each block, and the keys that they see."""
    start, heads = 0, query.shape[0] * query.shape[1]
    while start < len(last):
        size = min(CPU_BLOCK_QUERIES if query.is_cpu else GPU_BLOCK_QUERIES, len(last) - start)
        while size > 1 and heads * size * (last[start + size - 1] + 1 - first[start]) > BLOCK_SCORES:
            size //= 2
        yield size, slice(int(first[start]), int(last[start + size - 1]) + 1)
        start += size


def _attend_block(query: Tensor, key: Tensor, value: Tensor, bounds: Tensor, options: AttentionOptions) -> Tensor:
    """`bounds` has the first and the last key of each query: [2, queries, 1]."""
    columns = torch.arange(key.shape[2], device=key.device)
    visible = (bounds[0] <= columns) & (columns <= bounds[1])
    if not _changes_scores(options):
        return _fused(query, key, value, visible, options.scale)
    # The heads that share keys become further queries of one head, so that the keys need no copy.
    by_key_head, by_head = (*key.shape[:2], -1), (*query.shape[:3], -1)
    scale = (options.scale or query.shape[-1] ** -0.5) / (options.softcap or 1)
    scores = ((query.float() * scale).reshape(*by_key_head, key.shape[3]) @ key.float().mT).view(by_head)
    if options.softcap:
        scores = scores.tanh() * options.softcap
    scores = scores.masked_fill(~visible, -math.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float()[:, None, None].expand(by_head)], dim=3)
    weights = scores.softmax(dim=3)[..., : len(columns)].to(value.dtype)
    return (weights.reshape(*by_key_head, len(columns)) @ value).view(by_head)


def _fused(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None, scale: float | None) -> Tensor:
    grouped = query.shape[1] != key.shape[1]
    with without_cudnn():
        return nn.functional.scaled_dot_product_attention(
            query, key, value, attn_mask=visible, is_causal=visible is None, scale=scale, enable_gqa=grouped
        )
