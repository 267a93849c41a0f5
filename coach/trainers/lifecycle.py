"""How a run starts, saves and ends, whether at its last step, on request, by a signal or on an error."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from torch.optim import Optimizer

from coach.callbacks import Callback
from coach.callbacks.dispatch import Callbacks
from coach.callbacks.progress import ProgressBar, say
from coach.config.training import TrainConfig
from coach.strategies import Strategy, signals
from coach.strategies.base import prepared_optimizer
from coach.strategies.heartbeat import LostRank
from coach.strategies.reference import Reference
from coach.trainers import messages
from coach.trainers.identity import Identity, by_name, check_ranks_agree, identity_of, of_training, source_of
from coach.trainers.migration import with_stored_defaults
from coach.trainers.records import Plan, Position
from coach.trainers.starting import Earlier, Start, Starter
from coach.trainers.store import RunStore
from coach.watchdog import set_kill_note

C = TypeVar("C", bound=TrainConfig)


class _Wishes(NamedTuple):
    """Whether any rank asked to stop, and the number of a signal that any has got."""

    stop: bool
    signal: int | None


class _Settled(NamedTuple):
    """All that a step changes before its first update."""

    position: Position
    state: dict[str, Any]
    counters: list[dict[str, Any]]


class Lifecycle(Generic[C]):
    """The state of a `Trainer`, and all that it does around its steps."""

    _store: RunStore
    _hooks: Callbacks
    _progress: ProgressBar
    _settled: _Settled | None

    def __init__(
        self,
        strategy: Strategy,
        learners: Mapping[str, tuple[Any, Optimizer]],
        tokenizer: Any,
        config: C,
        callbacks: Sequence[Callback],
    ) -> None:
        self.strategy, self.tokenizer, self.callbacks = strategy, tokenizer, list(callbacks)
        self.config = with_stored_defaults(config)
        self.optimizers = {role: prepared_optimizer(optimizer, model) for role, (model, optimizer) in learners.items()}
        self.models = {role: model for role, (model, _) in learners.items()}
        self.total_steps, self.resumed = 0, False
        self._world = strategy.world
        self._position = Position()
        self._reference: Reference | None = None
        self._earlier_training: Identity | None = None
        self._stop_wish = False
        self._keep_wish: int | None = None
        self._save_wishes: set[Path | None] = set()
        self._export_tokenizer = tokenizer if hasattr(tokenizer, "save_pretrained") else None

    @property
    def step(self) -> int:
        """How many steps are done, those before a resume included."""
        return self._position.step

    def request_stop(self) -> None:
        """End the run on all ranks, with a checkpoint, once the step in progress is done."""
        self._stop_wish = True

    def request_checkpoint(self, folder: str | Path | None = None) -> None:
        """Write `folder`/step-N, by default in the run folder, once the step in progress is done."""
        self._save_wishes.add(None if folder is None else Path(folder))

    def keep_step(self, step: int) -> None:
        """Make the model of `step` the run's result. It is this step, or after a resume one that was kept before."""
        self._keep_wish = step

    def check_checkpoint_folder(self, folder: str | Path) -> None:
        """Refuse a folder with later checkpoints of another run, which a resume would take for this one's."""
        self._store.check_own(Path(folder), self.step)

    def save_model(self, path: str | Path, only_rank0: bool = False, tokenizer: Any = None) -> None:
        """Write the trained model: a state dict if `path` ends in .pt, and otherwise a transformers folder."""
        tokenizer = self._export_tokenizer if tokenizer is None else tokenizer
        self.strategy.save_model(
            next(iter(self.models.values())), path, only_rank0, tokenizer, self.config.export_dtype
        )
        if self.step and Path(path).suffix != ".pt":
            self._world.once(lambda: self._store.card.write(Path(path), f"step {self._store.weights_step(self.step)}"))

    # What an algorithm supplies.

    def _steps_for(self, draws: int) -> int:
        """How many steps it takes to draw so many rows."""
        raise NotImplementedError

    def _contents(self) -> Identity:
        """What decides the result beside the settings, the rows and the models, such as a reward's code."""
        return {}

    def _finish(self) -> None:
        """Called on all ranks after the last step, before its checkpoint and the export. Not after a signal."""

    def _schedule(self, role: str) -> TrainConfig:
        """The settings whose learning-rate schedule the model `role` follows."""
        return self.config

    def _own_state(self) -> dict[str, Any]:
        """What the algorithm keeps between steps, as JSON data."""
        return {}

    def _load_own_state(self, state: dict[str, Any]) -> None:
        """Go on from `_own_state`."""

    # Between steps.

    def _note_step_start(self) -> None:
        counters = [optimizer.counters() for optimizer in self.optimizers.values()]
        self._settled = _Settled(deepcopy(self._position), self._own_state(), counters)

    def _take_back_step(self) -> None:
        """Undo a step that was given up before its first update."""
        if settled := self._settled:
            self._position, self._settled = settled.position, None
            self._load_own_state(settled.state)
            for optimizer, counters in zip(self.optimizers.values(), settled.counters, strict=True):
                optimizer.zero_grad()
                optimizer.set_counters(counters)

    def _meet(self) -> _Wishes:
        """Share errors, wishes and signals, and write the checkpoints that were asked for."""

        def mine() -> tuple[bool, set[Path | None], int | None, int | None]:
            self._hooks.check()
            due: set[Path | None] = {None} if self._store.is_due(self.step) else set()
            return self._stop_wish, self._save_wishes | due, self._keep_wish, signals.received()

        stops, saves, keeps, signalled = zip(*self._world.each(mine), strict=True)
        self._save_wishes, self._keep_wish, parents = set(), None, set().union(*saves)
        if (kept := next((step for step in keeps if step is not None), None)) is not None:
            self._store.keep(kept, is_current=kept == self.step)
            parents |= {None} if kept == self.step and self._store.folder else set()
        for parent in sorted(parents, key=str):
            self._save(parent)
        return _Wishes(any(stops), next(filter(None, signalled), None))

    def _save(self, parent: Path | None) -> None:
        self._callback_states = self._world.once(self._hooks.state_dict)
        self._store.save(parent, self._position, {"trainer": self._own_state(), "callbacks": self._callback_states})

    # Starting.

    def _open(self, earlier: Earlier, plan: Plan, settings: dict[str, Any], data: Mapping[str, Any]) -> Start:
        """Take the models as they are now for the run's starting point, and then load any checkpoint."""
        if self._earlier_training is None:  # a second `fit` belongs to the same stage
            same = earlier.identity if earlier.identity.get("trainer") == type(self).__name__ else {}
            self._earlier_training = of_training(self.models, self._reference, same)
            self.models |= {"reference": self._reference.model} if self._reference else {}
        identity = {"trainer": type(self).__name__} | identity_of(settings, data, self.models, self.optimizers)
        identity |= self._earlier_training | self._contents()
        check_ranks_agree(identity, self._world)
        sources = {name: source_of(model) for name, model in by_name(self.models).items()}
        schedules = {role: self._schedule(role) for role in self.optimizers}
        starter = Starter(self.config, plan, identity, self.optimizers, sources, schedules, self._steps_for)
        start = self._world.once(lambda: starter.start(earlier))
        self._store.open(earlier, start, settings, identity, sources)
        return start

    def _begin(self, earlier: Earlier, start: Start, plan: Plan, data: Mapping[str, Any]) -> None:
        self._span, self._stop_wish = start.schedule, False
        # A second `fit` draws new rows.
        self._position = deepcopy(start.position) or Position(draws=self._position.draws)
        self._settled = None
        self._mid_step, self._is_ending, self._first_step = False, False, self.step
        self._eval_fingerprint = data["eval_data"].fingerprint if "eval_data" in data else None
        if self._position.first.get("eval_data") != self._eval_fingerprint:
            self._position.first = {}
        self.total_steps = plan.steps(self._position)
        self.resumed = earlier.own or bool(earlier.source and not self.config.output)
        self._callback_states = earlier.state.get("callbacks", {})
        if earlier.source:
            self._load_own_state(earlier.state["trainer"])
            self._hooks.load_state_dict(self._callback_states)
        if not start.finished:
            self._say(messages.opening(self, data, earlier, start))
            for line in messages.way_on(self.config.output):
                set_kill_note(line)

    # Ending.

    def _untrained(self) -> str | None:
        """Why the run has not done its job, if it has not. A callback may stop PPO while only the critic learns."""
        roles, updates, complete = list(self.optimizers), self._position.updates, self.step >= self.total_steps
        if any(map(updates.get, roles[:1] if complete else roles)) or not (complete or self.step > self._first_step):
            return None
        return messages.no_update(roles[0], self._position, self.strategy.precision)

    def _end(self, signalled: int | None, export: bool) -> int | None:
        """Write a checkpoint, and the model too unless a signal leaves little time. Gives any signal that came."""
        store, output, model_step = self._store, self.config.output, self.step
        self._is_ending = True
        if not (complete := self.step >= self.total_steps and not self._position.unlogged):
            self._hooks.fire("on_stop")
        if store.folder:
            self.request_checkpoint()
        signalled = self._meet().signal or signalled
        if exported := export and not signalled:
            model_step = self._write_model()
            if store.folder:
                store.note_end(self.step, early=not complete)
        self._hooks.fire("on_fit_end")
        self._meet()
        written = store.wrap_up(exported) if store.folder else []
        if written and export:
            self._say(messages.closing(self.step, model_step, written, complete=complete and not signalled))
        if exported and self._world.rank == 0:
            self._world.warn(*messages.regression(self._position, model_step, output))
        if export and (signalled or not complete) and self._world.rank == 0:
            say(*messages.way_on(output))
        return signalled or self._meet().signal  # one may have come while the model or the report was written

    def _write_model(self) -> int:
        """Go back to the step that a callback kept, if any, and export it. Gives the step of the run's model."""
        if (step := self._store.rewind(self.step)) != self.step:
            with suppress(signals.Interrupted):  # the model is written to its end
                self._finish()
        return self._store.export(step) if self._store.folder else step

    def _restore_results(self, earlier: Earlier) -> None:
        """In a finished run: take its model, and write again what is missing."""
        assert earlier.record is not None and self._store.folder is not None
        self._store.keep(self._store.folder.exported_step(earlier.record), is_current=False)
        if missing := not self._store.has_export():
            self._write_model()
        else:
            self._store.rewind(self.step)
        self._store.wrap_up(exported=True, again=False)
        if self._world.rank == 0:
            done = f"The run in {self.config.output} is finished, at step {self.step}."
            say(f"{done}{' Its model is written again.' * missing} Ask for more steps to go on.")

    def _rescue(self, error: BaseException) -> None:
        """Save what an error has left intact, and say how to go on. A second Ctrl-C asks for no more waiting."""
        self._progress.close()
        in_haste = isinstance(error, KeyboardInterrupt) and signals.received()
        together, why_not = not in_haste and self._world.all_failed(error), ""
        if in_haste or self._mid_step:
            why_not = "Ctrl-C left no time" if in_haste else "the error came between two updates of a step"
        elif not (together or self._store.go_on_alone()):
            why_not = "a rank has failed alone"
        else:
            try:
                self._save_after_error(together)
            except Exception as second:  # the first error is the one to show
                why_not = f"saving failed too ({second})" if str(second) != str(error) else "saving failed"
        # On a GPU rank 0 may be waiting inside NCCL, so a rank that fails alone speaks for itself.
        with suppress(OSError):  # the terminal may be gone
            if self._world.rank == 0:
                say(*messages.after_error(self.step, self._store.saved_step, self.config.output, why_not))
            elif self._world.device.type == "cuda" and not (together or in_haste or isinstance(error, LostRank)):
                say(*messages.way_on(self.config.output))

    def _save_after_error(self, together: bool) -> None:
        self._take_back_step()
        if self.step == self._first_step:
            return
        if together and not self._is_ending:
            self._hooks.fire("on_stop")
        parents = set().union(*self._world.all_gather(self._save_wishes)) if together else set()
        if self._store.folder and self.step != self._store.saved_step:
            parents.add(None)
        with suppress(Exception):  # it may be what failed; then the last states that it gave will do
            self._callback_states = self._hooks.state_dict() if self._world.rank == 0 else {}
        state = {"trainer": self._own_state(), "callbacks": self._callback_states}
        for parent in sorted(parents, key=str):  # no pruning: an error may show that the latest weights are bad
            self._store.save(parent, self._position, state, prune=False)

    def _say(self, lines: Iterable[str]) -> None:
        if self._world.rank == 0 and self.config.progress:
            say(*lines)
