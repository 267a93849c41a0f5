"""What passes between the readers, the layouts and the encoder, and the limits on one row."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from coach.errors import CoachError

MAX_CHARACTERS = 2**23
MAX_COLUMNS = 10_000
MAX_DEPTH = 64
MAX_MESSAGES = 1000

TOO_LARGE = f"the row is longer than the limit of {MAX_CHARACTERS:,} characters: split it into several"
TOO_DEEP = f"the row nests lists and objects deeper than the limit of {MAX_DEPTH} levels"

Message = dict[str, Any]
"""A `role` and a text `content`, and where given `reasoning_content`, `tool_calls`, `tool_call_id` and `name`. An
assistant's may have a `weight` other than 1 for all its tokens, and `spans` of its content and `reasoning_spans` of its
reasoning that weigh otherwise."""
Content = str | list[Message]


class Dropped(CoachError):
    """A well-formed row that there is nothing to learn from. The message is the reason that it is counted under."""


class Record(NamedTuple):
    """A row as it was read, or a `Dropped` for a line that is no row. Errors about it start with `place`."""

    place: str
    value: Any


class Span(NamedTuple):
    """Characters of a plain completion, or of a message's content, whose tokens have a weight of their own."""

    start: int
    end: int
    weight: float


@dataclass(frozen=True)
class Example:
    """A row in any layout: a prompt with no completion, with one, or with a chosen and a rejected one."""

    prompt: Content
    completions: Sequence[Content] = ()
    whole: bool = False
    """Supervised training covers the prompt too: all of a text, or every assistant turn of a conversation."""
    spans: Sequence[Sequence[Span]] = ()
    """For each completion."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    """The row's own variables for the chat template."""
    prefill: bool = False
    """The prompt's last message is the start of the assistant's reply, which each completion continues."""
    opening: str | None = None
    """The first question in a text prompt that runs on past it. Rows that open alike are held out together."""

    @property
    def has_empty_prompt(self) -> bool:
        """Whether the prompt is nothing but white space."""
        texts = [self.prompt] if isinstance(self.prompt, str) else [turn["content"] for turn in self.prompt]
        return not any(text.strip() for text in texts)


def place(name: object, row: int, line: int | None = None) -> str:
    """Where a row is, in words. Rows and lines count from 1."""
    return f"{name}, row {row}" if line in (None, row) else f"{name}, row {row} (line {line})"


@contextmanager
def naming(where: str) -> Iterator[None]:
    """Start the message of a `CoachError` from the block with the place of its row."""
    try:
        yield
    except CoachError as error:
        raise CoachError(f"{where}: {error}") from error.__cause__


def check_columns(count: int) -> None:
    """Refuse a table, or a row, that is far wider than any that holds training data."""
    if count > MAX_COLUMNS:
        raise CoachError(f"there are {count:,} columns, past the limit of {MAX_COLUMNS:,}: keep those that are used")


def check_size(value: Any) -> None:
    """Refuse a row that would take minutes to tokenise, or overflow the stack of whatever walks it."""
    level, size = [value], 0
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str):
                size += len(item)
            elif isinstance(item, dict):
                inner += item.values()
            elif isinstance(item, (list, tuple)):
                inner += item
            elif item is not None and not isinstance(item, (int, float)) and isinstance(item, Mapping):
                inner += item.values()
            if len(inner) > MAX_CHARACTERS:
                break
        size += len(inner)
        if size > MAX_CHARACTERS:
            raise CoachError(TOO_LARGE)
        if not (level := inner):
            return
    raise CoachError(TOO_DEEP)
