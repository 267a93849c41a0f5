"""Users' own code, named as `file.py:name`, and its arguments, which may hold a key and are never shown."""

import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

import numpy as np

from coach.errors import CoachError
from coach.keys import derive_key

T = TypeVar("T")

REFERENCE = re.compile(r"(?<!\$)\$\{([A-Za-z_]\w*)\}")
"""`${NAME}` in an argument stands for that environment variable, and `$${NAME}` for the text `${NAME}`."""

SHORTEST_SECRET = 6
"""Shorter texts are not redacted, since they would match inside other words."""

_labels: dict[str, str] = {}
"""What `redacted` writes for each value that a user's code was given in this process."""


def is_plugin(spec: str) -> bool:
    """Whether `spec` points into a Python file."""
    return spec.endswith(".py") or ".py:" in spec


def load_plugin(spec: str) -> Any:
    """The function or class that `file.py:name` names."""
    module, name = plugin_module(spec)
    if not callable(plugin := getattr(module, name, None)):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        file = spec.rpartition(":")[0]
        raise CoachError(f"{file} has no function or class {name!r}; it has {', '.join(defined) or 'none'}")
    return plugin


def load_function(
    setting: str, spec: str | Callable[..., Any], built_in: Mapping[str, Callable[..., Any]]
) -> Callable[..., Any]:
    """The function that a setting's value `spec` is or names: one of `built_in`, or `file.py:function`."""
    if callable(spec):
        return spec
    if spec not in built_in and not is_plugin(spec):
        choices = f"{'from ' * (len(built_in) > 1)}{', '.join(built_in)}"
        raise CoachError(f"unknown {setting} {spec!r}: choose {choices}, or give file.py:function")
    return built_in.get(spec) or load_plugin(spec)


def plugin_module(spec: str) -> tuple[ModuleType, str]:
    """The module and the name in `file.py:name`. A file runs once unless it changes, and can import its neighbours."""
    file, _, name = spec.rpartition(":")
    if not file.endswith(".py"):
        raise CoachError(f"{spec!r} must name a file and something in it, as in file.py:name")
    path = Path(os.path.expanduser(file))  # noqa: PTH111 (pathlib raises for an unknown user)
    try:
        source = path.read_bytes()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
        raise CoachError(f"{spec}: there is no file {file}") from None
    except OSError as error:
        raise CoachError(f"{spec}: cannot read {file}: {error.strerror}") from None
    return _run(path.resolve(), source), name


class WithArguments(functools.partial[Any]):
    """A `partial` whose keywords keep their references to environment variables until it is called."""

    setting: str

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        return self.func(*self.args, *args, **_resolved(self.keywords, self.setting) | keywords)


def with_arguments(function: Callable[..., Any], args: Mapping[str, Any], what: str, setting: str) -> WithArguments:
    """`function` with the keywords `args`, which come from `setting`.

    Refuses one that it does not take, and one that refers to a variable which is not set.
    """
    signature = inspect.signature(function)
    try:
        signature.bind_partial(**args)  # a misspelt argument is named before the one that it leaves missing
        signature.bind(**args)
    except TypeError as error:
        known = ", ".join(signature.parameters) or "no arguments"
        raise CoachError(f"{what} takes {known}, but {error}: check {setting}") from None
    _labels.update(labels_of(args, setting) | labels_of(_resolved(dict(args), setting), setting))
    bound = WithArguments(function, **args)
    bound.setting = setting
    return bound


def content_digest(value: Any) -> str | None:
    """For an array, a tensor, a DataFrame or a `Dataset`, whose text shows only a part of it. None for all else."""
    if hasattr(value, "_fingerprint"):
        return f"<rows {value._fingerprint}>"
    if isinstance(value, type) or not hasattr(value, "__array__"):
        return None
    array = np.asarray(value.detach().cpu().double() if hasattr(value, "detach") else value)
    content = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return f"<array {array.shape} {hashlib.sha256(content).hexdigest()[:16]}>"


