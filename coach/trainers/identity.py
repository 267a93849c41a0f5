"""A run's identity: the settings and fingerprints that decide its result, without the paths of files.

It must be the same on all ranks, and when the run resumes.
"""

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from coach.algorithms import Algorithm
from coach.config.training import FREE_ON_RESUME, TrainConfig
from coach.data import Rows
from coach.errors import CoachError
from coach.models import lora, origin
from coach.models.scorer import Scorer
from coach.plugins import is_plugin
from coach.runs.fingerprints import argument_fingerprints, code_fingerprint
from coach.runs.settings import as_stored, changes
from coach.strategies.prepared import PreparedModel, PreparedOptimizer, unwrap
from coach.strategies.reference import Reference
from coach.strategies.world import World

VERSION = 2
"""Raise it, and extend `migration`, when the same command no longer gives the identity that earlier releases stored."""

WEIGHTS, BASE, CONFIG, TRAINING, CODE, ARGUMENTS = (
    f"the {what} of " for what in ("starting weights", "base", "config", "earlier training", "code", "arguments")
)
"""Each is followed by the name of a model, or of a setting that takes a user's code."""

FILE_SETTINGS = ("chat_template", "prompt_file")
_FUNCTION_SETTINGS = ("advantage", "policy_loss")

Identity = dict[str, Any]


def identity_of(
    config: TrainConfig,
    settings: Mapping[str, Any],
    data: Mapping[str, Rows[Any]],
    models: Mapping[str, PreparedModel],
    optimizers: Mapping[str, PreparedOptimizer],
) -> Identity:
    """The settings that alter a run, with fingerprints in place of the names of its data and models."""
    free = FREE_ON_RESUME.union(field.name for field in fields(config) if field.metadata.get("free"))
    identity = {"version": VERSION, "ptx_data": None} | without_paths(settings, free)
    identity |= {name: rows.fingerprint for name, rows in data.items() if name != "eval_data"}
    for name, model in models_by_setting(models).items():
        identity |= model_identity(name, model)
    for role, optimizer in optimizers.items():
        identity[f"the {role}'s lora_rank and lora_alpha"] = sorted(
            {(layer.r, layer.lora_alpha) for layer in lora.adapters(models[role]).values()}
        )
        for name in ("lr", "betas", "eps", "weight_decay"):
            identity[f"the {role}'s {name}"] = [group[name] for group in optimizer.param_groups]
    return as_stored(identity)


def without_paths(settings: Mapping[str, Any], free: frozenset[str] = FREE_ON_RESUME) -> Identity:
    """The `settings` that are not `free`, with `name` for `file.py:name`, and a fingerprint for a file of text."""
    kept = {name: value for name, value in settings.items() if name not in free}
    kept |= {name: _without_file(kept[name]) for name in ("reward", "env", *_FUNCTION_SETTINGS) if name in kept}
    if kept.get("env") == "tools":
        kept["env_args"] = {name: _without_file(value) for name, value in kept["env_args"].items()}
    for name in FILE_SETTINGS:
        with suppress(KeyError, TypeError, OSError, ValueError):  # it is absent, or no file's name
            kept[name] = ["file", hashlib.sha256(Path(kept[name]).read_bytes()).hexdigest()[:16]]
    return kept


def models_by_setting(models: Mapping[str, PreparedModel]) -> dict[str, PreparedModel]:
    """A trainer's `models`, with the first under the name of its setting."""
    return {role if number else "pretrain": model for number, (role, model) in enumerate(models.items())}


def model_identity(name: str, model: PreparedModel) -> Identity:
    """The entries for a prepared model."""
    entries: Identity = {WEIGHTS + name: model.engine.fingerprint}
    module = _transformers_model(model)
    if isinstance(unwrap(model), Scorer):
        entries[BASE + name] = digest(origin.of(module).weights)
    if hasattr(getattr(module, "config", None), "to_json_string"):
        entries[CONFIG + name] = origin.result_settings(module.config)
    return entries


def training_identity(
    models: Mapping[str, PreparedModel], reference: Reference | None, stored: Mapping[str, Any]
) -> Identity:
    """The entries for what earlier stages in this process made of the models. It also starts the `reference`.

    `stored` is the identity of a run that is about to be resumed. A model that it trained still matches it.
    """
    entries: Identity = {}
    for name, model in models_by_setting(models).items():
        if name == "reference" and reference:
            entries[TRAINING + name] = reference.start(stored.get(TRAINING + name))
        elif (began := stored.get(TRAINING + name)) in model.starts:
            entries[TRAINING + name] = began
        else:
            entries[TRAINING + name] = began = model.training_fingerprint()
            model.starts.setdefault(began, None)
    return entries


def source_of(model: PreparedModel) -> str:
    """Where a model was loaded from, if that is known."""
    name = getattr(_transformers_model(model), "name_or_path", "")
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def code_identity(name: str, code: Any, world: World, arguments: bool = True) -> Identity:
    """The entries for a user's function or class, or a list of them. Arguments may differ by rank, as a device does."""
    if not arguments:
        return {CODE + name: code_fingerprint(code)}
    functions = code if isinstance(code, list) else [code]
    fingerprints = {
        f"{number}.{argument}" if len(functions) > 1 else argument: value
        for number, function in enumerate(functions)
        for argument, value in argument_fingerprints(function).items()
    }
    return {CODE + name: code_fingerprint(code), ARGUMENTS + name: world.all_gather(fingerprints)[0]}


def algorithm_identity(algorithm: Algorithm[Any], world: World) -> Identity:
    """The entries for a user's algorithm, and for the functions in any algorithm's settings."""
    is_built_in, entries = type(algorithm).__module__.startswith("coach."), Identity()
    for name, value in vars(algorithm.config).items():
        entries |= code_identity(name, value, world) if name in _FUNCTION_SETTINGS or callable(value) else {}
    return entries if is_built_in else entries | code_identity("algorithm", type(algorithm), world, arguments=False)


def digest(content: Any) -> str:
    """A fingerprint of JSON data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


def identity_changes(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, str]:
    """As `changes`. Of a model's config only what both have counts, since transformers adds and removes settings."""
    configs = [name for name in first if name.startswith(CONFIG) and name in second]
    shared = {name: dict.fromkeys(first[name].keys() ^ second[name].keys()) for name in configs}
    return changes(*({**side, **{name: side[name] | shared[name] for name in configs}} for side in (first, second)))


def format_changes(changed: Mapping[str, str]) -> str:
    """What `identity_changes` found, for a message."""
    if "trainer" in changed:  # all else follows from that
        return changed["trainer"]
    texts = list(changed.values())
    return "; ".join(texts[:12]) + (f"; and {len(texts) - 12} more" if len(texts) > 12 else "")


def check_ranks_agree(identity: Mapping[str, Any], world: World) -> None:
    """Refuse a run whose ranks were given different data or settings."""
    for rank, other in enumerate(identities := world.all_gather(identity)):
        if changed := identity_changes(identities[0], other):
            raise CoachError(
                f"ranks 0 and {rank} differ in {format_changes(changed)}. All need the same data and settings"
            )


def _transformers_model(model: PreparedModel) -> Any:
    return module.model if isinstance(module := unwrap(model), Scorer) else module


def _without_file(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_without_file, value))
    return value.rpartition(":")[2] if isinstance(value, str) and is_plugin(value) else value
