"""Fingerprints of a user's code and of the arguments that it holds, by which a resume sees that one has changed.

What a file defines at its top level is hashed from its source. The rest (a notebook's code, a lambda, a function inside
another) is hashed from its bytecode, which another release of Python changes. Stored runs hold these fingerprints, so
the text that is hashed must stay as it is.
"""

import dis
import hashlib
import inspect
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import is_dataclass
from enum import Enum
from functools import cached_property, partial, partialmethod
from itertools import takewhile
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, get_args

from coach.plugins import REFERENCE, content_digest, is_plugin, load_plugin, plugin_module
from coach.runs.definitions import MUTATORS, Definitions, is_users_file

_WRAPPERS = ("coach.rewards.", "coach.environments.")
"""The packages whose objects may hold a user's function."""

_CONTAINERS = (list, tuple, set, frozenset)
_MAX_DEPTH = 8
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def code_fingerprint(code: Any) -> str:
    """For `file.py:name`, a function, a class, a partial, an object, or a list of those.

    It covers the user's code and constants that `code` uses, and not comments, libraries or where files lie. It is the
    same on every rank.
    """
    collector = _CodeCollector()
    for item in code if isinstance(code, list | tuple) else [code]:
        if isinstance(item, str) and is_plugin(item):
            module, name = plugin_module(item)
            item = None if collector.definitions.add(vars(module), [name]) else load_plugin(item)
        collector.add(item)
        collector.add_installed(item)
    return _digest(sorted(collector.texts | collector.definitions.texts))


def argument_fingerprints(code: Any) -> dict[str, str]:
    """One for each plain value that a partial, a closure or an object was built with, by the argument's name.

    Left out is what the code itself changes, and what holds an environment variable. Ranks may differ in these.
    """
    return {name: _digest(value) for name, value in _ValueFormatter().arguments(code).items()}


class _CodeCollector:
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
            value = pending.pop()
            if not isinstance(value, str | bytes | int | float | None) and id(value) not in self._seen:
                self._seen[id(value)] = value  # the reference keeps another object from getting its id
                pending += self._visit(value)
        values = _ValueFormatter()
        constants = ((name, values.format(value)) for name, value in self._constants if name not in self._state)
        self.texts |= {f"{name} = {value}" for name, value in constants if value is not None}

    def add_installed(self, code: Any) -> None:
        """The function or class that was given counts even if it lies in an installed package."""
        if isinstance(code, partial):
            self.add_installed(code.func)
        elif isinstance(code, FunctionType | type):
            if not (_is_users(code) or "<" in code.__qualname__ or _is_coachs(code)):
                self.definitions.add(_attributes(sys.modules.get(code.__module__)), code.__qualname__.split(".")[:1])
        elif type(code).__module__.startswith("coach.rewards."):
            for function in (
                value for value in _attributes(code).values() if isinstance(value, FunctionType | partial)
            ):
                self.add_installed(function)

    def _visit(self, value: Any) -> Iterable[Any]:
        if isinstance(value, (dict, *_CONTAINERS)):
            return list(value.values() if isinstance(value, dict) else value)
        if isinstance(value, partial | partialmethod):
            return value.func, value.args, value.keywords
        if isinstance(value, MethodType):
            return value.__func__, value.__self__
        if isinstance(value, property):
            return value.fget, value.fset
        if isinstance(value, cached_property):
            return [value.func]
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, ModuleType):
            return ()
        if _is_users(type(value)) or type(value).__module__.startswith(_WRAPPERS):
            return type(value), *_attributes(value).values()
        return [
            value.__func__ if isinstance(value, staticmethod | classmethod) else _attributes(value).get("__wrapped__")
        ]

    def _function(self, function: FunctionType) -> Iterator[Any]:
        code, namespace = function.__code__, function.__globals__
        if not _is_users(function):
            yield getattr(function, "__wrapped__", None)
            return
        yield from _closure(function).values()
        if "<" not in code.co_qualname and self.definitions.add(namespace, code.co_qualname.split(".")[:1]):
            return
        self.texts.add(_disassemble(code))
        self._state |= _mutated_names(code)
        defaults = zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()))  # noqa: B905
        used = dict(defaults) | (function.__kwdefaults__ or {})
        for path in _global_names(code):
            if path[0] in namespace and not self.definitions.add(namespace, path):
                used |= self._global(namespace[path[0]], path)
        for module, level, names in _imports(code):
            self.definitions.add_import(namespace, module, level, names)
        self._constants += used.items()
        yield from used.values()

    def _global(self, value: Any, path: tuple[str, ...]) -> dict[str, Any]:
        """A notebook's global, unless it is a module, whose source then stands for it."""
        if not isinstance(value, ModuleType):
            return {path[0]: value}
        self.definitions.add_import({}, ".".join([value.__name__, *path[1:]]), 0, ())
        return {}

    def _class(self, cls: type) -> Iterator[Any]:
        if not _is_users(cls):
            return
        namespace = _attributes(sys.modules.get(cls.__module__))
        if "<" not in cls.__qualname__ and self.definitions.add(namespace, cls.__qualname__.split(".")[:1]):
            return
        members = {name: value for name, value in vars(cls).items() if name[0] != "_" or name[-1] != "_"}
        self._constants += [(name, value) for name, value in members.items() if not callable(value)]
        yield from cls.__bases__
        # The methods that `dataclass` generates list the inherited fields too, which change with coach's releases.
        extends_config = any(_is_coachs(base) and is_dataclass(base) for base in cls.__mro__)
        yield from (value for value in vars(cls).values() if not (extends_config and _is_generated(value)))
        for base in vars(cls).get("__orig_bases__", ()):
            if _is_coachs(base):  # an algorithm names its settings as in `Base[Settings]`
                yield from get_args(base)


