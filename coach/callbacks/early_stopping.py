"""Ending a run that no longer improves."""

import logging
import math
import re
from typing import Any, Literal

from coach.callbacks.base import Callback
from coach.errors import CoachError

log = logging.getLogger(__name__)

_MODES = {"loss": "min", "reward": "max", "accuracy": "max", "margin": "max", "gain": "max"}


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
            self._see(self.metric or default, metrics, self.trainer.step)

    def on_step_end(self, metrics: dict[str, float]) -> None:
        if not self.pipeline and not self._waits_for_evaluations:
            self._see(str(self.metric), metrics, self.trainer.step)

    def on_pipeline_start(self) -> None:
        if self.pipeline and not self.pipeline.round:
            self._reset()
        self._stop_if_due()

    def on_round_end(self, metrics: dict[str, Any]) -> None:
        self._see(self.metric or "validation_reward", metrics, metrics["round"])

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

    def _see(self, name: str, metrics: dict[str, Any], at: int) -> None:
        if name not in metrics:
            raise CoachError(f"EarlyStopping watches {name}, but there are only {', '.join(metrics)}")
        value, state = metrics[name], self._state
        if at == state["at"]:  # a run that resumes at step 0 evaluates again
            return
        best, state["at"], state["name"] = state["best"], at, name
        if math.isfinite(value) and (best is None or self._sign(name) * (value - best) > self.min_delta):
            state |= {"best": value, "best_at": at, "misses": 0}
            if not self.pipeline:
                self.trainer.keep_step(at)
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
