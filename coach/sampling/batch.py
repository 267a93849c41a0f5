"""Rows that are sampled together, and come and go as they please."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from coach.config.rollouts import SamplingConfig
from coach.data.pairs import shared_length
from coach.errors import CoachError
from coach.models import Actor
from coach.models.transfer import to_device
from coach.sampling.draw import choose
from coach.sampling.padded import PaddedDecoder
from coach.sampling.paged import PagedDecoder
from coach.sampling.rows import Decoder, Row

BURST = 8
"""An accelerator draws so many tokens a row before the host reads them. Those after a row's end are thrown away."""


def tokens_at_once(device: torch.device) -> int:
    """Reading a token costs a CPU nothing, so there no row runs past its end."""
    return 1 if device.type == "cpu" else BURST


class Stops:
    """What ends a response: a stop token, or one of the row's stop strings."""

    def __init__(self, ids: Collection[int], tokenizer: Any) -> None:
        self._ids, self._tokenizer = ids, tokenizer
        self._may_complete = cache(self._may_complete_one)

    def __call__(self, row: Row) -> bool:
        if row.ids[-1] in self._ids:
            return True
        if not row.stop_strings or not self._may_complete(row.ids[-1], row.stop_strings):
            return False
        # A token has at least one byte. One more keeps a leading space, which some tokenizers drop at the start.
        span = max(len(stop.encode()) for stop in row.stop_strings) + 1
        tail = self._tokenizer.decode(row.ids[max(row.start, len(row.ids) - span) :])
        return any(stop in tail for stop in row.stop_strings)

    def _may_complete_one(self, token: int, stops: tuple[str, ...]) -> bool:
        """Decoding at every token is slow. Alone, a token may lose a space or be a part of a character."""
        text = self._tokenizer.decode([token])
        return any(stop[-1] in text or stop[-1] == " " or not stop[-1].isascii() for stop in stops)


class Batch:
    """Draws a token at a time for all rows that have room in the cache. A row's tokens do not depend on the others.

    `lookahead` is the most tokens to keep free for a row to grow into. By default, all up to its limit.
    """

    def __init__(self, actor: Actor, config: SamplingConfig, stops: Stops, lookahead: int | None = None) -> None:
        self._actor, self._config, self._stops = actor, config, stops
        budget = config.cache_tokens
        self._decoder: Decoder = PagedDecoder(actor, budget, lookahead) if actor.packs else PaddedDecoder(actor, budget)
        self._burst = tokens_at_once(actor.device)
        self._seen: dict[Row, Tensor] = {}
        self.running = 0
        """The rows that got a token in the last step, and go on."""

    def add(self, row: Row, context: Sequence[int], max_new_tokens: int) -> None:
        """Draw a response to `context`. A row that ended can be added again, and keeps what it can of its cache."""
        ids = list(context)
        unchanged = len(row.ids) if ids[: len(row.ids)] == row.ids else shared_length(row.ids, ids)
        row.ids, row.start, row.limit, row.finished = ids, len(ids), len(ids) + max_new_tokens, False
        self._decoder.add(row, unchanged)

    def drop(self, row: Row) -> None:
        """Free the cache of a row that ended."""
        self._decoder.drop(row)

    @torch.no_grad()
    def step(self) -> list[Row]:
        """One forward pass, or on an accelerator a burst of them. Gives the rows whose responses ended."""
        rows, states = self._decoder.advance()
        burst = min([self._burst, *(row.limit - len(row.ids) for row in rows)])
        drawn: list[Tensor] = []
        while states is not None:
            drawn.append(self._draw(rows, states, len(drawn)))
            states = self._decoder.run_ahead(rows, drawn[-1].clamp(min=0)) if len(drawn) < burst else None
        tokens = torch.stack(drawn, dim=1).tolist() if drawn else []
        ended = [row for row, own in zip(rows, tokens, strict=True) if self._take(row, own)]
        for row in ended:
            self._decoder.pause(row)
            self._seen.pop(row, None)
        self.running = len(rows) - len(ended)
        return ended

    def _take(self, row: Row, tokens: list[int]) -> bool:
        """Add `tokens` up to the response's end, and say whether that came."""
        for token in tokens:
            if token < 0:
                raise CoachError("the model's logits are not finite: lower the learning rate, or use bf16 or fp32")
            row.ids.append(token)
            row.position += 1
            row.finished = self._stops(row)
            if row.finished or len(row.ids) >= row.limit:
                return True
        return False

    def _draw(self, rows: list[Row], states: Tensor, ahead: int) -> Tensor:
        """Each row's next token, after `ahead` that it has not been given yet."""
        logits = self._actor.logits(states)
        keys, positions = to_device([(row.key, row.position + ahead) for row in rows], logits.device).T
        if self._config.repetition_penalty == 1:
            return choose(logits, keys, positions, None, self._config)
        for row in rows:
            if row not in self._seen:
                unseen = torch.zeros_like(logits[0], dtype=torch.bool)
                self._seen[row] = unseen.index_fill_(0, to_device(row.ids, logits.device), True)
        seen = torch.stack([self._seen[row] for row in rows])
        tokens = choose(logits, keys, positions, seen, self._config)
        self._seen.update(zip(rows, seen.scatter_(1, tokens.clamp(min=0)[:, None], True), strict=True))
        return tokens
