"""An episode's messages and tokens. What was sampled stays as sampled for as long as the template keeps the turn."""

from collections.abc import Sequence

from coach.data import Continuation, Group
from coach.data.cells import Dropped
from coach.data.encoder import Encoder, as_context
from coach.data.turns import Weighted
from coach.environments.base import Message
from coach.environments.pool import State


class Transcript:
    """Call `context`, then `add_turn` with what was drawn in it, then add the observations to `messages`, and so on."""

    def __init__(self, encoder: Encoder, state: State) -> None:
        self.messages, self._tools, self._replayed = state.messages, state.tools, state.turns
        self._turns, self._parser = encoder.turns_of(state.template_kwargs), encoder.parser_of(state.template_kwargs)
        self._syntax, self._template, self._tokens = self._turns.syntax, self._turns.template, encoder.tokens
        self._initial = (self.messages, self._tools, self._replayed, state.template_kwargs)
        self._sequences: list[Weighted] = []
        self.notes: set[str] = set()
        """What coach had to rewrite because the chat template would refuse or drop it."""
        self._text = ""  # the last context
        self._ids: list[int] = []  # its ids, and after a turn those of the turn's text as well
        self._turn: int | None = None  # the index of the last sampled message

    def context(self, previous: "Transcript | None" = None) -> list[int]:
        """The ids in which the next turn is drawn. They are reused from a `previous` one with the same start."""
        if previous and previous._initial == self._initial:
            self._text, self._ids = previous._text, previous._ids
            return self._ids
        if self._tools:
            self._parser.check_calls()
        text = self._turns.prompt(self.messages, self._tools, self.notes)
        if self._turn is None and self._replayed:
            self._ids = self._as_trained()
        elif self._turn is not None and (rest := self._after_turn(self._turn, text)):
            self._ids = self._ids + self._turns.ids(rest)
        else:
            self._ids = self._tokens.start(self._turns.ids(text))
        self._text = text
        return self._ids

    def add_turn(self, ids: list[int], finished: bool, stop_strings: Sequence[str]) -> Message:
        """Add the turn that was drawn. Its message has neither the stop token nor a stop string."""
        self._record(ids)
        last = self._tokens.backend.id_to_token(ids[-1])
        if finished and (last in self._template.control or last in self._syntax.stops):
            ids = ids[:-1]
        text = self._tokens.decode(ids)
        if stops := [text.index(stop) for stop in stop_strings if stop in text]:
            text = text[: min(stops)]
            ids = self._cut(ids, text)
        self._ids, self._turn = self._ids + ids, len(self.messages)
        message = self._parser.parse(text.strip(), self._text, self._tools)
        self.messages.append(message | {"content": message["content"].strip()})
        return self.messages[-1]

    def rows(self) -> list[Group]:
        """The sampled ids, each in the context that it was drawn in."""
        groups = []
        for sequence in self._sequences:
            first = sequence.weights.index(1.0)
            continuation = Continuation(tuple(sequence.ids[first:]), tuple(sequence.weights[first:]))
            groups.append(Group(tuple(sequence.ids[:first]), (continuation,)))
        return groups

    def _record(self, ids: list[int]) -> None:
        if not self._sequences or self._ids[: len(self._sequences[-1].ids)] != self._sequences[-1].ids:
            self._sequences.append(Weighted())
        self._sequences[-1].add(self._ids[len(self._sequences[-1].ids) :], 0.0)
        self._sequences[-1].add(ids, 1.0)

    def _as_trained(self) -> list[int]:
        """The context that SFT gives a turn after the replayed ones."""
        replies = [index for index, message in enumerate(self.messages) if message["role"] == "assistant"]
        first = replies[-self._replayed]
        reply = {
            "role": "assistant",
            "content": self.messages[replies[-1]]["content"] or "a",
        }  # any that can be encoded
        last = self._turns.encode(
            [*as_context(self.messages[:first]), *self.messages[first:], reply], self._tools, set()
        )[-1]
        return last.ids[: len(last.ids) - last.weights[::-1].index(0.0)]

    def _after_turn(self, turn: int, text: str) -> str | None:
        """The context from the stop token of the last turn on, or None if the template rewrote what comes before."""
        if not text.startswith(self._text):
            return None
        rest, message = text[len(self._text) :], self.messages[turn]
        # Most templates write the turn as it is, which saves rendering it again.
        if len(message) == 2 and rest.lstrip().startswith(message["content"] + self._syntax.end_of_turn):
            return rest.lstrip()[len(message["content"]) :]
        try:
            adapted = self._turns.adapt(self.messages[: turn + 1], self._tools, set())
        except Dropped:  # its parallel calls have become several turns
            return None
        reply, stop = self._syntax.reply(*adapted, self._text)
        return rest[len(reply) :] if rest.startswith(reply + stop) else None

    def _cut(self, ids: list[int], text: str) -> list[int]:
        """The ids of `text`, with which `ids` begin. Only a token that reaches into the stop string is replaced."""
        while not text.startswith(kept := self._tokens.decode(ids)):
            ids = ids[:-1]
        return ids + self._tokens.after(self._syntax.eos, self._template.escape_reply(text[len(kept) :]))
