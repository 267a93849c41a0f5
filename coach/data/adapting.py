"""A conversation in the form that a chat template writes in full. coach's own syntax is the last resort."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count, takewhile
from typing import Any

from coach.data.cells import Dropped
from coach.data.messages import Message, Span, split_thought
from coach.data.syntax import TurnSyntax
from coach.data.templates import PROBE, REPLY, USER, Escaper, Tools, probe_call, probe_result, probe_tool
from coach.errors import CoachError

_INSTRUCTING = ("system", "developer")
_HOW_TO_CALL = (
    'To call one, write <tool_call>{"name": NAME, "arguments": ARGUMENTS}</tool_call>. '
    "Its result comes back in <tool_response></tool_response>."
)


@dataclass(frozen=True)
class WeightedText:
    """A turn's thought or answer, with the characters that have a weight of their own."""

    text: str
    spans: list[Span]

    def escaped(self, escape: Escaper) -> "WeightedText":
        """As it is rendered."""

        def moved(index: int) -> int:
            return len(escape(self.text[:index]))

        return WeightedText(escape(self.text), [Span(moved(s.start), moved(s.end), s.weight) for s in self.spans])


class MessageAdapter:
    """Rewrites what the template would refuse or drop, and marks typed control tokens as text."""

    def __init__(self, syntax: TurnSyntax) -> None:
        self._syntax, self._template = syntax, syntax.template
        self._written: dict[tuple[str, ...], bool] = {}

    def __call__(self, messages: list[Message], tools: Tools, notes: set[str]) -> tuple[list[Message], Tools]:
        """The messages and tools to render. Each change that a user should know of is added to `notes`."""
        template, roles = self._template, {message["role"] for message in messages}
        messages = [_with_weighted_texts(m) if "spans" in m or "reasoning_spans" in m else m for m in messages]
        if "developer" in roles and not self._knows_developer:
            messages = [
                message | {"role": "system"} if message["role"] == "developer" else message for message in messages
            ]
        if template.system_prompt and not (messages and messages[0]["role"] in _INSTRUCTING):
            messages = [{"role": "system", "content": template.system_prompt}, *messages]
        messages = [
            self._split_reasoning(message) if "</think>" in message["content"] else message for message in messages
        ]
        if tools or "tool" in roles or any("tool_calls" in message for message in messages):
            messages, tools = self._with_tools(messages, tools, notes)
        if any(message["role"] in _INSTRUCTING for message in messages):
            messages = self._with_instructions(messages, notes)
        return list(map(self._escaped, messages)), template.escape(tools)

    def _escaped(self, message: Message) -> Message:
        escape = self._template.escape_reply if message["role"] == "assistant" else self._template.escape
        if len(message) == 2:
            return {"role": message["role"], "content": escape(message["content"])}
        return escape(message) | {"weighted": [part.escaped(escape) for part in message.get("weighted", ())]}

    def _split_reasoning(self, message: Message) -> Message:
        """A template that reads `reasoning_content` may put a thought of its own before one left in the content."""
        if message["role"] != "assistant" or "reasoning_content" in message or not self._syntax.own_thought_marks:
            return message
        if not message["content"].lstrip().startswith("<think>") and not self._opens_thought:
            return message
        thought, answer = split_thought(message)
        return message | {"reasoning_content": thought, "content": answer}

    def _with_tools(self, messages: list[Message], tools: Tools, notes: set[str]) -> tuple[list[Message], Tools]:
        calls_as_text = not self._writes_calls and (bool(tools) or any("tool_calls" in message for message in messages))
        if tools and not self._writes_tools:
            notes.add("the template has no place for tools, so they are listed in the system turn")
            messages, tools = _with_tool_list(messages, tools, _HOW_TO_CALL if calls_as_text else ""), ()
        if self._writes_calls:
            messages = _with_ids(messages)
            if any(map(_has_parallel_calls, messages)) and not self._writes_parallel_calls:
                if any(map(_has_parallel_calls, messages := _one_call_a_turn(messages))):
                    raise Dropped("the chat template takes one call a turn, and parallel calls have no results")
                notes.add("the template takes one call a turn, so parallel calls are made one after the other")
            if any(map(_has_all_parts, messages)) and not self._takes_all_parts:
                notes.add("the template takes text or reasoning before a call, so the text is added to the reasoning")
                messages = [_text_as_thought(message) if _has_all_parts(message) else message for message in messages]
        elif any("tool_calls" in message for message in messages):
            notes.add("the template has no syntax for tool calls, so they are written in coach's <tool_call> tags")
            messages = list(map(_calls_as_tags, messages))
        writes_results = self._knows_tool if calls_as_text else self._writes_results
        if not writes_results and any(message["role"] == "tool" for message in messages):
            notes.add(
                "the template has no syntax for tool results, so they are written in coach's <tool_response> tags"
            )
            messages = _results_as_tags(messages)
        return messages, tools

    def _with_instructions(self, messages: list[Message], notes: set[str]) -> list[Message]:
        leading = list(takewhile(lambda message: message["role"] in _INSTRUCTING, messages))
        rest = messages[len(leading) :]
        if len(leading) > 1 and not self._writes(*(message["role"] for message in leading), "user"):
            notes.add("the template takes one system turn, so those at the start are joined")
            leading = [leading[0] | {"content": "\n\n".join(message["content"] for message in leading)}]
        if leading and not self._writes(leading[0]["role"], "user"):
            notes.add("the template has no system turn, so its text goes into the user's turn")
            return _fold_system_turns([*leading, *rest])
        late = {message["role"] for message in rest}.intersection(_INSTRUCTING)
        first = [message["role"] for message in leading[:1]]
        if not all(self._writes(*first, "user", "assistant", role, "user") for role in late):
            notes.add("the template has no place for a later system turn, so its text goes into the user's turn")
            rest = _fold_system_turns(rest)
        return [*leading, *rest]

    def _writes(self, *roles: str) -> bool:
        if roles not in self._written:
            messages = [{"role": role, "content": f"{PROBE}{i}"} for i, role in enumerate(roles)]
            self._written[roles] = self._template.writes(messages)
        return self._written[roles]

    def _knows(self, role: str, before: list[Message]) -> bool:
        """Many templates print any role's name, and their models have never seen this one."""

        def rendered(name: str) -> str:
            try:
                after = [] if before else [USER]
                text = self._template.render([*before, {"role": name, "content": PROBE}, *after], opening=True)
            except CoachError:
                return ""
            return text.lower().replace("zq7role", role)

        return PROBE.lower() in rendered(role) != rendered("zq7role")

    @cached_property
    def _knows_developer(self) -> bool:
        return self._knows("developer", [])

    @cached_property
    def _knows_tool(self) -> bool:
        return self._knows("tool", [USER, REPLY | {"content": "0"}])

    @cached_property
    def _opens_thought(self) -> bool:
        return self._syntax.opens_thought(self._template.render([USER], opening=True))

    @cached_property
    def _writes_tools(self) -> bool:
        return self._template.writes([USER], [probe_tool(PROBE)])

    @cached_property
    def _writes_calls(self) -> bool:
        return self._template.writes([USER, probe_call({"x": PROBE})], [probe_tool()], opening=False)

    @cached_property
    def _writes_parallel_calls(self) -> bool:
        calls = probe_call({"x": f"{PROBE}0"}, {"x": f"{PROBE}1"})
        return self._template.writes([USER, calls], [probe_tool()], opening=False)

    @cached_property
    def _takes_all_parts(self) -> bool:
        call = probe_call({"x": PROBE}) | {"content": "0", "reasoning_content": "1"}
        return self._template.writes([USER, call], [probe_tool()], opening=False)

    @cached_property
    def _writes_results(self) -> bool:
        asking = probe_call({"x": "0"}) if self._writes_calls else REPLY
        return self._template.writes([USER, asking, probe_result(f"{PROBE}0")], [probe_tool()])


