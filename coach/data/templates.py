"""Conversations to text through a chat template, and text to ids. A control token that someone typed stays text."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Encoding, Tokenizer, models

from coach.config.data import DataConfig
from coach.data.messages import Message
from coach.errors import CoachError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Two Unicode noncharacters. Put inside a control token, they keep it from being matched. A normaliser then removes
# them, so that the text around them is split as if the token had never been added to the vocabulary.
_BREAK = "\ufdd0\ufdef"

_CACHED_PIECES, _LONGEST_CACHED = 512, 2**14


# The default template needs no token that a base model lacks.
# A reply starts with its space, so that the context ends on a whole token.
SIMPLE = (
    "{%- for message in messages %}"
    "{{- message['role'] | capitalize }}: {{ message['content'] }}"
    "{{- (eos_token or sep_token) if message['role'] == 'assistant' else '' }}{{ '\\n\\n' }}"
    "{%- endfor %}"
    "{{- 'Assistant:' if add_generation_prompt else '' }}"
)

_ADD_SYSTEM = (
    "{%- if messages[0]['role'] != 'system' %}"
    "{%- set messages = [{'role': 'system', 'content': TEXT}] + messages %}{%- endif %}"
)
_FOLD_SYSTEM = (
    "{%- set folded_turn = messages[0]['content'] + '\\n\\n' + messages[1]['content'] %}"
    "{%- set messages = [{'role': 'user', 'content': folded_turn}] + messages[2:] %}"
)

_RESERVED = {
    *("messages", "conversation", "tools", "chat_template"),
    *("add_generation_prompt", "continue_final_message", "tokenize"),
}

PROBE = "Zq7probe"
"""A text that no template writes by itself. Where it turns up shows what the template does."""
USER: Message = {"role": "user", "content": "Zq7user"}
REPLY: Message = {"role": "assistant", "content": PROBE}

Tools = Sequence[dict[str, Any]]


def is_tokenizer(tokenizer: object) -> bool:
    """Whether this is a transformers tokenizer that coach can work with, rather than just a callable."""
    return hasattr(tokenizer, "backend_tokenizer")


class TextTokenizer:
    """A private copy of a tokenizer's backend, free of the padding and truncation that earlier calls left set."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        if not is_tokenizer(tokenizer):
            raise CoachError(
                "texts and conversations need a transformers tokenizer that is backed by the tokenizers library, as "
                f"AutoTokenizer gives for a model with a tokenizer.json, not {type(tokenizer).__name__}"
            )
        backend = tokenizer.backend_tokenizer
        self.backend = type(backend).from_str(backend.to_str())
        self.backend.no_padding()
        self.backend.no_truncation()
        self.added: dict[str, int] = {}
        self.special: set[str] = set()
        for index, token in self.backend.get_added_tokens_decoder().items():
            self.added[token.content] = index
            if token.special:
                self.special.add(token.content)
        # The post-processor is run on a stand-in word, since the real vocabulary may lack any given one.
        marked = Tokenizer(models.WordLevel({"a": 0}, "a")).encode("a")
        marked = self.backend.post_process(marked)
        self.bos = tuple(marked.ids[: marked.special_tokens_mask.index(0)])
        """What the tokenizer puts before a text. GPT-2's has a BOS token, but puts nothing there."""

    def encode(self, text: str) -> Encoding:
        """The encoding of the text alone: its `ids` and their `offsets`."""
        try:
            return (self._escaping if _BREAK in text else self.backend).encode(text, add_special_tokens=False)
        except TypeError:
            raise CoachError("the text has half of a surrogate pair, such as a lone \\ud83d: remove it") from None
        except Exception as error:  # tokenizers raises no narrower kind, as for a word without an unknown token
            shown = text if len(text) <= 60 else f"{text[:28]}...{text[-29:]}"
            raise CoachError(f"the tokenizer cannot encode {shown!r}: {error}") from None

    def start(self, ids: list[int]) -> list[int]:
        """The ids as the start of a sequence: behind one BOS, if the tokenizer uses one."""
        return ids if tuple(ids[: len(self.bos)]) == self.bos else [*self.bos, *ids]

    def after(self, token: str, text: str) -> list[int]:
        """The ids of the text where it follows a control token. At the start of a text, some tokenizers add a space."""
        return self.encode(token + text).ids[1:]

    def decode(self, ids: Sequence[int]) -> str:
        """The text of ids from within a sequence. At its start, some tokenizers would drop a space."""
        token, index = next(iter(self.added.items()), ("", None))
        behind = list(ids) if index is None else [index, *ids]
        return self.backend.decode(behind, skip_special_tokens=False).removeprefix(token)

    @cached_property
    def _escaping(self) -> Tokenizer:
        state = json.loads(self.backend.to_str())
        remove = {"type": "Replace", "pattern": {"String": _BREAK}, "content": ""}
        state["normalizer"] = {"type": "Sequence", "normalizers": [remove, *filter(None, [state["normalizer"]])]}
        for token in state["added_tokens"]:
            token["normalized"] = False
        return type(self.backend).from_str(json.dumps(state))


