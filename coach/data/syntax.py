"""How a chat template writes an assistant's reasoning and stop token, and what it does to earlier turns.

All of it is found by rendering probe conversations, so no model is known by name.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import count, pairwise
from typing import NamedTuple

from coach.data.groups import shared_length
from coach.data.messages import Message, split_thought
from coach.data.templates import PROBE, REPLY, USER, ChatTemplate, Tools, probe_call, probe_result, probe_tool
from coach.errors import CoachError

TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_THOUGHT = "Zq7thought"
_MARKERS = re.compile(rf"{PROBE}\d+z")


class ThoughtMarks(NamedTuple):
    """What stands before a turn's reasoning, and between that and the answer."""

    opening: str
    closing: str

    @property
    def closing_tag(self) -> str:
        """The part of `closing` that ends the reasoning, whatever follows."""
        return match[0] if (match := TAG.search(self.closing)) else self.closing.strip()


THINK = ThoughtMarks("<think>\n", "\n</think>\n\n")
"""The usual marks, which coach writes for a template that has none."""


class TurnSyntax:
    """Gives the text that a model writes for a message. `eos` ends a turn that the template leaves open."""

    def __init__(self, template: ChatTemplate, eos: str) -> None:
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
        expected = self.end_of_call if calls else self.end_of_turn
        for stop in (expected, self.end_of_turn, self.eos):
            if stop in text:
                return text[: text.rindex(stop)], stop
        return text.rstrip() if expected == self.eos else text, expected

    def replies_among(self, roles: list[str]) -> list[int]:
        """The assistant's turns that a model could be asked for: not the first, nor one that the template refuses."""
        first = roles.index("user") if "user" in roles and self._needs_user else 0
        return [i for i, role in enumerate(roles) if i > first and role == "assistant"]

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
        closing = self._control_in(ending.removesuffix(self.header))  # a template may write that unasked
        # A token that only the last turn has, such as a closing EOS, ends a reply only if there is no other.
        lasting = [token for i, token in enumerate(closing) if self._control_in(between)[: i + 1] == closing[: i + 1]]
        return next(iter(lasting[-1:] or closing[:1]), None) or (self.eos if ending else self._opening_token(between))

    @cached_property
    def end_of_call(self) -> str:
        """The token with which a turn that calls tools stops."""
        call = probe_call({"x": PROBE})
        if not self.template.writes([USER, call], [probe_tool()], opening=False):
            return self.end_of_turn
        ending = self._after_user([call], [probe_tool()]).partition(PROBE)[2]
        if self.end_of_turn in ending:
            return self.end_of_turn
        if self.end_of_turn in self._after_user([REPLY]).partition(PROBE)[2]:
            last = max(filter(ending.rstrip().endswith, self.template.added_in(ending)), key=len, default=None)
            return last or self.end_of_turn
        if not self.template.writes([USER, call, probe_result("0")], [probe_tool()]):
            return self.end_of_turn
        between = self._after_user([call, probe_result("0")], [probe_tool()]).partition(PROBE)[2]
        return self._opening_token(between.removeprefix(ending))

    @cached_property
    def own_thought_marks(self) -> ThoughtMarks | None:
        """None if the template has no place for reasoning. Some have one only in a turn that calls a tool."""
        thinking = {"reasoning_content": _THOUGHT}
        for message, tools in ((REPLY | thinking, ()), (probe_call({"x": PROBE}) | thinking, [probe_tool()])):
            try:
                before, has_thought, after = self._after_user([message], tools).partition(_THOUGHT)
            except CoachError:
                continue
            if not has_thought:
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


class MessageShape(NamedTuple):
    """A message without its texts."""

    role: str
    content: bool = True
    inline_thought: bool = False
    reasoning: bool = False
    calls: int = 0

    @classmethod
    def of(cls, message: Message) -> "MessageShape":
        """The shape of an adapted message."""
        content, thought = message["content"], message.get("reasoning_content")
        return cls(
            message["role"], bool(content), "</think>" in content, bool(thought), len(message.get("tool_calls", ()))
        )


Exchange = tuple[MessageShape, ...]
"""An assistant's turn, after the messages that it answers."""


@dataclass
class ProbeResult:
    """The findings for one shape."""

    dropped: str | None = None
    """Why such a conversation cannot be trained on, if the template leaves out a message of its context."""
    notes: dict[MessageShape, set[str]] = field(default_factory=dict)
    """For each kind of assistant's turn, what a user should know if it is trained on."""
    lost_calls: set[MessageShape] = field(default_factory=set)
    generation_prompt: str = ""
    """The text before each assistant's turn, if the template keeps every turn as it was generated."""


