"""A decoding step with fixed shapes and no work on the host: a forward pass of one token a row, and the draw."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from coach.config.rollouts import SamplingConfig
from coach.models import Actor
from coach.models.attention import AttentionOptions
from coach.models.packing import attention_inputs, token_inputs
from coach.models.transfer import to_device
from coach.sampling import attention
from coach.sampling.draw import choose
from coach.sampling.graphs import Graphs
from coach.sampling.pages import Cache
from coach.sampling.rows import BURST, Drawn, Row, read_draws

BUCKETS = (2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
"""A captured step has one of these numbers of rows. Those that no request fills are left out of the attention."""

_STOP_TOKENS = 8
"""The step knows so many of a row's stop tokens. The host finds any others, as it finds stop strings."""


class DecodingStep:
    """The rows' state lives in tensors that never move. The host fills them, runs a burst of steps, and reads once."""

    def __init__(self, actor: Actor, page_tokens: int) -> None:
        self.actor, self.cache, self.graphs = actor, Cache(actor, page_tokens), Graphs(actor)
        rows, device, self._place = BUCKETS[-1], actor.device, _place_of(actor)
        self._state = torch.zeros(5 + _STOP_TOKENS, rows, dtype=torch.long, device=device)
        """Each row's last token, the number before it (-1 once it has ended), its limit, key, position and stops."""
        self._table = torch.zeros(
            rows, (actor.position_limit or 0) // page_tokens + 1, dtype=torch.int32, device=device
        )
        self._drawn = torch.zeros(BURST, 2, rows, dtype=torch.float64, device=device)
        self._steps = torch.zeros(1, dtype=torch.long, device=device)
        self._seen: Tensor | None = None
        self._slots: dict[Row, int] = {}

    def serves(self, actor: Actor, page_tokens: int) -> bool:
        """False if the model has been moved or cast since this step was made for it."""
        return (actor, _place_of(actor), page_tokens) == (self.actor, self._place, self.cache.page_tokens)

    def begin(self) -> None:
        """Call it once the weights of a round are in place."""
        self._slots = {}
        self.graphs.check_addresses()

    def decode(self, rows: list[Row], pages: Sequence[list[int]], steps: int, config: SamplingConfig) -> list[Drawn]:
        """Draw up to `steps` tokens for each row, in whose `pages` all but its last token lie already."""
        size = self.bucket(len(rows))
        self._load(rows, pages, size)
        if config.repetition_penalty != 1:
            self._load_seen(rows)
        settings = config.temperature, config.greedy, config.repetition_penalty, *config.truncation_options.items()
        changing = [self._state, self._steps, *([] if self._seen is None else [self._seen[:size]])]
        for _ in range(steps):
            self.graphs.run((size, settings), lambda: self.run(size, config), changing)
        return read_draws(self._drawn[:steps, :, : len(rows)])

    def bucket(self, rows: int) -> int:
        """The size of the step for so many rows. Without a graph, padding would gain nothing."""
        return next(size for size in BUCKETS if size >= rows) if self.graphs.enabled else rows

    def run(self, size: int, config: SamplingConfig) -> Tensor:
        """One step of the first `size` rows. Gives their logits."""
        state, table = self._state[:, :size], self._table[:size]
        (tokens, past, limits, keys, positions), stops = state[:5].unbind(), state[5:]
        paged_attention = attention.operator if torch.compiler.is_compiling() else attention.paged_attention

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
            q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
            cache, address = self.cache.layers[layer], self.cache.addresses[layer]
            return paged_attention(q, k, v, cache, address, table, past, *options).transpose(0, 1)[None]

        inputs = token_inputs(self.actor.model, tokens[None], past.clamp(min=0)[None]) | attention_inputs(attend)
        logits = self.actor.logits(self.actor.states(**inputs)[0])
        seen = None if self._seen is None or config.repetition_penalty == 1 else self._seen[:size]
        drawn, log_probs = choose(logits, keys, positions, seen, config)
        self._drawn[:, :, :size].index_copy_(0, self._steps, torch.stack([drawn.double(), log_probs.double()])[None])
        ended = (past < 0) | (past + 2 >= limits) | (stops == drawn).any(dim=0)
        past.copy_(torch.where(ended, -1, past + 1))
        tokens.copy_(drawn.clamp(min=0))
        positions.add_(1)
        self._steps.add_(1)
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        return logits

    def _load(self, rows: list[Row], pages: Sequence[list[int]], size: int) -> None:
        state = np.full((size, len(self._state)), -1)
        table = np.zeros((size, max(map(len, pages))), np.int32)
        state[:, 0] = 0
        for slot, (row, held) in enumerate(zip(rows, pages, strict=True)):
            values = [row.ids[-1], len(row.ids) - 1, row.limit, row.request.key, row.position]
            values += list(row.request.stop_token_ids)[:_STOP_TOKENS]
            state[slot, : len(values)], table[slot, : len(held)] = values, held
        if table.shape[1] > self._table.shape[1]:  # a row is longer than the model was made for
            self._table = self._table.new_zeros(len(self._table), 2 * table.shape[1])
            self.graphs.clear()
        self._state[:, :size] = to_device(state.T, self._state.device)
        self._table[:size, : table.shape[1]] = to_device(table, self._table.device)
        self._steps.zero_()

    def _load_seen(self, rows: list[Row]) -> None:
        """A row that ran in the last burst brings its mask along. Reading all its ids again would take too long."""
        device = self._state.device
        if self._seen is None:
            self._seen = torch.zeros(BUCKETS[-1], self.actor.vocab_size, dtype=torch.bool, device=device)
        self._seen[: len(rows)] = self._seen[to_device([self._slots.get(row, 0) for row in rows], device)]
        for slot, row in enumerate(rows):
            if row not in self._slots or not row.log_probs:
                self._seen[slot].zero_().index_fill_(0, to_device(row.ids, device), True)
        self._slots = {row: slot for slot, row in enumerate(rows)}


def _place_of(actor: Actor) -> tuple[torch.device, torch.dtype]:
    return actor.device, actor.model.dtype
