"""Recognises a row's layout from its columns, and reads it as an example: a prompt and its completions."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from coach.config.data import DataConfig
from coach.data import summaries
from coach.data.cells import brief, fold, is_text, refuse_media, to_list, to_text
from coach.data.columns import (
    CHOSEN,
    CONVERSATIONS,
    OTHER_PROMPTS,
    PROMPTS,
    REJECTED,
    REPLIES,
    SETTINGS,
    ColumnMapping,
    Row,
    is_verl,
    open_request,
    prompt_of,
    template_kwargs_of,
    tools_of,
    with_system,
)
from coach.data.groups import shared_length
from coach.data.marks import LABELS, number_in, weight_by
from coach.data.messages import Content, Example, Message, Span, decoded, has_turns, to_content, to_messages
from coach.errors import CoachError

_ASSISTANT = "\n\nAssistant:"
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_HUMAN_TURN = re.compile(r"\n\nHuman:.*?(?:\n\nAssistant:|\Z)", re.DOTALL)


@dataclass(frozen=True)
class ParsedRow:
    """A row's layout, its example, and the columns that rewards get."""

    layout: str
    example: Example
    columns: dict[str, Any]
    unread: tuple[str, ...] = ()
    """The columns, and the keys of messages as `messages.key`, that training on the row makes no use of."""
    rejected: bool = False
    """The row marks its reply as one not to imitate."""


