"""A chat template: rendering conversations with it, its control tokens, and the form in which it is exported."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from coach.config.data import DataConfig
from coach.data.records import Message
from coach.data.tokens import Escaper, Tokens
from coach.errors import CoachError

# It needs no token that a base model lacks. A reply starts with its space, so that the context ends on a whole token.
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


def choose_template(tokenizer: Any, choice: str | None) -> str | dict[str, str]:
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


class Template:
    """Renders conversations. `variables` are a row's own, and override those of the settings."""

    def __init__(
        self, tokenizer: Any, tokens: Tokens, config: DataConfig, variables: Mapping[str, Any] | None = None
    ) -> None:
        self._tokenizer, self.tokens, self.system_prompt = tokenizer, tokens, config.system_prompt
        self._variables = {**config.chat_template_kwargs, **(variables or {})}
        if reserved := sorted(_RESERVED & set(self._variables)):
            raise CoachError(f"chat_template_kwargs cannot set {reserved[0]}, which comes from the rows")
        self.source = choose_template(tokenizer, config.chat_template)

    @property
    def response_template(self) -> dict[str, Any] | None:
        """How the model's makers say that its responses are parsed. It belongs to the model's own chat template."""
        own = self.source == self._tokenizer.chat_template
        return getattr(self._tokenizer, "response_template", None) if own else None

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
        messages = [USER, calling({"x": PROBE})]
        try:
            text = self._apply([_in_parts(one) if self._takes_parts else one for one in messages], [trial_tool()])
        except CoachError:
            return True
        return repr({"x": PROBE}) in text


def calling(*arguments: dict[str, Any], name: str = "look") -> Message:
    """A trial turn with a call for each of `arguments`. Mistral's templates demand ids of nine characters."""
    calls = [
        {"type": "function", "id": f"call{number:05}", "function": {"name": name, "arguments": given}}
        for number, given in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def result(text: str, number: int = 0) -> Message:
    """The answer to a call of `calling`."""
    return {"role": "tool", "content": text, "name": "look", "tool_call_id": f"call{number:05}"}


def trial_tool(name: str = "look") -> dict[str, Any]:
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
