"""Throughput and peak memory."""

import resource
import sys
import time
from dataclasses import dataclass
from typing import Any

import torch

from coach.callbacks.base import Callback
from coach.callbacks.progress import say


@dataclass
class _Phase:
    seconds: float = 0.0
    samples: int = 0
    operations: float = 0.0


class PerformanceEvaluator(Callback):
    """Prints samples a second, TFLOPS per rank and peak memory at the end of a run, and keeps them in `results`.

    A forward pass counts as 2 operations for each parameter and token, and a backward pass as 4. Activations that are
    computed again do not count.
    """

    def __init__(self, *, ignore_episodes: int = 0) -> None:
        self._ignored = ignore_episodes
        self.results: dict[str, float] = {}

    def on_fit_start(self) -> None:
        engines = {role: model.engine for role, model in self.trainer.models.items()}
        self._sizes = {role: sum(shape.numel() for shape in engine.shapes.values()) for role, engine in engines.items()}
        self._phases = {"experience": _Phase(), "learning": _Phase()}
        self._episodes = 0

    def on_episode_start(self, episode: int) -> None:
        self._episodes += 1

    def on_make_experience_start(self) -> None:
        self._started = self._now()

    def on_make_experience_end(self, experience: Any) -> None:
        # The actor passes over each token to sample it, and again to score it unless that is left to the update.
        scored = all(rollout.entropies is not None for rollout in experience.rollouts)
        self._add("experience", experience, 2 * (scored * self._sizes["actor"] + sum(self._sizes.values())))

    def on_learn_batch_start(self) -> None:
        self._started = self._now()

    def on_learn_batch_end(self, metrics: dict[str, float], experience: Any) -> None:
        self._add("learning", experience, 6 * sum(self._sizes[r] for r in self.trainer.optimizers))

    def on_fit_end(self) -> None:
        world = self.trainer.strategy.world
        self.results = {"peak_memory_gib": max(world.all_gather(self._peak_bytes())) / 2**30}
        measured = {name: phase for name, phase in self._phases.items() if phase.seconds}
        for name, phase in measured.items():
            self.results[f"{name}_samples_per_second"] = phase.samples / phase.seconds
            self.results[f"{name}_tflops"] = phase.operations / phase.seconds / world.size / 1e12
        if measured:
            seconds = sum(phase.seconds for phase in measured.values())
            self.results["samples_per_second"] = next(iter(measured.values())).samples / seconds
        if world.rank == 0:
            say("performance: " + ", ".join(f"{name} {value:.3g}" for name, value in self.results.items()))

    def _add(self, name: str, batch: Any, operations_per_token: float) -> None:
        if self._episodes > self._ignored:
            phase = self._phases[name]
            phase.seconds += self._now() - self._started
            for group in getattr(batch, "groups", batch):
                phase.samples += len(group.continuations)
                tokens = len(group.prefix) + sum(len(continuation.ids) for continuation in group.continuations)
                phase.operations += tokens * operations_per_token

    def _now(self) -> float:
        if self.trainer.strategy.device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def _peak_bytes(self) -> int:
        if self.trainer.strategy.device.type == "cuda":
            return torch.cuda.max_memory_allocated()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