class RowParser:
    """Reads rows under one mapping of column names."""

    def __init__(self, config: DataConfig) -> None:
        self._columns = ColumnMapping(config.columns)
        self._templated = bool(config.chat_template or config.system_prompt or config.chat_template_kwargs)
        self._summaries = summaries.SummaryReader(config)
        self.mapped_seen: set[str] = set()
        """The mapped names that some row had."""

    def is_column(self, name: str) -> bool:
        """Whether a layout is recognised by a column of this name."""
        return self._columns.is_known(name)

    def split_labels(self, value: Any) -> tuple[Any, dict[Any, Any]]:
        """A row without its label columns, and the cells of those. If the user mapped one, it alone is given."""
        if not isinstance(value, Mapping):
            return value, {}
        header = self._columns.header(tuple(value))
        self.mapped_seen.update(header.mapped.keys() & {"label"})
        columns = [header.mapped["label"]] if "label" in header.mapped else header.labels
        rest = {key: cell for key, cell in value.items() if key not in header.labels}
        return rest or value, {key: value[key] for key in columns}

    def read(self, value: Any) -> ParsedRow:
        """Read a dict, a text or a conversation."""
        if isinstance(value, (str, list, tuple)):
            value = {"text" if isinstance(value, str) else "messages": value}
        if not isinstance(value, (dict, Mapping)):
            raise CoachError(f"a row must be an object with columns, a text or a conversation, not {brief(value)}")
        header = self._columns.header(tuple(value))
        self.mapped_seen.update(header.mapped)
        if header.media:
            refuse_media({name: value[header.named[name]] for name in header.media}, "the row")
        row = Row(value, header)
        column = row.first(PROMPTS)
        source = _other_source(row, column) if row.is_blank(column) else column
        layout, example = self._example(row, source)
        if not row.cells.keys().isdisjoint(SETTINGS) and _is_conversation(example):
            example = replace(example, tools=tools_of(row), template_kwargs=template_kwargs_of(row.cells, row.read))
        rejecting = [mark for mark in header.marks if _rejects(row, mark, source, example)]
        used = ("text",) if layout == "text" else (column, "system", "history", column == "instruction" and "input")
        columns = {name: value[key] for name, key in header.named.items() if name not in used}
        if header.mapped:  # a reward finds a mapped column under the file's name too
            columns |= {key: value[key] for name, key in header.mapped.items() if name not in used}
        return ParsedRow(layout, example, columns, row.unread(), bool(rejecting))

    def _example(self, row: Row, source: str | None) -> tuple[str, Example]:
        cells, mapped = row.cells, row.header.mapped
        if layout := self._summaries.layout_of(cells):
            row.read.update(summaries.LAYOUTS[layout].columns)
            return layout, self._summaries.read(cells, layout)
        worse = row.first(REJECTED)
        if worse and mapped.keys().isdisjoint((*REPLIES, "text")) and (pair := self._pair(row, source, worse)):
            return pair
        if "text" in cells and ("text" in mapped or source not in PROMPTS or not row.filled((source, *REPLIES))):
            return "text", Example(to_text(row.take("text"), "text"), [""], whole=True)
        if "segments" in cells and row.is_blank(source):
            return "segments", _segments(row.take("segments"))
        if source:
            return _prompt_and_reply(row, source)
        names = [name if cell is not None else f"{name} (null)" for name, cell in row.named().items()]
        raise CoachError(
            f"no layout has the columns {', '.join(names[:20]) or '(none)'}{' and more' * (len(names) > 20)}. A row "
            "needs messages, conversations, instruction, prompt, question, text, or chosen and rejected; map other "
            "names with --columns '{question: NAME, answer: NAME}'"
        )

    def _pair(self, row: Row, source: str | None, worse: str) -> tuple[str, Example] | None:
        better = row.first(CHOSEN)
        # A table that mixes pairs with other rows leaves both cells of those empty.
        answered = row.filled((*REPLIES, *CONVERSATIONS))
        if row.is_blank(better) and row.is_blank(worse) and (answered or (better, worse) != ("chosen", "rejected")):
            return None
        if not better or (row.is_blank(better) and worse != "rejected" and answered):
            return _reply_and_rejected(row, source, worse) if source and worse != "rejected" else None
        sides = _sides(row, better, worse)
        chosen, rejected = sides
        # Beside whole texts, a column that may be something else than the prompt adds nothing to them.
        if source in OTHER_PROMPTS and all(isinstance(side, str) and _opens(side, row.cells[source]) for side in sides):
            row.read.add(source)
            source = None
        before = set(row.read)
        prompt = prompt_of(row, source) if source else None
        if isinstance(chosen, str) and isinstance(rejected, str):
            if prompt is None and _is_dialogue(chosen) and _is_dialogue(rejected):
                return "hh-rlhf dialogues", _split_dialogues(chosen, rejected, as_messages=self._templated)
            if prompt is None:
                return "pairs with an implicit prompt", _split_texts(chosen, rejected)
        elif isinstance(chosen, str) or isinstance(rejected, str):
            raise CoachError(f"{better} and {worse} must both be texts, or both be messages")
        elif prompt is None or _repeats(
            prompt, chosen, rejected, question=is_text(decoded(row.cells[str(source)], "prompt"))
        ):
            if prompt and not _texts(prompt) <= _texts(chosen + rejected):
                row.read = before
            shared, sides = _split_messages(chosen, rejected)
            return "pairs with an implicit prompt", Example(with_system(row, shared), sides)
        return f"{PROMPTS.get(str(source), source)} pairs", _after_prompt(prompt, sides, may_prefill=source == "prompt")


def _other_source(row: Row, column: str | None) -> str | None:
    """Where the prompt is, in a row that has nothing under the usual names."""
    if column in row.header.mapped:
        return column
    if "input" in row.cells:
        open_request(row)
    others = [name for name in row.filled(OTHER_PROMPTS) if is_text(row.cells[name]) or has_turns(row.cells[name])]
    source = next(iter(row.filled(PROMPTS) or others), column)
    return column if (column, source) == ("instruction", "input") and is_text(row.cells["input"]) else source


def _prompt_and_reply(row: Row, source: str) -> tuple[str, Example]:
    prompt = prompt_of(row, source)
    layout = "verl" if is_verl(row, source) else PROMPTS.get(source, source)
    if source in CONVERSATIONS and not isinstance(prompt, str) and prompt and prompt[-1]["role"] == "assistant":
        return layout, Example(prompt[:-1], [prompt[-1:]], whole=True)
    # An empty completion is a sample that failed, and the `answer` beside it is no stand-in.
    if not (reply := row.first(REPLIES, blank_last=source != "prompt")):
        if source in CONVERSATIONS:
            return layout, Example(prompt, [[]], whole=True)
        return layout, Example(prompt, prefill=source == "prompt" and _opens_reply(prompt, []))
    if layout in ("prompt", "question", *OTHER_PROMPTS):
        layout += f" and {reply}"
    completions = [_reply(row, reply, source)]
    if source == "prompt":
        return layout, Example(prompt, completions, prefill=_opens_reply(prompt, completions))
    return layout, Example(prompt, completions, whole=not isinstance(prompt, str))


