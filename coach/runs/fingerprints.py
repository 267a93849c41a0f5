"""Fingerprints of a user's code and of the arguments that it holds, by which a resume sees that one has changed.

What a file defines at its top is judged by its source. The rest (a notebook's code, a lambda, a function inside
another) is judged by its bytecode, which another release of Python changes.
"""

import hashlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial, partialmethod
from types import FunctionType, MethodType, ModuleType
from typing import Any

from coach.plugins import REFERENCE, is_plugin, load_plugin, plugin_module
from coach.runs import bytecode
from coach.runs.definitions import Definitions, is_users_file

_HOLDERS = ("coach.rewards.", "coach.environments.")
"""The packages whose objects may hold a user's function."""

_CONTAINERS = (list, tuple, set, frozenset)
_DEEPEST = 8


def code_fingerprint(code: Any) -> str:
    """For `file.py:name`, a function, a class, a partial, an object, or a list of those.

    It covers the user's code and constants that `code` uses, and not comments, libraries or where files lie. It is the
    same on every rank.
    """
    walk = _Walk()
    for one in code if isinstance(code, list | tuple) else [code]:
        if isinstance(one, str) and is_plugin(one):
            module, name = plugin_module(one)
            one = None if walk.definitions.add(vars(module), [name]) else load_plugin(one)
        walk.add(one)
        walk.add_installed(one)
    return _digest(sorted(walk.texts | walk.definitions.texts))


def argument_fingerprints(code: Any) -> dict[str, str]:
    """One for each plain value that a partial, a closure or an object was built with, by the argument's name.

    Left out is what the code itself changes, and what holds an environment variable. Ranks may differ in these.
    """
    return {name: _digest(value) for name, value in _Values().arguments(code).items()}


class _Walk:
    """Finds the user's code that objects lead to."""

    def __init__(self) -> None:
        self.texts: set[str] = set()
        self.definitions = Definitions()
        self._seen: dict[int, Any] = {}
        self._constants: list[tuple[str, Any]] = []
        self._state: set[str] = set()

    def add(self, root: Any) -> None:
        pending = [root]
        while pending:
            one = pending.pop()
            if not isinstance(one, str | bytes | int | float | None) and id(one) not in self._seen:
                self._seen[id(one)] = one  # kept, or another object could get its id
                pending += self._visit(one)
        values = _Values()
        constants = ((name, values.plain(value)) for name, value in self._constants if name not in self._state)
        self.texts |= {f"{name} = {value}" for name, value in constants if value is not None}

    def add_installed(self, given: Any) -> None:
        """The function or class that was given counts even if it lies in an installed package."""
        if isinstance(given, partial):
            self.add_installed(given.func)
        elif isinstance(given, FunctionType | type):
            if not (_is_users(given) or "<" in given.__qualname__ or str(given.__module__).startswith("coach.")):
                self.definitions.add(_attributes(sys.modules.get(given.__module__)), given.__qualname__.split(".")[:1])
        elif type(given).__module__.startswith("coach.rewards."):
            for function in (one for one in _attributes(given).values() if isinstance(one, FunctionType | partial)):
                self.add_installed(function)

    def _visit(self, one: Any) -> Iterable[Any]:
        if isinstance(one, (dict, *_CONTAINERS)):
            return list(one.values() if isinstance(one, dict) else one)
        if isinstance(one, partial | partialmethod):
            return one.func, one.args, one.keywords
        if isinstance(one, MethodType):
            return one.__func__, one.__self__
        if isinstance(one, property):
            return one.fget, one.fset
        if isinstance(one, cached_property):
            return [one.func]
        if isinstance(one, FunctionType):
            return self._function(one)
        if isinstance(one, type):
            return self._class(one)
        if isinstance(one, ModuleType):
            return ()
        if _is_users(type(one)) or type(one).__module__.startswith(_HOLDERS):
            return type(one), *_attributes(one).values()
        return [one.__func__ if isinstance(one, staticmethod | classmethod) else _attributes(one).get("__wrapped__")]

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code, namespace = function.__code__, function.__globals__
        if not _is_users(function):
            yield getattr(function, "__wrapped__", None)
            return
        yield from _closure(function).values()
        if "<" not in code.co_qualname and self.definitions.add(namespace, code.co_qualname.split(".")[:1]):
            return
        self.texts.add(bytecode.listing(code))
        self._state |= bytecode.changed_by(code)
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))  # noqa: B905
        used = dict(defaults) | (function.__kwdefaults__ or {})
        for path in bytecode.global_names(code):
            if path[0] in namespace and not self.definitions.add(namespace, path):
                used |= self._global(namespace[path[0]], path)
        for module, level, names in bytecode.imports(code):
            self.definitions.add_import(namespace, module, level, names)
        self._constants += used.items()
        yield from used.values()

    def _global(self, value: Any, path: tuple[str, ...]) -> dict[str, Any]:
        """A notebook's global, unless it is a module, whose source then stands for it."""
        if not isinstance(value, ModuleType):
            return {path[0]: value}
        self.definitions.add_import({}, ".".join([value.__name__, *path[1:]]), 0, ())
        return {}

    def _class(self, kind: type) -> Iterator[Any]:
        if not _is_users(kind):
            return
        module = sys.modules.get(kind.__module__)
        if "<" in kind.__qualname__ or not self.definitions.add(_attributes(module), kind.__qualname__.split(".")[:1]):
            members = {name: value for name, value in vars(kind).items() if name[0] != "_" or name[-1] != "_"}
            self._constants += [(name, value) for name, value in members.items() if not callable(value)]
            yield from (*kind.__bases__, *vars(kind).values())


