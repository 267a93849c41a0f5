"""A conversation to token sequences in which each assistant turn has the context that inference gives it."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from coach.data.adapting import MessageAdapter
from coach.data.cells import Dropped
from coach.data.messages import Message, Span
from coach.data.syntax import MessageShape, ProbeResult, TemplateProber, TurnSyntax
from coach.data.templates import PROBE, REPLY, USER, ChatTemplate, PieceEncoder, Tools

_CHECKED_FROM = 4
"""From so many turns on, a conversation is longer than its probe, so its first turn is also rendered alone."""


@dataclass
class Weighted:
    """A sequence from its very first token, with a weight for each."""

    ids: list[int] = field(default_factory=list)
    weights: list[float] = field(default_factory=list)

    def add(self, ids: list[int], weight: float) -> None:
        self.ids += ids
        self.weights += [weight] * len(ids)

    def weigh(self, offsets: list[tuple[int, int]], spans: Sequence[Span], shift: int) -> None:
        """Give each span's weight to the tokens that overlap it.

        `offsets` are those of the last tokens, and the spans count from `shift`.
        """
        before = len(self.ids) - len(offsets)
        for span in spans:
            first = bisect_right(offsets, shift + span.start, key=lambda offset: offset[1])
            for token in range(first, bisect_left(offsets, shift + span.end, key=lambda offset: offset[0])):
                self.weights[before + token] = span.weight


class _Turn(NamedTuple):
    """The turn of `messages[index]`. If it `extends` the last one, its context starts at that one's stop token."""

    index_: int
    context: str
    reply: str
    stop: str
    extends: bool


