"""Runs checks in processes with time limits. A failure, a crash or a hang costs one check and its process."""

import importlib.util
import os
import shutil
import signal
import socket
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace
from multiprocessing.connection import wait
from pathlib import Path

import psutil

from tests.gpu.worker import serve

PART_SECONDS = 470
"""With the ending of its processes, a part takes at most eight minutes."""
ERROR_CHARACTERS = 4000


@dataclass(frozen=True)
class Check:
    name: str
    function: str
    """As module:name. It is called with a `Context` and `arguments`."""
    arguments: dict = field(default_factory=dict)
    seconds: float = 120
    needs: tuple = ()
    """The names of the checks that must pass first."""
    packages: tuple = ()
    gib: float = 0
    """The least memory of a GPU that it can run on."""
    ranks: int = 1
    on_cpu: bool = False
    alone: bool = False
    """Whether it is timed, and so has the machine to itself."""
    pool: str | None = None
    """Starting CUDA takes longer than most checks, so those of one pool take over each other's processes."""

    @property
    def kind(self):
        return self.pool, self.ranks, self.on_cpu


class Worker:
    """A process for each rank."""

    def __init__(self, check, processes, folder, gpu):
        self.kind, self._log = check.kind, Path(tempfile.mkdtemp(dir=folder), "log")
        self._log.touch()
        variables = {} if check.alone and gpu else {"OMP_NUM_THREADS": "1"}
        variables |= {"CUDA_VISIBLE_DEVICES": ""} if check.on_cpu or not gpu else {}
        if check.ranks > 1:
            variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
            variables |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(check.ranks))
        self._processes = {}
        for rank in range(check.ranks):
            own = dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)) if check.ranks > 1 else {}
            connection, other_end = processes.Pipe()
            self._processes[connection] = processes.Process(target=serve, args=(other_end, self._log, variables | own))
            self._processes[connection].start()
            other_end.close()

    def start(self, check, context, deadline):
        self.check, self.started, self.waiting = check, time.monotonic(), list(self._processes)
        self.deadline, self._offset = min(deadline, self.started + check.seconds), self._log.stat().st_size
        self.folder = tempfile.mkdtemp(dir=self._log.parent)
        for connection in self._processes:
            with suppress(OSError):  # `receive` reports a process that is gone
                connection.send((check.function, check.arguments, context, self.folder))

    def receive(self, entry):
        """Add what has arrived to the check's `entry`. Gives its status and error once it has ended."""
        for connection, process in self._processes.items():
            while connection in self.waiting and (connection.poll() or not process.is_alive()):
                try:
                    kind, content = connection.recv() if connection.poll() else (None, None)
                except (EOFError, OSError):
                    kind = None
                if kind is None:
                    process.join(5)
                    return "crashed", f"{self.output()}\nthe process ended with the status {process.exitcode}"
                if kind == "figures":
                    entry["figures"] |= content
                elif kind == "warning":
                    entry["warnings"] = list(dict.fromkeys([*entry.get("warnings", []), content]))
                elif content[0] != "passed":
                    return content
                else:
                    self.waiting.remove(connection)
        if not self.waiting:
            return "passed", None
        if time.monotonic() < self.deadline:
            return None
        for process in self._processes.values():
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGUSR1)  # it prints where its threads are
        time.sleep(0.2)
        return "timed out", f"{self.output()}\nstill running after {time.monotonic() - self.started:.0f} s"

    def output(self):
        return self._log.read_bytes()[self._offset :].decode(errors="replace")

    def kill(self):
        """With all that it has started. torchrun puts its ranks into sessions of their own."""
        for process in self._processes.values():
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children(recursive=True) if process.is_alive() else ():
                    with suppress(psutil.NoSuchProcess):
                        child.kill()
            process.kill()

    def join(self):
        """Until its memory on the GPU is free."""
        for connection, process in self._processes.items():
            process.join(10)
            connection.close()


class Runner:
    """`processes` is a context of multiprocessing, and `jobs` the most processes that run checks at once."""

    def __init__(self, results, context, processes, jobs):
        self._results, self._context, self._processes, self._jobs = results, context, processes, jobs
        self._busy, self._idle, self._killed = [], [], []

    def run(self, part, checks, seconds=PART_SECONDS):
        """Start `checks` in their order, each once those that it needs have ended."""
        deadline, pending = time.monotonic() + seconds, list(checks)
        self._results.expect(part, checks)
        try:
            while pending or self._busy:
                pending = [check for check in pending if not self._take_up(check, deadline)]
                if self._busy:
                    wait([connection for worker in self._busy for connection in worker.waiting], timeout=0.2)
                    self._collect()
        finally:
            for worker in self._busy:
                self._results.end(worker.check, "not run", "the command was interrupted")
            self._close(self._busy + self._idle)
            self._busy = []

    def _take_up(self, check, deadline):
        """Start `check`, or record why it cannot run. False if it has to wait."""
        needed = {name: self._results.checks[name]["status"] for name in check.needs}
        if reason := self._reason_to_skip(check):
            self._results.end(check, "skipped", reason)
        elif time.monotonic() > deadline:
            self._results.end(check, "not run", "its part ran out of time")
        elif {"waiting", "running"} & set(needed.values()) or not self._has_room(check):
            return False
        elif unmet := [name for name, status in needed.items() if status != "passed"]:
            status = "skipped" if needed[unmet[0]] == "skipped" else "not run"
            self._results.end(check, status, f"it needs {unmet[0]}, which did not pass")
        else:
            self._start(check, deadline)
        return True

    def _reason_to_skip(self, check):
        machine = self._results.machine
        if missing := [name for name in check.packages if importlib.util.find_spec(name) is None]:
            return f"{missing[0]} is not installed"
        if self._context.gpu and check.ranks > 1 and check.ranks > machine["gpus"]:
            return f"it needs {check.ranks} GPUs"
        if self._context.gpu and check.gib and check.gib > machine["gpu_gib"]:
            return f"it needs a GPU of {check.gib} GiB"
        return None

    def _has_room(self, check):
        running = [worker.check for worker in self._busy]
        shares = not any(other.alone for other in [check, *running])
        return not running or (shares and sum(other.ranks for other in [check, *running]) <= self._jobs)

    def _start(self, check, deadline):
        if check.alone:
            self._close(self._idle)
        if worker := next((worker for worker in self._idle if worker.kind == check.kind), None):
            self._idle.remove(worker)
        else:
            worker = Worker(check, self._processes, self._context.shared, self._context.gpu)
        context = replace(self._context, earlier=self._results.figures() if check.alone else {})
        worker.start(check, replace(context, gpu=False, compile=None) if check.on_cpu else context, deadline)
        self._busy.append(worker)
        self._results.checks[check.name]["status"] = "running"

    def _collect(self):
        for worker in list(self._busy):
            check, entry = worker.check, self._results.checks[worker.check.name]
            if not (outcome := worker.receive(entry)):
                continue
            status, error = outcome
            self._busy.remove(worker)
            if status == "failed" or (check.alone and status == "passed"):
                entry["output"] = worker.output()[-ERROR_CHARACTERS:]
            self._results.end(check, status, error and error[-ERROR_CHARACTERS:], time.monotonic() - worker.started)
            if status == "passed" and check.pool:
                self._idle.append(worker)
            else:  # after an error CUDA may be unusable
                worker.kill()
                self._killed.append(worker)
            shutil.rmtree(worker.folder, ignore_errors=True)
        self._results.write()

    def _close(self, workers):
        for worker in workers:
            worker.kill()
        for worker in workers + self._killed:
            worker.join()
        self._idle, self._killed = [], []


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
