"""Which side of a branch wins. An outcome pair branches at the first step, and a step pair at a later one."""

from collections.abc import Iterable, Iterator, Mapping

from coach.agents.config import IPRConfig
from coach.agents.records import Branch, Row, Side, State, to_turns


def contests(branch: Branch, config: IPRConfig) -> Iterator[tuple[Side, Side]]:
    """Each (chosen, rejected) that the branch may give, as far as can be told without step rewards."""
    if not branch.agent.places or branch.agent.ending == "error":
        return
    expert, agent = branch.sides
    if branch.step and expert.state == agent.state:  # one state has one step reward
        return
    if _beats(expert.reward, agent.reward, config.traj_threshold):
        yield expert, agent
    shorter = config.length_rule and branch.step and agent.turns < expert.turns
    if config.winner == "either" and (shorter or _beats(agent.reward, expert.reward, config.traj_threshold)):
        yield agent, expert


def sides_to_score(branches: Iterable[Branch], config: IPRConfig) -> list[Side]:
    """The sides whose step reward may decide a pair. One that ends the episode needs no rollouts, and is left out."""
    undecided = (contest for branch in branches if branch.step for contest in contests(branch, config))
    return [side for contest in undecided for side in contest if not side.final]


def make_pairs(branches: Iterable[Branch], step_rewards: Mapping[State, float], config: IPRConfig) -> list[Row]:
    """The pairs in IPR's format, each with its `step` and its `winner`. A step pair needs both step rewards."""

    def wins_step(*sides: Side) -> bool:
        chosen, rejected = (side.reward if side.final else step_rewards.get(side.state) for side in sides)
        return chosen is not None and rejected is not None and _beats(chosen, rejected, config.step_threshold)

    return [
        _pair(branch, chosen, rejected)
        for branch in branches
        for chosen, rejected in contests(branch, config)
        if not branch.step or wins_step(chosen, rejected)
    ]


def _beats(one: float, other: float, threshold: float) -> bool:
    return round(one - other, 9) > threshold  # unrounded, 0.8 would beat 0.7 by more than 0.1


def _pair(branch: Branch, chosen: Side, rejected: Side) -> Row:
    turns = {"prompt": branch.prompt, "chosen": chosen.messages, "rejected": rejected.messages}
    row = {"id": chosen.task, "step": branch.step, "winner": chosen.author}
    tools = {"tools": branch.expert.tools} if branch.expert.tools else {}
    return row | {name: to_turns(messages) for name, messages in turns.items()} | tools
