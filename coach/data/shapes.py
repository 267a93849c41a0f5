"""What a chat template does with conversations of one shape, found on a short trial conversation.

A conversation's shape is its roles, and which parts its messages have. The trial shows whether the template leaves out
a message, and whether it keeps earlier turns as they were generated. If it does, one rendering gives all turns, and
the cost of a conversation is linear in its length.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count, pairwise
from typing import NamedTuple

from coach.data.pairs import shared_length
from coach.data.records import Message
from coach.data.syntax import Syntax
from coach.data.templates import PROBE, calling, result, trial_tool
from coach.errors import CoachError

_PROBES = re.compile(rf"{PROBE}\d+z")


class Kind(NamedTuple):
    """A message without its texts."""

    role: str
    content: bool = True
    inline_thought: bool = False
    reasoning: bool = False
    calls: int = 0

    @classmethod
    def of(cls, message: Message) -> "Kind":
        """The kind of an adapted message."""
        content, thought = message["content"], message.get("reasoning_content")
        return cls(
            message["role"], bool(content), "</think>" in content, bool(thought), len(message.get("tool_calls", ()))
        )


Exchange = tuple[Kind, ...]
"""An assistant's turn, after the messages that it answers."""


@dataclass
class Trial:
    """The findings for one shape."""

    dropped: str | None = None
    """Why such a conversation cannot be trained on, if the template leaves out a message of its context."""
    notes: dict[Kind, set[str]] = field(default_factory=dict)
    """For each kind of assistant's turn, what a user should know if it is trained on."""
    lost_calls: set[Kind] = field(default_factory=set)
    generation_prompt: str = ""
    """The text before each assistant's turn, if the template keeps every turn as it was generated."""


class Shapes:
    """Makes each trial once."""

    def __init__(self, syntax: Syntax) -> None:
        self._syntax, self._render = syntax, syntax.template.render
        self._cached = lru_cache(4096)(self._try)

    def trial(self, kinds: Sequence[Kind], has_tools: bool) -> Trial:
        """For a conversation that ends in an assistant's turn."""
        ends = [at + 1 for at in self._syntax.replies_among([kind.role for kind in kinds])]
        return self._cached(_shortened([tuple(kinds[start:end]) for start, end in pairwise([0, *ends])]), has_tools)

    def split(self, text: str, generation_prompt: str, kinds: Sequence[Kind]) -> list[tuple[int, str, str]] | None:
        """Where each assistant's turn starts in a rendered conversation, its text, and its stop token.

        None if a message has the generation prompt in its text.
        """
        turns = [kind for kind in kinds[1:] if kind.role == "assistant"]
        before, *pieces = text.split(generation_prompt)
        if len(pieces) != len(turns):
            return None
        found, start = [], len(before)
        for piece, kind in zip(pieces, turns, strict=True):
            start += len(generation_prompt)
            stop = self._syntax.end_of_call if kind.calls else self._syntax.end_of_turn
            end = text.find(stop, start)
            found.append(
                (start, text[start:end] if end >= 0 else self._syntax.ended(piece, calls=bool(kind.calls))[0], stop)
            )
            start += len(piece)
        return found

    def _try(self, exchanges: tuple[Exchange, ...], has_tools: bool) -> Trial:
        kinds, tools = [kind for exchange in exchanges for kind in exchange], [trial_tool()] * has_tools
        messages, trial, turns, end = list(_messages(kinds)), Trial(), [], 0
        try:
            for exchange in exchanges:
                start, end = end, end + len(exchange)
                context = self._render(messages[: end - 1], tools, opening=True)
                for at in range(start, end - 1):
                    if kinds[at].content and _probe(at) not in context:
                        trial.dropped = f"the chat template leaves out a message of the role {kinds[at].role}"
                reply, stop = self._syntax.reply(messages[:end], tools, context)
                self._note(trial, exchange[-1], end - 1, reply)
                turns.append((context, reply, stop))
            text = self._render(messages, tools)
        except CoachError:  # the conversation itself gets the template's message
            return trial
        endings = [_PROBES.split(context)[-1][::-1] for context, _, _ in turns]
        prompt = endings[0][: shared_length(*endings)][::-1]
        kept = all((text + stop).startswith(context + reply + stop) for context, reply, stop in turns)
        if kept and prompt and self.split(text, prompt, kinds) == [(len(context), *rest) for context, *rest in turns]:
            trial.generation_prompt = prompt
        return trial

    def _note(self, trial: Trial, kind: Kind, at: int, reply: str) -> None:
        notes = trial.notes.setdefault(kind, set())
        if kind.content and _probe(at) not in reply:
            notes.add(
                "the template leaves out the text of an assistant's turn" + " that calls a tool" * bool(kind.calls)
            )
        if (kind.reasoning or kind.inline_thought) and _probe(at, 1) not in reply:
            notes.add("the generation prompt closes the thought, so the reasoning is not trained on")
        elif (
            kind.reasoning and not self._syntax.own_thought_marks and "think>" not in str(self._syntax.template.source)
        ):
            notes.add("the template has no syntax for reasoning, so it is written in <think> tags")
        if not all(_probe(at, 2 + call) in reply for call in range(kind.calls)):
            trial.lost_calls.add(kind)


def _shortened(exchanges: list[Exchange]) -> tuple[Exchange, ...]:
    """Without the stretches that come back to where they began, and bring no new pair of neighbours."""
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


def _messages(kinds: Sequence[Kind]) -> Iterator[Message]:
    results = count()
    for at, kind in enumerate(kinds):
        content = f"<think>\n{_probe(at, 1)}\n</think>\n\n" * kind.inline_thought + _probe(at) * kind.content
        message = result(content, next(results)) if kind.role == "tool" else {"role": kind.role, "content": content}
        if kind.calls:
            message, results = calling(*({"x": _probe(at, 2 + call)} for call in range(kind.calls))) | message, count()
        yield message | {"reasoning_content": _probe(at, 1)} if kind.reasoning else message


def _probe(message: int, part: int = 0) -> str:
    return f"{PROBE}{message:04}{part:04}z"