class TurnTokenizer:
    """Tokenises conversations under one template. What a user should know about a row is added to `notes`."""

    def __init__(self, template: ChatTemplate, eos: str) -> None:
        self.template, self._tokens = template, template.tokens
        self.syntax = TurnSyntax(template, eos)
        self.adapt, self._prober = MessageAdapter(self.syntax), TemplateProber(self.syntax)

    def prompt(self, messages: list[Message], tools: Tools, notes: set[str], *, prefill: bool = False) -> str:
        """The text after which the model writes. With `prefill`, the last message is the start of its turn."""
        if prefill and (thinking := self._within_thought(messages, tools, notes)):
            return thinking
        messages, tools = self.adapt(messages, tools, notes)
        self._checked_probe(
            [*map(MessageShape.of, messages[: -1 if prefill else None]), MessageShape("assistant")], tools, [], notes
        )
        return self.template.render(messages, tools, opening=not prefill, prefill=prefill)

    def encode(
        self, messages: list[Message], tools: Tools, notes: set[str], limit: int | None = None
    ) -> list[Weighted]:
        """Train on the assistant's turns, but not on one that opens the conversation: nothing asks for that.

        Turns are joined while each context extends the text so far. A template that rewrites earlier turns breaks
        that, and a new sequence starts. Turns that a row of `limit` tokens could not reach are left out.
        """
        messages, tools = self.adapt(messages, tools, notes)
        replies = self.syntax.replies_among([message["role"] for message in messages])
        trained = [i for i in replies if messages[i].get("weight", 1)]
        sequences: list[Weighted] = []
        untrained = 0
        for turn in self._turns(messages[: trained[-1] + 1], tools, trained, notes) if trained else ():
            context = self.ids(turn.context)
            if turn.extends:
                if limit and len(sequences[-1].ids) - untrained > limit:
                    break
                sequences[-1].add(context[1:], 0.0)
            else:
                # After a tool's result the context may shrink again, once a user speaks.
                if limit and sequences and len(context) >= limit and messages[turn.index_ - 1]["role"] == "user":
                    notes.add("its later turns lie past the length limit, and are not trained on")
                    break
                sequences.append(Weighted())
                sequences[-1].add(self._tokens.start(context), 0.0)
                untrained = len(context)
            self._add_reply(sequences[-1], turn, context, messages[turn.index_])
        return sequences

    def continued(self, messages: list[Message], rest: Message, tools: Tools, notes: set[str]) -> Weighted:
        """The sequence in which the assistant goes on from the prefill that `messages` end in, and writes `rest`."""
        context = self.prompt(messages, tools, notes, prefill=True)
        adapted, offered = self.adapt([*messages[:-1], completed(messages[-1], rest)], tools, notes)
        text = self.template.render(adapted, offered)
        if not text.startswith(context):  # the template may leave out a thought that the prefill has opened
            asked = self.template.render(adapted[:-1], offered, opening=True)
            text = asked + "".join(self.syntax.reply(adapted, offered, asked))
        if not text.startswith(context):
            if "tool_calls" in rest or "reasoning_content" in rest:
                raise Dropped("the chat template does not write the prefill as the start of the turn")
            text = context + self.template.escape_reply(rest["content"])
        reply, stop = self.syntax.ended(text[len(context) :], calls="tool_calls" in adapted[-1])
        sequence, ids = Weighted(), self.ids(context)
        sequence.add(self._tokens.start(ids), 0.0)
        self._add_reply(sequence, _Turn(0, context, reply, stop, False), ids, self.adapt([rest], (), set())[0][-1])
        return sequence

    @cached_property
    def ids(self) -> PieceEncoder:
        """Tokenises a rendered text."""
        marks = self.template.added_in(self.template.render([USER, REPLY, USER]))
        return PieceEncoder(self._tokens, marks & self.template.control)

    def _within_thought(self, messages: list[Message], tools: Tools, notes: set[str]) -> str | None:
        """The text up to the end of a prefill that opens a thought, which a template would take for an answer."""
        begun = messages[-1]["content"]
        if not begun.lstrip().startswith("<think>") or "</think>" in begun:
            return None
        context = self.prompt(messages[:-1], tools, notes)
        whole = completed(messages[-1], {"content": f"{PROBE}</think>0"})
        reply, _ = self.syntax.reply(*self.adapt([*messages[:-1], whole], tools, notes), context)
        return context + reply.partition(PROBE)[0] if PROBE in reply else None

    def _checked_probe(
        self, kinds: list[MessageShape], tools: Tools, trained: list[int], notes: set[str]
    ) -> ProbeResult:
        probe = self._prober.probe(kinds, bool(tools))
        learned = {kinds[i] for i in trained}
        if probe.dropped or learned & probe.lost_calls:
            raise Dropped(probe.dropped or "the chat template leaves out a tool call")
        notes.update(*(probe.notes.get(kind, ()) for kind in learned))
        return probe

    def _turns(self, messages: list[Message], tools: Tools, trained: list[int], notes: set[str]) -> Iterator[_Turn]:
        kinds = list(map(MessageShape.of, messages))
        if prompt := self._checked_probe(kinds, tools, trained, notes).generation_prompt:
            text, positions = (
                self.template.render(messages, tools),
                [i for i, kind in enumerate(kinds) if i and kind.role == "assistant"],
            )
            replies = self._prober.split(text, prompt, kinds)
            if replies and (
                len(positions) < _CHECKED_FROM
                or self._first_turn_matches(text, messages, tools, positions[0], replies[0])
            ):
                return _turns_in_text(text, dict(zip(positions, replies, strict=True)), trained)
        return self._render_each_turn(messages, tools, trained)

    def _first_turn_matches(
        self, text: str, messages: list[Message], tools: Tools, index: int, reply: tuple[int, str, str]
    ) -> bool:
        """A template may rewrite only what lies far back."""
        turn = next(self._render_each_turn(messages, tools, [index]))
        return text.startswith(turn.context) and reply == (len(turn.context), turn.reply, turn.stop)

    def _render_each_turn(self, messages: list[Message], tools: Tools, trained: list[int]) -> Iterator[_Turn]:
        written = stop = ""
        for index in trained:
            context = self.template.render(messages[:index], tools, opening=True)
            extends = bool(written) and context.startswith(written)
            new = context[len(written) - len(stop) :] if extends else context
            reply, stop = self.syntax.reply(messages[: index + 1], tools, context)
            yield _Turn(index, new, reply, stop, extends)
            written = context + reply + stop

    def _add_reply(self, sequence: Weighted, turn: _Turn, context: list[int], message: Message) -> None:
        lead, ids = turn.context, self.ids(turn.context + turn.reply + turn.stop)
        if ids[: len(context)] == context:
            del ids[: len(context)]
        else:  # The reply would merge with the context's last token, but the context stays as a sampler sees it.
            lead, ids = turn.stop, self._tokens.after(turn.stop, turn.reply + turn.stop)
        sequence.add(ids, float(message.get("weight", 1)))
        if message.get("weighted"):
            offsets = self._tokens.encode(lead + turn.reply + turn.stop).offsets[-len(ids) :]
            thought, answer = message["weighted"]
            if (start := turn.reply.find(thought.text)) >= 0:  # a closed thought is not trained on at all
                sequence.weigh(offsets, thought.spans, len(lead) + start)
            search = turn.reply.find if "tool_calls" in message else turn.reply.rfind
            if (start := search(answer.text, start + len(thought.text) if start >= 0 else 0)) < 0 and answer.spans:
                raise Dropped("the chat template changes a text of which only a part is to be trained on")
            sequence.weigh(offsets, answer.spans, len(lead) + start)


def completed(prefill: Message, rest: Message) -> Message:
    """The turn that starts with `prefill` and goes on with `rest`."""
    return prefill | rest | {"content": prefill["content"] + rest["content"]}


def _turns_in_text(text: str, replies: dict[int, tuple[int, str, str]], trained: list[int]) -> Iterator[_Turn]:
    end = 0
    for index in trained:
        start, reply, stop = replies[index]
        yield _Turn(index, text[end:start], reply, stop, index != trained[0])
        end = start + len(reply)
