"""Runs that the first release stored. They resume with its defaults, and adopt the fingerprints it did not store."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, fields
from typing import Any, TypeVar

from coach.config.base import shared_values
from coach.config.parsing import default_of
from coach.config.training import FREE_ON_RESUME, TrainConfig
from coach.errors import CoachError
from coach.plugins import is_plugin
from coach.rewards.models import is_classifier
from coach.rewards.reward_set import RULES
from coach.runs.command import resume_command
from coach.runs.folder import RunFolder
from coach.runs.settings import as_stored
from coach.trainers.identity import (
    ARGUMENTS,
    BASE,
    CODE,
    CONFIG,
    FILE_SETTINGS,
    TRAINING,
    WEIGHTS,
    Identity,
    without_paths,
)

C = TypeVar("C", bound=TrainConfig)

CORRECTED = "the corrected "
"""Starts the name of an entry that stands for a result which this release gives differently."""

_NOT_STORED_THEN = (BASE, CONFIG, TRAINING, CODE, ARGUMENTS, "version", "the chat template", f"{WEIGHTS}tools")
_CORRECTED_RULES = ("gsm8k", "math", "kk")


def is_from_first_release(identity: Mapping[str, Any]) -> bool:
    """Whether the first release, which wrote no version, stored this identity."""
    return "version" not in identity


def stored_record(config: TrainConfig) -> dict[str, Any] | None:
    """The content of run.json, if the `output` holds a run to resume."""
    with suppress(CoachError):  # the run says what is wrong with its folder when it opens it
        return RunFolder(config.output).record() if config.output else None
    return None


def with_stored_defaults(config: C) -> C:
    """`config`, with the defaults that the run in its `output` began with for the settings that were not given."""
    record = stored_record(config)
    defaults, current = defaults_of(record, config) if record else {}, _field_defaults(config)
    changes = {
        name: value for name, value in defaults.items() if name in current and getattr(config, name) == current[name]
    }
    return config.with_defaults(changes) if changes else config


def defaults_of(record: Mapping[str, Any], config: TrainConfig) -> dict[str, Any]:
    """The settings whose defaults have changed since the run of `record` began, with the values that it has."""
    if not is_from_first_release(stored := record["identity"]):
        return record.get("defaults", {})
    # A rate that was not given was the full model's under LoRA too, and a failed episode had a reward.
    defaults = {name: stored[name] for name in ("lr", "sft_lr", "error_penalty") if name in stored}
    defaults |= {"micro_batch_tokens": 4096, "cache_tokens": 32768, "gradient_checkpointing": False}
    if "max_new_tokens" in stored and not (stored["max_new_tokens"] or stored["max_length"]):
        defaults["max_new_tokens"] = 128
    if stored.get("lora_rank") and getattr(config, "lora_rank", 0):
        defaults["lora_train_tokens"] = []
    models = [spec for spec in getattr(config, "reward", ()) if spec not in RULES and not is_plugin(spec)]
    if stored.get("reward_label", "") is None and any(map(is_classifier, models)):
        defaults["reward_label"] = "-1"
    return defaults


def migrated(
    stored: Identity, current: Identity, config: TrainConfig, free: frozenset[str] = FREE_ON_RESUME
) -> Identity:
    """The identity `stored` as this release would have stored it. `current` is that of the run that meets it."""
    if not is_from_first_release(stored):
        return stored
    # A setting that it did not know had what is now the default, unless `defaults_of` says otherwise.
    known = (
        as_stored(_field_defaults(config))
        | without_paths(stored, free - {"data", "ptx_data", "worked_example"})
        | defaults_of({"identity": stored}, config)
    )
    identity = {name: value for name, value in known.items() if name in current or name.startswith(WEIGHTS)}
    identity |= {name: value for name, value in current.items() if name.startswith(_NOT_STORED_THEN)}
    identity |= {name: current[name] for name in FILE_SETTINGS if stored.get(name) and isinstance(current[name], list)}
    rewards = current.get("reward") or []
    before = identity.get("reward") or rewards  # the rewards of `tools` were not always named
    if rewards and len(rewards) == len(before):  # a model was named by its folder
        identity["reward"] = [new if new == "model" else old for old, new in zip(before, rewards, strict=True)]
    identity |= {f"{CORRECTED}rule {name}": "" for name in _CORRECTED_RULES if name in before}
    if current.get(TRAINING + "reference") and stored.get("the actor's lora_rank and lora_alpha"):
        identity[f"{CORRECTED}reference, which is now the model as this stage starts"] = ""
    return identity


def migration_command(config: TrainConfig) -> str:
    """The command that resumes under `config`. The run's config.yaml may name what has moved or is refused by now."""
    folder = RunFolder(str(config.output))
    # An agent pipeline has just rewritten its config.yaml, so its stages need no second file.
    name = "migrated.yaml" if folder.outermost() == folder.path else "config.yaml"
    if (command := resume_command(folder.outermost(), "--accept_changes", config=name)) and name != "config.yaml":
        folder.write_settings(name, shared_values(config, type(config)))
    return command or "run it again with accept_changes=True"


def _field_defaults(config: TrainConfig) -> dict[str, Any]:
    return {field.name: default for field in fields(config) if (default := default_of(field)) is not MISSING}
