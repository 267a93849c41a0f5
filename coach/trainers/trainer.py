"""The one loop: it takes batches from a source, has an algorithm turn them into objectives, and updates the models.

It also starts, saves and ends a run, whether at its last step, on request, by a signal or on an error.
"""

import json
import math
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from coach.algorithms import Algorithm, Batch, Experience, Group, Objective, OnlineAlgorithm, Trained
from coach.algorithms.base import C, Per, sum_per_completion
from coach.callbacks import Callback
from coach.callbacks.base import CallbackHandler
from coach.callbacks.logs import JsonLogs, ProgressBar, TensorBoard, say
from coach.config.base import shared_values
from coach.config.strategy import with_memory_advice
from coach.data import Encoder
from coach.errors import CoachError
from coach.models import Actor, Critic, RewardModel
from coach.models.scorer import shortest_limit
from coach.rollouts.statistics import mean_of_each
from coach.strategies import Strategy, signals
from coach.strategies.base import prepared_optimizer
from coach.strategies.checkpoint_writer import Extras
from coach.strategies.checkpointing import read_masters
from coach.strategies.heartbeat import LostRank
from coach.strategies.prepared import PreparedModel, score, unwrap
from coach.strategies.reference import Reference
from coach.strategies.world import World
from coach.trainers import messages
from coach.trainers.budgets import Budgets
from coach.trainers.gradients import ROUTER_METRIC, check_terms, run_objectives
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
from coach.trainers.migration import with_stored_defaults
from coach.trainers.rollout_source import RolloutSource
from coach.trainers.sources import RowSource, Source
from coach.trainers.starting import Position, StartPlan, StartPlanner, StoredRun
from coach.trainers.store import RunStore
from coach.watchdog import set_kill_note

MAX_FAILURES = 5
"""The run stops after this many non-finite gradients in a row."""

NO_UPDATE = {"loss": 0.0, "grad_norm": 0.0, "lr": 0.0}
"""The metrics of a model that was left as it is."""

MODEL_CLASSES: dict[str, type[Actor | Critic | RewardModel]] = {"actor": Actor, "critic": Critic, "reward": RewardModel}


class _Snapshot(NamedTuple):
    """All that a step changes before its first update."""

    position: Position
    algorithm: dict[str, Any]
    counters: list[dict[str, Any]]


