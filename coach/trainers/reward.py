"""Reward models, from pairs."""

import math
from collections.abc import Sequence
from statistics import fmean, pstdev
from typing import Any

from torch import Tensor

from coach.config.offline import RewardModelConfig
from coach.data import Group, Rows
from coach.data.batching import MicroBatch
from coach.data.order import drawn
from coach.losses.preference import sigmoid_loss
from coach.models.statistics import ScoreStatistics, set_statistics, statistics_of
from coach.strategies.passes import score
from coach.strategies.prepared import unwrap
from coach.trainers.objective import Objective, Term
from coach.trainers.offline import OfflineTrainer
from coach.trainers.pairs import pair_summands, pair_terms
from coach.trainers.rows import slices

_FEWEST_PAIRS, _MOST_PAIRS = 64, 1024
"""The scores' statistics come from as many pairs as were trained on, within these bounds."""


class RewardModelTrainer(OfflineTrainer[RewardModelConfig]):
    """Trains a `RewardModel` to score the chosen side higher. Further keywords are fields of `RewardModelConfig`."""

    _role = "reward"
    _defaults = RewardModelConfig()

    def _objective(self, groups: list[Group], rows: Rows[Group], numbers: Sequence[int]) -> Objective:
        def loss(scores: Tensor, micro: MicroBatch) -> dict[str, Tensor]:
            chosen, rejected = scores.view(-1, 2).unbind(1)
            ranking, center = sigmoid_loss(chosen - rejected), chosen.square() + rejected.square()
            return {"ranking_loss": ranking, "center_loss": center} | pair_summands(chosen, rejected)

        pairs = len(groups)
        terms = {"ranking_loss": Term(pairs), "center_loss": Term(pairs, self.config.center_coef)}
        return Objective(groups, terms | pair_terms(pairs), loss, whole_groups=True)

    def _prepare_export(self, chat: bool) -> None:
        """The model keeps its tokenizer, so that as a reward it reads text where an actor has another."""
        super()._prepare_export(chat)
        unwrap(self.model).tokenizer = self._export_tokenizer

    def _groups(self, rows: Rows[Group], numbers: Sequence[int]) -> list[Group]:
        return [group.last_turns() for group in super()._groups(rows, numbers)]

    def _learn(self) -> dict[str, float]:
        set_statistics(self.model.model.config, None)
        return super()._learn()

    def _finish(self) -> None:
        """Store the mean and the standard deviation of the trained model's scores, over both sides of the pairs."""
        size = len(self._rows)
        count = min(size, max(_FEWEST_PAIRS, min(self._position.draws["data"], _MOST_PAIRS)))
        numbers, scores = drawn(size, 0, count, self.strategy.seed), list[float]()
        for part in slices(count):
            self._check_for_signal()
            groups = self._groups(self._rows, [numbers[index] for index in part])
            scores += map(float, score(self.model, groups, self._world, self.config.micro_batch_tokens))
        if all(map(math.isfinite, scores)):
            set_statistics(self.model.model.config, ScoreStatistics(mean=fmean(scores), std=pstdev(scores)))

    def _own_state(self) -> dict[str, Any]:
        return {"score_statistics": statistics_of(self.model.model.config)}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        set_statistics(self.model.model.config, state.get("score_statistics"))
