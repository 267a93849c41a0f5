"""The one call behind which all rewards stand."""

import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from coach.errors import CoachError

Content = Any
"""A text, a list of messages, or a list of ids where no tokenizer can decode them."""

RETRIED, TIMED_OUT = "retried_rewards", "checker_timeouts"
INCIDENTS = (RETRIED, TIMED_OUT)
"""The metrics that count samples: those on which a function was called again, and those too costly for a rule."""


class Turn(NamedTuple):
    """The policy's last turn, decoded with its special tokens, among which may be the marks of reasoning."""

    context: str = ""
    text: str | None = None


@dataclass(frozen=True)
class Call:
    """Samples for a reward. Every sequence has an entry for each."""

    prompts: Sequence[Content]
    completions: Sequence[Content]
    columns: Mapping[str, Sequence[Any]]
    turns: Sequence[Turn] = ()
    """Empty unless coach sampled the completions, and a rule reads them."""


class Verdict(NamedTuple):
    """What a reward makes of one sample. Without a score or an error, the reward does not apply."""

    score: float | None = None
    level: int | None = None
    error: str | None = None
    incidents: tuple[str, ...] = ()
    """Those of `INCIDENTS` that count this sample."""


class RewardFailed(CoachError):
    """A reward raised for a whole call. `on_reward_error` can skip this, but not a reward that is set up wrongly."""


class Reward:
    """Scores completions. `name` is what its mean is logged under."""

    name: str = "reward"
    model: Any = None
    """The model that scores, if one does."""

    def __call__(
        self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any
    ) -> list[float | None]:
        """A score for each completion, or None where this reward does not apply. Each column has a value for each."""
        raise NotImplementedError


class CodedReward(Reward):
    """A function or a rule. Unlike a model, it may fail on one sample and still score the others."""

    def __call__(
        self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any
    ) -> list[float | None]:
        return [verdict.score for verdict in accepted(self.judge(Call(prompts, completions, columns)))]

    def judge(self, call: Call) -> list[Verdict]:
        """A verdict on each sample."""
        raise NotImplementedError


def first_error(verdicts: Iterable[Verdict]) -> str | None:
    """The error of the first verdict that is one."""
    return next((verdict.error for verdict in verdicts if verdict.error), None)


def accepted(verdicts: Sequence[Verdict]) -> Sequence[Verdict]:
    """`verdicts`, if none is an error."""
    if error := first_error(verdicts):
        raise CoachError(error)
    return verdicts


def checked(name: str, score: Any, prompt: Content, completion: Content) -> float | None:
    """`score` as a float, if it is a finite number or None."""
    if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
        shown = "NaN" if score != score else repr(score)
        raise CoachError(
            f"the reward {name} gave {shown} to {describe(prompt, completion)}. A score must be a finite number, "
            "or None where the reward does not apply"
        )
    return None if score is None else float(score)


def clip(content: Any) -> str:
    """A value, short enough for an error message."""
    try:
        text = repr(content)
    except RecursionError:
        text = reprlib.repr(content)
    return text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}"


def describe(prompt: Content, *completions: Content) -> str:
    """Samples of one prompt, short enough for an error message."""
    more = f", or one of {len(completions) - 1} more," if len(completions) > 1 else ""
    return f"the completion {clip(completions[0])}{more} of the prompt {clip(prompt)}"
