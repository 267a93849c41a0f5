"""An episode, and the start that it is played from."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from coach.data import Group
from coach.environments.base import Message, Task

Ending = Literal["done", "turns", "context", "error"]


@dataclass(frozen=True)
class Start:
    """One episode to play. Its tokens depend on `key`, and not on the other episodes."""

    task: Task
    key: int
    replay: tuple[Message, ...] = ()
    """The agent's first turns, which are given and not sampled. They count toward the limit of turns."""


@dataclass(frozen=True)
class Episode:
    """A played episode."""

    task: Task
    messages: list[Message]
    """The whole conversation."""
    first_sampled: int
    """The index of the first message that the model wrote, or their number if it wrote none."""
    reward: float
    ending: Ending
    """The environment ended it, it ran out of turns or of context, or the environment failed."""
    turns: int
    """The agent's turns, replayed ones included."""
    invalid: int
    """The sampled actions that did not parse."""
    rows: list[Group]
    """The sampled ids with weight 1, each in exactly the context that it was sampled in. A row has one continuation,
    and a new one starts where a turn's context does not extend the last."""
    error: str | None = None
    scored: bool = True
    """False if it should be left out: the environment's `score` gave None, or it failed without an `error_penalty`."""
    score_error: str | None = None
    """Why the environment's `score` gave none, if that is a failure."""
    tool_errors: tuple[str, ...] = ()
    """The `errors` of the steps on its sampled actions."""
    cut_turns: tuple[int, ...] = ()
    """The numbers of the turns that ran into their limit of tokens, from 1."""
    incidents: tuple[str, ...] = ()
    """The metrics that count what happened as it was scored."""
    notes: frozenset[str] = field(default=frozenset(), compare=False)
    """What coach had to rewrite because the chat template would refuse or drop it."""
    log_probs: np.ndarray = field(default_factory=lambda: np.zeros(0, np.float32), compare=False)
    """The sampler's log-probabilities of the sampled tokens of all rows."""
    versions: frozenset[int] = field(default=frozenset(), compare=False)
    """The versions of the weights that sampled its turns."""