class _ValueFormatter:
    """Writes the values that code holds as text."""

    def __init__(self) -> None:
        self._variables = {value for value in os.environ.values() if len(value) > 7}  # a short one may match by chance

    def arguments(self, code: Any, depth: int = _MAX_DEPTH) -> dict[str, str]:
        cls, inner, state = type(code), list[Any](), set[str]()
        held: Mapping[Any, Any] = {}
        if not depth:
            return {}
        if isinstance(code, partial):
            held, inner = dict(enumerate(code.args)) | code.keywords, [code.func]
        elif isinstance(code, MethodType):
            inner = [code.__self__]
        elif isinstance(code, FunctionType) and _is_users(code):
            held = _closure(code)
        elif _is_users(cls):
            taken = inspect.signature(cls.__init__).parameters
            held = {name: value for name, value in _attributes(code).items() if name.lstrip("_") in taken}
        elif cls.__module__.startswith("coach.rewards."):
            inner = [item for item in _attributes(code).values() if callable(item)]
        for function in _functions_of(code):
            state |= _mutated_names(function.__code__)
        nested = {name: value for item in inner for name, value in self.arguments(item, depth - 1).items()}
        formatted = {
            str(name).lstrip("_"): self.format(value, depth - 1) for name, value in held.items() if name not in state
        }
        return nested | {name: value for name, value in formatted.items() if value is not None}

    def format(self, value: Any, depth: int = _MAX_DEPTH) -> str | None:
        """`value` as text. None for what is not compared: a path, a client, a model, an environment variable."""
        if not depth:
            return None
        if isinstance(value, str) and (REFERENCE.search(value) or value in self._variables):
            return None
        if isinstance(value, str | bytes | int | float | range | Enum | None):
            return repr(value)
        if isinstance(value, dict):
            return str(sorted(tuple(str(self.format(part, depth - 1)) for part in pair) for pair in value.items()))
        if isinstance(value, _CONTAINERS):
            entries = [str(self.format(item, depth - 1)) for item in value]
            return str(sorted(entries) if isinstance(value, set | frozenset) else entries)
        if type(value).__name__ == "Pattern":
            return repr((value.pattern, value.flags))
        if isinstance(value, type):
            return None if _is_coachs(value) else value.__name__
        if digest := content_digest(value):
            return digest
        arguments = self.arguments(value, depth)
        name = getattr(value, "__name__", "") if inspect.isroutine(value) else ""
        return f"{name}{sorted(arguments.items())}" if name or arguments else None


