"""Trajectories, their form in IPR's files, and the preference pairs that come of them.

The agent branches off an expert trajectory. A branch at the first step may give an outcome pair, and a later one a step
pair.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from coach.agents.config import IPRConfig
from coach.environments.base import Message, Task
from coach.environments.episode import Episode

Row = dict[str, Any]

State = tuple[Task, str]
"""A task and the actions taken in it, which is all that a step reward depends on."""

_SPEAKERS = {"user": "human", "assistant": "gpt"}
_ROLES = {speaker: role for role, speaker in _SPEAKERS.items()}


def to_turns(messages: Iterable[Message]) -> list[Row]:
    """Messages as IPR writes them. Other roles than its two, and tool calls, stay as they are."""
    return [
        {"from": _SPEAKERS.get(message["role"], message["role"]), "value": message["content"]}
        | _without(message, "role", "content")
        for message in messages
    ]


def from_turns(turns: Iterable[Row]) -> list[Message]:
    """The messages that `to_turns` was given."""
    return [
        {"role": _ROLES.get(turn["from"], turn["from"]), "content": turn["value"]} | _without(turn, "from", "value")
        for turn in turns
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
    """The index of the first action. The messages before it are the prompt."""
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
        outcome = episode.reward, episode.ending, episode.invalid, episode.error
        return cls(episode.task, episode.messages, episode.first_sampled, *outcome, scored=episode.scored)

    @property
    def action_indices(self) -> list[int]:
        """The indices in `messages` of the actions."""
        return [index for index in range(self.start, len(self.messages)) if self.messages[index]["role"] == "assistant"]

    @property
    def actions(self) -> list[Message]:
        """The assistant's turns from `start` on."""
        return actions_in(self.messages[self.start :])

    def row(self) -> Row:
        """A row of IPR's expert data, with the other fields beside."""
        values = _without(vars(self), "task", "messages", *["scored"] * self.scored)
        rest = {name: value for name, value in values.items() if value != []}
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
    """The actions of the prefix, followed by this side's first action."""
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
        """The prefix that both sides continue. It is the expert's, so it has no worked example."""
        return self.expert.messages[: self.expert.action_indices[self.step]]

    @property
    def sides(self) -> tuple[Side, Side]:
        """The expert's and the agent's. The agent must have had a turn."""
        return self._side("expert", self.expert, self.step), self._side("agent", self.agent, 0)

    def _side(self, author: str, trajectory: Trajectory, turn: int) -> Side:
        indices = trajectory.action_indices[turn:]
        messages = trajectory.messages[indices[0] : indices[-1] + 1]
        actions = [*self.expert.actions[: self.step], messages[0]]
        return Side(
            author,
            messages,
            trajectory.reward,
            trajectory.task,
            actions,
            len(indices) == 1 and trajectory.ending == "done",
        )


def _without(row: Row, *names: str) -> Row:
    return {name: value for name, value in row.items() if name not in names}


def candidate_pairs(branch: Branch, config: IPRConfig) -> Iterator[tuple[Side, Side]]:
    """Each (chosen, rejected) that the branch may give, as far as can be told without step rewards."""
    if not branch.agent.action_indices or branch.agent.ending == "error":
        return
    expert, agent = branch.sides
    if branch.step and expert.state == agent.state:  # the same action gets the same step reward
        return
    if _beats(expert.reward, agent.reward, config.traj_threshold):
        yield expert, agent
    shorter = config.length_rule and branch.step and agent.turns < expert.turns
    if config.winner == "either" and (shorter or _beats(agent.reward, expert.reward, config.traj_threshold)):
        yield agent, expert


def sides_to_score(branches: Iterable[Branch], config: IPRConfig) -> list[Side]:
    """The sides whose step reward may decide a pair. One that ends the episode needs no rollouts, and is left out."""
    undecided = (pair for branch in branches if branch.step for pair in candidate_pairs(branch, config))
    return [side for pair in undecided for side in pair if not side.final]


def make_pairs(branches: Iterable[Branch], step_rewards: Mapping[State, float], config: IPRConfig) -> list[Row]:
    """The pairs in IPR's format, each with its `step` and its `winner`. A step pair needs both step rewards."""

    def wins_step(*sides: Side) -> bool:
        chosen, rejected = (side.reward if side.final else step_rewards.get(side.state) for side in sides)
        return chosen is not None and rejected is not None and _beats(chosen, rejected, config.step_threshold)

    return [
        _pair(branch, chosen, rejected)
        for branch in branches
        for chosen, rejected in candidate_pairs(branch, config)
        if not branch.step or wins_step(chosen, rejected)
    ]


def _beats(reward: float, other: float, threshold: float) -> bool:
    return round(reward - other, 9) > threshold  # unrounded, 0.8 would beat 0.7 by more than 0.1


def _pair(branch: Branch, chosen: Side, rejected: Side) -> Row:
    turns = {"prompt": branch.prompt, "chosen": chosen.messages, "rejected": rejected.messages}
    row = {"id": chosen.task, "step": branch.step, "winner": chosen.author}
    tools = {"tools": branch.expert.tools} if branch.expert.tools else {}
    return row | {name: to_turns(messages) for name, messages in turns.items()} | tools
