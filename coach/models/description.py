"""A model as plain data, so that a checkpoint can become a model folder without the run that wrote it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel

from coach.errors import CoachError
from coach.models import families, lora, origin
from coach.models.actor import Actor
from coach.models.loading import load_body_and_head, load_language_model, quietly
from coach.models.scorer import Scorer
from coach.models.value import Critic, RewardModel


def describe(scorer: Scorer) -> dict[str, Any]:
    """What `rebuild` needs beside the weights that train."""
    base, layers = scorer.model.name_or_path, lora.adapters(scorer.model)
    described: dict[str, Any] = {
        "kind": "actor" if isinstance(scorer, Actor) else "critic" if scorer.per_token else "reward",
        "base": str(Path(base).resolve()) if base and Path(base).is_dir() else base,
        "base_weights": origin.of(scorer.model).weights,
        "base_settings": origin.result_settings(scorer.model.config),
        "config": scorer.model.config.to_json_string(),
        "stop_ids": sorted(families.stop_ids(scorer.model)),
        "trains_all": all(parameter.requires_grad for parameter in scorer.parameters()),
        "lora": {},
    }
    if first := next(iter(layers.values()), None):
        targets = list(map(lora.target_of, layers))
        described["lora"] = {"lora_rank": first.r, "lora_alpha": first.lora_alpha, "lora_targets": targets}
    return described


@torch.no_grad()
def rebuild(described: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Scorer:
    """The described model with `weights`, and with its base's for those that did not train."""
    actor = described["kind"] == "actor"
    if described["trains_all"]:
        config = AutoConfig.for_model(**json.loads(described["config"]))
        auto = families.language_model_class(config) if actor else AutoModel
        with quietly():
            model = auto.from_config(config, dtype=torch.float32)
    elif not described["base"]:
        raise CoachError("only a part of this model trained, and the rest was never saved: resume the run to export it")
    else:
        model = load_language_model(described["base"]) if actor else load_body_and_head(described["base"])[0]
    if actor:
        model.generation_config.eos_token_id = described["stop_ids"] or None
        scorer: Scorer = Actor(model, **described["lora"])
    else:
        head = nn.Linear(families.hidden_width(model.config), 1, bias="value_head.bias" in weights)
        scorer = (Critic if described["kind"] == "critic" else RewardModel)(model, head, **described["lora"])
    parameters = dict(scorer.named_parameters())
    needed = {name for name in parameters if name.startswith("value_head.")}
    if misfits := (weights.keys() - parameters.keys()) | (needed - weights.keys()):
        raise CoachError(f"this model has parts of its own, such as {min(misfits)}: resume the run to save it")
    for name, parameter in parameters.items():
        if parameter.requires_grad_(name in weights).requires_grad:
            parameter.copy_(weights[name])
    return scorer
