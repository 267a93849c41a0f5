"""A pipeline's tasks, expert data and worked examples. They are read before any model is loaded."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from pathlib import PureWindowsPath
from typing import Any, cast

from coach.agents.config import IPRConfig
from coach.agents.experts import Demonstration, after_preamble, play_experts
from coach.agents.trajectories import Trajectory
from coach.data.cells import Dropped, brief, check_size, fold, naming
from coach.data.inputs import Data, inputs_of
from coach.data.messages import to_messages
from coach.environments.base import SPLITS, Environment, EnvironmentFactory, Message, Task, build_environment, tasks_of
from coach.errors import CoachError
from coach.keys import subset
from coach.strategies.world import World

_COLUMNS = ("id", "game_file", "conversations", "messages")


@dataclass(frozen=True)
class Tasks:
    """What a run trains and evaluates on."""

    train: list[Task]
    validation: list[Task]
    test: list[Task]
    split_of: dict[Task, str]
    """Every task of the environment, with the split that the environment has it in."""

    @classmethod
    def of(cls, env: Environment, config: IPRConfig) -> "Tasks":
        """The environment's splits, which must not overlap, with `eval_ratio` and `eval_tasks` applied."""
        splits = {split: tasks_of(env, split) for split in SPLITS}
        split_of: dict[Task, str] = {}
        for split, task in ((name, task) for name in SPLITS for task in splits[name]):
            if split_of.setdefault(task, split) != split:
                raise CoachError(f"the task {task!r} is in both {split_of[task]} and {split}: keep the splits apart")
        if config.eval_ratio:
            if splits["validation"]:
                raise CoachError("the environment has validation tasks of its own: leave eval_ratio out")
            splits["validation"] = _subset(splits["train"], max(1, round(config.eval_ratio * len(splits["train"]))))
            held_out = set(splits["validation"])
            splits["train"] = [task for task in splits["train"] if task not in held_out]
        for split in SPLITS:
            if not splits[split]:
                advice = ", or set eval_ratio to take them from its train tasks" if split == "validation" else ""
                raise CoachError(f"the environment has no {split} tasks: give it some{advice}")
        validation, test = (_subset(splits[split], config.eval_tasks) for split in SPLITS[1:])
        return cls(splits["train"], validation, test, split_of)

    def named_by(self, row: Mapping[str, Any]) -> Task:
        """The task of a row: by its `game_file` if it has one, and otherwise by its `id`."""
        if (name := row.get("game_file") or row.get("id")) is None:
            raise CoachError("an expert trajectory needs the id of its task")
        task = self._by_path(str(name)) if row.get("game_file") else self._by_name.get(str(name))
        if task is None:
            raise CoachError(f"{name!r} is no task of the environment, whose first train task is {self.train[0]!r}")
        return task

    def _by_path(self, file: str) -> Task | None:
        """The data may come from another machine, so match the longest suffix of the path that names a task."""
        parts = PureWindowsPath(file).parts  # which takes either kind of slash
        ends = ("/".join(parts[at:]) for at in range(len(parts)))
        return next((self._by_name[end] for end in ends if end in self._by_name), None)

    @cached_property
    def _by_name(self) -> dict[str, Task]:
        return {str(task): task for task in self.split_of}


def _subset(tasks: list[Task], count: int | None) -> list[Task]:
    """`count` tasks, the same under every seed. They are drawn, since the first ones tend to be alike."""
    return subset(tasks, count, "evaluation tasks")


