"""Online DPO (arXiv 2402.04792): DPO on the best and the worst of the responses that the policy gives to a prompt."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from coach.algorithms import (
    Experience,
    Frozen,
    GroupConfig,
    Objective,
    OnlineAlgorithm,
    Rollout,
    Sample,
    Term,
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
        """The sides of a pair may be episodes of several rows, in different micro-batches. So the loss's derivative by
        each side's log-probability is found first, and each token then backpropagates that."""
        temperature = self.config.temperature
        old = batch.per_token(lambda rollout: rollout.log_probs)
        now = old if batch.on_policy else self.score("actor", batch.groups, temperature=temperature)
        log_ratios = batch.per_rollout(now - batch.per_token(lambda rollout: rollout.reference_log_probs))
        sums = torch.stack([response.sum() for response in log_ratios]).requires_grad_()
        chosen, rejected = self.config.beta * sums.view(-1, 2).T
        value = sigmoid_loss(chosen - rejected).mean()
        self.log(
            **{name: one.mean().item() for name, one in pair_metrics(chosen, rejected).items() if name != "accuracy"}
        )
        self.log(pairs=len(chosen))
        slopes = torch.autograd.grad(value, sums)[0].repeat_interleave(torch.tensor(list(map(len, log_ratios))))
        slopes *= batch.per_token(lambda rollout: rollout.importance_weights)

        def loss(log_probs: Tensor, slopes: Tensor) -> dict[str, Tensor]:
            return {"dpo_loss": value.item() / batch.tokens + slopes * (log_probs - log_probs.detach())}

        yield Objective(batch.groups, loss, {"dpo_loss": Term(1)}, {"slopes": slopes}, temperature=temperature)
