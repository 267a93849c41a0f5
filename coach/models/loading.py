"""Reading models, their heads and their tokenizers from hub names and folders, and refusing what would be misread."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import logging as transformers_logging

from coach.config.model import loading_from, source_of
from coach.downloads import downloading
from coach.errors import CoachError
from coach.keys import derive_key
from coach.models import adapter, families, origin, quantize, score_heads, stored, tokenizer_files
from coach.models.score_heads import is_classifier as is_classifier

log = logging.getLogger(__name__)

_LANGUAGE_HEADS = ("lm_head.", "embed_out.", "cls.", "pooler.")
"""The prefixes of the tensors that a scalar head replaces."""

_COMPUTED = re.compile(r"(inv_freq|position_ids|_cached|masked_bias|causal_mask|(attn|attention)\.bias)$")
"""Tables and masks that earlier releases of transformers saved with the weights."""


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
        base = adapter.base_of(name)
        config = _load(AutoConfig, base or name)
        score_heads.correct_labels(base or name, config)
    if base and (size := adapter.vocabulary_size(Path(name))):
        config.get_text_config().vocab_size = size
    return config


def load_tokenizer(
    name: str | Path, *, revision: str | None = None, base: str | Path | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    """The tokenizer of a hub model or a folder. An adapter without one has its base's."""
    with loading_from(name, revision=revision, base=base, trust_remote_code=trust_remote_code):
        has_tokenizer = adapter.is_adapter(name) and (Path(name) / tokenizer_files.CONFIG_FILE).exists()
        place = name if has_tokenizer else adapter.base_of(name) or name
        tokenizer = _load(AutoTokenizer, place)
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one without the files
            raise CoachError(f"{name} has no tokenizer: save one into it with `tokenizer.save_pretrained`")
        tokenizer_files.remember(tokenizer, origin.pinned(place))
    tokenizer_files.undo_reward_export(tokenizer)
    return tokenizer


def load_language_model(name: str | Path, from_scratch: bool = False, check_base: bool = True) -> PreTrainedModel:
    """A causal language model in fp32. An adapter comes with its base, ready to train on."""
    if from_scratch:
        return _random_model(name, language_model=True)
    if base := adapter.base_of(name):
        model = load_language_model(base)
        if check_base:
            adapter.check_base(Path(name), model)
        adapter.attach(model, Path(name), adapter.read_weights(Path(name)))
        read_generation_config(model, name)
        return model
    config = load_config(name)
    model, unused = _load_weights(families.auto_class(config, language_model=True), name)
    # A head would be stale after training, and quantised tensors would lack the config that explains them.
    heads = tuple(head.partition(".")[0] + "." for head in score_heads.scalar_heads(unused))
    kept = {key: unused[key] for key in unused if not key.startswith((*heads, "score.", "classifier."))}
    kept = {} if quantize.quantization_of(config) else kept
    report_unused(model, unused.keys() - kept.keys(), "and that exports leave out")
    report_unused(model, [key for key in kept if "mtp" not in key], "and that exports keep as they are")
    origin.assign(model, replace(origin.of(model), unused=kept))
    return model


