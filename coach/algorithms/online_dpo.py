"""Online DPO (arXiv 2402.04792): DPO on the best and the worst of the responses that the policy gives to a prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from coach.algorithms import (
    Experience,
    Frozen,
    GroupConfig,
    Objective,
    OnlineAlgorithm,
    Rollout,
    Sample,
    Trained,
    pair_metrics,
    sigmoid_loss,
)


@dataclass(frozen=True, kw_only=True)
class OnlineDPOConfig(GroupConfig):
    """Online DPO."""

    batch_size: int = 32
    num_samples: int = 2

    beta: float = 0.1
    """Scales the log-ratios of policy and reference. The larger it is, the closer the policy stays."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("beta")


class OnlineDPO(OnlineAlgorithm[OnlineDPOConfig]):
    """Train a policy on pairs of its own responses, which a reward orders."""

    models = {"actor": Trained(), "reference": Frozen()}
    lr = 5e-6
    whole_groups = True

    def advantages(self, experience: Experience, samples: Sequence[Sample]) -> Iterator[Rollout]:
        """Each prompt's chosen and then its rejected response. A prompt whose responses tie gives no pair."""
        for group in experience.by_prompt():
            rewards = [self.reward(rollout.sample) for rollout in group]
            if max(rewards) > min(rewards):
                yield from (group[rewards.index(pick(rewards))] for pick in (max, min))

    def objectives(self, batch: Experience) -> Iterator[Objective]:
        yield self.sequence_objective(batch, "dpo_loss", self._loss)

    def _loss(self, log_ratios: Tensor) -> Tensor:
        chosen, rejected = self.config.beta * log_ratios.view(-1, 2).T
        means = {name: one.mean().item() for name, one in pair_metrics(chosen, rejected).items() if name != "accuracy"}
        self.log(**means, pairs=len(chosen))
        return sigmoid_loss(chosen - rejected).mean()
