"""Trust region preference approximation (arXiv 2504.04524): pairs of responses on different levels, within each group.

Unless a docstring says otherwise, tensors are [responses].
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from coach.algorithms import (
    CoachError,
    Experience,
    Frozen,
    GroupConfig,
    Objective,
    OnlineAlgorithm,
    Sample,
    Term,
    Trained,
    by_prompt,
    kl_estimate,
    ratios,
)


@dataclass(frozen=True, kw_only=True)
class TRPAConfig(GroupConfig):
    """TRPA."""

    num_samples: int = 16

    beta: float = 0.1
    """Scales the difference between the mean log-ratios of a pair's responses."""

    anisotropy: float = 2.5
    """Multiplies beta for a pair whose winner is on level 1."""

    tr_kl_coef: float = 0.001
    """The weight of the KL to the policy that sampled. It acts from a step's second update on."""

    levels: Literal["auto", "rule", "order"] = "auto"
    """Where levels come from: a rule, or the order of a group's scores. auto takes the rule where a group's scores
    are that rule's alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("beta", "anisotropy")
        self.check_at_least(0, "tr_kl_coef")
        if self.mini_batch_size < self.num_samples * self.batch_size and self.mini_batch_size % self.num_samples:
            raise CoachError(
                f"TRPA pairs responses over whole groups, so mini_batch_size {self.mini_batch_size} must be a multiple "
                f"of num_samples {self.num_samples}"
            )
        if self.levels == "rule" and self.unfinished_penalty:
            raise CoachError("unfinished_penalty changes scores, so it has no effect with levels from a rule")


class TRPA(OnlineAlgorithm[TRPAConfig]):
    """Train a policy on the levels of a prompt's responses."""

    models = {"actor": Trained(), "reference": Frozen()}
    lr = 1e-5
    whole_groups = True
    off_policy_settings = ("tr_kl_coef",)

    def objectives(self, batch: Experience) -> Iterator[Objective]:
        samples, tokens = [rollout.sample for rollout in batch.rollouts], batch.tokens
        lengths = torch.tensor([sample.length for sample in samples])
        pairs = self.sequence_objective(
            batch, "trpa_loss", lambda sums: trpa_loss(self._logits(samples, sums / lengths))
        )

        def loss(log_probs: Tensor, old: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
            trust_region = {"tr_kl_loss": kl_estimate(log_probs, old), "ratio": ratios(log_probs, old)}
            return {**pairs.loss(log_probs, **inputs), **trust_region}

        terms = {**pairs.terms, "tr_kl_loss": Term(tokens, self.config.tr_kl_coef), "ratio": Term(tokens, 0)}
        inputs = {**pairs.inputs, "old": batch.per_token(lambda rollout: rollout.log_probs)}
        yield replace(pairs, loss=loss, terms=terms, inputs=inputs)

    def is_tie(self, samples: Sequence[Sample]) -> bool:
        return len(set(self._levels([sample for sample in samples if sample.score is not None]))) < 2

    def learns_from_ties(self, samples: Sequence[Sample]) -> bool:
        return any(sample.level for sample in samples)

    def _logits(self, samples: list[Sample], g: Tensor) -> Tensor:
        """The logits that the loss is a mean over."""
        groups = by_prompt(samples)
        levels = torch.tensor([level for group in groups for level in self._levels(group)])
        group_of = torch.repeat_interleave(torch.tensor(list(map(len, groups))))
        logits = pair_logits(g, levels, group_of, self.config.beta, self.config.anisotropy)
        self.log(pairs=len(logits))
        # Without a pair only a rule's levels mean something: by order, a group's best is level 1 however bad it is.
        by_rule = torch.tensor(list(map(self._has_rule_levels, groups)))[group_of]
        return logits if len(logits) else unpaired_logits(g, levels)[by_rule]

    def _levels(self, group: Sequence[Sample]) -> list[int | None]:
        """The rule's, or else 1 for the group's highest reward, 2 for the next, and so on."""
        if self._has_rule_levels(group):
            return [sample.level for sample in group]
        order = sorted(set(map(self.reward, group)), reverse=True)
        return [order.index(self.reward(sample)) + 1 for sample in group]

    def _has_rule_levels(self, group: Sequence[Sample]) -> bool:
        config, levelled = self.config, all(sample.level is not None for sample in group)
        if config.levels == "rule" and not levelled:
            raise CoachError("levels is 'rule', but no rule gave a level to some samples: add a rule, or use 'order'")
        if config.levels != "auto":
            return config.levels == "rule"
        alone = all(sum(value is not None for value in sample.scores.values()) == 1 for sample in group)
        return levelled and alone and not config.unfinished_penalty


def pair_logits(log_ratios: Tensor, levels: Tensor, groups: Tensor, beta: float, anisotropy: float) -> Tensor:
    """[pairs] beta * (g_winner - g_loser) for every two responses of one group on different levels, 1 being best.

    `log_ratios` is each response's g, the mean of log pi - log pi_ref. A winner on level 1 has `anisotropy` * beta.
    """
    winners, losers = ((groups[:, None] == groups) & (levels[:, None] < levels)).nonzero(as_tuple=True)
    return beta * torch.where(levels[winners] == 1, anisotropy, 1.0) * (log_ratios[winners] - log_ratios[losers])


def unpaired_logits(log_ratios: Tensor, levels: Tensor) -> Tensor:
    """What stands in where there is no pair at all: g on level 1, and -g on the others."""
    return torch.where(levels == 1, log_ratios, -log_ratios)


def trpa_loss(logits: Tensor) -> Tensor:
    """[] The mean of -log sigmoid over `logits`, or 0 for none."""
    return -logsigmoid(logits).sum() / max(1, len(logits))
