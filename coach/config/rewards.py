"""Where scores come from."""

from collections.abc import Sized
from dataclasses import dataclass, field
from typing import Literal

from coach.config.base import Config
from coach.errors import CoachError


@dataclass(frozen=True, kw_only=True)
class WaitConfig(Config):
    """Waiting for rewards and environments."""

    stall_timeout: float | None = None
    """End the run if a reward or an environment completes nothing for so many seconds. By default an hour, or twice
    its reward_timeout or env_timeout if that is longer."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("stall_timeout")

    def stall_seconds(self, call_timeout: float | None) -> float:
        """What `stall_timeout` means for code whose single calls may take `call_timeout` seconds."""
        return self.stall_timeout or max(3600, 2 * (call_timeout or 0))


@dataclass(frozen=True, kw_only=True)
class ScoringConfig(WaitConfig):
    """Calling rewards."""

    reward_timeout: float | None = None
    """Seconds that a function or a rule may take for one prompt's samples. By default, no limit."""

    reward_retries: int = 2
    """How often a function is called again, after a pause, on a prompt that it failed on. 0 turns that off."""

    on_reward_error: Literal["stop", "skip"] = "stop"
    """What a reward does that still raises or passes its time limit: stop the run, or leave the sample out, counted."""

    normalize_reward: bool = False
    """Give a reward model's score s as (s - mean) / (std + 1e-8), with the statistics that `coach rm` stored."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("reward_timeout")
        self._within(0, 100, "reward_retries")

    def check_normalizing(self, reward_models: Sized) -> None:
        """Refuse `normalize_reward` if there are no `reward_models` for it to apply to."""
        if self.normalize_reward and not reward_models:
            raise CoachError("normalize_reward has no effect, since no reward is a reward model: leave it out")


@dataclass(frozen=True, kw_only=True)
class RewardConfig(ScoringConfig):
    """The reward."""

    reward: list[str] = field(default_factory=list)
    """One or more rewards: a reward model or classifier (hub name or folder), file.py:function, kk, gsm8k or math."""

    reward_weights: list[float] = field(default_factory=list)
    """A weight for each reward. By default, all 1."""

    reward_label: str | None = None
    """The label whose probability is a classifier's score, by name or number. By default the one that is plainly
    good, such as positive or safe."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.reward:  # otherwise the data may pick the rules
            check_weights(self.reward, self.reward_weights)


def check_weights(rewards: Sized, weights: Sized) -> None:
    """Refuse `weights` unless there is one for each reward, or none at all."""
    if weights and len(weights) != len(rewards):
        raise CoachError(f"there are {len(rewards)} rewards but {len(weights)} reward_weights")
