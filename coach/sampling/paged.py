"""coach's own key-value cache: pages that rows take as they grow, share where they begin alike, and queue for."""

import heapq
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from coach.models import Actor, forwards
from coach.models.packing import AttentionOptions, attention_inputs, token_inputs
from coach.models.transfer import to_device
from coach.sampling.pages import ChunkAttention, Pages, PageTable, TokenAttention
from coach.sampling.rows import Row

PREFILL_TOKENS = 4096
"""Once a forward pass has this many prefill tokens, other prompts wait for the next pass."""

PAGE_TOKENS = 64


class PagedDecoder:
    """Continuous batching: one forward pass prefills the rows that join, and decodes a token of those that run.

    A row joins when the budget has room for it and the others to grow to their limits, or by `lookahead` tokens if that
    is less. Should they outgrow that, the newest lose their pages and queue again. A row above the budget goes alone.
    """

    def __init__(self, actor: Actor, budget: int, lookahead: int | None) -> None:
        self._actor, self._device, self._lookahead = actor, actor.device, lookahead
        self._pages = Pages(PAGE_TOKENS if budget >= 16 * PAGE_TOKENS else 16)
        self._budget = budget // self._pages.size
        self._cache: dict[int, Tensor] = {}
        self._capacity = 0
        self._tables: dict[Row, PageTable] = {}
        self._paused: set[Row] = set()
        self._queue: list[tuple[int, Row]] = []
        self._last_pass_had_prefill = False

    def add(self, row: Row, unchanged: int) -> None:
        self._paused.discard(row)
        if row in self._tables:
            self._pages.shorten(self._tables[row], min(unchanged, len(row.ids) - 1))
        else:
            heapq.heappush(self._queue, (row.number, row))

    def pause(self, row: Row) -> None:
        self._paused.add(row)

    def drop(self, row: Row) -> None:
        self._paused.discard(row)
        self._pages.shorten(self._tables.pop(row, PageTable()), 0)

    def advance(self) -> tuple[list[Row], Tensor | None]:
        new = self._schedule_running()
        duplicates = self._admit(new)
        if not new:
            return [], None
        rows = sorted(new, key=lambda row: new[row] > 1)
        ids = to_device([token for row in rows for token in row.ids[-new[row] :]], self._device)
        self._last_pass_had_prefill = len(ids) > len(rows)
        states = self._forward(rows, [new[row] for row in rows], ids)
        if not duplicates:
            return rows, states
        self._copy_last_pages(duplicates)
        indices = {row: place for place, row in enumerate(rows)}
        return [*rows, *duplicates], torch.cat([states, states[[indices[row] for row in duplicates.values()]]])

    def run_ahead(self, rows: list[Row], tokens: Tensor) -> Tensor | None:
        tables = [self._tables[row] for row in rows]
        new_pages = sum(table.length % self._pages.size == 0 for table in tables)
        # After a prefill, more rows may be waiting for theirs.
        if self._last_pass_had_prefill or (len(self._tables) > 1 and self._pages.used + new_pages > self._budget):
            return None
        for table in tables:
            self._pages.extend(table, table.length + 1)
        return self._forward(rows, [1] * len(rows), tokens)

    def _schedule_running(self) -> dict[Row, int]:
        """Find pages for the rows that have some, oldest first. Gives the number of new tokens of each."""
        new: dict[Row, int] = {}
        prefill = 0
        for row, table in list(self._tables.items()):
            tokens = len(row.ids) - table.length
            if row in self._paused or row not in self._tables or (tokens > 1 and prefill >= PREFILL_TOKENS):
                continue
            if len(row.ids) <= len(table.pages) * self._pages.size or self._make_room(row):
                self._pages.extend(table, len(row.ids))
                new[row], prefill = tokens, prefill + tokens - 1
        return new

    def _make_room(self, row: Row) -> bool:
        """Preempt the newest rows until `row` fits, unless it is the newest itself."""
        new_pages = self._pages.needed(len(row.ids)) - len(self._tables[row].pages)
        while row in self._tables and len(self._tables) > 1 and self._pages.used + new_pages > self._budget:
            newest, table = self._tables.popitem()
            self._pages.shorten(table, 0)
            if newest not in self._paused:
                heapq.heappush(self._queue, (newest.number, newest))
        return row in self._tables

    def _admit(self, new: dict[Row, int]) -> dict[Row, Row]:
        """Add queued rows to `new`. A duplicate of the row before needs no prefill: returns each with its original."""
        duplicates: dict[Row, Row] = {}
        if not self._queue:
            return duplicates
        claimed = self._pages.used + sum(self._claim(row, table.pages) for row, table in self._tables.items())
        prefill, last = sum(new.values()) - len(new), None
        while self._queue:
            row = self._queue[0][1]
            original = last if last and last.ids == row.ids else None
            full = len(row.ids) // self._pages.size
            shared = self._tables[original].pages[:full] if original else self._pages.find(row.ids[:-1])
            claim = self._claim(row, shared)
            if (self._tables and claimed + claim > self._budget) or (prefill >= PREFILL_TOKENS and not original):
                break
            heapq.heappop(self._queue)
            claimed += claim
            table = self._tables[row] = self._pages.share(shared)
            if original:
                duplicates[row] = original
            else:
                new[row], last = len(row.ids) - table.length, row
                prefill += new[row]
            self._pages.extend(table, len(row.ids))
            self._pages.register(table, row.ids)
        self._reserve(self._budget if prefill >= PREFILL_TOKENS and self._queue else claimed)
        return duplicates

    def _claim(self, row: Row, pages: Sequence[int]) -> int:
        """The pages that `row` is expected to need beyond `pages`. Its last token is never read."""
        length = min(row.limit - 1, len(row.ids) + (self._lookahead or row.limit))
        return self._pages.needed(length) - len(pages)

    def _reserve(self, pages: int) -> None:
        """Memory is taken when it is about to be needed, so that a few short rows do not cost the whole budget."""
        if self._pages.used > self._budget:
            self._capacity = max(self._capacity, self._pages.used)
        elif pages > self._capacity:
            self._capacity = max(self._capacity, min(max(pages, 2 * self._capacity), self._budget))

    def _forward(self, rows: list[Row], new: list[int], ids: Tensor) -> Tensor:
        """The last state of each row, from its `new` tokens, end to end in `ids`. Rows with one come first."""
        if self._pages.used > self._capacity:
            self._reserve(2 * self._pages.used)
        size, tables, single = self._pages.size, [self._tables[row] for row in rows], new.count(1)
        locations = [
            (at, table.pages[at // size] * size + at % size)
            for table, count in zip(tables, new, strict=True)
            for at in range(table.length - count, table.length)
        ]
        positions, slots = to_device(list(zip(*locations, strict=True)), self._device)
        chunks = [ChunkAttention(*chunk, self._device) for chunk in zip(tables[single:], new[single:], strict=True)]
        singles: TokenAttention | None = None

        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
            nonlocal singles
            # Written first, so that a row can read the pages that another fills in this same pass.
            cache = self._layer(layer, k)
            cache.flatten(2, 3).index_copy_(2, slots, torch.cat([k, v]))
            outputs = []
            if single:
                singles = singles or TokenAttention(tables[:single], size, q)
                outputs.append(singles(cache, q[:, :, :single], options.scale))
            if chunks:
                pieces = (tensor[:, :, single:].split(new[single:], dim=2) for tensor in (q, k, v))
                outputs += (chunk(cache, *qkv, options) for chunk, *qkv in zip(chunks, *pieces, strict=True))
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)

        model, last = self._actor.model, [end - 1 for end in accumulate(new)]
        inputs = token_inputs(model, ids[None], positions[None]) | attention_inputs(attention)
        if not chunks:
            return self._actor.states(**inputs)[0]
        states = self._actor.states(**inputs, **forwards.last_layer_inputs(model, last, self._device))[0]
        return states[to_device(last, self._device)]

    def _layer(self, layer: int, k: Tensor) -> Tensor:
        """A layer's cache, grown to the capacity."""
        if layer not in self._cache:
            self._cache[layer] = k.new_zeros(2, k.shape[1], self._capacity, self._pages.size, k.shape[3])
        elif missing := self._capacity - self._cache[layer].shape[2]:
            self._cache[layer] = torch.nn.functional.pad(self._cache[layer], (0, 0, 0, 0, 0, missing))
        return self._cache[layer]

    def _copy_last_pages(self, duplicates: dict[Row, Row]) -> None:
        """A page that is not full cannot be shared, since each row goes on writing in it."""
        pairs = [pair for pair in duplicates.items() if len(pair[0].ids) % self._pages.size]
        if pairs:
            to, source = ([self._tables[row].pages[-1] for row in side] for side in zip(*pairs, strict=True))
            for cache in self._cache.values():
                cache[:, :, to] = cache[:, :, source]
