"""YAML and JSON texts of settings. Their errors say where, and quote no value, which may be a key."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from coach.errors import CoachError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 4 * 2**20, 100_000, 50

INTEGER = re.compile(r"[-+]?[0-9]+(_[0-9]+)*|0x[0-9a-fA-F]+")
NUMBER = re.compile(r"[-+]?(([0-9]+(_[0-9]+)*(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|\.inf)")

_UNQUOTED, _YAML = "unquoted", "tag:yaml.org,2002:"
# In `{key: ${NAME}}` YAML would take the inner braces for its own. Characters for private use hide them from it.
_BRACED, _HIDDEN = re.compile(r"\$\{(\w+)\}"), re.compile("\\$\ue000(\\w+)\ue001")
_QUOTE = "Put a text with special characters in quotes"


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
        raise CoachError(f"cannot read {what}: {_place(error.problem_mark)}{problem}. {advice}") from None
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
            raise CoachError(f"cannot read {self._what}: {_place(node.start_mark)}a value starts with ! or &. {_QUOTE}")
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
            return [self.build(one, depth + 1) for one in getattr(node, "value", node)]
        if isinstance(node, yaml.ScalarNode):
            self._characters += len(node.value)
            return (str if node.tag == f"{_YAML}str" else Unquoted)(_HIDDEN.sub(r"${\1}", node.value))
        return node

    def _mapping(self, node: Any, depth: int) -> dict[str, Any]:
        merged, own = dict[str, Any](), dict[str, Any]()
        for key_node, value_node in node.value:
            key, value = self.build(key_node, depth), self.build(value_node, depth)
            where = f"cannot read {self._what}: {_place(getattr(key_node, 'start_mark', None))}"
            if not isinstance(key, str) or (node.flow_style and value == "" and isinstance(value, Unquoted)):
                raise CoachError(f"{where}an entry is not `name: value`, with a space after the colon. {_QUOTE}")
            if key in own:
                raise CoachError(f"{where}{key[:80]} is given twice: keep one")
            bases = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(base, dict) for base in bases):
                merged |= {name: one for base in reversed(bases) for name, one in base.items()}
            else:
                own[key] = value
        return merged | own


def _json_object(pairs: list[tuple[str, Any]]) -> Any:
    return yaml.MappingNode(f"{_YAML}map", pairs)


def _place(mark: Any) -> str:
    return f"line {mark.line + 1}, column {mark.column + 1}: " if mark else ""


def _too_deep(what: str) -> CoachError:
    return CoachError(f"{what} is nested more than {MAX_DEPTH} deep: flatten it")


def _too_large(what: str) -> CoachError:
    return CoachError(
        f"{what} holds more than {MAX_BYTES // 2**20} MiB or {MAX_VALUES:,} values, with each alias written out: "
        "keep data in a file of its own, and give that file's name"
    )
