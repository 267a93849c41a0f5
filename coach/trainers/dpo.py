"""Direct preference optimisation."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from coach.callbacks import Callback
from coach.config.offline import DPOConfig
from coach.data import Group, Rows
from coach.data.batching import MicroBatch
from coach.data.order import drawn
from coach.losses.preference import hinge_loss, ipo_loss, sigmoid_loss
from coach.models.transfer import to_device
from coach.strategies import Strategy
from coach.strategies.reference import Reference
from coach.trainers.objective import Objective, Term, log_likelihoods, sums_of
from coach.trainers.offline import OfflineTrainer
from coach.trainers.pairs import pair_summands, pair_terms, side_lengths, side_sizes
from coach.trainers.rows import slices


class DPOTrainer(OfflineTrainer[DPOConfig]):
    """Trains an `Actor` on pairs. `reference=None` is the actor as it is when `fit` starts.

    The further keywords are fields of `DPOConfig`.
    """

    _defaults = DPOConfig()
    _reference: Reference

    def __init__(
        self,
        strategy: Strategy,
        model: Any,
        optim: Optimizer,
        *,
        tokenizer: Any,
        config: DPOConfig | None = None,
        callbacks: Sequence[Callback] = (),
        reference: Any = None,
        **settings: Any,
    ) -> None:
        super().__init__(strategy, model, optim, tokenizer=tokenizer, config=config, callbacks=callbacks, **settings)
        self._reference = Reference(model, reference, strategy)
        self.models["reference"] = self._reference.model

    def fit(self, data: Any, eval_data: Any = None, resume_from: str | Path | None = None) -> None:
        """Train on a file, a folder, a hub name, `sources(...)`, a dataset, or a list of pairs."""
        self._caches: dict[bool, _Cache] = {}
        super().fit(data, eval_data, resume_from)

    def _objective(self, groups: list[Group], rows: Rows[Group], numbers: Sequence[int]) -> Objective:
        config = self.config
        reference = self._cached(rows, numbers) if config.cache_reference else self._reference_sides(groups)
        lengths = side_lengths(groups)
        side_of = torch.repeat_interleave(torch.tensor(side_sizes(groups)))

        def loss(log_probs: Tensor, micro: MicroBatch) -> dict[str, Tensor]:
            sides, sizes = side_of[micro.rows].unique_consecutive(return_counts=True)
            policy = sums_of(log_likelihoods(log_probs, micro.groups), sizes.tolist())
            log_ratios = policy - to_device(reference[sides], policy.device)
            chosen, rejected = config.beta * log_ratios[0::2], config.beta * log_ratios[1::2]
            if config.loss == "ipo":
                means = log_ratios / to_device(lengths[sides], policy.device)
                preference = ipo_loss(means[0::2] - means[1::2], config.beta)
            elif config.loss == "hinge":
                preference = hinge_loss(chosen - rejected)
            else:
                preference = sigmoid_loss(chosen - rejected, config.label_smoothing)
            return {"dpo_loss": preference, "sft_loss": -policy[0::2]} | pair_summands(chosen, rejected)

        pairs = len(groups)
        sft_count = pairs if config.sft_reduction == "sum" else int(lengths[0::2].sum())
        terms = {"dpo_loss": Term(pairs), "sft_loss": Term(sft_count, config.sft_coef)}
        return Objective(groups, terms | pair_terms(pairs), loss, whole_groups=True)

    def _reference_sides(self, groups: list[Group]) -> Tensor:
        """[sides] The reference's log-likelihoods."""
        return sums_of(self._score_reference(groups), side_sizes(groups))

    def _score_reference(self, groups: list[Group]) -> Tensor:
        """[continuations] The reference's log-likelihoods."""
        log_probs = self._reference.score(groups, self._world, self.config.micro_batch_tokens)
        return log_likelihoods(torch.cat(log_probs), groups)

    def _cached(self, rows: Rows[Group], numbers: Sequence[int]) -> Tensor:
        """As `_reference_sides`, but each pair is scored once."""
        if (training := rows is self._rows) not in self._caches:
            order, size = drawn(len(rows), 0, len(rows), self.strategy.seed), self.config.batch_size
            first_epoch = (order[start : start + size] for start in range(0, len(order), size))
            self._caches[training] = _Cache(list(first_epoch if training else slices(len(rows))))
        cache = self._caches[training]
        for batch in cache.take_unscored(numbers):
            self._check_for_signal()
            cache.scores[batch] = self._reference_sides(self._groups(rows, batch)).view(-1, 2)
        return cache.scores[list(numbers)].flatten()


class _Cache:
    """The reference's scores of all pairs.

    A pair's neighbours change its last bits. So it is always scored in the same one of `batches`, whenever it is
    first needed, and a resumed run, whose cache starts empty, gets what the unbroken run had.
    """

    def __init__(self, batches: list[Sequence[int]]) -> None:
        self._unscored = dict(enumerate(batches))
        self._batch_of = np.empty(sum(map(len, batches)), dtype=np.int64)
        for number, batch in enumerate(batches):
            self._batch_of[batch] = number
        self.scores = torch.empty(len(self._batch_of), 2)

    def take_unscored(self, pairs: Sequence[int]) -> list[list[int]]:
        """The batches that the caller must score before it reads the scores of `pairs`."""
        needed = np.unique(self._batch_of[pairs]).tolist()
        return [list(self._unscored.pop(number)) for number in needed if number in self._unscored]
