"""The names that a row's columns go by, and putting its prompt together from the columns that hold the parts."""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from coach.data import pretokenized, summaries
from coach.data.cells import (
    brief,
    check_columns,
    fold,
    from_json,
    is_blank,
    is_media,
    is_text,
    to_list,
    to_object,
    to_text,
)
from coach.data.marks import LABELS, MARKS, number_in, weight_by
from coach.data.messages import Content, Message, decoded, to_content, to_messages, to_tools
from coach.errors import CoachError

# The names of each part, in order of precedence. A prompt's come with the name of their layout.
PROMPTS = {
    "messages": "messages",
    "conversations": "ShareGPT",
    "conversation": "messages",
    "instruction": "Alpaca",
    "prompt": "prompt",
    "question": "question",
}
CONVERSATIONS = ("messages", "conversations", "conversation", "prompt_messages")
OTHER_PROMPTS = ("prompt_messages", "query", "input", "context")
"""These are the prompt where the row has no other."""
REPLIES = ("completion", "output", "answer", "response")
CHOSEN = ("chosen", "preferred_output", "chosen_messages", "chosen_response", "response_chosen")
REJECTED = ("rejected", "non_preferred_output", "rejected_messages", "rejected_response", "response_rejected")
SYSTEMS = ("system", "system_prompt", "system_message", "system_instruction", "sys_prompt", "instructions")
HISTORIES = ("history", "chat_history")
TOOLS = ("tools", "functions", "available_tools")
CONTEXTS = ("context", "contexts", "passage", "paragraph", "document", "article")
SETTINGS = (*TOOLS, "chat_template_kwargs", "enable_thinking")
"""What goes to the chat template beside the messages."""

# Rewards get these columns under these spellings, and any other as the file spells it.
_FOLDED = {*PROMPTS, *REPLIES, *summaries.COLUMNS, "chosen", "rejected", "text", "input", "history", "system", "tools"}
_MAPPABLE = {*_FOLDED, "context", "label", "chat_template_kwargs"}
_KNOWN = {*_MAPPABLE, *OTHER_PROMPTS, *CHOSEN, *REJECTED, *pretokenized.COLUMNS, "segments"} - {"label"}
_HEADERS_KEPT = 256
_WORD_GAP = re.compile(r"[\s-]+|(?<=[a-z])(?=[A-Z])")
_OPEN_CHATML = re.compile(r"<\|im_start\|>assistant\n(?!.*<\|im_(start|end)\|>)", re.DOTALL)
_WRITTEN_BLOCKS = re.compile(r"""\s*\[\s*\{\s*["'](type|text|cache_control)["']\s*:""")
_WRITTEN_REQUEST = re.compile(r"""\s*\{.*["']messages["']\s*:\s*\[""", re.DOTALL)

T = TypeVar("T")


@dataclass(frozen=True)
class Header:
    """What one list of a file's column names means. The values are the file's own names."""

    named: dict[str, Any]
    """By the names that rewards know them by."""
    folded: dict[str, Any]
    """By the names that layouts look for."""
    mapped: dict[str, Any]
    media: list[str]
    marks: list[str]
    """The folded names that may say not to train on the row."""
    labels: list[Any]
    """The columns that may say whether a completion is desirable."""


