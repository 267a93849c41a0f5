"""The one loop: it takes batches from a source, has an algorithm turn them into objectives, and updates the models."""

import json
import math
import time
from collections.abc import Mapping, Sequence
from contextlib import closing
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from coach.algorithms import Algorithm, Batch, Experience, Group, Objective, OnlineAlgorithm, Trained
from coach.algorithms.base import C, Per
from coach.callbacks import Callback
from coach.callbacks.base import CallbackHandler
from coach.config.strategy import with_memory_advice
from coach.data import Encoder
from coach.errors import CoachError
from coach.models import Actor, Critic, RewardModel
from coach.models.scorer import shortest_limit
from coach.rollouts.statistics import mean_of_each
from coach.strategies import Strategy, signals
from coach.strategies.base import prepared_optimizer
from coach.strategies.prepared import PreparedModel, score, unwrap
from coach.strategies.reference import Reference
from coach.trainers import messages
from coach.trainers.budgets import Budgets
from coach.trainers.gradients import ROUTER_METRIC, check_terms, run_objectives
from coach.trainers.lifecycle import Lifecycle
from coach.trainers.migration import with_stored_defaults
from coach.trainers.rollout_source import RolloutSource
from coach.trainers.sources import RowSource, Source
from coach.trainers.starting import Position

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
    hooks: CallbackHandler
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
        self.budgets, self.lifecycle = Budgets(self), Lifecycle(self)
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
        self.lifecycle.requests.stop = True

    def request_checkpoint(self, folder: str | Path | None = None, *, wait: bool = True) -> None:
        """Write `folder`/step-N, by default in the run folder, once the step in progress is done.

        It is on the disk before the next step begins. With `wait=False` it is written while training goes on.
        """
        self.lifecycle.requests.checkpoints.add(None if folder is None else Path(folder))
        self.lifecycle.requests.wait |= wait

    def keep_step(self, step: int) -> None:
        """Make the model of `step` the run's result. It is this step, or after a resume one that was kept before."""
        self.lifecycle.requests.step_to_keep = step

    def check_checkpoint_folder(self, folder: str | Path) -> None:
        """Refuse a folder with later checkpoints of another run, which a resume would take for this one's."""
        self.lifecycle.store.check_checkpoint_folder(Path(folder), self.step)

    def check_for_signal(self) -> None:
        """Give up here on all ranks if one has a signal. Only for moments at which the step has changed no weight."""
        self.world.each(signals.check)

    def save_model(self, path: str | Path, only_rank0: bool = False, tokenizer: Any = None) -> None:
        """Write the trained model: a state dict if `path` ends in .pt, and otherwise a transformers folder."""
        tokenizer = self.export_tokenizer if tokenizer is None else tokenizer
        self.strategy.save_model(self.model, path, only_rank0, tokenizer, self.config.export_dtype)
        if self.step and Path(path).suffix != ".pt":
            store = self.lifecycle.store
            self.world.once(lambda: store.card.write(Path(path), f"step {store.weights_step(self.step)}"))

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
        return outputs if per == "token" or not model.per_token else Batch(groups).per_completion(outputs)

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

    # The loop.

    def fit(
        self, data: Any = None, eval_data: Any = None, resume_from: str | Path | None = None, **extra_data: Any
    ) -> None:
        """Train on a file, a folder, a hub name, `sources(...)`, a dataset, or a list of rows.

        In an environment they are lists of its tasks, by default its train and its validation split.
        """
        if unknown := extra_data.keys() - self.algorithm.extra_data.keys():
            raise CoachError(f"{self.name}'s fit takes no {min(unknown)}")
        lifecycle = self.lifecycle
        with closing(self.source), self.world.naming_lost_ranks(), with_memory_advice(self.config):
            self.source.load(data, eval_data, {name: rows for name, rows in extra_data.items() if rows is not None})
            self.config.check_eval_steps(evaluates=self.source.evaluates)
            self.algorithm.check_run(self.source.last_step(Position()))
            self._prepare_export()
            self.logged, self._snapshot, self.mid_step = {}, None, False
            lifecycle.prepare()
            with closing(lifecycle):
                if not lifecycle.start(previous := lifecycle.store.find(resume_from)):
                    return
                with signals.deferred(), self.world.rescuing(lifecycle.rescue):
                    self.hooks.fire("on_fit_start")
                    try:
                        if not (signal := self._train(evaluate_first=not previous.resumes or not self.step)):
                            self.finish()
                    except signals.Interrupted as interruption:  # on all ranks, in work that a resume does again
                        signal = interruption.args[0]
                        self.undo_step()
                    untrained = None if signal else lifecycle.why_untrained()
                    signal = lifecycle.end(signal, export=not untrained)
        if signal:
            raise signals.ending(signal)
        if untrained:
            raise CoachError(untrained)

    def _prepare_export(self) -> None:
        """An export carries the template and the stop tokens that it trained with."""
        if hasattr(self.tokenizer, "decode"):
            encoder, model = Encoder(self.tokenizer, self.config), unwrap(self.model)
            chat = any(rows.report.conversations for rows in self.source.data.values())
            self.export_tokenizer = encoder.export_tokenizer(chat=chat)
            if isinstance(model, RewardModel):  # as a reward it then reads text, should an actor have another
                model.tokenizer = self.export_tokenizer
            elif chat and isinstance(model, Actor):
                model.add_stop_ids(encoder.stop_ids)

    def _train(self, evaluate_first: bool) -> int | None:
        """Go on to the last step, a request to stop, or a signal, whose number it gives."""
        self.lifecycle.synchronize()
        if self.position.unlogged:
            self._end_step()
        elif evaluate_first:
            self._evaluate()
        while True:
            stop, signal = self.lifecycle.synchronize()
            if stop or signal or self.step >= self.total_steps:
                return signal
            with self.source.episode():
                self._take_step()
                self._end_step()

    def _take_step(self) -> None:
        started, self._skipped, updates = time.perf_counter(), 0, []
        counters = [optimizer.counters() for optimizer in self.optimizers.values()]
        self._snapshot = _Snapshot(deepcopy(self.position), self.algorithm_state(), counters)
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
        optimizer, updates, schedule = self.optimizers[role], self.position.updates, self.lifecycle.schedule
        factor = self.config.schedule_of(role).lr_factor(self.step - schedule.start, len(schedule))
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
        metrics, store = dict(self.position.unlogged or {}), self.lifecycle.store
        if self.step == self.total_steps or (self.config.eval_steps and self.step % self.config.eval_steps == 0):
            if any(self.world.all_gather(store.is_due(self.step))):  # an evaluation may take long
                self.lifecycle.save(None, wait=False)
            metrics |= self._evaluate()
        self.position.unlogged = None
        self.hooks.fire("on_step_end", metrics)
        every = self.config.save_steps if store.folder else 0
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
        if not self.step or (self.step == self.lifecycle.first_step and not self.resumed):
            kind = {"is_reward": "reward" in evaluation.metrics, "eval_data": self.lifecycle.eval_fingerprint}
            position.first = {"score": evaluation.score} | kind
        position.last = {"step": self.step, "score": evaluation.score}
        self.hooks.fire("on_evaluate", metrics, evaluation.samples)
        return metrics

    def undo_step(self) -> None:
        """Take back a step that was given up before its first update."""
        if snapshot := self._snapshot:
            self.position, self._snapshot = snapshot.position, None
            self.algorithm.load_state_dict(snapshot.algorithm)
            self.source.load_state_dict(self.position.draws)
            for optimizer, counters in zip(self.optimizers.values(), snapshot.counters, strict=True):
                optimizer.zero_grad()
                optimizer.set_counters(counters)

    def algorithm_state(self) -> dict[str, Any]:
        """A copy, as a checkpoint would give it back. Tensors and arrays become lists and numbers."""
        try:
            return json.loads(json.dumps(self.algorithm.state_dict(), default=lambda array: array.tolist()))
        except (AttributeError, TypeError, ValueError) as error:
            raise CoachError(f"the algorithm's state_dict must be JSON data: {error}") from error

    def finish(self) -> None:
        """After the last step, and again if the weights go back to an earlier one."""
        self.algorithm.finish()