def _is_users(code: FunctionType | type) -> bool:
    """A notebook's code has no file. Nor has a built-in class, but that has no Python function either."""
    if isinstance(code, FunctionType):
        file = code.__globals__.get("__file__")
        return is_users_file(file) if file else not code.__code__.co_filename.startswith("<frozen")
    if code.__module__ == "__main__":  # that module's file may be a profiler's, which runs the script
        return True
    if file := getattr(sys.modules.get(code.__module__), "__file__", None):
        return is_users_file(file)
    return any(isinstance(member, FunctionType) for member in vars(code).values())


def _is_coachs(code: object) -> bool:
    return str(code.__module__).startswith("coach.")


def _is_generated(member: object) -> bool:
    """Whether `dataclass` wrote this method."""
    return isinstance(member, FunctionType) and inspect.unwrap(member).__code__.co_qualname.startswith("__create_fn__")


def _attributes(value: object) -> dict[str, Any]:
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__")
    return {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))


def _closure(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # not assigned yet
            variables[name] = cell.cell_contents
    return variables


def _functions_of(code: Any) -> list[FunctionType]:
    """The user's functions that a call of `code` starts with."""
    if isinstance(code, partial):
        return _functions_of(code.func)
    if isinstance(code, FunctionType):
        return [code] * _is_users(code)
    classes = filter(_is_users, (code if isinstance(code, type) else type(code)).__mro__)
    methods = (member for cls in classes for name, member in vars(cls).items() if not name.endswith("init__"))
    return [member for member in methods if isinstance(member, FunctionType)]


def _digest(content: Any) -> str:
    return hashlib.sha256(repr(content).encode(errors="backslashreplace")).hexdigest()[:16]


def _disassemble(code: CodeType) -> str:
    """The instructions, without what the layout decides: line numbers, their NOPs, and so the lengths of jumps."""
    steps = _instructions(code)

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return sum(other.offset < step.argval for other in steps)
        if isinstance(step.argval, CodeType):
            return _disassemble(step.argval)
        return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval

    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return repr((code.co_name, parameters, [(step.opname, argument(step)) for step in steps]))


def _global_names(code: CodeType) -> Iterator[tuple[str, ...]]:
    """The globals that `code` reads, each with the attributes after it: (a, b) for `a.b`."""
    for steps in map(_instructions, _nested_code(code)):
        for end, step in enumerate(steps, 1):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                loads = takewhile(lambda later: later.opname in _ATTRIBUTE_LOADS, steps[end:])
                yield step.argval, *(load.argval for load in loads)


def _imports(code: CodeType) -> Iterator[tuple[str, int, tuple[str, ...]]]:
    """The module, the count of dots and the names of each import in `code`."""
    for steps in map(_instructions, _nested_code(code)):
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield step.argval, level.argval, names.argval or ()


def _mutated_names(code: CodeType) -> set[str]:
    """The variables and attributes that `code` assigns or fills, which makes them state: a counter, a cache, a log."""
    changed = set()
    for steps in map(_instructions, _nested_code(code)):
        starts = [step.positions and (step.positions.lineno, step.positions.col_offset) for step in steps]
        for step, start in zip(steps, starts, strict=True):
            if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
                changed.add(step.argval)
            elif step.opname == "STORE_SUBSCR" or (step.opname in _ATTRIBUTE_LOADS and step.argval in MUTATORS):
                # `a.b[c] = d` and `a.b.append` start in the source where the loads of `a` and of `b` do.
                same = (other for other, other_start in zip(steps, starts, strict=True) if other_start == start)
                changed |= {other.argval for other in same if other.opname.startswith("LOAD_")}
    return changed


def _instructions(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested_code(inner)