class WithExamples:
    """The environment `env`, with each of `examples` between the instructions and the task."""

    def __init__(self, env: Environment, examples: Sequence[list[Message]]) -> None:
        self._env, self._examples = env, examples

    def reset(self, task: Task) -> list[Message]:
        """Start `task`, whose text is the last message of the opening."""
        opening = self._env.reset(task)
        examples: list[Message] = []
        for example in self._examples:
            examples += after_preamble(example, opening)
            while examples and examples[-1]["role"] != "assistant":  # many templates insist that roles alternate
                examples.pop()
        return [*opening[:-1], *examples, opening[-1]]

    def __getattr__(self, name: str) -> Any:
        # A copy must be wrapped too, since it may be reset to another task later.
        attribute = getattr(self._env, name)
        return (lambda: WithExamples(attribute(), self._examples)) if name == "copy" else attribute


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
    def read(cls, make_env: EnvironmentFactory, data: Data | None, config: IPRConfig, world: World) -> "Inputs":
        """Every rank reads the inputs. An error on any rank is raised on all of them."""
        with world.failing_together():
            inputs = cls._read(make_env, data, config)
        if inputs.held_out:
            world.warn(f"{inputs.held_out} expert trajectories are of validation or test tasks, and are left out")
        return inputs

    @classmethod
    def _read(cls, make_env: EnvironmentFactory, data: Data | None, config: IPRConfig) -> "Inputs":
        with closing(build_environment(make_env)) as env:
            tasks = Tasks.of(env, config)
            if data is None and not hasattr(env, "expert"):
                raise CoachError(f"{type(env).__name__} has no `expert` method: give expert trajectories as data")
        if data is None and config.skip_held_out:
            raise CoachError("skip_held_out has no effect without data: leave it out")
        file = config.worked_example
        example_rows = read_conversations(file, "worked_example", config, None) if file else []
        examples = [messages for _, _, messages in example_rows]
        if data is None:
            return cls(make_env, tasks, config, [*map(Demonstration, tasks.train)], examples)
        demonstrations, train = read_demonstrations(data, tasks, config), set(tasks.train)
        kept = [demonstration for demonstration in demonstrations if demonstration.task in train]
        return cls(make_env, tasks, config, kept, examples, len(demonstrations) - len(kept))

    @property
    def contents(self) -> dict[str, Any]:
        """What must stay the same when a run resumes."""
        return {
            "the environment's tasks": [self.tasks.train, self.tasks.validation, self.tasks.test],
            "data": [[demonstration.task, demonstration.messages] for demonstration in self.demonstrations],
            "worked_example": self.examples,
        }

    def make_agent_env(self) -> Environment:
        """Build an environment that shows the agent the worked examples, if there are any."""
        env = self.make_env()
        return cast(Environment, WithExamples(env, self.examples)) if self.examples else env

    def play_experts(self, world: World) -> list[Trajectory]:
        """Replay the demonstrations in the environment, without the worked examples."""
        from_files = any(
            demonstration.messages for demonstration in self.demonstrations
        )  # then max_rows has been applied to each source
        limit = None if from_files else self.config.max_rows
        return play_experts(self.make_env, self.demonstrations, self.config, world, limit)


def read_demonstrations(data: Data, tasks: Tasks, config: IPRConfig) -> list[Demonstration]:
    """Read expert trajectories. With `skip_held_out`, the caller must drop held-out tasks."""
    demonstrations = []
    for where, row, messages in read_conversations(data, "data", config, config.max_rows):
        with naming(where):
            task = tasks.named_by(row)
        if (split := tasks.split_of[task]) != "train" and not config.skip_held_out:
            raise CoachError(
                f"{where}: {task!r} is a {split} task, which training must not see. Remove such trajectories, or set "
                "skip_held_out"
            )
        demonstrations.append(Demonstration(task, messages, where))
    return demonstrations


def read_conversations(
    data: Data, name: str, config: IPRConfig, limit: int | None
) -> list[tuple[str, dict[str, Any], list[Message]]]:
    """For the first `limit` rows of each source of the setting `name`: the row's place, the row, its conversation."""
    conversations, inputs = [], inputs_of(data, name)
    for source in inputs:
        if source.proportion != 1:
            raise CoachError(f"{source.name}: trajectories take no proportion. To use fewer, set max_rows")
        rows = (record for record in source.records(config, _is_column) if not isinstance(record.value, Dropped))
        for where, row in islice(rows, limit):
            with naming(where):
                conversations.append((where, *_conversation(row)))
    if not conversations:
        raise CoachError(f"there is no trajectory in {', '.join(source.name for source in inputs)}")
    return conversations


def _conversation(row: Any) -> tuple[dict[str, Any], list[Message]]:
    check_size(row)
    columns = {fold(name): cell for name, cell in row.items()} if isinstance(row, Mapping) else {}
    if not (turns := columns.get("conversations") or columns.get("messages")):
        raise CoachError(f"a trajectory is an object with an id and conversations, not {brief(row)}")
    return columns, to_messages(turns, "conversations")


def _is_column(name: str) -> bool:
    return fold(name) in _COLUMNS
