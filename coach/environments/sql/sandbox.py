"""Runs SQL in worker processes, which all environments share."""

import atexit
import json
import os
import queue
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from coach.errors import CoachError

_WORKER = Path(__file__).with_name("worker.py")
# This many times the limit of memory is the most that a rank's queries take together.
_MAX_WORKERS = 4

_slots = threading.Semaphore(_MAX_WORKERS)
_idle: queue.SimpleQueue[subprocess.Popen[str]] = queue.SimpleQueue()


@dataclass(frozen=True)
class Limits:
    """What one block of SQL may take."""

    seconds: float
    megabytes: int


@dataclass(frozen=True)
class Result:
    """What a block of SQL gave."""

    text: str
    """The start of the rows as a Python list, or of the error."""
    rows: list[str] | None = None
    """A digest of each row, or None after an error."""


def run(database: Path, sql: str, limits: Limits, characters: int) -> Result:
    """The result of the last statement of `sql`, or the first error, in at most `characters`."""
    request = {"uri": database.as_uri(), "sql": sql, "characters": characters} | asdict(limits)
    with _slots:
        worker = _take_worker()
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps(request), file=worker.stdin, flush=True)
            if not (reply := worker.stdout.readline()).endswith("\n"):
                raise CoachError(f"the process that ran a query on {database} died: see whether memory ran out")
        except BaseException:
            # It may still owe a reply, which the next query would take for its own.
            _stop(worker)
            raise
        _idle.put(worker)
    return Result(**json.loads(reply))


def _take_worker() -> subprocess.Popen[str]:
    with suppress(queue.Empty):
        while (worker := _idle.get_nowait()).poll() is not None:
            _stop(worker)
        return worker
    # In its own session a worker outlives the Ctrl-C on which the trainer finishes its step.
    return subprocess.Popen(
        [sys.executable, "-I", "-S", _WORKER],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | {"TZ": "UTC"},
        start_new_session=True,
    )


def _stop(worker: subprocess.Popen[str]) -> None:
    with suppress(BrokenPipeError), worker:
        worker.kill()


@atexit.register
def _stop_idle() -> None:
    while not _idle.empty():
        _stop(_idle.get())
