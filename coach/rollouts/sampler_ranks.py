"""Ranks that only sample. Each follows the learners with a frozen copy of the actor, whose weights come through files.

A sampler rank takes its jobs in order, and waits for no other. Its share is fixed, so timing changes no token.
"""

import secrets
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file

from coach.errors import CoachError
from coach.rewards.reward_set import EarlyResults
from coach.rollouts.responders import Job, Limits, Responder
from coach.rollouts.workers import Drawn, LocalWorker, Responders, Share, joined
from coach.runs import files
from coach.sampling import Sampler
from coach.strategies import model_files, signals
from coach.strategies.heartbeat import LostRank
from coach.strategies.link import LEARNER, POLL_SECONDS, Link
from coach.strategies.prepared import PreparedModel
from coach.strategies.world import World
from coach.threads import finished


class Order(NamedTuple):
    """A sampler rank's share of a job."""

    number: int
    job: Job
    weights: list[Path]
    fingerprint: str
    """Of the weights that the actor started from. Only those that train are sent."""
    limits: Limits | None


class Reply(NamedTuple):
    """The samples of the order `number`, later its rewards' results, or an error. Without a number, that ends all."""

    number: int | None
    content: Drawn | EarlyResults | BaseException


class End(NamedTuple):
    """The learners are done, with the run's folder or with what ended it."""

    outcome: str | BaseException | None


@dataclass
class _OpenJob:
    weights: list[Path]
    share: Share = field(default_factory=lambda: Share(Future(), Future()))
    drawn: dict[int, Drawn] = field(default_factory=dict)
    results: dict[int, EarlyResults] = field(default_factory=dict)


class SamplerRanks:
    """The learners' worker. Their rank 0 talks to the sampler ranks, and its share is the whole job."""

    def __init__(self, actor: PreparedModel, responders: Responders, link: Link, world: World, parent: Path) -> None:
        self._actor, self._responders, self._link, self._world = actor, responders, link, world
        self._folder = files.staging_path(parent.absolute() / f"sampler-{secrets.token_hex(4)}")
        self._version, self._weights = -1, list[Path]()
        self._numbers, self._open = count(), dict[int, _OpenJob]()
        self._failure: BaseException | None = None
        self._closing = threading.Event()
        self._reader = threading.Thread(target=self._read, name="coach-sampler-ranks", daemon=True)

    def submit(self, job: Job) -> Share:
        if job.version != self._version:
            self._weights, self._version = self._write_weights(), job.version
        with self._world.failing_together():
            return Share(finished(Drawn([])), finished(EarlyResults())) if self._world.rank else self._order(job)

    def close(self) -> None:
        self._closing.set()
        if self._reader.is_alive():
            self._reader.join()
        if self._world.rank == 0:
            with suppress(OSError):  # over NFS, a sampler rank may have a file open. The next start removes it
                files.remove(self._folder)

    def _write_weights(self) -> list[Path]:
        actor, folder, paths = self._actor, self._folder / str(next(self._numbers)), list[Path]()
        trained = set(actor.engine.trained)
        for names in filter(None, (trained.intersection(part) for part in model_files.parts_of(actor))):
            paths.append(folder / f"{len(paths)}.safetensors")
            self._world.once(partial(model_files.write_tensors, paths[-1], model_files.working_state(actor, names)))
        return paths

    def _order(self, job: Job) -> Share:
        number, responder = next(self._numbers), self._responders[job.purpose]
        self._open[number] = opened = _OpenJob(self._weights)
        if self._failure:
            raise self._failure
        if not self._reader.ident:
            self._reader.start()
        limits = responder.limits if isinstance(responder, Responder) else None
        for rank in range(self._link.samplers):
            own = job.part(rank, self._link.samplers)
            self._link.send(rank, Order(number, own, self._weights, self._actor.engine.fingerprint, limits))
        needed = {other.weights[0].parent for other in (opened, *self._open.copy().values())}
        for folder in set(self._folder.iterdir()) - needed:
            files.remove(folder)
        return opened.share

    def _read(self) -> None:
        try:
            while not self._closing.wait(POLL_SECONDS):
                for rank in range(self._link.samplers):
                    for reply in self._link.poll(rank):
                        self._take(rank, reply)
        except BaseException as error:
            self._failure = error
            for opened in self._open.copy().values():
                _fail(opened.share, error)

    def _take(self, rank: int, reply: Reply) -> None:
        number, content, ranks = reply.number, reply.content, range(self._link.samplers)
        if isinstance(content, BaseException) and number is None:
            raise content
        if number is None or (opened := self._open.get(number)) is None:  # another rank's share has failed
            return
        if isinstance(content, BaseException):
            _fail(self._open.pop(number).share, content)
        elif isinstance(content, Drawn):
            opened.drawn[rank] = content
            if len(opened.drawn) == len(ranks):
                samples = [sample for rank in ranks for sample in opened.drawn[rank].samples]
                idle = sum(drawn.idle_seconds for drawn in opened.drawn.values()) / len(ranks)
                opened.share.drawn.set_result(Drawn(samples, idle))
        else:
            opened.results[rank] = content
            if len(opened.results) == len(ranks):
                self._open.pop(number).share.results.set_result(joined([opened.results[rank] for rank in ranks]))


