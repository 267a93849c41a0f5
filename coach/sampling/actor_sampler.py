"""coach's own sampler: continuous batching on the weights that are being trained, in the training processes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from coach.config.rollouts import SamplingConfig
from coach.data import Tokens
from coach.data.groups import shared_length
from coach.errors import CoachError
from coach.models import Actor, fusions
from coach.models.transfer import to_device
from coach.sampling.draw import choose
from coach.sampling.padded import PaddedDecoder
from coach.sampling.paged import PagedDecoder
from coach.sampling.rows import Decoder, Row
from coach.sampling.sampler import Request, Response, Sampler
from coach.strategies.prepared import PreparedModel

BURST = 8
"""An accelerator draws so many tokens a row before the host reads them. Those after a row's end are thrown away."""

LOOKAHEAD, TURN_LOOKAHEAD = 256, 128
"""The cache keeps so many tokens free for a response, and for an episode's turn. Most end long before their limit."""


def tokens_at_once(device: torch.device) -> int:
    """Reading a token costs a CPU nothing, so there no row runs past its end."""
    return 1 if device.type == "cpu" else BURST


class ActorSampler(Sampler):
    """Draws a token at a time for all rows that have room in the cache. A row's tokens do not depend on the others."""

    _actor: Actor
    _decoder: Decoder

    def __init__(self, actor: Actor | PreparedModel, tokenizer: PreTrainedTokenizerBase | None = None) -> None:
        self._model, self._tokenizer, self._version = actor, tokenizer, 0
        self._may_complete = cache(self._may_complete_stop_string)

    def update_weights(self, actor: PreparedModel, version: int) -> None:
        self._version = version  # it reads the live weights

    @contextmanager
    def sampling(self, config: SamplingConfig, multi_turn: bool = False) -> Iterator[None]:
        """Gathers the weights once, and frees them and the cache at the end."""
        model, budget = self._model, config.cache_tokens or 32768
        self.config, self._multi_turn, self.running = config, multi_turn, 0
        with model.engine.gathered() if isinstance(model, PreparedModel) else nullcontext(model.eval()) as actor:
            lookahead = TURN_LOOKAHEAD if multi_turn else LOOKAHEAD
            self._decoder = PagedDecoder(actor, budget, lookahead) if actor.packs else PaddedDecoder(actor, budget)
            self._actor, self._rows, self._seen = actor, dict[int, Row](), dict[Row, Tensor]()
            try:
                with fusions.few_row_products(actor):
                    yield
            finally:
                del self._actor, self._decoder, self._rows, self._seen

    def submit(self, request: Request) -> None:
        """A later turn keeps what it can of the cache of the last."""
        ids, row = list(request.prompt), self._rows.setdefault(request.id, Row(request))
        unchanged = len(row.ids) if ids[: len(row.ids)] == row.ids else shared_length(row.ids, ids)
        row.request, row.ids, row.log_probs = request, ids, []
        self._decoder.add(row, unchanged)

    def release(self, id: int) -> None:
        if row := self._rows.pop(id, None):
            self._decoder.drop(row)

    def collect(self) -> list[Response]:
        """One forward pass, or on an accelerator a burst of them."""
        with torch.no_grad():
            rows, states = self._decoder.advance()
            burst = min([tokens_at_once(self._actor.device), *(row.limit - len(row.ids) for row in rows)])
            draws: list[Tensor] = []
            while states is not None:
                tokens, log_probs = self._draw(rows, states, len(draws))
                draws.append(torch.stack([tokens.double(), log_probs.double()], dim=1))  # so that one read gives both
                states = self._decoder.run_ahead(rows, tokens.clamp(min=0)) if len(draws) < burst else None
        by_row = torch.stack(draws, dim=1).tolist() if draws else []
        responses = [response for row, drawn in zip(rows, by_row, strict=True) if (response := self._add(row, drawn))]
        self.running = len(rows) - len(responses)
        return responses

    def _draw(self, rows: list[Row], states: Tensor, ahead: int) -> tuple[Tensor, Tensor]:
        """Each row's next token and its log-probability, after `ahead` tokens that the row has not been given yet."""
        logits = self._actor.logits(states)
        keys, positions = to_device([(row.request.key, row.position + ahead) for row in rows], logits.device).T
        if self.config.repetition_penalty == 1:
            return choose(logits, keys, positions, None, self.config)
        for row in rows:
            if row not in self._seen:
                unseen = torch.zeros_like(logits[0], dtype=torch.bool)
                self._seen[row] = unseen.index_fill_(0, to_device(row.ids, logits.device), True)
        seen = torch.stack([self._seen[row] for row in rows])
        tokens, log_probs = choose(logits, keys, positions, seen, self.config)
        self._seen.update(zip(rows, seen.scatter_(1, tokens.clamp(min=0)[:, None], True), strict=True))
        return tokens, log_probs

    def _add(self, row: Row, drawn: list[list[float]]) -> Response | None:
        """Append the tokens up to the response's end. Gives the response if that came."""
        for token, log_prob in drawn:
            if token < 0:
                raise CoachError("the model's logits are not finite: lower the learning rate, or use bf16 or fp32")
            row.ids.append(int(token))
            row.log_probs.append(log_prob)
            if (finished := self._stops(row)) or len(row.ids) >= row.limit:
                self._decoder.pause(row)
                self._seen.pop(row, None)
                if not self._multi_turn:
                    self.release(row.request.id)
                log_probs = np.array(row.log_probs, np.float32)
                return Response(row.request.id, Tokens(row.response), log_probs, finished, self._version)
        return None

    def _stops(self, row: Row) -> bool:
        """Whether the row's last token is a stop token, or completes a stop string."""
        stop_strings = row.request.stop_strings
        if row.ids[-1] in row.request.stop_token_ids:
            return True
        if not stop_strings or not self._may_complete(row.ids[-1], stop_strings):
            return False
        # A token has at least one byte. One more keeps a leading space, which some tokenizers drop at the start.
        span = max(len(stop.encode()) for stop in stop_strings) + 1
        tail = self._decode(row.ids[max(row.start, len(row.ids) - span) :])
        return any(stop in tail for stop in stop_strings)

    def _may_complete_stop_string(self, token: int, stop_strings: tuple[str, ...]) -> bool:
        """Decoding at every token is slow. Alone, a token may lose a space or be a part of a character."""
        text = self._decode([token])
        return any(stop[-1] in text or stop[-1] == " " or not stop[-1].isascii() for stop in stop_strings)

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            raise CoachError("stop_strings need a tokenizer that can decode")
        return self._tokenizer.decode(ids)
