"""Writing a model as a folder that plain transformers opens, and its adapter as one that PEFT opens.

A checkpoint becomes such a folder through `describe` and `rebuild`.
"""

import json
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.core_model_loading import revert_weight_conversion

from coach.config.model import ExportDtype, LoraConfig
from coach.errors import CoachError
from coach.models import adapter, families, loading, lora, origin, score_heads, tokenizer_files
from coach.models.lora_layers import TOKEN_ADAPTER, add_token_rows, token_rows_of
from coach.models.roles import Actor, Critic, RewardModel, ValueModel
from coach.models.score_heads import HEAD_FILE
from coach.models.scorer import Scorer

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DROPPED_ENTRIES = ("_name_or_path", "quantization_config")


def write_weights(folder: Path, scorer: Scorer, weights: dict[str, Tensor], dtype: ExportDtype) -> None:
    """Write a part of the state dict of `scorer`, LoRA merged. `write_rest` makes a model of the parts."""
    skeleton, names = _skeleton(scorer)
    merged = _rounded(lora.merge(scorer, weights), dtype, skeleton)
    skeleton.should_save_on_this_rank = bool  # transformers would write nothing on any rank but 0
    with loading.quietly():
        skeleton.save_pretrained(folder, state_dict={names[name]: merged[name] for name in merged if name in names})
    _write_head(folder, merged, names)


def checkpoint_renaming(scorer: Scorer) -> Callable[[dict[str, Tensor]], dict[str, Tensor]]:
    """From whole layers of the state dict of `scorer` to the tensors that a transformers folder has for them."""
    skeleton, names = _skeleton(scorer)
    return lambda weights: revert_weight_conversion(skeleton, {names[name]: weights[name] for name in weights})


def add_unused(folder: Path, scorer: Scorer) -> None:
    """Add the base's tensors that were never run to the weights in `folder`."""
    if isinstance(scorer, Actor) and (unused := origin.of(scorer.model).unused):
        path, staged = folder / "model.safetensors", folder / "model.partial"
        save_file(load_file(path) | {name: unused[name].clone() for name in unused}, staged, {"format": "pt"})
        staged.replace(path)


def write_rest(folder: Path, scorer: Scorer, tokenizer: PreTrainedTokenizerBase | None, dtype: ExportDtype) -> None:
    """Write all of a model but its weights. What training did not change is as the base had it."""
    skeleton, files = _skeleton(scorer)[0], origin.of(scorer.model).files
    config, kind = skeleton.config, type(skeleton)
    config.architectures = [kind.__name__]
    if isinstance(scorer, ValueModel) and families.is_remote_code(kind):
        config.auto_map = {"AutoModel": f"{kind.__module__.rpartition('.')[2]}.{kind.__name__}"} | config.auto_map
    tokenizer = _write_tokenizer_and_stops(folder, scorer, tokenizer)
    if isinstance(scorer, RewardModel) and hasattr(skeleton, "score"):
        _set_pad_id(config, tokenizer, scorer)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    entries = _config_json(config, files.get("config.json"), str(_DTYPES[dtype]).removeprefix("torch."))
    origin.write_json(folder / "config.json", entries)


def write_adapter(
    folder: Path,
    scorer: Scorer,
    weights: dict[str, Tensor],
    tokenizer: PreTrainedTokenizerBase | None,
    dtype: ExportDtype,
) -> None:
    """Write what trains in `scorer`, taken from the state dict `weights`."""
    skeleton, names = _skeleton(scorer)
    trained = {name for name, parameter in scorer.named_parameters(remove_duplicate=False) if parameter.requires_grad}
    layers = {name: layer for name, layer in lora.adapters(scorer).items() if layer.lora_A.requires_grad}
    weights = _rounded(weights, dtype, skeleton)
    folder.mkdir(exist_ok=True)
    task = (
        "CAUSAL_LM" if isinstance(scorer, Actor) else "SEQ_CLS" if hasattr(skeleton, "score") else "FEATURE_EXTRACTION"
    )
    options: dict[str, Any] = {"task_type": task} | adapter.write_record(folder, scorer.model)
    if rows := token_rows_of(scorer):
        owners = {names[f"{name}.lora_rows"].partition(f".{TOKEN_ADAPTER}.")[0]: rows[name] for name in rows}
        options["trainable_token_indices"] = {name: layer.tokens for name, layer in owners.items()}
    adapter.write(
        folder,
        {names[name]: weights[name] for name in names if name in weights},
        {names[name] for name in trained if name in names},
        {names[f"{name}.lora_A"].removesuffix(".lora_A"): layer for name, layer in layers.items()},
        options=options,
    )
    _write_head(folder, weights, names)
    _write_tokenizer_and_stops(folder, scorer, tokenizer)
    if isinstance(scorer, RewardModel):
        score_heads.write_statistics(folder, scorer.model.config)


