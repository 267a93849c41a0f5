"""The pages of the key-value cache: who holds which, and attention over them. Rows that begin alike share pages.

A layer's cache is [keys and values, heads, pages, tokens in a page, head size].
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from coach.models.packing import AttentionOptions, attend
from coach.models.transfer import to_device

_PageKey = tuple[int, tuple[int, ...]]
"""The page before a full page, and its own ids. Whoever holds a page holds the one before it, so this is unique."""


@dataclass
class PageTable:
    """A row's pages in order, and how many of its tokens they have."""

    pages: list[int] = field(default_factory=list)
    length: int = 0


class Pages:
    """Hands out the lowest free page, so that the pages in use stay together."""

    def __init__(self, size: int) -> None:
        self.size = size
        """Tokens in a page."""
        self._ref_counts: list[int] = []
        self._free: list[int] = []
        self._by_key: dict[_PageKey, int] = {}
        self._keys: dict[int, _PageKey] = {}

    @property
    def used(self) -> int:
        """The number of pages that a row holds."""
        return len(self._ref_counts) - len(self._free)

    def needed(self, tokens: int) -> int:
        """The number of pages for so many tokens."""
        return -(-tokens // self.size)

    def find(self, ids: Sequence[int]) -> list[int]:
        """The full pages that have the beginning of `ids` already."""
        pages = [-1]
        for start in range(0, len(ids), self.size):
            if (page := self._by_key.get((pages[-1], tuple(ids[start : start + self.size])))) is None:
                break
            pages.append(page)
        return pages[1:]

    def register(self, table: PageTable, ids: Sequence[int]) -> None:
        """Let `find` give the full pages of a table that has `ids`."""
        for index, page in enumerate(table.pages[: len(ids) // self.size]):
            key = table.pages[index - 1] if index else -1, tuple(ids[index * self.size : (index + 1) * self.size])
            if self._by_key.setdefault(key, page) == page:
                self._keys[page] = key

    def share(self, pages: list[int]) -> PageTable:
        """A new table that begins with these full pages."""
        for page in pages:
            self._ref_counts[page] += 1
        return PageTable(pages, len(pages) * self.size)

    def extend(self, table: PageTable, length: int) -> None:
        """Give `table` the pages for `length` tokens."""
        table.length = length
        while len(table.pages) * self.size < length:
            if not self._free:
                self._free.append(len(self._ref_counts))
                self._ref_counts.append(0)
            table.pages.append(heapq.heappop(self._free))
            self._ref_counts[table.pages[-1]] = 1

    def shorten(self, table: PageTable, length: int) -> None:
        """Keep at most `length` tokens. A page that others may read is never written again, so it goes whole."""
        if length >= table.length:
            return
        last = table.pages[length // self.size]
        table.length = length - length % self.size if self._ref_counts[last] > 1 or last in self._keys else length
        while len(table.pages) > self.needed(table.length):
            page = table.pages.pop()
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                heapq.heappush(self._free, page)
                if page in self._keys:
                    del self._by_key[self._keys.pop(page)]


_MAX_READERS = 16
"""The most rows that attend to a shared page together."""


class ChunkAttention:
    """Several new tokens of one row attend to its pages, in which they lie already."""

    def __init__(self, table: PageTable, new: int, device: torch.device) -> None:
        self._length, self._past = table.length, table.length - new
        self._pages = to_device(table.pages, device)

    def __call__(self, cache: Tensor, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        if not self._past:
            return attend(q, k, v, options)
        k, v = cache.index_select(2, self._pages).flatten(2, 3)[:, None, :, : self._length]
        if self._past > q.shape[2]:
            return attend(q, k, v, options)
        # The causal kernel skips half of the work, which pays for a few idle queries.
        return attend(torch.nn.functional.pad(q, (0, 0, self._past, 0)), k, v, options)[:, :, self._past :]


class TokenAttention:
    """The last token of many rows attends to their pages, without laying any row's keys side by side.

    Each page is attended to on its own, and a row's results are then weighted by their share of its softmax. Pages with
    one reader are read where they lie. A shared page is read once for several rows.
    """

    def __init__(self, tables: Sequence[PageTable], size: int, like: Tensor) -> None:
        counts = np.array([len(table.pages) for table in tables])
        pages = np.fromiter(chain.from_iterable(table.pages for table in tables), np.int64)
        rows, filled = np.repeat(np.arange(len(tables)), counts), np.full(len(pages), size)
        filled[counts.cumsum() - 1] = [(table.length - 1) % size + 1 for table in tables]
        unshared = np.bincount(pages)[pages] == 1
        self._device, results = like.device, np.empty_like(pages)
        self._passes: list[tuple[slice | Tensor, Tensor, Tensor | None]] = []
        if unshared.any():
            results[unshared] = self._plan_unshared(pages[unshared], rows[unshared], filled[unshared], size, like)
        if not unshared.all():
            before = sum(readers.numel() for _, readers, _ in self._passes)
            results[~unshared] = before + self._plan_shared(pages[~unshared], rows[~unshared])
        held = np.arange(counts.max()) < counts[:, None]
        indices = np.zeros(held.shape, np.int64)
        indices[held] = results
        self._indices, self._padding = self._tensor(indices), self._tensor(~held[:, :, None])

    def __call__(self, cache: Tensor, q: Tensor, scale: float | None) -> Tensor:
        """`q` and the result are [1, heads, rows, head size]."""
        heads, size = cache.shape[1], q.shape[3]
        # Under grouped-query attention a group acts as one head with several queries, so the cache is read once.
        queries = q[0].unflatten(0, (heads, -1)).transpose(1, 2)
        outputs, lses = [], []
        for pages, readers, bias in self._passes:
            k, v = cache[:, :, pages] if isinstance(pages, slice) else cache.index_select(2, pages)
            page_queries = queries.index_select(1, readers.flatten()).view(heads, len(readers), -1, size)
            output, lse = _attend_with_lse(page_queries, k, v, bias, scale)
            outputs.append(output.reshape(heads, readers.numel(), -1, size))
            lses.append(lse.reshape(heads, readers.numel(), -1))
        output, lse = (
            (parts[0] if len(parts) == 1 else torch.cat(parts, 1))
            .index_select(1, self._indices.flatten())
            .unflatten(1, self._indices.shape)
            for parts in (outputs, lses)
        )
        shares = lse.masked_fill_(self._padding, -math.inf).softmax(dim=2)
        return (output * shares[..., None]).sum(dim=2).to(q.dtype).transpose(1, 2).reshape(q.shape)

    def _plan_unshared(
        self, pages: np.ndarray, rows: np.ndarray, filled: np.ndarray, size: int, like: Tensor
    ) -> np.ndarray:
        """Add the pass over pages with one reader, and return the index of each in its results."""
        low, high = int(pages.min()), int(pages.max()) + 1
        # Pages in between are attended to in vain. Where they are most, a copy of the others costs less.
        dense = high - low <= 2 * len(pages)
        indices, count = (pages - low, high - low) if dense else (np.arange(len(pages)), len(pages))
        readers, lengths = np.zeros((count, 1), np.int64), np.full((count, 1), size)
        readers[indices, 0], lengths[indices, 0] = rows, filled
        hidden = self._tensor(np.arange(size) >= lengths)[None, :, None]
        bias = like.new_zeros(hidden.shape).masked_fill_(hidden, -math.inf)
        self._passes.append((slice(low, high) if dense else self._tensor(pages), self._tensor(readers), bias))
        return indices

    def _plan_shared(self, pages: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Likewise for shared pages, which are always full."""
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
        self._passes.append((read, self._tensor(readers).view(-1, width), None))
        return indices

    def _tensor(self, values: np.ndarray) -> Tensor:
        return to_device(values, self._device)


def _attend_with_lse(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Attention, and the log-sum-exp of its scores, which torch's kernels return but its public function does not."""
    if q.device.type == "cpu":
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)
    bias = None if bias is None else bias.expand(*q.shape[:3], -1)
    output, lse, *_ = torch.ops.aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=scale)
    return output, lse[:, :, : q.shape[2]]  # the kernel pads it
