"""A checkpoint or an adapter as a transformers folder, without the run that wrote it."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedTokenizerBase

from coach.config.model import ExportDtype, loading_from, source_of
from coach.data import Encoder
from coach.errors import CoachError
from coach.models import Actor, RewardModel, adapter, loading, origin, score_heads, stored
from coach.models.export import rebuild
from coach.models.scorer import Scorer, initial_weights
from coach.runs import checkpoint, files
from coach.runs.exports import CARD, Card, copy_card
from coach.strategies import model_files
from coach.strategies.checkpointing import first_intact
from coach.strategies.engine import fingerprint_of
from coach.strategies.world import World

log = logging.getLogger(__name__)


def export_model(
    source: str | Path,
    output: str | Path,
    *,
    role: str | None = None,
    best: bool = False,
    export_dtype: ExportDtype = "fp32",
    accept_changes: bool = False,
    revision: str | None = None,
    base: str | Path | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write a checkpoint, a run's latest intact one, or an adapter as a model in the new folder `output`, LoRA merged.

    `role` picks one of a checkpoint's models, and `best` the checkpoint of a run's best evaluation. `base` names a base
    that has moved. One that has changed is refused without `accept_changes`. Gives the folder that was read.
    """
    source, output = Path(source), Path(output)
    if output.exists() and (not output.is_dir() or any(path.name != "lost+found" for path in output.iterdir())):
        raise CoachError(f"{output} exists and is not an empty folder: give a new output")
    with loading_from(source, revision=revision, base=base, trust_remote_code=trust_remote_code):
        if adapter.is_adapter(source):
            if role or best:
                raise CoachError(f"role and best choose among checkpoints, and {source} is an adapter: leave them out")
            scorer, tokenizer, changes = _from_adapter(source)
            add_card: Callable[[Path], None] = partial(copy_card, source)
        elif (source / "config.json").exists():
            raise CoachError(
                f"{source} is a transformers folder already: give a checkpoint, a run folder or an adapter"
            )
        else:
            path, manifest = _find(source, best)
            scorer, tokenizer, changes = _from_checkpoint(source, path, manifest, role or next(iter(manifest.models)))
            source, add_card = path, partial(_write_card, manifest.state, role)
    if changes and not accept_changes:
        raise CoachError(
            f"the base {origin.of(scorer.model).name} is not the one that {source} was trained on: it differs in "
            f"{', '.join(changes)}. Name the original with --base, or merge into this one with --accept_changes"
        )

    @contextmanager
    def staging(path: Path) -> Iterator[Path]:
        # An existing folder is filled in place, since it may be a mount point, which cannot be replaced.
        with model_files.staging_into(path) if path.exists() else files.replacing(path) as staged:
            yield staged
            add_card(staged)
            if changes:
                with (staged / CARD).open("a", encoding="utf-8") as card:
                    card.write(f"\nMerged into a base that differs from that of training in {', '.join(changes)}.\n")

    model_files.write_model(World.alone(), scorer, output.resolve(), tokenizer, True, staging, export_dtype)
    return source


@stored.keeping()  # the base stays in its files, and is merged a few layers at a time
def _from_adapter(folder: Path) -> tuple[Scorer, PreTrainedTokenizerBase | None, list[str]]:
    tokenizer, record = loading.load_tokenizer(folder), adapter.record_of(folder)
    if loading.only_scores(folder):
        scorer: Scorer = RewardModel(*loading.load_body_and_head(folder, check_base=False))
    else:
        scorer = Actor(loading.load_language_model(folder, check_base=False), lora_train_tokens=[])
        if tokenizer.chat_template:  # the base may never have ended a turn as this template does
            scorer.add_stop_ids(Encoder(tokenizer).stop_ids)
    if not record and (saved := _checkpoint_beside(folder)):
        return scorer, tokenizer, _changes_since_first_release(scorer, *saved)
    return scorer, tokenizer, _changes(scorer, record.get("weights", {}), record.get("settings", {}))


def _changes(scorer: Scorer, weights: Mapping[str, str], settings: Mapping[str, Any]) -> list[str]:
    """In what the base of `scorer` differs from the one with these fingerprints and settings."""
    changed = origin.changed_settings(settings, origin.result_settings(scorer.model.config))
    return ["its weights"] * (not origin.has_weights(scorer.model, weights)) + changed


