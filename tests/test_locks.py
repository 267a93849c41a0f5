"""Locks on a file system without `flock`, whose holders are on other hosts."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import time

import pytest

from coach import CoachError, locks
from coach.runs.folder import RunFolder
from tests.data.helpers import chat, jsonl
from tests.data.test_cache import build

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def _no_flock(monkeypatch, request):
    def refuse(*_):
        raise OSError(getattr(request, "param", errno.ENOSYS), "no locks here")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.0)


@pytest.fixture
def elsewhere():
    """Starts a function in a process with another host's name, so that its id says nothing of whether it lives."""
    processes = []

    def start(function, *arguments):
        def renamed():
            socket.gethostname = lambda: "another-host"
            function(*arguments)

        processes.append(FORK.Process(target=renamed))
        processes[-1].start()
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.join()


def holder(elsewhere, path):
    locked = FORK.Event()

    def hold():
        (folder := RunFolder(path)).lock()
        locked.set()
        time.sleep(600)
        folder.unlock()

    process = elsewhere(hold)
    assert locked.wait(60)
    assert "another-host" in (path / ".lock.lease").read_text()
    return process


@pytest.mark.parametrize("_no_flock", [errno.ENOSYS, errno.ENOLCK], indirect=True, ids=["Lustre", "NFS"])
def test_a_live_run_keeps_its_folder_and_a_killed_one_does_not(tmp_path, elsewhere):
    process, folder = holder(elsewhere, tmp_path), RunFolder(tmp_path)
    time.sleep(1.1 * locks.LEASE_SECONDS)
    with pytest.raises(CoachError, match="another run is using"):
        folder.lock()
    process.kill()
    process.join()
    folder.lock()
    assert "another-host" not in (tmp_path / ".lock.lease").read_text()
    folder.unlock()
    assert not list(tmp_path.iterdir())


def test_a_suspended_run_whose_folder_was_taken_ends_when_it_wakes(tmp_path, elsewhere):
    process, folder = holder(elsewhere, tmp_path), RunFolder(tmp_path)
    os.kill(process.pid, signal.SIGSTOP)
    folder.lock()
    os.kill(process.pid, signal.SIGCONT)
    process.join(60)
    assert process.exitcode == 1
    folder.flush_logs()  # the new holder still has it
    folder.unlock()


def test_a_run_that_has_lost_its_folder_begins_no_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 3000.0)  # so that no renewal notices it first
    (first := RunFolder(tmp_path)).lock()
    (tmp_path / ".lock.lease").unlink()
    (second := RunFolder(tmp_path)).lock()
    with pytest.raises(CoachError, match="has lost the lock"):
        first.flush_logs()
    first.unlock()
    assert (tmp_path / ".lock.lease").exists()
    second.unlock()


def test_one_process_builds_the_cache_entry_that_a_killed_one_left(tmp_path, elsewhere, monkeypatch):
    monkeypatch.setenv("COACH_CACHE", str(tmp_path))
    rows, log = jsonl(tmp_path / "a.jsonl", [{"messages": chat(word, "b")} for word in "ac"]), tmp_path / "log"
    (killed := elsewhere(build, rows, log, True)).join(60)
    assert (killed.exitcode, len(list(tmp_path.glob("data/*.lease")))) == (-signal.SIGKILL, 1)
    others = [FORK.Process(target=build, args=(rows, log), daemon=True) for _ in range(2)]
    for process in others:
        process.start()
    for process in others:
        process.join(60)
    assert ([process.exitcode for process in others], log.read_text()) == ([0, 0], "built\n" * 2)
