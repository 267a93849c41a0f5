"""What a message holds: the typed blocks of Anthropic, OpenAI and LLaMA-Factory, and calls of tools."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from coach.data.cells import brief, fold, is_blank, is_media, refuse_media, to_list, to_object, to_text
from coach.data.marks import MARKS, Piece, combined, pop_marks
from coach.data.records import Message
from coach.errors import CoachError

_TYPES = {
    "text": ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"),
    "reasoning": ("thinking", "reasoning", "redacted_thinking"),
    "call": ("tool_use", "tool_call", "function_call"),
    "result": ("tool_result", "tool_response", "function_call_output"),
}
_KIND_OF = {name: kind for kind, names in _TYPES.items() for name in names}
_PAYLOADS = ("text", "value", "thinking", "reasoning", "content", "output", "summary", "refusal")


@dataclass
class Blocks:
    """The parts of one message, each with the weight that its own marks give it. `what` names it in errors."""

    what: str
    text: list[Piece] = field(default_factory=list)
    reasoning: list[Piece] = field(default_factory=list)
    calls: list[tuple[dict[str, Any], float]] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    marks: set[str] = field(default_factory=set)
    """The marks of blocks that ask for training."""
    unread: set[str] = field(default_factory=set)

    def add_content(self, content: Any, *, from_tool: bool = False) -> None:
        """Add a text, a block or a list of blocks. Any other object, and a tool's list of anything else, is data."""
        if isinstance(content, Mapping):
            is_block = not from_tool and kind_of(content) and not content.keys().isdisjoint(_PAYLOADS)
            if is_block or _has_media_type(content):
                self._add_block(content)
            else:
                self.text.append((json.dumps(content, ensure_ascii=False, default=str), 1.0))
        elif not isinstance(content, list | tuple) and not getattr(content, "ndim", 0):
            self.text.append((to_text(content, f"the content of {self.what}"), 1.0))
        elif from_tool and len(content) and not any(map(_is_block, content)):
            self.text.append((json.dumps(list(content), ensure_ascii=False, default=str), 1.0))
        else:
            for block in content:
                self._add_block({"text": block} if isinstance(block, str) else block)

    def add_reasoning(self, reasoning: Any, weight: float = 1.0) -> None:
        """Add a thought, which may be blocks of text itself."""
        pieces = [(text, own * weight) for text, own in self._pieces(reasoning) if text]
        if self.reasoning and pieces:
            self.reasoning.append(("\n\n", min(self.reasoning[-1][1], pieces[0][1])))
        self.reasoning += pieces

    def add_call(self, call: Any, weight: float = 1.0) -> None:
        """Add a call, with or without OpenAI's `function` around its name and arguments."""
        outer = fields_of(call, self.what, media=False) if isinstance(call, Mapping) else {}
        function = outer.pop("function", None)
        inner = fields_of(function, self.what, media=False) if isinstance(function, Mapping) else outer
        if not isinstance(name := inner.pop("name", None), str):
            raise CoachError(f"a tool call in {self.what} needs a name and arguments, not {brief(call)}")
        given = pop_first(inner, "arguments", "parameters", "args", "input")
        arguments = {} if isinstance(given, str | list | None) and is_blank(given) else given
        arguments = to_object(arguments, f"the arguments in {self.what}")
        normal: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": arguments}}
        if number := pop_first(outer, "call_id", "id"):
            normal["id"] = number
        self.calls.append((normal, weight * self._weight(outer)))
        outer.pop("type", None)
        self._leave(outer | inner, "tool_calls")

    def _add_block(self, block: Any) -> None:
        fields = fields_of(block, self.what) if isinstance(block, Mapping) else {"type": type(block).__name__}
        name = fields.pop("type", "text")
        kind, weight = _KIND_OF.get(str(name)), self._weight(fields)
        if kind == "call" and "value" not in fields:
            self.add_call(fields, weight)
            return
        payload = pop_first(fields, *_PAYLOADS)
        if kind == "text":
            self.text.append((to_text(payload, f"a part of {self.what}"), weight))
        elif kind == "reasoning":
            self.add_reasoning(payload or "", weight)
        elif kind == "call":
            for call in to_list(payload, f"the tool call in {self.what}"):
                self.add_call(call, weight)
        elif kind == "result":
            self._add_result("" if payload is None else payload, fields)
        else:
            raise CoachError(
                f"{self.what} has a part of the type {brief(name)}, which is not text, reasoning, a tool call or a "
                "tool's result: coach trains on text only"
            )
        self._leave(fields, "content")

    def _add_result(self, content: Any, fields: dict[str, Any]) -> None:
        result = {"role": "tool", "content": "".join(text for text, _ in self._pieces(content, from_tool=True))}
        if name := fields.pop("name", None):
            result["name"] = name
        if number := pop_first(fields, "tool_use_id", "tool_call_id", "call_id"):
            result["tool_call_id"] = number
        if not fields.get("is_error"):
            fields.pop("is_error", None)
        self.results.append(result)

    def _pieces(self, content: Any, *, from_tool: bool = False) -> list[Piece]:
        inner = Blocks(self.what, marks=self.marks, unread=self.unread)
        inner.add_content(content, from_tool=from_tool)
        if inner.reasoning or inner.calls or inner.results:
            raise CoachError(f"a thought or a tool's result in {self.what} must hold only text, not {brief(content)}")
        return inner.text

    def _weight(self, fields: dict[str, Any]) -> float:
        marks = pop_marks(fields, f"a part of {self.what}")
        self.marks.update(f"content.{mark}" for mark, weight in marks.items() if weight)
        return combined(marks)

    def _leave(self, fields: dict[str, Any], holder: str) -> None:
        self.unread.update(f"{holder}.{key}" for key, value in fields.items() if not is_blank(value))


def kind_of(block: Mapping[Any, Any]) -> str | None:
    """`text`, `reasoning`, `call` or `result`, if the object's type is that of such a block."""
    return _KIND_OF.get(str(block.get("type")))


def fields_of(holder: Mapping[Any, Any], what: str, *, media: bool = True) -> dict[str, Any]:
    """The fields of a message or a block that are not null, under folded names. With `media`, media are refused."""
    fields = {fold(key): value for key, value in holder.items() if value is not None}
    if media and _has_media_type(fields):
        raise CoachError(
            f"{what} has a part of the type {fields['type']!r}, which is not text: coach trains on text only"
        )
    if media:
        refuse_media(fields, what)
    return fields


def pop_first(fields: dict[str, Any], *names: str) -> Any:
    """Take out the first of the named fields that is not empty, or else the first that is there, and its copies."""
    present = [name for name in names if name in fields]
    if not present:
        return None
    value = fields.pop(next((name for name in present if not is_blank(fields[name])), present[0]))
    for name in present:
        if isinstance(value, str) and isinstance(fields.get(name), str) and fields[name] == value:
            del fields[name]
    return value


def _has_media_type(part: Mapping[Any, Any]) -> bool:
    return isinstance(kind := part.get("type"), str) and is_media(kind)


def _is_block(part: Any) -> bool:
    if not isinstance(part, Mapping):
        return False
    untyped_text = {key for key, value in part.items() if value is not None} - MARKS == {"text"}
    return bool(kind_of(part)) or _has_media_type(part) or untyped_text
