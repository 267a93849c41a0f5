"""coach's torchrun waits for its ranks after SIGTERM."""

import sys
import time

import pytest

from tests import launch

# torchrun's clock runs a hundred times as fast, so that its 30 seconds are over long before the rank has saved.
HURRIED = """
import runpy, subprocess, sys
wait = subprocess.Popen.wait
subprocess.Popen.wait = lambda process, timeout=None: wait(process, timeout and timeout / 100)
runpy.run_module(sys.argv.pop(1), run_name="__main__")
"""
RANK = """
import pathlib, signal, time
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
pathlib.Path("ready").touch()
signal.sigwait([signal.SIGTERM])
time.sleep(2)
pathlib.Path("saved").touch()
"""


@pytest.mark.parametrize("launcher", ["coach.launch", pytest.param("torch.distributed.run", marks=pytest.mark.slow)])
def test_a_rank_outlives_torchruns_limit_only_under_coachs_launcher(tmp_path, launcher):
    (tmp_path / "rank.py").write_text(RANK)
    command = [sys.executable, "-c", HURRIED, launcher, *launch.torchrun(1, "rank.py")[3:]]
    process, deadline = launch.start(command, cwd=tmp_path), time.monotonic() + launch.TIMEOUT
    while not (tmp_path / "ready").exists() and process.poll() is None and time.monotonic() < deadline:
        time.sleep(0.05)
    time.sleep(0.2)  # torchrun is then past starting the rank
    process.terminate()
    status, output = launch.finish(process)
    assert status
    assert ((tmp_path / "saved").exists(), "forcefully" not in output) == (launcher == "coach.launch",) * 2, output
