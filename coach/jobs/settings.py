"""The settings of a training command: an algorithm's own, those that all share, and a flag for each of its models."""

import pkgutil
from dataclasses import MISSING, dataclass, field, make_dataclass
from functools import cache
from inspect import isabstract, isclass
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from coach.algorithms import Algorithm, Frozen, OnlineAlgorithm, OnlineConfig, SamplingConfig, TrainConfig
from coach.algorithms.base import RowKind
from coach.config.base import Config, names_of, suggestion
from coach.config.model import ModelConfig, check_quantized_strategy
from coach.config.rollouts import EnvironmentConfig, RewardConfig, WaitConfig
from coach.config.strategy import DryRunConfig, OptimizerConfig, StrategyConfig
from coach.config.training import CallbackConfig
from coach.errors import CoachError
from coach.plugins import is_plugin, load_plugin
from coach.registry import ALGORITHMS

ROLE_SETTINGS = {
    "lr": (float, "The {}'s learning rate. By default lr, or without that lr's default for a model such as it."),
    "weight_decay": (float, "The {}'s weight decay. By default, weight_decay."),
    "gradient_checkpointing": (bool, "Whether the {} computes its activations again. By default, as the actor does."),
}
"""What a further model that trains may have of its own, as ROLE_NAME."""


@dataclass(frozen=True, kw_only=True)
class TrainCommand(ModelConfig, TrainConfig, OptimizerConfig, StrategyConfig, CallbackConfig, DryRunConfig):
    """What a training command reads."""

    data: list[str]
    """Files, folders or hub names, each with an optional proportion, as in a.jsonl:0.25."""

    eval_data: list[str] = field(default_factory=list)
    """The same, for evaluation."""

    resume_from: str | None = None
    """A checkpoint or run folder to fork from, into a new output. A fork may change any setting, and makes
    a whole pass over new data."""

    push_to_hub: str | None = None
    """Upload the run's model to this repository of the Hugging Face Hub, as OWNER/NAME. It is private."""

    hub_public: bool = False
    """Make a new repository public, and upload to one that is."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.push_to_hub is None:
            self.refuse("without push_to_hub", "hub_public")
        elif self.push_to_hub.count("/") != 1:
            raise CoachError("push_to_hub names a repository, as OWNER/NAME")
        if self.quantize:
            check_quantized_strategy(self.strategy_name(1))


@dataclass(frozen=True, kw_only=True)
class OnlineCommand(TrainCommand, RewardConfig, EnvironmentConfig, OnlineConfig):
    """The prompts."""

    data: list[str] = field(default_factory=list)

    sampler_ranks: int = 0
    """The last so many ranks only sample, and the others only learn. By default every rank does both. With
    max_staleness the two sides work at the same time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "sampler_ranks")
        if self.sampler_url:
            self.refuse("with sampler_url, whose servers do the sampling", "sampler_ranks")
        if not self.data and not self.env:
            raise CoachError("give prompts with --data, or an environment with --env")
        if not self.env:
            self.refuse("without env", "env_args")
        elif self.env != "tools":
            idle = (
                "data",
                "eval_data",
                "eval_ratio",
                "max_rows",
                "columns",
                *names_of(RewardConfig, beyond=WaitConfig),
            )
            self.refuse(f"with the environment {self.env}, which has its own tasks and reward", *idle)
        self.check_use(env=bool(self.env), evaluates=bool(self.env or self.eval_data or self.eval_ratio))


@dataclass(frozen=True, kw_only=True)
class AlgorithmSetting(Config):
    """The algorithm."""

    algorithm: str
    """A subclass of coach.algorithms.Algorithm as file.py:Name, or the name of a built-in one."""


