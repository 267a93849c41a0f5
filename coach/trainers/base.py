"""The one loop. An algorithm says how to collect, learn and evaluate; the rest happens here and in `Lifecycle`."""

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from coach.callbacks import Callback
from coach.callbacks.dispatch import Callbacks
from coach.callbacks.logs import JsonLogs, TensorBoard
from coach.callbacks.progress import ProgressBar
from coach.config.base import shared_values
from coach.config.strategy import naming_savings
from coach.config.training import check_eval_steps
from coach.data import Encoder, Rows
from coach.errors import CoachError
from coach.strategies import signals
from coach.strategies.prepared import unwrap
from coach.trainers import messages
from coach.trainers.lifecycle import C, Lifecycle
from coach.trainers.objective import Objective, run_objectives
from coach.trainers.records import Evaluation, Plan
from coach.trainers.schedule import lr_factor, scaled_rates
from coach.trainers.store import RunStore

MAX_FAILURES = 5
"""The run stops after this many non-finite gradients in a row."""


class Trainer(Lifecycle[C]):
    """Trains the (model, optimizer) pairs in `learners`, of which the first is the one that is exported."""

    _skipped: int

    # What an algorithm supplies.

    def _collect(self, timesteps_pending: int) -> None:
        """Make one timestep's experience. `timesteps_pending` are those made since the last step."""

    def _learn(self) -> dict[str, float]:
        """Take a step, move `_position.draws` on, and give the step's metrics."""
        raise NotImplementedError

    def _has_signal(self) -> bool:
        """Whether the step in progress has anything to learn from. Without that, a gradient is rounding alone."""
        return True

    def _evaluate(self) -> Evaluation | None:
        """Evaluate, if there is data for it."""
        return None

    def _has_evaluation(self, data: Mapping[str, Any]) -> bool:
        """Whether `_evaluate` has something to work on."""
        return "eval_data" in data

    # What an algorithm uses.

    def _check_kinds(self, *needs: tuple[Any, type]) -> None:
        """Refuse a model or a config of another class than the one beside it."""
        for given, kind in needs:
            if not isinstance(own := unwrap(given), kind):
                raise CoachError(f"{type(self).__name__} was given a {type(own).__name__} as its {kind.__name__}")

    def _check_for_signal(self) -> None:
        """Give up here on all ranks if one has a signal. Only for moments at which the step has changed no weight."""
        self._world.each(signals.check)

    def _update(self, role: str, *objectives: Objective) -> dict[str, float]:
        """One optimizer step of the model `role`. Gives the objectives' terms, `loss`, `grad_norm` and `lr`."""
        optimizer = self.optimizers[role]
        metrics = run_objectives(self.models[role], objectives, self._world, self.config.micro_batch_tokens, optimizer)
        factor = lr_factor(self._schedule(role), self.step - self._span.start, len(self._span))
        mid_step, self._mid_step = self._mid_step, True
        with scaled_rates(optimizer, factor) as lr:
            norm = optimizer.step(max_grad_norm=self.config.max_grad_norm, loss=metrics["loss"])
        if not math.isfinite(norm):
            self._mid_step, self._skipped = mid_step, self._skipped + 1
        if not math.isfinite(norm) or (norm and factor and self._has_signal()):
            kind = role if math.isfinite(norm) else "skipped"
            self._position.updates[kind] = self._position.updates.get(kind, 0) + 1
        if optimizer.failures >= MAX_FAILURES:
            raise CoachError(
                f"the {role}'s gradient was not finite {MAX_FAILURES} times in a row, up to step {self.step + 1}. "
                + messages.not_finite_advice(self.strategy.precision)
            )
        if optimizer.failures:
            self._world.warn(f"step {self.step + 1}: the {role}'s gradient is not finite, so it is not updated")
        return metrics | {"grad_norm": norm, "lr": lr}

    def _fit(
        self, plan: Plan, given: Mapping[str, Rows[Any] | None], resume_from: str | Path | None, **resolved: Any
    ) -> None:
        """Run `plan` on the `given` data. `resolved` are settings whose values came from outside the config."""
        data = {name: rows for name, rows in given.items() if rows is not None}
        check_eval_steps(self.config, evaluates=self._has_evaluation(data))
        if hasattr(self.tokenizer, "decode"):
            self._prepare_export(chat=any(rows.report.conversations for rows in data.values()))
        self._store = RunStore(self.config, self._world, self.optimizers, self._export_tokenizer)
        self._progress = ProgressBar()
        self._hooks = Callbacks([*self.callbacks, *self._standard_callbacks()], self._world, trainer=self)
        settings = shared_values(self.config, type(self.config)) | resolved
        settings |= {"seed": self.strategy.seed, "strategy": self.strategy.name, "precision": self.strategy.precision}
        plan, signalled = replace(plan, in_epochs=plan.in_epochs and not self.config.max_steps), None
        try:
            with self._world.naming_lost_ranks(), naming_savings(self.config):
                earlier = self._store.find(resume_from)
                start = self._open(earlier, plan, settings, data)
                self._begin(earlier, start, plan, data)
                if start.finished:
                    self._restore_results(earlier)
                    return
                with signals.deferred(), self._world.rescuing(self._rescue):
                    signalled = self._run(plan, evaluate_first=not earlier.own or not self.step)
                    untrained = None if signalled else self._untrained()
                    signalled = self._end(signalled, export=not untrained)
        finally:
            self._progress.close()
            self._store.close()
        if signalled:
            raise signals.ending(signalled)
        if untrained:
            raise CoachError(untrained)

    # The loop.

    def _run(self, plan: Plan, evaluate_first: bool) -> int | None:
        self._hooks.fire("on_fit_start")
        try:
            if not (signalled := self._run_steps(plan, evaluate_first)):
                self._finish()
        except signals.Interrupted as interruption:  # raised on all ranks, in work that a resume does again
            signalled = interruption.args[0]
            self._take_back_step()
        return signalled

    def _run_steps(self, plan: Plan, evaluate_first: bool) -> int | None:
        """Go on to the plan's end, a wish to stop, or a signal, whose number it gives."""
        self._meet()
        if self._position.unlogged:
            self._end_step()
        elif evaluate_first:
            self._run_evaluation()
        timesteps = range(self._position.timestep, plan.end(self._position))
        for timestep in timesteps:
            episode, pending = timestep // plan.per_episode, timestep - self._position.timestep
            stop, signalled = self._meet()
            if signalled or (stop and not pending):
                return signalled
            if timestep % plan.per_episode == 0 or timestep == timesteps[0]:
                self._hooks.fire("on_episode_start", episode)
            if not pending:
                self._started, self._skipped = time.perf_counter(), 0
            self._collect(pending)
            if pending + 1 == plan.per_step or timestep == timesteps[-1]:
                self._take_step(timestep)
                self._end_step()
            if (timestep + 1) % plan.per_episode == 0:
                self._hooks.fire("on_episode_end", episode)
        return self._meet().signal

    def _take_step(self, timestep: int) -> None:
        self._note_step_start()
        metrics = {"step": self.step + 1, **self._learn(), "skipped_updates": self._skipped}
        if (scale := next(iter(self.optimizers.values())).scale).adapts:
            metrics["loss_scale"] = scale.value
        self._position.step, self._position.timestep = self.step + 1, timestep + 1
        self._position.unlogged = metrics | {"step_seconds": time.perf_counter() - self._started}
        self._settled, self._mid_step = None, False

    def _end_step(self) -> None:
        metrics = dict(self._position.unlogged or {})
        if self.step == self.total_steps or (self.config.eval_steps and self.step % self.config.eval_steps == 0):
            if any(self._world.all_gather(self._store.is_due(self.step))):  # an evaluation may take long
                self._save(None)
            metrics |= self._run_evaluation()
        self._position.unlogged = None
        self._hooks.fire("on_step_end", metrics)
        every = self.config.save_steps if self._store.folder else 0
        if every and (self.step % every == 0 or self._position.best.get("step") == self.step):
            self.request_checkpoint()

    def _run_evaluation(self) -> dict[str, float]:
        started = time.perf_counter()
        if (evaluation := self._evaluate()) is None:
            return {}
        metrics = {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        metrics["eval_seconds"] = time.perf_counter() - started
        if self._position.unlogged and evaluation.score > self._position.best.get("score", -math.inf):
            self._position.best = {"step": self.step, "score": evaluation.score}
        if not self.step or (self.step == self._first_step and not self.resumed):
            kind = {"is_reward": "reward" in evaluation.metrics, "eval_data": self._eval_fingerprint}
            self._position.first = {"score": evaluation.score} | kind
        self._position.last = {"step": self.step, "score": evaluation.score}
        self._hooks.fire("on_evaluate", metrics, evaluation.samples)
        return metrics

    def _prepare_export(self, chat: bool) -> None:
        """An exported model carries the template and the stop tokens that it was trained with."""
        encoder = Encoder(self.tokenizer, self.config)
        self._export_tokenizer = encoder.export_tokenizer(chat=chat)
        if chat and "actor" in self.models:
            self.models["actor"].add_stop_ids(encoder.stop_ids)

    def _standard_callbacks(self) -> list[Callback]:
        if self._world.rank:
            return []
        logs = [kind(Path(self.config.output)) for kind in (JsonLogs, TensorBoard)] if self.config.output else []
        return [*logs, self._progress] if self.config.progress else list(logs)
