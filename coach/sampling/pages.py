"""The key-value cache: its memory, and which row holds which page of it. Rows that begin alike share pages."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from coach.models import Actor
from coach.models.attention import AttentionOptions
from coach.models.packing import attention_inputs, token_inputs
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

    @property
    def extent(self) -> int:
        """One more than the highest page that was ever held. Pages below it may have been freed."""
        return len(self._ref_counts)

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


class Cache:
    """Each layer's keys and values: [pages, keys and values, heads, tokens in a page, head size].

    It outlives its memory, since a CUDA graph finds that through `addresses`.
    """

    def __init__(self, actor: Actor, page_tokens: int) -> None:
        self.page_tokens, self.capacity = page_tokens, 0
        self.layers: dict[int, Tensor] = {}

        def measure(layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
            self.layers[layer] = k.new_empty(0, 2, k.shape[1], page_tokens, k.shape[3])
            return q

        token = torch.zeros(1, 1, dtype=torch.long, device=actor.device)
        actor.states(**token_inputs(actor.model, token, token), **attention_inputs(measure))
        self._addresses = token.new_zeros(len(self.layers), 2)  # each on a boundary of 16 bytes, for one kernel
        self.addresses = dict(zip(self.layers, self._addresses, strict=True))

    def resize(self, pages: int) -> None:
        """Make room for so many pages, and keep what they have."""
        if pages == self.capacity:
            return
        for layer, old in self.layers.items():
            self.layers[layer] = old.new_zeros(pages, *old.shape[1:])
            self.layers[layer][: len(old)] = old[:pages]
            torch._dynamo.maybe_mark_dynamic(self.layers[layer], 0)
        self.capacity, pointers = pages, [[memory.data_ptr()] for memory in self.layers.values()]
        self._addresses.copy_(to_device(pointers, self._addresses.device))
