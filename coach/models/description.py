"""A model as plain data, so that a checkpoint can become a model folder without the run that wrote it."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from coach.config.model import LoraConfig
from coach.errors import CoachError
from coach.models import embeddings, families, loading, lora, origin, source, tensors, token_rows
from coach.models.actor import Actor
from coach.models.export import generation_settings
from coach.models.scorer import Scorer
from coach.models.value import Critic, RewardModel


def describe(scorer: Scorer) -> dict[str, Any]:
    """What `rebuild` needs beside the weights that train. The first release wrote only the first six entries."""
    model, base, layers = scorer.model, origin.of(scorer.model), lora.adapters(scorer.model)
    described: dict[str, Any] = {
        "kind": "actor" if isinstance(scorer, Actor) else "critic" if scorer.per_token else "reward",
        "base": base.name,
        "config": model.config.to_json_string(),
        "stop_ids": sorted(families.stop_ids(model)),
        "trains_all": all(parameter.requires_grad for parameter in scorer.parameters()),
        "lora": {},
        "base_weights": base.weights,
        "base_settings": origin.result_settings(model.config),
        "base_files": {name: content.decode(errors="surrogateescape") for name, content in base.files.items()},
        "unused_tensors": sorted(base.unused),
        "token_rows": {name: rows.tokens for name, rows in token_rows.layers(model).items()},
        "generation": generation_settings(model) if isinstance(scorer, Actor) else None,
    }
    if first := next(iter(layers.values()), None):
        targets = list(map(lora.target_of, layers))
        described["lora"] = {"lora_rank": first.r, "lora_alpha": first.lora_alpha, "lora_targets": targets}
    return described


@torch.no_grad()
def rebuild(described: Mapping[str, Any], weights: Mapping[str, Tensor], base: str) -> Scorer:
    """The described model with `weights`, and with those of the model `base` for what did not train."""
    actor = described["kind"] == "actor"
    model = _without_weights(described, base) if described["trains_all"] else _from_base(described, base)
    if described["lora"]:
        lora.add_lora(model, LoraConfig(**described["lora"]))
    for name, ids in described.get("token_rows", {}).items():
        token_rows.add(model, ids, [model.get_submodule(name.rpartition(".")[0])])
    if actor:
        if described.get("generation"):
            with loading.quietly():
                model.generation_config = GenerationConfig.from_dict(dict(described["generation"]))
        else:
            model.generation_config.eos_token_id = described["stop_ids"] or None
        scorer: Scorer = Actor(model, lora_train_tokens=[])
    else:
        head = nn.Linear(families.hidden_width(model.config), 1, bias="value_head.bias" in weights)
        scorer = (Critic if described["kind"] == "critic" else RewardModel)(model, head)
    parameters = dict(scorer.named_parameters())
    needed = {name for name in parameters if name.startswith("value_head.")}
    if misfits := (weights.keys() - parameters.keys()) | (needed - weights.keys()):
        raise CoachError(f"this model has parts of its own, such as {min(misfits)}: resume the run to save it")
    for name, parameter in parameters.items():
        if parameter.requires_grad_(name in weights).requires_grad:
            if parameter.shape != weights[name].shape:
                raise CoachError(f"{base} has another shape at {name} than the model that was trained: correct --base")
            parameter.copy_(weights[name])
    return scorer


def _from_base(described: Mapping[str, Any], base: str) -> PreTrainedModel:
    actor, settings = described["kind"] == "actor", json.loads(described["config"])
    model = loading.load_language_model(base) if actor else loading.load_body_and_head(base)[0]
    origin.of(model)  # before an adapter's added tokens change its weights
    size = (settings.get("text_config") or settings).get("vocab_size") or model.config.get_text_config().vocab_size
    embeddings.reshape(model, size, tied=settings.get("tie_word_embeddings", True))
    return model


def _without_weights(described: Mapping[str, Any], base: str) -> PreTrainedModel:
    """The base may be gone by now. It is read only for what the checkpoint lacks."""
    files = {name: text.encode(errors="surrogateescape") for name, text in described.get("base_files", {}).items()}
    with TemporaryDirectory() as folder:
        for name in (name for name in files if name.endswith(".py")):
            Path(folder, Path(name).name).write_bytes(files[name])
        Path(folder, "config.json").write_text(described["config"], encoding="utf-8")
        config = loading.load_config(folder)
        auto = (families.language_model_class if described["kind"] == "actor" else families.body_class)(config)
        model = loading.from_config(auto, config)
    model = model if described["kind"] == "actor" else families.body_of(model)
    found = origin.Origin(files=files)
    if "base_files" not in described and base and source.find(base, "config.json"):
        found = replace(origin.read(base, config), name="")
        if model.can_generate():
            loading.read_generation_config(model, base)
    if wanted := described.get("unused_tensors") if described["kind"] == "actor" else None:
        saved = source.read_tensors(base)
        found = replace(found, unused={name: saved[name] for name in wanted if name in saved})
        fate = "and that this export lacks, since the base is gone (name it with --base)"
        tensors.report_unused(model, set(wanted) - saved.keys(), fate)
    origin.assign(model, found)
    return model
