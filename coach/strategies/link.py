"""Messages between the ranks that learn and those that only sample, through torchrun's store.

The two sides have process groups of their own, and make no collective call together. So neither has to wait for the
other in order to send, to write a checkpoint or to end.
"""

import pickle
import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch.distributed as dist

from coach import watchdog
from coach.strategies import signals
from coach.strategies.heartbeat import LostRank

LEARNER = -1
"""Stands for rank 0 of those that learn. The sampler ranks count from 0."""

POLL_SECONDS = 0.005
_BEAT_SECONDS = 0.5
_AFTER_SIGNAL_SECONDS = 15.0
_CHUNK_BYTES = 2**22
"""The store refuses values above 8 MiB."""


@dataclass(frozen=True)
class Split:
    """How the launched processes are divided. The last `samplers` only sample."""

    store: dist.Store
    samplers: int
    sampler_rank: int | None
    """This process's number among those, if it is one."""
    _links: Iterator[int] = field(default_factory=count)

    def new_link(self, timeout: float) -> "Link":
        """Every process asks for its links in the same order."""
        return Link(dist.PrefixStore(f"link/{next(self._links)}", self.store), self, timeout)


class Link:
    """Each message arrives once, and in order. Any thread may send."""

    def __init__(self, store: dist.Store, split: Split, timeout: float) -> None:
        self.samplers, self.sampler_rank = split.samplers, split.sampler_rank
        self._store, self._timeout = store, timeout
        self._own = LEARNER if split.sampler_rank is None else split.sampler_rank
        self._sent, self._received, self._sending = Counter[int](), Counter[int](), threading.Lock()
        self._beats: dict[int, tuple[int, float]] = {}
        """For each peer its last beat, and the seconds that it has been polled for since."""

    def send(self, peer: int, message: object) -> None:
        """It does not wait for `peer`."""
        content = pickle.dumps(message)
        chunks = [content[start : start + _CHUNK_BYTES] for start in range(0, len(content), _CHUNK_BYTES)]
        with self._sending, self._naming_lost_store():
            key = f"{self._own}/{peer}/{self._sent[peer]}"
            for number, chunk in enumerate(chunks):
                self._store.set(f"{key}/{number}", chunk)  # type: ignore[arg-type]
            self._store.set(key, str(len(chunks)))
            self._sent[peer] += 1

    def send_to_samplers(self, message: object) -> None:
        """The same to each."""
        for peer in range(self.samplers):
            self.send(peer, message)

    def poll(self, peer: int) -> list[Any]:
        """The messages that have come. Call it every `POLL_SECONDS`: it raises once `peer` is silent for too long."""
        messages = []
        with self._naming_lost_store():
            while self._store.check([key := f"{peer}/{self._own}/{self._received[peer]}"]):
                chunks = [f"{key}/{number}" for number in range(int(self._store.get(key)))]
                messages.append(pickle.loads(b"".join(map(self._store.get, chunks))))
                for read in (key, *chunks):
                    self._store.delete_key(read)
                self._received[peer] += 1
            beat, (last, silent) = self._store.add(f"beat/{peer}", 0), self._beats.get(peer, (0, 0.0))
        silent = silent + POLL_SECONDS if beat == last and not messages else 0.0  # no clock: a job may be suspended
        self._beats[peer] = beat, silent
        if silent > (min(self._timeout, _AFTER_SIGNAL_SECONDS) if signals.received() else self._timeout):
            who = "the ranks that learn have" if peer == LEARNER else f"sampler rank {peer} has"
            raise LostRank(f"{who} not answered for {watchdog.duration(silent)}. If that was only slow, raise timeout")
        return messages

    def wait(self, peer: int) -> list[Any]:
        """At least one message."""
        while not (messages := self.poll(peer)):
            time.sleep(POLL_SECONDS)
        return messages

    @contextmanager
    def beating(self) -> Iterator[None]:
        """Within this the peers see that this process is alive."""

        def beat() -> None:
            with suppress(dist.DistError):
                while not ended.wait(_BEAT_SECONDS):
                    self._store.add(f"beat/{self._own}", 1)

        ended, thread = threading.Event(), threading.Thread(target=beat, name="coach-link", daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    @contextmanager
    def _naming_lost_store(self) -> Iterator[None]:
        try:
            yield
        except dist.DistError:
            raise LostRank("this rank stops because another rank failed or was killed") from None
