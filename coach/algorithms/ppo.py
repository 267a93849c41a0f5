"""Proximal policy optimisation (arXiv 1707.06347) with a value for each token, GAE, and a KL penalty in the reward.

Unless a docstring says otherwise, tensors are [tokens].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from coach.algorithms import (
    CoachError,
    Experience,
    Frozen,
    Objective,
    OnlineAlgorithm,
    OnlineConfig,
    Rollout,
    Sample,
    Schedule,
    Term,
    TrainConfig,
    Trained,
    clipped_loss,
    cross_entropy,
    ratios,
)


@dataclass(frozen=True, kw_only=True)
class PPOConfig(OnlineConfig):
    """PPO."""

    kl_coef: float = 0.03
    """The penalty for each nat between the policy and the reference. With 0, no reference is loaded."""

    kl_target: float | None = None
    """Adapt kl_coef so that the KL of a response approaches this."""

    kl_horizon: int = 10000
    """With kl_target: the responses over which kl_coef can change by about a fifth."""

    eps_clip: float = 0.2
    """How far the probability ratio may move from 1 before its gradient stops."""

    value_clip: float = 0.4
    """How far a value may move from the one at sampling before its gradient stops."""

    score_clip: float = 50.0
    """Scores are clipped to plus and minus this."""

    gamma: float = 1.0
    """The discount for each token."""

    gae_lambda: float = 0.95
    """GAE's lambda: 0 trusts the critic, and 1 the rewards alone."""

    whiten_advantages: bool = True
    """Give a step's advantages mean 0 and variance 1."""

    ptx_coef: float = 1.0
    """The weight of the cross-entropy on ptx_data, if there is any. It is added to the policy loss."""

    critic_lr_schedule: Schedule | None = None
    """A schedule of the critic's own, with no warm-up unless one is given for it. By default, the actor's."""

    critic_warmup_steps: int | None = None
    """Steps in which the critic's learning rate rises linearly from 0."""

    critic_warmup_ratio: float | None = None
    """That warm-up as a share of all steps."""

    critic_only_steps: int = 0
    """Steps at the start in which the critic learns and the actor does not."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(1, "kl_horizon")
        self.check_at_least(0, "kl_coef", "ptx_coef", "critic_only_steps")
        self.check_positive("kl_target", "eps_clip", "value_clip", "score_clip")
        self.check_within(0, 1, "gamma", "gae_lambda")
        if self.kl_target and not self.kl_coef:
            raise CoachError("kl_target multiplies kl_coef, so that must start above 0")
        if not self.kl_target:
            self.refuse("without kl_target", "kl_horizon")
        try:
            self.schedule_of("critic")
        except CoachError as error:
            raise CoachError(f"in the critic's settings, whose names start with critic_: {error}") from None

    def schedule_of(self, role: str) -> TrainConfig:
        steps, ratio, kind = self.critic_warmup_steps, self.critic_warmup_ratio, self.critic_lr_schedule
        if role != "critic" or (steps is None and ratio is None and kind is None):
            return self
        kind = kind or self.lr_schedule
        floor = self.min_lr_ratio if kind == "cosine" else 0.0
        return TrainConfig(lr_schedule=kind, warmup_steps=steps or 0, warmup_ratio=ratio or 0.0, min_lr_ratio=floor)


class PPO(OnlineAlgorithm[PPOConfig]):
    """Train a policy and a critic against a reward."""

    models = {
        "actor": Trained(),
        "critic": Trained(
            "critic",
            "What the critic starts from. By default a reward model with the actor's vocabulary, or the actor.",
        ),
        "reference": Frozen(),
    }
    extra_data = {"ptx_data": "Supervised rows or plain text, whose cross-entropy is added to the policy loss."}
    off_policy_settings = ("eps_clip", "value_clip")

    def __init__(self, config: PPOConfig) -> None:
        super().__init__(config)
        self.kl_coef, self.needs_reference = config.kl_coef, config.kl_coef > 0

    def advantages(self, experience: Experience, samples: Sequence[Sample]) -> Iterator[Rollout]:
        """r_t = -kl_coef * (log pi_old - log pi_ref), with the clipped score added at the last token. Then GAE."""
        config, all_values = self.config, experience.per_rollout(self.score("critic", experience.groups))
        for rollout, values in zip(experience.rollouts, all_values, strict=True):
            rewards = -self.kl_coef * rollout.log_ratios
            rewards[-1] += max(-config.score_clip, min(self.reward(rollout.sample), config.score_clip))
            advantages = gae(rewards, values, config.gamma, config.gae_lambda)
            yield replace(rollout, values=values, advantages=advantages, returns=advantages + values)

    def prepare(self, rollouts: list[Rollout]) -> list[Rollout]:
        """Adapt kl_coef as in arXiv 1909.08593, and whiten the advantages over all tokens of the step."""
        config = self.config
        self.log(kl_coef=self.kl_coef, explained_variance=explained_variance(rollouts))
        if config.kl_target and self.trainer.step >= config.critic_only_steps:  # before that, the KL cannot move
            error = fmean(rollout.kl or 0 for rollout in rollouts) / config.kl_target - 1
            self.kl_coef *= 1 + max(-0.2, min(error, 0.2)) * min(1, len(rollouts) / config.kl_horizon)
        if not config.whiten_advantages:
            return rollouts
        std, mean = torch.std_mean(torch.cat([rollout.advantages for rollout in rollouts]).double(), correction=0)
        return [replace(one, advantages=((one.advantages.double() - mean) / (std + 1e-8)).float()) for one in rollouts]

    def objectives(self, batch: Experience) -> Iterator[Objective]:
        config, tokens = self.config, batch.tokens

        def actor_loss(log_probs: Tensor, old: Tensor, advantages: Tensor) -> dict[str, Tensor]:
            loss, clipped = clipped_loss(log_probs, old, advantages, config.eps_clip)
            return {"policy_loss": loss, "clipped_share": clipped, "ratio": ratios(log_probs, old)}

        def critic_loss(values: Tensor, old: Tensor, returns: Tensor) -> dict[str, Tensor]:
            return {"value_loss": value_loss(values, old, returns, config.value_clip)}

        if self.trainer.step >= config.critic_only_steps:
            terms = {"policy_loss": Term(tokens), "clipped_share": Term(tokens, 0), "ratio": Term(tokens, 0)}
            inputs = {"old": batch.per_token(lambda rollout: rollout.log_probs)}
            inputs["advantages"] = batch.per_token(lambda rollout: rollout.advantages)
            yield Objective(batch.groups, actor_loss, terms, inputs, temperature=config.temperature or 1.0)
            if pretraining := self.draw("ptx_data", config.mini_batch_size):
                yield cross_entropy(pretraining, "ptx_loss", config.ptx_coef)
        inputs = {"old": batch.per_token(lambda rollout: rollout.values)}
        inputs["returns"] = batch.per_token(lambda rollout: rollout.returns)
        yield Objective(batch.groups, critic_loss, {"value_loss": Term(tokens)}, inputs, role="critic")

    def check_run(self, steps: int) -> None:
        if steps <= self.config.critic_only_steps:
            raise CoachError(f"all {steps} steps are critic_only_steps, so the actor would get no update: ask for more")

    def state_dict(self) -> dict[str, Any]:
        return {"kl_coef": self.kl_coef, "initial_kl_coef": self.config.kl_coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.config.kl_target and state["initial_kl_coef"] == self.config.kl_coef:  # unless a fork sets another
            self.kl_coef = state["kl_coef"]


def gae(rewards: Tensor, values: Tensor, gamma: float, gae_lambda: float) -> Tensor:
    """Generalised advantage estimates. Tokens of weight 0 are not among the inputs, so the recursion passes them."""
    advantages, advantage, next_value = [], 0.0, 0.0
    for reward, value in zip(reversed(rewards.tolist()), reversed(values.tolist()), strict=True):
        advantage = reward + gamma * next_value - value + gamma * gae_lambda * advantage
        advantages.append(advantage)
        next_value = value
    return torch.tensor(advantages[::-1])


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, value_clip: float) -> Tensor:
    """max((V - R)^2, (clip(V, V_old +- value_clip) - R)^2) / 2."""
    clipped = values.clamp(old_values - value_clip, old_values + value_clip)
    return torch.maximum((values - returns).square(), (clipped - returns).square()) / 2


def explained_variance(rollouts: Sequence[Rollout]) -> float:
    """1 - Var(returns - values) / Var(returns), over all tokens."""
    returns = torch.cat([rollout.returns for rollout in rollouts]).double()
    values = torch.cat([rollout.values for rollout in rollouts]).double()
    return 1 - float((returns - values).var(correction=0) / (returns.var(correction=0) + 1e-12))
