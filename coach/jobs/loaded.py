"""Models that `coach.train` is given as objects. Each gets a name, so that the run is one that a command could start.

One that still equals the files that it was loaded from is named by those. Any other is copied into the run folder. The
object itself never changes, and a run that was interrupted finds its first reference again in any process.
"""

import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from coach.algorithms import Algorithm
from coach.config.strategy import StrategyConfig
from coach.errors import CoachError
from coach.jobs.job import is_result_of
from coach.models.loading import load_config, load_tokenizer
from coach.runs import files
from coach.runs.folder import INPUTS, RunFolder, new_run_folder
from coach.strategies.link import LEARNER
from coach.strategies.world import World, is_divided, launched_ranks, new_link

_UNIMPORTANT = ("_name_or_path", "transformers_version", "dtype", "use_cache", "architectures", "_from_model_config")

_results = WeakKeyDictionary[nn.Module, str]()
"""The digest that each `Run.model` had when it was read."""


def is_loaded_model(value: Any) -> bool:
    """Whether `value` is a transformers or a PEFT model."""
    return isinstance(value, PreTrainedModel) or (isinstance(value, nn.Module) and hasattr(value, "peft_config"))


def remember_result(model: PreTrainedModel, folder: Path) -> None:
    """Note that `model` is what a run exported into `folder`. That run accepts it even once it has trained further."""
    model.name_or_path = str(folder)
    _results[model] = _digest(model.state_dict(), _settings_of(model))


