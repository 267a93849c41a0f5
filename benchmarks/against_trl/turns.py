"""Each side is a process that takes a step only when it is told to, so that the sides alternate."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
ALLOCATOR = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1"
PROFILE_ROWS = 30


class Turn:
    """In a side's process. Whatever its library prints goes to standard error."""

    def __init__(self) -> None:
        self._reports, self._started = os.fdopen(os.dup(1), "w"), time.perf_counter()
        self._profiler: Any = None
        os.dup2(2, 1)

    def done(self, **figures: Any) -> None:
        """Report the loading or step that has just ended, and wait for a turn. The process ends when there is none."""
        figures["seconds"] = time.perf_counter() - self._started
        figures["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self._profiler:
            self._profiler.stop()
            figures["profile"] = self._profiler.key_averages().table("self_cpu_time_total", PROFILE_ROWS)
            self._profiler = None
        print(json.dumps(figures), file=self._reports, flush=True)
        if not (order := sys.stdin.readline()):
            os._exit(0)  # a trainer would go on to save its model
        if order == "profile\n":
            from torch.profiler import profile  # the process that gives the turns has no need of torch

            self._profiler = profile()
            self._profiler.start()
        self._started = time.perf_counter()


class Side:
    """The process of `module`, which gets `settings` as JSON. It has loaded its models when this returns."""

    def __init__(self, module: str, settings: Mapping[str, Any], paths: Sequence[Path] = ()) -> None:
        path = os.pathsep.join(map(str, [*paths, ROOT]))
        env = os.environ | {"GLIBC_TUNABLES": ALLOCATOR, "PYTHONPATH": path, "CUDA_VISIBLE_DEVICES": ""}
        command, pipe = [sys.executable, "-m", module, json.dumps(settings)], subprocess.PIPE
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115 (`close` closes it)
        self._process = subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, stderr=self._log, bufsize=0)
        self.loading = self._ask(b"")["seconds"]
        self.steps: list[dict[str, float]] = []

    def step(self) -> None:
        """Let it take one step."""
        self.steps.append(self._ask(b"step\n"))

    def profile(self) -> str:
        """The operators that take longest in a further step, which is not among `steps`."""
        return self._ask(b"profile\n")["profile"]

    def close(self) -> None:
        """End the process."""
        self._process.communicate()
        self._log.close()

    def _ask(self, order: bytes) -> dict[str, Any]:
        assert self._process.stdin
        assert self._process.stdout
        self._process.stdin.write(order)
        if not (line := self._process.stdout.readline()):
            self._log.seek(0)
            sys.exit(f"{self._log.read()[-4000:]}\na side ended with the status {self._process.wait()}")
        return json.loads(line)
