"""Tool calls in what a model wrote, in the syntax that its chat template shows on trial calls.

A call is one JSON object with the name and the arguments, or a name followed by its arguments: as JSON, as another
bracketed literal, or with tags around each. What stands before, between and after calls is taken from the trials.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from coach.data.pairs import shared_length
from coach.data.syntax import TAG
from coach.data.templates import Tools

TRIAL_NAME = "zq7name"
_KEYS, _VALUES = ("zq7a", "zq7b"), ("Zq7first", "Zq7second")
_ARGUMENTS = dict(zip(_KEYS, _VALUES, strict=True))
_NAME = r"[\w.-]+"
_BARE_OBJECT = re.compile(r'\A\s*(?:<\|\w+\|>)?(?=\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)"\s*:)', re.DOTALL)
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_REQUOTED = {"\\'": "'", '"': '\\"'}

Write = Callable[..., str]
"""Gives a turn's text for a call of `TRIAL_NAME` with each of the given arguments, or "" if it cannot be written."""


class _Call(NamedTuple):
    name: Any
    arguments: Any
    end: int


_Read = Callable[[str, int, Tools], _Call]
"""Reads the call at a position, or raises `ValueError`."""


class CallParser:
    """Raises `ValueError` if the trials show no form that it knows. `framing` are the tags that any turn may have."""

    def __init__(self, write: Write, framing: set[str]) -> None:
        one = write(_ARGUMENTS)
        start, self._read = _as_object(one) or _after_name(one, write)
        opening = one[:start].rpartition(TRIAL_NAME)[2]
        while (tag := TAG.match(opening.lstrip())) and tag[0] in framing:
            opening = opening.lstrip()[tag.end() :]
        if opening := opening.strip():
            self._opening = re.compile(_loosely(opening) + r"\s*")
            self._attempt = re.compile(re.escape(_words(opening)[0]))
        else:  # a bare object is a call only at the start of the answer
            self._opening = self._attempt = _BARE_OBJECT
        end = self._read(one, start, ()).end
        self._closing, between = re.compile(rf"\s*{_loosely(one[end:])}"), ";"
        two = write(_ARGUMENTS, _ARGUMENTS)
        if two.count(_VALUES[0]) == 2:
            between = two[end : len(two) - len(one) + start]
        self._between = re.compile(rf"\s*{_loosely(between).replace(TRIAL_NAME, _NAME)}\s*(?=[\w{{])")
        if self.parse(one, ())[1] != [normal_call(TRIAL_NAME, _ARGUMENTS)]:
            raise ValueError("the trial call is not read back")

    def start(self, text: str) -> int | None:
        """Where `text` begins to call tools, or tries to."""
        return found.start() if (found := self._attempt.search(text)) else None

    def parse(self, text: str, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
        """The text after the last call, and the calls. Raises `ValueError` if one of them is broken."""
        calls, end = list[dict[str, Any]](), 0
        while found := (calls and self._between.match(text, end)) or self._opening.search(text, end):
            try:
                name, arguments, end = self._read(text, found.end(), tools)
                calls.append(normal_call(name, arguments))
            except RecursionError:
                raise ValueError("a call is nested too deeply") from None
        if self._attempt.search(text, end):
            raise ValueError("a call does not open as it should")
        return text[closed.end() if (closed := self._closing.match(text, end)) else end :], calls


def _as_object(one: str) -> tuple[int, _Read] | None:
    try:
        start = one.rindex("{", 0, one.rindex("{", 0, one.index(_KEYS[0])))
        keys = {str(value): key for key, value in _json_at(one, start)[0].items()}
        name_key = keys[TRIAL_NAME]
    except (ValueError, KeyError):
        return None
    arguments_keys = [key for value, key in keys.items() if _KEYS[0] in value] + ["arguments", "parameters"]

    def read(text: str, at: int, tools: Tools) -> _Call:
        call, end = _json_at(text, at)
        arguments: Any = next((call[key] for key in arguments_keys if key in call), {})
        return _Call(call.get(name_key), json.loads(arguments) if isinstance(arguments, str) else arguments, end)

    return start, read


def _after_name(one: str, write: Write) -> tuple[int, _Read]:
    start = one.rindex(TRIAL_NAME, 0, one.index(_KEYS[0]))
    numbers = write(dict.fromkeys(_KEYS, 7))
    before_text, before_number = _between(one, _KEYS[0], _VALUES[0]), _between(numbers, _KEYS[0], "7")
    gap = one[start + len(TRIAL_NAME) : one.index(_KEYS[0])]
    if not (bracket := re.search(r"""[{(](?=[\s"']*$)""", gap)):
        return start, _tagged(one, gap, before_text, before_number)
    literal: Callable[[str, int], tuple[dict[str, Any], int]] = _json_at
    try:
        _json_at(one, start + len(TRIAL_NAME) + bracket.start())
    except ValueError:
        literal = _literal(before_text.removeprefix(before_number), escapes="\\\\" in write({_KEYS[0]: "\\"}))
    # A template may write an id or a content type after the name, and a model may word that otherwise.
    head = re.compile(
        rf"({_NAME})[^{{}}()]{{0,{bracket.start() and bracket.start() + 40}}}?(?={re.escape(bracket[0])})"
    )

    def read(text: str, at: int, tools: Tools) -> _Call:
        named = _matched(head, text, at)
        return _Call(named[1], *literal(text, named.end()))

    return start, read


def _tagged(one: str, gap: str, before_text: str, before_number: str) -> _Read:
    following, last = _between(one, _VALUES[0], _KEYS[1]), one.partition(_VALUES[1])[2]
    shared = shared_length(following, last)
    after_value, before_key = following[:shared], following[shared:]
    head = re.compile(rf"({_NAME})\s*{_loosely(gap.removesuffix(before_key))}")
    marks = rf"(?:(?P<text>{_loosely(before_text)})|{_loosely(before_number)})"
    key = re.compile(rf'\s*{_loosely(before_key)}(?P<key>[^<>"\n]+)\s*{marks}')
    value_end, tail = re.compile(_loosely(after_value)), re.compile(rf"\s*{_loosely(last[shared:].split('>')[0])}>?")
    padding = before_text[len(before_text.rstrip()) :], after_value[: -len(after_value.lstrip())]

    def read(text: str, at: int, tools: Tools) -> _Call:
        named = _matched(head, text, at)
        schema: Any = next((tool["function"] for tool in tools if tool["function"].get("name") == named[1]), {})
        kinds, arguments, at = schema.get("parameters", {}).get("properties", {}), {}, named.end()
        while (opened := key.match(text, at)) and (closed := value_end.search(text, opened.end())):
            value = text[opened.end() : closed.start()].removeprefix(padding[0]).removesuffix(padding[1])
            # Unless the tags say which values are texts, the tool's schema does.
            is_text = opened["text"] if before_text != before_number else "string" in _types(kinds.get(opened["key"]))
            arguments[opened["key"]], at = value if is_text else _value(value), closed.end()
        return _Call(named[1], arguments, _matched(tail, text, at).end())

    return read


def _literal(quote: str, *, escapes: bool) -> Callable[[str, int], tuple[Any, int]]:
    """Reads Python's keyword arguments, and objects with bare keys whose texts stand between `quote`s."""
    own = re.escape(quote) if quote.strip("\"'") else "(?!)"
    escaped, unescaped = (
        re.compile(
            rf"""\s*(?:{own}(?P<raw>.*?){own}|(?P<quote>["']){quoted}|(?P<mark>[][(){{}},:=])"""
            r"""|(?P<word>[^][(){},:=\s"']+))""",
            re.DOTALL,
        )
        # Without escapes, a quote ends a text only before the next argument or the end of the call.
        for quoted in (r"(?P<quoted>(?:\\.|[^\\])*?)(?P=quote)", r"(?P<quoted>.*?)(?P=quote)(?=, ?\w+=|\)[],\s])")
    )

    def read(text: str, at: int) -> tuple[Any, int]:
        written: list[str] = []
        depth = 0
        while not written or depth:
            found = _matched(escaped if escapes or depth > 1 else unescaped, text, at)
            at = found.end()
            if mark := found["mark"]:
                depth += (mark in "([{") - (mark in ")]}")
                written.append({"(": "{", ")": "}", "=": ":"}.get(mark, mark))
            elif word := found["word"]:
                is_key = text[at : at + 8].lstrip().startswith((":", "="))
                written.append(json.dumps(word) if is_key else _PYTHON.get(word, word))
            elif found["quote"] and (escapes or depth > 1):
                written.append('"' + re.sub(r'\\.|"', lambda m: _REQUOTED.get(m[0], m[0]), found["quoted"]) + '"')
            else:
                written.append(json.dumps(found["quoted"] if found["quote"] else found["raw"]))
        return json.loads("".join(written), strict=False), at

    return read


def _value(text: str) -> Any:
    """Some templates write JSON, and others as Python prints."""
    stripped = text.strip()
    with suppress(ValueError):
        return json.loads(_PYTHON.get(stripped, stripped))
    with suppress(ValueError):
        if stripped.startswith(("[", "{")) and (found := _literal("", escapes=True)(stripped, 0))[1] == len(stripped):
            return found[0]
    return text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    kind = schema.get("type")
    return [*(kind if isinstance(kind, list) else [kind]), *(t for one in schema.get("anyOf", ()) for t in _types(one))]


def normal_call(name: Any, arguments: Any) -> dict[str, Any]:
    """A call as a message holds it. Raises `ValueError` if no tool could take it."""
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name, and an object of arguments")
    json.dumps([name, arguments], ensure_ascii=False).encode()  # half of a surrogate pair cannot be tokenised
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _json_at(text: str, at: int) -> tuple[dict[str, Any], int]:
    if not text.startswith("{", at):
        raise ValueError("an object is missing")
    return json.JSONDecoder().raw_decode(text, at)


def _matched(pattern: re.Pattern[str], text: str, at: int) -> re.Match[str]:
    if not (found := pattern.match(text, at)):
        raise ValueError("a part of the call is missing")
    return found


def _between(text: str, first: str, second: str) -> str:
    return text.partition(first)[2].partition(second)[0]


def _words(text: str) -> list[str]:
    return re.findall(r"[^\s>\]]*[>\]]|[^\s>\]]+", text)


def _loosely(text: str) -> str:
    """A pattern for `text` with any white space between its words and tags."""
    return r"\s*".join(map(re.escape, _words(text)))
