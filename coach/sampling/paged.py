"""Continuous batching over coach's key-value cache: which rows join, which run, and which must give their pages up."""

import heapq
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from coach.config.rollouts import SamplingConfig
from coach.models import forwards
from coach.models.attention import AttentionOptions, attend
from coach.models.packing import GroupAttention, attention_inputs, token_inputs
from coach.models.transfer import to_device
from coach.sampling.pages import Pages, PageTable
from coach.sampling.rows import Drawn, Row
from coach.sampling.step import BUCKETS, DecodingStep

PREFILL_TOKENS = 4096
"""Once a prefill pass has this many tokens, other prompts wait for the next pass."""

PAGE_TOKENS = 64

LOOKAHEAD = 128
"""The cache keeps at least so many tokens free for each row, also for one that is already longer than expected."""


def page_tokens(budget: int) -> int:
    """The size of a page in a cache of `budget` tokens."""
    return PAGE_TOKENS if budget >= 16 * PAGE_TOKENS else 16


class PagedDecoder:
    """The rows of one round. A prefill pass caches all of a row's tokens but the last, which the decoding step reads.

    A row joins when the budget has room for it and the others to grow as long as responses are expected to be. Should
    they outgrow that, the newest lose their pages and queue again. A row above the budget goes alone.
    """

    def __init__(self, step: DecodingStep, budget: int, config: SamplingConfig) -> None:
        self._step, self._cache, self._config, self._device = step, step.cache, config, step.actor.device
        self._pages = Pages(self._cache.page_tokens)
        self._budget = budget // self._pages.size
        self._tables: dict[Row, PageTable] = {}
        self._paused: set[Row] = set()
        self._queue: list[tuple[int, Row]] = []
        self._tokens_drawn = self._responses = 0

    def add(self, row: Row, unchanged: int) -> None:
        self._paused.discard(row)
        if row in self._tables:
            self._pages.shorten(self._tables[row], min(unchanged, len(row.ids) - 1))
        else:
            heapq.heappush(self._queue, (row.number, row))

    def pause(self, row: Row) -> None:
        self._paused.add(row)
        self._pages.shorten(self._tables[row], len(row.ids) - 1)  # a burst may have gone past its end
        self._responses += 1

    def drop(self, row: Row) -> None:
        self._paused.discard(row)
        self._pages.shorten(self._tables.pop(row, PageTable()), 0)

    def decode(self, steps: int) -> list[tuple[Row, Drawn]]:
        self._prefill_turns()
        while self._admit():
            pass
        rows = [row for row in self._tables if row not in self._paused][: BUCKETS[-1]]
        rows = [row for row in rows if self._grow(row, min(len(row.ids) + steps, row.limit) - 1)]
        if not rows:
            return []
        steps = min(steps, max(row.limit - len(row.ids) for row in rows))
        self._tokens_drawn += steps * len(rows)
        self._reserve(0)
        drawn = self._step.decode(rows, [self._tables[row].pages for row in rows], steps, self._config)
        return list(zip(rows, drawn, strict=True))

    def _grow(self, row: Row, length: int) -> bool:
        """Find pages for `length` tokens. The newest rows are preempted for that, unless `row` is the newest itself."""
        if row not in self._tables:
            return False
        new_pages = self._pages.needed(length) - len(self._tables[row].pages)
        while new_pages > 0 and len(self._tables) > 1 and self._pages.used + new_pages > self._budget:
            newest, table = self._tables.popitem()
            self._pages.shorten(table, 0)
            if newest not in self._paused:
                heapq.heappush(self._queue, (newest.number, newest))
            if newest is row:
                return False
        self._pages.extend(self._tables[row], length)
        return True

    def _prefill_turns(self) -> None:
        """Cache what the later turns of episodes have added to their rows."""
        new: dict[Row, int] = {}
        for row, table in list(self._tables.items()):
            tokens = len(row.ids) - 1 - table.length
            if tokens > 0 and row not in self._paused and self._grow(row, len(row.ids) - 1):
                new[row] = tokens
                if sum(new.values()) >= PREFILL_TOKENS:
                    self._prefill(new)
                    new = {}
        self._prefill(new)

    def _admit(self) -> bool:
        """One prefill pass of the queued rows that have room. A duplicate of the row before it needs none."""
        if not self._queue:
            return False
        claimed = self._pages.used + sum(self._claim(row, table.pages) for row, table in self._tables.items())
        new, duplicates, prefill, last = dict[Row, int](), dict[Row, Row](), 0, None
        most = BUCKETS[-1] + len(self._paused.intersection(self._tables))
        while self._queue and len(self._tables) < most:
            row = self._queue[0][1]
            original, cached = last if last and last.ids == row.ids else None, len(row.ids) - 1
            full = cached // self._pages.size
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
                new[row], last = cached - table.length, row
                prefill += new[row]
            self._pages.extend(table, cached)
            self._pages.register(table, row.ids[:-1])
        self._reserve(claimed)
        self._prefill({row: tokens for row, tokens in new.items() if tokens})
        self._copy_last_pages(duplicates)
        return prefill >= PREFILL_TOKENS

    def _claim(self, row: Row, pages: Sequence[int]) -> int:
        """The pages that `row` is expected to need beyond `pages`. Its last token is never cached."""
        # Tokens drawn for each response that has ended: unlike their mean, this counts those that are still running.
        # It starts afresh in each round, or the batches, and so the rounding, would depend on where a run was resumed.
        expected = (row.request.max_new_tokens // 3 + self._tokens_drawn) // (1 + self._responses)
        length = min(row.limit - 1, max(row.start + expected, len(row.ids) + LOOKAHEAD))
        return max(0, self._pages.needed(length) - len(pages))

    def _reserve(self, pages: int) -> None:
        """Memory is taken when it is about to be needed, so that a few short rows do not cost the whole budget."""
        capacity, used = self._cache.capacity, self._pages.extent
        if max(min(pages, self._budget), used) > capacity:
            self._cache.resize(max(used, min(max(pages, 2 * capacity), self._budget)))

    def _prefill(self, new: dict[Row, int]) -> None:
        """Cache the last `new` tokens that each row's table has room for."""
        if not new:
            return
        self._reserve(0)
        size, model = self._pages.size, self._step.actor.model
        # Rows without a past come first. They attend as in training, on a GPU in one call.
        rows = sorted(new, key=lambda row: self._tables[row].length > new[row])
        tables, counts = [self._tables[row] for row in rows], [new[row] for row in rows]
        spans = [np.arange(table.length - count, table.length) for table, count in zip(tables, counts, strict=True)]
        tokens: list[Any] = [
            (row.ids[span[0] : table.length], span, np.array(table.pages)[span // size], span % size)
            for row, table, span in zip(rows, tables, spans, strict=True)
        ]
        ids, positions, pages, slots = to_device(np.concatenate(tokens, axis=1), self._device)
        fresh = sum(not span[0] for span in spans)
        together, later = GroupAttention([[count] for count in counts[:fresh]]), sum(counts[:fresh])
        pasts = [(to_device(table.pages, self._device), table.length) for table in tables[fresh:]]

        def attention(layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
            # Written first, so that a row can read the pages that another fills in this same pass.
            cache = self._cache.layers[layer]
            cache[pages, :, :, slots] = torch.cat([k, v]).movedim(2, 0)
            outputs = [together(layer, q[:, :, :later], k[:, :, :later], v[:, :, :later], options)] if fresh else []
            for queries, (held, length) in zip(q.split([later, *counts[fresh:]], dim=2)[1:], pasts, strict=True):
                keys, values = cache.movedim(0, 2).index_select(2, held).flatten(2, 3)[:, None, :, :length]
                outputs.append(attend(queries, keys, values, options))
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)

        inputs = token_inputs(model, ids[None], positions[None]) | attention_inputs(attention)
        self._step.actor.states(**inputs, **forwards.last_layer_inputs(model, [], self._device))

    def _copy_last_pages(self, duplicates: dict[Row, Row]) -> None:
        """A page that is not full cannot be shared, since each row goes on writing in it."""
        pairs = [pair for pair in duplicates.items() if self._tables[pair[0]].length % self._pages.size]
        if pairs:
            last_pages = [[self._tables[row].pages[-1] for row in side] for side in zip(*pairs, strict=True)]
            to, source = to_device(last_pages, self._device)
            for cache in self._cache.layers.values():
                cache[to] = cache[source]
