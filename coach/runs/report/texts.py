"""What the model wrote: samples before and after, and an agent's episodes round by round."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from coach.config.base import PRIVATE
from coach.runs.report.reading import Row, Run

T = TypeVar("T")

MAX_SAMPLES, MAX_TASKS, MAX_CHARACTERS = 50, 100, 4000

_ROLES = {"human": "user", "gpt": "assistant"}


@dataclass(frozen=True)
class Turn:
    """Plain text has no role."""

    role: str
    text: str


@dataclass(frozen=True)
class Comparison:
    """One prompt or task, and what became of it at different times. An attempt is its row, with its `turns`."""

    name: str
    given: list[Turn]
    attempts: list[Row]


def samples(run: Run) -> list[Comparison]:
    """Evaluations go through their prompts in the same order. A resume may have changed the prompts, though."""
    if not run.samples:
        return []
    comparisons = []
    for place, last in _spread(list(enumerate(run.samples[-1])), MAX_SAMPLES):
        earlier = [
            row for rows in run.samples[:-1] for row in rows[place : place + 1] if row["prompt"] == last["prompt"]
        ]
        attempts = [row | {"turns": turns(row["response"])} for row in (*earlier, last)]
        comparisons.append(Comparison(str(last.get("task", "")), turns(last["prompt"]), attempts))
    return comparisons


def episodes(run: Run) -> list[Comparison]:
    """Each test task with its episode of every round."""
    comparisons = []
    for rows in _spread(list(zip(*run.episodes, strict=False)), MAX_TASKS):
        attempts = [row | {"turns": turns(row["conversations"][row["start"] :])} for row in rows]
        comparisons.append(
            Comparison(str(rows[0]["id"]), turns(rows[0]["conversations"][: rows[0]["start"]]), attempts)
        )
    return comparisons


def turns(content: Any) -> list[Turn]:
    """Text, token ids, messages, or turns in IPR's format."""
    if not (isinstance(content, list) and all(isinstance(one, dict) for one in content)):
        return [Turn("", _shortened(content))]
    found = []
    for one in content:
        role = one.get("role") or one.get("from", "")
        calls = [call.get("function", call) for call in one.get("tool_calls") or ()]
        parts = filter(None, [one.get("reasoning_content"), one.get("content") or one.get("value"), *calls])
        found.append(Turn(_ROLES.get(role, role), "\n".join(map(_shortened, parts))))
    return found


def error_turn(error: str) -> Turn:
    """An environment's error without its traceback and its paths."""
    return Turn("error", re.sub(r"\S*/\S+", PRIVATE, error.partition("\n")[0]))


def _shortened(content: Any) -> str:
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    half, over = MAX_CHARACTERS // 2, len(text) - MAX_CHARACTERS
    return f"{text[:half]}\n[{over:,} characters are left out]\n{text[-half:]}" if over > 0 else text


def _spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many, evenly spaced, since a file's first rows are often of one kind."""
    shown = min(most, len(items))
    return [items[number * len(items) // shown] for number in range(shown)]
