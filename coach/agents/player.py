"""Episodes for the stages, played by a model that is loaded only if there are any."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from coach.agents.config import IPRConfig
from coach.agents.records import Trajectory
from coach.config.rollouts import EpisodeConfig
from coach.environments.base import EnvironmentFactory
from coach.environments.records import Start
from coach.environments.runner import EpisodeRunner
from coach.strategies import Strategy

CHUNK = 1024
"""How many episodes are in memory with their tokens at one time."""

_GREEDY = {"do_sample": False, "temperature": 1.0, "top_k": None, "top_p": 1.0}


@dataclass(frozen=True)
class Player:
    """Every rank calls it alike, and gets all the episodes."""

    strategy: Strategy
    make_env: EnvironmentFactory
    tokenizer: Any
    config: IPRConfig
    say: Callable[[str], None]

    def play(self, load: Callable[[], Any], starts: Sequence[Start], *, greedy: bool) -> list[Trajectory]:
        """Play `starts` with the model that `load` gives."""
        if not starts:
            return []
        config = self.config.part(
            EpisodeConfig, num_samples=1, max_rows=None, eval_ratio=None, **(_GREEDY if greedy else {})
        )
        options = {"tokenizer": self.tokenizer, "config": config, "strategy": self.strategy}
        played: list[Trajectory] = []
        with EpisodeRunner(load(), self.make_env, **options) as runner:
            for first in range(0, len(starts), CHUNK):
                played += map(Trajectory.of, runner.run(starts[first : first + CHUNK]))
                if len(starts) > CHUNK:
                    self.say(f"{len(played):,} of {len(starts):,} episodes")
        return played
