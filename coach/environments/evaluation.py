"""Scoring a model on an environment's tasks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist, fmean, stdev
from typing import Any, get_args

from transformers import PreTrainedTokenizerBase

from coach.config.rollouts import MAX_SAMPLES, EpisodeConfig
from coach.environments.base import EnvironmentFactory, Task
from coach.environments.episode import Ending, Episode, Start
from coach.environments.runner import EpisodeRunner
from coach.errors import CoachError
from coach.keys import derive_key
from coach.models import Actor
from coach.rewards.base import INCIDENTS
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.prepared import PreparedModel

_SLICE_TASKS = 1024


def evaluate_episodes(
    actor: Actor | PreparedModel,
    make_env: EnvironmentFactory,
    *,
    tokenizer: PreTrainedTokenizerBase,
    split: str = "test",
    strategy: Strategy | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The mean `reward` on the tasks of `split`, or on its first `max_rows`. The keywords are episode settings.

    The standard error and the 95% interval come from the spread between tasks, since one task's episodes are alike.
    """
    config, seed = EpisodeConfig().with_keywords(settings), world_and_seed(strategy)[1]
    with EpisodeRunner(actor, make_env, tokenizer=tokenizer, config=config, strategy=strategy) as runner:
        if not (tasks := runner.tasks(split)[: config.max_rows]):
            raise CoachError(f"the environment has no {split} tasks: choose another split")
        by_task = list(_play_tasks(runner, tasks, config.num_samples, seed))
    episodes = [episode for group in by_task for episode in group]
    rewards_by_task = ([episode.reward for episode in group if episode.scored] for group in by_task)
    means = [fmean(rewards) for rewards in rewards_by_task if rewards]
    if not means:
        raise CoachError(f"no reward applies to any of the {len(episodes)} episodes: all got None, or failed")
    mean, error, z = fmean(means), standard_error(means), NormalDist().inv_cdf(0.975)
    return {
        "reward": mean,
        "reward_standard_error": error,
        "reward_interval": None if error is None else [mean - z * error, mean + z * error],
        "turns": fmean(episode.turns for episode in episodes),
        "invalid_actions": fmean(episode.invalid for episode in episodes),
        "tool_errors": sum(len(episode.tool_errors) for episode in episodes),
        "cut_turns": sum(len(episode.cut_turns) for episode in episodes),
        **{name: sum(name in episode.incidents for episode in episodes) for name in INCIDENTS},
        "endings": {ending: sum(episode.ending == ending for episode in episodes) for ending in get_args(Ending)},
        "left_out": sum(not episode.scored for episode in episodes),
        "episodes": len(episodes),
        "tasks": len(tasks),
    }


def standard_error(values: Sequence[float]) -> float | None:
    """The standard error of the mean of `values`, or None if there is only one."""
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def _play_tasks(runner: EpisodeRunner, tasks: Sequence[Task], num_samples: int, seed: int) -> Iterator[list[Episode]]:
    """The episodes of each task, without their messages and tokens, so that a large split fits in memory."""
    count = min(_SLICE_TASKS, MAX_SAMPLES // num_samples)
    for first in range(0, len(tasks), count):
        starts = [
            Start(task, derive_key(seed, "evaluation", draw, number))
            for draw, task in enumerate(tasks[first : first + count], first)
            for number in range(num_samples)
        ]
        episodes = [replace(episode, messages=[], rows=[]) for episode in runner.run(starts)]
        yield from (episodes[i : i + num_samples] for i in range(0, len(episodes), num_samples))
