"""One rank's share of the episodes, played together."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from coach.config.rollouts import EpisodeConfig
from coach.data.encoder import Encoder
from coach.environments.base import Step
from coach.environments.pool import Call, EnvironmentPool, State
from coach.environments.records import Ending, Episode, Start
from coach.environments.transcript import Transcript
from coach.errors import CoachError
from coach.sampling import Request, Response, Sampler


@dataclass
class _Play:
    """An open episode. Its state and its transcript have one list of messages."""

    index: int
    state: State
    transcript: Transcript
    first_sampled: int
    responses: list[Response] = field(default_factory=list)
    invalid: int = 0
    tool_errors: tuple[str, ...] = ()
    cut_turns: tuple[int, ...] = ()


class Playing:
    """Samples while environments step. Call `play` once.

    Their answers are taken in at points that the tokens alone decide. The clock has no say in which rows share a
    forward pass, so a run repeats bit for bit.
    """

    def __init__(
        self,
        sampler: Sampler,
        pool: EnvironmentPool,
        encoder: Encoder,
        config: EpisodeConfig,
        stop_ids: Collection[int],
        limit: int | None,
    ) -> None:
        self._sampler, self._pool, self._encoder, self._config = sampler, pool, encoder, config
        self._stop_ids, self._limit = stop_ids, limit
        self._open: dict[int, _Play] = {}
        self._stepping: deque[tuple[_Play, Call[Step]]] = deque()
        self._restoring: deque[tuple[range, Call[list[State]]]] = deque()
        self._episodes: dict[int, Episode] = {}

    def play(self, starts: Sequence[Start]) -> list[Episode]:
        """The episode of each start."""
        self._starts, self._chains = starts, deque(self._chained(starts))
        try:
            while len(self._episodes) < len(starts):
                if 2 * len(self._stepping) >= min(self._sampler.running, self._submitted):
                    self._observe()
                    self._begin()
                for response in self._sampler.collect() if self._submitted else ():
                    self._act(self._open[response.id], response)
        finally:
            self._abandon()
        return [self._episodes[index] for index in range(len(starts))]

    @property
    def _submitted(self) -> int:
        """The open episodes that wait for the sampler, and not for their environment."""
        return len(self._open) - len(self._stepping)

    def _chained(self, starts: Sequence[Start]) -> Iterator[range]:
        """Runs of starts that one environment passes through, to be copied at each."""
        first = 0
        for index, (last, start) in enumerate(pairwise(starts), 1):
            extends = start.task == last.task and start.replay[: len(last.replay)] == last.replay
            if not (extends and self._pool.can_copy and index - first < self._config.parallel_episodes):
                yield range(first, index)
                first = index
        yield range(first, len(starts))

    def _begin(self) -> None:
        """Open as many episodes as may be open."""
        room = self._config.parallel_episodes - len(self._open)
        while self._chains and len(self._chains[0]) <= room:
            chain = self._chains.popleft()
            room -= len(chain)
            self._restoring.append((chain, self._pool.restore(self._starts[chain.start : chain.stop])))
        twin = None
        while self._restoring:
            chain, call = self._restoring[0]
            states = self._pool.wait_for_restore(call, len(chain))
            plays = [self._opened(index, state) for index, state in zip(chain, states, strict=True)]
            self._restoring.popleft()
            for play in plays:
                twin = play.transcript if self._ask(play, twin) else None

    def _opened(self, index: int, state: State) -> _Play:
        self._open[index] = _Play(index, state, Transcript(self._encoder, state), len(state.messages))
        return self._open[index]

    def _ask(self, play: _Play, twin: Transcript | None = None) -> bool:
        """Have the next turn drawn, or end the episode. Says whether it goes on."""
        state = play.state
        if state.error or state.done or state.turns >= state.max_turns:
            return self._end(play, "error" if state.error else "done" if state.done else "turns")
        try:
            context = play.transcript.context(twin)
        except CoachError as error:
            state.error = str(error)
            return self._end(play, "error")
        if (room := self._config.room_after(len(context), self._limit)) < 1:
            return self._end(play, "context")
        key, drawn = self._starts[play.index].key, sum(len(response.ids) for response in play.responses)
        self._sampler.submit(Request(play.index, context, key, room, self._stop_ids, state.stop_strings, drawn))
        return True

    def _act(self, play: _Play, response: Response) -> None:
        play.responses.append(response)
        message = play.transcript.say(list(response.ids), response.finished, play.state.stop_strings)
        play.state.turns += 1
        if not response.finished:
            play.cut_turns += (play.state.turns,)
        self._stepping.append((play, self._pool.step(play.state, message)))

    def _observe(self) -> None:
        while self._stepping:
            play, call = self._stepping[0]
            if step := self._pool.wait_for_step(call, play.state):
                play.state.take(step)
                play.invalid += bool(step.invalid)
                play.tool_errors += tuple(step.errors)
            self._stepping.popleft()
            self._ask(play)

    def _end(self, play: _Play, ending: Ending) -> bool:
        state, config = play.state, self._config
        penalty = {"done": 0.0, "error": config.error_penalty or 0.0}.get(ending, config.limit_penalty)
        self._episodes[play.index] = Episode(
            task=self._starts[play.index].task,
            messages=state.messages,
            first_sampled=play.first_sampled,
            reward=state.reward - penalty - config.invalid_penalty * play.invalid,
            ending=ending,
            turns=state.turns,
            invalid=play.invalid,
            rows=play.transcript.rows(),
            error=state.error,
            scored=ending != "error" or config.error_penalty is not None,
            tool_errors=play.tool_errors,
            cut_turns=play.cut_turns,
            notes=frozenset(play.transcript.notes),
            log_probs=np.concatenate([[], *(response.log_probs for response in play.responses)], dtype=np.float32),
            versions=frozenset(response.version for response in play.responses),
        )
        del self._open[play.index]
        self._sampler.release(play.index)
        self._pool.release(state)
        return False

    def _abandon(self) -> None:
        """After a signal or an error, give the environments back without waiting for one."""
        for _, restore in self._restoring:
            self._pool.abandon(restore)
        for _, step in self._stepping:
            self._pool.abandon(step)
        for play in self._open.values():
            self._pool.release(play.state)