class _Values:
    """Writes the values that code holds as text."""

    def __init__(self) -> None:
        self._variables = {value for value in os.environ.values() if len(value) > 7}  # a short one may be chance

    def arguments(self, code: Any, depth: int = _DEEPEST) -> dict[str, str]:
        kind, inner, state = type(code), list[Any](), set[str]()
        given: Mapping[Any, Any] = {}
        if not depth:
            return {}
        if isinstance(code, partial):
            given, inner = dict(enumerate(code.args)) | code.keywords, [code.func]
        elif isinstance(code, MethodType):
            inner = [code.__self__]
        elif isinstance(code, FunctionType) and _is_users(code):
            given = _closure(code)
        elif _is_users(kind):
            taken = inspect.signature(kind.__init__).parameters
            given = {name: value for name, value in _attributes(code).items() if name.lstrip("_") in taken}
        elif kind.__module__.startswith("coach.rewards."):
            inner = [one for one in _attributes(code).values() if callable(one)]
        for function in _functions_of(code):
            state |= bytecode.changed_by(function.__code__)
        found = {name: value for one in inner for name, value in self.arguments(one, depth - 1).items()}
        plain = {
            str(name).lstrip("_"): self.plain(value, depth - 1) for name, value in given.items() if name not in state
        }
        return found | {name: value for name, value in plain.items() if value is not None}

    def plain(self, value: Any, depth: int = _DEEPEST) -> str | None:
        """`value` as text. None for what is not compared: a path, a client, a model, an environment variable."""
        if not depth:
            return None
        if isinstance(value, str) and (REFERENCE.search(value) or value in self._variables):
            return None
        if isinstance(value, str | bytes | int | float | range | Enum | None):
            return repr(value)
        if isinstance(value, dict):
            return str(
                sorted((str(self.plain(key, depth - 1)), str(self.plain(one, depth - 1))) for key, one in value.items())
            )
        if isinstance(value, _CONTAINERS):
            entries = [str(self.plain(one, depth - 1)) for one in value]
            return str(sorted(entries) if isinstance(value, set | frozenset) else entries)
        if type(value).__name__ == "Pattern":
            return repr((value.pattern, value.flags))
        if isinstance(value, type):
            return None if value.__module__.startswith("coach.") else value.__name__
        arguments = self.arguments(value, depth)
        name = getattr(value, "__name__", "") if inspect.isroutine(value) else ""
        return f"{name}{sorted(arguments.items())}" if name or arguments else None


def _is_users(code: FunctionType | type) -> bool:
    """A notebook's code has no file. Nor has a built-in class, but that has no Python function either."""
    if isinstance(code, FunctionType):
        file = code.__globals__.get("__file__")
        return is_users_file(file) if file else not code.__code__.co_filename.startswith("<frozen")
    if file := getattr(sys.modules.get(code.__module__), "__file__", None):
        return is_users_file(file)
    return code.__module__ == "__main__" or any(isinstance(one, FunctionType) for one in vars(code).values())


def _attributes(one: Any) -> dict[str, Any]:
    slots = (name for kind in type(one).__mro__ for name in vars(kind).get("__slots__", ()) if name[:2] != "__")
    return {name: getattr(one, name, None) for name in slots} | dict(getattr(one, "__dict__", {}))


def _closure(function: FunctionType) -> dict[str, Any]:
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            found[name] = cell.cell_contents
    return found


def _functions_of(code: Any) -> list[FunctionType]:
    """The user's functions that a call of `code` starts with."""
    if isinstance(code, partial):
        return _functions_of(code.func)
    if isinstance(code, FunctionType):
        return [code] * _is_users(code)
    kinds = filter(_is_users, (code if isinstance(code, type) else type(code)).__mro__)
    methods = (one for kind in kinds for name, one in vars(kind).items() if not name.endswith("init__"))
    return [one for one in methods if isinstance(one, FunctionType)]


def _digest(content: Any) -> str:
    return hashlib.sha256(repr(content).encode(errors="backslashreplace")).hexdigest()[:16]
