"""What a function's bytecode says, for code whose source is not at hand."""

import dis
from collections.abc import Iterator
from itertools import takewhile
from types import CodeType
from typing import Any

from coach.runs.definitions import MUTATORS

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")


def listing(code: CodeType) -> str:
    """The instructions, without what the layout decides: line numbers, their NOPs, and so the lengths of jumps."""
    steps = _steps(code)

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return sum(other.offset < step.argval for other in steps)
        if isinstance(step.argval, CodeType):
            return listing(step.argval)
        return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else step.argval

    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return repr((code.co_name, parameters, [(step.opname, argument(step)) for step in steps]))


def global_names(code: CodeType) -> Iterator[tuple[str, ...]]:
    """The globals that `code` reads, each with the attributes after it: (a, b) for `a.b`."""
    for steps in map(_steps, _nested(code)):
        for at, step in enumerate(steps, 1):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                yield (
                    step.argval,
                    *(one.argval for one in takewhile(lambda s: s.opname in _ATTRIBUTE_LOADS, steps[at:])),
                )


def imports(code: CodeType) -> Iterator[tuple[str, int, tuple[str, ...]]]:
    """The module, the count of dots and the names of each import in `code`."""
    for steps in map(_steps, _nested(code)):
        for level, names, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opname == "IMPORT_NAME":
                yield step.argval, level.argval, names.argval or ()


def changed_by(code: CodeType) -> set[str]:
    """The variables and attributes that `code` assigns or fills, which makes them state: a counter, a cache, a log."""
    changed = set()
    for steps in map(_steps, _nested(code)):
        starts = [step.positions and (step.positions.lineno, step.positions.col_offset) for step in steps]
        for step, start in zip(steps, starts, strict=True):
            if step.opname in ("STORE_GLOBAL", "STORE_DEREF", "STORE_ATTR"):
                changed.add(step.argval)
            elif step.opname == "STORE_SUBSCR" or (step.opname in _ATTRIBUTE_LOADS and step.argval in MUTATORS):
                # `a.b[c] = d` and `a.b.append` start in the source where the loads of `a` and of `b` do.
                same = (one for one, own in zip(steps, starts, strict=True) if own == start)
                changed |= {one.argval for one in same if one.opname.startswith("LOAD_")}
    return changed


def _steps(code: CodeType) -> list[dis.Instruction]:
    return [step for step in dis.get_instructions(code) if step.opname not in ("NOP", "EXTENDED_ARG")]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _nested(inner)
