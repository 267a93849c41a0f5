"""The stages that train: their rows, models and losses. Each is a run that resumes from its own checkpoints."""

import gc
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from coach.agents.config import IPRConfig
from coach.agents.trajectories import Row, Trajectory, from_turns
from coach.algorithms import Batch, Objective, Term
from coach.algorithms.dpo import DPO, DPOConfig
from coach.algorithms.sft import SFTConfig
from coach.callbacks import Callback
from coach.config.data import DataConfig
from coach.config.model import LoraConfig, ModelConfig, check_quantized_strategy, loading_pretrain
from coach.config.strategy import OptimizerConfig
from coach.config.training import TrainConfig
from coach.data import Encoder, Group, Rows, load_groups
from coach.data.cells import Dropped
from coach.data.rows import Report, digest, to_json
from coach.data.truncation import Lengths
from coach.jobs.models import ModelSpec
from coach.keys import derive_key
from coach.models import Actor, adapter, families, load_tokenizer, loading, lora, origin
from coach.strategies import Strategy, make_optimizer
from coach.strategies.prepared import PreparedModel, PreparedOptimizer
from coach.trainers import SFTTrainer
from coach.trainers.sources import Evaluation, RowSource
from coach.trainers.trainer import Trainer

_NEVER = 2**62


@dataclass(frozen=True)
class PairRows:
    """A group for each pair."""

    rows: Rows[Group]
    outcome: list[bool]
    """Whether each is an outcome pair."""


def expert_rows(
    experts: Sequence[Trajectory], tokenizer: PreTrainedTokenizerBase, config: DataConfig, limit: int | None
) -> Rows[Group]:
    """Rows that train the expert's turns, and not those of the opening."""
    data = [
        {
            "prompt": expert.messages[: expert.start],
            "completion": expert.messages[expert.start :],
            "tools": expert.tools,
        }
        for expert in experts
    ]
    return load_groups(data, None, tokenizer, config, seed=0, pairs=False, limit=limit)[0]


def pair_rows(
    pairs: Sequence[Row], tokenizer: PreTrainedTokenizerBase, config: DataConfig, limit: int | None
) -> PairRows | None:
    """The pairs that teach something within the length limit, or None if none does."""
    encoder, lengths = Encoder(tokenizer, config), Lengths.of(config, limit)
    report = Report(read=len(pairs), conversations=len(pairs), layouts=Counter(pairs=len(pairs)))
    groups, outcome = [], []
    for number, pair in enumerate(pairs, 1):
        sides = [from_turns(pair[name]) for name in ("chosen", "rejected")]
        try:
            group = encoder.group(from_turns(pair["prompt"]), sides, tools=pair.get("tools", ()))
            groups.append(lengths.fit_group(group, encoder.tokens.bos, report, pair=True))
        except Dropped as reason:
            report.drop(str(reason), f"pair {number}")
        else:
            outcome.append(pair["step"] == 0)
    report.kept = len(groups)
    if not groups:
        return None
    return PairRows(Rows.of(groups, [digest(to_json(group).encode()) for group in groups], report), outcome)


