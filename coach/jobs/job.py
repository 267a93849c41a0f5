"""One run of an algorithm, from its settings. All that can be checked without weights is, before any are loaded."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from coach.algorithms import Algorithm, Frozen
from coach.callbacks import Callback
from coach.callbacks.logs import say
from coach.callbacks.optional import load_callbacks
from coach.config.base import shared_values
from coach.config.model import loading_pretrain
from coach.config.parsing import read_document, typed
from coach.data import Encoder, Rows, sources
from coach.data.inputs import inputs_of
from coach.environments import load_environment
from coach.environments.base import EnvironmentFactory
from coach.environments.tools import ToolSettings
from coach.errors import CoachError
from coach.jobs import hub
from coach.jobs.dry_run import chosen_strategy, plan_memory, start_ranks
from coach.jobs.models import ModelSpec, check_vocabulary, load_models, plan_models
from coach.jobs.older_data import with_resume_advice
from coach.jobs.sampler_rank import follow, telling_of_errors
from coach.jobs.settings import OnlineCommand, TrainCommand, name_of
from coach.models import families, loading
from coach.rewards import Reward, load_reward
from coach.rewards.reward_set import RULES, check_rows, load_rewards, model_rewards, rules_for
from coach.rollouts.sampler_ranks import End
from coach.runs import files
from coach.runs.folder import INPUTS, RunFolder
from coach.sampling import Sampler
from coach.strategies import Strategy
from coach.strategies.link import Link
from coach.strategies.world import new_link, samples_only
from coach.trainers.migration import with_stored_defaults
from coach.trainers.sources import check_sampler, read_extra_rows, read_rows
from coach.trainers.trainer import Trainer


@dataclass(frozen=True)
class Objects:
    """What a Python caller gives where a command has only names."""

    settings: Mapping[str, Any] = field(default_factory=dict)
    """Data, the list of rewards and the environment, by the setting that each stands for."""
    tokenizer: PreTrainedTokenizerBase | None = None
    callbacks: Sequence[Callback] = ()
    sampler: Sampler | None = None


class _KeepTokenizer(Callback):
    """Writes a tokenizer that was given as an object into the run folder, so that a resume needs none."""

    def on_fit_start(self) -> None:
        if self.trainer.strategy.rank == 0:
            (folder := Path(str(self.trainer.config.output), INPUTS)).mkdir(exist_ok=True)
            with files.replacing(folder / "tokenizer") as staged:
                self.trainer.tokenizer.save_pretrained(staged)


def _kept_tokenizer(settings: TrainCommand) -> Path | None:
    kept = Path(settings.output or "", INPUTS, "tokenizer")
    return kept if settings.output and kept.exists() and RunFolder(settings.output).record() else None


class Job:
    """Building one reads the data and checks the run. `run` loads the models and trains."""

    def __init__(self, algorithm: type[Algorithm[Any]], settings: TrainCommand, objects: Objects | None = None) -> None:
        self.name, self._algorithm_class, self._objects = name_of(algorithm), algorithm, objects or Objects()
        self._algorithm = algorithm(settings)  # its own checks should cost no loading
        if not self._algorithm.needs_reference and "reference" in algorithm.models:
            cause = "a kl_coef of 0" if getattr(settings, "kl_coef", None) == 0 else "these settings"
            settings.refuse(f"with {cause}, with which none is loaded", "reference")
        check_sampler(self._objects.sampler, settings)
        self.strategy = start_ranks(settings)
        self._link = new_link(settings.timeout)
        self.samples_only = samples_only()
        """Whether this is a sampler rank. Its `strategy` has those alone."""
        with telling_of_errors(self._link, self.strategy.world):
            self._callbacks = [] if self.samples_only else [*load_callbacks(settings), *self._objects.callbacks]
            if self._objects.tokenizer is not None:
                self._callbacks.append(_KeepTokenizer())
            if settings.output and not self.samples_only:
                self.strategy.world.once(RunFolder(settings.output).check)
            self.settings: Any = with_stored_defaults(_with_first_pretrain(settings, algorithm))
            with loading_pretrain(self.settings):
                self._check()

    def run(self) -> Path:
        """Load the models, and train. Gives the folder, which a run without an output gets only now."""
        with telling_of_errors(self._link, self.strategy.world), loading_pretrain(self.settings):
            if self._link and self.samples_only:
                return Path(self._follow(self._link))
            output = self._train()
        if self._link and self.strategy.rank == 0:
            self._link.send_to_samplers(End(output))
        return Path(output)

    def _follow(self, link: Link) -> str:
        specs = [] if self._env else [spec for spec in self._rewards if spec not in self._reward_models]
        rewards = [reward for reward in load_rewards(specs) if reward.model is None]
        first = self._model_specs()[0]
        return follow(
            link, self.settings, self.strategy, first, self._tokenizer, rewards, self._env, self._objects.sampler
        )

    def _model_specs(self) -> list[ModelSpec]:
        chosen = replace(self.settings, gradient_checkpointing=self._checkpointing)
        first, *others = plan_models(self._algorithm, chosen, self._reward_models)
        if first.kind == "actor":
            stop_ids = Encoder(self._tokenizer, chosen).stop_ids if self.is_chat else ()
            first = replace(first, options=first.options | {"stop_ids": stop_ids})
        return [first, *others]

    def _train(self) -> str:
        settings, strategy, options = self.settings, self.strategy, dict[str, Any]()
        if name := settings.push_to_hub:
            strategy.world.once(lambda: hub.create_repository(name, settings.hub_public))
        if self._env:
            options = {"env": self._env}
        elif isinstance(settings, OnlineCommand):
            rewards = load_rewards(self._rewards, strategy=strategy, label=settings.reward_label)
            options = {"reward": rewards, "reward_weights": settings.reward_weights}
        prepared = load_models(self._model_specs(), strategy)
        models = {role: model for role, (model, _) in prepared.items()}
        optimizers = {role: optimizer for role, (_, optimizer) in prepared.items() if optimizer}
        # The stored settings state the rates that the defaults stood for.
        rates = {role: optimizer.param_groups[0]["lr"] for role, optimizer in optimizers.items()}
        lr = rates.pop(next(iter(rates)))
        changes = {f"{role}_lr": rate for role, rate in rates.items() if rate != lr}
        output = settings.output or strategy.new_run_folder(self.name)
        self.settings = settings = replace(settings, output=output, lr=lr, **changes)
        options |= {"tokenizer": self._tokenizer, "callbacks": self._callbacks, "sampler": self._objects.sampler}
        options |= {"link": self._link} if self._link else {}
        trainer = Trainer(self._algorithm_class(settings), strategy, models, optimizers, **options)
        trainer.fit(self._data, self._eval_data, settings.resume_from, **self._extra_data)
        if name:
            strategy.world.once(
                lambda: self._upload(name, Path(output, "adapter" if settings.adapter_only else "model"))
            )
        return output

    def _upload(self, name: str, folder: Path) -> None:
        address = hub.upload(name, folder)
        if self.settings.progress:
            say(f"Uploaded to {address}")

    @property
    def is_chat(self) -> bool:
        """Whether the run has conversations, as every one in an environment has."""
        return self._data is None or bool(self._data.report.conversations)

    def _check(self) -> None:
        settings, world, given = self.settings, self.strategy.world, self._objects.tokenizer
        self._limit = families.position_limit(loading.load_config(settings.pretrain))
        self._tokenizer = (
            loading.load_tokenizer(_kept_tokenizer(settings) or settings.pretrain) if given is None else given
        )
        for role, model in self._algorithm.models.items():
            if isinstance(model, Frozen) and (name := getattr(settings, role)):
                check_vocabulary(role, name, self._tokenizer, settings.pretrain if model.same_vocabulary else None)
        self._env: EnvironmentFactory | None = None
        self._data: Rows[Any] | None = None
        self._eval_data: Rows[Any] | None = None
        with with_resume_advice(settings, world, self._try_reading):
            if getattr(settings, "env", None):
                self._env = load_env(settings, self.strategy, self._tokenizer, self._objects.settings)
            else:
                self._data, self._eval_data = self._read(settings)
            self._extra_data = {
                name: read_extra_rows(data, self._tokenizer, settings, settings.seed, self._limit)
                for name in self._algorithm.extra_data
                if (data := data_of(settings, name, self._objects.settings)) is not None
            }
        self._reward_models: list[str] = []
        if not self._env:
            settings.check_eval_steps(evaluates=self._eval_data is not None)
        if isinstance(settings, OnlineCommand):
            self._rewards = self._objects.settings.get("reward") or settings.reward
            if not self._env:
                self._settle_rewards()
            named = [spec for spec in self._rewards if isinstance(spec, str)]
            self._reward_models = model_rewards(replace(self.settings, reward=named, reward_weights=[]))
        if self.samples_only:
            self._checkpointing, self.dry_run_report = False, list[str]()
            return
        data = {"data": self._data, "eval_data": self._eval_data}
        estimate, self.dry_run_report = plan_memory(self._algorithm, self.settings, world, data, self._reward_models)
        self._checkpointing, first = estimate.choices.gradient_checkpointing, self.strategy
        self.strategy = chosen_strategy(first, estimate)
        if self._env and self._reward_models and self.strategy is not first:  # the environment holds those models
            self._env = load_env(settings, self.strategy, self._tokenizer, self._objects.settings)

    def _read(self, settings: TrainCommand) -> tuple[Rows[Any], Rows[Any] | None]:
        data, eval_data = (data_of(settings, name, self._objects.settings) for name in ("data", "eval_data"))
        return read_rows(self._algorithm, data, eval_data, self._tokenizer, settings, settings.seed, self._limit)

    def _try_reading(self, settings: TrainCommand) -> None:
        for name in self._algorithm.extra_data:
            if (data := data_of(settings, name, self._objects.settings)) is not None:
                inputs_of(data, name)
        if settings.data:
            self._read(settings)

    def _settle_rewards(self) -> None:
        """Let the data pick its rules if no reward is named, and refuse rows that the rules cannot score."""
        if not self._rewards:
            self._rewards = rules_for([*(self._data or ()), *(self._eval_data or ())])
            self.settings = replace(self.settings, reward=self._rewards)
        if not self._rewards:
            raise CoachError(
                "give --reward: a reward model, a classifier, file.py:function, or the rule kk, gsm8k or math"
            )
        # Only rules can judge a row in advance, so a reward that does nothing takes the place of each other one.
        rewards = [load_reward(spec) if isinstance(spec, str) and spec in RULES else Reward() for spec in self._rewards]
        warnings = check_rows(rewards, {"data": self._data, "eval_data": self._eval_data}, self.settings)
        if self.settings.dry_run:  # a real run gives them as it starts
            self.strategy.world.warn(*warnings)


def data_of(settings: Any, name: str, objects: Mapping[str, Any]) -> Any:
    """What the setting `name` stands for: an object, its sources, or None."""
    specs = getattr(settings, name, None)
    return objects[name] if name in objects else sources(*specs) if specs else None


def load_env(
    settings: Any, strategy: Strategy, tokenizer: PreTrainedTokenizerBase, objects: Mapping[str, Any] | None = None
) -> EnvironmentFactory:
    """What builds the environment of `settings`. `tools` also takes the command's data and rewards."""
    objects = objects or {}
    if settings.env != "tools":
        return load_environment(objects.get("env", settings.env), **settings.env_args)
    if set(settings.env_args) != {"tools"}:
        raise CoachError("the environment tools takes its functions alone: --env_args '{tools: [file.py:function]}'")
    if not settings.data:
        raise CoachError("the environment tools takes its tasks from --data")
    options = shared_values(settings, ToolSettings) | {"reward": objects.get("reward", settings.reward)}
    options |= {name: data_of(settings, name, objects) for name in ("data", "eval_data")}
    return load_environment("tools", **settings.env_args, tokenizer=tokenizer, strategy=strategy, **options)


def is_result_of(model: str, output: str | None) -> bool:
    """Whether `model` names what the run in `output` has exported."""
    return bool(output) and Path(model).resolve() in [
        Path(str(output), name).resolve() for name in ("model", "adapter")
    ]


def _with_first_pretrain(settings: TrainCommand, algorithm: type[Algorithm[Any]]) -> TrainCommand:
    """A run that is given its own model goes on from its checkpoint, with the reference that it began with."""
    if not is_result_of(settings.pretrain, settings.output):
        return settings
    folder = RunFolder(str(settings.output))
    record, stored = folder.record(), folder.path / "config.yaml"
    if not record or record["identity"]["trainer"] != algorithm.trainer_name():
        return settings
    first = read_document(stored)
    names = [name for name in ("pretrain", "revision", "base") if name in first]
    return replace(settings, **{name: typed(name, first[name], str) for name in names})