class LoadedModels:
    """Use it in a `with` block around the run. Copies that the run has not taken up are removed at its end."""

    def __init__(self, name: str, keywords: Mapping[str, Any], tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._name, self._keywords, self.tokenizer = name, dict(keywords), tokenizer
        self._written: list[Path] = []
        self._temporary: tempfile.TemporaryDirectory[str] | None = None

    def by_name(self, algorithm: type[Algorithm[Any]]) -> dict[str, Any]:
        """The keywords, with a name in place of each loaded model."""
        keywords = self._keywords
        for setting in (name for name in ("pretrain", *list(algorithm.models)[1:], "reward") if name in keywords):
            if isinstance(value := keywords[setting], list | tuple):
                keywords[setting] = [self._name_of(setting, item) if is_loaded_model(item) else item for item in value]
            elif is_loaded_model(value):
                keywords[setting] = self._name_of(setting, value)
            elif isinstance(value, nn.Module) and setting != "reward":
                raise CoachError(
                    f"{setting} takes a name, or a transformers or PEFT model, not a {type(value).__name__}"
                )
        return keywords

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._temporary:
            self._temporary.cleanup()
        elif self._written:
            output = Path(self._keywords["output"])
            stored = (output / "config.yaml").read_text(encoding="utf-8") if (output / "config.yaml").exists() else ""
            stored += "".join(
                config.read_text()
                for config in (output / INPUTS).glob("*/adapter_config.json")
                if config.parent.name in stored
            )
            for folder in (folder for folder in self._written if folder.name not in stored):
                shutil.rmtree(folder)
            with suppress(OSError):  # they are not empty
                (output / INPUTS).rmdir()
                output.rmdir()

    def _name_of(self, setting: str, model: Any) -> str:
        if getattr(model, "hf_quantizer", None) is not None:
            raise CoachError(f"the {setting} is quantised: give its name instead, and quantize='nf4' for QLoRA")
        tokenizer = self.tokenizer if setting == "pretrain" else None
        if tokenizer is None and model.name_or_path:
            with suppress(CoachError):
                tokenizer = self._tokenizer_beside(model)
        if tokenizer is None and setting == "pretrain":
            raise CoachError("the model has no tokenizer beside its files, or has been resized: give tokenizer=")
        if isinstance(model, PreTrainedModel) and not getattr(model, "peft_config", None):
            return self._name_of_weights(setting, model, model.state_dict(), tokenizer)
        if isinstance(model, PreTrainedModel) or len(model.active_adapters) != 1:
            raise CoachError(f"the {setting} must be a `PeftModel` with one active adapter, as `get_peft_model` gives")
        if model.active_peft_config.peft_type != "LORA":
            raise CoachError(
                f"the {setting} has an adapter of the type {model.active_peft_config.peft_type.value}: coach takes LoRA"
            )
        from peft.utils.save_and_load import get_base_model_state_dict  # whoever has such a model has PEFT

        if any(getattr(module, "merged", False) for module in model.modules()):
            raise CoachError(f"the {setting}'s adapter is merged: call `unmerge_adapter`, or `merge_and_unload`")
        base = self._name_of_weights(setting, model.get_base_model(), get_base_model_state_dict(model), tokenizer)
        active = model.active_adapters[0]

        def write(folder: Path) -> None:
            model.save_pretrained(folder, selected_adapters=[active], save_embedding_layers=False)
            for file in list((folder / active).glob("*")):  # PEFT puts any adapter but "default" into a folder
                file.rename(folder / file.name)
            config = json.loads((folder / "adapter_config.json").read_bytes()) | {"base_model_name_or_path": base}
            (folder / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")

        config = {
            name: sorted(value) if isinstance(value, set) else value
            for name, value in model.peft_config[active].to_dict().items()
        }
        return self._copy(f"{setting}-adapter", _digest(model.state_dict(), [config, base]), write)

    def _tokenizer_beside(self, model: PreTrainedModel) -> PreTrainedTokenizerBase | None:
        """That of the files which it came from, unless it has been given other tokens since."""
        stored = load_config(model.name_or_path, trust_remote_code=self._trusts)
        resized = stored.get_text_config().vocab_size != model.config.get_text_config().vocab_size
        return None if resized else load_tokenizer(model.name_or_path, trust_remote_code=self._trusts)

    def _name_of_weights(
        self,
        setting: str,
        model: PreTrainedModel,
        weights: dict[str, Tensor],
        tokenizer: PreTrainedTokenizerBase | None,
    ) -> str:
        source, digest = model.name_or_path, _digest(weights, _settings_of(model))
        is_own = _results.get(model) == digest and is_result_of(source, self._keywords.get("output"))
        if (is_own and setting == "pretrain") or self._equals_its_source(model, weights):
            return str(Path(source).absolute()) if Path(source).exists() else source

        def write(folder: Path) -> None:
            model.save_pretrained(folder, state_dict=dict(weights))
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)

        return self._copy(setting, digest, write)

    def _equals_its_source(self, model: PreTrainedModel, weights: dict[str, Tensor]) -> bool:
        if not model.name_or_path or Path(model.name_or_path, "adapter_config.json").exists():
            return False
        try:
            source = type(model).from_pretrained(model.name_or_path, local_files_only=True)
        except (OSError, ValueError, RuntimeError):  # its files are gone, or it was built from their config alone
            return False
        stored = source.state_dict()
        return (_settings_of(source), stored.keys()) == (_settings_of(model), weights.keys()) and all(
            weight.cpu().float().equal(stored[name].float()) for name, weight in weights.items()
        )

    def _copy(self, name: str, digest: str, write: Callable[[Path], None]) -> str:
        """The folder that `write` fills, named by its content. Rank 0 writes it, unless an earlier call has."""
        keywords = self._keywords
        if keywords.get("dry_run"):
            self._temporary = self._temporary or tempfile.TemporaryDirectory()
            write(folder := Path(self._temporary.name, f"{name}-{digest}"))
            return str(folder)
        timeout = keywords.get("timeout", StrategyConfig.timeout)
        world = (
            World.join(timeout, keywords.get("sampler_ranks", 0))
            if is_divided() or launched_ranks() > 1
            else World.alone()
        )
        if (link := new_link(timeout)) and link.sampler_rank is not None:
            [(keywords["output"], written)] = link.wait(LEARNER)
            return written
        keywords["output"] = os.fspath(keywords.get("output") or world.once(lambda: new_run_folder(self._name)))

        def write_once() -> str:
            RunFolder(keywords["output"]).check()
            if not (folder := Path(keywords["output"], INPUTS, f"{name}-{digest}").absolute()).exists():
                with files.writing(folder):
                    folder.parent.mkdir(parents=True, exist_ok=True)
                with files.replacing(folder) as staged:
                    write(staged)
                self._written.append(folder)
            return str(folder)

        written = world.once(write_once)
        if link and world.rank == 0:
            link.send_to_samplers((keywords["output"], written))
        return written

    @property
    def _trusts(self) -> bool:
        return bool(self._keywords.get("trust_remote_code"))


def _settings_of(model: PreTrainedModel) -> list[dict[str, Any]]:
    configs = filter(None, (model.config, getattr(model, "generation_config", None)))
    return [{name: value for name, value in config.to_dict().items() if name not in _UNIMPORTANT} for config in configs]


def _digest(weights: Mapping[str, Tensor], settings: Any) -> str:
    """It covers every byte, at the speed of a checksum."""
    sums = {
        name: zlib.crc32(weight.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        for name, weight in weights.items()
    }
    return hashlib.sha256(json.dumps([sums, settings], default=str).encode()).hexdigest()[:16]