class ColumnMapping:
    """The `columns` setting, applied to the names in a file."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        if unknown := sorted(set(mapping) - _MAPPABLE):
            raise CoachError(
                f"columns maps coach's names to the file's, and coach has no column {unknown[0]!r}: choose from "
                f"{', '.join(sorted(_MAPPABLE))}"
            )
        self._name_of = {fold(column): name for name, column in mapping.items()}
        if len(self._name_of) < len(mapping):
            raise CoachError(f"columns maps two names to one column: {dict(mapping)}")
        self._headers: dict[tuple[Any, ...], Header] = {}

    def is_known(self, name: str) -> bool:
        """Whether a layout is recognised by a column of this name."""
        return snake_case(name) in _KNOWN or fold(name) in self._name_of

    def header(self, keys: tuple[Any, ...]) -> Header:
        """What these names mean. Most rows of a file have the same ones."""
        if keys not in self._headers:
            if len(self._headers) == _HEADERS_KEPT:
                self._headers.clear()
            self._headers[keys] = self._resolve(keys)
        return self._headers[keys]

    def _resolve(self, keys: tuple[Any, ...]) -> Header:
        check_columns(len(keys))
        named: dict[str, Any] = {}
        mapped: dict[str, Any] = {}
        for key in keys:
            folded = fold(key)
            into = mapped if folded in self._name_of else named
            name = self._name_of.get(folded, folded if folded in _FOLDED else str(key))
            if name in into:
                raise CoachError(f"two columns are named {folded!r}, apart from case and spaces: rename one")
            into[name] = key
        by_fold: dict[str, Any] = {}
        for name in sorted(named, key=lambda name: name not in _FOLDED):
            by_fold.setdefault(snake_case(name), named[name])
        by_fold |= mapped
        media, marks = [*filter(is_media, named)], [name for name in by_fold if name in MARKS or name in LABELS]
        labels = [key for name, key in (*named.items(), *mapped.items()) if snake_case(name) in LABELS]
        return Header(named | mapped, by_fold, mapped, media, marks, labels)


class Row:
    """A row's cells that are not null, by their folded names."""

    def __init__(self, value: Mapping[Any, Any], header: Header) -> None:
        self._value, self.header = value, header
        self.cells = {name: cell for name, key in header.folded.items() if (cell := value[key]) is not None}
        self.read: set[str] = set()
        self.unread_keys: set[str] = set()
        """Those of objects inside the cells that were read, as `COLUMN.key`."""

    def first(self, names: Iterable[str], *, blank_last: bool = True) -> str | None:
        """The first of the names that the row has. One that the user mapped comes first, and an empty cell last."""
        present = [*filter(self.cells.__contains__, names)]
        if len(present) < 2:
            return present[0] if present else None
        return min(present, key=lambda name: (name not in self.header.mapped, blank_last and self.is_blank(name)))

    def filled(self, names: Iterable[str]) -> list[str]:
        """Those of the names whose cells hold something."""
        return [name for name in names if name in self.cells and not is_blank(self.cells[name])]

    def is_blank(self, name: str | None) -> bool:
        """Whether the row has no value under this name."""
        return name is None or is_blank(self.cells.get(name))

    def named(self) -> dict[str, Any]:
        """All cells, by the names that rewards know them by."""
        return {name: self._value[key] for name, key in self.header.named.items()}

    def take(self, name: str) -> Any:
        """A cell, which now counts as read."""
        self.read.add(name)
        return self.cells[name]

    def unread(self) -> tuple[str, ...]:
        """The columns that hold something and have not been read, as the file names them, and such keys."""
        if not self.unread_keys and len(self.read.intersection(self.header.folded)) == len(self._value):
            return ()
        read = {self.header.folded.get(name) for name in self.read}
        columns = (str(key) for key, cell in self._value.items() if key not in read and not is_blank(cell))
        return (*columns, *sorted(self.unread_keys))


def snake_case(name: str) -> str:
    """`System Prompt` and `systemPrompt` are `system_prompt`."""
    return fold(name) if fold(name) in _KNOWN else _WORD_GAP.sub("_", name.strip()).lower()


def prompt_of(row: Row, source: str) -> Content:
    """The prompt in the column `source`, with the system turn, history and context that go with it."""
    cell, unread = row.take(source), row.unread_keys
    if source in CONVERSATIONS:
        prompt: Content = _with_listed_marks(row, to_messages(cell, source, unread))
    else:
        prompt = to_content(decoded(cell, source), source, unread)
    if not isinstance(prompt, str):
        if is_verl(row, source) and len(prompt) == 1 and _is_rendered(prompt[0]["content"]):
            return prompt[0]["content"]
        return with_system(row, prompt)
    prompt = _with_context(row, prompt, source)
    history = _first_readable(row, HISTORIES, lambda cell: _history(cell, unread)) or []
    if source == "prompt" and not history and not _needs_template(row, prompt):
        return prompt
    return with_system(row, [*history, {"role": "user", "content": prompt}])


def with_system(row: Row, prompt: list[Message]) -> list[Message]:
    """The conversation with the row's system turn, unless it opens with one of its own."""
    if row.cells.keys().isdisjoint(SYSTEMS):
        return prompt
    if prompt and prompt[0]["role"] in ("system", "developer"):
        _mark_copies(row, SYSTEMS, prompt[0]["content"])
        return prompt
    if not (system := _first_readable(row, SYSTEMS, lambda cell: _system(cell, row.unread_keys))):
        return prompt
    _mark_copies(row, SYSTEMS, system)
    return [{"role": "system", "content": system}, *prompt]


def tools_of(row: Row) -> list[dict[str, Any]]:
    """The schemas of the row's tools."""
    return _first_readable(row, TOOLS, to_tools, only_if=_are_schemas) or []


def template_kwargs_of(cells: Mapping[str, Any], read: set[str]) -> dict[str, Any]:
    """A row's variables for the chat template. verl has a column for one. `read` gets the names that were used."""
    variables: dict[str, Any] = {}
    if (thinking := number_in(cells.get("enable_thinking"))) in (0, 1):
        variables["enable_thinking"] = bool(thinking)
        read.add("enable_thinking")
    if not is_blank(cells.get("chat_template_kwargs")):
        cell = to_object(cells["chat_template_kwargs"], "chat_template_kwargs")
        read.add("chat_template_kwargs")
        # Arrow gives each row the variables of all the others, as nulls.
        variables |= {str(name): value for name, value in cell.items() if value is not None}
    return variables


