"""What a trainer needs of a sampler, and how the ranks share out its requests."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

from coach.config.rollouts import SamplingConfig
from coach.errors import CoachError
from coach.strategies.prepared import PreparedModel
from coach.strategies.signals import abandonable
from coach.strategies.world import World

T = TypeVar("T")


@dataclass(frozen=True)
class Request:
    """One response to draw."""

    id: int
    """Names it within a `Sampler.sampling` block. The turns of an episode share one."""
    prompt: Sequence[int]
    key: int
    """The seed of its randomness. Its tokens should depend on this and not on the other requests."""
    max_new_tokens: int
    stop_token_ids: Collection[int] = ()
    stop_strings: tuple[str, ...] = ()
    position: int = 0
    """The tokens that earlier turns drew with this key."""


@dataclass(frozen=True)
class Response:
    """The answer to the request `id`."""

    id: int
    ids: Sequence[int]
    """As sampled, with the token that ended them."""
    log_probs: Sequence[float] | np.ndarray = field(compare=False)
    """Of each token, at the sampling temperature and before top-k, top-p and the repetition penalty."""
    finished: bool
    """False if it ran into its limit."""
    version: int
    """That of the weights which drew it."""

    def __post_init__(self) -> None:
        if not 0 < len(self.ids) == len(self.log_probs):
            raise CoachError(
                f"a response needs at least one token and a log-probability for each, not {len(self.ids)} ids and "
                f"{len(self.log_probs)} log_probs"
            )


class Sampler(ABC):
    """Draws responses. Each rank has one, and submits its share of a batch to it."""

    running = 0
    """How many requests it is decoding. Episodes wait for their environments only once this is low."""

    exact = False
    """Whether it computes what the trainer does, up to rounding. Otherwise learning corrects for the difference."""

    truncates_log_probs = False
    """Whether its log-probabilities are those after top-k and top-p, and not those before."""

    remote = False
    """Whether other processes do its work. With a lag, a thread then enters `sampling` while the ranks learn."""

    @abstractmethod
    def update_weights(self, actor: PreparedModel, version: int) -> None:
        """Sample from the weights that `actor` has now. `version` is the number of steps that they have taken.

        Every rank calls it, so it may call `actor.state_dict()`.
        """

    def sampling(self, config: SamplingConfig, multi_turn: bool = False) -> AbstractContextManager[object]:
        """Every rank enters this around a batch's requests. `config` has their temperature, top-k and so on.

        With `multi_turn`, a request may go on from an earlier one with the same id, until that id is released.
        """
        self.config = config
        return nullcontext()

    @abstractmethod
    def submit(self, request: Request) -> None:
        """Queue `request`, without waiting for it."""

    @abstractmethod
    def collect(self) -> list[Response]:
        """Work or wait for a while, and give the responses that have ended since the last call, in any order."""

    def release(self, id: int) -> None:  # noqa: B027 (few samplers keep anything between turns)
        """The episode with this id has ended."""

    def finish(self) -> None:  # noqa: B027
        """This rank wants no more responses in this block. It may still be needed for the other ranks'."""

    def close(self) -> None:  # noqa: B027
        """Free what it holds, at the end of a run. It may be used again afterwards."""


@contextmanager
def sampling_share(sampler: Sampler, config: SamplingConfig, world: World, multi_turn: bool = False) -> Iterator[None]:
    """Around a rank's share of a batch. A signal gives the share up, and an error on one rank is raised on all."""
    with sampler.sampling(config, multi_turn), world.failing_together():
        try:
            with abandonable():
                yield
        finally:
            sampler.finish()


def sample(sampler: Sampler, requests: Sequence[Request], config: SamplingConfig, world: World) -> list[Response]:
    """A response to each request. Every rank calls it with the same requests, and gets all responses."""
    # Neighbours share a prompt or have one of about the same length.
    share = share_of(sorted(requests, key=lambda request: (len(request.prompt), tuple(request.prompt))), world)
    responses: list[Response] = []
    with sampling_share(sampler, config, world):
        for request in share:
            sampler.submit(request)
        while len(responses) < len(share):
            responses += sampler.collect()
        if sorted(response.id for response in responses) != sorted(request.id for request in share):
            raise CoachError("the sampler must give one response for each request, with that request's id")
    by_id = {response.id: response for part in world.all_gather(responses) for response in part}
    return [by_id[request.id] for request in requests]


def share_of(items: Sequence[T], world: World) -> Sequence[T]:
    """This rank's consecutive part of `items`."""
    rank, size = world.rank, world.size
    return items[len(items) * rank // size : len(items) * (rank + 1) // size]
