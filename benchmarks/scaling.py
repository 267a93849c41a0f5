"""How a GRPO step grows with the batch, and memory with the steps, on a small random Llama. Linux only.

python -m benchmarks.scaling
"""

import re
import statistics
import weakref
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from transformers import LlamaConfig

from benchmarks.against_trl.report import spread
from coach.callbacks import Callback
from coach.models import LlamaActor
from coach.strategies import OptimizerConfig, StrategyConfig, make_optimizer, make_strategy
from coach.trainers import GRPOTrainer


class Steps(Callback):
    """Each step's seconds, and the peak resident MiB up to its end."""

    def on_fit_start(self) -> None:
        self.seconds, self.peaks = list[float](), list[float]()

    def on_step_end(self, metrics: dict[str, float]) -> None:
        self.seconds.append(metrics["step_seconds"])
        self.peaks.append(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024)


class Kept:
    """A tensor that autograd keeps for backward."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor.detach()


def most_kept(width: int, **settings: Any) -> float:
    """The most MiB that autograd keeps at one time, the weights included."""
    alive, most = weakref.WeakSet[Kept](), 0

    def keep(tensor: torch.Tensor) -> Kept:
        nonlocal most
        alive.add(kept := Kept(tensor))
        storages = (own.tensor.untyped_storage() for own in alive)
        most = max(most, sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))
        return kept

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept.tensor):
        run(width, **settings)
    return most / 2**20


def run(width: int, **settings: Any) -> tuple[list[float], list[float]]:
    strategy, steps = make_strategy(StrategyConfig()), Steps()
    shape = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": 4, "num_attention_heads": 4}
    reference = deepcopy(model := LlamaActor(config=LlamaConfig(**shape, vocab_size=4096, eos_token_id=None)))
    actor, optim = strategy.prepare((model, make_optimizer(model, OptimizerConfig(lr=1e-5))))
    settings |= {"reward": lambda completion_ids: [ids[0] % 10 for ids in completion_ids], "reference": reference}
    trainer = GRPOTrainer(strategy, actor, optim, tokenizer=None, callbacks=[steps], progress=False, **settings)
    trainer.fit(torch.randint(4096, (1000, 32)))
    return steps.seconds, steps.peaks


def main() -> None:
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # a process for each run, since a peak never falls
        budgets = {"micro_batch_tokens": 1024, "cache_tokens": 2048, "mini_batch_size": 320, "max_new_tokens": 32}
        growth, peak = [], {}
        for _ in range(5):  # in turns, and for equally long, since a machine's speed drifts
            step = {}
            for prompts in (4, 40):
                seconds, peaks = pool.submit(
                    run, 192, batch_size=prompts, max_steps=1 + 40 // prompts, **budgets
                ).result()
                step[prompts], peak[prompts] = statistics.mean(seconds[1:]), peaks[-1]
            growth.append(step[40] / step[4])
        print(f"At ten times the batch, a step takes {spread(growth)} times as long")
        for prompts in (4, 40):
            kept = pool.submit(most_kept, 192, batch_size=prompts, max_steps=1, **budgets).result()
            print(f"{prompts} prompts x 8: {kept:.0f} MiB kept for backward, {peak[prompts]:.0f} MiB in all")
        _, peaks = pool.submit(run, 32, batch_size=2, max_steps=500, max_new_tokens=4).result()
        print("MiB after 10, 100 and 500 steps:", *(f"{peaks[step - 1]:.0f}" for step in (10, 100, 500)))


if __name__ == "__main__":
    main()