def open_request(row: Row) -> None:
    """Make the messages and tools in OpenAI's `input` object cells of the row."""
    cell = row.cells["input"]
    if isinstance(cell, str) and _WRITTEN_REQUEST.match(cell):
        cell = from_json(cell, "input")
    if isinstance(cell, Mapping) and cell.get("messages") is not None:
        row.read.add("input")
        for name, inner in cell.items():
            if name in ("messages", *TOOLS) and row.is_blank(name):
                row.cells[name] = inner
            elif not is_blank(inner):
                row.unread_keys.add(f"input.{name}")


def is_verl(row: Row, source: str) -> bool:
    """Whether the row has the columns of verl's prompts."""
    return source == "prompt" and "data_source" in row.cells and "reward_model" in row.cells


def _first_readable(
    row: Row, names: tuple[str, ...], read: Callable[[Any], T], only_if: Callable[[T], bool] = lambda _: True
) -> T | None:
    """What the first filled column of these names holds.

    The first name is the part's own. Files use the others for other things too, so what does not fit stays unread.
    """
    for name in row.filled(names):
        try:
            part = read(row.cells[name])
        except CoachError:
            if name == names[0]:
                raise
        else:
            if name == names[0] or only_if(part):
                row.read.add(name)
                return part
    return None


def _with_listed_marks(row: Row, messages: list[Message]) -> list[Message]:
    """A column such as `loss_mask` may have a mark for each message, or for each of the assistant's."""
    for mark in row.filled(row.header.marks):
        cell = row.cells[mark]
        if mark in LABELS or not (isinstance(cell, list | tuple) or str(cell).startswith("[")):
            continue
        weights = [weight_by(mark, entry) for entry in to_list(cell, mark)]
        replies = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
        places = range(len(messages)) if len(weights) == len(messages) else replies
        if len(weights) == len(places) and set(weights) <= {0, 1}:
            row.read.add(mark)
            for i, weight in zip(places, weights, strict=True):
                if not weight and i in replies:
                    messages[i] |= {"weight": 0}
    return messages


def _needs_template(row: Row, prompt: str) -> bool:
    """Whether a plain prompt has a system turn or tools. Where it was rendered with the former, it has that already."""
    _mark_copies(row, SYSTEMS[1:], prompt)
    systems = [name for name in row.filled(SYSTEMS) if name not in row.read]
    return any(name == "system" or is_text(row.cells[name]) for name in systems) or bool(tools_of(row))


def _with_context(row: Row, prompt: str, source: str) -> str:
    """An `input` follows the task, as in Alpaca, and a passage comes first, so that the task is next to the reply."""
    if source == "instruction" and "input" in row.cells and (extra := to_text(row.take("input"), "input")):
        prompt = f"{prompt}\n\n{extra}" if prompt else extra
    following = ("input", "question", "query") if source == "instruction" else ("input",)
    for name in row.filled((*following, *CONTEXTS)):
        if name not in row.read and (text := _passage(row.cells[name])):
            row.read.add(name)
            if text.strip() not in prompt:
                prompt = "\n\n".join(filter(None, (prompt, text) if name in following else (text, prompt)))
    return prompt


def _passage(cell: Any) -> str | None:
    """A text, or several."""
    if isinstance(cell, str) and cell.startswith('["') and cell.endswith('"]'):
        try:
            cell = from_json(cell, "the context")
        except CoachError:
            return cell
    texts = cell if isinstance(cell, list | tuple) else [cell]
    return "\n\n".join(map(str, texts)) if all(map(is_text, texts)) else None


def _mark_copies(row: Row, names: tuple[str, ...], text: str) -> None:
    """A column counts as read if the text has all that it says."""
    row.read.update(name for name in row.filled(names) if str(row.cells[name]).strip() in text)


def _system(cell: Any, unread: set[str]) -> str:
    if isinstance(cell, str) and _WRITTEN_BLOCKS.match(cell):
        cell = from_json(cell, "system")
    if not isinstance(cell, list | tuple):
        return to_text(cell, "system")
    return "".join(turn["content"] for turn in to_messages([{"role": "system", "content": cell}], "system", unread))


def _history(history: Any, unread: set[str]) -> list[Message]:
    turns = []
    for exchange in to_list(history, "history"):
        if isinstance(exchange, Mapping):
            turns.append(exchange)
        elif isinstance(exchange, list | tuple) and len(exchange) == 2:
            turns += [{"role": "user", "content": exchange[0]}, {"role": "assistant", "content": exchange[1]}]
        else:
            raise CoachError(f"history must be a list of [instruction, reply] pairs, but has {brief(exchange)}")
    return to_messages(turns, "history", unread)


def _are_schemas(tools: list[dict[str, Any]]) -> bool:
    functions = [tool["function"] if isinstance(tool["function"], Mapping) else {} for tool in tools]
    return all("name" in schema and schema.keys() & {"parameters", "description"} for schema in functions)


def _is_rendered(text: str) -> bool:
    """Whether the text is a whole ChatML conversation that stops inside the assistant's turn."""
    return text.startswith("<|im_start|>") and bool(_OPEN_CHATML.match(text, text.rindex("<|im_start|>")))
