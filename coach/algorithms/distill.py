"""Distillation over the whole vocabulary, on given completions or on the student's own (GKD, arXiv 2306.13649)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from coach.algorithms import Algorithm, Batch, CoachError, Frozen, Objective, SamplingConfig, Term, TrainConfig, Trained


@dataclass(frozen=True, kw_only=True)
class DistillConfig(TrainConfig, SamplingConfig):
    """Distillation. The temperature divides the logits of both models."""

    on_policy: bool | None = None
    """Learn on the student's own samples, and not on the data's completions. By default, if the data has none."""

    divergence: Literal["forward_kl", "reverse_kl", "jsd"] | None = None
    """KL(teacher, student), KL(student, teacher), or the generalised Jensen-Shannon divergence. By default the first on
    given completions, and the second on the student's samples."""

    beta: float = 0.5
    """For jsd: the teacher's share in the mixture. Near 0 it acts as the forward KL, and near 1 as the reverse."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.divergence != "jsd":
            self.refuse("unless the divergence is jsd", "beta", advice="set that, or leave it out")
        if not 0 < self.beta < 1:
            raise CoachError(
                f"beta must be above 0 and below 1, not {self.beta}: its ends are forward_kl and reverse_kl"
            )
        if not self.temperature:
            raise CoachError("the temperature must be above 0. For the likeliest tokens, set do_sample to false")


class Distill(Algorithm[DistillConfig]):
    """Train a student on a teacher's distribution of each next token."""

    models = {
        "actor": Trained(),
        "teacher": Frozen("The model to learn from. It must have the student's vocabulary.", same_vocabulary=True),
    }

    def __init__(self, config: DistillConfig) -> None:
        super().__init__(config)
        self.rows = None if config.on_policy is None else "prompts" if config.on_policy else "supervised"

    def objectives(self, batch: Batch) -> Iterator[Objective]:
        def loss(divergences: Tensor, weights: Tensor) -> dict[str, Tensor]:
            return {"divergence": weights * divergences}

        config = self.config
        kind = config.divergence or ("reverse_kl" if batch.sampled else "forward_kl")
        yield Objective(
            batch.groups,
            loss,
            {"divergence": Term(batch.tokens)},
            {"weights": batch.weights},
            temperature=config.temperature,
            from_logits=partial(divergence, kind=kind, beta=config.beta),
            frozen="teacher",
        )


def divergence(student_logits: Tensor, teacher_logits: Tensor, kind: str, beta: float) -> Tensor:
    """From [tokens, vocabulary] to [tokens]."""
    student, teacher = student_logits.log_softmax(dim=1), teacher_logits.log_softmax(dim=1)
    if kind == "forward_kl":
        return _kl(teacher, student)
    if kind == "reverse_kl":
        return _kl(student, teacher)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * _kl(teacher, mixture) + (1 - beta) * _kl(student, mixture)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * (log_p - log_q)).sum(dim=1)
