"""A sampler for ranks that run one model together, and so must all make the same calls in the same order."""

from contextlib import AbstractContextManager
from dataclasses import replace

from coach.config.rollouts import SamplingConfig
from coach.sampling.sampler import Request, Response, Sampler
from coach.strategies import signals
from coach.strategies.prepared import PreparedModel
from coach.strategies.world import Subgroup


class PooledSampler(Sampler):
    """Before each `collect` the ranks of `group` exchange their requests, and each gives `sampler` all of them."""

    def __init__(self, sampler: Sampler, group: Subgroup) -> None:
        self.sampler, self._group = sampler, group
        self.truncates_log_probs, self.exact = sampler.truncates_log_probs, sampler.exact

    def update_weights(self, actor: PreparedModel, version: int) -> None:
        self.sampler.update_weights(actor, version)

    def sampling(self, config: SamplingConfig, multi_turn: bool = False) -> AbstractContextManager[object]:
        self._outbox, self._open, self.running = list[Request | int](), 0, 0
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
        outbox, self._outbox = self._outbox, []
        outboxes, finished = zip(*self._group.all_gather((outbox, done)), strict=True)
        if all(finished):
            return None
        for item in (item for outbox in outboxes for item in outbox):
            if isinstance(item, Request):
                self.sampler.submit(item)
                self._open += 1
            else:
                self.sampler.release(item)
        responses = self.sampler.collect() if self._open else []
        self._open -= len(responses)
        self.running = self.sampler.running // self._group.size
        return responses
