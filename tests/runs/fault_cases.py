"""Faults on one of two ranks. Each case gives the error that it ends in, and the next case shows that none hangs."""

import io
import resource
import runpy
import sys
import threading
import time
from contextlib import redirect_stderr
from functools import partial
from unittest import mock

from coach import watchdog
from coach.callbacks import Callback
from coach.cli.main import main
from coach.rewards import base
from coach.runs import checkpoint
from coach.strategies import buffered_files, heartbeat, world
from tests import toy
from tests.launch import ROOT
from tests.runs.test_background_writes import until
from tests.runs.test_stages import chained
from tests.tiny import tiny_folder

REWARDS = """
import os
def fine(completions): return [sum(map(ord, str(text))) % 97 / 97 for text in completions]
def raises(completions): return [1 / (os.environ["RANK"] != "1")] * len(completions)
def nan(completions): return [float("nan" if os.environ["RANK"] == "1" else 0)] * len(completions)
"""
MISTAKES = {
    "unknown strategy": ({"strategy": "zero9"}, "zero9"),
    "unknown model": ({"pretrain": "no-such-model"}, "cannot load the model 'no-such-model'"),
    "missing file": ({"data": "{}/missing.txt"}, "missing.txt: no such file"),
    "empty file": ({"data": "{}/empty.txt"}, "empty.txt.* (empty|no rows)"),
    "long prompt": ({"data": "{}/long.txt"}, "long.txt.* 2.*200 tokens.*128"),
    "reward raises": (
        {"reward": "{}/rewards.py:raises"},
        "the reward raises raised ZeroDivisionError",
    ),
    "reward is NaN": ({"reward": "{}/rewards.py:nan"}, "the reward nan gave NaN to the completion"),
}


def write_inputs(folder):
    tiny_folder(folder / "model")
    texts = {
        "rewards.py": REWARDS,
        "empty.txt": "",
        "long.txt": "short\n" + "z" * 200,
        "prompts.txt": "the film\nbad\n",
    }
    for name, text in texts.items():
        (folder / name).write_text(text)


def flags(folder, **changes):
    usual = {"pretrain": "{}/model", "data": "{}/prompts.txt", "reward": "{}/rewards.py:fine", "max_new_tokens": 4}
    usual |= {"strategy": "colossalai_gemini", "output": "{}/run"}
    return [part for name, value in (usual | changes).items() for part in (f"--{name}", str(value).format(folder))]


def exit_of(entry, arguments):
    """The exit status and the message of the command or the example."""
    with redirect_stderr(io.StringIO()) as printed, mock.patch.object(sys, "argv", ["train_ppo.py", *arguments]):
        try:
            main(["ppo", *arguments]) if entry == "command" else runpy.run_path(str(ROOT / "examples/train_ppo.py"))[
                "main"
            ]()
        except SystemExit as exit:
            return exit.code, f"{exit}\n{printed.getvalue()}"
    return 0, printed.getvalue()


def other_data():
    strategy = toy.strategy_named("ddp")
    return toy.error_of(lambda: toy.toy_run("sft", strategy)[0].fit(toy.rows_for("sft", seed=strategy.rank)))


def failing_callback():
    class Failing(Callback):
        def on_learn_batch_start(self):
            if self.trainer.strategy.rank == 1:
                raise KeyError("mine")

    trainer, fit = toy.toy_run("ppo", toy.strategy_named("colossalai_gemini"), max_steps=9, callbacks=[Failing()])
    return toy.error_of(fit), trainer.step


def failing_on_one_rank(folder, where, name):
    """Rank 1 fails in step 2. Gives the error, the checkpoints, and whether a resume ends as the unbroken run does."""
    strategy = toy.strategy_named(name)

    class Faulty:
        def __init__(self):
            self.trainer = None

        def check(self, place):
            if (place, strategy.rank) == (where, 1) and self.trainer and self.trainer.step == 1:
                raise KeyError("mine")

        def reward(self, completion_ids):
            self.check("reward")
            return toy.even_share(completion_ids)

        def loss(self, log_probs, old, advantages):
            self.check("loss")
            return -(log_probs - old).exp() * advantages

    def run(output, fails):
        faulty, output = Faulty(), str(folder / f"{where}-{output}")
        settings = {"output": output, "max_steps": 2, "mini_batch_size": 12, "policy_loss": faulty.loss}
        trainer, fit = toy.toy_run("grpo", strategy, reward=faulty.reward, **settings)
        faulty.trainer = trainer if fails else None
        fit()
        return toy.weights_of(trainer)

    error = toy.error_of(lambda: run("broken", fails=True))
    saved = strategy.world.once(lambda: list(checkpoint.find(folder / f"{where}-broken/checkpoints")))
    return error, saved, toy.same_bits(run("broken", fails=False), run("whole", fails=False))


