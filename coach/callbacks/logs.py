"""The callbacks that a trainer adds on rank 0: the run folder's logs, and the progress on standard error."""

import os
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from coach.callbacks.base import Callback
from coach.plugins import redacted
from coach.runs import files

_SHOWN = ("loss", "reward", "kl", "accuracy")
_HIDDEN_IF_ZERO = (
    "eval_left_out",
    "eval_reward_failures",
    "eval_ending/context",
    "eval_ending/error",
    "eval_checker_timeouts",
    "eval_tool_errors",
    "eval_cut_turns",
    "eval_retried_rewards",
)


class JsonLogs(Callback):
    """Writes metrics.jsonl, evaluations.jsonl and samples.jsonl."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def on_step_end(self, metrics: dict[str, float]) -> None:
        files.append_rows(self._folder / files.METRICS, [metrics])

    def on_evaluate(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        step = {"step": self.trainer.step}
        files.append_rows(self._folder / files.EVALUATIONS, [step | metrics])
        if samples:
            files.append_rows(self._folder / files.SAMPLES, (step | sample for sample in redacted(samples)))


class TensorBoard(Callback):
    """Writes the same metrics under tensorboard/."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder / "tensorboard"

    def on_fit_start(self) -> None:
        from torch.utils.tensorboard import SummaryWriter  # slow to import

        # TensorBoard then hides what an earlier start wrote from this step on.
        self._writer = SummaryWriter(str(self._folder), purge_step=self.trainer.step + 1 if self.trainer.step else 0)

    def on_step_end(self, metrics: dict[str, float]) -> None:
        self._write({name: value for name, value in metrics.items() if not name.startswith("eval_")})

    def on_evaluate(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        self._write(metrics)

    def on_fit_end(self) -> None:
        self._writer.close()

    def _write(self, metrics: dict[str, float]) -> None:
        with files.writing(self._folder):
            for name, value in metrics.items():
                if name != "step" and isinstance(value, int | float):
                    self._writer.add_scalar(name, value, self.trainer.step)
            self._writer.flush()


def say(*lines: str) -> None:
    """Print lines without tearing the progress bar."""
    for line in lines:
        tqdm.write(line, file=sys.stderr)


class ProgressBar(Callback):
    """A bar on a terminal, and a line for each step in a pipe. The trainer adds it on rank 0."""

    _bar: tqdm | None = None

    def on_fit_start(self) -> None:
        self._steps, self._seconds = 0, 0.0
        total, done = self.trainer.total_steps, self.trainer.step
        self._bar = tqdm(total=total, initial=done, unit="step", dynamic_ncols=True, disable=_has_no_width() or None)

    def on_step_end(self, metrics: dict[str, float]) -> None:
        assert self._bar is not None
        shown = _format_metrics({name: metrics[name] for name in _SHOWN if name in metrics})
        self._bar.set_postfix_str(shown, refresh=False)
        self._bar.update()
        if self._bar.disable:
            step, total = self.trainer.step, self.trainer.total_steps
            self._steps, self._seconds = self._steps + 1, self._seconds + metrics["step_seconds"]
            left = tqdm.format_interval(self._seconds / self._steps * (total - step))
            say(f"step {step}/{total}: {shown}, {left} left")

    def on_evaluate(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        shown = {name: value for name, value in metrics.items() if name not in _HIDDEN_IF_ZERO or value}
        say(f"evaluation at step {self.trainer.step}: {_format_metrics(shown)}")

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


def _format_metrics(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in metrics.items())
