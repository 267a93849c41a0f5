import signal
import subprocess
import sys
import time

from coach import watchdog
from coach.watchdog import Wait

START = "import os, re, time\nfrom coach import watchdog\nwatchdog.REMINDER_SECONDS = 0.4\n"


def run(script):
    return subprocess.run(
        [sys.executable, "-Wignore:This process", "-c", START + script], capture_output=True, text=True, timeout=60
    )


def test_a_long_wait_is_named_again_and_again(monkeypatch, caplog):
    monkeypatch.setattr(watchdog, "REMINDER_SECONDS", 0.1)
    with Wait("the callback Slow"), Wait("the reward judge"):
        assert watchdog.waiting_for()[-2:] == ["the callback Slow", "the reward judge"]
        while caplog.text.count("the callback Slow and the reward judge, after") < 2:
            time.sleep(0.05)
    assert "the reward judge" not in watchdog.waiting_for()


def test_code_that_holds_the_interpreters_lock_is_named_and_killed():
    done = run("watchdog.set_kill_note('Go on so.')\nwith watchdog.Wait('the step', 0.1): re.match('(a+)+b', 'a' * 99)")
    *reminders, error = done.stderr.splitlines()
    assert done.returncode == -signal.SIGKILL
    assert len(reminders) > 1 and all("still waiting for the step" in line for line in reminders)
    assert error.startswith("coach: error: the step completed nothing") and error.endswith("Go on so.")


def test_a_forked_child_has_no_waits_and_the_second_process_ends_with_the_first():
    done = run("with watchdog.Wait('it', 9):\n if not os.fork(): print(watchdog.waiting_for())")
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]\n", "")
