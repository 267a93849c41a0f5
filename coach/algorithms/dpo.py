"""Direct preference optimisation (arXiv 2305.18290), with the losses of IPO (2310.12036) and SLiC (2305.10425)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

from torch import Tensor

from coach.algorithms import (
    PAIR_METRICS,
    Algorithm,
    Batch,
    CoachError,
    Frozen,
    Objective,
    Term,
    TrainConfig,
    Trained,
    pair_metrics,
    sigmoid_loss,
)


@dataclass(frozen=True, kw_only=True)
class DPOConfig(TrainConfig):
    """DPO."""

    beta: float = 0.1
    """Scales the log-ratios of policy and reference. The larger it is, the closer the policy stays."""

    loss: Literal["sigmoid", "hinge", "ipo"] = "sigmoid"
    """The loss on a pair. ipo takes each side's mean log-ratio, and the others its sum."""

    label_smoothing: float = 0.0
    """For the sigmoid loss: the probability that a pair is labelled the wrong way round."""

    sft_coef: float = 0.0
    """The weight of the chosen side's negative log-likelihood, which is added to the loss."""

    sft_reduction: Literal["mean", "sum"] = "mean"
    """Whether that term is a mean over the batch's chosen tokens, or a mean over pairs of the sum over tokens."""

    cache_reference: bool = False
    """Score each pair with the reference once, and not in every epoch and evaluation. It changes speed only."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("beta")
        self.check_at_least(0, "sft_coef")
        if not 0 <= self.label_smoothing < 0.5:
            raise CoachError(f"label_smoothing must be at least 0 and below 0.5, not {self.label_smoothing}")
        if self.label_smoothing and self.loss != "sigmoid":
            raise CoachError(f"label_smoothing applies to the sigmoid loss, not to {self.loss}: leave it out")
        if not self.sft_coef:
            self.refuse("without sft_coef", "sft_reduction", advice="set that, or leave it out")


class DPO(Algorithm[DPOConfig]):
    """Train a policy on pairs."""

    rows = "pairs"
    models = {"actor": Trained(), "reference": Frozen()}
    lr = 5e-6

    def objectives(self, batch: Batch) -> Iterator[Objective]:
        config, pairs = self.config, len(batch.groups)
        score_reference = partial(self.score, "reference", per="completion")
        reference = batch.cached(score_reference) if config.cache_reference else score_reference(batch.groups)
        chosen_count = pairs if config.sft_reduction == "sum" else int(batch.lengths[0::2].sum())
        terms = {"dpo_loss": Term(pairs), "sft_loss": Term(chosen_count, config.sft_coef)}
        terms |= dict.fromkeys(PAIR_METRICS, Term(pairs, 0))
        inputs = {"reference": reference, "lengths": batch.lengths}
        yield Objective(batch.groups, self.loss, terms, inputs, per="completion")

    def loss(self, policy: Tensor, reference: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """[pairs] From log pi(y | x), log pi_ref(y | x) and |y|, in which chosen and rejected sides alternate."""
        config, log_ratios = self.config, policy - reference
        chosen, rejected = config.beta * log_ratios[0::2], config.beta * log_ratios[1::2]
        if config.loss == "ipo":
            means = log_ratios / lengths
            preference = (means[0::2] - means[1::2] - 1 / (2 * config.beta)).square()
        elif config.loss == "hinge":
            preference = (1 - (chosen - rejected)).relu()
        else:
            preference = sigmoid_loss(chosen - rejected, config.label_smoothing)
        return {"dpo_loss": preference, "sft_loss": -policy[0::2]} | pair_metrics(chosen, rejected)
