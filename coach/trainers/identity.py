"""What makes a run the one it is: what decides its result, and not where that lies.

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
from coach.strategies.prepared import PreparedOptimizer, unwrap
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
    models: Mapping[str, Any],
    optimizers: Mapping[str, PreparedOptimizer],
) -> Identity:
    """The settings that alter a run, with fingerprints in place of the names of its data and models."""
    free = FREE_ON_RESUME.union(field.name for field in fields(config) if field.metadata.get("free"))
    identity = {"version": VERSION, "ptx_data": None} | without_places(settings, free)
    identity |= {name: rows.fingerprint for name, rows in data.items() if name != "eval_data"}
    for name, model in by_name(models).items():
        identity |= of_model(name, model)
    for role, optimizer in optimizers.items():
        identity[f"the {role}'s lora_rank and lora_alpha"] = sorted(
            {(layer.r, layer.lora_alpha) for layer in lora.adapters(models[role]).values()}
        )
        for name in ("lr", "betas", "eps", "weight_decay"):
            identity[f"the {role}'s {name}"] = [group[name] for group in optimizer.param_groups]
    return as_stored(identity)


def without_places(settings: Mapping[str, Any], free: frozenset[str] = FREE_ON_RESUME) -> Identity:
    """The `settings` that are not `free`, with `name` for `file.py:name`, and a fingerprint for a file of text."""
    kept = {name: value for name, value in settings.items() if name not in free}
    kept |= {name: _short(kept[name]) for name in ("reward", "env", *_FUNCTION_SETTINGS) if name in kept}
    if kept.get("env") == "tools":
        kept["env_args"] = {name: _short(value) for name, value in kept["env_args"].items()}
    for name in FILE_SETTINGS:
        with suppress(KeyError, TypeError, OSError, ValueError):  # it is absent, or no file's name
            kept[name] = ["file", hashlib.sha256(Path(kept[name]).read_bytes()).hexdigest()[:16]]
    return kept


def by_name(models: Mapping[str, Any]) -> dict[str, Any]:
    """A trainer's `models`, with the first under the name of its setting."""
    return {role if number else "pretrain": model for number, (role, model) in enumerate(models.items())}


def of_model(name: str, model: Any) -> Identity:
    """The entries for a prepared model."""
    entries, module = {WEIGHTS + name: model.engine.fingerprint}, _transformers_model(model)
    if isinstance(unwrap(model), Scorer):
        entries[BASE + name] = digest(origin.of(module).weights)
    if hasattr(getattr(module, "config", None), "to_json_string"):
        entries[CONFIG + name] = origin.result_settings(module.config)
    return entries


def of_training(models: Mapping[str, Any], reference: Reference | None, stored: Mapping[str, Any]) -> Identity:
    """The entries for what earlier stages in this process made of the models. It also starts the `reference`.

    `stored` is the identity of a run that is about to be resumed. A model that began it is still that run's own.
    """
    entries: Identity = {}
    for name, model in by_name(models).items():
        if name == "reference" and reference:
            entries[TRAINING + name] = reference.start(stored.get(TRAINING + name))
        elif (began := stored.get(TRAINING + name)) in model.starts:
            entries[TRAINING + name] = began
        else:
            entries[TRAINING + name] = began = model.training_fingerprint()
            model.starts.setdefault(began, None)
    return entries


def source_of(model: Any) -> str:
    """Where a model was loaded from, if that is known."""
    name = getattr(_transformers_model(model), "name_or_path", "")
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name


def of_code(name: str, code: Any, world: World, arguments: bool = True) -> Identity:
    """The entries for a user's function or class, or a list of them. Arguments may differ by rank, as a device does."""
    if not arguments:
        return {CODE + name: code_fingerprint(code)}
    listed = code if isinstance(code, list) else [code]
    found = {
        f"{number}.{argument}" if len(listed) > 1 else argument: value
        for number, one in enumerate(listed)
        for argument, value in argument_fingerprints(one).items()
    }
    return {CODE + name: code_fingerprint(code), ARGUMENTS + name: world.all_gather(found)[0]}


def of_algorithm(algorithm: Algorithm[Any], world: World) -> Identity:
    """The entries for a user's algorithm, and for the functions in any algorithm's settings."""
    is_built_in, entries = type(algorithm).__module__.startswith("coach."), Identity()
    for name, value in vars(algorithm.config).items():
        entries |= of_code(name, value, world) if name in _FUNCTION_SETTINGS or callable(value) else {}
    return entries if is_built_in else entries | of_code("algorithm", type(algorithm), world, arguments=False)


def digest(content: Any) -> str:
    """A fingerprint of JSON data."""
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()[:16]


def differing(one: Mapping[str, Any], other: Mapping[str, Any]) -> dict[str, str]:
    """As `changes`. Of a model's config only what both have counts, since transformers adds and removes settings."""
    configs = [name for name in one if name.startswith(CONFIG) and name in other]
    shared = {name: dict.fromkeys(one[name].keys() ^ other[name].keys()) for name in configs}
    return changes(*({**side, **{name: side[name] | shared[name] for name in configs}} for side in (one, other)))


def listed(changed: Mapping[str, str]) -> str:
    """What `differing` found, for a message."""
    if "trainer" in changed:  # all else follows from that
        return changed["trainer"]
    texts = list(changed.values())
    return "; ".join(texts[:12]) + (f"; and {len(texts) - 12} more" if len(texts) > 12 else "")


def check_ranks_agree(identity: Mapping[str, Any], world: World) -> None:
    """Refuse a run whose ranks were given different data or settings."""
    for rank, theirs in enumerate(shared := world.all_gather(identity)):
        if changed := differing(shared[0], theirs):
            raise CoachError(f"ranks 0 and {rank} differ in {listed(changed)}. All need the same data and settings")


def _transformers_model(model: Any) -> Any:
    return module.model if isinstance(module := unwrap(model), Scorer) else module


def _short(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_short, value))
    return value.rpartition(":")[2] if isinstance(value, str) and is_plugin(value) else value
