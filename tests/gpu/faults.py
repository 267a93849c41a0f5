"""Checks that end in every way, for the runner's tests."""

import os
import subprocess
import sys
import time


def passes(context):
    context.report(process=os.getpid())


def fails(context):
    context.report(process=os.getpid())
    raise ValueError("a wrong result")


def crashes(context):
    context.report(before=1 / 3)
    os.abort()


def hangs(context):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    context.report(child=child.pid)
    time.sleep(600)


def fails_on_rank_one(context):
    assert os.environ["RANK"] == "0", "rank 1 failed"
    time.sleep(600)
