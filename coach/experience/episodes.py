"""Tasks as prompts and episodes as samples, so that the online trainers learn in an environment too."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from coach.config.rollouts import EpisodeConfig
from coach.data import Continuation, Group, Prompt, Rows
from coach.data.report import Report
from coach.data.rows import digest
from coach.environments.base import EnvironmentFactory, Task
from coach.environments.records import Episode, Start
from coach.environments.runner import EpisodeRunner
from coach.experience.records import Sample
from coach.keys import derive_key
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed

_NOTHING = Group((0,), (Continuation((0,), (0.0,)),))
"""Stands for the first row of an episode that ended before the agent's first turn."""


class EpisodeResponder:
    """A `Responder` whose responses are whole episodes, scored by the environment."""

    def __init__(
        self, actor: Any, env: EnvironmentFactory, *, tokenizer: Any, config: EpisodeConfig, strategy: Strategy | None
    ) -> None:
        self.runner = EpisodeRunner(actor, env, tokenizer=tokenizer, config=config, strategy=strategy)
        self._size, self._seed = config.num_samples, world_and_seed(strategy)[1]

    def draw(self, prompts: Sequence[Prompt], purpose: str, first_draw: int) -> list[Sample]:
        """`num_samples` episodes of each task. They depend on the seed, `purpose` and the task's draw."""
        wanted = [
            (draw, Start(prompt.content, derive_key(self._seed, purpose, draw, number)))
            for draw, prompt in enumerate(prompts, first_draw)
            for number in range(self._size)
        ]
        episodes = self.runner.run([start for _, start in wanted])
        return [_sample(draw, episode) for (draw, _), episode in zip(wanted, episodes, strict=True)]

    def score(self, samples: list[Sample]) -> list[Sample]:
        """An episode has its outcome already."""
        return samples


def task_rows(tasks: Sequence[Task]) -> Rows[Prompt]:
    """`tasks` as the prompts of a run."""
    count = len(tasks)
    report = Report(read=count, kept=count, conversations=count, layouts=Counter(tasks=count))
    return Rows.of([Prompt((), task) for task in tasks], [digest(json.dumps(task).encode()) for task in tasks], report)


def _sample(draw: int, episode: Episode) -> Sample:
    first = episode.rows[0] if episode.rows else _NOTHING
    prompt = Prompt(first.prefix, episode.messages[: episode.first_sampled], {"task": episode.task})
    finished = episode.ending in ("done", "error")
    score = episode.reward if episode.scored else None
    failed = not episode.scored and bool(episode.error or episode.score_error)
    own: dict[str, Any] = {"failed": failed, "episode": episode, "incidents": episode.incidents}
    return Sample(draw, prompt, first.continuations[0], None, finished, {}, score, **own)
