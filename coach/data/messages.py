"""Turns as OpenAI, Anthropic, ShareGPT and other trainers write them, to the messages that chat templates take."""

import json
import re
from collections.abc import Mapping
from typing import Any

from coach.data.blocks import Blocks, fields_of, kind_of, pop_first
from coach.data.cells import brief, fold, is_blank, to_list, to_text
from coach.data.marks import Piece, combined, detailed, pop_marks
from coach.data.records import MAX_MESSAGES, Content, Message, Span
from coach.errors import CoachError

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
        blocks = Blocks(f"message {number} of {what}")
        found, is_part = _read_turn(turn, blocks)
        messages += found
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
    return isinstance(cell, list) and any(isinstance(one, Mapping) and one.keys() & {"role", "from"} for one in cell)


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


def _read_turn(turn: Any, blocks: Blocks) -> tuple[list[Message], bool]:
    """A message for each result of a tool in the turn and one for the rest, and whether it is only part of a turn."""
    if not isinstance(turn, Mapping):
        raise CoachError(f"{blocks.what} must be an object with a role and a content, not {brief(turn)}")
    fields = fields_of(turn, blocks.what)
    name = pop_first(fields, "role", "from")
    # In OpenAI's Responses API a thought, a call or a result is an item of its own, with no role.
    if item := name is None and kind_of(fields) in ("reasoning", "call", "result"):
        name, fields = "tool" if kind_of(fields) == "result" else "assistant", {"content": [fields]}
    kind = fold(fields.pop("type", None))
    if (name := kind if name is None and kind in _ROLE_OF else name) is None or fold(name) not in _ROLE_OF:
        found = "no role" if name is None else f"the role {brief(fold(name))}"
        raise CoachError(f"{blocks.what} has {found}: give it one of {', '.join(_ROLES)}")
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


def _fill(blocks: Blocks, fields: dict[str, Any], name: str) -> None:
    """Move a turn's text, reasoning and calls from its fields to its blocks."""
    content, calls = pop_first(fields, "content", "value", "refusal"), pop_first(fields, "tool_calls", "function_call")
    reasoning = pop_first(fields, "reasoning_content", "reasoning", "thinking")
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
        if not is_blank(details := pop_first(fields, f"{prefix}train_detail", f"{prefix}training_detail")):
            pieces[:] = detailed("".join(text for text, _ in pieces), details, blocks.what)
            if any(weight for _, weight in pieces):
                blocks.marks.add(f"{prefix}train_detail")


def _message(role: str, blocks: Blocks, weight: float) -> Message:
    message: Message = {"role": role, "content": "".join(text for text, _ in blocks.text)}
    if blocks.calls:
        message["tool_calls"] = [call for call, _ in blocks.calls]
    if blocks.reasoning:
        message["reasoning_content"] = "".join(text for text, _ in blocks.reasoning)
    if not weight:
        return message | {"weight": 0}
    if role != "assistant":
        return message
    of_calls = {own for _, own in blocks.calls}
    of_parts = of_calls | {own for text, own in (*blocks.text, *blocks.reasoning) if text}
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
    for at, message in enumerate(messages[1:], 1):
        last = joined[-1]
        one_turn = last["role"] == message["role"] == "assistant"
        after_thought = at - 1 in parts and not (last["content"] or "tool_calls" in last)
        if one_turn and after_thought and "reasoning_content" not in message:
            joined[-1] = last | message
        elif one_turn and at in parts and "tool_calls" in message and last.get("weight") == message.get("weight"):
            joined[-1] = last | {"tool_calls": [*last.get("tool_calls", ()), *message["tool_calls"]]}
        else:
            joined.append(message)
    return joined
