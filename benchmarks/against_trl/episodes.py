"""The environment of the episodes workload, which both sides play."""

from typing import Any

Message = dict[str, Any]


def reward_of(action: str) -> float:
    """A reward that costs nothing, and differs within every group."""
    return sum(ord(letter) % 2 == 0 for letter in action) / max(1, len(action))


def opening(row: dict[str, str]) -> list[Message]:
    """The conversation up to the first turn."""
    return [{"role": "user", "content": row["prompt"]}]


def observation(row: dict[str, str], turn: int) -> list[Message]:
    """What follows `turn`, counted from 1, and nothing after the last. No action changes it, so both sides read it."""
    text = row.get(f"observation_{turn}")
    return [{"role": "user", "content": text}] if text else []