def _with_weighted_texts(message: Message) -> Message:
    """Spans count from the start of a field. A template writes its stripped thought and answer, each in its place."""
    content, (thought, answer) = message["content"], split_thought(message)
    spans, answer = message.get("spans", ()), answer.strip()
    holder, thought_spans = content, spans
    if "reasoning_content" in message:
        holder, thought_spans = message["reasoning_content"], message.get("reasoning_spans", ())
    parts = []
    for text, part_spans, start in (
        (thought, thought_spans, holder.find(thought)),
        (answer, spans, content.rfind(answer)),
    ):
        moved = (Span(max(span.start - start, 0), min(span.end - start, len(text)), span.weight) for span in part_spans)
        parts.append(WeightedText(text, [span for span in moved if span.start < span.end]))
    return {key: value for key, value in message.items() if not key.endswith("spans")} | {"weighted": parts}


def _has_parallel_calls(message: Message) -> bool:
    return len(message.get("tool_calls", ())) > 1


def _has_all_parts(message: Message) -> bool:
    return bool(message.get("tool_calls") and message["content"] and message.get("reasoning_content"))


def _text_as_thought(message: Message) -> Message:
    return message | {"reasoning_content": f"{message['reasoning_content']}\n\n{message['content']}", "content": ""}


def _with_tool_list(messages: list[Message], tools: Sequence[dict[str, Any]], how: str) -> list[Message]:
    """List the tools at the end of the system turn."""
    text = "\n".join(filter(None, ["You have these tools:", *(_json(tool["function"]) for tool in tools), how]))
    if messages and messages[0]["role"] in _INSTRUCTING:
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def _calls_as_tags(message: Message) -> Message:
    calls = [f"<tool_call>{_json(call['function'])}</tool_call>" for call in message.get("tool_calls", ())]
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": "\n".join(filter(None, [message["content"], *calls]))}


