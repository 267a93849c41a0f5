"""Decoding with transformers' own cache, for the models that cannot be packed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, sdpa_mask

from coach.config.rollouts import SamplingConfig
from coach.models import Actor, families
from coach.models.packing import pad, token_inputs
from coach.models.transfer import to_device
from coach.sampling.draw import choose
from coach.sampling.rows import Drawn, Row, read_draws


class PaddedDecoder:
    """Static batches of rows that are padded on the left. A model without a cache reads its rows again for each token.

    No row can join such a cache, so each turn of an episode reads its context again.
    """

    def __init__(self, actor: Actor, budget: int, config: SamplingConfig) -> None:
        self._actor, self._budget, self._config = actor, budget, config
        self._cache_argument = families.cache_argument(actor.model)
        self._switches = families.longrope_switches(actor.model.config)
        self._cache: Cache | None = None
        self._queue: list[Row] = []
        self._indices: dict[Row, int] = {}
        self._lengths: list[int] = []  # the tokens of each row in `_ids`, which may be more than the host has seen
        self._ids: Tensor
        self._mask: Tensor

    def add(self, row: Row, unchanged: int) -> None:
        self._queue.append(row)

    def pause(self, row: Row) -> None:
        del self._indices[row]

    def drop(self, row: Row) -> None:
        pass

    def decode(self, steps: int) -> list[tuple[Row, Drawn]]:
        if rows := list(self._indices):
            if len(rows) < len(self._ids):
                self._keep(rows, list(self._indices.values()))
            states = self._step(to_device([row.ids[-1] for row in rows], self._ids.device))
        elif rows := self._next_batch():
            states = self._prefill(rows)
        else:
            return []
        keys, positions = to_device([(row.request.key, row.position) for row in rows], states.device).T
        steps, draws = min(steps, *(row.limit - len(row.ids) for row in rows)), []
        for step in range(steps):
            logits = self._actor.logits(states)
            tokens, log_probs = choose(logits, keys, positions + step, self._seen(logits), self._config)
            draws.append(torch.stack([tokens.double(), log_probs.double()]))
            if step + 1 < steps:
                states = self._step(tokens.clamp(min=0))
        return list(zip(rows, read_draws(torch.stack(draws)), strict=True))

    def _seen(self, logits: Tensor) -> Tensor | None:
        """Which tokens each row has, if the repetition penalty needs that: [rows, vocabulary]."""
        if self._config.repetition_penalty == 1:
            return None
        ids = torch.where(self._mask.bool(), self._ids, self._ids[:, -1:])  # padding is no token of the row
        return torch.zeros_like(logits, dtype=torch.bool).scatter_(1, ids, True)

    def _step(self, tokens: Tensor) -> Tensor:
        """The state of each row after one more token, which the host need not have seen."""
        if any(length in self._switches for length in self._lengths):
            self._cache = None  # that row's keys were rotated by the short frequencies
        self._lengths = [length + 1 for length in self._lengths]
        self._ids = torch.cat([self._ids, tokens[:, None]], dim=1)
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        with _masks_without_waiting():
            return self._run()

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

    def _prefill(self, rows: list[Row]) -> Tensor:
        """Read each distinct context once."""
        distinct: dict[tuple[int, ...], int] = {}
        indices = [distinct.setdefault(tuple(row.ids), len(distinct)) for row in rows]
        self._cache = None
        self._ids, self._mask = pad(list(distinct), self._actor.device, left=True)
        self._lengths = [len(ids) for ids in distinct]
        states = self._run()
        self._keep(rows, indices)
        return states[to_device(indices, states.device)]

    def _keep(self, rows: list[Row], indices: list[int]) -> None:
        self._indices = {row: index for index, row in enumerate(rows)}
        self._lengths, kept = [self._lengths[index] for index in indices], to_device(indices, self._ids.device)
        self._ids, self._mask = self._ids[kept], self._mask[kept]
        if self._cache is not None:
            self._cache.reorder_cache(kept)

    def _run(self) -> Tensor:
        start = 0 if self._cache is None else -1
        positions = (self._mask.cumsum(dim=1) - 1).clamp(min=0)
        inputs = token_inputs(self._actor.model, self._ids[:, start:], positions[:, start:])
        # A step with no padding gets no mask, and so may use flash attention.
        padded = min(self._lengths) < self._ids.shape[1]
        if families.pads_left(self._actor.model) and (padded or self._cache is None):
            inputs["attention_mask"] = self._mask
        if self._cache_argument is None:
            return self._actor.states(**inputs)[:, -1]
        output = self._actor.run(**inputs, **{self._cache_argument: self._cache}, use_cache=True)
        self._cache = getattr(output, self._cache_argument, None)
        return output[0][:, -1]


@contextmanager
def _masks_without_waiting() -> Iterator[None]:
    """Within this, transformers builds its attention masks without waiting for the device. They mask the same keys."""
    registry, ours = ALL_MASK_ATTENTION_FUNCTIONS, {"sdpa": _boolean_mask, "eager": _additive_mask}
    theirs = {name: registry[name] for name in ours}
    registry.update(ours)
    try:
        yield
    finally:
        for name, function in theirs.items():
            del registry[name]
            if registry[name] is not function:  # the user had overridden it too
                registry[name] = function


def _boolean_mask(**keywords: Any) -> Tensor | None:
    """transformers' own reads the padding on the host, to see whether it can do without a mask."""
    if keywords.get("attention_mask") is not None:
        keywords["allow_is_causal_skip"] = False
    return sdpa_mask(**keywords)


def _additive_mask(*, dtype: torch.dtype = torch.float32, **keywords: Any) -> Tensor | None:
    """transformers' own makes a blocking copy of a zero to the device."""
    if (visible := sdpa_mask(**keywords | {"allow_is_causal_skip": False})) is None:
        return None
    return torch.full(visible.shape, torch.finfo(dtype).min, dtype=dtype, device=visible.device).masked_fill_(
        visible, 0
    )
