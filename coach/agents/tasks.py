"""The tasks of each split, and which of them a row of expert data means."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import PureWindowsPath
from typing import Any

from coach.agents.config import IPRConfig
from coach.environments.base import SPLITS, Environment, Task, tasks_of
from coach.errors import CoachError
from coach.keys import subset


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
        """The environment's, which must not overlap, with `eval_ratio` and `eval_tasks` applied."""
        listed = {split: tasks_of(env, split) for split in SPLITS}
        split_of: dict[Task, str] = {}
        for split, task in ((name, task) for name in SPLITS for task in listed[name]):
            if split_of.setdefault(task, split) != split:
                raise CoachError(f"the task {task!r} is in both {split_of[task]} and {split}: keep the splits apart")
        if config.eval_ratio:
            if listed["validation"]:
                raise CoachError("the environment has validation tasks of its own: leave eval_ratio out")
            listed["validation"] = _some(listed["train"], max(1, round(config.eval_ratio * len(listed["train"]))))
            held = set(listed["validation"])
            listed["train"] = [task for task in listed["train"] if task not in held]
        for split in SPLITS:
            if not listed[split]:
                advice = ", or set eval_ratio to take them from its train tasks" if split == "validation" else ""
                raise CoachError(f"the environment has no {split} tasks: give it some{advice}")
        validation, test = (_some(listed[split], config.eval_tasks) for split in SPLITS[1:])
        return cls(listed["train"], validation, test, split_of)

    def named_by(self, row: Mapping[str, Any]) -> Task:
        """The task of a row: by its `game_file` if it has one, and otherwise by its `id`."""
        if (name := row.get("game_file") or row.get("id")) is None:
            raise CoachError("an expert trajectory needs the id of its task")
        task = self._by_path(str(name)) if row.get("game_file") else self._by_name.get(str(name))
        if task is None:
            raise CoachError(f"{name!r} is no task of the environment, whose first train task is {self.train[0]!r}")
        return task

    def _by_path(self, file: str) -> Task | None:
        """The file lay elsewhere when the data was made, so the longest end of its path that names a task counts."""
        parts = PureWindowsPath(file).parts  # which takes either kind of slash
        ends = ("/".join(parts[at:]) for at in range(len(parts)))
        return next((self._by_name[end] for end in ends if end in self._by_name), None)

    @cached_property
    def _by_name(self) -> dict[str, Task]:
        return {str(task): task for task in self.split_of}


def _some(tasks: list[Task], count: int | None) -> list[Task]:
    """`count` tasks, the same under every seed. They are drawn, since the first ones tend to be alike."""
    return subset(tasks, count, "evaluation tasks")
