"""Each stage's models. Those of the stage before are freed first, so that no memory piles up over the rounds."""

import gc
from dataclasses import asdict
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import torch

from coach.agents.config import IPRConfig
from coach.config.model import LoraConfig, ModelConfig, check_quantized_strategy, loading_pretrain
from coach.config.strategy import OptimizerConfig
from coach.data import Encoder
from coach.jobs.models import ModelSpec
from coach.keys import derive_key
from coach.models import Actor, adapter, load_tokenizer, origin
from coach.strategies import Strategy, make_optimizer


class Loader:
    """Gives prepared models. A `run` is the folder of a finished training. Every rank calls every method."""

    def __init__(self, strategy: Strategy, config: IPRConfig) -> None:
        if config.quantize:
            check_quantized_strategy(strategy.name)
        self._strategy, self._config = strategy, config
        self._playing: dict[Path, Any] = {}
        self._alive: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def fingerprint(self) -> str:
        """Of the weights that the pipeline starts from."""
        return self._strategy.prepare(self._pretrain()).engine.fingerprint

    def to_play(self, run: Path) -> Any:
        """The run's model, frozen. It stays until another is needed, since it often plays several stages in a row."""
        if run not in self._playing:
            self.free()
            self._playing[run] = self._frozen(run)
        return self._playing[run]

    def for_sft(self) -> tuple[Any, Any]:
        """pretrain, and its optimizer."""
        self.free()
        return self._with_optimizer(self._pretrain(), self._config.sft_lr)

    def for_round(self, last: Path, sft: Path) -> tuple[Any, Any, Any]:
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
        """Let go of all models."""
        self._playing.clear()
        # Trainers refer to themselves, and ColossalAI lets go of weights only as their engine is collected.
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
        """An adapter brings its own LoRA settings."""
        config, folder, base = self._config, run / "model", None
        if (run / "adapter").exists():
            with loading_pretrain(config):  # the base may have moved since that run
                folder, base = run / "adapter", adapter.base_of(config.pretrain) or origin.pinned(config.pretrain)
        changes = {"pretrain": str(folder), "from_scratch": False, "revision": None, "base": base}
        return self._load(folder, **config.part(ModelConfig, **changes, **asdict(LoraConfig())).model_options())

    def _frozen(self, run: Path) -> Any:
        """The merged model, unless that would take the memory that quantising is to save."""
        return self._strategy.prepare(self._trainable(run) if self._config.quantize else self._load(run / "model"))

    def _load(self, name: str | Path, **options: Any) -> Actor:
        with loading_pretrain(self._config):
            actor = ModelSpec("actor", str(name), options).load(self._strategy)
        assert isinstance(actor, Actor)
        self._alive |= {id(part): part for part in (actor, *actor.parameters())}
        return actor

    def _with_optimizer(self, actor: Actor, lr: float | None) -> Any:
        return self._strategy.prepare((actor, make_optimizer(actor, self._config.part(OptimizerConfig, lr=lr))))
