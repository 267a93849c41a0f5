"""Supervised fine-tuning: the negative log-likelihood of each row's trained tokens."""

from collections.abc import Iterator
from dataclasses import dataclass

from coach.algorithms import Algorithm, Batch, Objective, SupervisedDataConfig, TrainConfig, cross_entropy


@dataclass(frozen=True, kw_only=True)
class SFTConfig(TrainConfig, SupervisedDataConfig):
    """Supervised fine-tuning."""


class SFT(Algorithm[SFTConfig]):
    """Fine-tune a model on texts or conversations."""

    def objectives(self, batch: Batch) -> Iterator[Objective]:
        yield cross_entropy(batch.groups)
