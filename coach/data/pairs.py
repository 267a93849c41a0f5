"""Finds where the prompt of a pair ends, when the sides repeat it or it runs on into a reply."""

import re
from collections.abc import Sequence
from typing import Any

from coach.data.records import Content, Example, Message, Span

_ASSISTANT = "\n\nAssistant:"
_SPEAKER = re.compile(r"(?:^\s*|\n\n)(Human|Assistant):")
_HUMAN_TURN = re.compile(r"\n\nHuman:.*?(?:\n\nAssistant:|\Z)", re.DOTALL)


def shared_length(*sequences: Sequence[Any]) -> int:
    """How many items the sequences have in common at their start."""
    shortest = min(map(len, sequences))
    if all(sequence[:shortest] == sequences[0][:shortest] for sequence in sequences[1:]):
        return shortest
    return next(
        at for at, (first, *others) in enumerate(zip(*sequences, strict=False)) if others != [first] * len(others)
    )


def split_texts(chosen: str, rejected: str) -> Example:
    """The prompt is what both start with. A space at its end goes to the sides, as in a word's token."""
    prompt = chosen[: shared_length(chosen, rejected)].removesuffix(" ")
    # The replies may start alike too, so the question is taken to end with its mark or its line.
    opening = re.split(r"(?<=\?)|\n", prompt.lstrip(), maxsplit=1)[0]
    return Example(prompt, [chosen[len(prompt) :], rejected[len(prompt) :]], opening=opening)


def split_messages(chosen: list[Message], rejected: list[Message]) -> tuple[list[Message], list[Content]]:
    """The prompt and the sides. The prompt is the turns that both start with, leaving each side at least one."""
    shared = shared_length(chosen[:-1], rejected[:-1])
    while shared and chosen[shared - 1]["role"] == "assistant":
        shared -= 1
    return chosen[:shared], [chosen[shared:], rejected[shared:]]


def after_prompt(prompt: Content, sides: list[Content], *, may_prefill: bool) -> Example:
    """A pair whose prompt has its own column. A whole reply at the prompt's end is what the sides stand in for."""
    if isinstance(prompt, str):
        return Example(prompt, sides)
    chosen, rejected = sides
    if not isinstance(chosen, str) and not isinstance(rejected, str):
        shared, rests = split_messages(chosen, rejected)
        for asked in (prompt, _without_reply(prompt, rests)):
            if shared and asked[-len(shared) :] == shared:
                return Example(asked, rests)
    if not all(map(_is_reply, sides)):
        return Example(prompt, sides)
    if may_prefill and opens_reply(prompt, sides) and not any(_ends_in(prompt, side) for side in sides):
        return Example(prompt, sides, prefill=True)
    return Example(_without_reply(prompt, sides), sides)


def opens_reply(prompt: Content, completions: Sequence[Any]) -> bool:
    """Whether the prompt's last message is the start of a reply, which the completions continue."""
    if isinstance(prompt, str) or not prompt or prompt[-1]["role"] != "assistant" or "tool_calls" in prompt[-1]:
        return False
    return all(map(_is_reply, completions))


def is_dialogue(text: str) -> bool:
    """Whether the text is a dialogue as hh-rlhf writes them."""
    return text.lstrip().startswith("Human:") and _ASSISTANT in text


def split_dialogues(chosen: str, rejected: str, *, as_messages: bool) -> Example:
    """The prompt ends at the last `Assistant:` that both share. Human turns after it are context."""
    if as_messages:
        return Example(*split_messages(_turns(chosen), _turns(rejected)))
    found = chosen.rfind(_ASSISTANT, 0, shared_length(chosen, rejected))
    end = found + len(_ASSISTANT) if found >= 0 else 0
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
