"""Samples to experience: their log-probabilities under the old policy and the reference, and their advantages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from coach.algorithms import OnlineAlgorithm
from coach.config.training import OnlineConfig
from coach.environments.base import EnvironmentFactory
from coach.errors import CoachError
from coach.experience import Experience, Rollout, Sample, groups_of
from coach.models.scorer import shortest_limit
from coach.rewards.models import ModelReward
from coach.rewards.reward_set import load_rewards
from coach.rollouts.responders import EpisodeResponder, Responder, Stopwatch
from coach.sampling import Sampler

if TYPE_CHECKING:
    from coach.trainers.trainer import Trainer


class ExperienceMaker:
    """For an online algorithm. `reward` is any reward, or a list of them. With `env`, prompts are its tasks."""

    def __init__(
        self,
        trainer: "Trainer[Any]",
        sampler: Sampler,
        reward: Any = None,
        reward_weights: Sequence[float] = (),
        env: EnvironmentFactory | None = None,
    ) -> None:
        assert isinstance(trainer.algorithm, OnlineAlgorithm)
        self._trainer, self._algorithm, self._sampler = trainer, trainer.algorithm, sampler
        self.env, self.reward_weights = env, list(reward_weights)
        self.rewards = [] if reward is None else load_rewards(reward, strategy=trainer.strategy)
        if bool(self.rewards) == (env is not None):
            raise CoachError("give a reward, or an environment, which has its own, but not both")
        self.limit = self._shortest_limit()
        self.responder = self._responder(trainer.config)
        self.evaluator = self._responder(trainer.config.for_evaluation())
        self.seconds: Stopwatch = self.responder.seconds
        """The time spent on `sampling`, on the `reward`, and on `scoring` tokens."""

    def experience_of(self, samples: Sequence[Sample]) -> list[Rollout]:
        """The rollouts of those `samples` that can be learned from, with the algorithm's advantages."""
        finished_only = getattr(self._trainer.config, "leave_out_truncated", False)
        scored = [sample for sample in samples if sample.score is not None]
        kept = [sample for sample in scored if sample.rows and (sample.finished or not finished_only)]
        with self.seconds.timing("scoring"):
            rollouts = self.rollouts_of(kept, self._algorithm.needs_old_log_probs)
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
        """Close any environments."""
        self.responder.close()
        self.evaluator.close()

    def _responder(self, config: OnlineConfig) -> Responder | EpisodeResponder:
        trainer = self._trainer
        actor, options = trainer.model, {"tokenizer": trainer.tokenizer, "strategy": trainer.strategy}
        options |= {"config": config, "sampler": self._sampler}
        if self.env is not None:
            return EpisodeResponder(actor, self.env, **options)
        return Responder(actor, self.rewards, weights=self.reward_weights, limit=self.limit, **options)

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
