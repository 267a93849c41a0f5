"""Playing episodes, each rank a share of them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, Self
from weakref import WeakKeyDictionary

from coach.config.rollouts import EpisodeConfig
from coach.data import Encoder
from coach.environments.base import EnvironmentFactory, Task, tasks_of
from coach.environments.playing import Playing
from coach.environments.pool import EnvironmentPool
from coach.environments.records import Episode, Start
from coach.environments.tools import ToolEnvironment
from coach.errors import CoachError
from coach.plugins import redacted, users_code
from coach.rewards.base import RewardResult, check_score
from coach.sampling import ActorSampler, Sampler
from coach.sampling.sampler import share_of
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.signals import abandonable

_told = WeakKeyDictionary[Any, set[str]]()
"""The notes on each tokenizer's template that were shown. A run has several runners."""


class EpisodeRunner:
    """Plays many episodes together. Every rank makes the same calls. Close it, or use it in a `with` statement.

    The turns are drawn by `sampler`, by default from the weights of `actor`.
    """

    def __init__(
        self,
        actor: Any,
        make_env: EnvironmentFactory,
        *,
        tokenizer: Any,
        config: EpisodeConfig,
        strategy: Strategy | None = None,
        sampler: Sampler | None = None,
    ) -> None:
        if config.max_prompt_length:
            raise CoachError("max_prompt_length does not apply to episodes, which are never cut: use max_length")
        self._config, self._world = config, world_and_seed(strategy)[0]
        self._encoder = Encoder(tokenizer, config)
        self._sampler = sampler or ActorSampler(actor, tokenizer)
        self._stop_ids = actor.stop_ids | {*Encoder(tokenizer, config).stop_ids, *config.stop_token_ids}
        self._limit = min(filter(None, [config.max_length, actor.position_limit]), default=None)
        self._has_played, self._batches_with_tool_errors = False, 0
        with self._world.failing_together():
            self._pool = EnvironmentPool(make_env, config)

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
        if not starts:
            return []
        # Neighbours have one task, and replays that extend each other, so they share a cache and an environment.
        ranks = {task: rank for rank, task in enumerate(dict.fromkeys(start.task for start in starts))}
        order = sorted(range(len(starts)), key=lambda i: (ranks[starts[i].task], list(map(repr, starts[i].replay))))
        world, share = self._world, [starts[index] for index in share_of(order, self._world)]
        playing = Playing(self._sampler, self._pool, self._encoder, self._config, self._stop_ids, self._limit)
        with self._sampler.sampling(self._config, multi_turn=True), world.failing_together(), abandonable():
            played = playing.play(share)
        by_index = dict(zip(order, chain.from_iterable(world.data.all_gather(played)), strict=True))
        episodes = [by_index[index] for index in range(len(starts))]
        self._report(episodes)
        return self._scored(episodes)

    def close(self) -> None:
        """Close the environments."""
        self._pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _scored(self, episodes: list[Episode]) -> list[Episode]:
        """With what the environment makes of whole episodes, if it offers that."""
        places = [place for place, one in enumerate(episodes) if one.turns and not one.error]
        if self._pool.can_score and places:
            # Rank 0's, since a judge may answer each rank otherwise.
            verdicts = self._world.each(lambda: self._verdicts([episodes[place] for place in places]))[0]
            for place, verdict in zip(places, verdicts, strict=True):
                reward, scored = episodes[place].reward + (verdict.score or 0.0), verdict.score is not None
                episodes[place] = replace(
                    episodes[place],
                    reward=reward,
                    scored=scored,
                    score_error=verdict.error,
                    incidents=verdict.incidents,
                )
            if errors := [verdict.error for verdict in verdicts if verdict.error]:
                self._world.warn(f"{len(errors)} of {len(places)} episodes are left out, the first because {errors[0]}")
        return episodes

    def _verdicts(self, episodes: list[Episode]) -> list[RewardResult]:
        env: Any = self._pool.idle_env()
        if isinstance(env, ToolEnvironment):  # its rewards have limits of their own, and talk to the other ranks
            return env.evaluate(episodes)
        with users_code("the environment's score failed"):
            scores = self._pool.run_guarded("score", lambda: list(env.score(episodes)))
        if len(scores) != len(episodes):
            raise CoachError(f"the environment's score gave {len(scores)} scores for {len(episodes)} episodes")
        return [
            RewardResult(error=redacted(str(score) or repr(score)))
            if isinstance(score, Exception)
            else RewardResult(check_score(type(env).__name__, score, str(one.task), one.messages[-1:]))
            for score, one in zip(scores, episodes, strict=True)
        ]

    def _report(self, episodes: list[Episode]) -> None:
        """Failures are counted. Where nothing else happened, going on would only hide their cause."""
        failed = [one for one in episodes if one.error or (one.ending == "context" and not one.turns)]
        if failed:
            why = failed[0].error or f"it begins with more than the {self._limit} tokens that there is room for"
            first = f"The first is task {failed[0].task!r}: {why}"
            broken = len({one.task for one in failed if one.error}) > 1
            if len(failed) == len(episodes) and (broken or not self._has_played):
                raise CoachError(f"every episode failed ({len(failed):,} in all). {first}")
            left_out = f" ({count} left out)" if (count := sum(not one.scored for one in failed)) else ""
            self._world.warn(f"{len(failed)} of {len(episodes)} episodes failed{left_out}. {first}")
        if errors := [(one.task, error) for one in episodes for error in one.tool_errors]:
            self._batches_with_tool_errors += 1
            if self._batches_with_tool_errors in (1, 10, 100, 1000):  # an agent that learns makes mistakes in every one
                task, error = errors[0]
                self._world.warn(
                    f"{len(errors)} actions in {len(episodes)} episodes raised an error, which the agent was shown. "
                    f"The first is in task {task!r}: {error}"
                )
        told = _told.setdefault(self._encoder.tokenizer, set())
        notes = {note for one in episodes for note in one.notes} - told
        self._world.warn(*(f"In episodes: {note}" for note in sorted(notes)))
        told |= notes
        self._has_played = True
