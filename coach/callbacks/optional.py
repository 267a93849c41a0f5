"""The callbacks that a user may add, and building them from the names in `--callback`."""

import inspect
import logging
import math
import re
import resource
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.optim import Optimizer

from coach.callbacks.base import Callback
from coach.callbacks.logs import say
from coach.callbacks.trackers import MLflow, WeightsAndBiases
from coach.config.training import CallbackConfig, class_name
from coach.data import Group
from coach.errors import CoachError
from coach.experience import Experience
from coach.plugins import is_plugin, load_plugin, users_code, with_arguments
from coach.strategies import Strategy

log = logging.getLogger(__name__)
_MODES = {"loss": "min", "reward": "max", "accuracy": "max", "margin": "max", "gain": "max"}


class SaveCheckpoint(Callback):
    """Writes `path`/step-N every `interval` episodes and when the run is stopped. `fit(resume_from=path)` resumes.

    A checkpoint always holds all that the trainer trains, so the other arguments are only checked against it.
    """

    def __init__(
        self,
        path: str | Path,
        interval: int,
        strategy: Strategy | None = None,
        actor: nn.Module | None = None,
        critic: nn.Module | None = None,
        actor_optim: Optimizer | None = None,
        critic_optim: Optimizer | None = None,
    ) -> None:
        if interval < 1:
            raise CoachError(f"the checkpoint interval must be at least 1 episode, not {interval}")
        self.path, self.interval = Path(path), interval
        self._objects = [part for part in (strategy, actor, critic, actor_optim, critic_optim) if part is not None]

    def on_fit_start(self) -> None:
        self.trainer.check_checkpoint_folder(self.path)
        trainers_objects = [self.trainer.strategy, *self.trainer.models.values(), *self.trainer.optimizers.values()]
        if not all(any(part is other for other in trainers_objects) for part in self._objects):
            raise CoachError(
                "SaveCheckpoint was given other objects than the trainer: pass those that `prepare` returned"
            )

    def on_episode_end(self, episode: int) -> None:
        if (episode + 1) % self.interval == 0:
            self.trainer.request_checkpoint(self.path, wait=False)

    def on_stop(self) -> None:
        self.trainer.request_checkpoint(self.path)


