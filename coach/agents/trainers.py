"""What IPR adds to the SFT and the DPO trainer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coach.agents.rows import PairRows
from coach.data import Group, Rows
from coach.data.batching import MicroBatch
from coach.trainers import DPOTrainer, SFTTrainer
from coach.trainers.objective import Objective, Term
from coach.trainers.pairs import side_lengths
from coach.trainers.records import Evaluation


class BestSFTTrainer(SFTTrainer):
    """Evaluates by playing, and exports the model of its best evaluation."""

    def fit_best(self, rows: Rows[Group], reward: Callable[[], float]) -> int:
        """Train on `rows`. `reward` measures the model as it is then. Gives the step of the model that is exported."""
        self._reward = reward
        self.fit(rows)
        best = int(self._position.best.get("step", self.step))
        if best != self.step:
            self._store.keep(best, is_current=False)
            if not self._store.has_export():  # an earlier release wrote the last model first
                self._write_model()
        return best

    def _finish(self) -> None:
        self.keep_step(int(self._position.best.get("step", self.step)))

    def _has_evaluation(self, data: Mapping[str, Any]) -> bool:
        return True

    def _evaluate(self) -> Evaluation | None:
        if not self.step:  # a model that does not know the format yet plays the longest episodes
            return None
        reward = self._reward()
        return Evaluation({"reward": reward}, reward)


class PooledTrainer(DPOTrainer):
    """The loss of IPR's code: DPO and the SFT term on all pairs alike."""

    def fit(self, data: PairRows, eval_data: None = None, resume_from: str | Path | None = None) -> None:
        """Train on what `pair_rows` gave."""
        self._data = data
        assert self._reference is not None
        self._reference.keep_loaded_adapters()  # those of SFT, while the policy has the last round's
        super().fit(data.rows, eval_data, resume_from)


class PaperTrainer(PooledTrainer):
    """The paper's loss: DPO on outcome pairs + DPO on step pairs + SFT on the chosen side of outcome pairs."""

    def _objective(self, groups: list[Group], rows: Rows[Group], numbers: Sequence[int]) -> Objective:
        pooled = super()._objective(groups, rows, numbers)
        outcome = torch.tensor([self._data.outcome[number] for number in numbers])
        pair_of = torch.repeat_interleave(torch.tensor([len(group.continuations) for group in groups]))

        def loss(log_probs: Tensor, micro: MicroBatch) -> dict[str, Tensor]:
            parts = dict(pooled.loss(log_probs, micro))
            own = outcome[pair_of[micro.rows].unique_consecutive()].to(log_probs.device)
            dpo, sft = parts["dpo_loss"], parts["sft_loss"]
            return parts | {"outcome_dpo_loss": dpo[own], "step_dpo_loss": dpo[~own], "sft_loss": sft[own]}

        outcomes = int(outcome.sum())
        tokens = int(side_lengths(groups)[0::2][outcome].sum())
        # A kind of pair that the batch lacks adds 0.
        terms = {
            "dpo_loss": Term(len(groups), 0),
            "outcome_dpo_loss": Term(max(outcomes, 1)),
            "step_dpo_loss": Term(max(len(groups) - outcomes, 1)),
            "sft_loss": Term(max(outcomes if self.config.sft_reduction == "sum" else tokens, 1), self.config.sft_coef),
        }
        return replace(pooled, terms={**pooled.terms, **terms}, loss=loss)
