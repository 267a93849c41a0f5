"""Playing episodes: `EpisodeRunner` deals them out over the ranks, and a scheduler plays each rank's share."""

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain, pairwise
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from transformers import PreTrainedTokenizerBase

from coach.config.rollouts import EpisodeConfig
from coach.data import Encoder
from coach.environments.base import EnvironmentFactory, Step, Task, tasks_of
from coach.environments.episode import Ending, Episode, Start
from coach.environments.pool import Call, EnvironmentPool, State
from coach.environments.tools import ToolEnvironment
from coach.environments.transcript import Transcript
from coach.errors import CoachError
from coach.models import Actor
from coach.plugins import redacted, users_code
from coach.rewards.base import RewardResult, TrainerState, check_score
from coach.sampling import Request, Response, Sampler, make_sampler
from coach.sampling.sampler import sampling_share, share_of
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.prepared import PreparedModel

_shown_notes = WeakKeyDictionary[PreTrainedTokenizerBase, set[str]]()
"""The notes on each tokenizer's template that were shown. A run has several runners."""


class EpisodeRunner:
    """Plays many episodes together. Every rank makes the same calls. Close it, or use it in a `with` statement.

    The turns are drawn by `sampler`, by default the one that `config` names, on the weights of `actor`. Runners
    that take turns may share a `pool` of environments.
    """

    def __init__(
        self,
        actor: Actor | PreparedModel,
        make_env: EnvironmentFactory,
        *,
        tokenizer: PreTrainedTokenizerBase,
        config: EpisodeConfig,
        strategy: Strategy | None = None,
        sampler: Sampler | None = None,
        pool: EnvironmentPool | None = None,
    ) -> None:
        if config.max_prompt_length:
            raise CoachError("max_prompt_length does not apply to episodes, which are never cut: use max_length")
        self._config, self._world = config, world_and_seed(strategy)[0]
        self._encoder = Encoder(tokenizer, config)
        self._sampler = sampler or make_sampler(config, actor, tokenizer, self._world)
        self._owns_sampler = sampler is None
        self._stop_ids = actor.stop_ids | {*Encoder(tokenizer, config).stop_ids, *config.stop_token_ids}
        self._limit = min(filter(None, [config.max_length, actor.position_limit]), default=None)
        self._has_played, self._batches_with_tool_errors = False, 0
        with self._world.failing_together():
            self._pool = pool or EnvironmentPool(make_env, config)

    def tasks(self, split: str) -> list[Task]:
        """The environment's tasks for `train`, `validation` or `test`."""
        shares = self._world.each(
            lambda: self._pool.run_guarded("tasks", partial(tasks_of, self._pool.idle_env(), split))
        )
        if any(share != shares[0] for share in shares):
            raise CoachError(f"the environment's {split} tasks differ between ranks: give it a fixed seed and order")
        return shares[0]

    def run(self, starts: Sequence[Start]) -> list[Episode]:
        """The episode of each start. The weights are gathered once, and each rank plays a share."""
        return self.finish(self.play(starts)) if starts else []

    def play(self, starts: Sequence[Start]) -> list[Episode]:
        """The first half of `run`, which needs the sampler."""
        # Neighbours have one task, and replays that extend each other, so they share a cache and an environment.
        task_order = {task: rank for rank, task in enumerate(dict.fromkeys(start.task for start in starts))}
        order = sorted(
            range(len(starts)), key=lambda i: (task_order[starts[i].task], list(map(repr, starts[i].replay)))
        )
        world, share = self._world, [starts[index] for index in share_of(order, self._world)]
        scheduler = _EpisodeScheduler(
            self._sampler, self._pool, self._encoder, self._config, self._stop_ids, self._limit
        )
        with sampling_share(self._sampler, self._config, world, multi_turn=True):
            played = scheduler.play(share)
        by_index = dict(zip(order, chain.from_iterable(world.all_gather(played)), strict=True))
        return [by_index[index] for index in range(len(starts))]

    def finish(self, episodes: list[Episode], state: TrainerState | None = None) -> list[Episode]:
        """The second half: warn of what failed, and add the environment's `score`."""
        self._report(episodes)
        return self._scored(episodes, state)

    def limit_tokens(self, cache_tokens: int, micro_batch_tokens: int) -> None:
        """The most in the key-value cache, and in the pass of a reward model of `tools`, from now on."""
        self._config = self._config.with_defaults({"cache_tokens": cache_tokens})
        if isinstance(env := self._pool.idle_env(), ToolEnvironment):
            env.rewards.micro_batch_tokens = micro_batch_tokens

    def close(self) -> None:
        """Close the environments, and a sampler that it was not given."""
        self._pool.close()
        if self._owns_sampler:
            self._sampler.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _scored(self, episodes: list[Episode], state: TrainerState | None) -> list[Episode]:
        """Add the environment's `score` of each whole episode to its reward, if it has that method."""
        indices = [index for index, episode in enumerate(episodes) if episode.turns and not episode.error]
        if self._pool.can_score and indices:
            # Rank 0's scores count, since a judge model may give each rank different ones.
            results = self._world.each(lambda: self._env_scores([episodes[index] for index in indices], state))[0]
            for index, result in zip(indices, results, strict=True):
                reward, scored = episodes[index].reward + (result.score or 0.0), result.score is not None
                episodes[index] = replace(
                    episodes[index],
                    reward=reward,
                    scored=scored,
                    score_error=result.error,
                    incidents=result.incidents,
                )
            if errors := [result.error for result in results if result.error]:
                self._world.warn(
                    f"{len(errors)} of {len(indices)} episodes are left out, the first because {errors[0]}"
                )
        return episodes

    def _env_scores(self, episodes: list[Episode], state: TrainerState | None) -> list[RewardResult]:
        env: Any = self._pool.idle_env()
        if isinstance(env, ToolEnvironment):  # its rewards have limits of their own, and talk to the other ranks
            return env.evaluate(episodes, state)
        with users_code("the environment's score failed"):
            scores = self._pool.run_guarded("score", lambda: list(env.score(episodes)))
        if len(scores) != len(episodes):
            raise CoachError(f"the environment's score gave {len(scores)} scores for {len(episodes)} episodes")
        return [
            RewardResult(error=redacted(str(score) or repr(score)))
            if isinstance(score, Exception)
            else RewardResult(check_score(type(env).__name__, score, str(episode.task), episode.messages[-1:]))
            for score, episode in zip(scores, episodes, strict=True)
        ]

    def _report(self, episodes: list[Episode]) -> None:
        """Warn of failed episodes, and raise if all failed, since training on would only hide the cause."""
        failed = [
            episode for episode in episodes if episode.error or (episode.ending == "context" and not episode.turns)
        ]
        if failed:
            why = failed[0].error or f"it begins with more than the {self._limit} tokens that there is room for"
            first = f"The first is task {failed[0].task!r}: {why}"
            broken = len({episode.task for episode in failed if episode.error}) > 1
            if len(failed) == len(episodes) and (broken or not self._has_played):
                raise CoachError(f"every episode failed ({len(failed):,} in all). {first}")
            left_out = f" ({count} left out)" if (count := sum(not episode.scored for episode in failed)) else ""
            self._world.warn(f"{len(failed)} of {len(episodes)} episodes failed{left_out}. {first}")
        if errors := [(episode.task, error) for episode in episodes for error in episode.tool_errors]:
            self._batches_with_tool_errors += 1
            if self._batches_with_tool_errors in (1, 10, 100, 1000):  # nearly every batch has some, so warn rarely
                task, error = errors[0]
                self._world.warn(
                    f"{len(errors)} actions in {len(episodes)} episodes raised an error, which the agent was shown. "
                    f"The first is in task {task!r}: {error}"
                )
        shown = _shown_notes.setdefault(self._encoder.tokenizer, set())
        notes = {note for episode in episodes for note in episode.notes} - shown
        self._world.warn(*(f"In episodes: {note}" for note in sorted(notes)))
        shown |= notes
        self._has_played = True