class EarlyStopping(Callback):
    """Stops once `metric` has failed `patience` times in a row to beat its best by more than `min_delta`.

    The run's model is then the best one, and not the last.
    `metric` is a name in metrics.jsonl: by default eval_reward, or else eval_loss. In an agent pipeline it is one of a
    round in results.json, by default validation_reward. `mode` says which way is better, where the name does not.
    """

    _state: dict[str, Any]

    def __init__(
        self,
        metric: str | None = None,
        patience: int = 3,
        min_delta: float = 0.0,
        mode: Literal["min", "max"] | None = None,
    ) -> None:
        self.metric, self.patience, self.min_delta = metric, patience, float(min_delta)
        if not isinstance(patience, int) or patience < 1 or not self.min_delta >= 0:
            raise CoachError("EarlyStopping needs a whole patience of at least 1, and a min_delta of at least 0")
        self._mode: str | None = mode
        if metric or mode:
            self._sign(metric or "")
        self._reset()

    def on_fit_start(self) -> None:
        if self.pipeline:
            return
        if self._waits_for_evaluations and not self.trainer.config.eval_steps:
            raise CoachError("EarlyStopping watches the evaluations: set eval_steps, or name a metric of the steps")
        if not self.trainer.resumed:
            self._reset()
        if self._state["best_at"] is not None:
            self.trainer.keep_step(self._state["best_at"])
        self._stop_if_due()

    def on_evaluate(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        if not self.pipeline and self._waits_for_evaluations:
            default = "eval_reward" if "eval_reward" in metrics else "eval_loss"
            self._update(self.metric or default, metrics, self.trainer.step)

    def on_step_end(self, metrics: dict[str, float]) -> None:
        if not self.pipeline and not self._waits_for_evaluations:
            self._update(str(self.metric), metrics, self.trainer.step)

    def on_pipeline_start(self) -> None:
        if self.pipeline and not self.pipeline.round:
            self._reset()
        self._stop_if_due()

    def on_round_end(self, metrics: dict[str, Any]) -> None:
        self._update(self.metric or "validation_reward", metrics, metrics["round"])

    def state_dict(self) -> dict[str, Any]:
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["metric"] == self.metric:  # a resume may watch another one
            self._state = dict(state)

    @property
    def _waits_for_evaluations(self) -> bool:
        return self.metric is None or self.metric.startswith("eval_")

    def _reset(self) -> None:
        self._state = {"metric": self.metric, "best": None, "best_at": None, "at": None, "misses": 0}

    def _sign(self, name: str) -> int:
        # The last word says what is measured, but reward/NAME is one of several rewards, whatever its name.
        word = "reward" if name.startswith(("reward/", "eval_reward/")) else re.split("[_/]", name)[-1]
        mode = self._mode or _MODES.get(word)
        if mode not in ("min", "max"):
            raise CoachError(f"EarlyStopping needs the mode min or max, to know which {name or 'value'} is better")
        return 1 if mode == "max" else -1

    def _update(self, name: str, metrics: dict[str, Any], step: int) -> None:
        if name not in metrics:
            raise CoachError(f"EarlyStopping watches {name}, but there are only {', '.join(metrics)}")
        value, state = metrics[name], self._state
        if step == state["at"]:  # a run that resumes at step 0 evaluates again
            return
        best, state["at"], state["name"] = state["best"], step, name
        if math.isfinite(value) and (best is None or self._sign(name) * (value - best) > self.min_delta):
            state |= {"best": value, "best_at": step, "misses": 0}
            if not self.pipeline:
                self.trainer.keep_step(step)
        else:
            state["misses"] += 1
        self._stop_if_due()

    def _stop_if_due(self) -> None:
        run, state = self.pipeline or self.trainer, self._state
        if state["misses"] < self.patience:
            return
        run.request_stop()
        if run.strategy.rank == 0:
            since = f"{'round' if self.pipeline else 'step'} {state['best_at'] or 0}"
            log.warning("Stopping early: %s has not improved since %s. To go on, raise patience", state["name"], since)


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

    def on_make_experience_end(self, experience: Experience) -> None:
        # The actor passes over each token to sample it, and again to score it unless that is left to the update.
        scored = all(rollout.entropies is not None for rollout in experience.rollouts)
        self._add("experience", experience, 2 * (scored * next(iter(self._sizes.values())) + sum(self._sizes.values())))

    def on_learn_batch_start(self) -> None:
        self._started = self._now()

    def on_learn_batch_end(self, metrics: dict[str, float], experience: Experience | list[Group]) -> None:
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

    def _add(self, name: str, batch: Experience | list[Group], operations_per_token: float) -> None:
        if self._episodes > self._ignored:
            phase = self._phases[name]
            phase.seconds += self._now() - self._started
            for group in batch.groups if isinstance(batch, Experience) else batch:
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


BUILT_IN = {
    kind.__name__: kind for kind in (EarlyStopping, MLflow, PerformanceEvaluator, SaveCheckpoint, WeightsAndBiases)
}


def load_callbacks(config: CallbackConfig) -> list[Callback]:
    """The callbacks that `config` names, each built with its arguments."""
    return [_build_callback(spec, config.callback_args.get(class_name(spec), {})) for spec in config.callback]


def _build_callback(spec: str, args: dict[str, Any]) -> Callback:
    if (kind := load_plugin(spec) if is_plugin(spec) else BUILT_IN.get(spec)) is None:
        raise CoachError(f"unknown callback {spec!r}: choose from {', '.join(BUILT_IN)}, or give file.py:Class")
    if not (inspect.isclass(kind) and issubclass(kind, Callback)):
        raise CoachError(f"{spec} must be a subclass of coach.callbacks.Callback")
    name = class_name(spec)
    build = with_arguments(kind, args, f"the callback {name}", f"callback_args.{name}")
    with users_code(f"the callback {name} cannot be built"):
        return build()
