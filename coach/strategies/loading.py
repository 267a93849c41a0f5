"""Saved weights into a model, whatever strategy holds it."""

import pickle
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from coach.errors import CoachError
from coach.models import export, lora, origin, quantize, statistics
from coach.models.scorer import Scorer
from coach.strategies.prepared import unwrap
from coach.strategies.saving import scorer_of
from coach.strategies.world import World


def load_model(world: World, path: Path, model: nn.Module, strict: bool) -> None:
    """Set the weights of `model` from a .pt file, a model folder or an adapter folder."""
    if path.suffix == ".pt":
        with world.failing_together():
            state, loaded = read_file(path), None
    else:
        with world.failing_together():
            state, loaded = export.read_model(path, scorer_of(model))
    if not isinstance(scorer := unwrap(model), Scorer):
        model.load_state_dict(state, strict)
    elif loaded is not None:  # an adapter: the model is now as `from_pretrained` would give it, reference included
        model.load_state_dict(state, strict)
        scorer.model.name_or_path = loaded.name_or_path
        origin.assign(scorer.model, origin.of(loaded))
        lora.mark_start(scorer, state)
    else:
        other_base = _changes_frozen_weights(model, state)
        model.load_state_dict(state, strict)
        statistics.set_statistics(scorer.model.config, None)  # the old mean and deviation belong to other weights
        if other_base:  # an adapter or a checkpoint must not name a base that it does not fit
            scorer.model.name_or_path = ""
            origin.assign(scorer.model, replace(origin.of(scorer.model), name=""))


def read_file(path: Path) -> Any:
    """One torch file of plain tensors."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise CoachError(f"cannot read {path} as a file of tensors: {str(error).partition(chr(10))[0]}") from error


def _changes_frozen_weights(model: nn.Module, state: Mapping[str, Tensor]) -> bool:
    frozen = [name for name, parameter in unwrap(model).named_parameters() if not parameter.requires_grad]
    frozen += quantize.packed(unwrap(model))
    before = model.state_dict() if frozen else {}
    shared = (name for name in frozen if name in before and name in state)
    return any(not before[name].equal(state[name].to(before[name])) for name in shared)
