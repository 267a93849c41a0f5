"""`coach.train`: the commands' way to a run, from Python."""

import gc
import os
import re
import tempfile
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import MISSING, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel, PreTrainedTokenizerBase

from coach.algorithms import Algorithm
from coach.callbacks import Callback
from coach.config.base import suggestion
from coach.config.parsing import typed_settings
from coach.config.strategy import with_memory_advice
from coach.data.files import format_of
from coach.errors import CoachError
from coach.jobs.job import Job, Objects
from coach.jobs.loaded import LoadedModels, remember_result
from coach.jobs.settings import TrainCommand, command_settings, load_algorithm, name_of
from coach.models import families, loading
from coach.runs import files
from coach.runs.command import running
from coach.trainers import export_model

_PATH = re.compile(r"(?=.*[a-zA-Z])[\w.~-]*(/[\w.*-]+)+/?")

_OBJECT = "__main__.py:{}"
"""What config.yaml has for an object. A resume compares the object itself."""


@dataclass(frozen=True)
class Run:
    """What `coach.train` has left."""

    _output: Path | None
    _trust_remote_code: bool = False
    _export: str = "model"

    @property
    def output(self) -> Path:
        """The run folder."""
        if self._output is None:
            raise CoachError("a dry run trains nothing, so it has no output, metrics or model")
        return self._output

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of metrics.jsonl."""
        return list(files.read_rows(self.output / files.METRICS))

    @cached_property
    def model(self) -> PreTrainedModel:
        """The trained model, with LoRA merged. It is read from the run folder at its first use."""
        with tempfile.TemporaryDirectory() as merged:
            if (source := self._folder).name == "adapter":
                export_model(source, source := Path(merged), trust_remote_code=self._trust_remote_code)
            config = loading.load_config(source, trust_remote_code=self._trust_remote_code)
            scores = loading.only_scores(source)
            auto = AutoModelForSequenceClassification if scores else families.auto_class(config, language_model=True)
            model = auto.from_pretrained(source, trust_remote_code=self._trust_remote_code)
        remember_result(model, self._folder)
        return model

    @cached_property
    def tokenizer(self) -> PreTrainedTokenizerBase:
        """The one that was exported with the model, with the chat template that it was trained on."""
        return loading.load_tokenizer(self._folder, trust_remote_code=self._trust_remote_code)

    @property
    def _folder(self) -> Path:
        return self.output / self._export

    def __repr__(self) -> str:
        return f"<Run in {self._output}>" if self._output else "<Dry run>"


def train(algorithm: str | type[Algorithm[Any]], /, **keywords: Any) -> Run:
    """Train with a built-in algorithm such as "sft" or "grpo", or with one of your own. The keywords are its flags.

    Models may also be loaded transformers or PEFT models, and then `tokenizer` may be needed. `data` may be a list, a
    `Dataset` or a DataFrame, `reward` a function or a list, and `env` a factory. `callbacks` and `sampler` take
    objects. Calling it again with the same `output` resumes the run.
    """
    algorithm_class = load_algorithm(algorithm)
    settings_class = command_settings(algorithm_class)
    tokenizer, callbacks = (keywords.pop(name, None) for name in ("tokenizer", "callbacks"))
    sampler = None if isinstance(keywords.get("sampler"), str) else keywords.pop("sampler", None)
    for name in keywords.keys() - (known := settings_class.__dataclass_fields__).keys():
        advice = suggestion(name, [*known, "tokenizer", "callbacks", "sampler"])
        raise CoachError(f"unknown setting {name!r}{advice or ': the keywords are the flags of the command'}")
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = loading.load_tokenizer(
            os.fspath(tokenizer), trust_remote_code=bool(keywords.get("trust_remote_code"))
        )
    callbacks = [callbacks] if isinstance(callbacks, Callback) else list(callbacks or ())
    # A script's own command would start a new run if it names no output.
    resuming = nullcontext() if keywords.get("output") else running(None)
    with LoadedModels(name_of(algorithm_class), keywords, tokenizer) as loaded, resuming, _freeing_memory():
        settings, objects = _settings_and_objects(settings_class, loaded.by_name(algorithm_class), algorithm_class)
        with with_memory_advice(settings):
            job = Job(algorithm_class, settings, Objects(objects, loaded.tokenizer, callbacks, sampler))
            for line in job.dry_run_report:
                print(line)
            if settings.dry_run:
                return Run(None)
            output = job.run().absolute()
    return Run(output, settings.trust_remote_code, "adapter" if settings.adapter_only else "model")


def _settings_and_objects(
    settings_class: type[TrainCommand], keywords: Mapping[str, Any], algorithm: type[Algorithm[Any]]
) -> tuple[TrainCommand, dict[str, Any]]:
    """The settings, checked as flags are, and the objects that have only a placeholder in them."""
    fields, data_settings = settings_class.__dataclass_fields__, ("data", "eval_data", *algorithm.extra_data)
    flags, verbatim, objects = dict[str, Any](), dict[str, Any](), dict[str, Any]()
    for name, value in keywords.items():
        if value is None and type(None) not in get_args(fields[name].type) and name in (*data_settings, "reward"):
            continue
        if name in data_settings and not _names_sources(value):
            objects[name], flags[name] = value, _OBJECT.format(name)
        elif name == "reward":
            rewards = value if isinstance(value, list | tuple) else [value]
            objects[name] = [os.fspath(reward) if isinstance(reward, os.PathLike) else reward for reward in rewards]
            flags[name] = list(map(_placeholder, objects[name]))
        elif name == "env" and callable(value):
            objects[name], flags[name] = value, _placeholder(value)
        elif (callable(value) and fields[name].type is str) or (
            isinstance(value, dict) and "Any" in str(fields[name].type)
        ):
            verbatim[name] = value  # a function, or the arguments of a user's code
        else:
            value = value.tolist() if hasattr(value, "tolist") else value
            flags[name] = list(value) if isinstance(value, tuple | range | set) else value
    values = typed_settings(settings_class, flags) | verbatim
    if missing := [name for name, value in values.items() if value is MISSING]:
        raise CoachError(f"coach.train needs {' and '.join(f'{name}=' for name in reversed(missing))}")
    return settings_class(**values), objects


def _placeholder(code: Any) -> str:
    name = getattr(code, "__name__", None) or getattr(code, "name", type(code).__name__)
    return code if isinstance(code, str) else _OBJECT.format(name)


def _names_sources(data: Any) -> bool:
    """Whether `data` is what the flag takes. A list of strings is texts, unless they look like files or hub names."""
    if isinstance(data, str | os.PathLike):
        return True
    if not (isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data)):
        return False
    names = [re.sub(r"(@[\w.-]+)?(#\S+)?(:[\d./]+)?$", "", os.fspath(item)) for item in data]
    return all(os.path.exists(name) or _PATH.fullmatch(name) or format_of(Path(name)) for name in names)  # noqa: PTH110


@contextmanager
def _freeing_memory() -> Iterator[None]:
    """A notebook goes on after the run, and keeps the traceback of an interruption, which refers to the models."""
    try:
        yield
    except KeyboardInterrupt as interruption:
        traceback.clear_frames(interruption.__traceback__)
        raise
    finally:
        gc.collect()
        torch.cuda.empty_cache()
