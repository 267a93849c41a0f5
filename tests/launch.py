"""Real torchrun processes on 127.0.0.1. One launch runs all the cases of a module.

A module of cases has `cases(folder, ...)`, which yields (name, function). Tests assert on what the functions return.
"""

import atexit
import hashlib
import importlib
import os
import subprocess
import sys
import traceback
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import psutil
import pytest
import torch
from filelock import FileLock

from coach.strategies.world import World
from tests import warm

ROOT = Path(__file__).parent.parent
NEWER_COLOSSALAI = Path(sys.prefix) / "colossalai-0.5.0"
# Only a hang should reach these limits: on a busy machine everything takes several times as long.
TIMEOUT, CASES_TIMEOUT = 300, 600
_SETTINGS = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def environment(colossalai="0.3.6", fresh=False, **more):
    """torchrun forks its ranks from a warm process, unless they are to be `fresh` or to have other `_SETTINGS`."""
    paths = [ROOT]
    if colossalai != "0.3.6":
        if not NEWER_COLOSSALAI.exists():
            pytest.skip("ColossalAI 0.5.0 is not installed; `make test` installs it")
        paths.append(NEWER_COLOSSALAI)
    own = {"PYTHONPATH": os.pathsep.join(map(str, paths))}
    if sys.platform == "linux" and not (fresh or more.keys() & _SETTINGS):
        own["PYTHON_EXEC"] = _warm_python()
    return os.environ | _SETTINGS | own | more


@cache
def _warm_python():
    until_exit = ExitStack()
    atexit.register(until_exit.close)
    return until_exit.enter_context(warm.python(os.environ | _SETTINGS))


def python(*arguments):
    """A script or `-m MODULE` without torchrun, forked from a warm process."""
    return [environment().get("PYTHON_EXEC", sys.executable), *map(str, arguments)]


def torchrun(ranks, *arguments, meeting=("--standalone", "--local_addr", "127.0.0.1")):
    """torchrun binds a free port itself. One that was chosen here could be taken by then."""
    command = (sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc_per_node", ranks, *arguments)
    return [str(part) for part in command]


def start(command, cwd=ROOT, env=None):
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    env = env or environment(fresh="torch.distributed.run" not in command)
    return subprocess.Popen(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, **output)


def kill(process):
    """SIGKILL for torchrun and its ranks, each of which is in a session of its own."""
    try:
        family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    except psutil.NoSuchProcess:
        return
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    psutil.wait_procs(family[1:], timeout=2)


def finish(process, timeout=TIMEOUT):
    """The exit status and the output."""
    try:
        output = process.communicate(timeout=timeout)[0]
    except subprocess.TimeoutExpired:
        kill(process)
        pytest.fail(f"still running after {timeout} s:\n{process.communicate()[0][-4000:]}")
    return process.returncode, output


def run(command, timeout=TIMEOUT, **options):
    return finish(start(command, **options), timeout)


class Launches:
    """`on_ranks(module, ranks)(case)` is the case's result on each rank.

    Each launch happens once, in whichever of pytest's workers asks first. They share `folder`. With `simulated`, the
    ranks have the device of `tests.simulated.device`.
    """

    def __init__(self, folder):
        self._folder = folder

    def __call__(self, module, ranks, *arguments, colossalai="0.3.6", simulated=False, **variables):
        key = hashlib.sha256(repr((ranks, *arguments, colossalai, simulated, variables)).encode()).hexdigest()[:12]
        name = f"{module}-{key}"
        folder, log = self._folder / name, self._folder / f"{name}.log"
        with FileLock(self._folder / f"{name}.lock"):
            if not log.exists():
                program = "tests.simulated" if simulated else "tests.launch"
                command = torchrun(ranks, "-m", program, module, folder, *arguments)
                env = environment(colossalai, **variables)
                folder.mkdir()
                log.write_text("the launch timed out")
                status, output = run(command, timeout=CASES_TIMEOUT, env=env)
                log.write_text(output)
                assert status == 0, output[-6000:]
        return Results(folder, ranks, log.read_text())


class Results:
    def __init__(self, folder, ranks, output):
        self.folder, self._ranks, self.output = folder, ranks, output

    def __call__(self, *case):
        files = [_result_file(self.folder, case, rank) for rank in range(self._ranks)]
        assert all(file.exists() for file in files), f"{case} did not run:\n{self.output[-6000:]}"
        outcomes = [torch.load(file, weights_only=False) for file in files]
        for failure, _ in outcomes:
            assert failure is None, failure
        return [result for _, result in outcomes]


def _result_file(folder, case, rank):
    return folder / f"{'-'.join(map(str, case))}.{rank}.result"


def run_cases(module, folder, *arguments):
    World.join(timeout=120, sampler_ranks=int(os.environ.get("SAMPLER_RANKS", 0)))
    for case, function in importlib.import_module(module).cases(Path(folder), *arguments):
        try:
            outcome = None, function()
        except Exception:
            outcome = traceback.format_exc(), None
        torch.save(outcome, _result_file(Path(folder), case, os.environ["RANK"]))


if __name__ == "__main__":
    run_cases(*sys.argv[1:])