def generation_settings(model: PreTrainedModel) -> dict[str, Any]:
    """The content of its generation_config.json. transformers would refuse to save much of what it loads."""
    settings = json.loads(model.generation_config.to_json_string(use_diff=True))
    settings.pop("_from_model_config", None)  # or the config's EOS would take the place of the stop tokens
    return settings


def read_model(folder: Path, scorer: Scorer) -> tuple[dict[str, Tensor], PreTrainedModel]:
    """A state dict for `scorer` from a model or adapter folder, and the transformers model that it is from.

    A merged model holds what its adapters did, so those of `scorer` start again from zero.
    """
    actor = isinstance(scorer, Actor)
    model, head = (loading.load_language_model(folder), None) if actor else loading.load_body_and_head(folder)
    parts = nn.ModuleDict({"model": model} | ({} if head is None else {"value_head": head}))
    state, saved = parts.state_dict(), lora.adapters(parts)
    for name, layer in lora.adapters(scorer).items():
        if name not in saved:
            state[f"{name}.lora_A"], state[f"{name}.lora_B"] = layer.new_matrices()
        elif saved[name].scaling != layer.scaling:
            raise CoachError(
                f"the adapter in {folder} has rank {saved[name].r} and alpha {saved[name].lora_alpha}, and this "
                f"model {layer.r} and {layer.lora_alpha}: build the model with those, or with `from_pretrained`"
            )
    for name, rows in token_rows_of(scorer).items():
        state.setdefault(f"{name}.lora_rows", state[f"{name.removesuffix(TOKEN_ADAPTER)}weight"][rows.tokens])
    score_heads.set_statistics(scorer.model.config, score_heads.statistics_of(model.config))
    return state, model


def _skeleton(scorer: Scorer) -> tuple[PreTrainedModel, dict[str, str]]:
    """The transformers model, without weights, that `scorer` is saved as, and its names for the scorer's tensors."""
    config = deepcopy(scorer.model.config)
    if not isinstance(scorer, RewardModel):  # a critic may have started from one
        score_heads.set_statistics(config, None)
    kind, prefix, names = type(scorer.model), "", dict[str, str]()
    if isinstance(scorer, ValueModel):
        if type(scorer.value_head) is not nn.Linear:
            raise CoachError("only a linear value head can be saved as a folder: give a path that ends in .pt")
        config.num_labels = 1
        config.problem_type = "regression"  # or transformers' pipeline would give the score's sigmoid
        config.scores_after_eos = True
        fits_classifier = scorer.value_head.bias is None and not families.is_remote_code(kind)
        if fits_classifier and (classifier := families.score_classifier(config)):
            kind, prefix, names = classifier, f"{classifier.base_model_prefix}.", {"value_head.weight": "score.weight"}
    with torch.device("meta"), loading.quietly():
        skeleton = kind(config)
    if isinstance(scorer, Actor):
        skeleton.generation_config = GenerationConfig()  # the real one is written with the tokenizer
    return skeleton, names | {f"model.{name}": prefix + name for name in scorer.model.state_dict()}


def _rounded(weights: dict[str, Tensor], dtype: ExportDtype, skeleton: PreTrainedModel) -> dict[str, Tensor]:
    """`weights` in `dtype`, but for those that the family keeps in fp32. Tied ones stay one tensor."""
    if dtype == "fp32":
        return weights
    exact, copies = tuple(skeleton._keep_in_fp32_modules_strict or ()), dict[Tensor, Tensor]()
    for name, weight in weights.items():
        if weight.is_floating_point() and weight not in copies and not any(part in name for part in exact):
            copies[weight] = weight.to(_DTYPES[dtype])
            if copies[weight].isinf().sum() > weight.isinf().sum():
                raise CoachError(f"{name} has values that are too large for {dtype}: set export_dtype to bf16 or fp32")
    return {name: copies.get(weight, weight) for name, weight in weights.items()}