def _reply(row: Row, name: str, source: str) -> Any:
    """A reply that is no text or messages is refused when it is trained on: to a reward it may be anything."""
    cell = row.take(name)
    # The answer to a question may well be JSON that looks like messages.
    if name == "completion" or not is_text(decoded(row.cells[source], source)):
        cell = decoded(cell, name)
    if isinstance(cell, list | dict):
        with suppress(CoachError):
            return to_messages(cell, name, row.unread_keys)
    return cell


def _reply_and_rejected(row: Row, source: str, worse: str) -> tuple[str, Example] | None:
    """ms-swift's pairs are supervised rows with one more column."""
    layout, example = _prompt_and_reply(row, source)
    if not example.completions or example.completions[0] == []:
        return None
    chosen, rejected = example.completions[0], to_content(decoded(row.take(worse), worse), worse, row.unread_keys)
    if not isinstance(example.prompt, str) and rejected[: len(example.prompt)] == example.prompt:
        rejected = rejected[len(example.prompt) :]
    return f"{layout} pairs", replace(example, completions=[chosen, rejected])


def _sides(row: Row, *names: str) -> list[Content]:
    cells = [row.take(name) for name in names]
    if not any(map(is_text, turns := [decoded(cell, name) for name, cell in zip(names, cells, strict=True)])):
        cells = turns
    return [to_content(cell, name, row.unread_keys) for name, cell in zip(names, cells, strict=True)]


def _repeats(prompt: Content, chosen: list[Message], rejected: list[Message], *, question: bool) -> bool:
    """Whether both sides are whole conversations, beside a column with their prompt or only its `question`."""
    if isinstance(prompt, str) or (question and not any(turn["role"] == "assistant" for turn in prompt)):
        return bool(chosen) and chosen[0]["role"] != "assistant"
    return bool(prompt) and prompt[:1] == chosen[:1] == rejected[:1]


def _opens(side: str, prompt: Any) -> bool:
    return isinstance(prompt, str) and side.lstrip().startswith(prompt.strip())


def _texts(content: Content) -> set[str]:
    turns = [{"role": "user", "content": content}] if isinstance(content, str) else content
    return {turn["content"].strip() for turn in turns if turn["role"] != "system"}


def _segments(cell: Any) -> Example:
    """axolotl's texts without a template, in pieces that each say whether they are trained on."""
    text, spans = "", []
    for segment in to_list(cell, "segments"):
        if not isinstance(segment, Mapping) or (label := number_in(segment.get("label"))) not in (0, 1):
            raise CoachError(f"each of the segments needs a text, and true or false as its label, not {brief(segment)}")
        start, text = len(text), text + to_text(segment.get("text"), "the text of a segment")
        if not label and start < len(text):
            spans.append(Span(start, len(text), 0.0))
    context = 0
    while spans and spans[0].start == context:
        context = spans.pop(0).end
    return Example(text[:context], [text[context:]], spans=[[Span(a - context, b - context, 0.0) for a, b, _ in spans]])


def _is_conversation(example: Example) -> bool:
    return not isinstance(example.prompt, str) or any(map(has_turns, example.completions))


def _rejects(row: Row, mark: str, source: str | None, example: Example) -> bool:
    """Whether the column says not to train on the row. It counts as read if it says either that or the opposite."""
    cell = row.cells.get(mark)
    if mark not in LABELS:
        weight = weight_by(mark, cell)
    elif len(example.completions) != 1 or "text" in row.read:
        return False
    else:
        # Outside the layouts that KTO's data has, 0 and 1 are more likely two classes.
        plain = fold(cell) in ("true", "false") or mark == "kto_tag" or source in ("prompt", *CONVERSATIONS)
        weight = number_in(cell) if plain else None
    if weight in (0, 1):
        row.read.add(mark)
    return weight == 0


