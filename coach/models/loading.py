"""Reading models, their heads and their tokenizers from hub names and folders."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.utils import logging as transformers_logging

from coach.config.model import loading_from, source_of
from coach.errors import CoachError
from coach.keys import derive_key
from coach.models import (
    adapter,
    bases,
    families,
    origin,
    reward_tokenizer,
    score_heads,
    source,
    statistics,
    stored,
    tensors,
    tokenizer_files,
)
from coach.models.score_heads import is_classifier as is_classifier

_LANGUAGE_HEADS = ("lm_head.", "embed_out.", "cls.", "pooler.")
"""What a scalar head is meant to replace."""


@contextmanager
def quietly() -> Iterator[None]:
    """Silence transformers' progress bars and loading reports. `load_weights` checks what they would say."""
    verbosity, bars = transformers_logging.get_verbosity(), transformers_logging.is_progress_bar_enabled()
    transformers_logging.set_verbosity_error()
    if bars:
        transformers_logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        if bars:
            transformers_logging.enable_progress_bar()


def load_config(name: str | Path, **options: Any) -> PreTrainedConfig:
    """The config of a model, or of an adapter's base. The keywords are those of `SourceConfig`."""
    with loading_from(name, **options):
        base = bases.base_of(name)
        config = _load(AutoConfig, base or name)
        score_heads.correct_labels(base or name, config)
    if base and (size := adapter.vocabulary_size(Path(name))):
        config.get_text_config().vocab_size = size
    return config


def load_tokenizer(
    name: str | Path, *, revision: str | None = None, base: str | Path | None = None, trust_remote_code: bool = False
) -> Any:
    """The tokenizer of a hub model or a folder. An adapter without one has its base's."""
    with loading_from(name, revision=revision, base=base, trust_remote_code=trust_remote_code):
        own = adapter.is_adapter(name) and (Path(name) / tokenizer_files.CONFIG_FILE).exists()
        place = name if own else bases.base_of(name) or name
        tokenizer = _load(AutoTokenizer, place)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one without the files
            raise CoachError(f"{name} has no tokenizer: save one into it with `tokenizer.save_pretrained`")
        tokenizer_files.remember(tokenizer, source.pinned(place))
    reward_tokenizer.restore(tokenizer)
    return tokenizer


def load_language_model(name: str | Path, from_scratch: bool = False, check_base: bool = True) -> PreTrainedModel:
    """A causal language model in fp32. An adapter comes with its base, ready to train on."""
    auto = families.language_model_class(config := load_config(name))
    if from_scratch:
        return _random_model(auto, name)
    if base := bases.base_of(name):
        model = load_language_model(base)
        if check_base:
            bases.check(Path(name), model)
        adapter.attach(model, Path(name), adapter.read_weights(Path(name)))
        read_generation_config(model, name)
        return model
    model, unused = _load_weights(auto, name)
    # A head would be stale after training, and quantised tensors would lack the config that explains them.
    heads = tuple(head.partition(".")[0] + "." for head in score_heads.scalar_heads(unused))
    kept = {key: unused[key] for key in unused if not key.startswith((*heads, "score.", "classifier."))}
    kept = {} if tensors.quantization_of(config) else kept
    tensors.report_unused(model, unused.keys() - kept.keys(), "and that exports leave out")
    tensors.report_unused(model, [key for key in kept if "mtp" not in key], "and that exports keep as they are")
    origin.assign(model, replace(origin.of(model), unused=kept))
    return model


def load_body_and_head(
    name: str | Path, from_scratch: bool = False, check_base: bool = True
) -> tuple[PreTrainedModel, nn.Linear | None]:
    """A model's body in fp32, and its scalar head if it has one."""
    auto = families.body_class(load_config(name))
    if from_scratch:
        return families.body_of(_random_model(auto, name)), None
    if base := bases.base_of(name):
        body, head = load_body_and_head(base)
        if check_base:
            bases.check(Path(name), body)
        weights, prefix, unused = adapter.read_weights(Path(name)), f"{body.base_model_prefix}.", {}
        if any(key.startswith(prefix) for key in weights):  # the adapter of a whole model
            unused = {key: value for key, value in weights.items() if not key.startswith(prefix)}
            weights = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        if any(".lora_" in key and not key.startswith(_LANGUAGE_HEADS) for key in unused):
            raise adapter.unsupported(Path(name), "LoRA on its head")
        adapter.attach(body, Path(name), weights)
        statistics.read_beside_adapter(Path(name), body.config)
    else:
        model, unused = _load_weights(auto, name, only_body=True)
        body, head = families.body_of(model), None
    beside = score_heads.read_file(name)
    if (own := score_heads.find(name, body.config, beside or unused)) is not None:
        head = own
        if base and (Path(name) / bases.RECORD_FILE).exists():
            body.config.scores_after_eos = True
    used = () if beside else tuple(score_heads.scalar_heads(unused))
    left = [key for key in unused if not key.startswith((*used, *_LANGUAGE_HEADS))]
    tensors.report_unused(body, left, "and that exports leave out")
    return body, head


