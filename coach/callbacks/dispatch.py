"""Calling a trainer's callbacks so that an error on one rank leaves none of the others waiting."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from coach.callbacks.base import Callback
from coach.errors import CoachError
from coach.strategies.world import World
from coach.watchdog import Wait

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def _overrides(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", method) is not getattr(Callback, hook)


class Callbacks:
    """An error is held until `check`, which all ranks reach together. Every rank builds one and fires every hook."""

    def __init__(self, callbacks: Sequence[Callback], world: World, **views: Any) -> None:
        self._world = world
        self._named: dict[str, Callback] = {}
        self._error: BaseException | None = None
        for callback in callbacks:
            if not isinstance(callback, Callback):
                raise CoachError(f"a callback must be an instance of a subclass of Callback, not {callback!r}")
            kind = type(callback).__name__
            self._named[f"{kind}.{sum(name.startswith(f'{kind}.') for name in self._named)}"] = callback
        used = [hook for hook in _HOOKS if any(_overrides(callback, hook) for callback in callbacks)]
        self._used = set().union(*world.all_gather(used))
        self.attach(**views)

    def attach(self, **views: Any) -> None:
        """Set the callbacks' `trainer` or `pipeline`."""
        for callback in self._named.values():
            for name, view in views.items():
                setattr(callback, name, view)

    def fire(self, hook: str, *args: Any) -> None:
        """Call `hook` on every callback. It may take any time, and longer on one rank than on the others."""
        with self._world.unhurried() if hook in self._used else nullcontext():
            for callback in (callback for callback in self._named.values() if _overrides(callback, hook)):
                try:
                    with Wait(f"the callback {type(callback).__name__}'s {hook}"):
                        getattr(callback, hook)(*args)
                except (Exception, SystemExit) as error:
                    self._error = self._error or error

    def check(self) -> None:
        """Raise the first error since the last check."""
        error, self._error = self._error, None
        if error:
            raise error

    def state_dict(self) -> dict[str, Any]:
        """The states of the callbacks that have one."""
        states = {name: state for name, callback in self._named.items() if (state := callback.state_dict())}
        for name, state in states.items():
            try:
                json.dumps(state)
            except (TypeError, ValueError) as error:
                raise CoachError(f"the state_dict of {name.partition('.')[0]} must be JSON data: {error}") from error
        return states

    def load_state_dict(self, states: Mapping[str, Any]) -> None:
        """Give each callback its state."""
        for name in self._named.keys() & states.keys():
            self._named[name].load_state_dict(states[name])
