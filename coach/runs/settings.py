"""A run's settings as its files hold them, and as others may be shown them.

A number, a switch and a choice are harmless by their type. Any other value is private unless it is listed here.
"""

import importlib.metadata
import json
import pkgutil
import platform
import re
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from coach.config.base import ARGUMENTS, PRIVATE, Config
from coach.plugins import REFERENCE, SHORTEST_SECRET, content_digest, labels_of
from coach.registry import ALGORITHMS

_LIBRARIES = ("coach", "torch", "transformers", "datasets", "colossalai")

_HARMLESS_TEXTS = {
    "trainer": r"\w+",
    "algorithm": "|".join(ALGORITHMS),
    "chat_template": "model|simple",
    "encoding": "utf-8",
    "env": "sql|shop|textworld|tools|openenv",
    "reward": "kk|gsm8k|math|reasoning_gym",
    "advantage": "grpo|dr_grpo|rloo|reinforce_pp|reinforce_pp_baseline",
    "policy_loss": "clipped",
    "callback": "EarlyStopping|WeightsAndBiases|MLflow|PerformanceEvaluator|SaveCheckpoint",
    "revision": "main|[0-9a-f]{40}",
    # Each of these has matched a layer of the model.
    "lora_targets": r"[\w.]+",
    "lora_train_modules": r"[\w.]+",
}
_HUB_NAME = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@[\w.-]+)?(?:#[\w.+%:\[\]-]+)?(?::[\d./]+)?")


def as_stored(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` as a JSON file would give them back. Tuples become lists, arrays digests, and other objects text."""

    def as_text(value: object) -> str:
        return content_digest(value) or re.sub(r" at 0x[0-9a-f]+", "", str(value))

    return json.loads(json.dumps(settings, default=as_text))


def shareable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with `PRIVATE` for each value that is not known to be harmless."""
    return {name: shown(name, value) for name, value in settings.items()}


def shown(name: str, value: Any) -> Any:
    """The value of the setting `name` if it is known to be harmless, and otherwise `PRIVATE`."""
    if isinstance(value, list | tuple):
        return [shown(name, item) for item in value]
    if isinstance(value, str):
        return value if _is_harmless(name, value) else PRIVATE
    return value if isinstance(value, int | float | None) or (isinstance(value, dict) and not value) else PRIVATE


def private_labels(settings: Mapping[str, Any]) -> dict[str, str]:
    """For `redacted`: the settings that a prompt or an environment's reply may repeat."""
    system = str(settings.get("system_prompt") or "")
    labels = {system: "<system_prompt>"} if len(system) >= SHORTEST_SECRET else {}
    for name in ARGUMENTS:
        if isinstance(arguments := settings.get(name), dict):
            labels |= labels_of(arguments, name)
    return labels


def changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> dict[str, str]:
    """The entries in which two identities differ, or that one lacks, each with a text that shows no private value.

    The entries of a mapping are named one by one, as in `env_args.api_key`.
    """
    changed: dict[str, str] = {}
    for name in {**before, **after}:
        first, second = before.get(name, ...), after.get(name, ...)
        if isinstance(first, dict) and isinstance(second, dict):
            differing = (key for key in first | second if not _same(name, first.get(key, ...), second.get(key, ...)))
            changed |= {f"{name}.{key}": f"{name}.{key}" for key in differing}
        elif not _same(name, first, second):
            harmless = all(value is ... or shown(name, value) == value for value in (first, second))
            sides = " and ".join("none" if value is ... else repr(value) for value in (first, second))
            changed[name] = f"{name}: {sides}" if harmless else name
    return changed


def stated_settings(settings: Mapping[str, Any], identity: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` for the report and the model card, private ones included.

    A script gives settings such as `lr` to its optimizers and models, not to the trainer. Those come from `identity`.
    """
    stated = {name: value for name, value in settings.items() if name != "versions"}
    if "lr" not in settings:
        for name, values in identity.items():
            if (match := re.fullmatch(r"the (\w+)'s (.+)", name)) and values and isinstance(values, list):
                role, setting = match.groups()
                same = all(value == values[0] for value in values)  # there is one for each group of parameters
                stated[f"critic_{setting}" if role == "critic" else setting] = values[0] if same else values
    return stated | {f"version of {name}": version for name, version in settings.get("versions", {}).items()}


@cache
def library_versions() -> dict[str, str]:
    """The versions of Python, coach, and the libraries that decide its results."""
    installed = (next(iter(importlib.metadata.distributions(name=name)), None) for name in _LIBRARIES)
    return {"python": platform.python_version()} | {package.name: package.version for package in installed if package}


def _is_harmless(name: str, text: str) -> bool:
    pattern = r"\d[\w.+!-]*" if str(name).startswith("version of ") else _HARMLESS_TEXTS.get(name, "")
    if not text or re.fullmatch(pattern, text) or text in _choices(name):
        return True
    return any(_came_from_the_hub(kind, text) for kind in ("models", "datasets"))


def _came_from_the_hub(kind: str, text: str) -> bool:
    """`runs/sft` looks like a hub name too, and may be gone by now. So only what the hub's cache holds counts."""
    from huggingface_hub.constants import HF_HUB_CACHE

    match = _HUB_NAME.fullmatch(text) if len(text) < 200 else None
    return bool(match and Path(HF_HUB_CACHE, "--".join([kind, *match[1].split("/")]), "snapshots").is_dir())


def _choices(name: str) -> set[Any]:
    """The values that the setting `name` has as its choices in any class of settings, a user's included."""

    def literals(kind: Any) -> Iterator[Any]:
        for part in get_args(kind):
            yield from [part] if get_origin(kind) is Literal else literals(part)

    def subclasses(kind: type[Config]) -> set[type[Config]]:
        return {kind}.union(*map(subclasses, kind.__subclasses__()))

    for declaring in (*(path for path, _ in ALGORITHMS.values()), "coach.agents.config", "coach.jobs.settings"):
        pkgutil.resolve_name(declaring)
    declared = (config.__dataclass_fields__.get(name) for config in subclasses(Config))
    return {choice for field in declared if field for choice in literals(field.type)}


def _same(name: str, first: Any, second: Any) -> bool:
    """In the arguments of a user's code, a reference to an environment variable equals anything in its place."""
    if first == second or name not in ARGUMENTS or first is ... or second is ...:
        return first == second
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(_same(name, first[key], second[key]) for key in first)
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(_same(name, *pair) for pair in zip(first, second, strict=True))
    for template, value in ((first, second), (second, first)):
        fixed = REFERENCE.split(template)[::2] if isinstance(template, str) else []
        if fixed[1:] and re.fullmatch(".*".join(map(re.escape, fixed)), str(value), re.DOTALL):
            return True
    return False
