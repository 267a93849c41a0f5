"""A method that coach lacks: NCA, noise contrastive alignment on pairs (arXiv 2402.05369).

coach train --algorithm examples/custom_algorithm.py:NCA --pretrain distilbert/distilgpt2 --data pairs.jsonl
"""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from coach.algorithms import Algorithm, Batch, Frozen, Objective, Term, TrainConfig, Trained


@dataclass(frozen=True, kw_only=True)
class NCAConfig(TrainConfig):
    """NCA."""

    beta: float = 0.1
    """Scales the log-ratios of policy and reference."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("beta")


class NCA(Algorithm[NCAConfig]):
    """Train a policy on pairs. Unlike DPO, it keeps the chosen side's likelihood from falling."""

    rows = "pairs"
    models = {"actor": Trained(), "reference": Frozen()}
    lr = 5e-6

    def objectives(self, batch: Batch) -> Iterator[Objective]:
        def loss(policy: Tensor, reference: Tensor) -> dict[str, Tensor]:
            """From the log-likelihoods of a micro-batch's completions, in which chosen and rejected alternate."""
            rewards = self.config.beta * (policy - reference)
            chosen, rejected = rewards[0::2], rewards[1::2]
            nca = -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
            return {"nca_loss": nca, "margin": chosen - rejected}

        pairs = len(batch.groups)
        terms = {"nca_loss": Term(pairs), "margin": Term(pairs, coefficient=0)}  # the margin is only logged
        reference = self.score("reference", batch.groups, per="completion")
        yield Objective(batch.groups, loss, terms, {"reference": reference}, per="completion")
