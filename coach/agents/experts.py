"""Replaying the expert's actions. Observations come from the environment, so training sees what the agent will."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import dropwhile, takewhile
from typing import Any

from coach.agents.trajectories import Trajectory, actions_in
from coach.config.rollouts import EpisodeConfig
from coach.data.cells import brief
from coach.data.groups import shared_length
from coach.environments.base import EnvironmentFactory, Message, Task
from coach.environments.episode import Start
from coach.environments.pool import EnvironmentPool, State
from coach.errors import CoachError
from coach.plugins import users_code
from coach.strategies.world import World


@dataclass(frozen=True)
class Demonstration:
    """A task, and the conversation that a file has for it. Without one, the environment's expert is asked."""

    task: Task
    messages: list[Message] | None = None
    where: str = ""
    """The file and the row, for errors."""

    def check_task(self, opening: list[Message]) -> None:
        """Refuse a trajectory whose task text differs from that in `opening`, the messages of the environment's reset.

        Either text may start with instructions, so only the last lines, which both have, are compared.
        """
        task_turns = takewhile(lambda turn: turn["role"] != "assistant", after_preamble(self.messages or [], opening))
        data_lines, env_lines = _lines(task_turns), _lines(after_preamble(opening, opening))
        for data_line, env_line in zip(reversed(data_lines), reversed(env_lines), strict=False):
            if data_line != env_line:
                start = max(shared_length(data_line, env_line) - 20, 0)
                raise CoachError(
                    f"{self.where}: the trajectory's task has {brief(data_line[start:])} where the environment's task "
                    f"{self.task!r} has {brief(env_line[start:])}, so its actions answer another task. Give the "
                    "environment the files and settings that the data was made with, or correct the row's id or text"
                )


def after_preamble(messages: list[Message], opening: list[Message]) -> list[Message]:
    """`messages` from the task on: without the instructions and the OK that the environment's `opening` has too."""
    start, acknowledgements = 0, [turn["content"].strip() for turn in actions_in(opening)]
    for index, message in enumerate(messages):
        if message["role"] == "assistant":
            if not acknowledgements or message["content"].strip() != acknowledgements.pop(0):
                break
            start = index + 1
    return [message for message in messages[start:] if message["role"] not in ("system", "developer")]


def _lines(messages: Iterable[Message]) -> list[str]:
    return [" ".join(line.split()) for turn in messages for line in turn["content"].splitlines() if line.strip()]


def play_experts(
    make_env: EnvironmentFactory,
    demonstrations: Sequence[Demonstration],
    config: EpisodeConfig,
    world: World,
    limit: int | None,
) -> list[Trajectory]:
    """The first `limit` trajectories that the demonstrations give. Each rank plays its share."""

    def play_share() -> dict[int, Trajectory]:
        trajectories: dict[int, Trajectory] = {}
        numbers, size = (
            range(world.rank, len(demonstrations), world.size),
            min(config.env_threads, config.parallel_episodes),
        )
        with closing(EnvironmentPool(make_env, config)) as pool:
            if pool.can_score:  # the agent's episodes would get that reward, and the expert's would not
                raise CoachError(
                    "a pipeline takes its rewards from the steps, and cannot use the environment's `score`: have the "
                    "last `step` return that reward instead"
                )
            for first in range(0, len(numbers), size):
                if limit is None or len(trajectories) < limit:
                    trajectories |= _replay(
                        pool, {number: demonstrations[number] for number in numbers[first : first + size]}
                    )
        return trajectories

    played = sorted(item for share in world.each(play_share) for item in share.items())[:limit]
    if not played:
        raise CoachError("there is no expert trajectory for any train task: give some as data")
    if mismatched := [trajectory.task for number, trajectory in played if _differs(trajectory, demonstrations[number])]:
        world.warn(
            f"{len(mismatched)} of {len(played)} expert trajectories have other observations in the environment "
            f"than in the data, or end sooner, the first in task {mismatched[0]!r}. What the environment "
            "shows is trained on"
        )
    return [trajectory for _, trajectory in played]


def _replay(pool: EnvironmentPool, demonstrations: dict[int, Demonstration]) -> dict[int, Trajectory]:
    """Replay the demonstrations in parallel environments. max_turns limits only the agent, and not an expert."""
    turns = {
        number: demonstration.messages or _expert_actions(pool, demonstration.task)
        for number, demonstration in demonstrations.items()
    }
    resets = {
        number: pool.restore([Start(demonstrations[number].task, 0)]) for number in demonstrations if turns[number]
    }
    states = {number: pool.wait_for_restore(call, 1)[0] for number, call in resets.items()}
    starts = {number: len(state.messages) for number, state in states.items()}
    try:
        for number, state in states.items():
            demonstrations[number].check_task(state.messages)
            messages = (
                after_preamble(turns[number], state.messages) if demonstrations[number].messages else turns[number]
            )
            turns[number] = actions_in(messages)
        while active := [n for n, state in states.items() if turns[n] and not (state.done or state.error)]:
            _step(pool, [(states[number], turns[number].pop(0)) for number in active])
    finally:
        for state in states.values():
            pool.release(state)
    return {number: _trajectory(demonstrations[number].task, state, starts[number]) for number, state in states.items()}


def _expert_actions(pool: EnvironmentPool, task: Task) -> list[Message]:
    env: Any = pool.idle_env()
    with users_code(f"the environment's expert failed in task {task!r}"):
        texts = pool.run_guarded("expert", lambda: env.expert(task)) or []
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise CoachError(f"the environment's expert must give a list of texts, or None; in task {task!r} it did not")
    return [{"role": "assistant", "content": text} for text in texts]


def _step(pool: EnvironmentPool, moves: list[tuple[State, Message]]) -> None:
    # The agent's turns are stripped too, so that equal actions of the expert and the agent have equal texts.
    actions = [(state, action | {"content": action["content"].strip()}) for state, action in moves]
    for state, action, call in [(state, action, pool.step(state, action)) for state, action in actions]:
        state.messages.append(action)
        if step := pool.wait_for_step(call, state):
            state.take(step)


def _trajectory(task: Task, state: State, start: int) -> Trajectory:
    if state.error:
        raise CoachError(f"as the expert played task {task!r}, {state.error}")
    if len(state.messages) == start:
        raise CoachError(f"the expert trajectory of task {task!r} has no action: remove it")
    return Trajectory(task, state.messages, start, state.reward, "done" if state.done else "turns", tools=state.tools)


def _differs(played: Trajectory, demonstration: Demonstration) -> bool:
    """Whether an observation differs from the recorded one, or the episode ended before the expert did."""
    recorded = after_preamble(demonstration.messages or [], played.messages[: played.start])
    texts = [turn["content"].strip() for turn in dropwhile(lambda turn: turn["role"] != "assistant", recorded)]
    return [turn["content"].strip() for turn in played.messages[played.start :]][: len(texts)] != texts
