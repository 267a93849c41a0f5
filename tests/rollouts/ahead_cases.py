"""Runs that sample ahead, in one process or with the last ranks as samplers. Every process makes the same calls."""

import asyncio
import os
import signal
import time
from functools import partial
from unittest import mock

from filelock import FileLock

import coach
from coach.callbacks import Callback
from coach.runs import checkpoint
from coach.sampling import ActorSampler
from tests import toy
from tests.environments.scripted import Count
from tests.tiny import tiny_folder, tiny_model, tiny_tokenizer

PROMPTS = [{"prompt": "the film " * n, "weight": n} for n in range(1, 8)] + [{"prompt": "bad", "note": "none"}]
GRPO = {"num_samples": 3, "mini_batch_size": 6}


async def length(completion_ids):
    await asyncio.sleep(0.01)
    return [len(ids) / 10 for ids in completion_ids]


def coarse(completion_ids):
    return [float(ids[0] % 4 == 0) for ids in completion_ids]


def sparse(completion_ids, **columns):
    return [share + len(columns) for share in toy.even_share(completion_ids)]


RUNS = {
    "grpo": ("grpo", GRPO | {"reward": [sparse, length], "eval_data": ["good"], "eval_steps": 2}),
    "ppo, LoRA": ("ppo", {"reward": toy.even_share, "lora_rank": 2, "temperature": 0.8, "top_p": 0.9}),
    "episodes": ("grpo", GRPO | {"env": Count, "data": None, "max_new_tokens": 3}),
    "replaced ties": ("trpa", GRPO | {"reward": coarse, "replace_equal_groups": True, "replace_rounds": 2}),
    "no lag": ("grpo", GRPO | {"reward": toy.even_share, "max_staleness": 0}),
}


def train(folder, name, output=None, **changes):
    """With so large an epsilon, Adam's update follows the gradient and does not blow up its rounding."""
    algorithm, own = RUNS[name]
    settings = {"pretrain": folder / "base", "data": PROMPTS, "batch_size": 3, "max_steps": 5, "max_new_tokens": 8}
    settings |= {"stop_token_ids": toy.STOP_IDS, "lr": 0.3, "adam_eps": 1.0, "precision": "fp32", "max_staleness": 2}
    settings |= {"progress": False, "report": False, "output": folder / (output or name)}
    return coach.train(algorithm, **settings | own | changes)


class Samples(Callback):
    """For each step: the version and the ids of all its responses."""

    def __init__(self):
        self.steps = []

    def on_make_experience_end(self, experience):
        rows = [(one.sample.version, row) for one in experience.rollouts for row in one.sample.rows]
        self.steps.append([(version, *row.prefix, *row.continuations[0].ids) for version, row in rows])


def observed(folder, name, output=None, **changes):
    """The samples, each update's gradient, and the log. A sampler rank has only the log."""
    with toy.recorded_gradients() as gradients:
        run = train(folder, name, output, callbacks=[samples := Samples()], **changes)
    return samples.steps, gradients, toy.logged(run.output)


class Signal(Callback):
    def __init__(self, step):
        self._step = step

    def on_step_end(self, metrics):
        if metrics["step"] == self._step:
            os.kill(os.getpid(), signal.SIGTERM)


class Held(Count):
    """An episode of the batch of step 4 cannot begin until the run in `output` has the checkpoint of step 2."""

    output, version = None, 0

    def reset(self, task):
        while self.output and Held.version and 2 not in checkpoint.find(self.output / "checkpoints"):
            time.sleep(0.05)
        return super().reset(task)


def preempted(folder, **layout):
    """The exit status, and the checkpoint's models. A batch cannot be finished until that is written."""

    def note_version(sampler, actor, version):
        Held.version = sampler._version = version

    Held.output = folder / "preempted"
    try:
        with mock.patch.object(ActorSampler, "update_weights", note_version):
            train(folder, "episodes", "preempted", env=Held, callbacks=[Signal(2)], **layout)
    except SystemExit as exit:
        return exit.code, list(checkpoint.Manifest.read(folder / "preempted/checkpoints/step-2").models)
    finally:
        Held.output = None


def failing(folder, **layout):
    """The error on each process, and the step that was saved."""
    calls = iter(range(99))

    def third_batch_fails(completion_ids):
        return [share / (number < 2) for number in [next(calls)] for share in toy.even_share(completion_ids)]

    settings = {"reward": third_batch_fails, "reward_retries": 0, "eval_data": None, "eval_steps": None}
    error = toy.error_of(lambda: train(folder, "grpo", "failing", **settings | layout))
    return error, list(checkpoint.find(folder / "failing" / "checkpoints"))


def from_an_object(folder, **layout):
    settings = {"pretrain": tiny_model("llama"), "tokenizer": tiny_tokenizer()}
    return toy.logged(train(folder, "no lag", "object", **settings | layout).output)


def cases(folder, strategy, *names):
    with FileLock(folder / "lock"):
        if not (folder / "base/config.json").exists():  # transformers writes it on a group's rank 0 alone
            tiny_folder(folder / "base", "llama")
    layout = {"sampler_ranks": int(os.environ["SAMPLER_RANKS"]), "strategy": strategy}
    for name in names:
        if name in RUNS:
            yield (name,), partial(observed, folder, name, **layout)
        else:
            yield (name,), partial(globals()[name], folder, **layout)
