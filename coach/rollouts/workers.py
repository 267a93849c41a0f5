"""Where a batch is drawn: in the ranks that learn, from threads of theirs on a remote sampler, or on sampler ranks.

Each learning rank gets futures for its consecutive share of the batch, so what follows is the same for all three.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from coach.errors import CoachError
from coach.experience import Sample, by_prompt
from coach.rewards.reward_set import EarlyResults
from coach.rollouts.responders import EpisodeResponder, Job, Responder
from coach.sampling import Sampler
from coach.sampling.sampler import share_of
from coach.strategies.prepared import PreparedModel
from coach.strategies.signals import abandonable
from coach.strategies.world import World
from coach.threads import DaemonExecutor, finished

Responders = Mapping[str, Responder | EpisodeResponder]
"""By the purpose of a job."""


class Drawn(NamedTuple):
    """Samples without scores, and the seconds for which the sampler had nothing to do before it drew them."""

    samples: list[Sample]
    idle_seconds: float = 0.0


class Share(NamedTuple):
    """A learning rank's part of a job."""

    drawn: Future[Drawn]
    results: Future[EarlyResults]
    """Of the rewards that are called before the batch is needed."""
    whole: list[Sample] | None = None
    """All ranks' samples, if this one has them."""


class Worker(Protocol):
    """Every learning rank calls every method."""

    def submit(self, job: Job) -> Share:
        """Have `job` drawn from the weights that the actor has now. They may change once this returns."""

    def close(self) -> None:
        """Give up what is in progress. It talks to no other learning rank."""


class LocalWorker:
    """Draws a job at once, on all ranks. With `ahead`, its rewards then begin in the background."""

    def __init__(
        self, actor: PreparedModel, sampler: Sampler, responders: Responders, world: World, ahead: bool
    ) -> None:
        self._actor, self._sampler, self._responders, self._world = actor, sampler, responders, world
        self._ahead, self._version, self._idle_since = ahead, -1, time.perf_counter()

    def submit(self, job: Job) -> Share:
        drawn = self.draw(job)
        return share_of_whole(drawn, job, self._responders[job.purpose] if self._ahead else None, self._world)

    def draw(self, job: Job) -> Drawn:
        """All of `job`, on the ranks of the responders."""
        self.update_weights(job.version)
        idle = time.perf_counter() - self._idle_since
        samples = self._responders[job.purpose].draw(job.prompts, job.purpose, job.first_draw)
        self._idle_since = time.perf_counter()
        if stale := {sample.version for sample in samples if sample.length} - {job.version}:
            raise CoachError(
                f"the sampler drew from the weights of step {min(stale)}, and not from those of step {job.version}: "
                "its responses must have the version that `update_weights` gave it"
            )
        return Drawn(samples, idle)

    def update_weights(self, version: int) -> None:
        """Give the sampler the actor's weights, unless it has them."""
        if version != self._version:
            self._sampler.update_weights(self._actor, version)
            self._version = version

    def close(self) -> None:
        self._version = -1
        self._sampler.close()


class ThreadWorker:
    """For a remote sampler: a thread on each rank draws its share, with responders of that rank alone.

    The sampler has one set of weights, so a job begins when the last is drawn.
    """

    def __init__(self, actor: PreparedModel, sampler: Sampler, responders: Responders, world: World) -> None:
        self._local = LocalWorker(actor, sampler, responders, world, ahead=False)
        self._responders, self._world, self._threads = responders, world, DaemonExecutor()
        self._last = finished(Drawn([]))

    def submit(self, job: Job) -> Share:
        with self._world.failing_together(), abandonable():
            self._last.result()
        self._local.update_weights(job.version)
        own, responder = job.part(self._world.rank, self._world.size), self._responders[job.purpose]
        self._last = drawn = self._threads.submit(self._local.draw, own)
        results = self._threads.submit(lambda: responder.call_ahead(drawn.result().samples, own).result())
        return Share(drawn, results)

    def close(self) -> None:
        self._local.close()
        self._threads.shutdown()
        self._last = finished(Drawn([]))


def share_of_whole(drawn: Drawn, job: Job, responder: Responder | EpisodeResponder | None, world: World) -> Share:
    """This rank's part of samples that every rank has. With `responder`, its rewards begin."""
    own = [sample for group in share_of(by_prompt(drawn.samples), world) for sample in group]
    results = responder.call_ahead(own, job.part(0, 1)) if responder else finished(EarlyResults())
    return Share(finished(drawn._replace(samples=own)), results, drawn.samples)


def joined(parts: Sequence[EarlyResults]) -> EarlyResults:
    """The results of consecutive shares, as those of the whole."""
    return {number: [one for part in parts for one in part.get(number, ())] for part in parts for number in part}