def _changes_since_first_release(scorer: Scorer, manifest: checkpoint.Manifest, role: str) -> list[str]:
    """As `_changes`. The first release stored no fingerprint of the base, only one of all the starting weights."""
    identity, described = manifest.state["identity"], manifest.models[role].description
    config = type(scorer.model.config).from_dict(json.loads(described["config"]))
    changes = _changes(scorer, {}, origin.result_settings(config))
    stored_as = f"the starting weights of {'pretrain' if role == next(iter(manifest.models)) else role}"
    weights = {name: weight for name, weight in initial_weights(scorer).items() if ".start_" not in name}
    if fingerprint_of(weights) == identity.get(stored_as):
        return changes
    # That fingerprint also covers a loaded adapter, quantised weights, and modules as they were before they trained.
    only_lora = all(".lora_" in name or name.startswith("value_head.") for name in manifest.models[role].shapes)
    pretrain = manifest.state.get("card", {}).get("settings", {}).get("pretrain", "")
    if only_lora and identity.get("lora_rank") and not identity.get("quantize") and not adapter.is_adapter(pretrain):
        return ["its weights", *changes]
    log.warning("this run stored no fingerprint of its base alone, so coach cannot tell whether that has changed")
    return changes


def _checkpoint_beside(folder: Path) -> tuple[checkpoint.Manifest, str] | None:
    """The latest checkpoint of the run that wrote the adapter in `folder`, and its role there."""
    paths = checkpoint.find(folder.absolute().parent / "checkpoints").values() if folder.name == "adapter" else ()
    for path in paths:
        with suppress(checkpoint.DamagedCheckpoint):
            manifest = checkpoint.Manifest.read(path)
            return manifest, next(iter(manifest.models))
    return None


def _write_card(state: dict[str, Any], role: str | None, folder: Path) -> None:
    identity = state["identity"]  # all that an older checkpoint knows of its run
    card = Card(**state["card"]) if "card" in state else Card(identity["trainer"], "", identity, {})
    card.write(folder, (f"the {role} at " if role else "") + f"step {state['position']['step']}")


def _find(source: Path, best: bool) -> tuple[Path, checkpoint.Manifest]:
    paths = checkpoint.candidates(source)
    path, manifest = first_intact(paths, World.alone())
    if not best:
        return path, manifest
    if (step := manifest.state["position"]["best"].get("step")) is None:
        raise CoachError(f"the run of {source} has no best checkpoint, since it evaluated after no step")
    if (path := checkpoint.path_of(path.parent, step)) not in paths:
        raise CoachError(f"the best evaluation was at step {step}, but {source} holds no checkpoint of that step")
    position = manifest.state["position"]
    if position["best"]["score"] <= position.get("first", {}).get("score", -math.inf):
        log.warning("no evaluation of this run beat the model that it started from, not even that of step %d", step)
    return first_intact([path], World.alone())


@stored.keeping()
def _from_checkpoint(
    source: Path, path: Path, manifest: checkpoint.Manifest, role: str
) -> tuple[Scorer, PreTrainedTokenizerBase | None, list[str]]:
    if role not in manifest.models:
        raise CoachError(f"{path} has no {role}; it has {', '.join(manifest.models)}")
    saved = manifest.models[role]
    weights = {name: torch.empty(shape) for name, shape in saved.shapes.items()}
    with checkpoint.TensorReader(path, saved) as reader:
        for name, weight in weights.items():
            reader.read_into(weight.view(-1), name, checkpoint.WEIGHT, 0)
    described, options = saved.description, source_of(source)
    if described["trains_all"] and not (options.base or options.revision):
        base = described["base"]  # it may be gone, since the checkpoint has all weights
    elif described["base"] or options.base:
        base = adapter.resolve_base(source, described["base"])
    else:
        raise CoachError("only a part of this model trained, and the rest was never saved: resume the run to export it")
    scorer, changes, tokenizer = rebuild(described, weights, base), [], None
    if not described["trains_all"] and "base_weights" in described:
        changes = _changes(scorer, described["base_weights"], described["base_settings"])
    elif not described["trains_all"]:
        changes = _changes_since_first_release(scorer, manifest, role)
    score_heads.set_statistics(scorer.model.config, manifest.state["trainer"].get("score_statistics"))
    if (path / checkpoint.TOKENIZER).is_dir():
        tokenizer = loading.load_tokenizer(path / checkpoint.TOKENIZER)
    else:
        log.warning("this model was trained without a transformers tokenizer, so it is written without one")
    return scorer, tokenizer, changes
