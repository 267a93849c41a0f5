"""Reading expert trajectories and worked examples from IPR's files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

from coach.agents.config import IPRConfig
from coach.agents.records import actions_in
from coach.agents.tasks import Tasks
from coach.data.cells import Dropped, brief, check_size, fold, naming
from coach.data.groups import shared_length
from coach.data.inputs import inputs_of
from coach.data.messages import to_messages
from coach.environments.base import Message, Task
from coach.errors import CoachError

_COLUMNS = ("id", "game_file", "conversations", "messages")


@dataclass(frozen=True)
class Demonstration:
    """A task, and the conversation that a file has for it. Without one, the environment's expert is asked."""

    task: Task
    messages: list[Message] | None = None
    place: str = ""

    def check_task(self, opening: list[Message]) -> None:
        """Refuse actions that were taken for another text than the one that the environment's `opening` ends in.

        Either may have instructions before its task, so it is enough that the lines of one end those of the other.
        """
        asked = takewhile(lambda turn: turn["role"] != "assistant", after_preamble(self.messages or [], opening))
        theirs, ours = _lines(asked), _lines(after_preamble(opening, opening))
        for own, other in zip(reversed(theirs), reversed(ours), strict=False):
            if own != other:
                start = max(shared_length(own, other) - 20, 0)
                raise CoachError(
                    f"{self.place}: the trajectory's task has {brief(own[start:])} where the environment's task "
                    f"{self.task!r} has {brief(other[start:])}, so its actions answer another task. Give the "
                    "environment the files and settings that the data was made with, or correct the row's id or text"
                )


def read_demonstrations(data: Any, tasks: Tasks, config: IPRConfig) -> list[Demonstration]:
    """From anything that a trainer takes as data. With `skip_held_out`, the caller must drop held-out tasks."""
    found = []
    for where, row, messages in read_conversations(data, "data", config, config.max_rows):
        with naming(where):
            task = tasks.named_by(row)
        if (split := tasks.split_of[task]) != "train" and not config.skip_held_out:
            raise CoachError(
                f"{where}: {task!r} is a {split} task, which training must not see. Remove such trajectories, or set "
                "skip_held_out"
            )
        found.append(Demonstration(task, messages, where))
    return found


def read_conversations(
    data: Any, name: str, config: IPRConfig, limit: int | None
) -> list[tuple[str, Any, list[Message]]]:
    """For the first `limit` rows of each source of the setting `name`: the row's place, the row, its conversation."""
    found, inputs = [], inputs_of(data, name)
    for source in inputs:
        if source.proportion != 1:
            raise CoachError(f"{source.name}: trajectories take no proportion. To use fewer, set max_rows")
        rows = (one for one in source.records(config, _is_column) if not isinstance(one.value, Dropped))
        for where, row in islice(rows, limit):
            with naming(where):
                found.append((where, *_conversation(row)))
    if not found:
        raise CoachError(f"there is no trajectory in {', '.join(source.name for source in inputs)}")
    return found


def after_preamble(messages: list[Message], opening: list[Message]) -> list[Message]:
    """`messages` from the task on: without the instructions and the OK that the environment's `opening` has too."""
    start, given = 0, [turn["content"].strip() for turn in actions_in(opening)]
    for at, message in enumerate(messages):
        if message["role"] == "assistant":
            if not given or message["content"].strip() != given.pop(0):
                break
            start = at + 1
    return [message for message in messages[start:] if message["role"] not in ("system", "developer")]


def _lines(messages: Iterable[Message]) -> list[str]:
    return [" ".join(line.split()) for turn in messages for line in turn["content"].splitlines() if line.strip()]


def _conversation(row: Any) -> tuple[dict[str, Any], list[Message]]:
    check_size(row)
    named = {fold(name): cell for name, cell in row.items()} if isinstance(row, Mapping) else {}
    if not (turns := named.get("conversations") or named.get("messages")):
        raise CoachError(f"a trajectory is an object with an id and conversations, not {brief(row)}")
    return named, to_messages(turns, "conversations")


def _is_column(name: str) -> bool:
    return fold(name) in _COLUMNS
