"""Writes coach/__init__.pyi, from which editors know the keywords of `coach.train`: python -m tests.jobs.keywords"""

import re
import subprocess
import sys
from dataclasses import fields
from pathlib import Path
from typing import get_args, get_origin

from coach.algorithms import OnlineAlgorithm
from coach.jobs.settings import command_settings, load_algorithm
from coach.registry import ALGORITHMS

STUB = Path(__file__).parents[2] / "coach" / "__init__.pyi"

_HEAD = """# Generated from the settings by `python -m tests.jobs.keywords`.

from collections.abc import Callable, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, TypedDict, Unpack, overload

from torch.nn import Module
from transformers import PreTrainedTokenizerBase

from coach.algorithms import Algorithm
from coach.callbacks import Callback
from coach.data.inputs import Data
from coach.errors import CoachError, exit_on_error
from coach.jobs.api import Run
from coach.sampling import Sampler

__all__ = ["CoachError", "Run", "exit_on_error", "train"]

_Path: TypeAlias = str | PathLike[str]
_Code: TypeAlias = str | Callable[..., Any]
"""
_OBJECTS = {
    "tokenizer": "PreTrainedTokenizerBase | _Path | None",
    "callbacks": "Callback | Sequence[Callback]",
    "sampler": 'Sampler | Literal["coach", "vllm"] | None',
}
_SPECIAL = {"reward": "_Code | _Path | Sequence[_Code | _Path] | None", "env": "_Code | None"}
_SPECIAL |= dict.fromkeys(("advantage", "policy_loss"), "_Code")
_SPECIAL |= dict.fromkeys(("output", "resume_from", "base", "chat_template", "prompt_file"), "_Path | None")


def _text(kind):
    if get_origin(kind) is list:
        return f"{(item := _text(get_args(kind)[0]))} | Sequence[{item}]"
    text = re.sub(r"Optional\[(.*)\]", r"\1 | None", str(kind).replace("typing.", ""))
    text = re.sub(r"^Union\[(.*), (\w+)\]$", r"\1 | \2", text)
    return kind.__name__ if isinstance(kind, type) else text


def _keywords(algorithm):
    special = _SPECIAL | dict.fromkeys(("data", "eval_data", *algorithm.extra_data), "Data | None")
    special |= {"pretrain": "_Path | Module"} | dict.fromkeys(list(algorithm.models)[1:], "_Path | Module | None")
    settings = fields(command_settings(algorithm))
    special |= _OBJECTS
    return _OBJECTS | {field.name: special.get(field.name) or _text(field.type) for field in settings}


def _typed_dict(name, bases, keywords):
    lines = [f"    {keyword}: {kind}" for keyword, kind in keywords.items()] or ["    ..."]
    return "\n".join([f"class {name}({bases}, total=False):", *lines])


def stub():
    algorithms = {name: load_algorithm(name) for name in ALGORITHMS}
    keywords = {name: _keywords(algorithm) for name, algorithm in algorithms.items()}
    online = [name for name, algorithm in algorithms.items() if issubclass(algorithm, OnlineAlgorithm)]

    def shared(names, beyond=()):
        return {k: v for k, v in keywords[names[0]].items() if k not in beyond and all(k in keywords[n] for n in names)}

    common = shared(list(algorithms))
    in_online = shared(online, common)
    parts = [_HEAD, _typed_dict("_Common", "TypedDict", common), _typed_dict("_Online", "_Common", in_online)]
    classes = {name: f"_{algorithm.__name__}" for name, algorithm in algorithms.items()}
    for name in algorithms:
        base, inherited = ("_Online", common | in_online) if name in online else ("_Common", common)
        parts.append(_typed_dict(classes[name], base, shared([name], inherited)))
    parts.append(_typed_dict("_Any", ", ".join(classes.values()), {}))
    signatures = [(f'Literal["{name}"]', f"Unpack[{classes[name]}]") for name in algorithms]
    for first, rest in [*signatures, ("str", "Unpack[_Any]"), ("type[Algorithm[Any]]", "Any")]:
        parts.append(f"@overload\ndef train(algorithm: {first}, /, **keywords: {rest}) -> Run: ...")
    ruff = [sys.executable, "-m", "ruff", "format", "--stdin-filename", str(STUB)]
    return subprocess.run(ruff, input="\n".join(parts), capture_output=True, text=True, check=True).stdout


if __name__ == "__main__":
    STUB.write_text(stub())
