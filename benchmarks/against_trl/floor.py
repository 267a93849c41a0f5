"""The least time that a step could take here: its matrix products, and for sampling the reading of the weights."""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from typing import Any

import torch

from benchmarks.against_trl.workloads import PPO_EPOCHS, Workload
from coach.data import Group
from coach.models import families
from coach.strategies import StrategyConfig, make_strategy
from coach.strategies.hardware import DTYPES


@dataclass(frozen=True)
class Rates:
    """What this machine does in a second."""

    operations: float
    weights: float

    @classmethod
    def measure(cls, dtype: torch.dtype) -> "Rates":
        """A large product, and a sum over more bytes than any cache holds."""
        matrix, memory = torch.randn(2048, 2048).to(dtype), torch.ones(2**27)
        return cls(2 * 2048**3 / _best(lambda: matrix @ matrix), memory.nbytes / dtype.itemsize / _best(memory.sum))


def floor(workload: Workload, model: Any, groups: Sequence[Group], rates: Rates) -> float:
    """Seconds for `groups`, without attention.

    A prefix counts once, and the last feed-forward layer and the logits only where there is a loss. An episode's
    observations are read as a prompt is.
    """
    body = sum(p.numel() for name, p in model.named_parameters() if _is_product(model, name, p))
    head = model.get_output_embeddings().weight.numel()
    continuations = [continuation for group in groups for continuation in group.continuations]
    responses = [len(continuation.trained) for continuation in continuations]
    observations = sum(len(continuation.ids) for continuation in continuations) - sum(responses)
    prompts = sum(len(group.prefix) for group in groups) + observations
    last = families.last_dense_layer(model)
    unwanted = 0 if last is None else sum(p.numel() for p in last.get_submodule("mlp").parameters() if p.ndim == 2)
    reading = 2 * (body - unwanted) * prompts / rates.operations
    value = reading + 2 * body * sum(responses) / rates.operations
    policy = value + 2 * head * sum(responses) / rates.operations
    # Backward is two more products for each, or one where the weight is frozen.
    learning = (2 if workload.lora_rank else 3) * policy
    if not workload.online:
        return learning + policy * (workload.trainer == "dpo")
    running = [sum(length > position for length in responses) for position in range(1, max(responses))]
    sampling = reading + (body + head) * sum(max(2 * rows / rates.operations, 1 / rates.weights) for rows in running)
    if workload.trainer == "sampler":
        return sampling
    if workload.trainer == "grpo":
        return sampling + policy + learning
    return sampling + 2 * (policy + value) + PPO_EPOCHS * (learning + 3 * value)


def _is_product(model: Any, name: str, parameter: torch.Tensor) -> bool:
    module = model.get_submodule(name.rpartition(".")[0])
    linear = families.is_linear(module) or hasattr(module, "lora_A")
    return linear and parameter.ndim == 2 and module is not model.get_output_embeddings()


def _best(work: Callable[[], Any]) -> float:
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    precision = make_strategy(StrategyConfig().with_keywords({"precision": sys.argv[1]})).precision
    print(precision, *astuple(Rates.measure(DTYPES[precision])))
