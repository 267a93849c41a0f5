"""Replaying the expert's actions. Observations come from the environment, so training sees what the agent will."""

from collections.abc import Sequence
from contextlib import closing
from itertools import dropwhile
from typing import Any

from coach.agents.experts import Demonstration, after_preamble
from coach.agents.records import Trajectory, actions_in
from coach.config.rollouts import EpisodeConfig
from coach.environments.base import EnvironmentFactory, Message, Task
from coach.environments.pool import EnvironmentPool, State
from coach.environments.records import Start
from coach.errors import CoachError
from coach.plugins import users_code
from coach.strategies.world import World


def play_experts(
    make_env: EnvironmentFactory, given: Sequence[Demonstration], config: EpisodeConfig, world: World, limit: int | None
) -> list[Trajectory]:
    """The first `limit` trajectories that the demonstrations give. Each rank plays its share."""

    def mine() -> dict[int, Trajectory]:
        found: dict[int, Trajectory] = {}
        numbers, size = range(world.rank, len(given), world.size), min(config.env_threads, config.parallel_episodes)
        with closing(EnvironmentPool(make_env, config)) as pool:
            if pool.can_score:  # the agent's episodes would get that reward, and the expert's would not
                raise CoachError(
                    "a pipeline takes its rewards from the steps, and cannot use the environment's `score`: have the "
                    "last `step` return that reward instead"
                )
            for first in range(0, len(numbers), size):
                if limit is None or len(found) < limit:
                    found |= _play(pool, {number: given[number] for number in numbers[first : first + size]})
        return found

    played = sorted(item for share in world.each(mine) for item in share.items())[:limit]
    if not played:
        raise CoachError("there is no expert trajectory for any train task: give some as data")
    if other := [one.task for number, one in played if _differs(one, given[number])]:
        world.warn(
            f"{len(other)} of {len(played)} expert trajectories have other observations in the environment than in the "
            f"data, or end sooner, the first in task {other[0]!r}. What the environment shows is trained on"
        )
    return [one for _, one in played]


def _play(pool: EnvironmentPool, given: dict[int, Demonstration]) -> dict[int, Trajectory]:
    """Play all of `given` side by side. The limit of turns is for the agent, and does not stop an expert."""
    turns = {number: one.messages or _asked(pool, one.task) for number, one in given.items()}
    resets = {number: pool.restore([Start(given[number].task, 0)]) for number in given if turns[number]}
    states = {number: pool.wait_for_restore(call, 1)[0] for number, call in resets.items()}
    starts = {number: len(state.messages) for number, state in states.items()}
    try:
        for number, state in states.items():
            given[number].check_task(state.messages)
            own = after_preamble(turns[number], state.messages) if given[number].messages else turns[number]
            turns[number] = actions_in(own)
        while going := [n for n, state in states.items() if turns[n] and not (state.done or state.error)]:
            _step(pool, [(states[number], turns[number].pop(0)) for number in going])
    finally:
        for state in states.values():
            pool.release(state)
    return {number: _trajectory(given[number].task, state, starts[number]) for number, state in states.items()}


def _asked(pool: EnvironmentPool, task: Task) -> list[Message]:
    env: Any = pool.idle_env()
    with users_code(f"the environment's expert failed in task {task!r}"):
        texts = pool.run_guarded("expert", lambda: env.expert(task)) or []
    if not isinstance(texts, list | tuple) or not all(isinstance(text, str) for text in texts):
        raise CoachError(f"the environment's expert must give a list of texts, or None; in task {task!r} it did not")
    return [{"role": "assistant", "content": text} for text in texts]


def _step(pool: EnvironmentPool, moves: list[tuple[State, Message]]) -> None:
    # The agent's turns have no space around them either, so the same action is the same text.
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


def _differs(played: Trajectory, given: Demonstration) -> bool:
    """Whether an observation is another, or the episode ended before the expert did."""
    theirs = after_preamble(given.messages or [], played.messages[: played.start])
    texts = [turn["content"].strip() for turn in dropwhile(lambda turn: turn["role"] != "assistant", theirs)]
    return [turn["content"].strip() for turn in played.messages[played.start :]][: len(texts)] != texts
