"""Python functions as rewards, under TRL's contract."""

import asyncio
import inspect
from collections.abc import Callable, Container, Sequence
from typing import Any

from coach.errors import CoachError
from coach.plugins import cause_of
from coach.rewards.base import Call, CodedReward, RewardFailed, Verdict, checked, describe
from coach.rewards.waiting import Running

_FAILURES = (Exception, SystemExit, asyncio.CancelledError)
"""A function that runs the policy's code may meet `exit()`, which must not end the run as if all were well."""


class FunctionReward(CodedReward):
    """Calls `function` with those of `prompts`, `completions`, `completion_ids` and the columns that it takes."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self._function = function
        body = getattr(function, "forward", function)
        self._parameters = inspect.signature(body).parameters
        self.name = name or getattr(function, "__name__", type(function).__name__).strip("<>")
        self.is_async = any(map(inspect.iscoroutinefunction, (body, inspect.unwrap(body), type(function).__call__)))

    def judge(self, call: Call) -> list[Verdict]:
        args, kwargs = self._arguments(call)
        try:
            scores = self._function(*args, **kwargs)
            if inspect.isawaitable(scores):
                scores = Running(lambda: scores).result()
        except _FAILURES as error:
            raise RewardFailed(f"the reward {self.name} raised {cause_of(error)}") from error
        return self._verdicts(scores, call)

    async def judge_async(self, call: Call) -> list[Verdict]:
        """As `judge`, for a function that `is_async`."""
        args, kwargs = self._arguments(call)
        try:
            scores = self._function(*args, **kwargs)
            if inspect.isawaitable(scores):  # a decorator may have run it already
                scores = await scores
        except _FAILURES as error:
            raise RewardFailed(f"the reward {self.name} raised {cause_of(error)}") from error
        return self._verdicts(scores, call)

    def _verdicts(self, scores: Any, call: Call) -> list[Verdict]:
        count = len(call.completions)
        if hasattr(scores, "tolist"):
            scores = scores.tolist()
        if not isinstance(scores, list | tuple) or len(scores) != count:
            found = f"{len(scores)} scores" if isinstance(scores, list | tuple) else f"a {type(scores).__name__}"
            raise CoachError(f"the reward {self.name} returned {found}, not a list of {count}, one a completion")
        return [
            Verdict(error=f"the reward {self.name} raised {cause_of(score)}\non {describe(*sample)}")
            if isinstance(score, Exception)
            else Verdict(checked(self.name, score, *sample))
            for score, *sample in zip(scores, call.prompts, call.completions, strict=True)
        ]

    def _arguments(self, call: Call) -> tuple[list[Any], dict[str, Any]]:
        offered = {**call.columns, "prompts": list(call.prompts), "completions": list(call.completions)}
        named = [p for p in self._parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        args = []
        if _renames_completions(named, offered):
            args, named = [offered.pop("prompts"), offered.pop("completions")], named[2:]
        if missing := [p.name for p in named if p.default is p.empty and p.name not in offered]:
            raise CoachError(
                f"the reward {self.name} needs {', '.join(missing)}, but there is only {', '.join(offered)}"
            )
        if any(p.kind is p.VAR_KEYWORD for p in self._parameters.values()):
            return args, offered
        return args, {p.name: offered[p.name] for p in named if p.name in offered}


def _renames_completions(named: Sequence[inspect.Parameter], offered: Container[str]) -> bool:
    """Whether the first two are the prompts and the completions under other names, as in `lambda p, c: ...`."""
    if len(named) < 2 or any(p.name == "completions" for p in named):
        return False
    first_unknown, second_unknown = (p.name not in offered and p.default is p.empty for p in named[:2])
    return second_unknown and (first_unknown or named[0].name == "prompts")
