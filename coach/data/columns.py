"""The names that a row's parts go by, and a row that knows which of its columns have been read."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from coach.data import id_rows, summaries
from coach.data.cells import fold, is_blank, is_media
from coach.data.marks import LABELS, MARKS
from coach.data.records import check_columns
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
_KNOWN = {*_MAPPABLE, *OTHER_PROMPTS, *CHOSEN, *REJECTED, *id_rows.COLUMNS, "segments"} - {"label"}
_HEADERS_KEPT = 256
_WORD_GAP = re.compile(r"[\s-]+|(?<=[a-z])(?=[A-Z])")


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


class Columns:
    """The `columns` setting, applied to the names in a file."""

    def __init__(self, mapping: Mapping[str, str]) -> None:
        if unknown := sorted(set(mapping) - _MAPPABLE):
            raise CoachError(
                f"columns maps coach's names to the file's, and coach has no column {unknown[0]!r}: choose from "
                f"{', '.join(sorted(_MAPPABLE))}"
            )
        self._ours = {fold(theirs): ours for ours, theirs in mapping.items()}
        if len(self._ours) < len(mapping):
            raise CoachError(f"columns maps two names to one column: {dict(mapping)}")
        self._headers: dict[tuple[Any, ...], Header] = {}

    def is_known(self, name: str) -> bool:
        """Whether a layout is recognised by a column of this name."""
        return snake_case(name) in _KNOWN or fold(name) in self._ours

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
            into = mapped if folded in self._ours else named
            name = self._ours.get(folded, folded if folded in _FOLDED else str(key))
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