@dataclass
class _OpenEpisode:
    """An open episode. Its state and its transcript share one list of messages."""

    index: int
    state: State
    transcript: Transcript
    first_sampled: int
    responses: list[Response] = field(default_factory=list)
    invalid: int = 0
    tool_errors: tuple[str, ...] = ()
    cut_turns: tuple[int, ...] = ()


class _EpisodeScheduler:
    """Plays one rank's episodes, and overlaps sampling with the environments' steps. Call `play` once.

    The sampled tokens alone decide when observations are collected. Timing never changes which rows share a forward
    pass, so a run repeats bit for bit.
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
        self._open: dict[int, _OpenEpisode] = {}
        self._stepping: deque[tuple[_OpenEpisode, Call[Step]]] = deque()
        self._restoring: deque[tuple[range, Call[list[State]]]] = deque()
        self._episodes: dict[int, Episode] = {}

    def play(self, starts: Sequence[Start]) -> list[Episode]:
        """The episode of each start."""
        self._starts, self._chains = starts, deque(self._shared_prefix_runs(starts))
        try:
            while len(self._episodes) < len(starts):
                if 2 * len(self._stepping) >= min(self._sampler.running, self._submitted):
                    self._observe()
                    self._admit()
                for response in self._sampler.collect() if self._submitted else ():
                    self._act(self._open[response.id], response)
        finally:
            self._abandon()
        return [self._episodes[index] for index in range(len(starts))]

    @property
    def _submitted(self) -> int:
        """The open episodes that wait for the sampler, and not for their environment."""
        return len(self._open) - len(self._stepping)

    def _shared_prefix_runs(self, starts: Sequence[Start]) -> Iterator[range]:
        """Ranges of starts whose replays extend each other. One environment replays a range, and is copied at each."""
        first = 0
        for index, (last, start) in enumerate(pairwise(starts), 1):
            extends = start.task == last.task and start.replay[: len(last.replay)] == last.replay
            if not (extends and self._pool.can_copy and index - first < self._config.parallel_episodes):
                yield range(first, index)
                first = index
        if starts:
            yield range(first, len(starts))

    def _admit(self) -> None:
        """Open waiting episodes, up to `parallel_episodes`."""
        room = self._config.parallel_episodes - len(self._open)
        while self._chains and len(self._chains[0]) <= room:
            chain = self._chains.popleft()
            room -= len(chain)
            self._restoring.append((chain, self._pool.restore(self._starts[chain.start : chain.stop])))
        previous = None
        while self._restoring:
            chain, call = self._restoring[0]
            states = self._pool.wait_for_restore(call, len(chain))
            episodes = [self._open_episode(index, state) for index, state in zip(chain, states, strict=True)]
            self._restoring.popleft()
            for episode in episodes:
                previous = episode.transcript if self._request_turn(episode, previous) else None

    def _open_episode(self, index: int, state: State) -> _OpenEpisode:
        self._open[index] = _OpenEpisode(index, state, Transcript(self._encoder, state), len(state.messages))
        return self._open[index]

    def _request_turn(self, episode: _OpenEpisode, previous: Transcript | None = None) -> bool:
        """Submit the next turn to the sampler and return True, or end the episode and return False."""
        state = episode.state
        if state.error or state.done or state.turns >= state.max_turns:
            return self._end(episode, "error" if state.error else "done" if state.done else "turns")
        try:
            context = episode.transcript.context(previous)
        except CoachError as error:
            state.error = str(error)
            return self._end(episode, "error")
        if (room := self._config.room_after(len(context), self._limit)) < 1:
            return self._end(episode, "context")
        key, drawn = self._starts[episode.index].key, sum(len(response.ids) for response in episode.responses)
        self._sampler.submit(Request(episode.index, context, key, room, self._stop_ids, state.stop_strings, drawn))
        return True

    def _act(self, episode: _OpenEpisode, response: Response) -> None:
        episode.responses.append(response)
        message = episode.transcript.add_turn(list(response.ids), response.finished, episode.state.stop_strings)
        episode.state.turns += 1
        if not response.finished:
            episode.cut_turns += (episode.state.turns,)
        self._stepping.append((episode, self._pool.step(episode.state, message)))

    def _observe(self) -> None:
        while self._stepping:
            episode, call = self._stepping[0]
            if step := self._pool.wait_for_step(call, episode.state):
                episode.state.take(step)
                episode.invalid += bool(step.invalid)
                episode.tool_errors += tuple(step.errors)
            self._stepping.popleft()
            self._request_turn(episode)

    def _end(self, episode: _OpenEpisode, ending: Ending) -> bool:
        state, config = episode.state, self._config
        penalty = {"done": 0.0, "error": config.error_penalty or 0.0}.get(ending, config.limit_penalty)
        self._episodes[episode.index] = Episode(
            task=self._starts[episode.index].task,
            messages=state.messages,
            first_sampled=episode.first_sampled,
            reward=state.reward - penalty - config.invalid_penalty * episode.invalid,
            ending=ending,
            turns=state.turns,
            invalid=episode.invalid,
            rows=episode.transcript.rows(),
            error=state.error,
            scored=ending != "error" or config.error_penalty is not None,
            tool_errors=episode.tool_errors,
            cut_turns=episode.cut_turns,
            notes=frozenset(episode.transcript.notes),
            log_probs=np.concatenate([[], *(response.log_probs for response in episode.responses)], dtype=np.float32),
            versions=frozenset(response.version for response in episode.responses),
        )
        del self._open[episode.index]
        self._sampler.release(episode.index)
        self._pool.release(state)
        return False

    def _abandon(self) -> None:
        """After a signal or an error, return the environments to the pool without waiting for their calls."""
        for _, restore in self._restoring:
            self._pool.abandon(restore)
        for _, step in self._stepping:
            self._pool.abandon(step)
        for episode in self._open.values():
            self._pool.release(episode.state)
