"""What was typed for a setting, as a value of the setting's type."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from decimal import Decimal
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from coach.config.base import PRIVATE, Config
from coach.config.documents import INTEGER, NUMBER, Unquoted
from coach.errors import CoachError

_KINDS: dict[Any, str] = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_MAX_DIGITS = 100
_AS_TEXT = """or put the text in quotes, which a flag needs twice, as in '"text"'"""


class _Misfit(Exception):
    """Its argument is not of the type that was asked for."""


def typed_settings(settings: type[Config], given: Mapping[str, Any]) -> dict[str, Any]:
    """Every field of `settings`: its `given` value as its type, its default, or `MISSING`."""
    return {
        field.name: typed(field.name, given[field.name], field.type) if field.name in given else default_of(field)
        for field in fields(settings)
    }


def default_of(field: Field[Any]) -> Any:
    """`MISSING` for a setting that must be given."""
    return field.default if field.default_factory is MISSING else field.default_factory()


def typed(name: str, value: Any, kind: Any) -> Any:
    """`value`, from a flag or a document, as a `kind`. None stays, for the settings' own checks."""
    if _is_null(value):
        return None
    try:
        return _converted(value, kind, name)
    except _Misfit as misfit:
        (wrong,) = misfit.args
        shown = (
            "a mapping" if isinstance(wrong, dict) else "a list" if isinstance(wrong, list) else repr(str(wrong)[:40])
        )
        free_form = "Any" in str(kind)  # the arguments of a user's code may hold a key
        raise CoachError(f"{name} takes {_described(kind)}" + ("" if free_form else f", not {shown}")) from None


def _is_null(value: Any) -> bool:
    return value is None or (isinstance(value, Unquoted) and value in _NULLS)


def _converted(value: Any, kind: Any, where: str) -> Any:
    origin, parts = get_origin(kind), get_args(kind)
    if kind is Any:
        return _inferred(value, where)
    if origin in (Union, UnionType):
        for part in parts:
            with suppress(_Misfit):
                return _converted(value, part, where)
    elif origin is list:
        return [_converted(one, parts[0], where) for one in (value if isinstance(value, list) else [value])]
    elif origin is dict:
        if isinstance(value, dict):
            return {str(key): _converted(one, parts[1], f"{where}.{key}") for key, one in value.items()}
    elif _is_null(value):
        if kind is NoneType:
            return None
    elif not isinstance(value, dict | list) and (found := _scalar(str(value), kind)) is not None:
        return found
    raise _Misfit(value)


def _scalar(text: str, kind: Any) -> Any:
    """None if `text` is not of that type."""
    if kind is str:
        return text
    if kind is bool:
        return _SWITCHES.get(text.strip().lower())
    if get_origin(kind) is Literal:
        return next((choice for choice in get_args(kind) if str(choice) == text), None)
    if kind not in (int, float) or len(text := text.strip()) > _MAX_DIGITS:
        return None
    if INTEGER.fullmatch(text):
        return kind(int(text, 16 if text.startswith("0x") else 10))
    if not NUMBER.fullmatch(text):
        return None
    number = float(text.replace(".inf", "inf"))
    if kind is float:
        return number
    return int(Decimal(text)) if number.is_integer() and 0 < abs(number) < 10**_MAX_DIGITS else None


def _inferred(value: Any, where: str) -> Any:
    """Without a type to go by, a number, true, false and null are those, and all else is text."""
    if isinstance(value, dict):
        return {_key(key): _inferred(one, where) for key, one in value.items()}
    if isinstance(value, list):
        return [_inferred(one, where) for one in value]
    if value == PRIVATE:
        raise CoachError(
            f"{where} is {PRIVATE}, as --print_config shows it: give its value, or ${{NAME}} for a variable"
        )
    if not isinstance(value, Unquoted) or _is_null(value):
        return None if _is_null(value) else value
    text = str(value)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text in (*_SWITCHES, *map(str.title, _SWITCHES), *map(str.upper, _SWITCHES)):
        raise CoachError(f"{where} may be a switch or a word: write true or false, {_AS_TEXT}")
    if re.fullmatch(r"[-+]?0[0-7_]+|0x[0-9a-fA-F]+", text):
        raise CoachError(f"{where} may be a number or a text: write it in decimal with no leading zero, {_AS_TEXT}")
    number = None if re.match(r"[-+]?0\d", text) else _scalar(text, int if INTEGER.fullmatch(text) else float)
    return text if number is None or (math.isinf(number) and "inf" not in text) else number


def _key(key: str) -> int | str:
    return int(key) if isinstance(key, Unquoted) and re.fullmatch(r"0|-?[1-9][0-9]{,17}", key) else str(key)


def _described(kind: Any) -> str:
    origin, parts = get_origin(kind), [part for part in get_args(kind) if part is not NoneType]
    if origin is Literal:
        return f"one of {', '.join(map(str, parts))}"
    if origin in (Union, UnionType):
        return " or ".join(map(_described, parts))
    if origin is list:
        return f"a list, each entry {_described(parts[0])}"
    if origin is dict:
        return "a mapping, as in '{name: " + ("{name: value}" if get_origin(parts[1]) is dict else "value") + "}'"
    return _KINDS[kind]
