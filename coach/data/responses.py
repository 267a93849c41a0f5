"""What a model wrote, as a message: the reverse of what its chat template does."""

import re
from functools import cached_property
from typing import Any

from coach.data.calls import TRIAL_NAME, CallParser, normal_call
from coach.data.records import Message
from coach.data.syntax import TAG
from coach.data.templates import PROBE, REPLY, USER, Tools, calling, trial_tool
from coach.data.turns import Turns
from coach.errors import CoachError


class ResponseParser:
    """Reasoning in `<think>` tags stays in the content. In any other syntax it becomes `reasoning_content`."""

    def __init__(self, turns: Turns) -> None:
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
            said, calls = self._calls_apart(answer, text, context, tools) if tools else (answer, [])
        except ValueError as error:
            if isinstance(error, CoachError):
                raise
            return message | {"content": inline + answer, "invalid_tool_call": True}
        content = inline + self._unframed(said, bool(calls))
        return message | ({"content": content.rstrip(), "tool_calls": calls} if calls else {"content": content})

    def check_calls(self) -> None:
        """Refuse a template whose calls cannot be read: each would pass for an answer."""
        if not self._calls and not self._syntax.template.response_template:
            raise CoachError(
                f"the chat template writes a tool call as {self._written({'x': 'y'}).strip()!r}, a form that coach "
                "does not read. Give the tokenizer a response_template, or give a chat_template that leaves tools out, "
                "and coach describes them and a form to the model"
            )

    def _calls_apart(self, answer: str, text: str, context: str, tools: Tools) -> tuple[str, list[dict[str, Any]]]:
        """What the turn says beside its calls, and those."""
        self.check_calls()
        start = self._calls.start(answer) if self._calls else None
        if answer and (parsed := self._by_response_template(text, context, tools)).get("tool_calls"):
            said = answer[:start] if start is not None else parsed.get("content") or ""
            return said, parsed["tool_calls"]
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
            return parsed | {"tool_calls": [normal_call(one["name"], one.get("arguments") or {}) for one in calls]}
        except Exception as error:  # it fails in many ways on what a model may write
            raise ValueError("a call does not parse") from error

    def _unframed(self, text: str, has_calls: bool) -> str:
        """Some templates put marks around the answer, such as the name of a channel."""
        openings, closing = self._frames
        if openings and (found := re.search("|".join(map(re.escape, openings)), text)):
            text = text[found.end() :]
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
        beside_call, found, _ = self._reply(calling({"x": "y"}) | REPLY).partition(PROBE)
        own = found and beside_call.strip() != self._syntax.thought_marks.opening.strip()
        return [plain, *filter(None, [_after_thought(beside_call).strip()] if own else [])], closing

    @cached_property
    def _text_follows_calls(self) -> bool:
        return PROBE in self._reply(calling({"x": "y"}, name=TRIAL_NAME) | REPLY).partition(TRIAL_NAME)[2]

    @cached_property
    def _calls(self) -> CallParser | None:
        try:
            return CallParser(self._written, set(TAG.findall(self._reply(REPLY | {"reasoning_content": PROBE}))))
        except ValueError:
            return None

    def _written(self, *arguments: dict[str, Any]) -> str:
        return _after_thought(self._reply(calling(*arguments, name=TRIAL_NAME)))

    def _reply(self, message: Message) -> str:
        """What a model writes for `message`, or "" if the template refuses it."""
        try:
            tools = [trial_tool(TRIAL_NAME)] * ("tool_calls" in message)
            messages, offered = self._turns.adapt([USER, message], tools, set())
            return self._syntax.reply(
                messages, offered, self._syntax.template.render(messages[:-1], offered, opening=True)
            )[0]
        except CoachError:
            return ""


def _after_thought(text: str) -> str:
    """Without the empty thought that some templates write."""
    return text.rpartition("</think>")[2]
