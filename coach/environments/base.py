"""The `Environment` protocol, and building an environment from its name. It speaks in messages, and not in tokens."""

import inspect
import pkgutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, Protocol

from coach.errors import CoachError
from coach.keys import uniform
from coach.plugins import is_plugin, load_plugin, users_code, with_arguments

Message = dict[str, Any]
"""`role` and `content`, as a chat template takes them."""

Task = int | str
"""Names one task among all splits. It is the `id` of an expert trajectory."""

SPLITS = ("train", "validation", "test")

BUILT_IN = {
    "sql": "coach.environments.sql:SQLEnvironment",
    "shop": "coach.environments.shop:ShopEnvironment",
    "textworld": "coach.environments.textworld:TextWorldEnvironment",
    "openenv": "coach.environments.openenv:OpenEnvEnvironment",
    "tools": "coach.environments.tools:load_tools",
}

_METHODS = ("tasks", "reset", "step", "close")


@dataclass(frozen=True)
class Step:
    """What an action led to. An episode's outcome is the sum of its steps' rewards."""

    messages: list[Message] = field(default_factory=list)
    """What the agent reads next."""
    reward: float = 0.0
    done: bool = False
    invalid: bool = False
    """Whether the action did not parse. It uses up a step, and is counted."""
    errors: Sequence[str] = field(default=(), compare=False)
    """Failures that the action caused, such as a tool's on bad arguments. They are shown and counted, and the episode
    goes on. For a failure that is not the agent's, raise."""


class Environment(Protocol):
    """Plays one episode at a time. The same task and actions must give the same steps.

    Many are built, and they are called from several threads, each from one at a time. One may also have:

    - `max_turns`, the most turns that the agent gets;
    - `stop_strings`, texts that end a turn;
    - `tools`, JSON schemas for the chat template;
    - `copy()`, another environment in the same state, which saves replaying the actions;
    - `expert(task)`, the texts of the turns of a demonstration, or None if there is none for that task;
    - `score(episodes)`, a further reward for each played `Episode`, None to leave it out, or an exception to leave
      it out as a failure. Every rank calls it with all episodes, in the main thread, and rank 0's scores count.
    """

    def tasks(self, split: str) -> Sequence[Task]:
        """The tasks of `train`, `validation` or `test`. A split may be empty."""

    def reset(self, task: Task) -> list[Message]:
        """Start `task`. Gives the conversation up to the agent's first turn."""

    def step(self, message: Message) -> Step:
        """Act on the agent's turn."""

    def close(self) -> None:
        """Free what the environment holds."""


EnvironmentFactory = Callable[[], Environment]
"""A class, or a function that builds an environment."""


def check_split(split: str) -> None:
    """Refuse a name that is not among `SPLITS`."""
    if split not in SPLITS:
        raise CoachError(f"unknown split {split!r}: choose from {', '.join(SPLITS)}")


def tasks_of(env: Environment, split: str) -> list[Task]:
    """What `env` lists for `split`, as plain numbers and texts."""
    check_split(split)
    with users_code(f"the environment cannot list its {split} tasks"):
        tasks = list(env.tasks(split))
    if invalid := [task for task in tasks if not isinstance(task, Integral | str)]:
        raise CoachError(
            f"a task is a whole number or a text, not {invalid[0]!r:.60}: list the tasks' indexes or names, and "
            "look them up in reset"
        )
    return [str(task) if isinstance(task, str) else int(task) for task in tasks]


def drawn_split(*name: str, validation_share: float, test_share: float) -> str:
    """The split of a task that comes without one. It depends on `name` alone, so it stays as tasks are added."""
    draw = uniform(*name)
    return "validation" if draw < validation_share else "test" if draw >= 1 - test_share else "train"


def load_environment(spec: str | EnvironmentFactory, /, **args: Any) -> EnvironmentFactory:
    """A factory of one of `BUILT_IN`, of `file.py:Class` or of a class, with the keywords `args`."""
    if not isinstance(spec, str):
        factory: Any = spec
    elif spec in BUILT_IN:
        factory = pkgutil.resolve_name(BUILT_IN[spec])
    elif is_plugin(spec):
        factory = load_plugin(spec)
    else:
        raise CoachError(f"unknown environment {spec!r}: choose from {', '.join(BUILT_IN)}, or give file.py:Class")
    name = spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)
    _check_factory(factory)
    if inspect.isclass(factory):
        _check_methods(factory, name)
    if spec != "tools":
        return with_arguments(factory, args, f"the environment {name}", "env_args")
    # `load_tools` reads its data and loads its rewards once, and returns the factory.
    tools = {"tools": args.pop("tools")} if "tools" in args else {}  # the others are settings, and not env_args
    return with_arguments(partial(factory, **args), tools, f"the environment {name}", "env_args")()


def build_environment(make_env: EnvironmentFactory) -> Environment:
    """A new environment, which has the protocol's methods."""
    _check_factory(make_env)
    with users_code("the environment cannot be built"):
        env = make_env()
    _check_methods(env, type(env).__name__)
    return env


def _check_factory(make_env: object) -> None:
    if not callable(make_env):
        raise CoachError(
            f"many environments are built, so give a class or a function that builds one, not {type(make_env).__name__}"
        )


def _check_methods(env: object, name: str) -> None:
    if missing := [method for method in _METHODS if not callable(getattr(env, method, None))]:
        raise CoachError(f"the environment {name} lacks {' and '.join(missing)}: it needs {', '.join(_METHODS)}")
