"""What a model wrote, as a message with its reasoning and tool calls: the reverse of what its chat template does."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from coach.data.groups import shared_length
from coach.data.messages import Message
from coach.data.syntax import TAG
from coach.data.templates import PROBE, REPLY, USER, Tools, probe_call, probe_tool
from coach.data.turns import TurnTokenizer
from coach.errors import CoachError

PROBE_NAME = "zq7name"
_KEYS, _VALUES = ("zq7a", "zq7b"), ("Zq7first", "Zq7second")
_ARGUMENTS = dict(zip(_KEYS, _VALUES, strict=True))
_NAME = r"[\w.-]+"
_BARE_OBJECT = re.compile(r'\A\s*(?:<\|\w+\|>)?(?=\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)"\s*:)', re.DOTALL)
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_REQUOTED = {"\\'": "'", '"': '\\"'}

Write = Callable[..., str]
"""Gives a turn's text for a call of `PROBE_NAME` with each of the given arguments, or "" if it cannot be written."""


class ResponseParser:
    """Reasoning in `<think>` tags stays in the content. In any other syntax it becomes `reasoning_content`."""

    def __init__(self, turns: TurnTokenizer) -> None:
        self._turns, self._syntax = turns, turns.syntax

    def parse(self, text: str, context: str, tools: Tools = ()) -> Message:
        """The message for `text`, which was drawn after `context` and has no stop token.

        With `tools`, it has `tool_calls`, or `invalid_tool_call` and all of the text if one does not parse. A call in
        the reasoning is only a thought.
        """
        if (header := self._syntax.header.strip()) and text.startswith(header):  # as after Gemma 4's tool results
            text = text.removeprefix(header).lstrip()
        marks, message = self._syntax.thought_marks, {"role": "assistant", "content": ""}
        opened = self._syntax.opens_thought(context) or text.lstrip().startswith(marks.opening.strip())
        thought, closed, answer = text.partition(marks.closing_tag)
        if marks.closing_tag == "</think>":
            inline, answer = (thought + closed, answer) if closed or opened else ("", text)
        elif opened:
            inline, message["reasoning_content"] = "", thought.strip().removeprefix(marks.opening.strip()).strip()
        else:
            inline, answer = "", text
        try:
            content, calls = self._split_calls(answer, text, context, tools) if tools else (answer, [])
        except ValueError as error:
            if isinstance(error, CoachError):
                raise
            return message | {"content": inline + answer, "invalid_tool_call": True}
        content = inline + self._strip_frame(content, bool(calls))
        return message | ({"content": content.rstrip(), "tool_calls": calls} if calls else {"content": content})

    def check_calls(self) -> None:
        """Refuse a template whose calls cannot be read: each would pass for an answer."""
        if not self._calls and not self._syntax.template.response_template:
            raise CoachError(
                f"the chat template writes a tool call as {self._written({'x': 'y'}).strip()!r}, a form that coach "
                "does not read. Give the tokenizer a response_template, or give a chat_template that leaves tools out, "
                "and coach describes them and a form to the model"
            )

    def _split_calls(self, answer: str, text: str, context: str, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
        """What the turn says beside its calls, and those."""
        self.check_calls()
        start = self._calls.start(answer) if self._calls else None
        if answer and (parsed := self._by_response_template(text, context, tools)).get("tool_calls"):
            content = answer[:start] if start is not None else parsed.get("content") or ""
            return content, parsed["tool_calls"]
        if start is None or not self._calls:
            return answer, []
        after, calls = self._calls.parse(answer, tools)
        return answer[:start] + after * self._text_follows_calls, calls

    def _by_response_template(self, text: str, context: str, tools: Tools) -> Message:
        """A model's makers know forms that its chat template never writes."""
        if not (template := self._syntax.template.response_template):
            return {}
        from transformers.utils.chat_parsing import parse_response

        try:
            parsed = parse_response(text + self._syntax.end_of_call, template, prefix=context, tools=list(tools))
            calls = [call.get("function", call) for call in parsed.get("tool_calls") or ()]
            return parsed | {"tool_calls": [_normal_call(call["name"], call.get("arguments") or {}) for call in calls]}
        except Exception as error:  # it fails in many ways on what a model may write
            raise ValueError("a call does not parse") from error

    def _strip_frame(self, text: str, has_calls: bool) -> str:
        """Some templates put marks around the answer, such as the name of a channel."""
        openings, closing = self._frames
        if openings and (match := re.search("|".join(map(re.escape, openings)), text)):
            text = text[match.end() :]
            return text[
                : min((text.index(token) for token in self._syntax.template.control if token in text), default=None)
            ]
        return "" if openings and has_calls else text.removesuffix(closing)

    @cached_property
    def _frames(self) -> tuple[list[str], str]:
        """What may open the text of a turn, and what closes it."""
        plain, _, closing = self._reply(REPLY).partition(PROBE)
        if not (plain := _after_thought(plain).strip()):
            return [], closing
        beside_call, has_text, _ = self._reply(probe_call({"x": "y"}) | REPLY).partition(PROBE)
        has_frame = has_text and beside_call.strip() != self._syntax.thought_marks.opening.strip()
        return [plain, *filter(None, [_after_thought(beside_call).strip()] if has_frame else [])], closing

    @cached_property
    def _text_follows_calls(self) -> bool:
        return PROBE in self._reply(probe_call({"x": "y"}, name=PROBE_NAME) | REPLY).partition(PROBE_NAME)[2]

    @cached_property
    def _calls(self) -> CallParser | None:
        try:
            return CallParser(self._written, set(TAG.findall(self._reply(REPLY | {"reasoning_content": PROBE}))))
        except ValueError:
            return None

    def _written(self, *arguments: dict[str, Any]) -> str:
        return _after_thought(self._reply(probe_call(*arguments, name=PROBE_NAME)))

    def _reply(self, message: Message) -> str:
        """What a model writes for `message`, or "" if the template refuses it."""
        try:
            tools = [probe_tool(PROBE_NAME)] * ("tool_calls" in message)
            messages, offered = self._turns.adapt([USER, message], tools, set())
            return self._syntax.reply(
                messages, offered, self._syntax.template.render(messages[:-1], offered, opening=True)
            )[0]
        except CoachError:
            return ""


def _after_thought(text: str) -> str:
    """Without the empty thought that some templates write."""
    return text.rpartition("</think>")[2]


class _Call(NamedTuple):
    name: Any
    arguments: Any
    end: int


_Read = Callable[[str, int, Tools], _Call]
"""Reads the call at a position, or raises `ValueError`."""


class CallParser:
    """Reads tool calls in the syntax that a chat template shows on probe calls.

    A call is one JSON object with the name and the arguments, or a name followed by its arguments: as JSON, as another
    bracketed literal, or with tags around each. What stands before, between and after calls is taken from the probes.
    Raises `ValueError` if they show none of these forms. `framing` are the tags that any turn may have.
    """

    def __init__(self, write: Write, framing: set[str]) -> None:
        single = write(_ARGUMENTS)
        start, self._read = _as_object(single) or _after_name(single, write)
        opening = single[:start].rpartition(PROBE_NAME)[2]
        while (tag := TAG.match(opening.lstrip())) and tag[0] in framing:
            opening = opening.lstrip()[tag.end() :]
        if opening := opening.strip():
            self._opening = re.compile(_flexible_pattern(opening) + r"\s*")
            self._attempt = re.compile(re.escape(_words(opening)[0]))
        else:  # a bare object is a call only at the start of the answer
            self._opening = self._attempt = _BARE_OBJECT
        end = self._read(single, start, ()).end
        self._closing, between = re.compile(rf"\s*{_flexible_pattern(single[end:])}"), ";"
        double = write(_ARGUMENTS, _ARGUMENTS)
        if double.count(_VALUES[0]) == 2:
            between = double[end : len(double) - len(single) + start]
        self._between = re.compile(rf"\s*{_flexible_pattern(between).replace(PROBE_NAME, _NAME)}\s*(?=[\w{{])")
        if self.parse(single, ())[1] != [_normal_call(PROBE_NAME, _ARGUMENTS)]:
            raise ValueError("the probe call is not read back")

    def start(self, text: str) -> int | None:
        """Where `text` begins to call tools, or tries to."""
        return match.start() if (match := self._attempt.search(text)) else None

    def parse(self, text: str, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
        """The text after the last call, and the calls. Raises `ValueError` if one of them is broken."""
        calls, end = list[dict[str, Any]](), 0
        while match := (calls and self._between.match(text, end)) or self._opening.search(text, end):
            try:
                name, arguments, end = self._read(text, match.end(), tools)
                calls.append(_normal_call(name, arguments))
            except RecursionError:
                raise ValueError("a call is nested too deeply") from None
        if self._attempt.search(text, end):
            raise ValueError("a call does not open as it should")
        return text[closed.end() if (closed := self._closing.match(text, end)) else end :], calls


def _as_object(single: str) -> tuple[int, _Read] | None:
    try:
        start = single.rindex("{", 0, single.rindex("{", 0, single.index(_KEYS[0])))
        keys = {str(value): key for key, value in _json_at(single, start)[0].items()}
        name_key = keys[PROBE_NAME]
    except (ValueError, KeyError):
        return None
    arguments_keys = [key for value, key in keys.items() if _KEYS[0] in value] + ["arguments", "parameters"]

    def read(text: str, pos: int, tools: Tools) -> _Call:
        call, end = _json_at(text, pos)
        arguments: Any = next((call[key] for key in arguments_keys if key in call), {})
        return _Call(call.get(name_key), json.loads(arguments) if isinstance(arguments, str) else arguments, end)

    return start, read


def _after_name(single: str, write: Write) -> tuple[int, _Read]:
    start = single.rindex(PROBE_NAME, 0, single.index(_KEYS[0]))
    numbers = write(dict.fromkeys(_KEYS, 7))
    before_text, before_number = _text_between(single, _KEYS[0], _VALUES[0]), _text_between(numbers, _KEYS[0], "7")
    gap = single[start + len(PROBE_NAME) : single.index(_KEYS[0])]
    if not (bracket := re.search(r"""[{(](?=[\s"']*$)""", gap)):
        return start, _tagged(single, gap, before_text, before_number)
    literal: Callable[[str, int], tuple[dict[str, Any], int]] = _json_at
    try:
        _json_at(single, start + len(PROBE_NAME) + bracket.start())
    except ValueError:
        literal = _literal(before_text.removeprefix(before_number), escapes="\\\\" in write({_KEYS[0]: "\\"}))
    # A template may write an id or a content type after the name, and a model may word that otherwise.
    head = re.compile(
        rf"({_NAME})[^{{}}()]{{0,{bracket.start() and bracket.start() + 40}}}?(?={re.escape(bracket[0])})"
    )

    def read(text: str, pos: int, tools: Tools) -> _Call:
        named = _matched(head, text, pos)
        return _Call(named[1], *literal(text, named.end()))

    return start, read


def _tagged(single: str, gap: str, before_text: str, before_number: str) -> _Read:
    following, last = _text_between(single, _VALUES[0], _KEYS[1]), single.partition(_VALUES[1])[2]
    shared = shared_length(following, last)
    after_value, before_key = following[:shared], following[shared:]
    head = re.compile(rf"({_NAME})\s*{_flexible_pattern(gap.removesuffix(before_key))}")
    marks = rf"(?:(?P<text>{_flexible_pattern(before_text)})|{_flexible_pattern(before_number)})"
    key = re.compile(rf'\s*{_flexible_pattern(before_key)}(?P<key>[^<>"\n]+)\s*{marks}')
    value_end, tail = (
        re.compile(_flexible_pattern(after_value)),
        re.compile(rf"\s*{_flexible_pattern(last[shared:].split('>')[0])}>?"),
    )
    padding = before_text[len(before_text.rstrip()) :], after_value[: -len(after_value.lstrip())]

    def read(text: str, pos: int, tools: Tools) -> _Call:
        named = _matched(head, text, pos)
        schema: Any = next((tool["function"] for tool in tools if tool["function"].get("name") == named[1]), {})
        kinds, arguments, pos = schema.get("parameters", {}).get("properties", {}), {}, named.end()
        while (opened := key.match(text, pos)) and (closed := value_end.search(text, opened.end())):
            value = text[opened.end() : closed.start()].removeprefix(padding[0]).removesuffix(padding[1])
            # Unless the tags say which values are texts, the tool's schema does.
            is_text = opened["text"] if before_text != before_number else "string" in _types(kinds.get(opened["key"]))
            arguments[opened["key"]], pos = value if is_text else _value(value), closed.end()
        return _Call(named[1], arguments, _matched(tail, text, pos).end())

    return read


def _literal(quote: str, *, escapes: bool) -> Callable[[str, int], tuple[Any, int]]:
    """Reads Python's keyword arguments, and objects with bare keys whose texts stand between `quote`s."""
    delimiter = re.escape(quote) if quote.strip("\"'") else "(?!)"
    escaped, unescaped = (
        re.compile(
            rf"""\s*(?:{delimiter}(?P<raw>.*?){delimiter}|(?P<quote>["']){quoted}|(?P<mark>[][(){{}},:=])"""
            r"""|(?P<word>[^][(){},:=\s"']+))""",
            re.DOTALL,
        )
        # Without escapes, a quote ends a text only before the next argument or the end of the call.
        for quoted in (r"(?P<quoted>(?:\\.|[^\\])*?)(?P=quote)", r"(?P<quoted>.*?)(?P=quote)(?=, ?\w+=|\)[],\s])")
    )

    def read(text: str, pos: int) -> tuple[Any, int]:
        written: list[str] = []
        depth = 0
        while not written or depth:
            match = _matched(escaped if escapes or depth > 1 else unescaped, text, pos)
            pos = match.end()
            if mark := match["mark"]:
                depth += (mark in "([{") - (mark in ")]}")
                written.append({"(": "{", ")": "}", "=": ":"}.get(mark, mark))
            elif word := match["word"]:
                is_key = text[pos : pos + 8].lstrip().startswith((":", "="))
                written.append(json.dumps(word) if is_key else _PYTHON.get(word, word))
            elif match["quote"] and (escapes or depth > 1):
                written.append('"' + re.sub(r'\\.|"', lambda m: _REQUOTED.get(m[0], m[0]), match["quoted"]) + '"')
            else:
                written.append(json.dumps(match["quoted"] if match["quote"] else match["raw"]))
        return json.loads("".join(written), strict=False), pos

    return read


def _value(text: str) -> Any:
    """Some templates write JSON, and others as Python prints."""
    stripped = text.strip()
    with suppress(ValueError):
        return json.loads(_PYTHON.get(stripped, stripped))
    with suppress(ValueError):
        if stripped.startswith(("[", "{")) and (parsed := _literal("", escapes=True)(stripped, 0))[1] == len(stripped):
            return parsed[0]
    return text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    kind = schema.get("type")
    return [
        *(kind if isinstance(kind, list) else [kind]),
        *(t for option in schema.get("anyOf", ()) for t in _types(option)),
    ]


def _normal_call(name: Any, arguments: Any) -> dict[str, Any]:
    """A call as a message holds it. Raises `ValueError` if no tool could take it."""
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and an object of arguments")
    json.dumps([name, arguments], ensure_ascii=False).encode()  # half of a surrogate pair cannot be tokenised
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _json_at(text: str, pos: int) -> tuple[dict[str, Any], int]:
    if not text.startswith("{", pos):
        raise ValueError("an object is missing")
    return json.JSONDecoder().raw_decode(text, pos)


def _matched(pattern: re.Pattern[str], text: str, pos: int) -> re.Match[str]:
    if not (match := pattern.match(text, pos)):
        raise ValueError("a part of the call is missing")
    return match


def _text_between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s>\]]*[>\]]|[^\s>\]]+", text)


def _flexible_pattern(text: str) -> str:
    """A pattern for `text` with any white space between its words and tags."""
    return r"\s*".join(map(re.escape, _words(text)))
