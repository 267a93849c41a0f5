"""Attention of one new token a row to the row's pages, as one operator whose arguments have fixed shapes.

A layer's cache is [pages, keys and values, heads, tokens in a page, head size].
"""

import logging
from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from coach.models.attention import AttentionOptions
from coach.models.transfer import to_device

log = logging.getLogger(__name__)

_MAX_READERS = 16
"""The most rows that attend to a shared page together."""


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cache: Tensor,
    address: Tensor,
    table: Tensor,
    past: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    """Store each row's `k` and `v` after its `past` tokens, and attend to them all. A row at -1 is left out.

    `q`, `k`, `v` and the result are [rows, heads, head size], `table` has each row's pages, and `address` holds
    `cache.data_ptr()`.
    """
    options = AttentionOptions(scale, window, softcap, sinks)
    if q.is_cuda and has_kernel(q.device):
        from coach.sampling import kernels

        return kernels.paged_attention(q, k, v, address, cache.shape[3], table, past, options)
    return by_page(q, k, v, cache, table, past, options)


operator = torch.library.custom_op("coach::paged_attention", paged_attention, mutates_args=["cache"])
"""`paged_attention` for a tracer. A direct call saves the dispatcher's time."""
operator.register_fake(lambda q, *_: q.new_empty(q.shape))


@cache
def has_kernel(device: torch.device) -> bool:
    """Whether Triton works here. It needs a C compiler and Python's headers, which some containers lack."""
    try:
        from triton.runtime import driver

        with torch.cuda.device(device):
            driver.active.get_current_target()
    except Exception as error:
        log.warning("Triton cannot build kernels here, so sampling is several times slower: %s", error)
        return False
    return True