class Trainer(Generic[C]):
    """Trains prepared `models`, by role. A reference of None is the actor as `fit` finds it.

    The further keywords go to the source: `sampler`, and for an online algorithm `reward`, `reward_weights` or `env`.
    """

    _source_class: type[Source] | None = None
    _snapshot: _Snapshot | None
    mid_step: bool
    """Whether the weights are not those of `step`, so that an error must not save them."""

    def __init__(
        self,
        algorithm: Algorithm[C],
        strategy: Strategy,
        models: Mapping[str, nn.Module | None],
        optimizers: Mapping[str, Optimizer],
        *,
        tokenizer: Any,
        callbacks: Sequence[Callback] = (),
        **source_options: Any,
    ) -> None:
        self.algorithm, self.strategy, self.world = algorithm, strategy, strategy.world
        self.config: C = with_stored_defaults(algorithm.config)
        algorithm.trainer, algorithm.config = self, self.config
        self.tokenizer, self.callbacks = tokenizer, list(callbacks)
        self.export_tokenizer = tokenizer if hasattr(tokenizer, "save_pretrained") else None
        self._take_models(models, optimizers)
        self.position, self.total_steps, self.resumed = Position(), 0, False
        self.logged: dict[str, float] = {}
        """Metrics that wait for the end of an update."""
        self._earlier_training: Identity | None = None
        self._stop_requested = False
        self._step_to_keep: int | None = None
        self._checkpoints_requested: set[Path | None] = set()
        self._wait_requested = False
        self.budgets = Budgets(self)
        source = self._source_class or (RolloutSource if isinstance(algorithm, OnlineAlgorithm) else RowSource)
        self.source = source(self, **source_options)

    def _take_models(self, models: Mapping[str, Any], optimizers: Mapping[str, Optimizer]) -> None:
        roles = self.algorithm.models
        if unused := [role for role, model in models.items() if role not in roles and model is not None]:
            raise CoachError(f"{self.name} has no use for a {unused[0]}: leave it out")
        trained = {role: spec for role, spec in roles.items() if isinstance(spec, Trained)}
        for role, spec in trained.items():
            self._check_class(models[role], MODEL_CLASSES[spec.kind])
        self.optimizers = {role: prepared_optimizer(optimizers[role], models[role]) for role in trained}
        self.models: dict[str, PreparedModel] = {role: models[role] for role in trained}
        self.model = next(iter(self.models.values()))
        """The one that is exported."""
        self.frozen = {
            role: Reference(self.model, models.get(role), self.strategy)
            for role in roles
            if role not in trained and (self.algorithm.needs_reference or role != "reference" or models.get(role))
        }
        self.models |= {role: reference.model for role, reference in self.frozen.items()}
        self.position_limit = shortest_limit(self.models.values())

    def _check_class(self, given: Any, wanted: type) -> None:
        if not isinstance(unwrap(given), wanted):
            raise CoachError(f"{self.name} was given a {type(unwrap(given)).__name__} as its {wanted.__name__}")

    # What callbacks, algorithms and sources use.

    @property
    def name(self) -> str:
        """What the run folder calls this trainer."""
        return self.algorithm.trainer_name()

    @property
    def step(self) -> int:
        """How many steps are done, those before a resume included."""
        return self.position.step

    def request_stop(self) -> None:
        """End the run on all ranks, with a checkpoint, once the step in progress is done."""
        self._stop_requested = True

    def request_checkpoint(self, folder: str | Path | None = None, *, wait: bool = True) -> None:
        """Write `folder`/step-N, by default in the run folder, once the step in progress is done.

        It is on the disk before the next step begins. With `wait=False` it is written while training goes on.
        """
        self._checkpoints_requested.add(None if folder is None else Path(folder))
        self._wait_requested |= wait

    def keep_step(self, step: int) -> None:
        """Make the model of `step` the run's result. It is this step, or after a resume one that was kept before."""
        self._step_to_keep = step

    def check_checkpoint_folder(self, folder: str | Path) -> None:
        """Refuse a folder with later checkpoints of another run, which a resume would take for this one's."""
        self._store.check_checkpoint_folder(Path(folder), self.step)

    def check_for_signal(self) -> None:
        """Give up here on all ranks if one has a signal. Only for moments at which the step has changed no weight."""
        self.world.each(signals.check)

    def save_model(self, path: str | Path, only_rank0: bool = False, tokenizer: Any = None) -> None:
        """Write the trained model: a state dict if `path` ends in .pt, and otherwise a transformers folder."""
        tokenizer = self.export_tokenizer if tokenizer is None else tokenizer
        self.strategy.save_model(self.model, path, only_rank0, tokenizer, self.config.export_dtype)
        if self.step and Path(path).suffix != ".pt":
            self.world.once(lambda: self._store.card.write(Path(path), f"step {self._store.weights_step(self.step)}"))

    def score(
        self, role: str, groups: Sequence[Group], per: Per = "token", temperature: float = 1.0, **options: Any
    ) -> Tensor:
        """The outputs of the model `role` for all `groups`, without gradients, on the CPU of every rank."""
        if role not in self.models:
            raise CoachError(f"this run has no model {role!r}: its roles are {', '.join(self.models)}")
        options |= {} if temperature == 1 else {"temperature": temperature}
        model = self.models[role]
        scoring = self.frozen[role].score if role in self.frozen else partial(score, model)
        outputs = torch.cat(self.budgets.run(partial(scoring, groups, self.world, **options)))
        if per == "token" or not model.per_token:
            return outputs
        return sum_per_completion(outputs * (batch := Batch(groups)).weights, batch.lengths.tolist())

    def objectives_of(self, batch: Batch) -> list[Objective]:
        """The algorithm's."""
        return (
            [objectives] if isinstance(objectives := self.algorithm.objectives(batch), Objective) else list(objectives)
        )

    def run_objectives(self, objectives: Sequence[Objective], *, learn: bool) -> dict[str, float]:
        """Their terms and the first model's `loss`. With `learn`, each model that has any takes an optimizer step."""
        first, metrics = next(iter(self.optimizers)), dict(NO_UPDATE)
        by_role: dict[str, list[Objective]] = {}
        check_terms(objectives, first)
        for objective in objectives:
            by_role.setdefault(objective.role or first, []).append(objective)
        if unknown := by_role.keys() - self.optimizers.keys():
            raise CoachError(f"an objective is for {min(unknown)!r}, but what trains is {', '.join(self.optimizers)}")
        for role, group in by_role.items():
            work = partial(run_objectives, self.models[role], group, self.world, frozen=self.frozen)
            means = self.budgets.run(partial(work, optimizer=self.optimizers[role] if learn else None))
            means |= self._optimizer_step(role, means["loss"]) if learn else {}
            prefixed = () if role == first else ("grad_norm", "lr", ROUTER_METRIC)
            metrics |= {
                f"{role}_{name}" if name in prefixed else name: means[name]
                for name in means
                if role == first or name != "loss"
            }
        return metrics

    def take_logged(self) -> dict[str, float]:
        """What was logged since the last call."""
        logged, self.logged = self.logged, {}
        return logged

    def synchronize(self) -> tuple[bool, int | None]:
        """Share errors and requests, and write the checkpoints that are due. Gives whether to stop, and any signal."""

        def requests() -> tuple[bool, int | None, set[Path | None], int | None, bool, bool]:
            self.hooks.check()
            parents = self._checkpoints_requested | ({None} if store.is_due(self.step) else set())
            ended = store.write_has_ended()
            return self._stop_requested, signals.received(), parents, self._step_to_keep, self._wait_requested, ended

        store = self._store
        stops, received, checkpoints, keeps, waits, ended = zip(*self.world.each(requests), strict=True)
        if any(ended):  # before the requests are cleared, so that they are still served if it has failed
            store.wait()
        stop, signal, parents = any(stops), next(filter(None, received), None), set().union(*checkpoints)
        self._checkpoints_requested, self._step_to_keep, self._wait_requested = set(), None, False
        if (kept := next((step for step in keeps if step is not None), None)) is not None:
            store.keep(kept, is_current=kept == self.step)
            parents |= {None} if kept == self.step and store.folder else set()
        # At a run's end no training is left to go on. Before its first step, the memory that one needs is not known.
        wait = (
            any(waits) or stop or bool(signal) or self._is_ending or self.step in (self._first_step, self.total_steps)
        )
        for parent in sorted(parents, key=str):
            self._save(parent, wait)
        return stop, signal

    # The loop.

    def fit(
        self, data: Any = None, eval_data: Any = None, resume_from: str | Path | None = None, **extra_data: Any
    ) -> None:
        """Train on a file, a folder, a hub name, `sources(...)`, a dataset, or a list of rows.

        In an environment they are lists of its tasks, by default its train and its validation split.
        """
        if unknown := extra_data.keys() - self.algorithm.extra_data.keys():
            raise CoachError(f"{self.name}'s fit takes no {min(unknown)}")
        with closing(self.source), self.world.naming_lost_ranks(), with_memory_advice(self.config):
            self.source.load(data, eval_data, {name: rows for name, rows in extra_data.items() if rows is not None})
            self._prepare_run()
            with closing(self._store), closing(self._progress):
                if not self._start(previous := self._store.find(resume_from)):
                    return
                with signals.deferred(), self.world.rescuing(self._rescue):
                    self.hooks.fire("on_fit_start")
                    try:
                        if not (signal := self._train(evaluate_first=not previous.resumes or not self.step)):
                            self._finish()
                    except signals.Interrupted as interruption:  # on all ranks, in work that a resume does again
                        signal = interruption.args[0]
                        self._undo_step()
                    untrained = None if signal else self._why_untrained()
                    signal = self._end(signal, export=not untrained)
        if signal:
            raise signals.ending(signal)
        if untrained:
            raise CoachError(untrained)

    def _train(self, evaluate_first: bool) -> int | None:
        """Go on to the last step, a request to stop, or a signal, whose number it gives."""
        self.synchronize()
        if self.position.unlogged:
            self._end_step()
        elif evaluate_first:
            self._evaluate()
        while True:
            stop, signal = self.synchronize()
            if stop or signal or self.step >= self.total_steps:
                return signal
            with self.source.episode():
                self._take_step()
                self._end_step()

    def _take_step(self) -> None:
        started, self._skipped, updates = time.perf_counter(), 0, []
        counters = [optimizer.counters() for optimizer in self.optimizers.values()]
        self._snapshot = _Snapshot(deepcopy(self.position), self._algorithm_state(), counters)
        for batch in self.source.batches():
            self.hooks.fire("on_learn_batch_start")
            updates.append(self.run_objectives(self.objectives_of(batch), learn=True) | self.take_logged())
            self.hooks.fire(
                "on_learn_batch_end", dict(updates[-1]), batch if isinstance(batch, Experience) else batch.groups
            )
        metrics = {"step": self.step + 1, **mean_of_each(updates or [NO_UPDATE]), **self.source.metrics}
        if (scale := next(iter(self.optimizers.values())).scale).adapts:
            metrics["loss_scale"] = scale.value
        self.position.step += 1
        self.position.draws |= self.source.state_dict()
        self.position.stream = self.source.streams["data"].state()
        self.algorithm.end_step()
        self.position.unlogged = metrics | {
            "skipped_updates": self._skipped,
            "step_seconds": time.perf_counter() - started,
        }
        self._snapshot, self.mid_step = None, False

    def _optimizer_step(self, role: str, loss: float) -> dict[str, float]:
        """The schedule scales the learning rates for this step alone, so that a scheduler of the user's still works."""
        optimizer, updates = self.optimizers[role], self.position.updates
        factor = self.config.schedule_of(role).lr_factor(self.step - self._schedule.start, len(self._schedule))
        rates = [(group, group["lr"]) for group in optimizer.param_groups]
        mid_step, self.mid_step = self.mid_step, True
        try:
            for group, rate in rates:
                group["lr"] = rate * factor
            norm = optimizer.step(max_grad_norm=self.config.max_grad_norm, loss=loss)
        finally:
            for group, rate in rates:
                group["lr"] = rate
        if not math.isfinite(norm):
            self.mid_step, self._skipped, updates["skipped"] = (
                mid_step,
                self._skipped + 1,
                updates.get("skipped", 0) + 1,
            )
        elif norm and factor and self.source.has_signal():
            updates[role] = updates.get(role, 0) + 1
        if optimizer.failures >= MAX_FAILURES:
            raise CoachError(
                f"the {role}'s gradient was not finite {MAX_FAILURES} times in a row, up to step {self.step + 1}. "
                + messages.not_finite_advice(self.strategy.precision)
            )
        if optimizer.failures:
            self.world.warn(f"step {self.step + 1}: the {role}'s gradient is not finite, so it is not updated")
        return {"grad_norm": norm, "lr": float(rates[0][1]) * factor}

    def _end_step(self) -> None:
        metrics = dict(self.position.unlogged or {})
        if self.step == self.total_steps or (self.config.eval_steps and self.step % self.config.eval_steps == 0):
            if any(self.world.all_gather(self._store.is_due(self.step))):  # an evaluation may take long
                self._save(None, wait=False)
            metrics |= self._evaluate()
        self.position.unlogged = None
        self.hooks.fire("on_step_end", metrics)
        every = self.config.save_steps if self._store.folder else 0
        if every and (self.step % every == 0 or self.position.best.get("step") == self.step):
            self.request_checkpoint(wait=False)

    def _evaluate(self) -> dict[str, float]:
        started, position = time.perf_counter(), self.position
        if (evaluation := self.source.evaluate()) is None:
            return {}
        metrics = {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        metrics["eval_seconds"] = time.perf_counter() - started
        if position.unlogged and evaluation.score > position.best.get("score", -math.inf):
            position.best = {"step": self.step, "score": evaluation.score}
        if not self.step or (self.step == self._first_step and not self.resumed):
            kind = {"is_reward": "reward" in evaluation.metrics, "eval_data": self._eval_fingerprint}
            position.first = {"score": evaluation.score} | kind
        position.last = {"step": self.step, "score": evaluation.score}
        self.hooks.fire("on_evaluate", metrics, evaluation.samples)
        return metrics

    def _undo_step(self) -> None:
        """Take back a step that was given up before its first update."""
        if snapshot := self._snapshot:
            self.position, self._snapshot = snapshot.position, None
            self.algorithm.load_state_dict(snapshot.algorithm)
            self.source.load_state_dict(self.position.draws)
            for optimizer, counters in zip(self.optimizers.values(), snapshot.counters, strict=True):
                optimizer.zero_grad()
                optimizer.set_counters(counters)

    def _algorithm_state(self) -> dict[str, Any]:
        """A copy, as a checkpoint would give it back. Tensors and arrays become lists and numbers."""
        try:
            return json.loads(json.dumps(self.algorithm.state_dict(), default=lambda array: array.tolist()))
        except (AttributeError, TypeError, ValueError) as error:
            raise CoachError(f"the algorithm's state_dict must be JSON data: {error}") from error

    def _extras(self, world: World) -> Extras:
        extras, reference = self.source.to_store(world), self.frozen.get("reference")
        moved = {"reference": reference.masters} if reference and reference.masters is not None else {}
        return extras._replace(weights={**extras.weights, **moved})

    def _save(self, parent: Path | None, wait: bool) -> None:
        self._callback_states = self.world.once(self.hooks.state_dict)
        state = {"trainer": self._algorithm_state(), "callbacks": self._callback_states}
        self._store.save(parent, self.position, state, wait=wait)

    # Starting.

    def _prepare_run(self) -> None:
        config = self.config
        config.check_eval_steps(evaluates=self.source.evaluates)
        self.algorithm.check_length(self.source.last_step(Position()))
        if hasattr(self.tokenizer, "decode"):  # an export carries the template and the stop tokens that it trained with
            encoder, model = Encoder(self.tokenizer, config), unwrap(self.model)
            chat = any(rows.report.conversations for rows in self.source.data.values())
            self.export_tokenizer = encoder.export_tokenizer(chat=chat)
            if isinstance(model, RewardModel):  # as a reward it then reads text, should an actor have another
                model.tokenizer = self.export_tokenizer
            elif chat and isinstance(model, Actor):
                model.add_stop_ids(encoder.stop_ids)
        self._store = RunStore(config, self.world, self.optimizers, self.export_tokenizer, self._extras)
        self._progress, standard = ProgressBar(), list[Callback]()
        if self.world.rank == 0:
            standard += [JsonLogs(Path(config.output)), TensorBoard(Path(config.output))] if config.output else []
            standard += [self._progress] * config.progress
        self.hooks = CallbackHandler([*self.callbacks, *standard], self.world, trainer=self)

    def _start(self, previous: StoredRun) -> bool:
        """Compare this run with the `previous` one, and load its checkpoint. False if it is finished already."""
        start, source = self._open(previous), self.source
        self._schedule, self._stop_requested, self.logged = start.schedule, False, {}
        self.position = deepcopy(start.position) or Position(draws=self.position.draws)  # a second `fit` draws new rows
        self.position.stream = source.streams["data"].state()
        source.load_state_dict(self.position.draws)
        self._snapshot = None
        self.mid_step, self._is_ending, self._first_step = False, False, self.step
        self._eval_fingerprint = None if source.eval_rows is None else source.eval_rows.fingerprint
        if self.position.first.get("eval_data") != self._eval_fingerprint:
            self.position.first = {}
        self.total_steps = max(self.step, source.last_step(self.position))
        self.resumed = previous.resumes or bool(previous.source and not self.config.output)
        self._callback_states = previous.state.get("callbacks", {})
        if previous.source:
            self.algorithm.load_state_dict(previous.state["trainer"])
            self.hooks.load_state_dict(self._callback_states)
        if start.finished:
            self._restore_results(previous)
            return False
        self._say(messages.opening(self, source.data, previous, start))
        self._say(self.budgets.choose(previous))
        for line in messages.resume_hint(self.config.output):
            set_kill_note(line)
        return True

    def _open(self, previous: StoredRun) -> StartPlan:
        """Take the models as they are now for the run's starting point, and then load any checkpoint."""
        config, strategy, reference = self.config, self.strategy, self.frozen.get("reference")
        if self._earlier_training is None:  # a second `fit` belongs to the same stage
            same = previous.identity if previous.identity.get("trainer") == self.name else {}
            self._earlier_training = training_identity(self.models, reference, same)
            self.models |= {"reference": reference.model} if reference else {}
        settings = shared_values(config, type(config)) | self.source.settings()
        # A function's address differs between processes.
        settings |= {name: getattr(f, "__name__", type(f).__name__) for name, f in settings.items() if callable(f)}
        # A strategy of auto stays that, so that config.yaml suits other machines too.
        settings |= {"seed": strategy.seed, "strategy": settings.get("strategy", strategy.name)}
        settings |= {"precision": strategy.precision}
        identity = {"trainer": self.name} | identity_of(
            config, settings, self.source.data, self.models, self.optimizers
        )
        identity |= self._earlier_training | self.source.identity() | algorithm_identity(self.algorithm, self.world)
        check_ranks_agree(identity, self.world)
        sources = {name: source_of(model) for name, model in models_by_setting(self.models).items()}
        start = self.world.once(
            lambda: StartPlanner(config, self.source, identity, self.optimizers, sources).start(previous)
        )
        self._store.open(previous, start, settings, identity, sources)
        position = start.position or Position(draws=self.position.draws)
        same_data = identity["data"] == previous.state.get("identity", identity)["data"]
        self.source.streams["data"].seek(position.draws.get("data", 0), position.stream if same_data else None)
        if previous.source and (manifest := previous.manifest):
            if reference and "reference" in manifest.models:
                with self.world.failing_together():
                    saved = read_masters(
                        previous.source, manifest.models["reference"], self.model.engine, torch.float32
                    )
                reference.load(saved)
            if not identity_changes(previous.state["identity"], identity):
                self.source.restore(previous.source, manifest)
        return start

    # Ending.

    def _finish(self) -> None:
        self.algorithm.finish()

    def _why_untrained(self) -> str | None:
        """Why the run has not done its job, if it has not. A callback may stop PPO while only the critic learns."""
        roles, updates, complete = list(self.optimizers), self.position.updates, self.step >= self.total_steps
        if any(map(updates.get, roles[:1] if complete else roles)) or not (complete or self.step > self._first_step):
            return None
        return messages.no_update(
            roles[0], self.position, self.strategy.precision, isinstance(self.algorithm, OnlineAlgorithm)
        )

    def _end(self, signal: int | None, export: bool) -> int | None:
        """Write a checkpoint, and the model too unless a signal leaves little time. Gives any signal that came."""
        store, output, model_step = self._store, self.config.output, self.step
        self._is_ending = True
        if not (complete := self.step >= self.total_steps and not self.position.unlogged):
            self.hooks.fire("on_stop")
        if store.folder:
            self.request_checkpoint()
        signal = self.synchronize()[1] or signal
        store.end_writing()
        if exported := export and not signal:
            model_step = self._write_model()
            if store.folder:
                store.note_end(self.step, early=not complete)
        self.hooks.fire("on_fit_end")
        self.synchronize()
        written = store.wrap_up(exported) if store.folder else []
        if written and export:
            self._say(messages.closing(self.step, model_step, written, complete=complete and not signal))
        if exported and self.world.rank == 0:
            self.world.warn(*messages.regression(self.position, model_step, output))
        if export and (signal or not complete) and self.world.rank == 0:
            say(*messages.resume_hint(output))
        return signal or self.synchronize()[1]  # one may have come while the model or the report was written

    def _write_model(self) -> int:
        """Go back to the step that a callback kept, if any, and export it. Gives the step of the run's model."""
        if (step := self._store.rewind(self.step)) != self.step:
            with suppress(signals.Interrupted):  # the model is written to its end
                self._finish()
        return self._store.export(step) if self._store.folder else step

    def _restore_results(self, previous: StoredRun) -> None:
        """In a finished run: take its model, and write again what is missing."""
        assert previous.record is not None and self._store.folder is not None
        self._store.keep(self._store.folder.exported_step(previous.record), is_current=False)
        if missing := not self._store.has_export():
            self._write_model()
        else:
            self._store.rewind(self.step)
        self._store.wrap_up(exported=True, again=False)
        if self.world.rank == 0:
            done = f"The run in {self.config.output} is finished, at step {self.step}."
            say(f"{done}{' Its model is written again.' * missing} Ask for more steps to go on.")

    def _rescue(self, error: BaseException) -> None:
        """Save what an error has left intact, and say how to go on. A second Ctrl-C asks for no more waiting."""
        self._progress.close()
        in_haste = isinstance(error, KeyboardInterrupt) and signals.received()
        together, why_not = not in_haste and self.world.all_failed(error), ""
        if together:
            try:
                self._store.wait()
            except Exception as second:
                self.world.warn(str(second))
        if not in_haste:
            self._store.wait_alone()
        if in_haste or self.mid_step:
            why_not = "Ctrl-C left no time" if in_haste else "the error came between two updates of a step"
        elif not (together or self._store.continue_alone()):
            why_not = "a rank has failed alone"
        else:
            try:
                self._save_after_error(together)
            except Exception as second:  # the first error is the one to show
                why_not = f"saving failed too ({second})" if str(second) != str(error) else "saving failed"
        # On a GPU rank 0 may be waiting inside NCCL, so a rank that fails alone speaks for itself.
        with suppress(OSError):  # the terminal may be gone
            if self.world.rank == 0:
                say(*messages.after_error(self.step, self._store.saved_step, self.config.output, why_not))
            elif self.world.device.type == "cuda" and not (together or in_haste or isinstance(error, LostRank)):
                say(*messages.resume_hint(self.config.output))

    def _save_after_error(self, together: bool) -> None:
        self._undo_step()
        if self.step == self._first_step:
            return
        if together and not self._is_ending:
            self.hooks.fire("on_stop")
        parents = set().union(*self.world.all_gather(self._checkpoints_requested)) if together else set()
        if self._store.folder and self.step != self._store.saved_step:
            parents.add(None)
        with suppress(Exception):  # it may be what failed; then the last states that it gave will do
            self._callback_states = self.hooks.state_dict() if self.world.rank == 0 else {}
        state = {"trainer": self._algorithm_state(), "callbacks": self._callback_states}
        for parent in sorted(parents, key=str):  # no pruning: an error may show that the latest weights are bad
            self._store.save(parent, self.position, state, prune=False)

    def _say(self, lines: Iterable[str]) -> None:
        if self.world.rank == 0 and self.config.progress:
            say(*lines)
