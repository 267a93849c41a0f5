"""Whole runs through `coach.train`: each is stopped, resumed and exported."""

from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import NamedTuple
from unittest import mock

import torch
from safetensors.torch import load_file

import coach
from coach.callbacks import Callback
from coach.registry import ALGORITHMS
from coach.strategies.prepared import PreparedModel, PreparedOptimizer
from tests import toy
from tests.simulated.rules import counting
from tests.tiny import tiny_folder

PAIRS = [{"prompt": "the film " * n, "chosen": " was good" * (1 + n % 3), "rejected": " bad"} for n in range(1, 7)]


class Case(NamedTuple):
    algorithm: str
    strategy: str
    lora: bool = False
    offload: bool = False
    precision: str = "fp32"
    family: str = "llama"
    more: str = ""
    """A key of `MORE`."""


AXES = ["context", "tensor", "pipeline"]
MORE = {
    "": {},
    "nf4": {"quantize": "nf4"},
    "checkpointing": {"gradient_checkpointing": True},
    "ahead": {"max_staleness": 1},
    **{axis: {f"{axis}_parallel": 2} for axis in AXES},
    "penalty": {"top_p": 0.9, "repetition_penalty": 1.2},
}
GEMINI, ZERO2 = toy.COLOSSAL
COVERING = {
    1: [
        Case("sft", "naive", lora=True, precision="bf16", more="nf4"),
        Case("rm", "naive", offload=True, precision="fp16", family="gpt2"),
        Case("ppo", ZERO2, offload=True, more="ahead"),
        Case("trpa", "ddp", lora=True, family="bloom", more="penalty"),
        Case("distill", GEMINI, lora=True, precision="bf16"),
    ],
    2: [
        Case("sft", "ddp", family="qwen3_moe", more="checkpointing"),
        Case("dpo", GEMINI, offload=True, precision="bf16"),
        Case("kto", ZERO2, lora=True),
        Case("grpo", "fsdp", offload=True),
        Case("sft", "fsdp", lora=True, precision="bf16"),
        Case("rm", "ddp", precision="bf16", family="qwen3", more="context"),
        Case("grpo", "fsdp", lora=True, more="tensor"),
        Case("ppo", "fsdp", more="pipeline"),
    ],
}
"""By the number of ranks."""
PRODUCT = [
    Case(algorithm, strategy, lora, offload, "bf16" if strategy == GEMINI or lora != offload else "fp32")
    for algorithm, strategy, lora, offload in product(ALGORITHMS, toy.STRATEGIES, (False, True), (False, True))
]
PRODUCT += [
    Case(algorithm, "fsdp", lora, not lora, "fp32" if lora else "bf16", family, axis)
    for algorithm, axis, (lora, family) in product(ALGORITHMS, AXES, [(True, "qwen3_moe"), (False, "llama")])
]


def make_models(folder, family):
    if not (folder / family).exists():
        tiny_folder(folder / family, family)
        tiny_folder(folder / f"{family}-teacher", family, seed=1)


def train(folder, case, **changes):
    """Two steps. With so large an epsilon Adam's update follows the gradient, and does not blow up its rounding."""
    name, base = case.algorithm, folder / case.family
    settings = {"pretrain": base, "data": PAIRS, "eval_data": PAIRS[:2], "batch_size": 3, "micro_batch_tokens": 12}
    settings |= {"max_steps": 2, "lr": 0.1, "adam_eps": 1.0, "progress": False, "report": False}
    settings |= {"strategy": case.strategy, "lora_rank": 2 * case.lora, "offload": case.offload}
    settings |= {"precision": case.precision} | ({"initial_scale": 64} if case.precision == "fp16" else {})
    if name in toy.REWARDED:
        # At a high temperature, rounding in half precision is too small to change a sampled token.
        settings |= {"max_new_tokens": 4, "num_samples": 2, "temperature": 1 if case.precision == "fp32" else 20}
        settings |= {"reward": reward}
    elif name == "distill":
        settings |= {"teacher": f"{base}-teacher"}
        settings |= {"on_policy": True, "max_new_tokens": 4} if case.precision == "fp32" else {}
    return coach.train(name, output=folder / "-".join(map(str, case)), **settings | MORE[case.more] | changes)


def reward(completion_ids):
    return [sum(ids) % 7 / 7 for ids in completion_ids]


def results(run, base):
    """The metrics, and by how much each exported weight has moved."""
    before, after = (load_file(folder / "model.safetensors") for folder in (base, run.output / "model"))
    return toy.logged(run.output), {name: weight - before.get(name, 0) for name, weight in after.items()}


class _Start(Callback):
    def on_fit_start(self):
        self.seen = self.trainer.strategy.device.type, bool(self.trainer.resumed)


@contextmanager
def waits_in_micro_batches():
    """For each micro-batch that trains, the waits from the start of its forward to the end of its backward."""
    found, starts = [], []
    real_forward, real_backward = PreparedModel.forward, PreparedOptimizer.backward

    def forward(*args, **kwargs):
        if torch.is_grad_enabled():
            starts.append(len(counts.waits))
        return real_forward(*args, **kwargs)

    def backward(*args):
        real_backward(*args)
        found.append(counts.waits[starts[-1] :])

    with (
        counting() as counts,
        mock.patch.object(PreparedModel, "forward", forward),
        mock.patch.object(PreparedOptimizer, "backward", backward),
    ):
        yield found


def stopped_and_resumed(folder, case):
    toy.strategy_named("ddp").world.once(partial(make_models, folder, case.family))
    train(folder, case, callbacks=toy.StopAt(1))
    with waits_in_micro_batches() as waits:
        run = train(folder, case, callbacks=(start := _Start()))
    return start.seen, waits, *results(run, folder / case.family)


def cases(folder, algorithm=None):
    """The covering cases for these ranks, or the whole product for one algorithm."""
    ranks = toy.strategy_named("ddp").world_size
    for case in [case for case in PRODUCT if case.algorithm == algorithm] if algorithm else COVERING[ranks]:
        yield case, partial(stopped_and_resumed, folder, case)
