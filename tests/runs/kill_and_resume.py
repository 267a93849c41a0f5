"""Kills a PPO run on two ranks with SIGKILL at random moments, restarts it each time, and compares its end with the
unbroken run's:

    python -m tests.runs.kill_and_resume --kills 50 --strategy colossalai_gemini
"""

import argparse
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from safetensors.torch import load_file

from coach.runs import checkpoint
from tests import launch, toy
from tests.runs.fault_cases import flags, write_inputs

STEPS_PER_KILL = 3
# A run that is to be killed waits in its last step, so that it cannot end first however late the kill comes.
REWARD = """
import os, time
def even(completion_ids):
    while os.path.exists(os.environ.get("WAIT_AFTER", "")):
        time.sleep(1)
    return [sum(token % 2 for token in ids) for ids in completion_ids]
"""


def check(folder, kills, strategy, seed=0):
    """Gives how many kills there were, and where they fell."""
    write_inputs(folder)
    (folder / "even.py").write_text(REWARD)
    (folder / "held_out.txt").write_text("the story\ngood\n")
    steps = STEPS_PER_KILL * kills + 2
    settings = {"strategy": strategy, "reward": "{}/even.py:even", "max_steps": steps, "batch_size": 4, "lr": 1e-3}
    settings |= {"save_steps": 1, "eval_steps": 2, "eval_data": "{}/held_out.txt", "kl_target": 1, "kl_horizon": 16}

    def command(name):
        return launch.torchrun(2, "-m", "coach", "ppo", *flags(folder, **settings, output=folder / name))

    status, output = launch.run(command("whole"), timeout=launch.TIMEOUT + steps)
    assert status == 0, output
    rng, run, found = random.Random(seed), folder / "killed", Counter()
    waiting = launch.environment(WAIT_AFTER=str(run / "checkpoints" / f"step-{steps - 1}"))
    for number in range(kills):
        process = launch.start(command("killed"), env=waiting)
        try:
            _wait_for_a_moment(process, run, rng, in_a_save=number % 3 == 0)
        finally:
            launch.kill(process)
        assert launch.finish(process)[0] < 0, "the run ended before it was killed"
        found.update(["kills"] + ["in a save"] * any(run.glob("checkpoints/.*.partial")))
    status, output = launch.run(command("killed"), timeout=launch.TIMEOUT + steps)
    assert status == 0, output
    assert "damaged" not in output
    for name in ("metrics.jsonl", "evaluations.jsonl", "samples.jsonl"):
        assert toy.logged(run, name) == toy.logged(folder / "whole", name), name
    for file in (
        "model/model.safetensors",
        *(f"checkpoints/step-{steps}/critic-{rank}.safetensors" for rank in (0, 1)),
    ):
        assert toy.same_bits(load_file(run / file), load_file(folder / "whole" / file)), file
    return found


def _wait_for_a_moment(process, run, rng, in_a_save):
    """Either just after a save has begun, or anywhere from the opening of the run folder to two steps later."""

    def state():
        config = run / "config.yaml"
        return config.exists() and config.stat().st_mtime_ns, max(checkpoint.find(run / "checkpoints"), default=0)

    def wait(condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline and process.poll() is None:
            time.sleep(0.002)

    opened, step = state()
    wait(lambda: state()[0] != opened, launch.TIMEOUT)
    if in_a_save:
        wait(lambda: any(run.glob("checkpoints/.*.partial")) or state()[1] >= step + STEPS_PER_KILL, 120)
    wait(lambda: state()[1] >= step + STEPS_PER_KILL - 1, rng.uniform(0, 0.02 if in_a_save else 1.5))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--strategy", default="colossalai_gemini")
    parser.add_argument("--seed", type=int, default=0)
    with tempfile.TemporaryDirectory() as scratch:
        print("equal to the unbroken run:", dict(check(Path(scratch), **vars(parser.parse_args()))))