def _results_as_tags(messages: list[Message]) -> list[Message]:
    """Write each run of results into one user turn."""
    written: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        text = f"<tool_response>{message['content']}</tool_response>"
        if message["role"] != "tool":
            written.append(message)
        elif previous and previous["role"] == "tool":
            written[-1]["content"] += f"\n{text}"
        else:
            written.append({"role": "user", "content": text})
    return written


def _with_ids(messages: list[Message]) -> list[Message]:
    """Number the calls that have no id, and answer them in order. Mistral's templates demand nine characters."""
    numbers = count()
    waiting: list[dict[str, Any]] = []
    linked = []
    for message in messages:
        if "tool_calls" in message:
            calls = [{"id": f"call{next(numbers):05}"} | call for call in message["tool_calls"]]
            message, waiting = message | {"tool_calls": calls}, list(calls)
        elif message["role"] == "tool" and waiting:
            call = next((call for call in waiting if call["id"] == message.get("tool_call_id")), waiting[0])
            waiting.remove(call)
            message = {"tool_call_id": call["id"], "name": call["function"]["name"]} | message
        linked.append(message)
    return linked


def _one_call_a_turn(messages: list[Message]) -> list[Message]:
    """Give each of a turn's parallel calls a turn of its own, before its result. The last may still lack its result."""
    turns: list[Message] = []
    waiting: list[dict[str, Any]] = []
    asked = 0
    for message in messages:
        if message["role"] == "tool" and len(waiting) > 1:
            call = next((call for call in waiting if call["id"] == message["tool_call_id"]), waiting[0])
            waiting = [other for other in waiting if other is not call]
            turns[asked] |= {"tool_calls": [call]}
            rest = {"role": "assistant", "content": "", "tool_calls": waiting, "weight": turns[asked].get("weight", 1)}
            turns += [message, rest]
            asked = len(turns) - 1
        else:
            waiting, asked = message.get("tool_calls", []), len(turns)
            turns.append(dict(message))
    return turns


def _fold_system_turns(messages: list[Message]) -> list[Message]:
    """Make each system turn a part of the user's turn beside it, or else a user's turn."""
    folded: list[Message] = []
    for previous, message in zip([None, *messages], messages, strict=False):
        roles = {message["role"], previous["role"] if previous else ""}
        if roles <= {"user", *_INSTRUCTING} and roles != {"user"}:
            folded[-1] = folded[-1] | {"content": f"{folded[-1]['content']}\n\n{message['content']}"}
        else:
            folded.append(message | {"role": "user"} if message["role"] in _INSTRUCTING else message)
    return folded


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