def _write_head(folder: Path, weights: dict[str, Tensor], names: dict[str, str]) -> None:
    if head := {name.removeprefix("value_head."): weights[name] for name in weights if name not in names}:
        save_file(head, folder / HEAD_FILE)


def _write_tokenizer_and_stops(
    folder: Path, scorer: Scorer, tokenizer: PreTrainedTokenizerBase | None
) -> PreTrainedTokenizerBase | None:
    """Write how text goes into the model, and where a reply ends. Returns the tokenizer as it was written."""
    if isinstance(scorer, Actor):
        origin.write_json(folder / "generation_config.json", generation_settings(scorer.model))
    fast = hasattr(tokenizer, "backend_tokenizer")
    if isinstance(scorer, RewardModel) and fast and families.score_classifier(scorer.model.config):
        tokenizer = tokenizer_files.for_reward_export(tokenizer)
    if tokenizer is not None:
        tokenizer_files.write(tokenizer, folder)
    return tokenizer


def _set_pad_id(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase | None, scorer: Scorer) -> None:
    """transformers' classifier skips this id at the end of a row, so it must be the tokenizer's, and no stop token."""
    text = config.get_text_config()
    pad = getattr(tokenizer, "pad_token_id", getattr(text, "pad_token_id", None))
    usable = pad is not None and pad < scorer.vocab_size and (tokenizer or pad not in families.stop_ids(scorer.model))
    text.pad_token_id = pad if usable else None


def _config_json(config: PreTrainedConfig, written: bytes | None, dtype: str) -> dict[str, Any]:
    """The entries of `config`, for weights of `dtype`. `written` is the file that it was once loaded from.

    They keep the base's form, which older releases of transformers read too. transformers 5 moves entries such as
    `rope_theta`, and release 4 silently takes its defaults for them.
    """
    entries = json.loads(config.to_json_string())
    if written and (base := json.loads(written)).get("model_type") == config.model_type:
        updated = _with_changes(base, _all_entries(_parse_config(config, base)), _all_entries(config))
        updated.pop("num_labels", None)  # id2label says it
        if config.num_labels != 2:
            updated |= {name: entries[name] for name in ("id2label", "label2id")}
        # A setting that the base has in an older form would override a change to its newer one.
        if origin.result_settings(_parse_config(config, updated)) == origin.result_settings(config):
            entries = updated
    return _portable(entries | _older_rope(entries) | {"dtype": dtype}, dtype)


def _parse_config(like: PreTrainedConfig, entries: dict[str, Any]) -> PreTrainedConfig:
    return type(like).from_dict(deepcopy(entries))


def _all_entries(config: PreTrainedConfig) -> dict[str, Any]:
    return json.loads(config.to_json_string(use_diff=False))


def _with_changes(written: Mapping[str, Any], loaded: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, Any]:
    """`written`, with what has changed between `loaded` and `now`."""
    result = {name: value for name, value in written.items() if name in now or name not in loaded}
    for name, value in now.items():
        if name not in loaded or loaded[name] != value:
            part = name.endswith("_config") and all(isinstance(side.get(name), dict) for side in (written, loaded, now))
            result[name] = _with_changes(written[name], loaded[name], value) if part else value
    return result


def _portable(entries: Mapping[str, Any], dtype: str) -> dict[str, Any]:
    result = {
        name: _portable(value, dtype) if name.endswith("_config") and isinstance(value, dict) else value
        for name, value in entries.items()
        if name not in _DROPPED_ENTRIES
    }
    return result | {name: dtype for name in ("dtype", "torch_dtype") if name in result}


def _older_rope(entries: Mapping[str, Any]) -> dict[str, Any]:
    """What release 4 reads, for a base that release 5 wrote."""
    if "rope_theta" not in (rope := entries.get("rope_parameters") or {}):
        return {}
    older = {name: rope[name] for name in ("rope_theta", "partial_rotary_factor") if name in rope}
    scaled = rope.get("rope_type", "default") != "default"
    return older | ({"rope_scaling": {name: rope[name] for name in rope if name not in older}} if scaled else {})


