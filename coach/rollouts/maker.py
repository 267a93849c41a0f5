"""Samples to experience: their log-probabilities under the old policy and the reference, and their advantages."""

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from coach.algorithms import OnlineAlgorithm
from coach.data import Prompt
from coach.environments.base import EnvironmentFactory
from coach.errors import CoachError
from coach.experience import Experience, Rollout, Sample, groups_of
from coach.models.scorer import shortest_limit
from coach.rewards.base import TrainerState
from coach.rewards.models import ModelReward
from coach.rewards.reward_set import load_rewards
from coach.rollouts.responders import Job, make_responders
from coach.rollouts.sampler_ranks import SamplerRanks
from coach.rollouts.workers import LocalWorker, Responders, Share, ThreadWorker, Worker, joined
from coach.sampling import Sampler
from coach.sampling.draw import truncate
from coach.strategies import Strategy
from coach.strategies.link import Link
from coach.strategies.signals import abandonable

if TYPE_CHECKING:
    from coach.trainers.trainer import Trainer


class Stopwatch(defaultdict[str, float]):
    """The seconds spent so far in each phase."""

    def __init__(self) -> None:
        super().__init__(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the block's time to `phase`."""
        started = time.perf_counter()
        yield
        self[phase] += time.perf_counter() - started


class ExperienceMaker:
    """For an online algorithm. `reward` is any reward, or a list of them. With `env`, prompts are its tasks.

    With `link`, the sampler ranks at its other end draw the batches.
    """

    def __init__(
        self,
        trainer: "Trainer[Any]",
        sampler: Sampler,
        reward: Any = None,
        reward_weights: Sequence[float] = (),
        env: EnvironmentFactory | None = None,
        link: Link | None = None,
    ) -> None:
        assert isinstance(trainer.algorithm, OnlineAlgorithm)
        self._trainer, self._algorithm, self._sampler = trainer, trainer.algorithm, sampler
        self.env, self.reward_weights = env, list(reward_weights)
        self.rewards = [] if reward is None else load_rewards(reward, strategy=trainer.strategy)
        if bool(self.rewards) == (env is not None):
            raise CoachError("give a reward, or an environment, which has its own, but not both")
        self.limit = self._shortest_limit()
        self._all_responders: list[Responders] = []
        self.responders = self._make_responders(trainer.strategy)
        self._worker = self._make_worker(link)
        self.is_off_policy = bool(trainer.config.max_staleness) or not sampler.exact
        self.seconds = Stopwatch()
        """The time spent on `sampling`, on the `reward`, and on `scoring` tokens, and the `sampler_wait` for jobs."""

    def job(self, prompts: Sequence[Prompt], purpose: str, first_draw: int, version: int) -> Job:
        """The job for those, under the weights after `version` steps."""
        return Job(list(prompts), purpose, first_draw, version, trainer_state=self._state_at(version))

    def submit(self, job: Job) -> Share:
        """Have `job` drawn from the weights that the actor has now."""
        with self.seconds.timing("sampling"):
            return self._worker.submit(job)

    def collect(self, share: Share, purpose: str, version: int) -> list[Sample]:
        """All scored samples of the job of which this rank has `share`."""
        world = self._trainer.world
        with self.seconds.timing("sampling"):
            parts = [share.drawn.result()] if share.whole else world.each(abandonable()(share.drawn.result))
        self.seconds["sampler_wait"] += max(part.idle_seconds for part in parts)
        with self.seconds.timing("reward"):
            early = joined(world.each(abandonable()(share.results.result)))
            samples = share.whole or [sample for part in parts for sample in part.samples]
            return self.responders[purpose].score(samples, early, self._state_at(version))

    def limit_tokens(self, cache_tokens: int, micro_batch_tokens: int) -> None:
        """The most in the key-value cache, and in a reward model's pass, from now on."""
        for responder in (responder for responders in self._all_responders for responder in responders.values()):
            responder.limit_tokens(cache_tokens, micro_batch_tokens)

    def experience_of(self, samples: Sequence[Sample]) -> list[Rollout]:
        """The rollouts of those `samples` that can be learned from, with the algorithm's advantages."""
        finished_only = getattr(self._trainer.config, "leave_out_truncated", False)
        scored = [sample for sample in samples if sample.score is not None]
        kept = [sample for sample in scored if sample.rows and (sample.finished or not finished_only)]
        with self.seconds.timing("scoring"):
            rollouts = self.rollouts_of(kept, self._algorithm.needs_old_log_probs or self.is_off_policy)
            rollouts = self._with_importance_weights(rollouts) if rollouts and self.is_off_policy else rollouts
            return list(self._algorithm.advantages(Experience.of(rollouts), scored)) if rollouts else []

    def rollouts_of(self, samples: Sequence[Sample], score_policy: bool = True) -> list[Rollout]:
        """`samples` with their log-probabilities, and with advantages of 0.

        The policy's come from the training path, so that the first ratio is 1 in half precision too.
        """
        if not samples:
            return []
        trainer, groups, lengths = self._trainer, groups_of(samples), [sample.length for sample in samples]
        temperature = trainer.config.temperature or 1.0
        log_probs: Sequence[Tensor] = [torch.tensor(sample.log_probs) for sample in samples]
        entropies: Sequence[Tensor | None] = [None] * len(samples)
        reference: Sequence[Tensor | None] = [None] * len(samples)
        if score_policy:
            outputs = trainer.score(next(iter(trainer.models)), groups, temperature=temperature, entropy=True)
            log_probs, entropies = (column.contiguous().split(lengths) for column in outputs.T)
        if "reference" in trainer.models:
            reference = trainer.score("reference", groups, temperature=temperature).split(lengths)
        zeros = torch.zeros(sum(lengths)).split(lengths)
        return list(map(Rollout, samples, log_probs, entropies, reference, zeros, zeros, zeros))

    def close(self) -> None:
        """Give up the batches in progress, and close the sampler and any environments."""
        self._worker.close()
        for responder in (responder for responders in self._all_responders for responder in responders.values()):
            responder.close()

    def _state_at(self, step: int) -> TrainerState:
        source = self._trainer.source
        return TrainerState(step, self._trainer.total_steps, step * source.step_size / source.streams["data"].size)

    def _with_importance_weights(self, rollouts: list[Rollout]) -> list[Rollout]:
        """min(pi_old / pi_sampler, cap) for each token. Where the sampler's side is truncated, so is the trainer's."""
        trainer, config, samples = self._trainer, self._trainer.config, [rollout.sample for rollout in rollouts]
        if config.greedy:  # its tokens were drawn from no distribution
            return rollouts

        def log_kept_share(logits: Tensor, _: slice) -> Tensor:
            scaled = logits / config.temperature
            kept = truncate(scaled, **config.truncation_options)
            return kept.logsumexp(dim=1) - scaled.logsumexp(dim=1)

        log_ratios = torch.cat([one.log_probs - torch.tensor(one.sample.log_probs) for one in rollouts])
        if self._sampler.truncates_log_probs and config.truncation_options:
            log_ratios -= trainer.score(next(iter(trainer.models)), groups_of(samples), reduce_logits=log_kept_share)
        cap, lengths = config.importance_sampling_cap, [sample.length for sample in samples]
        weights = log_ratios.exp().clamp(max=cap) if cap else torch.ones_like(log_ratios)
        return [
            replace(rollout, sampler_log_ratios=own_ratios, importance_weights=own_weights)
            for rollout, own_ratios, own_weights in zip(
                rollouts, log_ratios.split(lengths), weights.split(lengths), strict=True
            )
        ]

    def _make_responders(self, strategy: Strategy) -> Responders:
        trainer, rewards = self._trainer, (self.rewards, self.reward_weights, self.limit, self.env)
        self._all_responders.append(
            make_responders(trainer.model, trainer.config, strategy, trainer.tokenizer, self._sampler, *rewards)
        )
        return self._all_responders[-1]

    def _make_worker(self, link: Link | None) -> Worker:
        trainer, config, world = self._trainer, self._trainer.config, self._trainer.world
        if link:
            return SamplerRanks(trainer.model, self.responders, link, world, Path(config.sampler_dir or config.output))
        if config.max_staleness and self._sampler.remote:
            return ThreadWorker(trainer.model, self._sampler, self._make_responders(trainer.strategy.alone()), world)
        return LocalWorker(trainer.model, self._sampler, self.responders, world, ahead=bool(config.max_staleness))

    def _shortest_limit(self) -> int | None:
        """The longest row that every model which reads the actor's ids can take. One that lacks some ids is refused."""
        tokenizer, vocab_size = self._trainer.tokenizer, self._trainer.model.vocab_size
        readers = list(self._trainer.models.items()) + [
            ("reward model", reward.model)
            for reward in self.rewards
            if isinstance(reward, ModelReward) and reward.source is None and reward.reads_ids_of(tokenizer, vocab_size)
        ]
        for role, model in readers:
            if model.vocab_size < vocab_size:
                raise CoachError(
                    f"the {role} knows {model.vocab_size} tokens, fewer than the actor's {vocab_size}: use one with "
                    "the actor's tokenizer"
                )
        return shortest_limit(model for _, model in readers)