def load_algorithm(spec: str | type[Algorithm[Any]]) -> type[Algorithm[Any]]:
    """The class that `spec` is or names."""
    if isinstance(spec, str) and spec not in ALGORITHMS and not is_plugin(spec):
        advice = suggestion(spec, ALGORITHMS) or f": choose from {', '.join(ALGORITHMS)}, or give file.py:Name"
        raise CoachError(f"unknown algorithm {spec!r}{advice}")
    found: Any = spec
    if isinstance(spec, str):
        found = pkgutil.resolve_name(ALGORITHMS[spec][0]) if spec in ALGORITHMS else load_plugin(spec)
    if not (isclass(found) and issubclass(found, Algorithm)) or isabstract(found):
        name = getattr(found, "__name__", f"this {type(found).__name__} object")
        raise CoachError(f"{name} must be a subclass of coach.algorithms.Algorithm with the method `objectives`")
    config, base = found.config_class(), OnlineConfig if issubclass(found, OnlineAlgorithm) else TrainConfig
    if not issubclass(config, base) or "__dataclass_fields__" not in vars(config):
        raise CoachError(
            f"{config.__name__} must be a subclass of {base.__name__}, under @dataclass(frozen=True, kw_only=True)"
        )
    for name, kind in get_type_hints(config).items():  # `from __future__ import annotations` leaves them as text
        if name in config.__dataclass_fields__:
            config.__dataclass_fields__[name].type = kind
            if not _is_flag_type(kind):
                raise CoachError(
                    f"the setting {name} must be a number, bool, str or Literal, or a list or dict of those"
                )
    if found.rows in (None, "prompts") and not issubclass(config, SamplingConfig):
        raise CoachError(f"{found.__name__} samples, so {config.__name__} must also be a subclass of SamplingConfig")
    if found.rows not in (None, *get_args(RowKind)):
        raise CoachError(f"{found.__name__}'s rows must be one of {', '.join(get_args(RowKind))}, not {found.rows!r}")
    if isinstance(next(iter(found.models.values()), Frozen()), Frozen):
        raise CoachError(f"the first of {found.__name__}'s models must be Trained: it is the one that pretrain names")
    return found


def _is_flag_type(kind: Any) -> bool:
    if get_origin(kind) in (list, dict, Union, UnionType):
        return all(map(_is_flag_type, get_args(kind)))
    return kind in (int, float, bool, str, NoneType, Any) or get_origin(kind) is Literal


def name_of(algorithm: type[Algorithm[Any]]) -> str:
    """The command of a built-in algorithm, or else its class in lower case."""
    path = f"{algorithm.__module__}:{algorithm.__name__}"
    return next((name for name, (known, _) in ALGORITHMS.items() if known == path), algorithm.__name__.lower())


@cache
def command_settings(algorithm: type[Algorithm[Any]], *extra: type[Config]) -> type[TrainCommand]:
    """The class of all settings for `algorithm`."""

    def setting(name: str, kind: Any, help: str, free: bool = False, **default: Any) -> tuple[str, Any, Any]:
        return name, kind, field(**default or {"default": None}, metadata={"help": help, "free": free})

    rate = f"{algorithm.lr:g}".replace("e-0", "e-")
    lr_help = f"The learning rate at the schedule's peak. By default {rate}, and ten times that under LoRA."
    added = [setting("lr", float | None, lr_help)]
    for role, model in list(algorithm.models.items())[1:]:
        if isinstance(model, Frozen) and role != "reference":
            added.append(setting(role, str, model.help, free=True, default=MISSING))
        else:
            added.append(setting(role, str | None, model.help, free=True))
        for name, (kind, help) in () if isinstance(model, Frozen) else ROLE_SETTINGS.items():
            added.append(setting(f"{role}_{name}", kind | None, help.format(role), free=kind is bool))
    for name, help in algorithm.extra_data.items():
        added.append(setting(name, list[str], help, free=True, default_factory=list))
    command = OnlineCommand if issubclass(algorithm, OnlineAlgorithm) else TrainCommand
    config = algorithm.config_class()
    if taken := [name for name, _, _ in added if name in config.__dataclass_fields__]:
        raise CoachError(
            f"{config.__name__} must not have the setting {taken[0]}, which follows from the algorithm's "
            "`lr`, `models` and `extra_data`"
        )
    bases = (*extra, command) if issubclass(command, config) else (*extra, config, command)

    def check(self: Any) -> None:
        super(settings, self).__post_init__()
        self.check_at_least(0, *(name for name, kind, _ in added if kind == float | None))
        for name in (name for name in algorithm.extra_data if not getattr(self, name)):
            prefix = name.removesuffix("data")
            self.refuse(f"without {name}", *(other for other in names_of(config) if other.startswith(prefix)))

    namespace = {"_full_lr": algorithm.lr, "__post_init__": check}
    settings: Any = make_dataclass(
        f"{algorithm.__name__}Command", added, bases=bases, namespace=namespace, frozen=True, kw_only=True
    )
    return settings
