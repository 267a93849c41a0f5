"""The stages that play episodes: evaluating, exploring, and the rollouts that give step rewards."""

from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from transformers import PreTrainedTokenizerBase

from coach.agents.config import IPRConfig
from coach.agents.trajectories import Branch, Row, Side, State, Trajectory, to_turns
from coach.config.rollouts import TRUNCATION, EpisodeConfig
from coach.environments.base import EnvironmentFactory, Task
from coach.environments.episode import Start
from coach.environments.runner import EpisodeRunner
from coach.errors import CoachError
from coach.keys import derive_key
from coach.sampling import Sampler, make_sampler
from coach.strategies import Strategy
from coach.strategies.prepared import PreparedModel

CHUNK = 1024
"""How many episodes are in memory with their tokens at one time."""

_GREEDY = {"do_sample": False} | {name: getattr(EpisodeConfig, name) for name in ("temperature", *TRUNCATION)}

Play = Callable[[Sequence[Start]], list[Trajectory]]
"""Plays each start to its end. Every rank calls it alike, and gets them all."""


@dataclass
class TrajectoryCollector:
    """Plays episodes with a model that is loaded only if there are any. Every rank calls it, and gets them all."""

    strategy: Strategy
    make_env: EnvironmentFactory
    tokenizer: PreTrainedTokenizerBase
    config: IPRConfig
    say: Callable[[str], None]
    _vllm: Sampler | None = None
    """An engine is slow to start, so it serves all stages."""

    def play(self, load: Callable[[], PreparedModel], starts: Sequence[Start], *, greedy: bool) -> list[Trajectory]:
        """Play `starts` with the model that `load` gives."""
        if not starts:
            return []
        config = self.config.part(
            EpisodeConfig, num_samples=1, max_rows=None, eval_ratio=None, **(_GREEDY if greedy else {})
        )
        options = {"tokenizer": self.tokenizer, "config": config, "strategy": self.strategy}
        played: list[Trajectory] = []
        actor = load()
        if config.sampler == "vllm":
            self._vllm = self._vllm or make_sampler(self.config, actor, self.tokenizer, self.strategy.world)
            self._vllm.update_weights(actor, 0)
        with EpisodeRunner(actor, self.make_env, sampler=self._vllm, **options) as runner:
            for first in range(0, len(starts), CHUNK):
                played += map(Trajectory.of, runner.run(starts[first : first + CHUNK]))
                if len(starts) > CHUNK:
                    self.say(f"{len(played):,} of {len(starts):,} episodes")
        return played

    def close(self) -> None:
        """End the engine, if there is one."""
        if self._vllm:
            self._vllm.close()


def evaluate(play: Play, tasks: Sequence[Task]) -> list[Trajectory]:
    """One episode of each task. `play` is greedy, so the random keys do not matter."""
    return play([Start(task, 0) for task in tasks])


def explore(play: Play, experts: Sequence[Trajectory], picked: Iterable[int], steps: int | None) -> list[Row]:
    """The agent's greedy play from each state of the `picked` expert trajectories, or from their first `steps`."""
    forks = [(number, step) for number in picked for step in range(len(experts[number].actions[:steps]))]
    played = play([Start(experts[number].task, 0, tuple(experts[number].actions[:step])) for number, step in forks])
    rows = [
        {"expert": number, "step": step} | trajectory.row()
        for (number, step), trajectory in zip(forks, played, strict=True)
    ]
    for branch in branches_of(rows, experts):
        _check_replay(branch)
    return rows


def branches_of(rows: Iterable[Row], experts: Sequence[Trajectory]) -> list[Branch]:
    """Match the rows of `explore` with the expert trajectories that they branch from."""
    return [Branch(experts[row["expert"]], row["step"], Trajectory.from_row(row)) for row in rows]


def score_steps(play: Play, sides: Iterable[Side], known: Container[State], samples: int, seed: int) -> list[Row]:
    """For each state after a side's first action that is not `known`: the mean outcome of `samples` rollouts.

    Rollouts in which the environment failed do not count. If it failed in all, the step reward is None.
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
    """Refuse an environment that is not deterministic: both sides of a pair must follow the same observation."""
    if not branch.agent.action_indices:
        return
    replayed, original = branch.agent.messages[branch.agent.start - 1]["content"], branch.prompt[-1]["content"]
    if replayed != original:
        raise CoachError(
            f"after {branch.step} of the expert's actions in task {branch.expert.task!r}, the environment said "
            f"{original[:200]!r} at first and {replayed[:200]!r} now. The same task and actions must give the "
            "same steps: seed whatever it draws by the task"
        )
