"""How a chat template writes an assistant's turn: its reasoning, and the token that ends it.

All of it is read off trial conversations, so no model is known by name.
"""

import re
from functools import cached_property
from typing import NamedTuple

from coach.data.messages import split_thought
from coach.data.pairs import shared_length
from coach.data.records import Message
from coach.data.templates import PROBE, REPLY, USER, Template, Tools, calling, result, trial_tool
from coach.errors import CoachError

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_THOUGHT = "Zq7thought"


class ThoughtMarks(NamedTuple):
    """What stands before a turn's reasoning, and between that and the answer."""

    opening: str
    closing: str

    @property
    def closing_tag(self) -> str:
        """The part of `closing` that ends the reasoning, whatever follows."""
        return found[0] if (found := TAG.search(self.closing)) else self.closing.strip()


THINK = ThoughtMarks("<think>\n", "\n</think>\n\n")
"""The usual marks, which coach writes for a template that has none."""


class Syntax:
    """Gives the text that a model writes for a message. `eos` ends a turn that the template leaves open."""

    def __init__(self, template: Template, eos: str) -> None:
        self.template, self.eos = template, eos

    def reply(self, messages: list[Message], tools: Tools, context: str) -> tuple[str, str]:
        """What the model writes after the context to give the last message, and the token with which it stops."""
        message = messages[-1]
        thought, answer = split_thought(message)
        if (text := _rest(self.template.render(messages, tools), context, thought)) is None:
            if thought and (self.closes_thought(context) or self.closes_thought(self._generation_prompt)):
                return self.reply([*messages[:-1], _without_thought(message, answer)], tools, context)
            text = self._as_generated(message, tools, context)
        return self.ended(text, calls="tool_calls" in message)

    def ended(self, text: str, *, calls: bool) -> tuple[str, str]:
        """A rendered turn up to its stop token, and that token. Without one, the model would not learn to stop."""
        own = self.end_of_call if calls else self.end_of_turn
        for stop in (own, self.end_of_turn, self.eos):
            if stop in text:
                return text[: text.rindex(stop)], stop
        return text.rstrip() if own == self.eos else text, own

    def replies_among(self, roles: list[str]) -> list[int]:
        """The assistant's turns that a model could be asked for: not the first, nor one that the template refuses."""
        first = roles.index("user") if "user" in roles and self._needs_user else 0
        return [at for at, role in enumerate(roles) if at > first and role == "assistant"]

    def opens_thought(self, context: str) -> bool:
        """Whether the generation prompt at the end of `context` has begun the reasoning."""
        return context.rstrip().endswith(self.thought_marks.opening.strip())

    def closes_thought(self, context: str) -> bool:
        """Whether it has ended the reasoning too, as with `enable_thinking: false`."""
        return context.rstrip().endswith(self._closed_thoughts)

    @property
    def stops(self) -> set[str]:
        """The tokens with which a model ends its turn."""
        return {self.eos, self.end_of_turn, self.end_of_call}

    @cached_property
    def header(self) -> str:
        """The generation prompt, after the token that ends the user's turn."""
        tokens = self._control_in(self._generation_prompt)
        return self._generation_prompt.partition(tokens[0])[2] if tokens else ""

    @cached_property
    def end_of_turn(self) -> str:
        """The token with which a reply stops."""
        ending = self._after_user([REPLY]).partition(PROBE)[2]
        between = self._after_user([REPLY, USER]).partition(PROBE)[2]
        own = self._control_in(ending.removesuffix(self.header))  # a template may write that unasked
        # A token that only the last turn has, such as a closing EOS, ends a reply only if there is no other.
        lasting = [token for at, token in enumerate(own) if self._control_in(between)[: at + 1] == own[: at + 1]]
        return next(iter(lasting[-1:] or own[:1]), None) or (self.eos if ending else self._opening_token(between))

    @cached_property
    def end_of_call(self) -> str:
        """The token with which a turn that calls tools stops."""
        call = calling({"x": PROBE})
        if not self.template.writes([USER, call], [trial_tool()], opening=False):
            return self.end_of_turn
        ending = self._after_user([call], [trial_tool()]).partition(PROBE)[2]
        if self.end_of_turn in ending:
            return self.end_of_turn
        if self.end_of_turn in self._after_user([REPLY]).partition(PROBE)[2]:
            last = max(filter(ending.rstrip().endswith, self.template.added_in(ending)), key=len, default=None)
            return last or self.end_of_turn
        if not self.template.writes([USER, call, result("0")], [trial_tool()]):
            return self.end_of_turn
        between = self._after_user([call, result("0")], [trial_tool()]).partition(PROBE)[2]
        return self._opening_token(between.removeprefix(ending))

    @cached_property
    def own_thought_marks(self) -> ThoughtMarks | None:
        """None if the template has no place for reasoning. Some have one only in a turn that calls a tool."""
        thinking = {"reasoning_content": _THOUGHT}
        for message, tools in ((REPLY | thinking, ()), (calling({"x": PROBE}) | thinking, [trial_tool()])):
            try:
                before, found, after = self._after_user([message], tools).partition(_THOUGHT)
            except CoachError:
                continue
            if not found:
                continue
            start = shared_length(before, self._generation_prompt, self._after_user([REPLY, USER]))
            opening = before[before.rindex("<think>") if "<think>" in before else start :]
            closing = after.partition(PROBE)[0]
            return ThoughtMarks(opening, closing[: tag.end()] if tools and (tag := TAG.search(closing)) else closing)
        return None

    @property
    def thought_marks(self) -> ThoughtMarks:
        """The marks with which reasoning is trained on."""
        return self.own_thought_marks or THINK

    def _as_generated(self, message: Message, tools: Tools, context: str) -> str:
        """For a template that shows a finished turn, or what came before it, otherwise than it was generated.

        The turn is rendered as the answer to a lone question, where no history can be rewritten.
        """
        render, marks, (thought, answer) = self.template.render, self.thought_marks, split_thought(message)
        prompt, opens = render([USER], tools, opening=True), self.opens_thought(context)
        if opens == self.opens_thought(prompt) and (text := _rest(render([USER, message], tools), prompt, thought)):
            return text
        head = render([USER, REPLY], tools).rpartition(PROBE)[0]
        bare = render([USER, _without_thought(message, answer)], tools)
        start = shared_length(head, bare)
        text = bare[start if not head[start:].strip() else min(start, len(prompt)) :]
        if self.closes_thought(context):
            return text
        if "reasoning_content" not in message and "</think>" in message["content"]:
            reasoning = message["content"].removesuffix(answer)  # as it was typed
        else:
            reasoning = marks.opening + thought + marks.closing
        if not opens:
            return (_rest(head[:start], prompt, "") or "") + reasoning * bool(thought) + text
        if not thought and head.rstrip().endswith(marks.closing_tag):
            return head[head.rindex(marks.closing_tag) :] + text
        opened = context[context.rindex(marks.opening.strip()) :]
        return reasoning.lstrip().removeprefix(opened).removeprefix(marks.opening.strip()) + text

    def _after_user(self, messages: list[Message], tools: Tools = (), *, opening: bool = False) -> str:
        """What follows the text of a first user's turn."""
        return self.template.render([USER, *messages], tools, opening=opening).partition(USER["content"])[2]

    @cached_property
    def _needs_user(self) -> bool:
        try:
            self.template.render([{"role": "system", "content": PROBE}], opening=True)
        except CoachError:
            return True
        return False

    @cached_property
    def _generation_prompt(self) -> str:
        return self._after_user([], opening=True)

    @cached_property
    def _closed_thoughts(self) -> tuple[str, ...]:
        """What a generation prompt has beyond the start of a finished turn is a thought, open or closed."""
        prompt = self._generation_prompt
        beyond = prompt[shared_length(prompt, self._after_user([REPLY])) :].strip()
        tags = [self.thought_marks.closing_tag, "</think>", "" if self.opens_thought(prompt) else beyond]
        return tuple(filter(None, tags))

    def _control_in(self, text: str) -> list[str]:
        present = sorted((token for token in self.template.control if token in text), key=len, reverse=True)
        return re.findall("|".join(map(re.escape, present)), text) if present else []

    def _opening_token(self, text: str) -> str:
        """Where turns have no end of their own, a model stops with the token that opens the next."""
        return max(filter(text.startswith, self.template.added_in(text)), key=len, default=self.eos)


def _rest(text: str, context: str, thought: str) -> str | None:
    """What `text` has after `context`, if it goes on from there and has the thought."""
    return text[len(context) :] if text.startswith(context) and thought in text[len(context) :] else None


def _without_thought(message: Message, answer: str) -> Message:
    return {key: value for key, value in message.items() if key != "reasoning_content"} | {"content": answer}
