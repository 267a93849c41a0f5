"""Writing a model as a folder that plain transformers opens, and its adapter as one that PEFT opens."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel

from coach.config.model import ExportDtype
from coach.errors import CoachError
from coach.models import (
    adapter,
    bases,
    config_file,
    families,
    lora,
    origin,
    reward_tokenizer,
    source,
    statistics,
    token_rows,
    tokenizer_files,
)
from coach.models.actor import Actor
from coach.models.loading import load_body_and_head, load_language_model, quietly
from coach.models.score_heads import HEAD_FILE
from coach.models.scorer import Scorer
from coach.models.value import RewardModel, ValueModel

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def write_weights(folder: Path, scorer: Scorer, weights: dict[str, Tensor], dtype: ExportDtype) -> None:
    """Write a part of the state dict of `scorer`, LoRA merged. `write_rest` makes a model of the parts."""
    shell, names = _shell(scorer)
    merged = _rounded(lora.merge(scorer, weights), dtype, shell)
    shell.should_save_on_this_rank = bool  # transformers would write nothing on any rank but 0
    with quietly():
        shell.save_pretrained(folder, state_dict={names[name]: merged[name] for name in merged if name in names})
    _write_head(folder, merged, names)


def add_unused(folder: Path, scorer: Scorer) -> None:
    """Add the base's tensors that were never run to the weights in `folder`."""
    if isinstance(scorer, Actor) and (unused := origin.of(scorer.model).unused):
        path, staged = folder / "model.safetensors", folder / "model.partial"
        save_file(load_file(path) | {name: unused[name].clone() for name in unused}, staged, {"format": "pt"})
        staged.replace(path)


