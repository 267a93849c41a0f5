"""What every training command does around its models."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from copy import deepcopy
from dataclasses import replace
from typing import Any, Generic, TypeVar

from coach.callbacks.loading import load_callbacks
from coach.cli.closing import say_next
from coach.cli.dry_run import check_memory, start_ranks
from coach.cli.older_data import offering_a_way_on
from coach.config.commands.training import TrainCommand
from coach.config.training import check_eval_steps
from coach.data import Encoder, Rows, sources
from coach.data.inputs import inputs_of
from coach.models import Actor, adapter, families, loading
from coach.runs.folder import RunFolder
from coach.strategies import make_optimizer
from coach.trainers.migration import with_stored_defaults

S = TypeVar("S", bound=TrainCommand)


class Training(Generic[S]):
    """One run of the command `name`. All that can be checked without weights is checked before any are loaded."""

    def __init__(self, name: str, settings: S) -> None:
        self.strategy, self._callbacks = start_ranks(settings), load_callbacks(settings)
        if settings.output:
            self.strategy.world.once(RunFolder(settings.output).check)
        self.name, self.given = name, with_stored_defaults(settings)
        adapted = bool(settings.lora_rank or adapter.is_adapter(settings.pretrain))
        self.settings = replace(self.given, lr=self.given.lr_for(lora=adapted))
        self.limit = families.position_limit(loading.load_config(settings.pretrain))
        self.tokenizer = loading.load_tokenizer(settings.pretrain)
        self.data: Rows[Any] | None = None
        self.eval_data: Rows[Any] | None = None

    def read(self, load: Callable[..., Any], **options: Any) -> None:
        """Read the data through `load`, which is `load_prompts` or `load_groups`."""
        with self.reading(load, **options):
            self.data, self.eval_data = self._rows(load, self.settings, **options)
        check_eval_steps(self.settings, evaluates=self.eval_data is not None)

    def reading(self, load: Callable[..., Any], **options: Any) -> AbstractContextManager[None]:
        """Around anything that reads the run's data, as `load` would."""

        def read(settings: S) -> None:
            if ptx := getattr(settings, "ptx_data", None):
                inputs_of(sources(*ptx), "ptx_data")
            if settings.data:
                self._rows(load, settings, **options)

        return offering_a_way_on(self.settings, self.strategy.world, read)

    def _rows(self, load: Callable[..., Any], settings: S, **options: Any) -> Any:
        held_out = sources(*settings.eval_data) if settings.eval_data else None
        return load(
            sources(*settings.data), held_out, self.tokenizer, settings, seed=settings.seed, limit=self.limit, **options
        )

    def ends_as_dry_run(self) -> bool:
        """Check the memory. True if that was all that was asked for."""
        check_memory(self.name, self.settings, self.strategy.world, self.data, self.eval_data)
        return self.settings.dry_run

    def load_actor(self) -> Actor:
        """The model `pretrain`."""
        settings = self.settings
        stop_ids = Encoder(self.tokenizer, settings).stop_ids if self._is_chat else ()
        with self.strategy.model_init_context():
            return Actor.from_pretrained(settings.pretrain, stop_ids=stop_ids, **settings.model_options())

    def load_reference(self, name: str | None, actor: Actor) -> Actor | None:
        """The model `name`, or the one that `actor` starts as. None under LoRA, where `actor` holds that already."""
        settings = self.settings
        with self.strategy.model_init_context():
            if name is not None:
                return Actor.from_pretrained(name, quantize=settings.quantize)
            if actor.holds_reference:
                return None
            if settings.quantize:  # the LoRA settings decide which weights are quantised
                return deepcopy(actor)
            return Actor.from_pretrained(settings.pretrain, from_scratch=settings.from_scratch)

    def trainer_options(self) -> dict[str, Any]:
        """The keywords that all trainers take. Only now does a run without an output get its folder."""
        self.settings = replace(self.settings, output=self.settings.output or self.strategy.new_run_folder(self.name))
        return {"tokenizer": self.tokenizer, "config": self.settings, "callbacks": self._callbacks}

    def train(self, kind: Callable[..., Any], model: Any, **options: Any) -> None:
        """Prepare `model`, and fit it with a trainer of the class `kind`, which also gets `options`."""
        model, optim = self.strategy.prepare((model, make_optimizer(model, self.settings)))
        self.fit(kind(self.strategy, model, optim, **self.trainer_options(), **options))

    def fit(self, trainer: Any, **options: Any) -> None:
        """Run `trainer` on the data, and say what to run next."""
        trainer.fit(self.data, eval_data=self.eval_data, resume_from=self.settings.resume_from, **options)
        say_next(self.settings, self.strategy, chat=self._is_chat)

    @property
    def _is_chat(self) -> bool:
        """Whether the run has conversations, as every one in an environment has."""
        return self.data is None or bool(self.data.report.conversations)
