"""Says every five minutes what the process waits for, and kills it if a wait with a limit cannot be ended.

A thread logs the reminders. No thread runs while a user's code holds the GIL, so a small second process is told of
every wait too. It runs this file as a script, which is why the file imports only the standard library.
"""

import itertools
import json
import logging
import math
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

log = logging.getLogger(__name__)

REMINDER_SECONDS = 300.0

_GRACE_SECONDS = 60.0
"""The most time that the process gets, past a wait's limit, to end that wait by itself."""


class Wait:
    """A wait for `what`, such as "the reward accuracy", until `end` or the end of a `with` block, in any thread.

    Whoever gives a `limit` in seconds also enforces it, with an error. The process is killed only if that fails: if no
    wait begins or ends for a while longer than the limit.
    """

    def __init__(self, what: str, limit: float = math.inf) -> None:
        self.what, self.began, self._number = what, time.monotonic(), next(_numbers)
        _watchdog.start()
        _watchdog.waits[self._number] = self
        _watchdog.send("begin", self._number, what, limit, REMINDER_SECONDS)

    def end(self) -> None:
        """The wait is over."""
        if _watchdog.waits.pop(self._number, None):
            _watchdog.send("end", self._number)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.end()


class LocalWork(Wait):
    """A wait that involves no collective call and may take any time. The other ranks do not time out meanwhile."""


def is_at_work() -> bool:
    """Whether this process has `LocalWork` in progress."""
    return any(isinstance(wait, LocalWork) for wait in _watchdog.waits.copy().values())


def waiting_for() -> list[str]:
    """What this process waits for now, the longest wait first."""
    return [wait.what for wait in _watchdog.waits.copy().values()]


def set_kill_note(text: str) -> None:
    """What to print after the error if the process is killed, such as the command that resumes its run."""
    _watchdog.start()
    _watchdog.send("note", text)


def duration(seconds: float) -> str:
    """`seconds` in words, for a message."""
    return f"{seconds / 60:.0f} minutes" if seconds >= 120 else f"{seconds:.3g} seconds"


class _Watchdog:
    """The open waits of this process, the thread that logs them, and the pipe to the second process."""

    def __init__(self) -> None:
        self.waits: dict[int, Wait] = {}
        self.pipe: int | None = None
        self._starting = threading.Lock()

    def start(self) -> None:
        with self._starting:
            if self.pipe is not None:
                return
            reading, self.pipe = os.pipe()
            command = [sys.executable, "-I", "-S", __file__]
            streams = [(os.POSIX_SPAWN_DUP2, reading, 0), (os.POSIX_SPAWN_CLOSE, 1)]
            # It outlives the signals on which a trainer first writes a checkpoint, and ends when the pipe closes.
            blocked = (signal.SIGINT, signal.SIGTERM)
            os.posix_spawn(sys.executable, command, os.environ, file_actions=streams, setsigmask=blocked)
            os.close(reading)
            threading.Thread(target=self._remind, name="coach-watchdog", daemon=True).start()

    def send(self, *message: str | float) -> None:
        if self.pipe is not None:
            with suppress(BrokenPipeError):  # if someone killed that process, the thread still reminds
                os.write(self.pipe, json.dumps(message).encode() + b"\n")

    def _remind(self) -> None:
        reminded = -math.inf
        while True:
            time.sleep(min(1, REMINDER_SECONDS / 4))
            now, waits = time.monotonic(), list(self.waits.copy().values())
            if not waits:
                continue
            self.send("alive")
            if now - max(reminded, waits[0].began) >= REMINDER_SECONDS:
                names, reminded = _join_names(wait.what for wait in waits), now
                # This is logged as an error, since the commands show only rank 0's warnings.
                log.error("%sstill waiting for %s, after %s", _rank_prefix(), names, duration(now - waits[0].began))


def _join_names(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    return " and ".join(distinct[:3]) + (f" and {len(distinct) - 3} more" if len(distinct) > 3 else "")


def _rank_prefix() -> str:
    return f"rank {os.environ.get('RANK')} is " if os.environ.get("WORLD_SIZE", "1") != "1" else ""


def _reset_after_fork() -> None:
    """A process that a user's code forks has none of these waits, and must not keep the pipe open."""
    global _watchdog
    if _watchdog.pipe is not None:
        os.close(_watchdog.pipe)
    _watchdog = _Watchdog()


def _watch_parent() -> None:
    """The second process. It counts time in short ticks, so that the hours of a suspended job do not count."""
    parent, unread, note = os.getppid(), b"", ""
    waits: dict[int, tuple[str, float]] = {}
    silent, stalled, reminders, interval = 0.0, 0.0, 0, REMINDER_SECONDS
    while os.getppid() == parent:
        before = time.monotonic()
        readable = select.select([0], [], [], min(1, interval / 4))[0]
        tick = min(time.monotonic() - before, 2)
        silent, stalled = silent + tick, stalled + tick
        if readable:
            if not (read := os.read(0, 2**16)):
                return
            *lines, unread = (unread + read).split(b"\n")
            silent, reminders = 0, 0
            for message in map(json.loads, lines):
                match message:
                    case ["begin", number, what, limit, interval]:
                        waits[number], stalled = (what, limit), 0
                    case ["end", number]:
                        waits.pop(number, None)
                        stalled = 0
                    case ["note", note]:
                        pass
        if not waits or not stalled:
            continue
        names, limit = _join_names(what for what, _ in waits.values()), min(limit for _, limit in waits.values())
        if stalled > limit + min(_GRACE_SECONDS, limit + 2):
            problem = f"{names} completed nothing for {duration(stalled)} and cannot be interrupted"
            print(f"coach: error: {problem}, so the process is killed. {note}".strip(), file=sys.stderr, flush=True)
            os.kill(parent, signal.SIGKILL)
            return
        if silent >= (reminders + 1) * interval:
            reminders += 1
            cause = f"For {duration(silent)} a call has held the interpreter's lock, or the process was stopped"
            print(f"{_rank_prefix()}still waiting for {names}. {cause}", file=sys.stderr, flush=True)


_numbers, _watchdog = itertools.count(), _Watchdog()
os.register_at_fork(after_in_child=_reset_after_fork)

if __name__ == "__main__":
    _watch_parent()
