"""From YAML, JSON and flags to values of the settings' types, and back.

Syntax errors give the line and quote no value, since that may be an API key.
"""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, fields
from decimal import Decimal
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import yaml

from coach.config.base import PRIVATE, Config
from coach.errors import CoachError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 4 * 2**20, 100_000, 50

INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*|0x[0-9a-fA-F]+")
NUMBER = re.compile(r"[-+]?(([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|\.inf)")

_UNQUOTED, _YAML = "unquoted", "tag:yaml.org,2002:"
# In `{key: ${NAME}}` YAML would parse the inner braces as a mapping, so private-use characters stand in for them.
_BRACED, _HIDDEN = re.compile(r"\$\{(\w+)\}"), re.compile("\\$\ue000(\\w+)\ue001")
_QUOTE = "Put a text with special characters in quotes"

_KINDS: dict[Any, str] = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = {"true": True, "false": False, "yes": True, "no": False, "on": True, "off": False}
_MAX_DIGITS = 100
_AS_TEXT = """or put the text in quotes, which a flag needs twice, as in '"text"'"""


class Unquoted(str):
    """A value without quotes. Its setting's type says what it means: to YAML 1.1, `0200` is 128 and `no` is false."""


def read_document(path: Path) -> Any:
    """The content of a YAML or JSON file, as `parse_document` gives it."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise _too_large(f"the config {path}")
        text = content.decode(json.detect_encoding(content))
    except OSError as error:
        raise CoachError(f"cannot read the config {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise CoachError(f"cannot read the config {path}: line {line} is not UTF-8. Save the file as that") from None
    return parse_document(text, f"the config {path}", only_json=path.suffix == ".json")


def parse_document(text: str, what: str, *, only_json: bool = False) -> Any:
    """Mappings, lists, texts and `Unquoted` values. `what` names the text in errors."""
    if len(text) > MAX_BYTES:
        raise _too_large(what)
    try:
        try:  # first as JSON, some of whose escapes YAML lacks
            tree = json.loads(text, object_pairs_hook=_json_object, parse_int=Unquoted, parse_float=Unquoted)
        except json.JSONDecodeError as error:
            if only_json:
                raise CoachError(
                    f"cannot read {what}: line {error.lineno}, column {error.colno}: {error.msg}"
                ) from None
            tree = _Composer(_BRACED.sub("$\ue000\\1\ue001", text), what).get_single_node()
    except RecursionError:
        raise _too_deep(what) from None
    except yaml.MarkedYAMLError as error:
        problem = re.sub(r" '[^<']{3,}'", "", ", ".join(filter(None, [error.context, error.problem])))
        odd_space = re.search(r"^ *\t|^ *\xa0|:\xa0", text, re.MULTILINE)
        advice = "It has a tab or a no-break space where YAML needs plain spaces" if odd_space else _QUOTE
        raise CoachError(f"cannot read {what}: {_line_and_column(error.problem_mark)}{problem}. {advice}") from None
    except yaml.reader.ReaderError as error:
        raise CoachError(f"cannot read {what}: character {error.position + 1} is not text") from None
    return _Builder(what).build(tree, 0)


def dump_document(settings: Mapping[str, Any]) -> str:
    """YAML that gives the same settings back, to coach and to other readers. Paths and other objects become text."""
    return yaml.dump(dict(settings), Dumper=_Dumper, sort_keys=False, allow_unicode=True)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_implicit_resolver(_UNQUOTED, re.compile(rf"({NUMBER.pattern})$"), list("+-.0123456789"))  # quotes '1e5'
_Dumper.add_multi_representer(float, lambda dumper, value: dumper.represent_float(float(value)))
_Dumper.add_multi_representer(dict, lambda dumper, value: dumper.represent_dict(value))
_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


class _Composer(yaml.BaseLoader):
    """Stops at the limits as it reads, and marks the values without quotes."""

    def __init__(self, text: str, what: str) -> None:
        super().__init__(text)
        self._what, self._depth, self._values = what, 0, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._values = self._depth + 1, self._values + 1
        if self._depth > MAX_DEPTH:
            raise _too_deep(self._what)
        if self._values > MAX_VALUES:
            raise _too_large(self._what)
        event, node = self.peek_event(), super().compose_node(parent, index)
        if not node.tag.startswith((_YAML, _UNQUOTED)) or (event.anchor and node.value == ""):
            raise CoachError(
                f"cannot read {self._what}: {_line_and_column(node.start_mark)}a value starts with ! or &. {_QUOTE}"
            )
        self._depth -= 1
        return node

    def resolve(self, kind: type, value: Any, implicit: Any) -> str:
        return _UNQUOTED if kind is yaml.ScalarNode and implicit[0] else super().resolve(kind, value, implicit)


class _Builder:
    """An alias counts each time that it is used."""

    def __init__(self, what: str) -> None:
        self._what, self._values, self._characters = what, 0, 0

    def build(self, node: Any, depth: int) -> Any:
        self._values += 1
        if depth > MAX_DEPTH:
            raise _too_deep(self._what)
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            raise _too_large(self._what)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth + 1)
        if isinstance(node, yaml.SequenceNode | list):
            return [self.build(item, depth + 1) for item in getattr(node, "value", node)]
        if isinstance(node, yaml.ScalarNode):
            self._characters += len(node.value)
            return (str if node.tag == f"{_YAML}str" else Unquoted)(_HIDDEN.sub(r"${\1}", node.value))
        return node

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[str, Any]:
        merged, entries = dict[str, Any](), dict[str, Any]()
        for key_node, value_node in node.value:
            key, value = self.build(key_node, depth), self.build(value_node, depth)
            where = f"cannot read {self._what}: {_line_and_column(getattr(key_node, 'start_mark', None))}"
            if not isinstance(key, str) or (node.flow_style and value == "" and isinstance(value, Unquoted)):
                raise CoachError(f"{where}an entry is not `name: value`, with a space after the colon. {_QUOTE}")
            if key in entries:
                raise CoachError(f"{where}{key[:80]} is given twice: keep one")
            bases = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(base, dict) for base in bases):
                merged |= {name: entry for base in reversed(bases) for name, entry in base.items()}
            else:
                entries[key] = value
        return merged | entries


def _json_object(pairs: list[tuple[str, Any]]) -> yaml.MappingNode:
    return yaml.MappingNode(f"{_YAML}map", pairs)


def _line_and_column(mark: yaml.Mark | None) -> str:
    return f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""


def _too_deep(what: str) -> CoachError:
    return CoachError(f"{what} is nested more than {MAX_DEPTH} deep: flatten it")


def _too_large(what: str) -> CoachError:
    return CoachError(
        f"{what} holds more than {MAX_BYTES // 2**20} MiB or {MAX_VALUES:,} values, with each alias written out: "
        "keep data in a file of its own, and give that file's name"
    )


# From parsed values to the types of the settings.


class _WrongType(Exception):
    """Its argument is not of the type that was asked for."""


def typed_settings(settings: type[Config], raw: Mapping[str, Any]) -> dict[str, Any]:
    """Every field of `settings`: its `raw` value as its type, its default, or `MISSING`."""
    return {
        field.name: typed(field.name, raw[field.name], field.type) if field.name in raw else default_of(field)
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
    except _WrongType as error:
        (wrong,) = error.args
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
            with suppress(_WrongType):
                return _converted(value, part, where)
    elif origin is list:
        return [_converted(item, parts[0], where) for item in (value if isinstance(value, list) else [value])]
    elif origin is dict:
        if isinstance(value, dict):
            return {str(key): _converted(item, parts[1], f"{where}.{key}") for key, item in value.items()}
    elif _is_null(value):
        if kind is NoneType:
            return None
    elif not isinstance(value, dict | list) and (scalar := _scalar(str(value), kind)) is not None:
        return scalar
    raise _WrongType(value)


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
        return {_key(key): _inferred(item, where) for key, item in value.items()}
    if isinstance(value, list):
        return [_inferred(item, where) for item in value]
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
