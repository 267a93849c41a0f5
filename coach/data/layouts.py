"""Recognises a row's layout from its columns, and reads it as an example."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from coach.config.data import DataConfig
from coach.data import summaries
from coach.data.messages import brief, refuse_media, to_content, to_list, to_messages, to_text, to_tools
from coach.data.pairs import is_dialogue, split_dialogues, split_messages, split_texts
from coach.data.records import Content, Example, Message
from coach.errors import CoachError

# The columns that can hold a prompt, in order of precedence, each with the name of its layout.
_PROMPTS = {
    "messages": "messages",
    "conversations": "ShareGPT",
    "conversation": "messages",
    "instruction": "Alpaca",
    "prompt": "prompt",
    "question": "question",
}
_CONVERSATIONS = ("messages", "conversations", "conversation")
_REPLIES = ("completion", "output", "answer", "response")
_NAMES = {*_PROMPTS, *_REPLIES, *summaries.COLUMNS, "chosen", "rejected", "text", "input", "history", "system", "tools"}

_OPEN_CHATML = re.compile(r"<\|im_start\|>assistant\n(?!.*<\|im_(start|end)\|>)", re.DOTALL)


@dataclass(frozen=True)
class Reading:
    """A row's layout, its example, and the columns that did not go into the prompt."""

    layout: str
    example: Example
    columns: dict[str, Any]
    unread: tuple[str, ...] = ()
    """The columns, and the keys of messages as `messages.key`, that training on the row makes no use of."""
    rejected: bool = False
    """The row marks its reply as one not to imitate."""


class Layouts:
    """Reads rows under one mapping of column names."""

    def __init__(self, config: DataConfig) -> None:
        if unknown := sorted(set(config.columns) - _NAMES):
            raise CoachError(
                f"columns maps coach's names to the file's, and coach has no column {unknown[0]!r}: choose from "
                f"{', '.join(sorted(_NAMES))}"
            )
        self._mapped = {_fold(theirs): ours for ours, theirs in config.columns.items()}
        if len(self._mapped) < len(config.columns):
            raise CoachError(f"columns maps two names to one column: {config.columns}")
        self._templated = bool(config.chat_template or config.system_prompt or config.chat_template_kwargs)
        self._summaries = summaries.Summaries(config)
        self.mapped_seen: set[str] = set()
        """The mapped names that some row had."""

    def is_column(self, name: str) -> bool:
        """Whether a layout uses a column of this name."""
        return _fold(name) in _NAMES or _fold(name) in self._mapped

    def read(self, value: Any) -> Reading:
        """Read a dict, a text or a conversation."""
        if isinstance(value, str | list | tuple):
            value = {"text" if isinstance(value, str) else "messages": value}
        if not isinstance(value, Mapping):
            raise CoachError(f"a row must be an object with columns, a text or a conversation, not {brief(value)}")
        named, mapped = self._rename(value)
        refuse_media(named, "the row")
        row = {name: cell for name, cell in named.items() if cell is not None}
        source, reply = _first(_PROMPTS, row, mapped), _first(_REPLIES, row, mapped)
        used = [source, "system", "history", "input" if source == "instruction" else None]
        if layout := self._summaries.layout_of(row):
            example = self._summaries.read(row, layout)
        elif "chosen" in row and "rejected" in row and not mapped & {*_REPLIES, "text"}:
            layout, example = self._pair(row, source)
        elif "text" in row and (not source or "text" in mapped):
            layout, example, used = "text", Example(to_text(row["text"], "text"), [""], whole=True), ["text"]
        elif source:
            layout, example = _prompt_and_reply(row, source, reply)
        else:
            raise CoachError(
                f"no layout has the columns {_listed(named)}. A row needs messages, conversations, instruction, "
                "prompt, question, text, or chosen and rejected; map other names with --columns "
                "'{question: NAME, answer: NAME}'"
            )
        if not isinstance(example.prompt, str) and row.get("tools"):
            example = replace(example, tools=to_tools(row["tools"]))
        # A reward finds a mapped column under the file's name too.
        own = {name: cell for name, cell in value.items() if self._mapped.get(_fold(name), used[0]) not in used}
        return Reading(layout, example, {name: cell for name, cell in named.items() if name not in used} | own)

    def _rename(self, row: Mapping[Any, Any]) -> tuple[dict[str, Any], set[str]]:
        named: dict[str, Any] = {}
        mapped: dict[str, Any] = {}
        for key, cell in row.items():
            folded = _fold(key)
            into = mapped if folded in self._mapped else named
            name = self._mapped.get(folded, folded if folded in _NAMES else str(key))
            if name in into:
                raise CoachError(f"two columns are named {folded!r}, apart from case and spaces: rename one")
            into[name] = cell
        self.mapped_seen.update(mapped)
        return named | mapped, set(mapped)

    def _pair(self, row: dict[str, Any], source: str | None) -> tuple[str, Example]:
        prompt = _prompt(row, source) if source else None
        chosen, rejected = to_content(row["chosen"], "chosen"), to_content(row["rejected"], "rejected")
        if isinstance(chosen, str) and isinstance(rejected, str):
            if prompt is not None:
                return f"{_PROMPTS[str(source)]} pairs", Example(prompt, [chosen, rejected])
            if is_dialogue(chosen) and is_dialogue(rejected):
                return "hh-rlhf dialogues", split_dialogues(chosen, rejected, as_messages=self._templated)
            return "pairs with an implicit prompt", split_texts(chosen, rejected)
        if isinstance(chosen, str) or isinstance(rejected, str):
            raise CoachError("chosen and rejected must both be texts, or both be messages")
        # Some files repeat the prompt at the start of both sides.
        repeated = chosen and chosen[0]["role"] != "assistant" and (isinstance(prompt, str) or prompt is None)
        if prompt is None or repeated or (prompt and prompt[:1] == chosen[:1] == rejected[:1]):
            shared = split_messages(chosen, rejected)
            return "pairs with an implicit prompt", replace(shared, prompt=_with_system(row, shared.prompt))
        return f"{_PROMPTS[str(source)]} pairs", Example(prompt, [chosen, rejected])


