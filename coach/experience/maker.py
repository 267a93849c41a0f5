"""Prompts to experience: sample, score, and work out each token's advantage."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from coach.config.base import names_of, suggestion
from coach.config.grpo import GRPOConfig
from coach.config.online import OnlineConfig
from coach.config.ppo import PPOConfig
from coach.config.rollouts import EpisodeConfig, SamplingConfig
from coach.data import Prompt, load_prompts
from coach.environments.base import EnvironmentFactory
from coach.errors import CoachError
from coach.experience.advantages import gae, token_rewards
from coach.experience.episodes import EpisodeResponder
from coach.experience.group_advantages import advantages_of, load_advantage
from coach.experience.records import Experience, Rollout, Sample, by_prompt, groups_of, per_sample
from coach.experience.responder import Responder
from coach.models.scorer import shortest_limit
from coach.rewards.loading import load_rewards
from coach.rewards.models import ModelReward
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.passes import score
from coach.strategies.reference import Reference


class ExperienceMaker:
    """`reward_model` is any reward, or a list of them. `initial_model=None` is the actor as `fit` finds it.

    With `critic=None`, advantages compare a prompt's responses. With `env`, prompts are tasks, and it gives the reward.
    """

    def __init__(
        self,
        actor: Any,
        critic: Any,
        reward_model: Any,
        initial_model: Any,
        kl_coef: float | None = None,
        *,
        strategy: Strategy | None = None,
        tokenizer: Any = None,
        config: OnlineConfig | None = None,
        reward_weights: Sequence[float] = (),
        pad_token_id: int | None = None,
        env: EnvironmentFactory | None = None,
    ) -> None:
        self.actor, self.critic, self.tokenizer, self.env = actor, critic, tokenizer, env
        config = config or (GRPOConfig() if critic is None else PPOConfig())
        self.config = config.with_keywords({} if kl_coef is None else {"kl_coef": kl_coef})
        self.kl_coef = getattr(self.config, "kl_coef", 0.0)
        self._advantage = load_advantage(getattr(self.config, "advantage", "grpo"))
        self._strategy, (self._world, self._seed) = strategy, world_and_seed(strategy)
        self.rewards = [] if reward_model is None else load_rewards(reward_model, strategy=strategy)
        if bool(self.rewards) == (env is not None):
            raise CoachError("give a reward, or an environment, which has its own, but not both")
        wanted = self.config.needs_reference or initial_model is not None
        self.reference = Reference(actor, initial_model, strategy) if wanted else None
        self.limit = self._shortest_limit()
        self._weights, self._pad_token_id = reward_weights, pad_token_id
        self.responder = self.responder_for(self.config)
        self.draws = 0
        """How many prompts were sampled so far. It keys the next one's randomness."""
        self.seconds = defaultdict[str, float](float)
        """The time spent so far on `sampling`, on the `reward`, and on `scoring` tokens."""

    def make_experience(self, input_ids: Any, attention_mask: Tensor | None = None, **settings: Any) -> Experience:
        """Experience for a batch of prompts: ids, with their mask if they are padded, or texts or conversations.

        Every rank passes the whole batch. The further keywords are sampling settings for this call.
        """
        pad_token_id = settings.pop("pad_token_id", self._pad_token_id)
        config, prompts = self._config_with(stop_tokens_renamed(settings)), input_ids
        if attention_mask is not None:
            prompts = [ids[mask.bool()] for ids, mask in zip(input_ids, attention_mask, strict=True)]
        if self.env is not None:
            prompts = [Prompt((), task) for task in prompts]
        elif not (len(prompts) and isinstance(prompts[0], Prompt)):
            prompts, _ = load_prompts(prompts, None, self.tokenizer, config, seed=self._seed, limit=self.limit)
        responder = self.responder_for(config) if settings else self.responder
        with responder.runner if settings and self.env else nullcontext():  # environments of this call alone
            samples = self.sample(prompts, responder)
        return replace(self.experience_of(samples, config), pad_token_id=pad_token_id or 0)

    def sample(self, prompts: Sequence[Prompt], responder: Any = None) -> list[Sample]:
        """Scored samples of the next `prompts`."""
        responder = responder or self.responder
        with self._timed("sampling"):
            samples = responder.draw(prompts, "train", self.draws)
        self.draws += len(prompts)
        with self._timed("reward"):
            return responder.score(samples)

    def experience_of(self, samples: Sequence[Sample], config: Any = None, *, policy: bool = True) -> Experience:
        """The rollouts of those `samples` that can be learned from.

        With `policy=False` the actor makes no pass, and `Experience.fill` must set its log-probabilities later.
        """
        config = config or self.config
        scored = [sample for sample in samples if sample.score is not None]
        kept, signals = self._signals(scored, config)
        with self._timed("scoring"):
            rollouts = self.rollouts_of(kept, config, policy)
            if self.critic is None:
                rollouts = [rollout.with_advantage(own) for rollout, own in zip(rollouts, signals, strict=True)]
            else:
                values = per_sample(kept, score(self.critic, groups_of(kept), self._world, config.micro_batch_tokens))
                rollouts = [self._with_gae(*own, config) for own in zip(rollouts, signals, values, strict=True)]
        return Experience(rollouts, len(samples) - len(scored), self._pad_token_id or 0)

    def rollouts_of(self, samples: Sequence[Sample], config: OnlineConfig, policy: bool = True) -> list[Rollout]:
        """`samples` with their log-probabilities, and with values and advantages of 0.

        They come from the training path and not from the sampler, so that the first ratio is 1 in half precision too.
        """
        batch, temperature = (groups_of(samples), self._world, config.micro_batch_tokens), config.temperature or 1.0
        outputs = [torch.full((sum(sample.lengths), 2), torch.nan) for sample in samples]
        if policy:
            outputs = per_sample(samples, score(self.actor, *batch, temperature=temperature, entropy=True))
        reference: Sequence[Tensor | None] = [None] * len(samples)
        if self.reference is not None:
            reference = per_sample(samples, self.reference.score(*batch, temperature=temperature))
        return [Rollout.of(*part) for part in zip(samples, outputs, reference, strict=True)]

    def responder_for(self, config: OnlineConfig) -> Any:
        """What draws and scores samples as `config` says."""
        if self.env is not None:
            return EpisodeResponder(
                self.actor, self.env, tokenizer=self.tokenizer, config=config, strategy=self._strategy
            )
        return Responder(
            self.actor,
            self.rewards,
            weights=self._weights,
            tokenizer=self.tokenizer,
            config=config,
            scoring=config,
            world=self._world,
            seed=self._seed,
            limit=self.limit,
        )

    def _config_with(self, settings: Mapping[str, Any]) -> OnlineConfig:
        known = names_of(SamplingConfig if self.env is None else EpisodeConfig)
        for name in settings:
            if name not in known:
                raise CoachError(f"make_experience takes sampling settings, and not {name!r}{suggestion(name, known)}")
        return replace(self.config, **settings) if settings else self.config

    def _signals(self, scored: Sequence[Sample], config: OnlineConfig) -> tuple[list[Sample], list[float]]:
        """The samples to learn from, and a number for each: its score, or without a critic its advantage.

        A sample that is not learned from still counts in the advantages of its prompt's other samples.
        """
        signals: list[float] = []
        for group in by_prompt(scored):
            scores = [sample.penalised(config.unfinished_penalty) for sample in group]
            signals += advantages_of(scores, self._advantage) if self.critic is None else scores
        finished_only = getattr(config, "leave_out_truncated", False)
        usable = [bool(sample.rows) and (sample.finished or not finished_only) for sample in scored]
        return list(compress(scored, usable)), list(compress(signals, usable))

    def _with_gae(self, rollout: Rollout, score: float, values: Tensor, config: PPOConfig) -> Rollout:
        rewards = token_rewards(rollout.log_ratios, score, self.kl_coef, config.score_clip)
        advantages = gae(rewards, values, config.gamma, config.gae_lambda)
        return replace(rollout, values=values, advantages=advantages, returns=advantages + values)

    def _shortest_limit(self) -> int | None:
        """The longest row that every model which reads the actor's ids can take. One that lacks some ids is refused."""
        reference = self.reference.model if self.reference else None
        objects = [one for one in self.rewards if isinstance(one, ModelReward) and one.source is None]
        on_ids = [one.model for one in objects if one.reads_ids_of(self.tokenizer, self.actor.vocab_size)]
        roles = [("actor", self.actor), ("critic", self.critic), ("reference", reference)]
        roles += [("reward model", model) for model in on_ids]
        readers = [(role, model) for role, model in roles if model is not None]
        for role, model in readers:
            if model.vocab_size < self.actor.vocab_size:
                raise CoachError(
                    f"the {role} knows {model.vocab_size} tokens, fewer than the actor's {self.actor.vocab_size}: use "
                    "one with the actor's tokenizer"
                )
        return shortest_limit(model for _, model in readers)

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started


def stop_tokens_renamed(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with ColossalChat's `eos_token_id` among the `stop_token_ids`."""
    renamed = dict(settings)
    if (eos := renamed.pop("eos_token_id", None)) is not None:
        renamed["stop_token_ids"] = [*renamed.get("stop_token_ids", ()), *([eos] if isinstance(eos, int) else eos)]
    return renamed
