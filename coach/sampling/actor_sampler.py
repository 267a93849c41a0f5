"""coach's own sampler: continuous batching on the weights that are being trained, in the training processes."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import numpy as np
import torch
from transformers import PreTrainedTokenizerBase

from coach.config.rollouts import SamplingConfig
from coach.data import Tokens
from coach.data.groups import shared_length
from coach.errors import CoachError
from coach.models import Actor, prepacking
from coach.models.sizes import cache_values
from coach.sampling.padded import PaddedDecoder
from coach.sampling.paged import PagedDecoder, page_tokens
from coach.sampling.rows import BURST, Decoder, Drawn, Row
from coach.sampling.sampler import Request, Response, Sampler
from coach.sampling.step import DecodingStep
from coach.strategies.hardware import free_gpu_bytes, host_bytes
from coach.strategies.prepared import PreparedModel, dtype_of

CPU_CACHE_TOKENS = 32768
"""A CPU decodes no faster with more. Padded rows get no more either, since they are all prefilled in one pass."""


def default_cache_tokens(actor: Actor | PreparedModel, taken: int = 0) -> int:
    """Where no trainer has chosen: what half of a GPU's free memory holds, once `taken` more bytes are in use."""
    if actor.device.type == "cpu" or not actor.packs:
        return CPU_CACHE_TOKENS
    return max(1024, (free_gpu_bytes() - taken) // 2 // (cache_values(actor.model) * dtype_of(actor).itemsize))


def tokens_at_once(device: torch.device) -> int:
    """Reading a token costs a CPU nothing, so there no row runs past its end."""
    return 1 if device.type == "cpu" else BURST


def _has_room_to_prepack(actor: Actor) -> bool:
    on_cpu, weights = actor.device.type == "cpu", actor.parameters()
    return on_cpu and sum(weight.nbytes for weight in weights) <= prepacking.HOST_SHARE * host_bytes()


class ActorSampler(Sampler):
    """Draws a token at a time for all rows that have room in the cache. A row's tokens do not depend on the others."""

    exact = True
    _decoder: Decoder

    def __init__(
        self, actor: Actor | PreparedModel, tokenizer: PreTrainedTokenizerBase | None = None, *, pooled: bool = False
    ) -> None:
        """Only one that is `pooled` over a tensor axis decodes on this rank's slices. Others gather the whole actor."""
        self._pooled = pooled
        self._model, self._tokenizer, self._version = actor, tokenizer, 0
        self._may_complete = cache(self._may_complete_stop_string)
        self.step: DecodingStep | None = None
        """That of a model that packs. It is kept between rounds, with its CUDA graphs."""

    def update_weights(self, actor: PreparedModel, version: int) -> None:
        self._version = version  # it reads the live weights

    @contextmanager
    def sampling(self, config: SamplingConfig, multi_turn: bool = False) -> Iterator[None]:
        """Gathers the weights once, and frees them and the cache at the end."""
        model = self._model
        self.config, self._multi_turn, self.running = config, multi_turn, 0
        whole = not self._pooled
        with model.engine.gathered(whole) if isinstance(model, PreparedModel) else nullcontext(model.eval()) as actor:
            self._device, self._rows = actor.device, dict[int, Row]()
            budget = config.cache_tokens or default_cache_tokens(actor)
            if isinstance(model, PreparedModel) and actor.vocabulary:  # these ranks must run the same rows
                budget = min(model.engine.world.all_gather(budget))
            self._decoder = self._make_decoder(actor, budget)
            try:
                with prepacking.prepacked(actor) if _has_room_to_prepack(actor) else nullcontext():
                    yield
            finally:
                del self._decoder, self._rows
                if self.step:
                    self.step.cache.resize(0)

    @torch.no_grad()
    def _make_decoder(self, actor: Actor, budget: int) -> Decoder:
        if not actor.packs:
            return PaddedDecoder(actor, budget, self.config)
        if not (self.step and self.step.serves(actor, page_tokens(budget))):
            self.step = DecodingStep(actor, page_tokens(budget))
        self.step.begin()
        return PagedDecoder(self.step, budget, self.config)

    def submit(self, request: Request) -> None:
        """A later turn keeps what it can of the cache of the last."""
        ids, row = list(request.prompt), self._rows.setdefault(request.id, Row(request))
        unchanged = len(row.ids) if ids[: len(row.ids)] == row.ids else shared_length(row.ids, ids)
        row.request, row.ids, row.log_probs = request, ids, []
        self._decoder.add(row, unchanged)

    def release(self, id: int) -> None:
        if row := self._rows.pop(id, None):
            self._decoder.drop(row)

    @torch.no_grad()
    def collect(self) -> list[Response]:
        """One decoding step, or on an accelerator a burst of them."""
        draws = self._decoder.decode(tokens_at_once(self._device))
        responses = [response for row, drawn in draws if (response := self._add(row, drawn))]
        self.running = len(draws) - len(responses)
        return responses

    def _add(self, row: Row, drawn: Drawn) -> Response | None:
        """Append the tokens up to the response's end. Gives the response if that came."""
        request, room = row.request, row.limit - len(row.ids)
        ids, finished = drawn.ids[:room], False
        if request.stop_strings or not set(ids).isdisjoint(request.stop_token_ids):
            end = next((end for end in range(1, len(ids) + 1) if ids[end - 1] < 0 or self._stops(row, ids[:end])), None)
            ids, finished = ids[:end], end is not None
        if -1 in ids:
            raise CoachError("the model's logits are not finite: lower the learning rate, or use bf16 or fp32")
        row.ids += ids
        row.log_probs += drawn.log_probs[: len(ids)]
        if not finished and len(ids) < room:
            return None
        self._decoder.pause(row)
        if not self._multi_turn:
            self.release(request.id)
        return Response(request.id, Tokens(row.response), np.array(row.log_probs, np.float32), finished, self._version)

    def _stops(self, row: Row, new: list[int]) -> bool:
        """Whether the last of the row's `new` tokens is a stop token, or completes a stop string."""
        stop_strings = row.request.stop_strings
        if new[-1] in row.request.stop_token_ids:
            return True
        if not stop_strings or not self._may_complete(new[-1], stop_strings):
            return False
        # A token has at least one byte. One more keeps a leading space, which some tokenizers drop at the start.
        span = max(len(stop.encode()) for stop in stop_strings) + 1
        tail = self._decode((row.ids[max(row.start, len(row.ids) - span) :] + new)[-span:])
        return any(stop in tail for stop in stop_strings)

    def _may_complete_stop_string(self, token: int, stop_strings: tuple[str, ...]) -> bool:
        """Decoding at every token is slow. Alone, a token may lose a space or be a part of a character."""
        text = self._decode([token])
        return any(stop[-1] in text or stop[-1] == " " or not stop[-1].isascii() for stop in stop_strings)

    def _decode(self, ids: list[int]) -> str:
        if self._tokenizer is None:
            raise CoachError("stop_strings need a tokenizer that can decode")
        return self._tokenizer.decode(ids)
