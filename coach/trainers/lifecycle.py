"""A run's start, its checkpoints, and its end: at the last step, on request, by a signal or on an error."""

from collections.abc import Iterable
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from coach.algorithms import OnlineAlgorithm
from coach.callbacks import Callback
from coach.callbacks.base import CallbackHandler
from coach.callbacks.logs import JsonLogs, ProgressBar, TensorBoard, say
from coach.config.base import shared_values
from coach.strategies import signals
from coach.strategies.checkpoint_writer import Extras
from coach.strategies.checkpointing import read_masters
from coach.strategies.heartbeat import LostRank
from coach.strategies.world import World
from coach.trainers import messages
from coach.trainers.identity import (
    Identity,
    algorithm_identity,
    check_ranks_agree,
    identity_changes,
    identity_of,
    models_by_setting,
    source_of,
    training_identity,
)
from coach.trainers.starting import Position, StartPlan, StartPlanner, StoredRun
from coach.trainers.store import RunStore
from coach.watchdog import set_kill_note

if TYPE_CHECKING:
    from coach.trainers.trainer import Trainer


@dataclass
class Requests:
    """What this rank has asked for since the ranks last synchronized. A request to stop lasts until the run ends."""

    stop: bool = False
    checkpoints: set[Path | None] = field(default_factory=set)
    """The folders to write one into. None is the run's own."""
    wait: bool = False
    step_to_keep: int | None = None