def load_body_and_head(
    name: str | Path, from_scratch: bool = False, check_base: bool = True
) -> tuple[PreTrainedModel, nn.Linear | None]:
    """A model's body in fp32, and its scalar head if it has one."""
    if from_scratch:
        return _random_model(name, language_model=False), None
    if base := adapter.base_of(name):
        body, head = load_body_and_head(base)
        if check_base:
            adapter.check_base(Path(name), body)
        weights, prefix, unused = adapter.read_weights(Path(name)), f"{body.base_model_prefix}.", {}
        if any(key.startswith(prefix) for key in weights):  # the adapter of a whole model
            unused = {key: value for key, value in weights.items() if not key.startswith(prefix)}
            weights = {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}
        if any(".lora_" in key and not key.startswith(_LANGUAGE_HEADS) for key in unused):
            raise adapter.unsupported(Path(name), "LoRA on its head")
        adapter.attach(body, Path(name), weights)
        score_heads.read_statistics(Path(name), body.config)
    else:
        auto = families.auto_class(load_config(name), language_model=False)
        model, unused = _load_weights(auto, name, only_body=True)
        body, head = families.body_of(model), None
    beside = score_heads.read_head_file(name)
    if (saved_head := score_heads.find_head(name, body.config, beside or unused)) is not None:
        head = saved_head
        if base and (Path(name) / adapter.RECORD_FILE).exists():
            body.config.scores_after_eos = True
    used = () if beside else tuple(score_heads.scalar_heads(unused))
    left_over = [key for key in unused if not key.startswith((*used, *_LANGUAGE_HEADS))]
    report_unused(body, left_over, "and that exports leave out")
    return body, head


def has_head(name: str | Path) -> bool:
    """Whether a hub model, a folder or an adapter has a head that gives scores."""
    if base := adapter.base_of(name):
        tensors = adapter.read_weights(Path(name)) | score_heads.read_head_file(name)
        return bool(score_heads.scalar_heads(tensors)) or has_head(base)
    if is_classifier(load_config(name)) or score_heads.read_head_file(name):
        return True
    return bool(score_heads.scalar_heads(origin.read_tensors(name)))


def only_scores(name: str | Path) -> bool:
    """Whether `name` is a reward model or a classifier. A policy from TRL's PPO has a value head and still writes."""
    if not has_head(name):
        return False
    tensors = adapter.read_weights(Path(name)) if adapter.is_adapter(name) else origin.read_tensors(name)
    return not any(head.startswith("v_head.") for head in score_heads.scalar_heads(tensors))


def load_weights(auto: Any, name: str | Path) -> PreTrainedModel:
    """Load through the transformers class `auto`, refusing files that leave some weight random or wrong."""
    model, unused = _load_weights(auto, name)
    report_unused(model, unused, "so its scores may not be the intended ones")
    return model


def from_config(config: PreTrainedConfig, language_model: bool) -> PreTrainedModel:
    """A language model, or else a body without a head, with random weights in fp32."""
    auto = families.auto_class(config, language_model)
    quantize.set_quantization(config, None)
    with _explaining_errors(config.name_or_path):
        trusted = source_of(config.name_or_path).trust_remote_code
        model = auto.from_config(config, dtype=torch.float32, trust_remote_code=trusted)
    return model if language_model else families.body_of(model)


def _load_weights(auto: Any, name: str | Path, only_body: bool = False) -> tuple[PreTrainedModel, dict[str, Tensor]]:
    """The model, and the tensors of its files that it has no place for."""
    config = load_config(name)
    quantize.check_quantization(name, config, {})  # before the download
    quantize.check_quantization(name, config, saved := origin.read_tensors(name))
    if quantization := quantize.quantization_of(config):  # transformers would keep them packed on a capable GPU
        quantize.set_quantization(config, quantization | {"dequantize": True})
    options = {"dtype": torch.float32, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with stored.in_file_dtypes(saved.values()):
        model, report = _load(auto, name, config=config, **options)
    if getattr(model, "_hf_peft_config_loaded", False):
        raise CoachError(f"{name} has an adapter, which coach reads from a folder: download it, and give that")
    quantize.set_quantization(model.config, None)
    stored.mark(model)
    stored.to_fp32(model)
    dispensable = _LANGUAGE_HEADS if only_body else ("pooler.",)
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(dispensable)):
        raise CoachError(f"{name} lacks weights that a {type(model).__name__} needs: {', '.join(missing[:4])}")
    for key, shape, expected in sorted(report["mismatched_keys"]):
        raise CoachError(f"{key} of {name} has the shape {tuple(shape)}, but its config.json says {tuple(expected)}")
    origin.assign(model, origin.read(name, config))
    return model, _unused_tensors(name, model, saved, report["unexpected_keys"])