def _prompt_and_reply(row: dict[str, Any], source: str, reply: str | None) -> tuple[str, Example]:
    prompt = _prompt(row, source)
    layout = "verl" if _is_verl(row, source) else _PROMPTS[source]
    if source in _CONVERSATIONS and not isinstance(prompt, str):
        if prompt and prompt[-1]["role"] == "assistant":
            return layout, Example(prompt[:-1], [prompt[-1:]], whole=True)
        if not reply:
            return layout, Example(prompt, [[]], whole=True)
    if not reply:
        return layout, Example(prompt)
    if layout in ("prompt", "question"):
        layout += f" and {reply}"
    # The reply is read when it is trained on: to a reward it may be a list of answers, or anything else.
    return layout, Example(prompt, [row[reply]], whole=source != "prompt" and not isinstance(prompt, str))


def _prompt(row: dict[str, Any], source: str) -> Content:
    prompt = to_messages(row[source], source) if source in _CONVERSATIONS else to_content(row[source], source)
    if not isinstance(prompt, str):
        if _is_verl(row, source) and len(prompt) == 1 and _is_rendered(prompt[0]["content"]):
            return prompt[0]["content"]
        return _with_system(row, prompt)
    if source == "prompt" and not (row.get("system") or row.get("history") or row.get("tools")):
        return prompt
    if source == "instruction" and (extra := to_text(row.get("input", ""), "input")):
        prompt = f"{prompt}\n\n{extra}" if prompt else extra
    return _with_system(row, [*_history(row.get("history", [])), {"role": "user", "content": prompt}])


def _history(history: Any) -> list[Message]:
    turns = []
    for exchange in to_list(history, "history"):
        if isinstance(exchange, Mapping):
            turns.append(exchange)
        elif isinstance(exchange, list | tuple) and len(exchange) == 2:
            turns += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
        else:
            raise CoachError(f"history must be a list of [instruction, reply] pairs, but has {brief(exchange)}")
    return to_messages(turns, "history")


def _with_system(row: dict[str, Any], prompt: Content) -> Content:
    system = to_text(row.get("system", ""), "system")
    if not system or isinstance(prompt, str) or (prompt and prompt[0]["role"] == "system"):
        return prompt
    return [{"role": "system", "content": system}, *prompt]


def _is_verl(row: dict[str, Any], source: str) -> bool:
    return source == "prompt" and "data_source" in row and "reward_model" in row


def _is_rendered(text: str) -> bool:
    """Whether the text is a whole ChatML conversation that stops inside the assistant's turn."""
    return text.startswith("<|im_start|>") and bool(_OPEN_CHATML.match(text, text.rindex("<|im_start|>")))


def _first(names: Any, row: dict[str, Any], mapped: set[str]) -> str | None:
    """The first of the names that the row has. One that the user mapped comes before the others."""
    present = [name for name in names if name in row]
    return next((name for name in present if name in mapped), present[0] if present else None)


def _fold(name: object) -> str:
    return str(name).strip().lower()


def _listed(row: dict[str, Any]) -> str:
    return ", ".join(name if cell is not None else f"{name} (null)" for name, cell in row.items()) or "(none)"
