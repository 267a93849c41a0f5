"""The stages that play episodes: evaluating, exploring, and the rollouts that give step rewards."""

from collections.abc import Callable, Container, Iterable, Sequence
from statistics import fmean

from coach.agents.records import Branch, Row, Side, State, Trajectory, to_turns
from coach.environments.base import Task
from coach.environments.records import Start
from coach.errors import CoachError
from coach.keys import derive_key

Play = Callable[[Sequence[Start]], list[Trajectory]]
"""Plays each start to its end. Every rank calls it alike, and gets them all."""


def evaluate(play: Play, tasks: Sequence[Task]) -> list[Trajectory]:
    """One episode of each task. `play` is greedy, so keys do not matter."""
    return play([Start(task, 0) for task in tasks])


def explore(play: Play, experts: Sequence[Trajectory], picked: Iterable[int], steps: int | None) -> list[Row]:
    """The agent's greedy play from each state of the `picked` expert trajectories, or from their first `steps`."""
    forks = [(number, step) for number in picked for step in range(len(experts[number].actions[:steps]))]
    played = play([Start(experts[number].task, 0, tuple(experts[number].actions[:step])) for number, step in forks])
    rows = [{"expert": number, "step": step} | one.row() for (number, step), one in zip(forks, played, strict=True)]
    for branch in branches_of(rows, experts):
        _check_replay(branch)
    return rows


def branches_of(rows: Iterable[Row], experts: Sequence[Trajectory]) -> list[Branch]:
    """What `explore` gave, beside the expert trajectories that it started from."""
    return [Branch(experts[row["expert"]], row["step"], Trajectory.from_row(row)) for row in rows]


def score_steps(play: Play, sides: Iterable[Side], known: Container[State], samples: int, seed: int) -> list[Row]:
    """For each state after a side's first action that is not `known`: the mean outcome of `samples` rollouts.

    Those that are left out do not count. If all are, the step reward is None.
    """
    new = list({side.state: side for side in sides if side.state not in known}.values())
    # The keys leave the round out, so that a state's step reward does not depend on when it is first needed.
    starts = [
        Start(side.task, derive_key(seed, "rollout", *side.state, sample), tuple(side.actions))
        for side in new
        for sample in range(samples)
    ]
    played = play(starts)
    return [_scored(side, played[number * samples : (number + 1) * samples]) for number, side in enumerate(new)]


def _scored(side: Side, rollouts: list[Trajectory]) -> Row:
    outcomes = [rollout.reward for rollout in rollouts if rollout.scored]
    step_reward = fmean(outcomes) if outcomes else None
    row = {"id": side.task, "step": len(side.actions) - 1, "step_reward": step_reward, "outcomes": outcomes}
    return row | {"endings": [rollout.ending for rollout in rollouts], "actions": to_turns(side.actions)}


def _check_replay(branch: Branch) -> None:
    """A pair whose sides saw different things would teach nothing true."""
    if not branch.agent.places:
        return
    ours, theirs = branch.agent.messages[branch.agent.start - 1]["content"], branch.prompt[-1]["content"]
    if ours != theirs:
        raise CoachError(
            f"after {branch.step} of the expert's actions in task {branch.expert.task!r}, the environment said "
            f"{theirs[:200]!r} at first and {ours[:200]!r} now. The same task and actions must give the same steps: "
            "seed whatever it draws by the task"
        )