def _fail(share: Share, error: BaseException) -> None:
    futures: list[Future[Any]] = [share.drawn, share.results]
    for future in (future for future in futures if not future.done()):
        future.set_exception(error)


class Follower:
    """What a sampler rank does. `world` has the ranks that share its sampler, and `responders` are its alone."""

    def __init__(
        self, actor: PreparedModel, fingerprint: str, sampler: Sampler, responders: Responders, link: Link, world: World
    ) -> None:
        self._actor, self._fingerprint, self._responders = actor, fingerprint, responders
        self._link, self._world = link, world
        self._worker, self._version = LocalWorker(actor, sampler, responders, world, ahead=False), -1

    def serve(self) -> End:
        """Take orders until the learners end. After a signal too, since they must first write their checkpoint."""
        messages = deque(self._link.wait(LEARNER))
        try:
            with signals.deferred():
                while True:
                    messages += self._link.poll(LEARNER) if messages else self._link.wait(LEARNER)
                    ends = self._world.all_gather(messages[-1] if isinstance(messages[-1], End) else None)
                    if end := next((end for end in ends if end is not None), None):
                        return end
                    self._reporting(order := messages.popleft(), partial(self._draw, order))
        finally:
            self._worker.close()
            for responder in self._responders.values():
                responder.close()

    def _draw(self, order: Order) -> None:
        job, responder = order.job, self._responders[order.job.purpose]
        self._world.each(signals.check)
        if order.fingerprint != self._fingerprint:
            raise CoachError("a sampler rank has loaded other weights than the ranks that learn: give all one pretrain")
        if job.version != self._version:
            self._version = -1
            for path in order.weights:
                with self._world.failing_together():
                    if not path.exists():
                        raise CoachError(f"a sampler rank cannot see {path}: give a sampler_dir that all hosts share")
                self._actor.load_state_dict(load_file(path), strict=False)
            self._version = job.version
        if isinstance(responder, Responder) and order.limits:
            responder.limits = order.limits
        self._reply(order, drawn := self._worker.draw(job))
        results = responder.call_ahead(drawn.samples, job, plain=True)
        results.add_done_callback(lambda _: self._reporting(order, lambda: self._reply(order, results.result())))

    def _reporting(self, order: Order, work: Callable[[], None]) -> None:
        """An error is the learners' to raise, once they need this batch."""
        try:
            work()
        except (Exception, signals.Interrupted, SystemExit) as error:
            self._reply(order, self._world.picklable(error, f"sampler rank {self._link.sampler_rank}"))

    def _reply(self, order: Order, content: Drawn | EarlyResults | BaseException) -> None:
        with suppress(LostRank):  # the next poll raises it
            self._link.send(LEARNER, Reply(order.number, content))