class PieceEncoder:
    """Tokenises a rendered conversation from one control token to the next, and remembers the latest pieces.

    No token reaches across a control token. So a system prompt that all rows have, or a history that each turn
    repeats, is tokenised once.
    """

    def __init__(self, tokens: TextTokenizer, control: Iterable[str]) -> None:
        self._tokens = tokens
        added = tokens.backend.get_added_tokens_decoder().values()
        # These flags, and a longer token around it, make a token depend on the text before it.
        plain = {token.content for token in added if not (token.lstrip or token.single_word or token.normalized)}
        joined = "\0".join(tokens.added)
        marks = [re.escape(token) for token in sorted(plain.intersection(control)) if joined.count(token) == 1]
        self._marks = re.compile("|".join(marks) or "(?!)")
        self._cached = lru_cache(_CACHED_PIECES)(self._ids)

    def __call__(self, text: str) -> list[int]:
        """The ids of the text alone."""
        ids: list[int] = []
        start = 0
        for end in (*(mark.start() for mark in self._marks.finditer(text, 1)), len(text)):
            ids += (self._cached if end - start <= _LONGEST_CACHED else self._ids)(text[start:end])
            start = end
        return ids

    def _ids(self, piece: str) -> list[int]:
        return self._tokens.encode(piece).ids


class Escaper:
    """Marks control tokens so that `TextTokenizer.encode` spells them out."""

    def __init__(self, tokens: Iterable[str]) -> None:
        by_first: dict[str, list[str]] = {}
        for token in sorted(tokens):
            by_first.setdefault(token[0], []).append(re.escape(token[1:]))
        # Only a token's first character is consumed, so that tokens which overlap are all found.
        self._pattern = re.compile(
            "|".join(f"{re.escape(first)}(?={'|'.join(rests)})" for first, rests in by_first.items()) or "(?!)"
        )

    def __call__(self, value: Any) -> Any:
        """A copy of a text, or of lists and dicts of texts."""
        if isinstance(value, str):
            return self._pattern.sub(_broken, value)
        if isinstance(value, dict):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value


def _broken(match: re.Match[str]) -> str:
    return match[0] + _BREAK


def _choose_template(tokenizer: PreTrainedTokenizerBase, choice: str | None) -> str | dict[str, str]:
    """The Jinja text that the `chat_template` setting names. A model may have several, by name."""
    if choice in (None, "model"):
        if choice and not tokenizer.chat_template:
            raise CoachError("chat_template is 'model', but the model has none: use 'simple', or a Jinja file")
        return tokenizer.chat_template or SIMPLE
    if choice == "simple":
        return SIMPLE
    if "{{" in choice or "{%" in choice:
        return choice
    try:
        return Path(choice).expanduser().read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CoachError(
            f"chat_template must be a Jinja file or text, 'model' or 'simple', and {choice!r} is none of them: {error}"
        ) from None


