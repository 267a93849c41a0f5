"""The disk space that a run's folder needs."""

import math
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from coach.config.training import TrainConfig
from coach.trainers.memory import GIB, Model

_CHECKPOINT_BYTES = 12
"""For each trained weight: itself and Adam's two moments, in fp32."""


@dataclass(frozen=True)
class DiskEstimate:
    """The tensors in a run's folder at its fullest. Its text compares that with the free space."""

    output: Path
    checkpoint_bytes: int
    checkpoints: int
    export_bytes: int

    @classmethod
    def of(cls, settings: TrainConfig, models: Sequence[Model], rows: int | None, evaluates: bool) -> "DiskEstimate":
        """For a run on so many `rows`, where that is known."""
        in_epochs = rows and math.ceil((settings.epochs or 1) * math.ceil(rows / settings.batch_size))
        steps = settings.max_steps or in_epochs or math.inf
        if settings.keep_checkpoints:  # the best one stays too, and an old one goes only once a new one is whole
            count = min(steps, settings.keep_checkpoints + (evaluates and settings.save_steps > 0) + 1)
        else:
            count = math.ceil(steps / settings.save_steps) if settings.save_steps and steps < math.inf else 1
        sizes, itemsize = models[0].sizes, 4 if settings.export_dtype == "fp32" else 2
        exported = sizes.total * (not settings.adapter_only) + sizes.adapted * sizes.trained
        exports = getattr(settings, "rounds", -1) + 2  # a pipeline keeps each round's model, and a copy of the best
        checkpoint = _CHECKPOINT_BYTES * sum(model.sizes.trained for model in models if model.trains)
        checkpoint += (
            4 * sizes.trained * getattr(settings, "max_staleness", 0)
        )  # the weights that draw the next batches
        return cls(Path(settings.output or "runs"), checkpoint, int(count), itemsize * exported * exports)

    @property
    def bytes(self) -> int:
        """The checkpoints and the exported model together."""
        return self.checkpoints * self.checkpoint_bytes + self.export_bytes

    def __str__(self) -> str:
        path = self.output.absolute()
        free = shutil.disk_usage(next(folder for folder in (path, *path.parents) if folder.exists())).free
        checkpoints = f"{self.checkpoints} checkpoint{'s' * (self.checkpoints != 1)} of {_size(self.checkpoint_bytes)}"
        advice = " That is too little: give another output, or lower keep_checkpoints or export_dtype."
        return (
            f"It needs about {_size(self.bytes)} on disk, for {checkpoints} at a time and {_size(self.export_bytes)} "
            f"of exports. {self.output} has {_size(free)} free.{advice * (free < self.bytes)}"
        )


def _size(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:.1f} MiB"
