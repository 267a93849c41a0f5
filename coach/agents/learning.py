"""The stages that train. Each is a run of its own, which resumes from its checkpoints."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from coach.agents.config import IPRConfig
from coach.agents.loader import Loader
from coach.agents.records import Row, Trajectory
from coach.agents.rows import expert_rows, pair_rows
from coach.algorithms import Batch, Objective, Term
from coach.algorithms.dpo import DPO, DPOConfig
from coach.algorithms.sft import SFTConfig
from coach.callbacks import Callback
from coach.config.data import DataConfig
from coach.data import Encoder, Group, Rows
from coach.data.truncation import Lengths
from coach.models import families, loading, lora
from coach.strategies import Strategy
from coach.trainers import SFTTrainer
from coach.trainers.sources import Evaluation, RowSource
from coach.trainers.trainer import Trainer

_NEVER = 2**62


class Pooled(DPO):
    """The loss of IPR's code: DPO and the SFT term on all pairs alike. `outcome` marks the outcome pairs."""

    def __init__(self, config: DPOConfig, outcome: Sequence[bool]) -> None:
        super().__init__(config)
        self._outcome = outcome


class Paper(Pooled):
    """The paper's loss: DPO on outcome pairs + DPO on step pairs + SFT on the chosen side of outcome pairs."""

    def objectives(self, batch: Batch) -> Iterator[Objective]:
        (pooled,) = super().objectives(batch)
        outcome = torch.tensor([self._outcome[number] for number in batch.row_numbers])

        def loss(policy: Tensor, outcome: Tensor, **inputs: Tensor) -> dict[str, Tensor]:
            parts, outcome = self.loss(policy, **inputs), outcome[0::2]
            dpo, sft = parts["dpo_loss"], parts["sft_loss"]
            return parts | {"outcome_dpo_loss": dpo[outcome], "step_dpo_loss": dpo[~outcome], "sft_loss": sft[outcome]}

        pairs, outcomes, tokens = len(outcome), int(outcome.sum()), int(batch.lengths[0::2][outcome].sum())
        # A kind of pair that the batch lacks adds 0.
        terms = {
            "dpo_loss": Term(pairs, 0),
            "outcome_dpo_loss": Term(max(outcomes, 1)),
            "step_dpo_loss": Term(max(pairs - outcomes, 1)),
            "sft_loss": Term(max(outcomes if self.config.sft_reduction == "sum" else tokens, 1), self.config.sft_coef),
        }
        inputs = {**pooled.inputs, "outcome": outcome.repeat_interleave(2)}
        yield replace(pooled, loss=loss, terms={**pooled.terms, **terms}, inputs=inputs)


class _RowsAndTasks(RowSource):
    """Trains on rows, and evaluates by playing."""

    evaluates = True
    reward: Callable[[], float]

    def evaluate(self) -> Evaluation | None:
        if not self._trainer.step:  # a model that does not know the format yet plays the longest episodes
            return None
        return Evaluation({"reward": (reward := self.reward())}, reward)


class BestSFTTrainer(SFTTrainer):
    """Exports the model of its best evaluation."""

    _source_class = _RowsAndTasks
    source: _RowsAndTasks

    def fit_best(self, rows: Rows[Group], reward: Callable[[], float]) -> int:
        """Train on `rows`. `reward` measures the model as it is then. Gives the step of the model that is exported."""
        self.source.reward = reward
        self.fit(rows)
        best = int(self.position.best.get("step", self.step))
        if best != self.step:
            self._store.keep(best, is_current=False)
            if not self._store.has_export():  # an earlier release wrote the last model first
                self._write_model()
        return best

    def _finish(self) -> None:
        self.keep_step(int(self.position.best.get("step", self.step)))


