"""What a run learns from and is measured on. It is read first, so that a bad file costs no model loading."""

from contextlib import closing
from dataclasses import dataclass
from typing import Any

from coach.agents.config import IPRConfig
from coach.agents.example import WithExamples
from coach.agents.experts import Demonstration, read_conversations, read_demonstrations
from coach.agents.records import Trajectory
from coach.agents.replaying import play_experts
from coach.agents.tasks import Tasks
from coach.environments.base import EnvironmentFactory, Message, build_environment
from coach.errors import CoachError
from coach.strategies.world import World


@dataclass(frozen=True)
class Inputs:
    """The environment, its tasks, the demonstrations and the worked examples."""

    make_env: EnvironmentFactory
    tasks: Tasks
    config: IPRConfig
    demonstrations: list[Demonstration]
    examples: list[list[Message]]
    held_out: int = 0
    """The trajectories in the data that are left out, since their tasks are not for training."""

    @classmethod
    def read(cls, make_env: EnvironmentFactory, data: Any, config: IPRConfig, world: World) -> "Inputs":
        """Each rank reads its own, and an error on one is raised on all."""
        with world.failing_together():
            found = cls._read(make_env, data, config)
        if found.held_out:
            world.warn(f"{found.held_out} expert trajectories are of validation or test tasks, and are left out")
        return found

    @classmethod
    def _read(cls, make_env: EnvironmentFactory, data: Any, config: IPRConfig) -> "Inputs":
        with closing(build_environment(make_env)) as env:
            tasks = Tasks.of(env, config)
            if data is None and not hasattr(env, "expert"):
                raise CoachError(f"{type(env).__name__} has no `expert` method: give expert trajectories as data")
        if data is None and config.skip_held_out:
            raise CoachError("skip_held_out has no effect without data: leave it out")
        file = config.worked_example
        shown = read_conversations(file, "worked_example", config, None) if file else []
        examples = [messages for _, _, messages in shown]
        if data is None:
            return cls(make_env, tasks, config, [*map(Demonstration, tasks.train)], examples)
        given, train = read_demonstrations(data, tasks, config), set(tasks.train)
        kept = [one for one in given if one.task in train]
        return cls(make_env, tasks, config, kept, examples, len(given) - len(kept))

    @property
    def contents(self) -> dict[str, Any]:
        """What must stay the same when a run goes on."""
        return {
            "the environment's tasks": [self.tasks.train, self.tasks.validation, self.tasks.test],
            "data": [[one.task, one.messages] for one in self.demonstrations],
            "worked_example": self.examples,
        }

    def make_played_env(self) -> Any:
        """An environment as the agent sees it."""
        return WithExamples(self.make_env(), self.examples) if self.examples else self.make_env()

    def play_experts(self, world: World) -> list[Trajectory]:
        """The demonstrations as they play, without the worked examples."""
        read = any(one.messages for one in self.demonstrations)  # then max_rows has been applied to each source
        limit = None if read else self.config.max_rows
        return play_experts(self.make_env, self.demonstrations, self.config, world, limit)
