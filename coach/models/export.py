"""Writing a model as a folder that plain transformers opens, and its adapter as one that PEFT opens."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from coach.errors import CoachError
from coach.models import adapter, families, lora, origin, statistics
from coach.models.actor import Actor
from coach.models.loading import HEAD_FILE, load_body_and_head, load_language_model, quietly
from coach.models.scorer import Scorer
from coach.models.value import RewardModel, ValueModel


def write_model(folder: Path, scorer: Scorer, weights: dict[str, Tensor], tokenizer: Any = None) -> None:
    """Write `scorer` with the state dict `weights`, LoRA merged."""
    shell, names = _shell(scorer)
    merged = lora.merge(scorer, weights)
    shell.should_save_on_this_rank = bool  # transformers would write nothing on any rank but 0
    with quietly():
        shell.save_pretrained(folder, state_dict={names[name]: merged[name] for name in merged if name in names})
    _write_rest(folder, weights, names, tokenizer)
    for name, content in origin.of(scorer.model).files.items():
        if name != "config.json":
            (folder / name).write_bytes(content)


def write_adapter(folder: Path, scorer: Scorer, weights: dict[str, Tensor], tokenizer: Any = None) -> None:
    """Write what trains in `scorer`, taken from the state dict `weights`."""
    shell, names = _shell(scorer)
    trained = {name for name, parameter in scorer.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    layers = {name: layer for name, layer in lora.adapters(scorer).items() if layer.lora_A.requires_grad}
    adapter.write(
        folder,
        {names[name]: weights[name] for name in names if name in weights},
        {names[name] for name in trained if name in names},
        {names[f"{name}.lora_A"].removesuffix(".lora_A"): layer for name, layer in layers.items()},
        base=scorer.model.name_or_path,
        task="CAUSAL_LM"
        if isinstance(scorer, Actor)
        else "SEQ_CLS"
        if hasattr(shell, "score")
        else "FEATURE_EXTRACTION",
    )
    _write_rest(folder, weights, names, tokenizer)
    if isinstance(scorer, RewardModel):
        statistics.write_beside_adapter(folder, scorer.model.config)


def read_model(folder: Path, scorer: Scorer) -> tuple[dict[str, Tensor], str]:
    """A state dict for `scorer` from a model or adapter folder, and the name of its base.

    A merged model holds what its adapters did, so those of `scorer` start again from zero.
    """
    model, head = (load_language_model(folder), None) if isinstance(scorer, Actor) else load_body_and_head(folder)
    parts = nn.ModuleDict({"model": model} | ({} if head is None else {"value_head": head}))
    state, theirs = parts.state_dict(), lora.adapters(parts)
    for name, layer in lora.adapters(scorer).items():
        if name not in theirs:
            state[f"{name}.lora_A"], state[f"{name}.lora_B"] = layer.new_matrices()
        elif theirs[name].scaling != layer.scaling:
            raise CoachError(
                f"the adapter in {folder} has rank {theirs[name].r} and alpha {theirs[name].lora_alpha}, and this "
                f"model {layer.r} and {layer.lora_alpha}: build the model with those, or with `from_pretrained`"
            )
    statistics.set_statistics(scorer.model.config, statistics.statistics_of(model.config))
    return state, model.name_or_path


def _shell(scorer: Scorer) -> tuple[PreTrainedModel, dict[str, str]]:
    """The transformers model, without weights, that `scorer` is saved as, and its names for the scorer's tensors."""
    config = deepcopy(scorer.model.config)
    if not isinstance(scorer, RewardModel):  # a critic may have started from one
        statistics.set_statistics(config, None)
    kind, prefix, names = type(scorer.model), "", dict[str, str]()
    if isinstance(scorer, ValueModel):
        if type(scorer.value_head) is not nn.Linear:
            raise CoachError("only a linear value head can be saved as a folder: give a path that ends in .pt")
        config.num_labels = 1
        config.scores_after_eos = True
        if scorer.value_head.bias is None and (classifier := families.score_classifier(config)):
            kind, prefix, names = classifier, f"{classifier.base_model_prefix}.", {"value_head.weight": "score.weight"}
    with torch.device("meta"), quietly():
        shell = kind(config)
    if isinstance(scorer, Actor):
        shell.generation_config = _savable(scorer.model.generation_config)
    return shell, names | {f"model.{name}": prefix + name for name in scorer.model.state_dict()}


def _savable(settings: GenerationConfig) -> GenerationConfig:
    """transformers loads sampling settings without `do_sample`, ignores them, and then refuses to save them."""
    try:
        settings.validate(strict=True)
    except ValueError:
        return GenerationConfig(**{f"{t}_token_id": getattr(settings, f"{t}_token_id") for t in ("bos", "eos", "pad")})
    return deepcopy(settings)


def _write_rest(folder: Path, weights: dict[str, Tensor], names: dict[str, str], tokenizer: Any) -> None:
    if head := {name.removeprefix("value_head."): weights[name] for name in weights if name not in names}:
        save_file(head, folder / HEAD_FILE)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)
