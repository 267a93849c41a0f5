"""The stages that train. Each is a run of its own, which resumes from its checkpoints."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coach.agents.loader import Loader
from coach.agents.records import Row, Trajectory
from coach.agents.rows import expert_rows, pair_rows
from coach.agents.trainers import BestSFTTrainer, PaperTrainer, PooledTrainer
from coach.callbacks import Callback
from coach.config.agent import IPRConfig
from coach.config.data import DataConfig
from coach.config.offline import DPOConfig, SFTConfig
from coach.data import Encoder
from coach.data.truncation import Lengths
from coach.models import families, loading, lora
from coach.strategies import Strategy
from coach.trainers import SFTTrainer

_NEVER = 2**62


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
        own = {name: getattr(config, f"sft_{name}") for name in ("epochs", "batch_size", "lr_schedule", "warmup_ratio")}
        own |= {"max_steps": None, "warmup_steps": 0, "min_lr_ratio": 0.0}
        if config.sft_eval_epochs:
            every = math.ceil(round(config.sft_eval_epochs * math.ceil(len(rows) / config.sft_batch_size), 9))
            # A trainer keeps the checkpoint of its best evaluation only if it saves on the way at all.
            own |= {"eval_steps": every, "save_steps": config.save_steps or _NEVER}
        model, optim = self.loader.for_sft()
        options = self._options(SFTConfig, output, **own)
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
        own = {"epochs": None if config.max_steps else config.epochs or 3}
        reduction = config.sft_reduction if config.sft_coef else DPOConfig.sft_reduction
        options = self._options(DPOConfig, output, sft_reduction=reduction, **own)
        kind = PaperTrainer if config.ipr_loss == "paper" else PooledTrainer
        trainer = kind(self.strategy, model, optim, reference=reference, **options)
        trainer.fit(data)
        return {"trained_pairs": len(data.rows), "steps": trainer.step}

    def release(self) -> None:
        """Make the callbacks forget the last trainer, so that its models can be freed."""
        for callback in self.callbacks:
            vars(callback).pop("trainer", None)

    @property
    def _limit(self) -> int | None:
        return families.position_limit(loading.load_config(self.config.pretrain, **self.config.source_options()))

    def _options(self, kind: Any, output: Path, **own: Any) -> dict[str, Any]:
        config = self.config.part(kind, output=str(output), max_rows=None, eval_ratio=None, **own)
        return {"tokenizer": self.tokenizer, "config": config, "callbacks": self.callbacks}

    def _export_start(self, output: Path) -> None:
        """Write pretrain as SFT would have, so that later stages need not tell the two apart."""
        (model, _), encoder = self.loader.for_sft(), Encoder(self.tokenizer, self.data_config)
        model.add_stop_ids(encoder.stop_ids)
        self.strategy.save_model(model, output / "model", True, encoder.export_tokenizer())
        if lora.adapters(model):
            self.strategy.save_adapter(model, output / "adapter", True, encoder.export_tokenizer())
