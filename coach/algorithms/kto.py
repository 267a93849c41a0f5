"""Kahneman-Tversky optimisation (arXiv 2402.01306): learning from completions that are desirable or undesirable."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from coach.algorithms import (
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
)


@dataclass(frozen=True, kw_only=True)
class KTOConfig(TrainConfig):
    """KTO."""

    beta: float = 0.1
    """Scales the log-ratios of policy and reference. The larger it is, the closer the policy stays."""

    desirable_weight: float = 1.0
    """The weight of a desirable completion's loss. Raise it if those are the fewer."""

    undesirable_weight: float = 1.0
    """The weight of an undesirable completion's loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("beta", "desirable_weight", "undesirable_weight")
        if self.batch_size < 2:
            raise CoachError("KTO estimates the KL from other rows' completions, so batch_size must be at least 2")


class KTO(Algorithm[KTOConfig]):
    """Train a policy on completions with a label, or on pairs."""

    rows = "unpaired"
    models = {"actor": Trained(), "reference": Frozen()}
    lr = 5e-6

    def objectives(self, batch: Batch) -> Iterator[Objective]:
        config, z_0 = self.config, self._kl(batch)
        self.log(kl=z_0)
        labels = torch.tensor([label for group in batch.groups for label in group.labels])
        counts = {"chosen_reward": int(labels.sum()), "rejected_reward": int((~labels).sum())}
        terms = {"kto_loss": Term(len(labels))} | {name: Term(count, 0) for name, count in counts.items() if count}

        def loss(policy: Tensor, reference: Tensor, desirable: Tensor) -> dict[str, Tensor]:
            r = policy - reference
            value = torch.where(desirable, config.beta * (r - z_0), config.beta * (z_0 - r)).sigmoid()
            weight = torch.where(desirable, config.desirable_weight, config.undesirable_weight)
            rewards = {"chosen_reward": config.beta * r * desirable, "rejected_reward": config.beta * r * ~desirable}
            return {"kto_loss": weight * (1 - value)} | {name: rewards[name] for name in rewards if name in terms}

        inputs = {"reference": self.score("reference", batch.groups, "completion"), "desirable": labels}
        yield Objective(batch.groups, loss, terms, inputs, per="completion")

    def _kl(self, batch: Batch) -> float:
        """z_0: the mean log-ratio of each prompt with the completions of the row before it, and at least 0.

        It is taken over the whole batch, so it depends on neither the ranks nor the micro-batches.
        """
        groups = batch.groups
        shift = (
            1 if batch.training else len(groups) // 2
        )  # an evaluation is not shuffled, and neighbours may share a prompt
        pairs = [(group, groups[number - shift]) for number, group in enumerate(groups)] if len(groups) > 1 else []
        if not (mismatched := [group for pair in pairs if (group := self._mismatched(*pair))]):
            return 0.0  # an epoch may end on a single row
        policy, reference = (self.score(role, mismatched, "completion") for role in ("actor", "reference"))
        return max(0.0, float((policy - reference).mean()))

    def _mismatched(self, prompt: Group, other: Group) -> Group | None:
        """The completions of `other` after the prefix of `prompt`, cut at the length limit."""
        limit = self.config.max_length or self.trainer.position_limit
        room = limit - len(prompt.prefix) if limit else None
        cut = [
            [Continuation(turn.ids[:room], turn.weights[:room]) for turn in completion if any(turn.weights[:room])]
            for completion in other.completions
        ]
        return Group.of(prompt.prefix, completions) if (completions := list(filter(None, cut))) else None
