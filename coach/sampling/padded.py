"""Decoding with transformers' own cache, for the models that cannot be packed."""

import torch
from torch import Tensor
from transformers import Cache

from coach.models import Actor, families
from coach.models.packing import pad, token_inputs
from coach.sampling.rows import Row


class PaddedDecoder:
    """Static batches of rows that are padded on the left. A model without a cache reads its rows again for each token.

    No row can join such a cache, so each turn of an episode reads its context again.
    """

    def __init__(self, actor: Actor, budget: int) -> None:
        self._actor, self._budget = actor, budget
        self._cache_argument = families.cache_argument(actor.model)
        self._switches = families.longrope_switches(actor.model.config)
        self._cache: Cache | None = None
        self._queue: list[Row] = []
        self._indices: dict[Row, int] = {}
        self._ids: Tensor
        self._mask: Tensor

    def add(self, row: Row, unchanged: int) -> None:
        self._queue.append(row)

    def pause(self, row: Row) -> None:
        del self._indices[row]

    def drop(self, row: Row) -> None:
        pass

    def advance(self) -> tuple[list[Row], Tensor | None]:
        if not self._indices:
            return self._prefill(self._next_batch()) if self._queue else ([], None)
        rows = list(self._indices)
        if len(rows) < len(self._ids):
            self._keep(rows, list(self._indices.values()))
        self._ids = torch.cat([self._ids, self._ids.new_tensor([row.ids[-1:] for row in rows])], dim=1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        if any(len(row.ids) - 1 in self._switches for row in rows):
            self._cache = None  # that row's keys were rotated by the short frequencies
        return rows, self._run()

    def run_ahead(self, rows: list[Row], tokens: Tensor) -> None:
        """transformers reads the mask on the host in every pass, so nothing would be gained."""

    def _next_batch(self) -> list[Row]:
        """The shortest rows that fit the cache together. A larger row goes alone."""
        self._queue.sort(key=lambda row: row.start)
        size = new_tokens = 0
        for row in self._queue:
            new_tokens = max(new_tokens, row.limit - row.start)
            ragged = row.start > self._queue[0].start and not families.pads_left(self._actor.model)
            if size and (ragged or (size + 1) * (row.start + new_tokens) > self._budget):
                break
            size += 1
        batch, self._queue = self._queue[:size], self._queue[size:]
        return batch

    def _prefill(self, rows: list[Row]) -> tuple[list[Row], Tensor]:
        """Read each distinct context once."""
        distinct: dict[tuple[int, ...], int] = {}
        indices = [distinct.setdefault(tuple(row.ids), len(distinct)) for row in rows]
        self._cache = None
        self._ids, self._mask = pad(list(distinct), self._actor.device, left=True)
        states = self._run()
        self._keep(rows, indices)
        return rows, states[indices]

    def _keep(self, rows: list[Row], indices: list[int]) -> None:
        self._indices = {row: index for index, row in enumerate(rows)}
        self._ids, self._mask = self._ids[indices], self._mask[indices]
        if self._cache is not None:
            self._cache.reorder_cache(torch.tensor(indices, device=self._ids.device))

    def _run(self) -> Tensor:
        start = 0 if self._cache is None else -1
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)
        inputs = token_inputs(self._actor.model, self._ids[:, start:], positions[:, start:])
        if families.pads_left(self._actor.model):
            inputs["attention_mask"] = self._mask
        if self._cache_argument is None:
            return self._actor.states(**inputs)[:, -1]
        output = self._actor.run(**inputs, **{self._cache_argument: self._cache}, use_cache=True)
        self._cache = getattr(output, self._cache_argument, None)
        return output[0][:, -1]
