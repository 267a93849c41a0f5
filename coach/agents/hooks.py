"""Callbacks between the trainings of an agent pipeline."""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from coach.agents.config import IPRConfig
from coach.callbacks.base import Callback
from coach.callbacks.dispatch import Callbacks
from coach.errors import CoachError
from coach.runs import files
from coach.strategies import Strategy

STATE = "callbacks.json"


class RoundHooks:
    """The `PipelineView` of callbacks. Every rank calls every method.

    A training's checkpoints go when it is finished, so the callbacks' states are also kept in the pipeline's folder.
    """

    config: IPRConfig

    def __init__(self, callbacks: Sequence[Callback], strategy: Strategy) -> None:
        self.strategy, self.round = strategy, 0
        self._hooks, self._world, self._wanted = Callbacks(callbacks, strategy.world), strategy.world, bool(callbacks)
        self._path: Path | None = None
        self._stop_wish = False

    def request_stop(self) -> None:
        """Start no further round."""
        self._stop_wish = True

    def stopped(self) -> bool:
        """Whether any rank has asked for that."""
        return any(self._world.all_gather(self._stop_wish))

    @contextmanager
    def running(self, config: IPRConfig) -> Iterator[None]:
        """Around all rounds."""
        self.config, self._stop_wish = config, False
        self._path = Path(str(config.output), STATE) if self._wanted else None
        self._hooks.attach(pipeline=self)
        try:
            saved = self._world.once(self._read)
            self.round = saved["round"]
            self._world.each(lambda: self._hooks.load_state_dict(saved["states"]))
            self._fire("on_pipeline_start")
            yield
            self._fire("on_pipeline_end")
        finally:
            self._hooks.attach(pipeline=None)
            self._path = None

    def end_round(self, number: int, results: Callable[[], dict[str, Any]]) -> None:
        """Tell the callbacks of a finished round, unless an earlier start has."""
        if self._path and number >= self.round:
            self._hooks.fire("on_round_end", results())
            self._world.each(self._hooks.check)
            self.round = number + 1
            self.save()

    def save(self) -> None:
        """Keep the callbacks' states."""

        def write() -> None:
            if self._path:
                text = json.dumps({"round": self.round, "states": self._hooks.state_dict()})
                files.write_text(self._path, text, private=True)

        self._world.once(write)

    def _fire(self, hook: str) -> None:
        self._hooks.fire(hook)
        self._world.each(self._hooks.check)
        self.save()

    def _read(self) -> dict[str, Any]:
        if not (self._path and self._path.exists()):
            return {"round": 0, "states": {}}
        try:
            return json.loads(self._path.read_bytes())
        except (OSError, ValueError) as error:
            raise CoachError(f"cannot read {self._path} ({error}): delete it to start the callbacks anew") from error
