"""The cases of same_run_cases.py with `compile` true."""

from functools import partial
from unittest import mock

from torch._dynamo.utils import counters

from coach.strategies import StrategyConfig, make_strategy
from tests import toy
from tests.trainers.same_run_cases import one_step, stopped_and_resumed

FP32 = ["naive", "ddp", "fsdp", "colossalai_zero2"]
ONE_STEP = [("ppo", name) for name in FP32] + list(zip(toy.TRAINERS[1:], [*FP32, "fsdp"], strict=True))
RESUMED = [("ppo", "fsdp"), ("sft", "ddp"), ("dpo", "colossalai_zero2")]


def compiled(function, *arguments):
    """What `function` gives, and how many graphs this process has compiled."""

    def strategy_named(name, precision=None):
        return make_strategy(StrategyConfig(strategy=name, precision="fp32", compile=True))

    with mock.patch.object(toy, "strategy_named", strategy_named):
        return function(*arguments), counters["stats"]["unique_graphs"]


def cases(folder):
    for case in ONE_STEP:
        yield ("one_step", *case), partial(compiled, one_step, *case, 8)
    yield ("idle",), partial(compiled, one_step, "grpo", "colossalai_zero2", 4096)
    yield ("lora",), partial(compiled, one_step, "grpo", "fsdp", 8, 2)
    for case in RESUMED:
        yield ("resumed", *case), partial(compiled, stopped_and_resumed, folder, *case)
