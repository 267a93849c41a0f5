"""Decoding with transformers' own cache, for the models that cannot be packed."""

from typing import Any

import torch
from torch import Tensor

from coach.models import Actor, families
from coach.models.packing import pad, token_inputs
from coach.sampling.rows import Row


class PaddedDecoder:
    """Waves of rows that are padded on the left. A model without a cache reads its rows again for each token.

    No row can join such a cache, so each turn of an episode reads its context again.
    """

    def __init__(self, actor: Actor, budget: int) -> None:
        self._actor, self._budget = actor, budget
        self._argument = families.cache_argument(actor.model)
        self._switches = families.longrope_switches(actor.model.config)
        self._cache: Any = None
        self._queue: list[Row] = []
        self._places: dict[Row, int] = {}
        self._ids: Tensor
        self._mask: Tensor

    def add(self, row: Row, unchanged: int) -> None:
        self._queue.append(row)

    def pause(self, row: Row) -> None:
        del self._places[row]

    def drop(self, row: Row) -> None:
        pass

    def advance(self) -> tuple[list[Row], Tensor | None]:
        if not self._places:
            return self._prefill(self._wave()) if self._queue else ([], None)
        rows = list(self._places)
        if len(rows) < len(self._ids):
            self._keep(rows, list(self._places.values()))
        self._ids = torch.cat([self._ids, self._ids.new_tensor([row.ids[-1:] for row in rows])], dim=1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        if any(len(row.ids) - 1 in self._switches for row in rows):
            self._cache = None  # that row's keys were rotated by the short frequencies
        return rows, self._run()

    def run_ahead(self, rows: list[Row], tokens: Tensor) -> None:
        """transformers reads the mask on the host in every pass, so nothing would be gained."""

    def _wave(self) -> list[Row]:
        """The shortest rows that fit the cache together. A larger row goes alone."""
        self._queue.sort(key=lambda row: row.start)
        size = new_tokens = 0
        for row in self._queue:
            new_tokens = max(new_tokens, row.limit - row.start)
            ragged = row.start > self._queue[0].start and not families.pads_left(self._actor.model)
            if size and (ragged or (size + 1) * (row.start + new_tokens) > self._budget):
                break
            size += 1
        wave, self._queue = self._queue[:size], self._queue[size:]
        return wave

    def _prefill(self, rows: list[Row]) -> tuple[list[Row], Tensor]:
        """Read each distinct context once."""
        distinct: dict[tuple[int, ...], int] = {}
        places = [distinct.setdefault(tuple(row.ids), len(distinct)) for row in rows]
        self._cache = None
        self._ids, self._mask = pad(list(distinct), self._actor.device, left=True)
        states = self._run()
        self._keep(rows, places)
        return rows, states[places]

    def _keep(self, rows: list[Row], places: list[int]) -> None:
        self._places = {row: place for place, row in enumerate(rows)}
        self._ids, self._mask = self._ids[places], self._mask[places]
        if self._cache is not None:
            self._cache.reorder_cache(torch.tensor(places, device=self._ids.device))

    def _run(self) -> Tensor:
        start = 0 if self._cache is None else -1
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)
        inputs = token_inputs(self._actor.model, self._ids[:, start:], positions[:, start:])
        if families.pads_left(self._actor.model):
            inputs["attention_mask"] = self._mask
        if self._argument is None:
            return self._actor.states(**inputs)[:, -1]
        output = self._actor.run(**inputs, **{self._argument: self._cache}, use_cache=True)
        self._cache = getattr(output, self._argument, None)
        return output[0][:, -1]
