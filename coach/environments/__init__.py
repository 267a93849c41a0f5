"""Environments, and the runner that plays episodes in them."""

import importlib
from typing import TYPE_CHECKING, Any

from coach.config.rollouts import EpisodeConfig
from coach.environments.base import Environment, Step, load_environment

if TYPE_CHECKING:
    from coach.environments.episode import Episode, Start
    from coach.environments.evaluation import evaluate_episodes
    from coach.environments.runner import EpisodeRunner
    from coach.environments.shop import ShopEnvironment
    from coach.environments.sql import SQLEnvironment
    from coach.environments.textworld import TextWorldEnvironment

__all__ = [
    "Environment",
    "Episode",
    "EpisodeConfig",
    "EpisodeRunner",
    "SQLEnvironment",
    "ShopEnvironment",
    "Start",
    "Step",
    "TextWorldEnvironment",
    "evaluate_episodes",
    "load_environment",
]

_MODULES = {
    "Episode": "episode",
    "EpisodeRunner": "runner",
    "SQLEnvironment": "sql",
    "ShopEnvironment": "shop",
    "Start": "episode",
    "TextWorldEnvironment": "textworld",
    "evaluate_episodes": "evaluation",
}


def __getattr__(name: str) -> Any:
    """Import these lazily: the processes that an environment starts import this package, and do not need torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
