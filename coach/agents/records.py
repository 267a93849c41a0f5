"""What passes between the stages, and its form in IPR's files."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from coach.environments.base import Message, Task
from coach.environments.records import Episode

Row = dict[str, Any]

State = tuple[Task, str]
"""A task and the actions taken in it, which is all that a step reward depends on."""

_SPEAKERS = {"user": "human", "assistant": "gpt"}
_ROLES = {speaker: role for role, speaker in _SPEAKERS.items()}


def to_turns(messages: Iterable[Message]) -> list[Row]:
    """Messages as IPR writes them. Other roles than its two, and tool calls, stay as they are."""
    return [
        {"from": _SPEAKERS.get(one["role"], one["role"]), "value": one["content"]} | _without(one, "role", "content")
        for one in messages
    ]


def from_turns(turns: Iterable[Row]) -> list[Message]:
    """The messages that `to_turns` was given."""
    return [
        {"role": _ROLES.get(one["from"], one["from"]), "content": one["value"]} | _without(one, "from", "value")
        for one in turns
    ]


def actions_in(messages: Iterable[Message]) -> list[Message]:
    """The assistant's turns."""
    return [message for message in messages if message["role"] == "assistant"]


def state_of(task: Task, actions: Sequence[Message]) -> State:
    """The state after `actions`."""
    return task, json.dumps(actions, sort_keys=True)


@dataclass(frozen=True)
class Trajectory:
    """An episode of the expert or of the agent."""

    task: Task
    messages: list[Message]
    start: int
    """The index of the first message that its author wrote. What comes before was given."""
    reward: float
    ending: str
    """That of an `Episode`. An expert that stops before the environment does has run out of `turns`."""
    invalid: int = 0
    error: str | None = None
    tools: list[Row] = field(default_factory=list)
    scored: bool = True
    """False if the environment failed and there is no error_penalty, so that its reward means nothing."""

    @classmethod
    def of(cls, episode: Episode) -> "Trajectory":
        """The episode without its tokens."""
        own = episode.reward, episode.ending, episode.invalid, episode.error
        return cls(episode.task, episode.messages, episode.first_sampled, *own, scored=episode.scored)

    @property
    def places(self) -> list[int]:
        """The indices of its author's turns."""
        return [at for at in range(self.start, len(self.messages)) if self.messages[at]["role"] == "assistant"]

    @property
    def actions(self) -> list[Message]:
        """Its author's turns."""
        return actions_in(self.messages[self.start :])

    def row(self) -> Row:
        """A row of IPR's expert data, with the other fields beside."""
        own = _without(vars(self), "task", "messages", *["scored"] * self.scored)
        rest = {name: value for name, value in own.items() if value != []}
        return {"id": self.task} | rest | {"conversations": to_turns(self.messages)}

    @classmethod
    def from_row(cls, row: Row) -> "Trajectory":
        """The trajectory that `row` wrote."""
        rest = {name: value for name, value in row.items() if name in cls.__dataclass_fields__}
        return cls(row["id"], from_turns(row["conversations"]), **rest)


@dataclass(frozen=True)
class Side:
    """How the expert or the agent goes on from a shared prefix."""

    author: str
    messages: list[Message]
    """From its first turn to its last."""
    reward: float
    task: Task
    actions: list[Message]
    """The prefix's actions and its first."""
    final: bool
    """Whether its first action ends the episode."""

    @property
    def state(self) -> State:
        """The state after its first action."""
        return state_of(self.task, self.actions)

    @property
    def turns(self) -> int:
        """How many actions it takes."""
        return len(actions_in(self.messages))


@dataclass(frozen=True)
class Branch:
    """The agent's play after the first `step` actions of an expert trajectory."""

    expert: Trajectory
    step: int
    agent: Trajectory

    @property
    def prompt(self) -> list[Message]:
        """What both sides go on from. It is the expert's, so it has no worked example."""
        return self.expert.messages[: self.expert.places[self.step]]

    @property
    def sides(self) -> tuple[Side, Side]:
        """The expert's and the agent's. The agent must have had a turn."""
        return self._side("expert", self.expert, self.step), self._side("agent", self.agent, 0)

    def _side(self, author: str, whole: Trajectory, turn: int) -> Side:
        places = whole.places[turn:]
        messages = whole.messages[places[0] : places[-1] + 1]
        actions = [*self.expert.actions[: self.step], messages[0]]
        return Side(author, messages, whole.reward, whole.task, actions, len(places) == 1 and whole.ending == "done")


def _without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}
