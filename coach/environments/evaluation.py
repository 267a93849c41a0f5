"""Scoring a model on an environment's tasks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist, fmean, stdev
from typing import Any, get_args

from coach.config.rollouts import MAX_SAMPLES, EpisodeConfig
from coach.environments.base import EnvironmentFactory, Task
from coach.environments.records import Ending, Episode, Start
from coach.environments.runner import EpisodeRunner
from coach.errors import CoachError
from coach.keys import derive_key
from coach.rewards.base import INCIDENTS
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed

_SLICE_TASKS = 1024


def evaluate_episodes(
    actor: Any,
    make_env: EnvironmentFactory,
    *,
    tokenizer: Any,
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
        by_task = list(_played(runner, tasks, config.num_samples, seed))
    episodes = [one for own in by_task for one in own]
    means = [fmean(rewards) for own in by_task if (rewards := [one.reward for one in own if one.scored])]
    if not means:
        raise CoachError(f"no reward applies to any of the {len(episodes)} episodes: all got None, or failed")
    mean, error, z = fmean(means), standard_error(means), NormalDist().inv_cdf(0.975)
    return {
        "reward": mean,
        "reward_standard_error": error,
        "reward_interval": None if error is None else [mean - z * error, mean + z * error],
        "turns": fmean(one.turns for one in episodes),
        "invalid_actions": fmean(one.invalid for one in episodes),
        "tool_errors": sum(len(one.tool_errors) for one in episodes),
        "cut_turns": sum(len(one.cut_turns) for one in episodes),
        **{name: sum(name in one.incidents for one in episodes) for name in INCIDENTS},
        "endings": {ending: sum(one.ending == ending for one in episodes) for ending in get_args(Ending)},
        "left_out": sum(not one.scored for one in episodes),
        "episodes": len(episodes),
        "tasks": len(tasks),
    }


def standard_error(values: Sequence[float]) -> float | None:
    """Of the mean of `values`, or None if there is only one."""
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def _played(runner: EpisodeRunner, tasks: Sequence[Task], size: int, seed: int) -> Iterator[list[Episode]]:
    """`size` episodes of each task. Their messages and tokens are dropped, so that a large split fits in memory."""
    count = min(_SLICE_TASKS, MAX_SAMPLES // size)
    for first in range(0, len(tasks), count):
        starts = [
            Start(task, derive_key(seed, "evaluation", draw, number))
            for draw, task in enumerate(tasks[first : first + count], first)
            for number in range(size)
        ]
        episodes = [replace(one, messages=[], rows=[]) for one in runner.run(starts)]
        yield from (episodes[at : at + size] for at in range(0, len(episodes), size))