def _split_texts(chosen: str, rejected: str) -> Example:
    """The prompt is what both start with. A space at its end goes to the sides, as in a word's token."""
    prompt = chosen[: shared_length(chosen, rejected)].removesuffix(" ")
    # The replies may start alike too, so the question is taken to end with its mark or its line.
    opening = re.split(r"(?<=\?)|\n", prompt.lstrip(), maxsplit=1)[0]
    return Example(prompt, [chosen[len(prompt) :], rejected[len(prompt) :]], opening=opening)


def _split_messages(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], list[Content]]:
    """The prompt and the sides. The prompt is the turns that both start with, leaving each side at least one."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    while shared and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def _after_prompt(prompt: Content, sides: list[Content], *, may_prefill: bool) -> Example:
    """A pair whose prompt has its own column. A whole reply at the prompt's end is what the sides stand in for."""
    if isinstance(prompt, str):
        return Example(prompt, sides)
    chosen, rejected = sides
    if not isinstance(chosen, str) and not isinstance(rejected, str):
        shared, rests = _split_messages(chosen, rejected)
        for asked in (prompt, _without_reply(prompt, rests)):
            if shared and asked[-len(shared) :] == shared:
                return Example(asked, rests)
    if not all(map(_is_reply, sides)):
        return Example(prompt, sides)
    if may_prefill and _opens_reply(prompt, sides) and not any(_ends_in(prompt, side) for side in sides):
        return Example(prompt, sides, prefill=True)
    return Example(_without_reply(prompt, sides), sides)


def _opens_reply(prompt: Content, completions: Sequence[Any]) -> bool:
    """Whether the prompt's last message is the start of a reply, which the completions continue."""
    if isinstance(prompt, str) or not prompt or prompt[-1]["role"] != "assistant" or "tool_calls" in prompt[-1]:
        return False
    return all(map(_is_reply, completions))


def _is_dialogue(text: str) -> bool:
    """Whether the text is a dialogue as hh-rlhf writes them."""
    return text.lstrip().startswith("Human:") and _ASSISTANT in text


def _split_dialogues(chosen: str, rejected: str, *, as_messages: bool) -> Example:
    """The prompt ends at the last `Assistant:` that both share. Human turns after it are context."""
    if as_messages:
        return Example(*_split_messages(_turns(chosen), _turns(rejected)))
    mark = chosen.rfind(_ASSISTANT, 0, shared_length(chosen, rejected))
    end = mark + len(_ASSISTANT) if mark >= 0 else 0
    sides = [chosen[end:], rejected[end:]]
    spans = [[Span(*turn.span(), 0.0) for turn in _HUMAN_TURN.finditer(side)] for side in sides]
    return Example(chosen[:end], sides, spans=spans, opening=_SPEAKER.split(chosen, maxsplit=2)[2])


def _is_reply(side: Any) -> bool:
    """Whether the assistant speaks first in it. What is not messages is the assistant's, or an answer for a reward."""
    first = side[0] if isinstance(side, list) and side else None
    return not isinstance(first, dict) or first.get("role", "assistant") == "assistant"


def _ends_in(prompt: list[Message], side: Content) -> bool:
    return prompt[-1]["content"].strip() == side.strip() if isinstance(side, str) else prompt[-len(side) :] == side


def _without_reply(prompt: list[Message], sides: list[Content]) -> list[Message]:
    if not prompt or prompt[-1]["role"] != "assistant":
        return prompt
    lengths = [len(side) for side in sides if not isinstance(side, str) and _ends_in(prompt, side)]
    return prompt[: -max(lengths, default=1)]


def _turns(dialogue: str) -> list[Message]:
    parts = _SPEAKER.split(dialogue)[1:]
    turns: list[Message] = []
    for speaker, text in zip(parts[::2], parts[1::2], strict=True):
        role = "user" if speaker == "Human" else "assistant"
        # Replies sometimes quote a speaker's mark, and many templates insist that roles alternate.
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += f"\n\n{speaker}:{text}"
        else:
            turns.append({"role": role, "content": text.removeprefix(" ")})
    return turns
