"""Reward models: the Bradley-Terry loss on pairs (arXiv 2203.02155), with scores kept around 0 (arXiv 2312.09244)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, pstdev
from typing import Any

from torch import Tensor

from coach.algorithms import (
    PAIR_METRICS,
    Algorithm,
    Batch,
    Objective,
    Term,
    TrainConfig,
    Trained,
    pair_metrics,
    sigmoid_loss,
)

_FEWEST_PAIRS, _MOST_PAIRS = 64, 1024
"""The scores' statistics come from as many pairs as were trained on, within these bounds."""
_PAIRS_AT_ONCE = 256


@dataclass(frozen=True, kw_only=True)
class RewardModelConfig(TrainConfig):
    """The reward model's loss."""

    center_coef: float = 0.0
    """The weight of the chosen and the rejected scores' mean squares in the loss, which keeps scores around 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "center_coef")


class RewardModeling(Algorithm[RewardModelConfig]):
    """Train a model to score the chosen side of a pair higher."""

    rows = "pairs"
    models = {"reward": Trained("reward")}

    @classmethod
    def trainer_name(cls) -> str:
        return "RewardModelTrainer"

    def objectives(self, batch: Batch) -> Iterator[Objective]:
        def loss(scores: Tensor) -> dict[str, Tensor]:
            chosen, rejected = scores[0::2], scores[1::2]
            ranking, center = sigmoid_loss(chosen - rejected), chosen.square() + rejected.square()
            return {"ranking_loss": ranking, "center_loss": center} | pair_metrics(chosen, rejected)

        if batch.training:
            self.trainer.models["reward"].set_statistics(None)  # they are those of the weights before this update
        pairs = len(batch.groups)
        terms = {"ranking_loss": Term(pairs), "center_loss": Term(pairs, self.config.center_coef)}
        yield Objective(batch.groups, loss, terms | dict.fromkeys(PAIR_METRICS, Term(pairs, 0)), per="completion")

    def finish(self) -> None:
        """Store the mean and the standard deviation of the trained model's scores, over both sides of the pairs."""
        stream = self.trainer.source.streams["data"]
        pairs = stream.first(max(_FEWEST_PAIRS, min(stream.drawn, _MOST_PAIRS)))
        scores: list[float] = []
        for start in range(0, len(pairs), _PAIRS_AT_ONCE):
            self.trainer.check_for_signal()
            groups = [pair.last_turns() for pair in pairs[start : start + _PAIRS_AT_ONCE]]
            scores += self.score("reward", groups, "completion").tolist()
        if all(map(math.isfinite, scores)):
            self.trainer.models["reward"].set_statistics({"mean": fmean(scores), "std": pstdev(scores)})

    def state_dict(self) -> dict[str, Any]:
        return {"score_statistics": self.trainer.models["reward"].statistics}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.trainer.models["reward"].set_statistics(state.get("score_statistics"))
