"""An environment on an OpenEnv server (github.com/meta-pytorch/OpenEnv). A task is the seed of its reset."""

import json
from collections.abc import Sequence
from typing import Any

from coach.environments.base import Message, Step, Task, check_split
from coach.errors import CoachError

_FIRST_SEEDS = {"train": 0, "validation": 10**9, "test": 2 * 10**9}


class OpenEnvEnvironment:
    """The agent's turn is the action's `action_field`, or without that the whole action as JSON.

    The agent reads the observation's `observation_field`, or without that all of it as JSON, after `instructions`.
    Each open episode takes a session, so the server must allow `parallel_episodes` of them for each rank.
    """

    def __init__(
        self,
        url: str,
        action_field: str | None = None,
        observation_field: str | None = None,
        instructions: str = "",
        train_tasks: int = 10_000,
        eval_tasks: int = 100,
        timeout: float = 600,
    ) -> None:
        try:
            from openenv.core import GenericEnvClient
        except ImportError as error:
            raise CoachError("openenv needs `pip install openenv-core`, which is coach's extra `openenv`") from error
        self._connect = lambda: GenericEnvClient(url, message_timeout_s=timeout).sync().connect()
        self._action_field, self._observation_field, self._instructions = action_field, observation_field, instructions
        self._sizes = {"train": train_tasks, "validation": eval_tasks, "test": eval_tasks}
        self._client: Any = None

    def tasks(self, split: str) -> Sequence[Task]:
        check_split(split)
        return range(_FIRST_SEEDS[split], _FIRST_SEEDS[split] + self._sizes[split])

    def reset(self, task: Task) -> list[Message]:
        self.close()
        self._client = self._connect()
        opening = self._message(self._client.reset(seed=task).observation)
        return [*[{"role": "system", "content": self._instructions}] * bool(self._instructions), opening]

    def step(self, message: Message) -> Step:
        text = message["content"].strip()
        try:
            action = {self._action_field: text} if self._action_field else json.loads(text)
        except (ValueError, RecursionError):
            action = None
        if not isinstance(action, dict):
            return Step([{"role": "user", "content": "The action must be a JSON object."}], invalid=True)
        try:
            result = self._client.step(action)
        except RuntimeError as error:
            if "VALIDATION_ERROR" not in str(error):
                raise
            return Step([{"role": "user", "content": "The action does not have the right fields."}], invalid=True)
        if result.done:
            self.close()  # its session is free for another episode
        return Step([] if result.done else [self._message(result.observation)], float(result.reward or 0), result.done)

    def close(self) -> None:
        if client := self._client:
            self._client = None
            client.close()

    def _message(self, observation: dict[str, Any]) -> Message:
        if (field := self._observation_field) and field not in observation:
            raise CoachError(f"the observation has no {field!r}: its fields are {', '.join(observation)}")
        shown = observation[field] if field else observation
        return {"role": "user", "content": shown if isinstance(shown, str) else json.dumps(shown, ensure_ascii=False)}
