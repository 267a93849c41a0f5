"""Drawing responses from the weights that are being trained, in the training processes."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from coach.config.rollouts import SamplingConfig
from coach.errors import CoachError
from coach.models import Actor, products
from coach.sampling.batch import Batch, Stops
from coach.sampling.rows import Row
from coach.strategies.prepared import PreparedModel
from coach.strategies.signals import abandonable
from coach.strategies.world import World

T = TypeVar("T")
R = TypeVar("R")

LOOKAHEAD = 256
"""The cache keeps so many tokens free for each response. Most end long before their limit."""


@dataclass(frozen=True)
class Request:
    """One response to draw. Its tokens depend on `key`, and not on the other requests."""

    prompt: tuple[int, ...]
    key: int
    max_new_tokens: int


@dataclass(frozen=True)
class Response:
    """The ids as sampled, with the token that ended them. `finished` is false if they ran into their limit."""

    ids: tuple[int, ...]
    finished: bool


class Sampler(Protocol):
    """What a trainer needs of a source of responses."""

    def sample(self, requests: Sequence[Request]) -> list[Response]:
        """A response to each request. Every rank calls it with the same requests, and gets them all."""


class ActorSampler:
    """Each rank gathers the actor's weights once and samples its share of the requests."""

    def __init__(
        self, actor: Any, config: SamplingConfig, world: World, stop_ids: Collection[int] = (), tokenizer: Any = None
    ) -> None:
        if config.stop_strings and not hasattr(tokenizer, "decode"):
            raise CoachError("stop_strings need a tokenizer that can decode")
        self._actor, self._config, self._world = actor, config, world
        self.stop_ids = actor.stop_ids | {*stop_ids, *config.stop_token_ids}
        self._stops = Stops(self.stop_ids, tokenizer)

    def sample(self, requests: Sequence[Request]) -> list[Response]:
        # Neighbours share a prompt or have one of about the same length.
        order = sorted(range(len(requests)), key=lambda i: (len(requests[i].prompt), requests[i].prompt))
        return self.share_out(requests, order, self._respond, LOOKAHEAD)

    def share_out(
        self,
        items: Sequence[T],
        order: Sequence[int],
        work: Callable[[Batch, list[T]], list[R]],
        lookahead: int | None = None,
    ) -> list[R]:
        """A result for each item. Each rank does `work` on a run of `order`, with a batch on the gathered weights."""
        start, end = (len(order) * rank // self._world.size for rank in (self._world.rank, self._world.rank + 1))

        @abandonable()
        def here(actor: Actor) -> list[R]:
            with products.in_layers(actor):
                return work(Batch(actor, self._config, self._stops, lookahead), [items[i] for i in order[start:end]])

        prepared = isinstance(self._actor, PreparedModel)
        with self._actor.engine.gathered() if prepared else nullcontext(self._actor.eval()) as actor:
            shares = self._world.each(lambda: here(actor))
        results = dict(zip(order, (result for share in shares for result in share), strict=True))
        return [results[i] for i in range(len(items))]

    def _respond(self, batch: Batch, requests: list[Request]) -> list[Response]:
        rows = [Row(request.key, tuple(self._config.stop_strings)) for request in requests]
        for row, request in zip(rows, requests, strict=True):
            batch.add(row, request.prompt, request.max_new_tokens)
        left = len(rows)
        while left:
            for row in batch.step():
                batch.drop(row)
                left -= 1
        return [Response(tuple(row.response), row.finished) for row in rows]
