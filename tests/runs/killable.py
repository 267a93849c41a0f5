"""A rank of `coach ppo` for kill_and_resume.py. Importing this does the slow imports, so that a fork starts at once."""

import itertools
import os
import threading

import torch

import coach.algorithms.ppo
import coach.cli.train  # noqa: F401
from coach.cli.main import main
from coach.strategies import buffered_files, colossal_compat
from tests import warm

for name in warm.PRELOADED:
    __import__(name)
colossal_compat.load(torch.device("cpu"))


def rank(arguments, variables, log, stall_at, stalled):
    """The background threads' call number `stall_at` to write or sync makes the file `stalled`, and never returns."""
    os.environ.update(variables)
    torch.set_num_threads(1)
    with log.open("a") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    calls = itertools.count()

    def stalling(work):
        def call(*values):
            if threading.current_thread() is not threading.main_thread() and next(calls) == stall_at:
                stalled.touch()
                threading.Event().wait()
            return work(*values)

        return call

    os.fsync, buffered_files._write_all = stalling(os.fsync), stalling(buffered_files._write_all)
    main(arguments)