def slow_rank(folder):
    """A callback and a reward each hold rank 1 until rank 0 has waited past the timeout. Gives what a rank logged."""
    said = folder / "waits"
    said.mkdir(exist_ok=True)

    def dawdle():
        enough, deadline = len([*said.iterdir()]) + 3, time.monotonic() + 60  # one line in 1.5 seconds
        while strategy.rank and len([*said.iterdir()]) < enough and time.monotonic() < deadline:
            time.sleep(0.1)

    class Slow(Callback):
        def on_learn_batch_start(self):
            dawdle()

    def reward(completion_ids):
        dawdle()
        return toy.even_share(completion_ids)

    strategy = toy.strategy_named("ddp")
    _, fit = toy.toy_run("grpo", strategy, max_steps=1, mini_batch_size=12, reward=reward, callbacks=[Slow()])
    with (
        mock.patch.object(watchdog, "REMINDER_SECONDS", 1),
        mock.patch.object(
            heartbeat.log, "error", side_effect=lambda *_: (said / str(time.time_ns())).touch()
        ) as logged,
        mock.patch.object(world._heartbeat, "timeout", 3),
    ):
        fit()
    return [call.args[0] % call.args[1:] for call in logged.call_args_list]


def full_disk(folder):
    """From step 2 on, rank 1 cannot write a large file."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    class FillDisk(Callback):
        def on_step_end(self, metrics):
            if (metrics["step"], self.trainer.strategy.rank) == (2, 1):
                resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))

    def run(name, *callbacks):
        settings = {"output": str(folder / name), "max_steps": 3, "save_steps": 1, "keep_checkpoints": 1}
        trainer, fit = toy.toy_run("sft", toy.strategy_named("colossalai_zero2"), callbacks=callbacks, **settings)
        fit()
        return toy.weights_of(trainer)

    error = toy.error_of(lambda: run("full", FillDisk()))
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    left = toy.strategy_named("ddp").world.once(lambda: [path.name for path in (folder / "full/checkpoints").iterdir()])
    return error, left, toy.same_bits(run("full"), run("roomy"))


def slow_disk(folder):
    """Rank 1's disk stalls until step 2. Gives the checkpoints before and after that, while training stands still."""
    strategy, output, disk, seen = toy.strategy_named("fsdp"), folder / "slow-disk", threading.Event(), []
    write = buffered_files._write_all

    def slowly(*arguments):
        assert not strategy.rank or disk.wait(60)
        write(*arguments)

    class Watch(Callback):
        def on_step_end(self, metrics):
            if metrics["step"] == 2:
                seen.append([path.name for path in output.glob("checkpoints/step-*")])
                strategy.world.all_gather(None)
                disk.set()
                until((output / "checkpoints/step-1").exists)
                seen.append([path.name for path in output.glob("checkpoints/step-*")])

    with mock.patch.object(buffered_files, "_write_all", slowly):
        toy.toy_run("sft", strategy, output=str(output), max_steps=2, save_steps=1, callbacks=[Watch()])[1]()
    return tuple(seen)


def shared_memory():
    """The blocks that a rank may hold of 40 that are available: on one host, and on a host of its own."""
    ranks, buffer, limits = toy.strategy_named("ddp").world, buffered_files.Buffer(pinned=False), []
    for host in ("same", str(ranks.rank)):
        with (
            mock.patch.object(buffered_files, "available_host_bytes", return_value=40 * buffered_files.BLOCK_BYTES),
            mock.patch("socket.gethostname", return_value=host),
        ):
            buffer.fit(ranks, trains_on_host=False)
        limits.append(buffer.limit)
    return limits


def lone_callback():
    """GRPO leaves a pass out unless a callback reads the new experience, and here only rank 0's does."""
    strategy, recorder = toy.strategy_named("ddp"), toy.Recorder()
    settings = {"max_steps": 1, "mini_batch_size": 64, "ppo_epochs": 1, "callbacks": [recorder][strategy.rank :]}
    toy.toy_run("grpo", strategy, **settings)[1]()
    return [bool(experience.action_log_probs.isfinite().all()) for experience in recorder.experiences]


def cases(folder):
    base.PAUSES = (0,)
    toy.strategy_named("ddp").world.once(partial(write_inputs, folder))
    for entry in ("command", "example"):
        for name, (changes, _) in MISTAKES.items():
            yield (entry, name), partial(exit_of, entry, flags(folder, **changes))
    yield ("example", "unknown family"), partial(exit_of, "example", ["--model", "gpt9"])
    yield ("other_data",), other_data
    yield ("failing_callback",), failing_callback
    for where, name in (("reward", "colossalai_zero2"), ("loss", "fsdp")):
        yield ("failing", where), partial(failing_on_one_rank, folder, where, name)
    yield ("slow_rank",), partial(slow_rank, folder)
    for name in toy.STRATEGIES[1:]:
        for lora_rank in (0, 2):
            yield ("chained", name, lora_rank), partial(chained, name, lora_rank)
    yield ("full_disk",), partial(full_disk, folder)
    yield ("slow_disk",), partial(slow_disk, folder)
    yield ("shared_memory",), shared_memory
    yield ("lone_callback",), lone_callback