def by_page(
    q: Tensor, k: Tensor, v: Tensor, cache: Tensor, table: Tensor, past: Tensor, options: AttentionOptions
) -> Tensor:
    """`paged_attention` in torch's operators. It reads the lengths on the host, which costs a CPU nothing."""
    lengths = tuple(past.tolist())
    pages = table.cpu().numpy()[:, : max(0, *lengths) // cache.shape[3] + 1].tobytes()
    plan = _plan(pages, lengths, cache.shape[3], options.window, q.shape[1], k.shape[1], q.dtype, q.device)
    return plan(q, k, v, cache, options)


class _Plan:
    """Each page is attended to on its own, and a row's results are then weighted by their share of its softmax.

    So no row's keys are laid side by side. Pages with one reader are read where they lie, and a shared page is read
    once for several rows.
    """

    def __init__(
        self,
        table: bytes,
        past: tuple[int, ...],
        size: int,
        window: int | None,
        heads: int,
        kv_heads: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self._dtype, self._device, self._size = dtype, device, size
        # Under grouped-query attention a group acts as one head with several queries, so the cache is read once.
        self._heads = np.arange(heads).reshape(kv_heads, -1).T.flatten()
        page_of, ends = np.frombuffer(table, np.int32).reshape(len(past), -1).astype(np.int64), np.array(past) + 1
        (live,) = ends.nonzero()
        self._live = None if len(live) == len(ends) else self._tensor(live)
        self._slots = self._tensor(page_of[live, (ends[live] - 1) // size]), self._tensor((ends[live] - 1) % size)
        starts, offsets = np.maximum(ends - (window or ends), 0), np.arange(page_of.shape[1]) * size
        held = (offsets < ends[:, None]) & (offsets + size > starts[:, None])
        rows, columns = held.nonzero()
        pages, positions = page_of[held], offsets[columns, None] + np.arange(size)
        hidden = (positions < starts[rows, None]) | (positions >= ends[rows, None])
        # A window may begin within a shared page. Such a reader needs a mask of its own.
        single = (np.bincount(pages)[pages] == 1) | hidden.any(axis=1)
        self._passes: list[tuple[slice | Tensor, Tensor, Tensor | None]] = []
        results, indices = np.empty_like(pages), np.zeros(held.shape, np.int64)
        if single.any():
            results[single] = self._plan_single(pages[single], rows[single], hidden[single])
        if not single.all():
            before = sum(len(readers) for _, readers, _ in self._passes) // heads
            results[~single] = before + self._plan_shared(pages[~single], rows[~single])
        indices[held] = results
        held[ends == 0, 0] = True  # any result will do for a row that is left out, but not a NaN
        by_head = indices[:, None] * heads + self._heads.argsort()[:, None]
        self._indices = self._tensor(by_head.reshape(-1, held.shape[1]))
        self._padding = self._tensor(np.where(held, 0, -np.inf).astype(np.float32).repeat(heads, axis=0))
        self._bags = self._tensor(np.arange(0, by_head.size, held.shape[1]))

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, cache: Tensor, options: AttentionOptions) -> Tensor:
        if not self._passes:
            return q.new_zeros(q.shape)
        new, (_, kv_heads, size) = torch.stack([k, v], dim=1), k.shape
        cache[self._slots[0], :, :, self._slots[1]] = new if self._live is None else new[self._live]
        queries, outputs, lses = q.reshape(-1, size), [], []
        for pages, readers, bias in self._passes:
            k, v = (cache[pages] if isinstance(pages, slice) else cache.index_select(0, pages)).unbind(1)
            page_queries = queries.index_select(0, readers).view(len(k), -1, kv_heads, size).transpose(1, 2)
            output, lse = _attend_with_lse(page_queries, k, v, bias, options)
            outputs.append(output.transpose(1, 2).reshape(-1, size))
            lses.append(lse.transpose(1, 2).reshape(-1))
        output, lse = (parts[0] if len(parts) == 1 else torch.cat(parts) for parts in (outputs, lses))
        lse = lse.take(self._indices).add_(self._padding)  # [rows and heads, pages]
        if options.sinks is None:
            shares = lse.softmax(dim=1)
        else:
            shares = torch.cat([lse, options.sinks.repeat(len(q))[:, None]], dim=1).softmax(dim=1)[:, :-1]
        weights = shares.to(q.dtype).reshape(-1)
        return torch.embedding_bag(output, self._indices.view(-1), self._bags, per_sample_weights=weights)[0].view(
            q.shape
        )

    def _plan_single(self, pages: np.ndarray, rows: np.ndarray, hidden: np.ndarray) -> np.ndarray:
        """Add the pass over pages with one reader, and return the index of each in its results."""
        low, high = int(pages.min()), int(pages.max()) + 1
        # Pages in between are attended to in vain. Where they are most, a copy of the others costs less.
        dense = high - low <= 2 * len(pages) and np.bincount(pages).max() == 1
        indices, count = (pages - low, high - low) if dense else (np.arange(len(pages)), len(pages))
        readers, bias = np.zeros(count, np.int64), np.zeros((count, self._size), np.float32)
        readers[indices], bias[indices] = rows, np.where(hidden, -np.inf, 0)
        read = slice(low, high) if dense else self._tensor(pages)
        self._passes.append((read, self._queries(readers), self._tensor(bias[:, None, None]).to(self._dtype)))
        return indices

    def _plan_shared(self, pages: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Likewise for shared pages, of which every token is visible."""
        order = pages.argsort(kind="stable")
        distinct, first, counts = np.unique(pages[order], return_index=True, return_counts=True)
        width = min(counts.max(), _MAX_READERS)
        visits = -(-counts // width)
        indices = np.empty_like(pages)
        indices[order] = np.arange(len(pages)) + np.repeat((visits.cumsum() - visits) * width - first, counts)
        readers = np.zeros(visits.sum() * width, np.int64)
        readers[indices] = rows
        visited = distinct.repeat(visits)
        adjacent = (np.diff(visited) == 1).all()
        read = slice(int(visited[0]), int(visited[-1]) + 1) if adjacent else self._tensor(visited)
        self._passes.append((read, self._queries(readers), None))
        return indices

    def _queries(self, rows: np.ndarray) -> Tensor:
        """Where the heads of `rows` lie among all queries."""
        return self._tensor((rows[:, None] * len(self._heads) + self._heads).flatten())

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values, self._device)


_plan = lru_cache(maxsize=2)(_Plan)
"""All layers of a step have one plan, or two where some have a window."""


def _attend_with_lse(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, options: AttentionOptions
) -> tuple[Tensor, Tensor]:
    """Attention, and the log-sum-exp of its scores, which torch's kernel returns but its public function does not."""
    if q.is_cpu and not options.softcap:
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=options.scale)
    scores = (q @ k.mT).float() * (options.scale or q.shape[-1] ** -0.5)
    scores = (scores / options.softcap).tanh() * options.softcap if options.softcap else scores
    scores = scores if bias is None else scores + bias
    return scores.softmax(dim=-1).to(v.dtype) @ v, scores.logsumexp(dim=-1)