def _random_model(name: str | Path, language_model: bool) -> PreTrainedModel:
    """The architecture of `name`. Its weights depend on torch's seed, which a strategy sets, and on no earlier draw."""
    if adapter.is_adapter(name):
        raise CoachError(f"from_scratch draws new weights, so it has no use for the adapter {name}: name its base")
    config = load_config(name)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_key(torch.initial_seed(), "weights"))
        model = from_config(config, language_model)
    if model.can_generate():
        read_generation_config(model, name)
    # An adapter or a checkpoint must not name a base that has other weights.
    origin.assign(model, replace(origin.read(name, config), name=""))
    model.name_or_path = ""
    return model


def read_generation_config(model: PreTrainedModel, name: str | Path) -> None:
    """Give `model` the generation config of the model or adapter `name`, if it has one."""
    if path := origin.find_file(name, "generation_config.json"):
        with quietly():
            model.generation_config = GenerationConfig.from_dict(origin.read_json(path))


def _load(auto: Any, name: str | Path, **options: Any) -> Any:
    (place, revision), trusted = origin.locate(name), source_of(name).trust_remote_code
    with _explaining_errors(name), downloading(place, revision, auto.__name__):
        return auto.from_pretrained(place, revision=revision or "main", trust_remote_code=trusted, **options)


@contextmanager
def _explaining_errors(name: str | Path) -> Iterator[None]:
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


def _unused_tensors(
    name: str | Path, model: PreTrainedModel, tensors: Mapping[str, Tensor], unexpected: Collection[str]
) -> dict[str, Tensor]:
    """Those of the files' `tensors` that `model` did not take. `unexpected` are the ones that transformers reports.

    One that belongs inside a layer of the model shows that the config describes another model, and is refused.
    """
    prefix = f"{model.base_model_prefix}."
    modules = dict(model.named_modules()) | dict(model.base_model.named_modules())
    modules |= dict(model.base_model.named_modules(prefix=model.base_model_prefix))
    inside = {module for layer in families.layers_of(model) for module in layer.modules()}
    parts = set()
    for key in (key for key in unexpected if not _COMPUTED.search(key)):
        owner, part = _first_missing(key, modules)
        if (owner in inside and key.endswith(".weight")) or (owner is not None and families.is_linear(owner)):
            raise CoachError(
                f"{name} has the tensor {key}, for which a {type(model).__name__} with its config has no place, so it "
                "would compute something else. Correct its config.json, or if the model has code of its own, pass "
                "--trust_remote_code"
            )
        parts.add(f"{part}.")
    # transformers does not report what it is known to skip.
    skipped = [re.compile(pattern) for pattern in model._keys_to_ignore_on_load_unexpected or ()]
    taken = model.state_dict(keep_vars=True).keys()
    return {
        key: tensor
        for key, tensor in tensors.items()
        if f"{key}.".startswith(tuple(parts)) or any(pattern.search(key) for pattern in skipped)
        if not (_COMPUTED.search(key) or key in taken or prefix + key in taken)
    }


def report_unused(model: PreTrainedModel, keys: Collection[str], outcome: str) -> None:
    """Name trained tensors that the model runs without, and say what becomes of them."""
    if keys:
        names = ", ".join(sorted(keys)[:3]) + f" and {len(keys) - 3} more" * (len(keys) > 3)
        log.warning(
            "the files of this %s have tensors that it does not use, %s: %s", type(model).__name__, outcome, names
        )


def _first_missing(key: str, modules: Mapping[str, nn.Module]) -> tuple[nn.Module | None, str]:
    """The innermost module on the path of `key`, and the path up to the first name that it lacks."""
    names, owner = key.split("."), None
    for depth in range(1, len(names)):
        if (path := ".".join(names[:depth])) not in modules:
            return owner, path
        owner = modules[path]
    return owner, key
