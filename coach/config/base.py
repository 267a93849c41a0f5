"""What all settings share: their checks, and the ways to combine them and take them apart."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from difflib import get_close_matches
from typing import Any, Literal, Self, TypeVar, Union, get_args, get_origin

from coach.errors import CoachError

# TRL's and transformers' names for coach's settings, where a search by spelling would not find them.
_NAMES_IN_TRL = {
    "learning_rate": "lr",
    "model": "pretrain",
    "model_name_or_path": "pretrain",
    "dataset": "data",
    "dataset_name": "data",
    "num_train_epochs": "epochs",
    "per_device_train_batch_size": "batch_size",
    "gradient_accumulation_steps": "micro_batch_tokens",
    "num_generations": "num_samples",
    "max_completion_length": "max_new_tokens",
    "report_to": "callback",
    "bf16": "precision",
    "fp16": "precision",
}


def suggestion(name: str, known: Collection[str], dashes: str = "") -> str:
    """The end of a message about the unknown `name`, or nothing."""
    meant = [_NAMES_IN_TRL[name]] if _NAMES_IN_TRL.get(name) in known else get_close_matches(name.lower(), known, n=1)
    return f": did you mean {dashes}{meant[0]}?" if meant else ""


C = TypeVar("C", bound="Config")

PRIVATE = "<private>"
"""Stands for a value that is not shown."""

ARGUMENTS = {"env_args": 1, "callback_args": 2}
"""The settings that hold the arguments of a user's code, each with the levels of names above the values."""


@dataclass(frozen=True, kw_only=True)
class Config:
    """A set of settings. A field is a flag of the same name, and its docstring is the flag's help."""

    def __new__(cls, **keywords: Any) -> Self:
        self = super().__new__(cls)
        # The flag parser and `dataclasses.replace` pass every field. Then only a changed value shows what was given.
        vars(self)["_explicit"] = frozenset(keywords if len(keywords) < len(fields(cls)) else ())
        return self

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            if value is None and type(None) not in get_args(field.type):
                raise CoachError(f"{field.name} needs a value: give one, or leave the setting out")
            kinds = get_args(field.type) if get_origin(field.type) is Union else (field.type,)
            if value is None or get_origin(kinds[0]) is not Literal or (bool in kinds and isinstance(value, bool)):
                continue
            if value not in get_args(kinds[0]):
                choices = [*map(str, get_args(kinds[0])), *["true", "false"] * (bool in kinds)]
                raise CoachError(f"unknown {field.name} {value!r}: choose from {', '.join(choices)}")

    def is_set(self, name: str) -> bool:
        """Whether the setting `name` was given."""
        field = self.__dataclass_fields__[name]
        default = field.default_factory() if callable(field.default_factory) else field.default
        return name in vars(self)["_explicit"] or getattr(self, name) != default

    def with_keywords(self, keywords: Mapping[str, Any]) -> Self:
        """These settings and `keywords` together. One that is given both ways is refused."""
        for name in keywords:
            if name not in self.__dataclass_fields__:
                raise CoachError(f"unknown setting {name!r}{suggestion(name, self.__dataclass_fields__)}")
            if self.is_set(name):
                raise CoachError(f"{name} is given both as a keyword and in the config: keep one")
        joined = replace(self, **keywords)
        vars(joined)["_explicit"] = vars(self)["_explicit"].union(keywords)
        return joined

    def with_defaults(self, values: Mapping[str, Any]) -> Self:
        """These settings with `values`. Unlike `replace`, it remembers which of the others were given."""
        changed = replace(self, **values)
        vars(changed)["_explicit"] = vars(self)["_explicit"]
        return changed

    def part(self, kind: type[C], **changes: Any) -> C:
        """The settings that the class `kind` has too, with `changes`."""
        return kind(**shared_values(self, kind) | changes)

    def refuse(self, when: str, *names: str, advice: str = "leave it out") -> None:
        """Refuse the first of `names` that was given, since it would be ignored."""
        if name := next(filter(self.is_set, names), None):
            raise CoachError(f"{name} has no effect {when}: {advice}")

    def check_within(self, low: float, high: float, *names: str) -> None:
        """Refuse any of the settings `names` that is out of these bounds. None passes."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not low <= value <= high:
                bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
                raise CoachError(f"{name} must be {bounds}, not {value}")

    def check_at_least(self, low: float, *names: str) -> None:
        """As `check_within`, with no upper bound."""
        self.check_within(low, math.inf, *names)

    def check_positive(self, *names: str) -> None:
        """Refuse any of the settings `names` that is not above 0. None passes."""
        for name in names:
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise CoachError(f"{name} must be above 0, not {value}")


def shared_values(config: Config, kind: type[Config]) -> dict[str, Any]:
    """The settings of `config` that the class `kind` has too, as keywords."""
    return {name: getattr(config, name) for name in kind.__dataclass_fields__ if hasattr(config, name)}


def names_of(kind: type[Config], beyond: type[Config] = Config) -> list[str]:
    """The names of the settings that `kind` adds to those of `beyond`."""
    return [name for name in kind.__dataclass_fields__ if name not in beyond.__dataclass_fields__]
