"""Kills a PPO run on two ranks with SIGKILL at random moments, restarts it each time, and compares its end with the
unbroken run's:

    python -m tests.runs.kill_and_resume --kills 50 --strategy colossalai_gemini

With --ahead, one rank learns and two sample, two steps ahead. The unbroken run and the last start go through
torchrun. The ranks that are killed are forked from a warm process.
"""

import argparse
import math
import multiprocessing
import random
import re
import signal
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist
from safetensors.torch import load_file

from coach.runs import checkpoint, files
from tests import launch, toy
from tests.runs.fault_cases import flags, write_inputs
from tests.tiny import tiny_folder

STEPS_PER_KILL = 3
MOMENTS = ("in a stalled write", "at any time", "as a save begins", "in a stalled write", "at any time")
CALLS_IN_A_WRITE = (22, 4)
"""About how often each rank's background thread writes or syncs for one checkpoint. Rank 0 also publishes it."""
# A run that is to be killed waits in its last step, so that it cannot end first however late the kill comes.
REWARD = """
import os, pathlib, time
def even(completion_ids):
    log = pathlib.Path(os.environ.get("LOG", ""))
    while log.is_file() and log.read_text().count("\\n") >= int(os.environ["WAIT_AFTER"]):
        time.sleep(1)
    return [sum(token % 2 for token in ids) for ids in completion_ids]
"""


def check(folder, kills, strategy, seed=0, ahead=False, **mesh):
    """Gives how many kills there were, and where they fell."""
    write_inputs(folder)
    if mesh:
        tiny_folder(folder / "split", "llama", tie_word_embeddings=True)
    (folder / "even.py").write_text(REWARD)
    (folder / "held_out.txt").write_text("the story\ngood\n")
    steps, size = (STEPS_PER_KILL + ahead) * kills + 2, max(2 + ahead, math.prod(mesh.values()))
    learners = 1 if ahead else size
    settings = {"strategy": strategy, "reward": "{}/even.py:even", "max_steps": steps, "batch_size": 4, "lr": 1e-3}
    settings |= {"save_steps": 1, "eval_steps": 2, "eval_data": "{}/held_out.txt", "kl_target": 1, "kl_horizon": 16}
    settings |= {"max_staleness": 2, "sampler_ranks": 2} if ahead else {}
    settings |= mesh and mesh | {"pretrain": "{}/split"}

    def arguments(name):
        return ["ppo", *flags(folder, **settings, output=folder / name)]

    def command(name):
        return launch.torchrun(size, "-m", "coach", *arguments(name))

    status, output = launch.run(command("whole"), timeout=launch.TIMEOUT + steps)
    assert status == 0, output
    rng, run, log, found = random.Random(seed), folder / "killed", folder / "killed.log", Counter()
    waiting = launch.environment(LOG=str(run / files.METRICS), WAIT_AFTER=str(steps - 1))
    for number in range(kills):
        moment, stalled, stall_at = MOMENTS[number % len(MOMENTS)], folder / f"stalled-{number}", [None] * size
        if moment == "in a stalled write":
            slow = int(rng.random() < 0.25) % learners
            stall_at[slow] = rng.randrange(2 * CALLS_IN_A_WRITE[slow])
        with _ranks_to_kill(arguments("killed"), waiting, log, stall_at, stalled) as ranks:
            _wait_for(moment, ranks, run, rng, stalled)
        assert [rank.exitcode for rank in ranks] == [-signal.SIGKILL] * size, log.read_text()[-4000:]
        found["kills"] += 1
        found["in a save"] += any(run.glob("checkpoints/.*.partial"))
        found["in a background write"] += _is_ahead_of_a_write(run)
        if ahead and (latest := next(iter(checkpoint.find(run / "checkpoints").values()), None)):
            found["with weights in place of a batch"] += any(latest.glob("sampler-*"))
    assert "damaged" not in log.read_text()
    status, output = launch.run(command("killed"), timeout=launch.TIMEOUT + steps)
    assert status == 0, output
    assert "damaged" not in output
    for name in ("metrics.jsonl", "evaluations.jsonl", "samples.jsonl"):
        assert toy.logged(run, name) == toy.logged(folder / "whole", name), name
    for file in (
        "model/model.safetensors",
        *(f"checkpoints/step-{steps}/critic-{rank}.safetensors" for rank in range(learners)),
    ):
        assert toy.same_bits(load_file(run / file), load_file(folder / "whole" / file)), file
    return found


def _rank(*arguments):
    from tests.runs import killable  # only the warm process needs its imports

    killable.rank(*arguments)


@contextmanager
def _ranks_to_kill(arguments, variables, log, stall_at, stalled):
    """Ranks that get SIGKILL at the end of the block. This process holds their store, as torchrun would."""
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["tests.runs.killable"])
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = variables | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port)}
    variables |= {
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "WORLD_SIZE": (size := str(len(stall_at))),
        "LOCAL_WORLD_SIZE": size,
    }
    ranks = []
    try:
        for number, at in enumerate(stall_at):
            own = variables | {"RANK": str(number), "LOCAL_RANK": str(number)}
            (rank := forks.Process(target=_rank, args=(arguments, own, log, at, stalled))).start()
            ranks.append(rank)
        yield ranks
    finally:
        for rank in ranks:
            rank.kill()
        for rank in ranks:
            rank.join()


def _logged_step(run):
    return max((row["step"] for row in files.read_rows(run / files.METRICS)), default=0)


def _is_ahead_of_a_write(run):
    """Whether a checkpoint is half written, and training has finished a later step meanwhile."""
    staged = (re.fullmatch(r"\.step-(\d+)\.partial", path.name) for path in run.glob("checkpoints/.*"))
    return any(match and int(match[1]) < _logged_step(run) for match in staged)


def _wait_for(moment, ranks, run, rng, stalled):
    """Any time means anywhere from the opening of the run folder to two steps later."""

    def state():
        config = run / "config.yaml"
        return config.exists() and config.stat().st_mtime_ns, max(checkpoint.find(run / "checkpoints"), default=0)

    def wait(condition, seconds):
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline and all(rank.is_alive() for rank in ranks):
            time.sleep(0.002)

    opened, step = state()
    wait(lambda: state()[0] != opened, launch.TIMEOUT)
    if moment == "in a stalled write":
        wait(stalled.exists, 120)
        # Training gets one step further, and then waits to save again. The stall may also come after the renaming.
        wait(lambda: _is_ahead_of_a_write(run) or not any(run.glob("checkpoints/.step-*.partial")), 120)
    elif moment == "as a save begins":
        wait(lambda: any(run.glob("checkpoints/.*.partial")) or state()[1] >= step + STEPS_PER_KILL, 120)
    wait(lambda: state()[1] >= step + STEPS_PER_KILL - 1, rng.uniform(0, 1.5 if moment == "at any time" else 0.02))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--strategy", default="colossalai_gemini")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--ahead", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        print("equal to the unbroken run:", dict(check(Path(scratch), **vars(parser.parse_args()))))
