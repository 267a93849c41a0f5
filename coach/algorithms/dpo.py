"""Direct preference optimisation (arXiv 2305.18290), with the losses of IPO (2310.12036) and SLiC (2305.10425).

Those of ORPO (2403.07691) and SimPO (2405.14734) need no reference.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from coach.algorithms import (
    PAIR_METRICS,
    Algorithm,
    Batch,
    CoachError,
    Continuation,
    Frozen,
    Group,
    Objective,
    Term,
    TrainConfig,
    Trained,
    cross_entropy,
    pair_metrics,
    sigmoid_loss,
)

_WITHOUT_REFERENCE = ("orpo", "simpo")


@dataclass(frozen=True, kw_only=True)
class DPOConfig(TrainConfig):
    """DPO."""

    beta: float = 0.1
    """Scales the log-ratios of policy and reference. The larger it is, the closer the policy stays. For orpo it is the
    weight of the odds ratio beside SFT."""

    loss: Literal["sigmoid", "hinge", "ipo", "orpo", "simpo"] = "sigmoid"
    """The loss on a pair. sigmoid and hinge take each side's sum over tokens, and the others its mean. orpo and simpo
    load no reference."""

    simpo_beta: float = 2.0
    """For simpo, in place of beta: scales the mean log-probabilities, which differ far less than sums do."""

    simpo_gamma: float = 0.5
    """For simpo: the margin by which the chosen side is to win."""

    label_smoothing: float = 0.0
    """For sigmoid and simpo: the probability that a pair is labelled the wrong way round."""

    sft_coef: float = 0.0
    """The weight of the chosen side's negative log-likelihood, which is added to the loss."""

    sft_reduction: Literal["mean", "sum"] = "mean"
    """Whether that term is a mean over the batch's chosen tokens, or a mean over pairs of the sum over tokens."""

    cache_reference: bool = False
    """Score each pair with the reference once, and not in every epoch and evaluation. It changes speed only."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("beta", "simpo_beta")
        self.check_at_least(0, "sft_coef", "simpo_gamma")
        if self.loss == "simpo":
            self.refuse("on simpo", "beta", advice="set simpo_beta")
        else:
            self.refuse("unless the loss is simpo", "simpo_beta", "simpo_gamma")
        if self.loss == "orpo":
            self.refuse("on orpo, whose SFT term has the weight 1", "sft_coef")
        if self.loss in _WITHOUT_REFERENCE or self.streaming:
            self.refuse("with streaming" if self.streaming else f"on {self.loss}", "cache_reference")
        if not 0 <= self.label_smoothing < 0.5:
            raise CoachError(f"label_smoothing must be at least 0 and below 0.5, not {self.label_smoothing}")
        if self.label_smoothing and self.loss not in ("sigmoid", "simpo"):
            raise CoachError(f"label_smoothing applies to the sigmoid loss, not to {self.loss}: leave it out")
        if not self.sft_coef:
            self.refuse("without sft_coef", "sft_reduction", advice="set that, or leave it out")


class DPO(Algorithm[DPOConfig]):
    """Train a policy on pairs."""

    rows = "pairs"
    models = {"actor": Trained(), "reference": Frozen()}
    lr = 5e-6

    def __init__(self, config: DPOConfig) -> None:
        super().__init__(config)
        self.needs_reference = config.loss not in _WITHOUT_REFERENCE

    def objectives(self, batch: Batch) -> Iterator[Objective]:
        config, pairs = self.config, len(batch.groups)
        chosen_count = pairs if config.sft_reduction == "sum" else int(batch.lengths[0::2].sum())
        terms = {"dpo_loss": Term(pairs), "sft_loss": Term(chosen_count, config.sft_coef)}
        if config.loss == "orpo":  # as in its authors' code, the SFT term is a mean over the prompt's tokens too
            prefixes = [group.prefix for group in batch.groups if len(group.prefix) > 1]
            terms["sft_loss"] = Term(chosen_count + sum(len(prefix) - 1 for prefix in prefixes))
            if prompts := [Group(prefix[:1], (Continuation.of(prefix[1:]),)) for prefix in prefixes]:
                yield replace(cross_entropy(prompts, "prompt_loss"), terms={"prompt_loss": terms["sft_loss"]})
        terms |= dict.fromkeys(PAIR_METRICS, Term(pairs, 0))
        inputs = {"reference": self._reference(batch), "lengths": batch.lengths}
        yield Objective(batch.groups, self.loss, terms, inputs, per="completion")

    def loss(self, policy: Tensor, reference: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """[pairs] From log pi(y | x), log pi_ref(y | x) and |y|, in which chosen and rejected sides alternate."""
        config, log_ratios = self.config, policy - reference
        means, beta = log_ratios / lengths, config.simpo_beta if config.loss == "simpo" else config.beta
        chosen, rejected = beta * (log_ratios if self.needs_reference else means).view(-1, 2).T
        if config.loss == "ipo":
            preference = (means[0::2] - means[1::2] - 1 / (2 * beta)).square()
        elif config.loss == "hinge":
            preference = (1 - (chosen - rejected)).relu()
        elif config.loss == "orpo":
            log_odds = means - (-means.clamp(max=-1e-7).expm1()).log()
            preference = beta * sigmoid_loss(log_odds[0::2] - log_odds[1::2])
        else:
            margin = config.simpo_gamma if config.loss == "simpo" else 0
            preference = sigmoid_loss(chosen - rejected - margin, config.label_smoothing)
        return {"dpo_loss": preference, "sft_loss": -policy[0::2]} | pair_metrics(chosen, rejected)

    def _reference(self, batch: Batch) -> Tensor:
        if not self.needs_reference:
            return torch.zeros(len(batch.lengths))
        score = partial(self.score, "reference", per="completion")
        return batch.cached(score) if self.config.cache_reference else score(batch.groups)
