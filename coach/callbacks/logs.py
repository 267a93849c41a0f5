"""What a run folder records. The trainer adds these on rank 0."""

from pathlib import Path
from typing import Any

from coach.callbacks.base import Callback
from coach.plugins import redacted
from coach.runs import files


class JsonLogs(Callback):
    """metrics.jsonl, evaluations.jsonl and samples.jsonl."""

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
    """The same numbers under tensorboard/."""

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