def has_head(name: str | Path) -> bool:
    """Whether a hub model, a folder or an adapter has a head that gives scores."""
    if base := bases.base_of(name):
        own = adapter.read_weights(Path(name)) | score_heads.read_file(name)
        return bool(score_heads.scalar_heads(own)) or has_head(base)
    if is_classifier(load_config(name)) or score_heads.read_file(name):
        return True
    return bool(score_heads.scalar_heads(source.read_tensors(name)))


def only_scores(name: str | Path) -> bool:
    """Whether `name` is a reward model or a classifier. A policy from TRL's PPO has a value head and still writes."""
    if not has_head(name):
        return False
    own = adapter.read_weights(Path(name)) if adapter.is_adapter(name) else source.read_tensors(name)
    return not any(head.startswith("v_head.") for head in score_heads.scalar_heads(own))


def load_weights(auto: Any, name: str | Path) -> PreTrainedModel:
    """Load through the transformers class `auto`, refusing files that leave some weight random or wrong."""
    model, unused = _load_weights(auto, name)
    tensors.report_unused(model, unused, "so its scores may not be the intended ones")
    return model


def from_config(auto: Any, config: PreTrainedConfig) -> PreTrainedModel:
    """A model of random weights in fp32, through the transformers class `auto`."""
    tensors.set_quantization(config, None)
    with _reporting(config.name_or_path):
        trusted = source_of(config.name_or_path).trust_remote_code
        return auto.from_config(config, dtype=torch.float32, trust_remote_code=trusted)


def _load_weights(auto: Any, name: str | Path, only_body: bool = False) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The model, and the tensors of its files that it has no place for."""
    config = load_config(name)
    tensors.check_quantization(name, config, {})  # before the download
    tensors.check_quantization(name, config, saved := source.read_tensors(name))
    if quantization := tensors.quantization_of(config):  # transformers would keep them packed on a capable GPU
        tensors.set_quantization(config, quantization | {"dequantize": True})
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with stored.reading():
        model, report = _load(auto, name, config=config, **options)
    if getattr(model, "_hf_peft_config_loaded", False):
        raise CoachError(f"{name} has an adapter, which coach reads from a folder: download it, and give that")
    tensors.set_quantization(model.config, None)
    stored.mark(model)
    stored.to_fp32(model)
    dispensable = _LANGUAGE_HEADS if only_body else ("pooler.",)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(dispensable)):
        raise CoachError(f"{name} lacks weights that a {type(model).__name__} needs: {', '.join(missing[:4])}")
    for key, found, expected in sorted(report["mismatched_keys"]):
        raise CoachError(f"{key} of {name} has the shape {tuple(found)}, but its config.json says {tuple(expected)}")
    origin.assign(model, origin.read(name, config))
    return model, tensors.unused(name, model, saved, report["unexpected_keys"])


def _random_model(auto: Any, name: str | Path) -> PreTrainedModel:
    """The architecture of `name`. Its weights depend on torch's seed, which a strategy sets, and on no earlier draw."""
    if adapter.is_adapter(name):
        raise CoachError(f"from_scratch draws new weights, so it has no use for the adapter {name}: name its base")
    config = load_config(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_key(torch.initial_seed(), "weights"))
        model = from_config(auto, config)
    if model.can_generate():
        read_generation_config(model, name)
    # An adapter or a checkpoint must not name a base that has other weights.
    origin.assign(model, replace(origin.read(name, config), name=""))
    model.name_or_path = ""
    return model


def read_generation_config(model: PreTrainedModel, name: str | Path) -> None:
    """Give `model` that of the model or adapter `name`, if it has one."""
    if path := source.find(name, "generation_config.json"):
        with quietly():
            model.generation_config = GenerationConfig.from_dict(source.read_json(path))


def _load(auto: Any, name: str | Path, **options: Any) -> Any:
    (place, revision), trusted = source.locate(name), source_of(name).trust_remote_code
    with _reporting(name):
        return auto.from_pretrained(place, revision=revision or "main", trust_remote_code=trusted, **options)


@contextmanager
def _reporting(name: str | Path) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        if "trust_remote_code=True" in str(error):
            raise CoachError(
                f"{name} needs Python code of its own. Read that code, and pass --trust_remote_code to run it"
            ) from error
        if "model.safetensors" in cause and "named" in cause:
            raise CoachError(f"{name} has a config but no weights: pass --from_scratch to draw random ones") from error
        raise CoachError(f"cannot load the model {str(name)!r}; give a hub name or a model folder. {cause}") from error
