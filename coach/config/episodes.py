"""How agents play."""

from dataclasses import dataclass, field
from typing import Any

from coach.config.base import Config, names_of
from coach.config.rewards import WaitConfig
from coach.config.sampling import SamplingConfig


@dataclass(frozen=True, kw_only=True)
class EnvironmentConfig(Config):
    """The environment."""

    env: str | None = None
    """What the agent acts in: sql, shop, textworld, tools, or file.py:Class."""

    env_args: dict[str, Any] = field(default_factory=dict)
    """The keywords that the environment is built with."""


@dataclass(frozen=True, kw_only=True)
class EpisodeConfig(SamplingConfig, WaitConfig):
    """Episodes. max_new_tokens limits a turn, and max_length the whole conversation."""

    max_turns: int | None = None
    """The most turns that the agent gets. By default the environment's own limit, or 10."""

    invalid_penalty: float = 0.0
    """Taken from an episode's reward for each sampled action that does not parse."""

    limit_penalty: float = 0.0
    """Taken from the reward of an episode that runs out of turns or of context."""

    error_penalty: float | None = None
    """Count an episode in which the environment fails as an outcome, and take this from its reward. By default such an
    episode is left out."""

    parallel_episodes: int = 256
    """The most episodes that a rank has open, each with its own environment. It changes memory and speed only."""

    env_threads: int = 16
    """The most environments that a rank resets or steps at once."""

    env_timeout: float = 600.0
    """The seconds that an environment gets for a reset, a step or to close. Past them, its episode ends as an error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "max_turns", "parallel_episodes", "env_threads")
        self._at_least(0, "invalid_penalty", "limit_penalty", "error_penalty")
        self._within(1, 2**20, "max_turns", "parallel_episodes")
        self._within(1, 2**14, "env_threads")
        self._positive("env_timeout")

    def _refuse_episode_settings(self, when: str) -> None:
        """For a job without an environment. Stored configs have an error_penalty of 0 there."""
        allowed = [*names_of(WaitConfig), *["error_penalty"] * (not self.error_penalty)]
        self._refuse(when, *(name for name in names_of(EpisodeConfig, beyond=SamplingConfig) if name not in allowed))