def describe(scorer: Scorer) -> dict[str, Any]:
    """A model as JSON data, from which `rebuild` makes it again without the run that wrote its checkpoint.

    The first release wrote only the first six entries.
    """
    model, base, layers = scorer.model, origin.of(scorer.model), lora.adapters(scorer.model)
    description: dict[str, Any] = {
        "kind": scorer.kind,
        "base": base.name,
        "config": model.config.to_json_string(),
        "stop_ids": sorted(families.stop_ids(model)),
        "trains_all": all(parameter.requires_grad for parameter in scorer.parameters()),
        "lora": {},
        "base_weights": base.weights,
        "base_settings": origin.result_settings(model.config),
        "base_files": {name: content.decode(errors="surrogateescape") for name, content in base.files.items()},
        "unused_tensors": sorted(base.unused),
        "token_rows": {name: rows.tokens for name, rows in token_rows_of(model).items()},
        "generation": generation_settings(model) if isinstance(scorer, Actor) else None,
    }
    if first := next(iter(layers.values()), None):
        targets = list(map(lora.target_of, layers))
        description["lora"] = {"lora_rank": first.r, "lora_alpha": first.lora_alpha, "lora_targets": targets}
    return description


@torch.no_grad()
def rebuild(description: Mapping[str, Any], weights: Mapping[str, Tensor], base: str) -> Scorer:
    """The described model with `weights`, and with those of the model `base` for what did not train."""
    actor = description["kind"] == "actor"
    model = _without_weights(description, base) if description["trains_all"] else _from_base(description, base)
    if description["lora"]:
        lora.add_lora(model, LoraConfig(**description["lora"]))
    for name, ids in description.get("token_rows", {}).items():
        add_token_rows(model, ids, [model.get_submodule(name.rpartition(".")[0])])
    if actor:
        if description.get("generation"):
            with loading.quietly():
                model.generation_config = GenerationConfig.from_dict(dict(description["generation"]))
        else:
            model.generation_config.eos_token_id = description["stop_ids"] or None
        scorer: Scorer = Actor(model, lora_train_tokens=[])
    else:
        head = nn.Linear(families.hidden_width(model.config), 1, bias="value_head.bias" in weights)
        scorer = (Critic if description["kind"] == "critic" else RewardModel)(model, head)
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


def _from_base(description: Mapping[str, Any], base: str) -> PreTrainedModel:
    actor, settings = description["kind"] == "actor", json.loads(description["config"])
    model = loading.load_language_model(base) if actor else loading.load_body_and_head(base)[0]
    origin.of(model)  # before an adapter's added tokens change its weights
    size = (settings.get("text_config") or settings).get("vocab_size") or model.config.get_text_config().vocab_size
    adapter.reshape_embeddings(model, size, tied=settings.get("tie_word_embeddings", True))
    return model


def _without_weights(description: Mapping[str, Any], base: str) -> PreTrainedModel:
    """The described architecture. The base may be gone by now, and is read only for what the checkpoint lacks."""
    files = {name: text.encode(errors="surrogateescape") for name, text in description.get("base_files", {}).items()}
    with TemporaryDirectory() as folder:
        for name in (name for name in files if name.endswith(".py")):
            Path(folder, Path(name).name).write_bytes(files[name])
        Path(folder, "config.json").write_text(description["config"], encoding="utf-8")
        config = loading.load_config(folder)
        model = loading.from_config(config, language_model=description["kind"] == "actor")
    record = origin.Origin(files=files)
    if "base_files" not in description and base and origin.find_file(base, "config.json"):
        record = replace(origin.read(base, config), name="")
        if model.can_generate():
            loading.read_generation_config(model, base)
    if wanted := description.get("unused_tensors") if description["kind"] == "actor" else None:
        saved = origin.read_tensors(base)
        record = replace(record, unused={name: saved[name] for name in wanted if name in saved})
        outcome = "and that this export lacks, since the base is gone (name it with --base)"
        loading.report_unused(model, set(wanted) - saved.keys(), outcome)
    origin.assign(model, record)
    return model
