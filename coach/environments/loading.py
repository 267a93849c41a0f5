"""From the name of an environment to a function that builds it."""

import inspect
import pkgutil
from functools import partial
from typing import Any

from coach.environments.base import Environment, EnvironmentFactory
from coach.errors import CoachError
from coach.plugins import is_plugin, load_plugin, users_code, with_arguments

BUILT_IN = {
    "sql": "coach.environments.sql:SQLEnvironment",
    "shop": "coach.environments.shop:ShopEnvironment",
    "textworld": "coach.environments.textworld:TextWorldEnvironment",
    "tools": "coach.environments.tools:load_tools",
}

_METHODS = ("tasks", "reset", "step", "close")


def load_environment(spec: str | EnvironmentFactory, /, **args: Any) -> EnvironmentFactory:
    """What builds `sql`, `shop`, `textworld`, `tools`, `file.py:Class` or a class, with the keywords `args`."""
    kind: Any = _find(spec) if isinstance(spec, str) else spec
    name = spec if isinstance(spec, str) else getattr(spec, "__name__", type(spec).__name__)
    _check_factory(kind)
    if inspect.isclass(kind):
        _check_methods(kind, name)
    if spec != "tools":
        return with_arguments(kind, args, f"the environment {name}", "env_args")
    # `load_tools` reads its data and loads its rewards once, and itself gives what builds an environment.
    own = {"tools": args.pop("tools")} if "tools" in args else {}  # the rest are settings, such as a system prompt
    return with_arguments(partial(kind, **args), own, f"the environment {name}", "env_args")()


def built(make_env: EnvironmentFactory) -> Environment:
    """A new environment, which has the protocol's methods."""
    _check_factory(make_env)
    with users_code("the environment cannot be built"):
        env = make_env()
    _check_methods(env, type(env).__name__)
    return env


def _find(spec: str) -> Any:
    if spec in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[spec])
    if is_plugin(spec):
        return load_plugin(spec)
    raise CoachError(f"unknown environment {spec!r}: choose from {', '.join(BUILT_IN)}, or give file.py:Class")


def _check_factory(make_env: Any) -> None:
    if not callable(make_env):
        raise CoachError(
            f"many environments are built, so give a class or a function that builds one, not {type(make_env).__name__}"
        )


def _check_methods(env: Any, name: str) -> None:
    if missing := [method for method in _METHODS if not callable(getattr(env, method, None))]:
        raise CoachError(f"the environment {name} lacks {' and '.join(missing)}: it needs {', '.join(_METHODS)}")
