"""Paged attention for one new token a row, in Triton. Its launch depends on no length, so a CUDA graph can hold it.

It finds the cache through an address in device memory. The cache may therefore move or grow under a captured graph.
"""

# Triton reads the annotations of a kernel's arguments, and takes none but `constexpr`.
# mypy: disable-error-code="no-untyped-def"

import torch
import triton
import triton.language as tl
from torch import Tensor

from coach.models.attention import AttentionOptions

PROGRAMS = 1024
"""So many programs fill a GPU. With few rows, each row's pages are split among several."""

MAX_SPLITS = 32


def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, address: Tensor, page: int, table: Tensor, past: Tensor, options: AttentionOptions
) -> Tensor:
    """See `attention.paged_attention`. `page` is the number of tokens in one."""
    (rows, heads, size), kv_heads = q.shape, k.shape[1]
    q, k, v = (tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (q, k, v))
    splits = min(MAX_SPLITS, triton.next_power_of_2(triton.cdiv(PROGRAMS, rows * kv_heads)))
    output, padded_size = q.new_empty(q.shape), max(16, triton.next_power_of_2(size))
    parts = output if splits == 1 else q.new_empty(rows, heads, splits, size, dtype=torch.float32)
    lses = q.new_empty(rows, heads, splits, dtype=torch.float32)
    _attend[rows, kv_heads, splits](
        *(q, k, v, options.sinks, address, table, past, parts, lses),
        *(*q.stride()[:2], *k.stride()[:2], *v.stride()[:2], table.stride(0)),
        SCALE=options.scale or size**-0.5,
        WINDOW=options.window or 0,
        SOFTCAP=options.softcap or 0,
        KV_HEADS=kv_heads,
        GROUP=heads // kv_heads,
        PADDED_GROUP=max(16, triton.next_power_of_2(heads // kv_heads)),
        SIZE=size,
        PADDED_SIZE=padded_size,
        PAGE=page,
        SPLITS=splits,
        num_stages=2 if page * padded_size * q.itemsize <= 2**14 else 1,  # what fits a small GPU's shared memory
    )
    if splits > 1:
        _merge[(rows * heads,)](parts, lses, output, SIZE=size, PADDED_SIZE=padded_size, SPLITS=splits)
    return output


@triton.jit
def _attend(
    queries, new_keys, new_values, sinks, address, table, past, parts, lses,
    q_row, q_head, k_row, k_head, v_row, v_head, table_row,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, SOFTCAP: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    PADDED_GROUP: tl.constexpr, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, PAGE: tl.constexpr, SPLITS: tl.constexpr,
):  # fmt: skip
    """The query heads that share one key head attend to one split of one row's pages, by an online softmax."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    members, dims, tokens = tl.arange(0, PADDED_GROUP), tl.arange(0, PADDED_SIZE), tl.arange(0, PAGE)
    heads, real = head * GROUP + members, (members < GROUP)[:, None] & (dims < SIZE)[None, :]
    q = tl.load(queries + row * q_row + heads[:, None] * q_head + dims[None, :], real, 0.0)
    cache = tl.multiple_of(tl.load(address).to(tl.pointer_type(q.dtype)), 16) + head * PAGE * SIZE
    to_values: tl.constexpr = KV_HEADS * PAGE * SIZE
    length = tl.load(past + row).to(tl.int32)
    highest = tl.full([PADDED_GROUP], -1e30, tl.float32)
    total, output = tl.zeros([PADDED_GROUP], tl.float32), tl.zeros([PADDED_GROUP, PADDED_SIZE], tl.float32)

    # The first split stores the new token and attends to it. No program reads it from the cache, so none has to wait.
    if (split == 0) & (length >= 0):
        new_k = tl.load(new_keys + row * k_row + head * k_head + dims, dims < SIZE, 0.0)
        new_v = tl.load(new_values + row * v_row + head * v_head + dims, dims < SIZE, 0.0)
        last_page = tl.load(table + row * table_row + length // PAGE).to(tl.int64)
        slot = cache + last_page * 2 * to_values + length % PAGE * SIZE + dims
        tl.store(slot, new_k, dims < SIZE)
        tl.store(slot + to_values, new_v, dims < SIZE)
        highest = _capped(tl.sum(q.to(tl.float32) * new_k.to(tl.float32)[None, :], 1) * SCALE, SOFTCAP)
        total += 1.0
        output += new_v.to(tl.float32)[None, :]

    start = tl.maximum(length + 1 - WINDOW, 0) if WINDOW else 0
    end = tl.cdiv(tl.maximum(length, 0), PAGE)
    for index in range(start // PAGE + split, end, SPLITS):
        positions = index * PAGE + tokens
        visible = (positions >= start) & (positions < length)
        page = cache + tl.load(table + row * table_row + index).to(tl.int64) * 2 * to_values
        slots, wanted = page + tokens[:, None] * SIZE + dims[None, :], visible[:, None] & (dims < SIZE)[None, :]
        k, v = tl.load(slots, wanted, 0.0), tl.load(slots + to_values, wanted, 0.0)
        scores = _capped(tl.dot(q, tl.trans(k), input_precision="ieee") * SCALE, SOFTCAP)
        scores = tl.where(visible[None, :], scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        output = output * decay[:, None] + tl.dot(weights.to(v.dtype), v, input_precision="ieee")
        highest, total = higher, total * decay + tl.sum(weights, 1)

    if sinks is not None:
        sink = tl.load(sinks + heads, members < tl.where(split == 0, GROUP, 0), float("-inf")).to(tl.float32)
        top = tl.maximum(highest, sink)
        output *= tl.exp(highest - top)[:, None]
        highest, total = top, total * tl.exp(highest - top) + tl.exp(sink - top)
    total = tl.maximum(total, 1.0)  # it is 0 where the split had nothing to read, and otherwise 1 or more
    at = (row * KV_HEADS * GROUP + heads) * SPLITS + split
    tl.store(parts + at[:, None] * SIZE + dims[None, :], output / total[:, None], real)
    tl.store(lses + at, highest + tl.log(total), members < GROUP)


@triton.jit
def _capped(scores, SOFTCAP: tl.constexpr):
    return SOFTCAP * (2 * tl.sigmoid(2 / SOFTCAP * scores) - 1) if SOFTCAP else scores


@triton.jit
def _merge(parts, lses, output, SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr, SPLITS: tl.constexpr):
    """Weight each split's result by its share of the softmax."""
    at, dims = tl.program_id(0) * SPLITS + tl.arange(0, SPLITS), tl.arange(0, PADDED_SIZE)
    lse = tl.load(lses + at)
    weights = tl.exp(lse - tl.max(lse, 0))
    results = tl.load(parts + at[:, None] * SIZE + dims[None, :], (dims < SIZE)[None, :], 0.0)
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(output + tl.program_id(0) * SIZE + dims, merged, dims < SIZE)
