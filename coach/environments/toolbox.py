"""Plain Python functions as tools: their schemas, and the results of a model's calls."""

import errno
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

from transformers.utils import DocstringParsingException, TypeHintParsingException, get_json_schema

from coach.environments.base import Message, Step
from coach.errors import CoachError
from coach.plugins import cause_of, load_plugin, redacted
from coach.rewards.waiting import Running

Tool = Callable[..., Any]
Tools = Sequence[str | Tool] | str | Tool

_BAD_PATHS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError)
_OUTAGES = (401, 408, 429, *range(500, 600))
"""The HTTP statuses that no other arguments would have avoided."""


class Toolbox:
    """One tool or several, each a function or `file.py:function`."""

    def __init__(self, tools: Tools) -> None:
        self._functions: dict[str, Tool] = {}
        for spec in tools if isinstance(tools, list | tuple) else [tools]:
            function = load_plugin(spec) if isinstance(spec, str) else spec
            if not callable(function) or not hasattr(function, "__name__"):
                raise CoachError(f"a tool is a function or file.py:function, not {spec!r}")
            if self._functions.setdefault(function.__name__, function) is not function:
                raise CoachError(f"two tools are named {function.__name__}: rename one")
        if not self._functions:
            raise CoachError("the environment tools needs a tool: --env_args '{tools: [file.py:function]}'")
        self.schemas = [_schema(function) for function in self._functions.values()]

    def answer(self, tool_calls: Sequence[dict[str, Any]]) -> Step:
        """A result for each call. The step is invalid if one names no tool, or not the tool's parameters.

        The model reads what a tool raises, unless that is a failure of the infrastructure, which ends the episode.
        """
        results: list[Message] = []
        errors: list[str] = []
        invalid = False
        for call in tool_calls:
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            mistake = self._mistake(name, arguments)
            invalid |= mistake is not None
            try:
                content = mistake or self._result(name, arguments)
            except (Exception, SystemExit) as error:  # a tool that runs the model's code may meet exit()
                errors.append(f"the tool {name} raised {cause_of(error, own_frames=2)}")
                if _is_outage(error):
                    raise CoachError(errors[-1]) from error
                content = redacted(f"Error: {type(error).__name__}: {error}")
            results.append({"role": "tool", "name": name, "content": content})
        return Step(results, invalid=invalid, errors=errors)

    def _mistake(self, name: str, arguments: dict[str, Any]) -> str | None:
        if name not in self._functions:
            return f"Error: there is no tool {name}. The tools are {', '.join(self._functions)}."
        try:
            inspect.signature(self._functions[name]).bind(**arguments)
        except TypeError as error:
            return f"Error: {name}: {error}"
        return None

    def _result(self, name: str, arguments: dict[str, Any]) -> str:
        value = self._functions[name](**arguments)
        if inspect.isawaitable(value):
            value = Running(lambda: value).result()
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def _is_outage(error: BaseException | None) -> bool:
    """Whether a network, a service or the system failed. Clients wrap such errors in their own, so causes count."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        holder = getattr(error, "response", None)
        statuses = (getattr(one, name, None) for one in (error, holder) for name in ("status_code", "status"))
        if status := next((one for one in statuses if isinstance(one, int) and 400 <= one < 600), None):
            return status in _OUTAGES
        if isinstance(error, OSError):
            return not isinstance(error, (*_BAD_PATHS, ValueError)) and error.errno not in (
                errno.ENAMETOOLONG,
                errno.EINVAL,
            )
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return False


def _schema(function: Tool) -> dict[str, Any]:
    try:
        return get_json_schema(function)
    except (DocstringParsingException, TypeHintParsingException, NameError) as error:
        raise CoachError(
            f"the tool {function.__name__} needs type hints, and a docstring whose `Args:` describe each parameter: "
            f"{error}"
        ) from None