class Lifecycle:
    """A trainer has one, which serves each `fit` in turn. Every rank calls every method."""

    def __init__(self, trainer: "Trainer[Any]") -> None:
        self._trainer, self._config, self._world = trainer, trainer.config, trainer.world
        self._earlier_training: Identity | None = None
        self.requests = Requests()

    # Starting.

    def prepare(self) -> None:
        """Make the store and the callbacks of a `fit`."""
        trainer, config, world = self._trainer, self._config, self._world
        self.store = RunStore(config, world, trainer.optimizers, trainer.export_tokenizer, self._extras)
        self._progress, standard = ProgressBar(), list[Callback]()
        if world.rank == 0:
            standard += [JsonLogs(Path(config.output)), TensorBoard(Path(config.output))] if config.output else []
            standard += [self._progress] * config.progress
        trainer.hooks = CallbackHandler([*trainer.callbacks, *standard], world, trainer=trainer)

    def close(self) -> None:
        """It talks to no other rank, so it is safe after an error."""
        try:
            self._progress.close()
        finally:
            self.store.close()

    def start(self, previous: StoredRun) -> bool:
        """Compare this run with the `previous` one, and load its checkpoint. False if it is finished already."""
        trainer, source, start = self._trainer, self._trainer.source, self._open(previous)
        # A second `fit` draws new rows.
        trainer.position = position = deepcopy(start.position) or Position(draws=trainer.position.draws)
        position.stream = source.streams["data"].state()
        source.load_state_dict(position.draws)
        self.schedule, self.first_step = start.schedule, position.step
        self.requests.stop = self._is_ending = False
        self.eval_fingerprint = None if source.eval_rows is None else source.eval_rows.fingerprint
        if position.first.get("eval_data") != self.eval_fingerprint:
            position.first = {}
        trainer.total_steps = max(position.step, source.last_step(position))
        trainer.resumed = previous.resumes or bool(previous.source and not self._config.output)
        self._callback_states = previous.state.get("callbacks", {})
        if previous.source:
            trainer.algorithm.load_state_dict(previous.state["trainer"])
            trainer.hooks.load_state_dict(self._callback_states)
        if start.finished:
            self._restore_results(previous)
            return False
        self._say(messages.opening(trainer, source.data, previous, start))
        self._say(trainer.budgets.choose(previous))
        for line in messages.resume_hint(self._config.output):
            set_kill_note(line)
        return True

    def _open(self, previous: StoredRun) -> StartPlan:
        """Take the models as they are now for the run's starting point, and then load any checkpoint."""
        trainer, config, world, source = self._trainer, self._config, self._world, self._trainer.source
        strategy, models, reference = trainer.strategy, trainer.models, trainer.frozen.get("reference")
        if self._earlier_training is None:  # a second `fit` belongs to the same stage
            same = previous.identity if previous.identity.get("trainer") == trainer.name else {}
            self._earlier_training = training_identity(models, reference, same)
            models |= {"reference": reference.model} if reference else {}
        settings = shared_values(config, type(config)) | source.settings()
        # A function's address differs between processes.
        settings |= {name: getattr(f, "__name__", type(f).__name__) for name, f in settings.items() if callable(f)}
        # A strategy of auto stays that, so that config.yaml suits other machines too.
        settings |= {"seed": strategy.seed, "strategy": settings.get("strategy", strategy.name)}
        settings |= {"precision": strategy.precision}
        identity = {"trainer": trainer.name} | identity_of(config, settings, source.data, models, trainer.optimizers)
        identity |= self._earlier_training | source.identity() | algorithm_identity(trainer.algorithm, world)
        check_ranks_agree(identity, world)
        sources = {name: source_of(model) for name, model in models_by_setting(models).items()}
        start = world.once(lambda: StartPlanner(config, source, identity, trainer.optimizers, sources).start(previous))
        self.store.open(previous, start, settings, identity, sources)
        position = start.position or Position(draws=trainer.position.draws)
        same_data = identity["data"] == previous.state.get("identity", identity)["data"]
        source.streams["data"].seek(position.draws.get("data", 0), position.stream if same_data else None)
        if (path := previous.source) and (manifest := previous.manifest):
            if reference and "reference" in manifest.models:
                with world.failing_together():
                    saved = read_masters(path, manifest.models["reference"], trainer.model.engine, torch.float32)
                reference.load(saved)
            if not identity_changes(previous.state["identity"], identity):
                source.restore(path, manifest)
        return start

    def _restore_results(self, previous: StoredRun) -> None:
        """In a finished run: take its model, and write again what is missing."""
        store, step = self.store, self._trainer.step
        assert previous.record is not None and store.folder is not None
        store.keep(store.folder.exported_step(previous.record), is_current=False)
        if missing := not store.has_export():
            self.write_model()
        else:
            store.rewind(step)
        store.wrap_up(exported=True, again=False)
        if self._world.rank == 0:
            done = f"The run in {self._config.output} is finished, at step {step}."
            say(f"{done}{' Its model is written again.' * missing} Ask for more steps to go on.")

    # Checkpoints.

    def synchronize(self) -> tuple[bool, int | None]:
        """Share errors and requests, and write the checkpoints that are due. Gives whether to stop, and any signal."""
        trainer, store, step = self._trainer, self.store, self._trainer.step

        def report() -> tuple[Requests, int | None, bool, bool]:
            trainer.hooks.check()
            return self.requests, signals.received(), store.is_due(step), store.write_has_ended()

        requests, received, due, ended = zip(*self._world.each(report), strict=True)
        if any(ended):  # before the requests are cleared, so that they are still served if it has failed
            store.wait()
        self.requests = Requests(stop=self.requests.stop)
        stop, signal = any(one.stop for one in requests), next(filter(None, received), None)
        parents = set().union(*(one.checkpoints for one in requests), [None] * any(due))
        if (kept := next((one.step_to_keep for one in requests if one.step_to_keep is not None), None)) is not None:
            store.keep(kept, is_current=kept == step)
            parents |= {None} if kept == step and store.folder else set()
        # At a run's end no training is left to go on. Before its first step, the memory that one needs is not known.
        at_an_end = stop or bool(signal) or self._is_ending or step in (self.first_step, trainer.total_steps)
        for parent in sorted(parents, key=str):
            self.save(parent, wait=at_an_end or any(one.wait for one in requests))
        return stop, signal

    def save(self, parent: Path | None, wait: bool) -> None:
        """Write a checkpoint into `parent`, by default in the run folder."""
        self._callback_states = self._world.once(self._trainer.hooks.state_dict)
        self.store.save(parent, self._trainer.position, self._states(), wait=wait)

    def _states(self) -> dict[str, Any]:
        return {"trainer": self._trainer.algorithm_state(), "callbacks": self._callback_states}

    def _extras(self, world: World) -> Extras:
        extras, reference = self._trainer.source.to_store(world), self._trainer.frozen.get("reference")
        moved = {"reference": reference.masters} if reference and reference.masters is not None else {}
        return extras._replace(weights={**extras.weights, **moved})

    # Ending.

    def why_untrained(self) -> str | None:
        """Why the run has not done its job, if it has not. A callback may stop PPO while only the critic learns."""
        trainer, position = self._trainer, self._trainer.position
        roles, complete = list(trainer.optimizers), position.step >= trainer.total_steps
        updated = any(map(position.updates.get, roles[:1] if complete else roles))
        if updated or not (complete or position.step > self.first_step):
            return None
        online = isinstance(trainer.algorithm, OnlineAlgorithm)
        return messages.no_update(roles[0], position, trainer.strategy.precision, online)

    def end(self, signal: int | None, export: bool) -> int | None:
        """Write a checkpoint, and the model too unless a signal leaves little time. Gives any signal that came."""
        trainer, store, output = self._trainer, self.store, self._config.output
        step = model_step = trainer.step
        self._is_ending = True
        if not (complete := step >= trainer.total_steps and not trainer.position.unlogged):
            trainer.hooks.fire("on_stop")
        if store.folder:
            trainer.request_checkpoint()
        signal = self.synchronize()[1] or signal
        store.end_writing()
        if exported := export and not signal:
            model_step = self.write_model()
            if store.folder:
                store.note_end(step, early=not complete)
        trainer.hooks.fire("on_fit_end")
        self.synchronize()
        written = store.wrap_up(exported) if store.folder else []
        if written and export:
            self._say(messages.closing(step, model_step, written, complete=complete and not signal))
        if exported and self._world.rank == 0:
            self._world.warn(*messages.regression(trainer.position, model_step, output))
        if export and (signal or not complete) and self._world.rank == 0:
            say(*messages.resume_hint(output))
        return signal or self.synchronize()[1]  # one may have come while the model or the report was written

    def write_model(self) -> int:
        """Go back to the step that a callback kept, if any, and export it. Gives the step of the run's model."""
        if (step := self.store.rewind(self._trainer.step)) != self._trainer.step:
            with suppress(signals.Interrupted):  # the model is written to its end
                self._trainer.finish()
        return self.store.export(step) if self.store.folder else step

    def rescue(self, error: BaseException) -> None:
        """Save what an error has left intact, and say how to go on. A second Ctrl-C asks for no more waiting."""
        trainer, store, world = self._trainer, self.store, self._world
        self._progress.close()
        in_haste = isinstance(error, KeyboardInterrupt) and signals.received()
        together, why_not = not in_haste and world.all_failed(error), ""
        if together:
            try:
                store.wait()
            except Exception as second:
                world.warn(str(second))
        if not in_haste:
            store.wait_alone()
        if in_haste or trainer.mid_step:
            why_not = "Ctrl-C left no time" if in_haste else "the error came between two updates of a step"
        elif not (together or store.continue_alone()):
            why_not = "a rank has failed alone"
        else:
            try:
                self._save_after_error(together)
            except Exception as second:  # the first error is the one to show
                why_not = f"saving failed too ({second})" if str(second) != str(error) else "saving failed"
        # On a GPU rank 0 may be waiting inside NCCL, so a rank that fails alone speaks for itself.
        with suppress(OSError):  # the terminal may be gone
            if world.rank == 0:
                say(*messages.after_error(trainer.step, store.saved_step, self._config.output, why_not))
            elif world.device.type == "cuda" and not (together or in_haste or isinstance(error, LostRank)):
                say(*messages.resume_hint(self._config.output))

    def _save_after_error(self, together: bool) -> None:
        trainer, store = self._trainer, self.store
        trainer.undo_step()
        if trainer.step == self.first_step:
            return
        if together and not self._is_ending:
            trainer.hooks.fire("on_stop")
        parents = set().union(*self._world.all_gather(self.requests.checkpoints)) if together else set()
        if store.folder and trainer.step != store.saved_step:
            parents.add(None)
        with suppress(Exception):  # it may be what failed; then the last states that it gave will do
            self._callback_states = trainer.hooks.state_dict() if self._world.rank == 0 else {}
        states = self._states()
        for parent in sorted(parents, key=str):  # no pruning: an error may show that the latest weights are bad
            store.save(parent, trainer.position, states, prune=False)

    def _say(self, lines: Iterable[str]) -> None:
        if self._world.rank == 0 and self._config.progress:
            say(*lines)