def write_rest(folder: Path, scorer: Scorer, tokenizer: Any, dtype: ExportDtype) -> None:
    """Write all of a model but its weights. What training did not change is as the base had it."""
    shell, files = _shell(scorer)[0], origin.of(scorer.model).files
    config, kind = shell.config, type(shell)
    config.architectures = [kind.__name__]
    if isinstance(scorer, ValueModel) and families.is_own_code(kind):
        config.auto_map = {"AutoModel": f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"} | config.auto_map
    tokenizer = _write_usage(folder, scorer, tokenizer)
    if isinstance(scorer, RewardModel) and hasattr(shell, "score"):
        _set_pad_id(config, tokenizer, scorer)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    entries = config_file.content(config, files.get("config.json"), str(_DTYPES[dtype]).removeprefix("torch."))
    source.write_json(folder / "config.json", entries)


def write_adapter(folder: Path, scorer: Scorer, weights: dict[str, Tensor], tokenizer: Any, dtype: ExportDtype) -> None:
    """Write what trains in `scorer`, taken from the state dict `weights`."""
    shell, names = _shell(scorer)
    trained = {name for name, parameter in scorer.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    layers = {name: layer for name, layer in lora.adapters(scorer).items() if layer.lora_A.requires_grad}
    weights = _rounded(weights, dtype, shell)
    folder.mkdir(exist_ok=True)
    task = "CAUSAL_LM" if isinstance(scorer, Actor) else "SEQ_CLS" if hasattr(shell, "score") else "FEATURE_EXTRACTION"
    options: dict[str, Any] = {"task_type": task} | bases.write_record(folder, scorer.model)
    if rows := token_rows.layers(scorer):
        owners = {names[f"{name}.lora_rows"].partition(f".{token_rows.NAME}.")[0]: rows[name] for name in rows}
        options["trainable_token_indices"] = {name: own.tokens for name, own in owners.items()}
    adapter.write(
        folder,
        {names[name]: weights[name] for name in names if name in weights},
        {names[name] for name in trained if name in names},
        {names[f"{name}.lora_A"].removesuffix(".lora_A"): layer for name, layer in layers.items()},
        options=options,
    )
    _write_head(folder, weights, names)
    _write_usage(folder, scorer, tokenizer)
    if isinstance(scorer, RewardModel):
        statistics.write_beside_adapter(folder, scorer.model.config)


def generation_settings(model: PreTrainedModel) -> dict[str, Any]:
    """The content of its generation_config.json. transformers would refuse to save much of what it loads."""
    settings = json.loads(model.generation_config.to_json_string(use_diff=True))
    settings.pop("_from_model_config", None)  # or the config's EOS would take the place of the stop tokens
    return settings


def read_model(folder: Path, scorer: Scorer) -> tuple[dict[str, Tensor], PreTrainedModel]:
    """A state dict for `scorer` from a model or adapter folder, and the transformers model that it is from.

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
    for name, rows in token_rows.layers(scorer).items():
        state.setdefault(f"{name}.lora_rows", state[f"{name.removesuffix(token_rows.NAME)}weight"][rows.tokens])
    statistics.set_statistics(scorer.model.config, statistics.statistics_of(model.config))
    return state, model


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
        config.problem_type = "regression"  # or transformers' pipeline would give the score's sigmoid
        config.scores_after_eos = True
        plain = scorer.value_head.bias is None and not families.is_own_code(kind)
        if plain and (classifier := families.score_classifier(config)):
            kind, prefix, names = classifier, f"{classifier.base_model_prefix}.", {"value_head.weight": "score.weight"}
    with torch.device("meta"), quietly():
        shell = kind(config)
    if isinstance(scorer, Actor):
        shell.generation_config = GenerationConfig()  # `_write_usage` writes the real one
    return shell, names | {f"model.{name}": prefix + name for name in scorer.model.state_dict()}


def _rounded(weights: dict[str, Tensor], dtype: ExportDtype, shell: PreTrainedModel) -> dict[str, Tensor]:
    """`weights` in `dtype`, but for those that the family keeps in fp32. Tied ones stay one tensor."""
    if dtype == "fp32":
        return weights
    exact, copies = tuple(shell._keep_in_fp32_modules_strict or ()), dict[Tensor, Tensor]()
    for name, weight in weights.items():
        if weight.is_floating_point() and weight not in copies and not any(part in name for part in exact):
            copies[weight] = weight.to(_DTYPES[dtype])
            if copies[weight].isinf().sum() > weight.isinf().sum():
                raise CoachError(f"{name} has values that are too large for {dtype}: set export_dtype to bf16 or fp32")
    return {name: copies.get(weight, weight) for name, weight in weights.items()}


def _write_head(folder: Path, weights: dict[str, Tensor], names: dict[str, str]) -> None:
    if head := {name.removeprefix("value_head."): weights[name] for name in weights if name not in names}:
        save_file(head, folder / HEAD_FILE)


def _write_usage(folder: Path, scorer: Scorer, tokenizer: Any) -> Any:
    """Write how text goes into the model, and where a reply ends. Gives the tokenizer as it was written."""
    if isinstance(scorer, Actor):
        source.write_json(folder / "generation_config.json", generation_settings(scorer.model))
    if isinstance(scorer, RewardModel) and hasattr(tokenizer, "backend_tokenizer"):
        tokenizer = (
            reward_tokenizer.exported(tokenizer) if families.score_classifier(scorer.model.config) else tokenizer
        )
    if tokenizer is not None:
        tokenizer_files.write(tokenizer, folder)
    return tokenizer


def _set_pad_id(config: PreTrainedConfig, tokenizer: Any, scorer: Scorer) -> None:
    """transformers' classifier skips this id at the end of a row, so it must be the tokenizer's, and no stop token."""
    text = config.get_text_config()
    pad = getattr(tokenizer, "pad_token_id", getattr(text, "pad_token_id", None))
    usable = pad is not None and pad < scorer.vocab_size and (tokenizer or pad not in families.stop_ids(scorer.model))
    text.pad_token_id = pad if usable else None
