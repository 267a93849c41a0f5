"""A sampler for ranks that run one model together, and so must all make the same calls in the same order."""

import logging
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from coach.config.rollouts import SamplingConfig
from coach.errors import CoachError
from coach.sampling.sampler import Request, Response, Sampler
from coach.strategies import signals
from coach.strategies.prepared import PreparedModel
from coach.strategies.world import World

log = logging.getLogger(__name__)


class PooledSampler(Sampler):
    """Before each `collect` `size` neighbouring ranks exchange their requests, and each gives `sampler` all of them."""

    def __init__(self, sampler: Sampler, world: World, size: int) -> None:
        self.sampler, self._world, self._group = sampler, world, world.subgroup(size)
        self.truncates_log_probs, self.exact = sampler.truncates_log_probs, sampler.exact

    def update_weights(self, actor: PreparedModel, version: int) -> None:
        self.sampler.update_weights(actor, version)

    def sampling(self, config: SamplingConfig, multi_turn: bool = False) -> AbstractContextManager[object]:
        self._outbox, self._open, self.running, self._failed = list[Request | int](), 0, 0, False
        return self.sampler.sampling(config, multi_turn)

    def submit(self, request: Request) -> None:
        self._outbox.append(replace(request, id=self._pooled_id(request.id)))

    def release(self, id: int) -> None:
        self._outbox.append(self._pooled_id(id))

    def collect(self) -> list[Response]:
        size, rank = self._group.size, self._group.rank
        return [replace(one, id=one.id // size) for one in self._step(done=False) or () if one.id % size == rank]

    def finish(self) -> None:
        self._outbox.clear()
        while self._step(done=True) is not None:
            pass

    def close(self) -> None:
        self.sampler.close()

    def _pooled_id(self, id: int) -> int:
        return id * self._group.size + self._group.rank

    @signals.postponed()
    def _step(self, done: bool) -> list[Response] | None:
        """The responses of all ranks, or None once all are `done`."""
        if self._failed:
            return None
        outbox, self._outbox = self._outbox, []
        outboxes, finished = self._exchange((outbox, done))
        if all(finished):
            return None
        try:
            return self._work([item for outbox in outboxes for item in outbox])
        except Exception as error:
            if not isinstance(error, CoachError):  # the others may be waiting in a layer, until the timeout
                log.error("rank %d failed while sampling: %s: %s", self._world.rank, type(error).__name__, error)
            self._exchange(error)
            raise

    def _exchange(self, message: tuple[list[Request | int], bool] | Exception) -> list[tuple[Any, ...]]:
        """The others hear of an error at their next step, and then none makes another."""
        self._failed = isinstance(message, Exception)
        messages = self._group.all_gather(self._world.picklable(message) if isinstance(message, Exception) else message)
        if self._failed:
            return []
        if error := next((other for other in messages if isinstance(other, BaseException)), None):
            self._failed = True
            raise error
        return list(zip(*messages, strict=True))

    def _work(self, items: list[Request | int]) -> list[Response]:
        for item in items:
            if isinstance(item, Request):
                self.sampler.submit(item)
                self._open += 1
            else:
                self.sampler.release(item)
        responses = self.sampler.collect() if self._open else []
        self._open -= len(responses)
        self.running = self.sampler.running // self._group.size
        return responses
