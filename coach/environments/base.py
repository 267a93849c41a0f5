"""What an agent acts in. An environment speaks in messages, and knows nothing of tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

Message = dict[str, Any]
"""`role` and `content`, as a chat template takes them."""

Task = int | str
"""Names one task among all splits. It is the `id` of an expert trajectory."""


@dataclass(frozen=True)
class Step:
    """What an action led to. An episode's outcome is the sum of its steps' rewards."""

    messages: list[Message] = field(default_factory=list)
    """What the agent reads next."""
    reward: float = 0.0
    done: bool = False
    invalid: bool = False
    """Whether the action did not parse. It uses up a step, and is counted."""
    errors: Sequence[str] = field(default=(), compare=False)
    """Failures that the action caused, such as a tool's on bad arguments. They are shown and counted, and the episode
    goes on. For a failure that is not the agent's, raise."""


class Environment(Protocol):
    """Plays one episode at a time. The same task and actions must give the same steps.

    Many are built, and they are called from several threads, each from one at a time. One may also have:

    - `max_turns`, the most turns that the agent gets;
    - `stop_strings`, texts that end a turn;
    - `tools`, JSON schemas for the chat template;
    - `copy()`, another environment in the same state, which saves replaying the actions;
    - `expert(task)`, the texts of the turns of a demonstration, or None if there is none for that task;
    - `score(episodes)`, a further reward for each played `Episode`, None to leave it out, or an exception to leave
      it out as a failure. Every rank calls it with all episodes, in the main thread, and rank 0's scores count.
    """

    def tasks(self, split: str) -> Sequence[Task]:
        """The tasks of `train`, `validation` or `test`. A split may be empty."""

    def reset(self, task: Task) -> list[Message]:
        """Start `task`. Gives the conversation up to the agent's first turn."""

    def step(self, message: Message) -> Step:
        """Act on the agent's turn."""

    def close(self) -> None:
        """Free what the environment holds."""


EnvironmentFactory = Callable[[], Environment]
"""A class, or a function that builds an environment."""
