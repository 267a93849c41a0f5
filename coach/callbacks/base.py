"""The hooks, what a callback sees of its trainer, and the handler that calls them."""

import json
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from transformers import PreTrainedTokenizerBase

from coach.config.training import TrainConfig
from coach.data import Group
from coach.errors import CoachError
from coach.experience import Experience
from coach.strategies import Strategy
from coach.strategies.prepared import PreparedModel, PreparedOptimizer
from coach.strategies.world import World
from coach.watchdog import Wait

if TYPE_CHECKING:
    from coach.agents import IPRConfig


class TrainerView(Protocol):
    """A trainer, as its callbacks may use it."""

    strategy: Strategy
    tokenizer: PreTrainedTokenizerBase
    total_steps: int
    resumed: bool
    """Whether the run resumes from its own checkpoint. A fork loads its source's states too, but is a new run."""

    @property
    def config(self) -> TrainConfig:
        """The settings."""

    @property
    def step(self) -> int:
        """How many steps are done, those before a resume included."""

    @property
    def models(self) -> Mapping[str, PreparedModel]:
        """The models by role, the policy first."""

    @property
    def optimizers(self) -> Mapping[str, PreparedOptimizer]:
        """The optimizers of the models that train, by role."""

    def request_stop(self) -> None:
        """End the run on all ranks, with a checkpoint, once the step in progress is done."""

    def request_checkpoint(self, folder: str | Path | None = None, *, wait: bool = True) -> None:
        """Write `folder`/step-N, by default in the run folder, once the step in progress is done.

        It is on the disk before the next step begins. With `wait=False` it is written while training goes on.
        """

    def keep_step(self, step: int) -> None:
        """Make the model of `step` the run's result. It is this step, or after a resume one that was kept before."""

    def check_checkpoint_folder(self, folder: str | Path) -> None:
        """Refuse a folder with later checkpoints of another run, which a resume would take for this one's."""


class PipelineView(Protocol):
    """An agent pipeline, as its callbacks may use it."""

    strategy: Strategy
    config: "IPRConfig"
    round: int
    """The round in progress. Round 0 is SFT."""

    def request_stop(self) -> None:
        """Start no further round, on any rank. The best round so far is the result."""


class Callback:
    """Override the hooks that you need. They run on every rank; an error in one ends the run on all."""

    trainer: TrainerView
    """Set before `on_fit_start`."""

    pipeline: PipelineView | None = None
    """Set while an agent pipeline runs. Each of its trainings has another `trainer`."""

    def on_fit_start(self) -> None:
        """After a checkpoint was loaded, if any was."""

    def on_fit_end(self) -> None:
        """After the last step, also when a callback or a signal stopped the run."""

    def on_episode_start(self, episode: int) -> None:
        """An episode is `max_timesteps` timesteps in PPO, and otherwise one step. They count from 0."""

    def on_episode_end(self, episode: int) -> None:
        """After the episode's last timestep, and the step that it may have completed."""

    def on_make_experience_start(self) -> None:
        """Before a timestep's sampling."""

    def on_make_experience_end(self, experience: Experience) -> None:
        """With the timestep's `Experience`."""

    def on_learn_epoch_start(self, epoch: int) -> None:
        """Before a pass over a step's responses, or in other trainers over the data."""

    def on_learn_epoch_end(self, epoch: int) -> None:
        """After that pass."""

    def on_learn_batch_start(self) -> None:
        """Before an update."""

    def on_learn_batch_end(self, metrics: dict[str, float], experience: Experience | list[Group]) -> None:
        """After an update, with its `Experience`, or in other trainers its list of groups."""

    def on_evaluate(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        """After an evaluation."""

    def on_step_end(self, metrics: dict[str, float]) -> None:
        """With the step's line of metrics.jsonl. What a callback adds to it is logged too."""

    def on_stop(self) -> None:
        """The run ends early, by a signal, a request or an error. A checkpoint can still be asked for."""

    def on_pipeline_start(self) -> None:
        """Before an agent pipeline's work, after the state of an earlier start was loaded."""

    def on_round_end(self, metrics: dict[str, Any]) -> None:
        """With the round's entry in results.json."""

    def on_pipeline_end(self) -> None:
        """After the last round, also when a callback stopped the pipeline."""

    def state_dict(self) -> dict[str, Any]:
        """What to keep across a resume, as JSON data. Rank 0's is stored."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore what `state_dict` returned."""


_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]


def _overrides(callback: Callback, hook: str) -> bool:
    method = getattr(callback, hook)
    return getattr(method, "__func__", method) is not getattr(Callback, hook)


class CallbackHandler:
    """Calls the callbacks. Every rank builds a handler and fires every hook.

    An error is held until `check`, which all ranks reach together, so that no rank is left waiting for one that failed.
    """

    def __init__(self, callbacks: Sequence[Callback], world: World, **views: TrainerView | PipelineView | None) -> None:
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

    def attach(self, **views: TrainerView | PipelineView | None) -> None:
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