def labels_of(args: Mapping[str, Any], setting: str) -> dict[str, str]:
    """A label such as `<env_args.url>` for each text in `args`, and for each part of one that may be a key."""
    labels: dict[str, str] = {}
    for name, value in args.items():
        texts = list(_texts(value))
        for text in texts + [
            os.environ.get(variable, "") for reference in texts for variable in REFERENCE.findall(reference)
        ]:
            passwords = re.findall(r"://[^/:@]*:([^/]+)@", text)
            words = re.split(r"[\s/:@?&=,;]" if "://" in text else r"[\s=,;]", text)
            tokens = [word for word in words if len(word) > 7 and not word.isalpha()]
            # An error often quotes a value with `repr`, which escapes it.
            parts = [text, repr(text)[1:-1], *passwords, *tokens]
            labels |= {part: f"<{setting}.{name}>" for part in parts if len(part) >= SHORTEST_SECRET}
    return labels


def redacted(content: T, labels: Mapping[str, str] | None = None) -> T:
    """A text or JSON data without the arguments that users' code was given in this process, nor those in `labels`."""
    if not (known := _labels | dict(labels or {})):
        return content
    pattern = re.compile("|".join(map(re.escape, sorted(known, key=len, reverse=True))))

    def replaced(part: Any) -> Any:
        if isinstance(part, dict):
            return {name: replaced(item) for name, item in part.items()}
        if isinstance(part, list | tuple):
            return [replaced(item) for item in part]
        return pattern.sub(lambda match: known[match[0]], part) if isinstance(part, str) else part

    return replaced(content)


@contextmanager
def users_code(failure: str) -> Iterator[None]:
    """Turn what the block raises into a `CoachError` that starts with `failure`, and shows the user's own lines."""
    try:
        yield
    except CoachError as error:
        error.args = (redacted(str(error)),)
        raise
    except Exception as error:
        raise CoachError(f"{failure}: {cause_of(error, skip_frames=2)}") from error


def cause_of(error: BaseException, skip_frames: int = 1) -> str:
    """An error from a user's code, with the end of its traceback. The first `skip_frames` are coach's, and left out."""
    frames = traceback.format_tb(error.__traceback__)[skip_frames:]
    shown = "".join(frame for frame in frames[-4:] if "<frozen" not in frame and __file__ not in frame)
    return f"{type(error).__name__}: {redacted(str(error))}\n{shown}".rstrip()


def _resolved(value: Any, where: str) -> Any:
    """Lists and mappings without a reference stay the objects that they are, since a script may share them."""

    def variable(reference: re.Match[str]) -> str:
        if (name := reference[1]) not in os.environ:
            raise CoachError(
                f"{where} refers to the environment variable {name}, which is not set: export it, or write "
                f"$${{{name}}} for that very text"
            )
        return os.environ[name]

    if not any("${" in text for text in _texts(value)):
        return value
    if isinstance(value, str):
        return "${".join(REFERENCE.sub(variable, part) for part in value.split("$${"))
    if isinstance(value, dict):
        return {name: _resolved(item, f"{where}.{name}") for name, item in value.items()}
    return type(value)(_resolved(item, where) for item in value) if type(value) in (list, tuple) else value


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
    elif isinstance(value, str | int | os.PathLike):
        yield str(value)


@functools.cache
def _run(file: Path, source: bytes) -> ModuleType:
    sys.path.append(str(file.parent))
    # Under its own name, a process that the user's code spawns can import it, to unpickle one of its functions.
    name = file.stem if _is_importable(file) else f"plugin_{derive_key(str(file)):x}"
    if (imported := sys.modules.get(name)) and not hasattr(imported, "__source__"):
        return imported
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    vars(module)["__source__"] = source  # the file may be edited before a run takes its fingerprint
    try:
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))  # a cached .pyc may be out of date
    except Exception as error:
        del sys.modules[name]
        raise CoachError(f"{file} failed as it was imported: {cause_of(error)}") from error
    return module


def _is_importable(file: Path) -> bool:
    """Whether `import` finds this file by its name, and not another module."""
    importlib.invalidate_caches()
    spec = None if "." in file.stem or file.stem == "__main__" else importlib.util.find_spec(file.stem)
    return bool(spec and spec.origin and Path(spec.origin).resolve() == file)
