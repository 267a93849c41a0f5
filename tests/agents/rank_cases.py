"""The pipeline on two ranks."""

import os
from functools import partial

from coach.strategies import StrategyConfig, make_strategy
from tests import toy
from tests.agents import lock


def cases(folder, base, *names):
    for name in names:
        yield (name,), partial(whole_run, base, folder / name, name)
    yield ("failure",), partial(failure, base, folder / "failure")


def whole_run(base, output, name):
    """The results, and the most models that were in memory at one time."""
    name, _, lora = name.partition("+")
    precision = "bf16" if name == "colossalai_gemini" else "fp32"
    strategy = make_strategy(StrategyConfig(strategy=name, precision=precision))
    with lock.counted_models() as counts:
        settings = {"lora_rank": 2, "ipr_loss": "paper"} if lora else {"sft_eval_epochs": 2}
        return lock.run(base, output, strategy, **settings), max(counts)


class BrokenOnRank1(lock.Lock):
    def step(self, message):
        return 1 / 0 if os.environ["RANK"] == "1" else super().step(message)


def failure(base, output):
    strategy = make_strategy(StrategyConfig(strategy="ddp"))
    return toy.error_of(lambda: lock.run(base, output, strategy, BrokenOnRank1))