class ChatTemplate:
    """Renders conversations. `variables` are a row's own, and override those of the settings."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        tokens: TextTokenizer,
        config: DataConfig,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer, self.tokens, self.system_prompt = tokenizer, tokens, config.system_prompt
        self._variables = {**config.chat_template_kwargs, **(variables or {})}
        if reserved := sorted(_RESERVED & set(self._variables)):
            raise CoachError(f"chat_template_kwargs cannot set {reserved[0]}, which comes from the rows")
        self.source = _choose_template(tokenizer, config.chat_template)

    @property
    def response_template(self) -> dict[str, Any] | None:
        """How the model's makers say that its responses are parsed. It belongs to the model's own chat template."""
        is_default = self.source == self._tokenizer.chat_template
        return getattr(self._tokenizer, "response_template", None) if is_default else None

    def render(
        self, messages: Sequence[Message], tools: Tools = (), *, opening: bool = False, prefill: bool = False
    ) -> str:
        """The text of `messages`: with `opening` up to the assistant's turn, with `prefill` to within the last."""
        if self._takes_parts:
            messages = [_in_parts(message) for message in messages]
        messages = [message if len(message) == 2 else self._as_read(message) for message in messages]
        return self._apply(messages, tools, add_generation_prompt=opening, continue_final_message=prefill)

    def writes(self, messages: list[Message], tools: Tools = (), *, opening: bool = True) -> bool:
        """Whether the template takes this conversation, and leaves out none of the numbered or plain `PROBE`s in it."""
        try:
            text = self.render(messages, tools, opening=opening)
        except CoachError:
            return False
        return all(probe in text for probe in re.findall(rf"{PROBE}\d*", json.dumps([messages, tools])))

    @cached_property
    def control(self) -> set[str]:
        """The tokens that no reply may contain: the special ones, and added ones that mark the turns."""
        return (self.tokens.special | self.added_in(self.render([USER, REPLY, USER]))) - {"<think>", "</think>"}

    def added_in(self, text: str) -> set[str]:
        """Some vocabularies also have words and runs of spaces as added tokens, which control nothing."""
        marks = (token for token in self.tokens.added if len(token.strip()) > 1 and not token.strip().isalnum())
        return {token for token in marks if token in text}

    @cached_property
    def escape_reply(self) -> Escaper:
        """Marks the control tokens in what the assistant says as text."""
        return Escaper(self.control)

    @cached_property
    def escape(self) -> Escaper:
        """Tags such as `<think>` and `<tool_call>` are the assistant's to write, and text from anyone else."""
        return Escaper(self.control | self.tokens.special | self.added_in(str(self.source)))

    def exported(self) -> str | dict[str, str]:
        """A template that gives, with no further arguments, what this one gave in training."""
        # `{%- … %}` writes nothing, so the settings become defaults that a caller can still override.
        lines = [
            f"{{%- if {name} is not defined %}}{{%- set {name} = {_literal(value)} %}}{{%- endif %}}"
            for name, value in self._variables.items()
        ]
        if self.system_prompt:
            lines.append(_ADD_SYSTEM.replace("TEXT", _literal(self.system_prompt)))
            lines.append("" if self.writes([{"role": "system", "content": PROBE}, USER]) else _FOLD_SYSTEM)
        bos = "".join(map(self.tokens.backend.id_to_token, self.tokens.bos))
        if not self.render([USER]).startswith(bos):
            lines.append(f"{{{{- {_literal(bos)} }}}}")
        preamble = "".join(lines) + "{#- The settings of training end here. +#}" if lines else ""
        if isinstance(self.source, dict):
            return {name: preamble + source for name, source in self.source.items()}
        return preamble + self.source

    def _apply(self, messages: Sequence[Message], tools: Tools = (), **options: bool) -> str:
        source = self.source
        if isinstance(source, dict):
            source = source.get("tool_use" if tools and "tool_use" in source else "default", "")
        if not source:
            raise CoachError("the model has several chat templates and no default: give one as chat_template")
        try:
            return self._tokenizer.apply_chat_template(
                messages, tools=list(tools) or None, chat_template=source, tokenize=False, **options, **self._variables
            )
        except Exception as error:  # A template is a program, and can fail in any way.
            raise CoachError(f"the chat template fails: {error}") from error

    def _as_read(self, message: Message) -> Message:
        """A message without coach's own keys, and with its reasoning and calls as the template looks for them."""
        read: Message = {
            key: message[key] for key in ("role", "content", "name", "tool_call_id", "tool_calls") if key in message
        }
        if "reasoning_content" in message:
            read |= dict.fromkeys(("reasoning_content", "thinking", "reasoning"), message["reasoning_content"])
        return _with_json_arguments(read) if "tool_calls" in read and self._takes_json_arguments else read

    @cached_property
    def _takes_parts(self) -> bool:
        """Templates for images look for a list of parts, and pass over a text in silence."""
        failure = None
        for parts in (False, True):
            try:
                text = self._apply([_in_parts(message) if parts else message for message in (USER, REPLY)])
            except CoachError as error:
                failure = failure or error
                continue
            if USER["content"] in text and PROBE in text:
                return parts
        raise failure or CoachError("the chat template leaves out the text of messages: give another as chat_template")

    @cached_property
    def _takes_json_arguments(self) -> bool:
        """Some templates print a call's arguments as they get them, which is right only for a JSON text."""
        messages = [USER, probe_call({"x": PROBE})]
        try:
            text = self._apply([_in_parts(turn) if self._takes_parts else turn for turn in messages], [probe_tool()])
        except CoachError:
            return True
        return repr({"x": PROBE}) in text


def probe_call(*arguments: dict[str, Any], name: str = "look") -> Message:
    """A probe turn with a call for each of `arguments`. Mistral's templates demand ids of nine characters."""
    calls = [
        {"type": "function", "id": f"call{number:05}", "function": {"name": name, "arguments": values}}
        for number, values in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def probe_result(text: str, number: int = 0) -> Message:
    """The answer to a call of `probe_call`."""
    return {"role": "tool", "content": text, "name": "look", "tool_call_id": f"call{number:05}"}


def probe_tool(name: str = "look") -> dict[str, Any]:
    """A tool's schema, since some templates write calls only in a conversation that has tools."""
    parameters = {"type": "object", "properties": {"x": {"type": "string", "description": "X."}}, "required": ["x"]}
    return {"type": "function", "function": {"name": name, "description": "Looks.", "parameters": parameters}}


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _with_json_arguments(message: Message) -> Message:
    def dumped(function: dict[str, Any]) -> dict[str, Any]:
        return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False, default=str)}

    return message | {"tool_calls": [call | {"function": dumped(call["function"])} for call in message["tool_calls"]]}


def _literal(value: Any) -> str:
    """Jinja reads JSON, but for the name of null."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_literal(key)}: {_literal(item)}" for key, item in value.items()) + " }"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
