"""The progress of a run, on standard error."""

import os
import sys
from typing import Any

from tqdm import tqdm

from coach.callbacks.base import Callback

_SHOWN = ("loss", "reward", "kl", "accuracy")
_ONLY_IF_ANY = (
    "eval_left_out",
    "eval_reward_failures",
    "eval_ending/context",
    "eval_ending/error",
    "eval_checker_timeouts",
    "eval_tool_errors",
    "eval_cut_turns",
    "eval_retried_rewards",
)


def say(*lines: str) -> None:
    """Print lines without tearing the progress bar."""
    for line in lines:
        tqdm.write(line, file=sys.stderr)


class ProgressBar(Callback):
    """A bar on a terminal, and a line for each step in a pipe. The trainer adds it on rank 0."""

    _bar: Any = None

    def on_fit_start(self) -> None:
        self._steps, self._seconds = 0, 0.0
        total, done = self.trainer.total_steps, self.trainer.step
        self._bar = tqdm(total=total, initial=done, unit="step", dynamic_ncols=True, disable=_has_no_width() or None)

    def on_step_end(self, metrics: dict[str, float]) -> None:
        shown = _listed({name: metrics[name] for name in _SHOWN if name in metrics})
        self._bar.set_postfix_str(shown, refresh=False)
        self._bar.update()
        if self._bar.disable:
            step, total = self.trainer.step, self.trainer.total_steps
            self._steps, self._seconds = self._steps + 1, self._seconds + metrics["step_seconds"]
            left = tqdm.format_interval(self._seconds / self._steps * (total - step))
            say(f"step {step}/{total}: {shown}, {left} left")

    def on_evaluate(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        shown = {name: value for name, value in metrics.items() if name not in _ONLY_IF_ANY or value}
        say(f"evaluation at step {self.trainer.step}: {_listed(shown)}")

    def on_fit_end(self) -> None:
        self.close()

    def close(self) -> None:
        """End the bar's line, so that an error starts on its own."""
        if self._bar is not None:
            self._bar.close()


def _has_no_width() -> bool:
    """A job runner may give a terminal of size 0, on which tqdm shows nothing."""
    try:
        return not os.get_terminal_size(sys.stderr.fileno()).columns
    except (OSError, ValueError, AttributeError):
        return False


def _listed(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