class TemplateProber:
    """Finds what a chat template does with conversations of one shape, once for each shape.

    A conversation's shape is its roles, and which parts its messages have. A short probe conversation of that shape
    shows whether the template leaves out a message, and whether it keeps earlier turns as they were generated. If it
    does, one rendering gives all turns, and the cost of a conversation is linear in its length.
    """

    def __init__(self, syntax: TurnSyntax) -> None:
        self._syntax, self._render = syntax, syntax.template.render
        self._cached = lru_cache(4096)(self._run)

    def probe(self, kinds: Sequence[MessageShape], has_tools: bool) -> ProbeResult:
        """For a conversation that ends in an assistant's turn."""
        ends = [i + 1 for i in self._syntax.replies_among([kind.role for kind in kinds])]
        return self._cached(
            _without_repeats([tuple(kinds[start:end]) for start, end in pairwise([0, *ends])]), has_tools
        )

    def split(
        self, text: str, generation_prompt: str, kinds: Sequence[MessageShape]
    ) -> list[tuple[int, str, str]] | None:
        """Where each assistant's turn starts in a rendered conversation, its text, and its stop token.

        None if a message has the generation prompt in its text.
        """
        turns = [kind for kind in kinds[1:] if kind.role == "assistant"]
        before, *pieces = text.split(generation_prompt)
        if len(pieces) != len(turns):
            return None
        replies, start = [], len(before)
        for piece, kind in zip(pieces, turns, strict=True):
            start += len(generation_prompt)
            stop = self._syntax.end_of_call if kind.calls else self._syntax.end_of_turn
            end = text.find(stop, start)
            replies.append(
                (start, text[start:end] if end >= 0 else self._syntax.ended(piece, calls=bool(kind.calls))[0], stop)
            )
            start += len(piece)
        return replies

    def _run(self, exchanges: tuple[Exchange, ...], has_tools: bool) -> ProbeResult:
        kinds, tools = [kind for exchange in exchanges for kind in exchange], [probe_tool()] * has_tools
        messages, probe, turns, end = list(_messages(kinds)), ProbeResult(), [], 0
        try:
            for exchange in exchanges:
                start, end = end, end + len(exchange)
                context = self._render(messages[: end - 1], tools, opening=True)
                for i in range(start, end - 1):
                    if kinds[i].content and _marker(i) not in context:
                        probe.dropped = f"the chat template leaves out a message of the role {kinds[i].role}"
                reply, stop = self._syntax.reply(messages[:end], tools, context)
                self._note(probe, exchange[-1], end - 1, reply)
                turns.append((context, reply, stop))
            text = self._render(messages, tools)
        except CoachError:  # the conversation itself gets the template's message
            return probe
        endings = [_MARKERS.split(context)[-1][::-1] for context, _, _ in turns]
        prompt = endings[0][: shared_length(*endings)][::-1]
        kept = all((text + stop).startswith(context + reply + stop) for context, reply, stop in turns)
        if kept and prompt and self.split(text, prompt, kinds) == [(len(context), *rest) for context, *rest in turns]:
            probe.generation_prompt = prompt
        return probe

    def _note(self, probe: ProbeResult, kind: MessageShape, index: int, reply: str) -> None:
        notes = probe.notes.setdefault(kind, set())
        if kind.content and _marker(index) not in reply:
            notes.add(
                "the template leaves out the text of an assistant's turn" + " that calls a tool" * bool(kind.calls)
            )
        if (kind.reasoning or kind.inline_thought) and _marker(index, 1) not in reply:
            notes.add("the generation prompt closes the thought, so the reasoning is not trained on")
        elif (
            kind.reasoning and not self._syntax.own_thought_marks and "think>" not in str(self._syntax.template.source)
        ):
            notes.add("the template has no syntax for reasoning, so it is written in <think> tags")
        if not all(_marker(index, 2 + call) in reply for call in range(kind.calls)):
            probe.lost_calls.add(kind)


def _without_repeats(exchanges: list[Exchange]) -> tuple[Exchange, ...]:
    """The exchanges without cycles that add no new pair of neighbours, so that long conversations share a probe."""
    kept, seen = exchanges[:1], set()
    settled = 1
    for pair in pairwise(exchanges):
        if pair in seen and pair[1] in kept[settled - 1 :]:
            del kept[kept.index(pair[1], settled - 1) + 1 :]
            continue
        kept.append(pair[1])
        if pair not in seen:
            seen.add(pair)
            settled = len(kept)
    return tuple(kept)


def _messages(kinds: Sequence[MessageShape]) -> Iterator[Message]:
    results = count()
    for i, kind in enumerate(kinds):
        content = f"<think>\n{_marker(i, 1)}\n</think>\n\n" * kind.inline_thought + _marker(i) * kind.content
        message = (
            probe_result(content, next(results)) if kind.role == "tool" else {"role": kind.role, "content": content}
        )
        if kind.calls:
            message, results = (
                probe_call(*({"x": _marker(i, 2 + call)} for call in range(kind.calls))) | message,
                count(),
            )
        yield message | {"reasoning_content": _marker(i, 1)} if kind.reasoning else message


def _marker(message: int, part: int = 0) -> str:
    return f"{PROBE}{message:04}{part:04}z"
