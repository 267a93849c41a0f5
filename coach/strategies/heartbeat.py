"""A heartbeat that tells a slow rank from a dead one.

A collective's timeout cannot: it would end a run whose reward or callback needs longer on one rank. So ranks exchange
objects in a process group without a timeout, and a thread on each watches the others through the rendezvous store.
"""

import atexit
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Literal

import torch.distributed as dist

from coach import watchdog
from coach.errors import CoachError
from coach.strategies.network import choose_gloo_interface

log = logging.getLogger(__name__)

FAILURE_SECONDS = 10.0
"""How long a rank with an error waits to learn whether all have one."""

NO_TIMEOUT = timedelta(days=365)

_BEAT_SECONDS, _POLL_SECONDS = 0.5, 10.0

State = Literal["computing", "working", "waiting"]
"""A rank is `working` on a local task that may take any time, `waiting` for the others, or else `computing`."""


class LostRank(CoachError):
    """Another rank failed, was killed, or has stopped answering."""


def own_keys(store: dist.Store) -> dist.Store:
    """coach's part of `store`, without what ranks left there before torchrun restarted them."""
    return dist.PrefixStore(f"coach/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", store)


class Heartbeat:
    """One for each process of several. Building it is a collective call."""

    def __init__(self, timeout: float) -> None:
        self.timeout, self.default_group = timeout, dist.group.WORLD
        self.rescue: Callable[[LostRank], None] | None = None
        """Set during a run. A collective cannot be interrupted, so a timeout calls this and then ends the process."""
        self._rank, self._size = dist.get_rank(), dist.get_world_size()
        self._store = own_keys(dist.distributed_c10d._get_default_store())
        self._state: State = "computing"
        self._transitions, self._failures, self._beats = 0, 0, 0
        self._silent_seconds = [0.0] * self._size
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._beat()
        choose_gloo_interface(self._store, self._rank, self._size)  # a script may have made the default group
        self.group = dist.new_group(backend="gloo", timeout=NO_TIMEOUT)
        self._thread = threading.Thread(target=self._watch, name="coach-heartbeat", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # a thread that is inside the store as Python ends would abort the process

    def close(self) -> None:
        """End the thread."""
        self._closing.set()
        self._thread.join(_POLL_SECONDS)

    @contextmanager
    def doing(self, state: State) -> Iterator[None]:
        """Show the other ranks that this one is in `state`."""
        previous, self._state, self._transitions = self._state, state, self._transitions + 1
        try:
            yield
        finally:
            with self._lock:
                self._state, self._transitions = previous, self._transitions + 1

    def all_failed(self) -> bool:
        """Call it after an error. If all ranks do, none is inside a collective, and they can go on together."""
        self._failures += 1
        key, deadline = f"failure/{self._failures}", time.monotonic() + FAILURE_SECONDS
        with suppress(dist.DistError):  # the rank that held the store has died
            arrived = self._store.add(key, 1)
            while arrived < self._size and time.monotonic() < deadline:
                time.sleep(0.02)
                arrived = self._store.add(key, 0)
            # The first verdict holds for all, or a rank might stay for one that has just given up.
            return self._store.compare_set(f"{key}/verdict", "", str(arrived == self._size)) == b"True"
        return False

    def timed_out(self, ranks: list[int] | None = None) -> LostRank:
        """The error for a wait that has passed `timeout`."""
        awaited = _rank_names(ranks or [rank for rank, seconds in enumerate(self._silent_seconds) if seconds])
        time_limit = watchdog.duration(self.timeout)
        problem = f"rank {self._rank} gives up waiting for {awaited} after {time_limit}"
        return LostRank(f"{problem}. If that was only slow, raise timeout")

    def _beat(self) -> None:
        self._beats += 1
        self._store.set(f"rank/{self._rank}", f"{self._beats} {'working' if watchdog.is_at_work() else self._state}")

    def _poll(self) -> tuple[float, list[str] | None]:
        """Beat for a while. Gives the seconds that count, and each rank's beat and state if the store answers."""
        beats = max(3, round(min(_POLL_SECONDS, self.timeout / 4, watchdog.REMINDER_SECONDS / 4) / _BEAT_SECONDS))
        started, seconds = time.monotonic(), beats * _BEAT_SECONDS  # not by the clock: a job may be suspended
        try:
            for _ in range(beats):
                if self._closing.wait(_BEAT_SECONDS):
                    return 0, None
                self._beat()
            reports = self._store.multi_get([f"rank/{rank}" for rank in range(self._size)])
            return seconds, [report.decode() for report in reports]
        except dist.DistError:
            return time.monotonic() - started, None

    def _watch(self) -> None:
        reports, transitions = ["0 computing"] * self._size, -1
        waited = idle = reported_at = 0.0  # seconds since this rank's last change of state
        while not self._closing.is_set():
            seconds, latest = self._poll()
            previous, reports = reports, latest or reports
            self._silent_seconds = [
                silent + seconds if reports[rank] == previous[rank] and rank != self._rank else 0.0
                for rank, silent in enumerate(self._silent_seconds)
            ]
            states = [
                "silent" if silent else reports[rank].split()[1] for rank, silent in enumerate(self._silent_seconds)
            ]
            if transitions != self._transitions:
                transitions, waited, idle, reported_at = self._transitions, 0.0, 0.0, 0.0
                continue
            waited, idle = waited + seconds, 0.0 if "working" in states else idle + seconds
            awaited = [rank for rank, state in enumerate(states) if state == "silent"]
            if self._state == "waiting":
                awaited = awaited or [rank for rank, state in enumerate(states) if state != "waiting"]
                if max(idle, *self._silent_seconds) >= self.timeout:
                    self._give_up(transitions, self.timed_out(awaited))
            elif not (self.rescue and self._state == "computing"):
                continue
            if awaited and waited - reported_at >= watchdog.REMINDER_SECONDS:
                reported_at = waited
                if states[self._rank] not in states[: self._rank]:  # only the first of the waiting ranks logs
                    why = "does not answer" if "silent" in states else "is still at work"
                    so_far = watchdog.duration(waited)
                    log.error("rank %d has waited %s for %s, which %s", self._rank, so_far, _rank_names(awaited), why)

    def _give_up(self, transitions: int, error: LostRank) -> None:
        with self._lock:  # the main thread stays where it is, even if the other rank wakes up now
            if transitions == self._transitions:
                try:
                    if self.rescue:
                        self.rescue(error)
                    print(f"coach: error: {error}", file=sys.stderr, flush=True)
                finally:
                    os._exit(1)


def _rank_names(ranks: list[int]) -> str:
    return f"rank {' and '.join(map(str, ranks[:8]))}{' and others' * (len(ranks) > 8)}" if ranks else "another rank"
