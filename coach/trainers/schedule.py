"""Learning-rate schedules."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

from torch.optim import Optimizer

from coach.config.training import TrainConfig


def lr_factor(config: TrainConfig, step: int, end: int) -> float:
    """The share of the learning rate for `step`, counted from 0, on a schedule that ends at `end` and then holds."""
    warmup = config.warmup_steps or math.ceil(config.warmup_ratio * end)
    if end == 1 and config.warmup_ratio and config.lr_schedule != "noam":  # a share of one step must not take all of it
        warmup = 0
    step = min(step, max(end, warmup))
    if config.lr_schedule == "noam":
        return min(step / warmup**1.5, step**-0.5) if step else 0.0
    if step < warmup:
        return step / warmup
    done = (step - warmup) / max(1, end - warmup)
    return {
        "constant": 1.0,
        "linear": 1 - done,
        "cosine": config.min_lr_ratio + (1 - config.min_lr_ratio) * (1 + math.cos(math.pi * done)) / 2,
        "exponential": 0.95 ** (step - warmup),
    }[config.lr_schedule]


@contextmanager
def scaled_rates(optimizer: Optimizer, factor: float) -> Iterator[float]:
    """Scale the learning rates for one step, so that a scheduler of the user's still works. Gives the first."""
    rates = [group["lr"] for group in optimizer.param_groups]
    for group, rate in zip(optimizer.param_groups, rates, strict=True):
        group["lr"] = rate * factor
    try:
        yield float(rates[0]) * factor
    finally:
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate
