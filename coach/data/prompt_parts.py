"""Puts a row's prompt together from the columns that hold its parts."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from coach.data.cells import brief, from_json, is_blank, is_text, to_list, to_object, to_text
from coach.data.columns import CONTEXTS, CONVERSATIONS, HISTORIES, SYSTEMS, TOOLS, Row
from coach.data.marks import LABELS, number_in, weight_by
from coach.data.messages import decoded, to_content, to_messages, to_tools
from coach.data.records import Content, Message
from coach.errors import CoachError

T = TypeVar("T")

_OPEN_CHATML = re.compile(r"<\|im_start\|>assistant\n(?!.*<\|im_(start|end)\|>)", re.DOTALL)
_WRITTEN_BLOCKS = re.compile(r"""\s*\[\s*\{\s*["'](type|text|cache_control)["']\s*:""")
_WRITTEN_REQUEST = re.compile(r"""\s*\{.*["']messages["']\s*:\s*\[""", re.DOTALL)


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
    history = _part(row, HISTORIES, lambda cell: _history(cell, unread)) or []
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
    if not (system := _part(row, SYSTEMS, lambda cell: _system(cell, row.unread_keys))):
        return prompt
    _mark_copies(row, SYSTEMS, system)
    return [{"role": "system", "content": system}, *prompt]


def tools_of(row: Row) -> list[dict[str, Any]]:
    """The schemas of the row's tools."""
    return _part(row, TOOLS, to_tools, only_if=_are_schemas) or []


def template_kwargs_of(cells: Mapping[str, Any], read: set[str]) -> dict[str, Any]:
    """A row's variables for the chat template. verl has a column for one. `read` gets the names that were used."""
    found: dict[str, Any] = {}
    if (thinking := number_in(cells.get("enable_thinking"))) in (0, 1):
        found["enable_thinking"] = bool(thinking)
        read.add("enable_thinking")
    if not is_blank(cells.get("chat_template_kwargs")):
        given = to_object(cells["chat_template_kwargs"], "chat_template_kwargs")
        read.add("chat_template_kwargs")
        # Arrow gives each row the variables of all the others, as nulls.
        found |= {str(name): value for name, value in given.items() if value is not None}
    return found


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


def _part(
    row: Row, names: tuple[str, ...], read: Callable[[Any], T], only_if: Callable[[T], bool] = lambda _: True
) -> T | None:
    """What the first filled column of these names holds.

    The first name is the part's own. Files use the others for other things too, so what does not fit stays unread.
    """
    for name in row.filled(names):
        try:
            found = read(row.cells[name])
        except CoachError:
            if name == names[0]:
                raise
        else:
            if name == names[0] or only_if(found):
                row.read.add(name)
                return found
    return None


def _with_listed_marks(row: Row, messages: list[Message]) -> list[Message]:
    """A column such as `loss_mask` may have a mark for each message, or for each of the assistant's."""
    for mark in row.filled(row.header.marks):
        cell = row.cells[mark]
        if mark in LABELS or not (isinstance(cell, list | tuple) or str(cell).startswith("[")):
            continue
        weights = [weight_by(mark, one) for one in to_list(cell, mark)]
        replies = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        places = range(len(messages)) if len(weights) == len(messages) else replies
        if len(weights) == len(places) and set(weights) <= {0, 1}:
            row.read.add(mark)
            for at, weight in zip(places, weights, strict=True):
                if not weight and at in replies:
                    messages[at] |= {"weight": 0}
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
    return all("name" in one and one.keys() & {"parameters", "description"} for one in functions)


def _is_rendered(text: str) -> bool:
    """Whether the text is a whole ChatML conversation that stops inside the assistant's turn."""
    return text.startswith("<|im_start|>") and bool(_OPEN_CHATML.match(text, text.rindex("<|im_start|>")))
