"""Texts and conversations to the tokens that are trained on."""

from __future__ import annotations

import copy
import json
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from coach.config.data import DataConfig
from coach.data.cells import Dropped
from coach.data.groups import Continuation, Group, shared_length
from coach.data.messages import Content, Example, Message, Span, to_content, to_tools
from coach.data.responses import ResponseParser
from coach.data.syntax import TurnSyntax
from coach.data.templates import ChatTemplate, TextTokenizer
from coach.data.turns import TurnTokenizer, Weighted, completed
from coach.errors import CoachError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_CONTEXT = 64
"""So many tokens at the end of a prompt hold its generation prompt."""


class Encoder:
    """Tokenises as training does. Plain strings are taken as they are; messages go through the chat template.

    The `encode_` methods take the examples that layouts give, and add to `notes` what a user should know about one.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig | None = None) -> None:
        self.tokenizer, self._config = tokenizer, config or DataConfig()
        self.tokens = TextTokenizer(tokenizer)
        self.template = ChatTemplate(tokenizer, self.tokens, self._config)
        self._turns_with = lru_cache(16)(self._new_turns)
        self._parser_for = lru_cache(16)(ResponseParser)

    def prompt(self, content: Content, *, tools: Sequence[dict[str, Any]] = ()) -> tuple[int, ...]:
        """The ids after which a model writes its response."""
        return self.encode_prompt(Example(to_content(content, "the prompt"), tools=to_tools(tools)), set())

    def group(self, prompt: Content, completions: Sequence[Content], *, tools: Sequence[dict[str, Any]] = ()) -> Group:
        """The prompt with each completion, as training on such a row sees them, uncut."""
        if isinstance(completions, str) or not completions:
            raise CoachError("completions must be a list of at least one text or conversation")
        example = Example(to_content(prompt, "the prompt"), completions, tools=to_tools(tools))
        return self.encode_group(example, set())

    def message(
        self, prompt: Sequence[int], response: Sequence[int], *, tools: Sequence[dict[str, Any]] = ()
    ) -> Message:
        """The assistant's message for the ids that it wrote after `prompt`, read in the chat template's syntax."""
        text = self.tokens.decode(response[:-1] if response and response[-1] in self.stop_ids else response)
        return self.parser.parse(text, self.tokens.decode(prompt[-_CONTEXT:]), to_tools(tools))

    @cached_property
    def stop_ids(self) -> frozenset[int]:
        """The EOS, and the tokens with which the template ends a reply and a tool call."""
        syntax = TurnSyntax(self.template, self.tokenizer.eos_token or self.tokenizer.sep_token or "")
        return frozenset(map(self.tokens.backend.token_to_id, filter(None, syntax.stops)))

    def export_tokenizer(self, *, chat: bool = True) -> PreTrainedTokenizerBase:
        """A copy of the tokenizer whose template, with no arguments, gives the text that was trained on.

        `chat=False` says that no conversation was trained on, so that a base model is not given a template unasked.
        """
        tokenizer = copy.deepcopy(self.tokenizer)
        if chat or self._config.chat_template:
            tokenizer.chat_template = self.template.exported()
        return tokenizer

    def encode_prompt(self, example: Example, notes: set[str]) -> tuple[int, ...]:
        """The ids after which a model writes its response."""
        if isinstance(prompt := example.prompt, str):
            ids = self.tokens.encode(prompt).ids
        elif not prompt or (prompt[-1]["role"] == "assistant" and not example.prefill):
            raise CoachError("a conversation that is a prompt must end with a turn that the assistant can answer")
        else:
            turns = self.turns_of(example.template_kwargs)
            ids = turns.ids(turns.prompt(prompt, example.tools, notes, prefill=example.prefill))
        if not (ids := self.tokens.start(ids)):
            raise CoachError("the prompt is empty, and the tokenizer has no BOS to start from")
        return tuple(ids)

    def encode_supervised(self, example: Example, notes: set[str], limit: int | None = None) -> list[Group]:
        """The first completion as groups of one. A template that rewrites earlier turns makes several.

        The turns of a conversation that lie past `limit` tokens may be left out.
        """
        prompt, completion = example.prompt, to_content(example.completions[0], "the reply")
        if isinstance(prompt, str) and isinstance(completion, str):
            if example.whole:
                prompt, completion = "", prompt + completion
            if not completion.strip():
                raise Dropped("no text to train on")
            return [self._join([self._encode_plain(prompt, [completion], example.spans)])]
        before, after = _as_messages(prompt, "user"), _as_messages(completion, "assistant")
        if example.whole and not example.prefill:
            before, after = [], before + after
        if not any(turn["role"] == "assistant" and _has_output(turn) for turn in after):
            raise Dropped("no text to train on")
        return [
            self._join([[sequence]]) for sequence in self._encode_conversation(before, after, example, notes, limit)
        ]

    def encode_group(self, example: Example, notes: set[str]) -> Group:
        """All the completions of an example as one group."""
        prompt = example.prompt
        completions = [to_content(completion, "a completion") for completion in example.completions]
        texts = [completion for completion in completions if isinstance(completion, str)]
        if isinstance(prompt, str) and len(texts) == len(completions):
            return self._join([[sequence] for sequence in self._encode_plain(prompt, texts, example.spans)])
        before = _as_messages(prompt, "user")
        return self._join(
            [self._encode_conversation(before, _as_messages(c, "assistant"), example, notes) for c in completions]
        )

    def turns_of(self, variables: dict[str, Any]) -> TurnTokenizer:
        """Tokenises conversations whose row has these variables for the template."""
        return self._turns_with(json.dumps(variables, default=str)) if variables else self.turns

    def parser_of(self, variables: dict[str, Any]) -> ResponseParser:
        """Reads what a model wrote in such a conversation."""
        return self._parser_for(self.turns_of(variables))

    def _new_turns(self, variables: str) -> TurnTokenizer:
        return TurnTokenizer(ChatTemplate(self.tokenizer, self.tokens, self._config, json.loads(variables)), self.eos)

    def _encode_conversation(
        self, before: list[Message], after: list[Message], example: Example, notes: set[str], limit: int | None = None
    ) -> list[Weighted]:
        turns, sequences = self.turns_of(example.template_kwargs), []
        if example.prefill and after and after[0]["role"] == "assistant":
            sequences.append(turns.continued(before, after[0], example.tools, notes))
            before, after = [*before[:-1], completed(before[-1], after[0])], after[1:]
        if after:
            sequences += turns.encode(as_context(before) + after, example.tools, notes, limit)
        if not sequences:
            raise Dropped("no assistant turn to train on")
        return sequences

    def _encode_plain(self, prompt: str, completions: list[str], spans: Sequence[Sequence[Span]]) -> list[Weighted]:
        """Prompt and completion are tokenised as one text, so a token that they share is trained on."""
        eos = self.eos
        encodings = [self.tokens.encode(prompt + text + ("" if text.endswith(eos) else eos)) for text in completions]
        wholes = [self.tokens.start(encoding.ids) for encoding in encodings]
        shared = shared_length(self.tokens.start(self.tokens.encode(prompt).ids), *wholes)
        sequences = [Weighted(ids, [0.0] * shared + [1.0] * (len(ids) - shared)) for ids in wholes]
        for sequence, encoding, marked in zip(sequences, encodings, spans, strict=False):
            sequence.weigh(encoding.offsets, marked, len(prompt))
        return sequences

    def _join(self, completions: list[list[Weighted]]) -> Group:
        """The sequences as one group. Its prefix is what they all start with, up to the first trained token."""
        sequences = [sequence for completion in completions for sequence in completion]
        untrained = min(next((i for i, weight in enumerate(each.weights) if weight), 0) for each in sequences)
        shared = shared_length(*(each.ids[:-1] for each in sequences))
        # Nothing predicts the first token of a text, so it is the prefix where there is no other.
        cut = min(shared, max(untrained, 1))
        prefix = sequences[0].ids[:cut] or self.tokens.encode(str(self.tokenizer.bos_token or self.eos)).ids
        rests = [[Continuation(each.ids[cut:], each.weights[cut:]) for each in side] for side in completions]
        return Group.of(prefix, rests)

    @cached_property
    def eos(self) -> str:
        """What ends a completion. An encoder such as BERT, which can be a reward model, uses its separator."""
        if not (eos := self.tokenizer.eos_token or self.tokenizer.sep_token):
            raise CoachError("the tokenizer has no EOS token to end a completion with: set its eos_token")
        return str(eos)

    @cached_property
    def turns(self) -> TurnTokenizer:
        """Tokenises the turns of a conversation."""
        return TurnTokenizer(self.template, self.eos)

    @property
    def parser(self) -> ResponseParser:
        """Reads what a model wrote."""
        return self.parser_of({})


def as_context(messages: list[Message]) -> list[Message]:
    """`messages` with no turn to train on."""
    return [message | {"weight": 0} if message["role"] == "assistant" else message for message in messages]


def _as_messages(content: Content, role: str) -> list[Message]:
    return [{"role": role, "content": content}] if isinstance(content, str) else content


def _has_output(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or message.get("reasoning_content"))
