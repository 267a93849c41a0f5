"""Turns as OpenAI, Anthropic, ShareGPT and other trainers write them, to the messages that chat templates take."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coach.data.cells import MAX_MESSAGES, brief, fold, is_blank, is_media, refuse_media, to_list, to_object, to_text
from coach.data.marks import MARKS, Piece, combined, detailed, pop_marks
from coach.errors import CoachError

_TYPES = {
    "text": ("text", "input_text", "output_text", "summary_text", "reasoning_text", "refusal"),
    "reasoning": ("thinking", "reasoning", "redacted_thinking"),
    "call": ("tool_use", "tool_call", "function_call"),
    "result": ("tool_result", "tool_response", "function_call_output"),
}
_KIND_OF = {name: kind for kind, names in _TYPES.items() for name in names}
_PAYLOADS = ("text", "value", "thinking", "reasoning", "content", "output", "summary", "refusal")


_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "model", "bot", "chatbot", "chatgpt", "ai", "function_call", "tool_call"),
    "tool": ("tool", "observation", "function", "function_response", "tool_response", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_CALLERS = ("function_call", "tool_call")
"""The roles whose content is a call."""
_SPEAKERS = {name: role for name, role in _ROLE_OF.items() if name not in _CALLERS}

_WRITTEN = re.compile(r"""\s*(\[\s*)?\{\s*(["'])\w+\2\s*:""")
_WRITTEN_ROLE = re.compile(rf"""["'](role|from)["']\s*:\s*["']({"|".join(_ROLE_OF)})["']""")

Message = dict[str, Any]
"""A `role` and a text `content`, and where given `reasoning_content`, `tool_calls`, `tool_call_id` and `name`. An
assistant's may have a `weight` other than 1 for all its tokens, and `spans` of its content and `reasoning_spans` of its
reasoning that weigh otherwise."""
Content = str | list[Message]


class Span(NamedTuple):
    """Characters of a plain completion, or of a message's content, whose tokens have a weight of their own."""

    start: int
    end: int
    weight: float


@dataclass(frozen=True)
class Example:
    """A row in any layout: a prompt with no completion, with one, or with a chosen and a rejected one."""

    prompt: Content
    completions: Sequence[Content] = ()
    whole: bool = False
    """Supervised training covers the prompt too: all of a text, or every assistant turn of a conversation."""
    spans: Sequence[Sequence[Span]] = ()
    """For each completion."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template."""
    prefill: bool = False
    """The prompt's last message is the start of the assistant's reply, which each completion continues."""
    opening: str | None = None
    """The first question in a text prompt that runs on past it. Rows that open alike are held out together."""

    @property
    def has_empty_prompt(self) -> bool:
        """Whether the prompt is nothing but white space."""
        texts = [self.prompt] if isinstance(self.prompt, str) else [turn["content"] for turn in self.prompt]
        return not any(text.strip() for text in texts)


def to_messages(value: Any, what: str, unread: set[str] | None = None) -> list[Message]:
    """Turns in any spelling as `Message`s. `unread` gets the keys that are not used, each as `WHAT.key`."""
    turns = to_list(value, what)
    _check_count(turns, what)
    messages: list[Message] = []
    parts = set()
    for number, turn in enumerate(turns, 1):
        # Most turns are a role and a text, and reading is the part of preparing data that stays in one process.
        if type(turn) is dict and len(turn) == 2:
            name, text = turn.get("role") or turn.get("from"), turn.get("content") or turn.get("value")
            if type(text) is str and type(name) is str and name in _SPEAKERS:
                messages.append({"role": _SPEAKERS[name], "content": text})
                continue
        blocks = MessageParts(f"message {number} of {what}")
        parsed, is_part = _read_turn(turn, blocks)
        messages += parsed
        if is_part:
            parts.add(len(messages) - 1)
        if unread is not None:
            unread.update(f"{what}.{key}" for key in blocks.unread)
    _check_count(messages, what)
    return _joined(messages, parts) if parts else messages


def to_content(value: Any, what: str, unread: set[str] | None = None) -> Content:
    """A text or messages, whichever the value is."""
    return to_text(value, what) if isinstance(value, (str, int, float)) else to_messages(value, what, unread)


def decoded(cell: Any, what: str) -> Any:
    """The turns in a text that holds turns and nothing else, as a table's cell does. Any other cell as it is."""
    if not (isinstance(cell, str) and _WRITTEN.match(cell) and _WRITTEN_ROLE.search(cell)):
        return cell
    try:
        turns = to_list(cell, what)
    except CoachError:
        if cell.lstrip().startswith("[") and cell.rstrip().endswith("}]"):
            raise
        return cell
    return turns if has_turns(turns) else cell


def has_turns(cell: Any) -> bool:
    """Whether a cell is a list of messages, and not of something else."""
    return isinstance(cell, list) and any(isinstance(item, Mapping) and item.keys() & {"role", "from"} for item in cell)


def to_tools(value: Any) -> list[dict[str, Any]]:
    """Function schemas, each in the wrapper that templates expect."""
    tools = to_list(value, "tools")
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise CoachError(f"tools must be a list of JSON schemas, not {brief(value)}")
    return [tool if "function" in tool else {"type": "function", "function": _function(tool)} for tool in tools]


def split_thought(message: Message) -> tuple[str, str]:
    """A turn's reasoning, if it has any, and its answer."""
    if "reasoning_content" in message:
        return message["reasoning_content"].strip(), message["content"]
    thought, closed, answer = message["content"].partition("</think>")
    return (thought.strip().removeprefix("<think>").strip(), answer.lstrip()) if closed else ("", message["content"])


@dataclass
class MessageParts:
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
            is_block = not from_tool and _kind_of(content) and not content.keys().isdisjoint(_PAYLOADS)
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
        pieces = [(text, scale * weight) for text, scale in self._pieces(reasoning) if text]
        if self.reasoning and pieces:
            self.reasoning.append(("\n\n", min(self.reasoning[-1][1], pieces[0][1])))
        self.reasoning += pieces

    def add_call(self, call: Any, weight: float = 1.0) -> None:
        """Add a call, with or without OpenAI's `function` around its name and arguments."""
        outer = _fields_of(call, self.what, media=False) if isinstance(call, Mapping) else {}
        function = outer.pop("function", None)
        inner = _fields_of(function, self.what, media=False) if isinstance(function, Mapping) else outer
        if not isinstance(name := inner.pop("name", None), str):
            raise CoachError(f"a tool call in {self.what} needs a name and arguments, not {brief(call)}")
        written = _pop_first(inner, "arguments", "parameters", "args", "input")
        arguments = {} if isinstance(written, str | list | None) and is_blank(written) else written
        arguments = to_object(arguments, f"the arguments in {self.what}")
        normal: dict[str, Any] = {"type": "function", "function": {"name": name, "arguments": arguments}}
        if number := _pop_first(outer, "call_id", "id"):
            normal["id"] = number
        self.calls.append((normal, weight * self._weight(outer)))
        outer.pop("type", None)
        self._leave(outer | inner, "tool_calls")

    def _add_block(self, block: Any) -> None:
        fields = _fields_of(block, self.what) if isinstance(block, Mapping) else {"type": type(block).__name__}
        name = fields.pop("type", "text")
        kind, weight = _KIND_OF.get(str(name)), self._weight(fields)
        if kind == "call" and "value" not in fields:
            self.add_call(fields, weight)
            return
        payload = _pop_first(fields, *_PAYLOADS)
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
        if number := _pop_first(fields, "tool_use_id", "tool_call_id", "call_id"):
            result["tool_call_id"] = number
        if not fields.get("is_error"):
            fields.pop("is_error", None)
        self.results.append(result)

    def _pieces(self, content: Any, *, from_tool: bool = False) -> list[Piece]:
        inner = MessageParts(self.what, marks=self.marks, unread=self.unread)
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


def _kind_of(block: Mapping[Any, Any]) -> str | None:
    """`text`, `reasoning`, `call` or `result`, if the object's type is that of such a block."""
    return _KIND_OF.get(str(block.get("type")))


def _fields_of(holder: Mapping[Any, Any], what: str, *, media: bool = True) -> dict[str, Any]:
    """The fields of a message or a block that are not null, under folded names. With `media`, media are refused."""
    fields = {fold(key): value for key, value in holder.items() if value is not None}
    if media and _has_media_type(fields):
        raise CoachError(
            f"{what} has a part of the type {fields['type']!r}, which is not text: coach trains on text only"
        )
    if media:
        refuse_media(fields, what)
    return fields


def _pop_first(fields: dict[str, Any], *names: str) -> Any:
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
    return bool(_kind_of(part)) or _has_media_type(part) or untyped_text


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Anthropic and MCP have their own names for the parameters, and OpenAI's newer tools have no wrapper."""
    return {
        "parameters" if key in ("input_schema", "inputSchema") else key: value
        for key, value in tool.items()
        if key != "cache_control" and not (key == "type" and value in ("function", "custom"))
    }


def _check_count(turns: list[Any], what: str) -> None:
    if len(turns) > MAX_MESSAGES:
        raise CoachError(f"{what} has {len(turns):,} messages, past the limit of {MAX_MESSAGES:,}: split it")


def _read_turn(turn: Any, blocks: MessageParts) -> tuple[list[Message], bool]:
    """A message for each result of a tool in the turn and one for the rest, and whether it is only part of a turn."""
    if not isinstance(turn, Mapping):
        raise CoachError(f"{blocks.what} must be an object with a role and a content, not {brief(turn)}")
    fields = _fields_of(turn, blocks.what)
    name = _pop_first(fields, "role", "from")
    # In OpenAI's Responses API a thought, a call or a result is an item of its own, with no role.
    if item := name is None and _kind_of(fields) in ("reasoning", "call", "result"):
        name, fields = "tool" if _kind_of(fields) == "result" else "assistant", {"content": [fields]}
    kind = fold(fields.pop("type", None))
    if (name := kind if name is None and kind in _ROLE_OF else name) is None or fold(name) not in _ROLE_OF:
        problem = "no role" if name is None else f"the role {brief(fold(name))}"
        raise CoachError(f"{blocks.what} has {problem}: give it one of {', '.join(_ROLES)}")
    name, marks = fold(name), pop_marks(fields, blocks.what)
    _fill(blocks, fields, name)
    message = _message(_ROLE_OF[name], blocks, combined(marks))
    message |= {key: fields.pop(key) for key in ("name", "tool_call_id") if key in fields}
    # Messages that were read before keep their spans.
    for key in ("spans", "reasoning_spans"):
        if isinstance(spans := fields.get(key), list) and spans and all(isinstance(span, Span) for span in spans):
            message[key] = fields.pop(key)
    if message["role"] != "assistant":
        blocks.unread.update(blocks.marks, (mark for mark, weight in marks.items() if weight))
    blocks.unread.update(key for key, value in fields.items() if not is_blank(value))
    only_results = blocks.results and not (message["content"] or blocks.calls or blocks.reasoning)
    return blocks.results + ([] if only_results else [message]), item or name == "tool_call"


def _fill(blocks: MessageParts, fields: dict[str, Any], name: str) -> None:
    """Move a turn's text, reasoning and calls from its fields to its blocks."""
    content, calls = (
        _pop_first(fields, "content", "value", "refusal"),
        _pop_first(fields, "tool_calls", "function_call"),
    )
    reasoning = _pop_first(fields, "reasoning_content", "reasoning", "thinking")
    if name in _CALLERS and is_blank(calls):
        content, calls = "", content
    if content is None and is_blank(calls) and is_blank(reasoning):
        raise CoachError(f"{blocks.what} has no content")
    if _ROLE_OF[name] == "tool" and isinstance(content, bool | list) and content in (True, False, []):
        content = json.dumps(content)  # what a function returned
    if reasoning is not None:
        blocks.add_reasoning(reasoning)
    if content is not None:
        blocks.add_content(content, from_tool=_ROLE_OF[name] == "tool")
    if not is_blank(calls):
        for call in to_list(calls, f"the tool calls in {blocks.what}"):
            blocks.add_call(call)
    for prefix, pieces in (("", blocks.text), ("reasoning_", blocks.reasoning)):
        if not is_blank(details := _pop_first(fields, f"{prefix}train_detail", f"{prefix}training_detail")):
            pieces[:] = detailed("".join(text for text, _ in pieces), details, blocks.what)
            if any(weight for _, weight in pieces):
                blocks.marks.add(f"{prefix}train_detail")


def _message(role: str, blocks: MessageParts, weight: float) -> Message:
    message: Message = {"role": role, "content": "".join(text for text, _ in blocks.text)}
    if blocks.calls:
        message["tool_calls"] = [call for call, _ in blocks.calls]
    if blocks.reasoning:
        message["reasoning_content"] = "".join(text for text, _ in blocks.reasoning)
    if not weight:
        return message | {"weight": 0}
    if role != "assistant":
        return message
    of_calls = {scale for _, scale in blocks.calls}
    of_parts = of_calls | {scale for text, scale in (*blocks.text, *blocks.reasoning) if text}
    if of_parts == {0}:
        return message | {"weight": 0}
    if len(of_calls) > 1 or of_calls == {0}:
        raise CoachError(
            f"{blocks.what} marks a tool call otherwise than the rest of its turn, but a call is trained on with the "
            "turn that makes it: move the mark to the message"
        )
    whole = weight * next(iter(of_calls), 1.0)
    weights = {
        "weight": None if whole == 1 else whole,
        "spans": _spans(blocks.text, weight, whole),
        "reasoning_spans": _spans(blocks.reasoning, weight, whole),
    }
    return message | {key: value for key, value in weights.items() if value}


def _spans(pieces: list[Piece], scale: float, usual: float) -> list[Span]:
    spans, start = [], 0
    for text, weight in pieces:
        if text and weight * scale != usual:
            spans.append(Span(start, start + len(text), weight * scale))
        start += len(text)
    return spans


def _joined(messages: list[Message], parts: set[int]) -> list[Message]:
    """ms-swift and OpenAI's Responses API write each call of a turn as a message, and the latter its thought too."""
    joined = messages[:1]
    for i, message in enumerate(messages[1:], 1):
        last = joined[-1]
        one_turn = last["role"] == message["role"] == "assistant"
        after_thought = i - 1 in parts and not (last["content"] or "tool_calls" in last)
        if one_turn and after_thought and "reasoning_content" not in message:
            joined[-1] = last | message
        elif one_turn and i in parts and "tool_calls" in message and last.get("weight") == message.get("weight"):
            joined[-1] = last | {"tool_calls": [*last.get("tool_calls", ()), *message["tool_calls"]]}
        else:
            joined.append(message)
    return joined