class ModelLoader:
    """Loads and prepares each stage's models, after freeing those of the stage before. Every rank calls every method.

    A `run` is the folder of a finished training.
    """

    def __init__(self, strategy: Strategy, config: IPRConfig) -> None:
        if config.quantize:
            check_quantized_strategy(strategy.name)
        self._strategy, self._config = strategy, config
        self._sampling: dict[Path, PreparedModel] = {}
        self._alive: WeakValueDictionary[int, object] = WeakValueDictionary()

    def fingerprint(self) -> str:
        """The fingerprint of the weights that the pipeline starts from."""
        return self._strategy.prepare(self._pretrain()).engine.fingerprint

    def for_sampling(self, run: Path) -> PreparedModel:
        """The run's model, frozen. It stays until another is needed, since it often plays several stages in a row."""
        if run not in self._sampling:
            self.free()
            self._sampling[run] = self._frozen(run)
        return self._sampling[run]

    def for_sft(self) -> tuple[PreparedModel, PreparedOptimizer]:
        """The model `pretrain`, and its optimizer."""
        self.free()
        return self._with_optimizer(self._pretrain(), self._config.sft_lr)

    def for_round(self, last: Path, sft: Path) -> tuple[PreparedModel, PreparedOptimizer, PreparedModel | None]:
        """The model of the run `last`, its optimizer, and the SFT model, or None if an adapter stands in for it."""
        self.free()
        adapted = (sft / "adapter").exists()
        model, optim = self._with_optimizer(self._trainable(sft if adapted else last), self._config.lr)
        if adapted and last != sft:
            # An adapter's reference is what it was loaded as, so the SFT model needs no second copy.
            weights = adapter.read_weights(last / "adapter")
            model.load_state_dict({f"model.{name}": weight for name, weight in weights.items()}, strict=False)
        return model, optim, None if model.holds_reference else self._frozen(sft)

    def free(self) -> None:
        """Free the memory of all models."""
        self._sampling.clear()
        # Two passes: trainers are in reference cycles, and ColossalAI frees weights only once their engine is gone.
        for _ in range(2):
            if self._alive:
                gc.collect()

    def _pretrain(self) -> Actor:
        # New weights must not depend on what this process has drawn before, which a restart changes.
        torch.manual_seed(derive_key(self._strategy.seed) % 2**32)
        config, stop_ids = self._config, None
        if config.chat_template and config.lora_rank:  # otherwise the actor finds them in its base's tokenizer
            stop_ids = Encoder(load_tokenizer(config.pretrain, **config.source_options()), config).stop_ids
        return self._load(config.pretrain, stop_ids=stop_ids, **config.model_options())

    def _trainable(self, run: Path) -> Actor:
        """Load the run's adapter, which brings its LoRA settings, or else its model."""
        config, folder, base = self._config, run / "model", None
        if (run / "adapter").exists():
            with loading_pretrain(config):  # the base may have moved since that run
                folder, base = run / "adapter", adapter.base_of(config.pretrain) or origin.pinned(config.pretrain)
        changes = {"pretrain": str(folder), "from_scratch": False, "revision": None, "base": base}
        return self._load(folder, **config.part(ModelConfig, **changes, **asdict(LoraConfig())).model_options())

    def _frozen(self, run: Path) -> PreparedModel:
        """The merged model, unless that would take the memory that quantising is to save."""
        return self._strategy.prepare(self._trainable(run) if self._config.quantize else self._load(run / "model"))

    def _load(self, name: str | Path, **options: Any) -> Actor:
        with loading_pretrain(self._config):
            actor = ModelSpec("actor", str(name), options).load(self._strategy)
        assert isinstance(actor, Actor)
        self._alive |= {id(part): part for part in (actor, *actor.parameters())}
        return actor

    def _with_optimizer(self, actor: Actor, lr: float | None) -> tuple[PreparedModel, PreparedOptimizer]:
        return self._strategy.prepare((actor, make_optimizer(actor, self._config.part(OptimizerConfig, lr=lr))))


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


class _RewardEvaluatedSource(RowSource):
    """Trains on rows, and evaluates by the mean reward of episodes."""

    evaluates = True
    reward: Callable[[], float]

    def evaluate(self) -> Evaluation | None:
        if not self._trainer.step:  # a model that does not know the format yet plays the longest episodes
            return None
        return Evaluation({"reward": (reward := self.reward())}, reward)


class BestSFTTrainer(SFTTrainer):
    """Exports the model of its best evaluation."""

    _source_class = _RewardEvaluatedSource
    source: _RewardEvaluatedSource

    def fit_best(self, rows: Rows[Group], reward: Callable[[], float]) -> int:
        """Train on `rows`. `reward` measures the model as it is then. Gives the step of the model that is exported."""
        self.source.reward = reward
        self.fit(rows)
        best = int(self.position.best.get("step", self.step))
        if best != self.step:
            self.lifecycle.store.keep(best, is_current=False)
            if not self.lifecycle.store.has_export():  # an earlier release wrote the last model first
                self.lifecycle.write_model()
        return best

    def finish(self) -> None:
        self.keep_step(int(self.position.best.get("step", self.step)))


@dataclass(frozen=True)
class StageTrainer:
    """Trains the SFT model, and each round's. Every rank calls every method."""

    strategy: Strategy
    loader: ModelLoader
    tokenizer: PreTrainedTokenizerBase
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

    def sft(self, experts: Sequence[Trajectory], output: Path, reward: Callable[[PreparedModel], float]) -> Row:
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
            # A trainer keeps the checkpoint of its best evaluation only if save_steps is not 0.
            changes |= {"eval_steps": every, "save_steps": config.save_steps or _NEVER}
        model, optim = self.loader.for_sft()
        options = self._options(SFTConfig, output, **changes)
        if not config.sft_eval_epochs:
            trainer = SFTTrainer(self.strategy, model, optim, **options)
            trainer.fit(rows)
            return {"steps": trainer.step}
        best_trainer = BestSFTTrainer(self.strategy, model, optim, **options)
        kept_step = best_trainer.fit_best(rows, lambda: reward(model))
        return {"steps": best_trainer.step, "kept_step": kept_step}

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

    def _options(self, kind: type[TrainConfig], output: Path, **changes: Any) -> dict[str, Any]:
        config = self.config.part(kind, output=str(output), max_rows=None, eval_ratio=None, **changes)
        return {"tokenizer": self.tokenizer, "config": config, "callbacks": self.callbacks}

    def _export_start(self, output: Path) -> None:
        """Write pretrain as SFT would have, so that later stages need not tell the two apart."""
        (model, _), encoder = self.loader.for_sft(), Encoder(self.tokenizer, self.data_config)
        model.add_stop_ids(encoder.stop_ids)
        self.strategy.save_model(model, output / "model", True, encoder.export_tokenizer())
        if lora.adapters(model):
            self.strategy.save_adapter(model, output / "adapter", True, encoder.export_tokenizer())
