"""Epochs over a fixed set of rows. SFT, reward models and DPO each add an objective."""

import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

from torch.optim import Optimizer

from coach.callbacks import Callback
from coach.data import Group, Rows, load_groups
from coach.data.order import drawn
from coach.models import Actor, RewardModel
from coach.models.scorer import shortest_limit
from coach.strategies import Strategy
from coach.trainers.base import C, Trainer
from coach.trainers.objective import Objective, run_objectives, trained_tokens
from coach.trainers.records import Evaluation, Plan
from coach.trainers.rows import readable, slices


class OfflineTrainer(Trainer[C]):
    """One step is one batch. An epoch's last batch is short, so that each epoch has every row once."""

    _role: ClassVar[str] = "actor"
    _pairs: ClassVar[bool] = True
    _defaults: C

    def __init__(
        self,
        strategy: Strategy,
        model: Any,
        optim: Optimizer,
        *,
        tokenizer: Any,
        config: C | None = None,
        callbacks: Sequence[Callback] = (),
        **settings: Any,
    ) -> None:
        config = self._defaults if config is None else config
        kind = Actor if self._role == "actor" else RewardModel
        self._check_kinds((model, kind), (config, type(self._defaults)))
        super().__init__(strategy, {self._role: (model, optim)}, tokenizer, config.with_keywords(settings), callbacks)
        self.model = model

    def fit(self, data: Any, eval_data: Any = None, resume_from: str | Path | None = None) -> None:
        """Train on a file, a folder, a hub name, `sources(...)`, a dataset, or a list of rows."""
        config, seed, limit = self.config, self.strategy.seed, shortest_limit(self.models.values())
        self._rows, self._eval_rows = load_groups(
            data, eval_data, self.tokenizer, config, seed=seed, pairs=self._pairs, limit=limit
        )
        size = len(self._rows)
        steps = config.max_steps or math.ceil(round((config.epochs or 1) * math.ceil(size / config.batch_size), 9))
        # A second `fit` starts an epoch of its own.
        self._position.draws["data"] = math.ceil(self._position.draws.get("data", 0) / size) * size
        self._in_epoch = False
        self._fit(Plan(steps), {"data": self._rows, "eval_data": self._eval_rows}, resume_from)

    def _objective(self, groups: list[Group], rows: Rows[Group], numbers: Sequence[int]) -> Objective:
        """What is learned from `groups`, which are these `numbers` of the training or the evaluation `rows`."""
        raise NotImplementedError

    def _steps_for(self, draws: int) -> int:
        size, batch_size = len(self._rows), self.config.batch_size
        epochs, done = divmod(draws, size)
        return (epochs + 1) * math.ceil(size / batch_size) - math.ceil((size - done) / batch_size)

    def _learn(self) -> dict[str, float]:
        size, start = len(self._rows), self._position.draws["data"]
        epoch, done = divmod(start, size)
        numbers = drawn(size, start, min(self.config.batch_size, size - done), self.strategy.seed)
        if not self._in_epoch:
            self._hooks.fire("on_learn_epoch_start", epoch)
        self._hooks.fire("on_learn_batch_start")
        groups = self._groups(self._rows, numbers)
        metrics = self._update(self._role, self._objective(groups, self._rows, numbers))
        self._position.draws["data"] = end = start + len(numbers)
        metrics |= {"tokens": trained_tokens(groups), "epoch": end / size}
        self._hooks.fire("on_learn_batch_end", dict(metrics), groups)
        self._in_epoch = end % size != 0 and self.step + 1 < self.total_steps
        if not self._in_epoch:
            self._hooks.fire("on_learn_epoch_end", epoch)
        return metrics

    def _evaluate(self) -> Evaluation | None:
        """Each term as if the evaluation rows were one batch."""
        if (rows := self._eval_rows) is None:
            return None
        sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        for numbers in slices(len(rows)):
            self._check_for_signal()
            objective = self._objective(self._groups(rows, numbers), rows, numbers)
            means = run_objectives(self.model, [objective], self._world, self.config.micro_batch_tokens)
            for name, term in objective.terms.items():
                sums[name] += means[name] * term.count
                counts[name] += term.count
        means = {name: sums[name] / counts[name] for name in sums}
        loss = sum(term.coefficient * means[name] for name, term in objective.terms.items() if term.coefficient)
        return Evaluation({"loss": loss} | means, -loss)

    def _groups(self, rows: Rows[Group], numbers: Sequence[int]) -> list[Group]:
        return readable([rows[number] for number in numbers], self.models)