@dataclass(frozen=True)
class Learner:
    """Trains the SFT model, and each round's. Every rank calls every method."""

    strategy: Strategy
    loader: Loader
    tokenizer: Any
    config: IPRConfig
    callbacks: Sequence[Callback]

    @property
    def data_config(self) -> DataConfig:
        """How conversations become tokens. The settings that choose among trajectories have done so already."""
        return self.config.part(DataConfig, max_rows=None, eval_ratio=None)

    def contents(self) -> dict[str, Any]:
        """The weights and the tokenizer behind the name `pretrain`. They must stay the same when a run resumes."""
        Lengths.of(self.data_config, self._limit)  # refuses a max_length that the model has no positions for
        template = Encoder(self.tokenizer, self.data_config).export_tokenizer().chat_template
        return {
            "the starting weights of pretrain": self.loader.fingerprint(),
            "the tokenizer and its chat template": [self.tokenizer.get_vocab(), template],
        }

    def sft(self, experts: Sequence[Trajectory], output: Path, reward: Callable[[Any], float]) -> Row:
        """Train on the expert's turns. `reward` measures a model on the validation tasks."""
        config = self.config
        if not config.sft_epochs:
            self._export_start(output)
            return {"steps": 0}
        rows = expert_rows(experts, self.tokenizer, self.data_config, self._limit)
        changes = {
            name: getattr(config, f"sft_{name}") for name in ("epochs", "batch_size", "lr_schedule", "warmup_ratio")
        }
        changes |= {"max_steps": None, "warmup_steps": 0, "min_lr_ratio": 0.0}
        if config.sft_eval_epochs:
            every = math.ceil(round(config.sft_eval_epochs * math.ceil(len(rows) / config.sft_batch_size), 9))
            # A trainer keeps the checkpoint of its best evaluation only if it saves on the way at all.
            changes |= {"eval_steps": every, "save_steps": config.save_steps or _NEVER}
        model, optim = self.loader.for_sft()
        options = self._options(SFTConfig, output, **changes)
        if not config.sft_eval_epochs:
            trainer = SFTTrainer(self.strategy, model, optim, **options)
            trainer.fit(rows)
            return {"steps": trainer.step}
        keeper = BestSFTTrainer(self.strategy, model, optim, **options)
        kept = keeper.fit_best(rows, lambda: reward(model))
        return {"steps": keeper.step, "kept_step": kept}

    def round(self, pairs: Sequence[Row], last: Path, sft: Path, output: Path) -> Row:
        """Train the model of the run `last` on `pairs`, with that of the run `sft` as the reference."""
        config = self.config
        if (data := pair_rows(pairs, self.tokenizer, self.data_config, self._limit)) is None:
            return {"trained_pairs": 0, "steps": 0}
        model, optim, reference = self.loader.for_round(last, sft)
        changes = {"epochs": None if config.max_steps else config.epochs or 3}
        reduction = config.sft_reduction if config.sft_coef else DPOConfig.sft_reduction
        options = self._options(DPOConfig, output, sft_reduction=reduction, **changes)
        algorithm = (Paper if config.ipr_loss == "paper" else Pooled)(options.pop("config"), data.outcome)
        trainer = Trainer(
            algorithm, self.strategy, {"actor": model, "reference": reference}, {"actor": optim}, **options
        )
        trainer.frozen["reference"].keep_loaded_adapters()  # those of SFT, while the policy has the last round's
        trainer.fit(data.rows)
        return {"trained_pairs": len(data.rows), "steps": trainer.step}

    def release(self) -> None:
        """Make the callbacks forget the last trainer, so that its models can be freed."""
        for callback in self.callbacks:
            vars(callback).pop("trainer", None)

    @property
    def _limit(self) -> int | None:
        return families.position_limit(loading.load_config(self.config.pretrain, **self.config.source_options()))

    def _options(self, kind: Any, output: Path, **changes: Any) -> dict[str, Any]:
        config = self.config.part(kind, output=str(output), max_rows=None, eval_ratio=None, **changes)
        return {"tokenizer": self.tokenizer, "config": config, "callbacks": self.callbacks}

    def _export_start(self, output: Path) -> None:
        """Write pretrain as SFT would have, so that later stages need not tell the two apart."""
        (model, _), encoder = self.loader.for_sft(), Encoder(self.tokenizer, self.data_config)
        model.add_stop_ids(encoder.stop_ids)
        self.strategy.save_model(model, output / "model", True, encoder.export_tokenizer())
        if lora.adapters(model):
            self.strategy.save_adapter(model, output / "adapter", True, encoder.export_tokenizer())
