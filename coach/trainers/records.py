"""What the loop and an algorithm hand each other."""

import math
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Plan:
    """How long a run is. A step is taken every `per_step` timesteps, and after the last."""

    timesteps: int
    per_step: int = 1
    per_episode: int = 1
    in_epochs: bool = True
    """Whether the length follows from the number of rows, and was not given in steps or episodes."""

    def end(self, start: "Position") -> int:
        """The timestep at which a run from `start` ends."""
        return self.timesteps + self.in_epochs * start.offset * self.per_step

    def steps(self, start: "Position") -> int:
        """The step at which it does."""
        return start.step + max(0, math.ceil((self.end(start) - start.timestep) / self.per_step))


@dataclass
class Position:
    """Where the last step left the run. Randomness is keyed, so nothing more is needed to go on from there."""

    step: int = 0
    timestep: int = 0
    draws: dict[str, int] = field(default_factory=dict)
    """How many rows were drawn from each stream of data."""
    unlogged: dict[str, float] | None = None
    """The step's metrics, while they wait for an evaluation that a signal may abandon."""
    best: dict[str, float] = field(default_factory=dict)
    """The step and the score of the best evaluation so far."""
    first: dict[str, Any] = field(default_factory=dict)
    """The score of the evaluation before training, whether that is a reward, and the fingerprint of its data."""
    last: dict[str, float] = field(default_factory=dict)
    """The step and the score of the latest evaluation."""
    updates: dict[str, int] = field(default_factory=dict)
    """For each model the updates that changed it, and those that were `skipped` for a gradient that is not finite."""
    offset: int = 0
    """The steps that do not count toward the epochs, since a fork took them on other rows."""


@dataclass(frozen=True)
class Evaluation:
    """What an evaluation found. The checkpoint with the highest `score` is the best."""

    metrics: dict[str, float]
    score: float
    samples: list[dict[str, Any]] = field(default_factory=list)
