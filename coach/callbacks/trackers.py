"""Logging to Weights & Biases, and to MLflow."""

import atexit
import inspect
import json
import os
import re
import sys
import time
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from coach.callbacks.base import Callback, PipelineView, TrainerView
from coach.errors import CoachError
from coach.plugins import redacted
from coach.runs.settings import private_labels, shareable

MAX_SAMPLES = 200

# By default W&B also uploads the command line, the script's path, the git remote and what the terminal shows.
_NOTHING_LOCAL = {"x_disable_meta": True, "x_save_requirements": False, "disable_git": True, "console": "off"}


class WeightsAndBiases(Callback):
    """Logs harmless settings, metrics and evaluation samples from rank 0. The keywords are those of `wandb.init`.

    A resumed run goes on in the same W&B run, and a fork gets a new one. An agent pipeline is one run, with each
    training under round-K/ and the rounds' results under rounds/.
    """

    def __init__(self, **options: Any) -> None:
        try:
            import wandb
        except ImportError as error:
            raise CoachError(
                "WeightsAndBiases needs `pip install wandb`, which is coach's extra of that name"
            ) from error
        if unknown := options.keys() - inspect.signature(wandb.init).parameters.keys():
            raise CoachError(f"WeightsAndBiases takes the arguments of wandb.init, which has no {min(unknown)}")
        self._wandb, self._options = wandb, options
        self._id: str | None = None
        self._run: Any = None

    def on_pipeline_start(self) -> None:
        assert self.pipeline is not None
        self._start(self.pipeline)
        self._plot("rounds/", against="round")

    def on_fit_start(self) -> None:
        if not self.pipeline:
            self._id = self._id if self.trainer.resumed else None
            self._start(self.trainer)
        self._prefix = f"round-{self.pipeline.round}/" if self.pipeline else ""
        self._plot(self._prefix, against="step")

    def on_step_end(self, metrics: dict[str, float]) -> None:
        self._log(self._prefix, {name: value for name, value in metrics.items() if not name.startswith("eval_")})

    def on_evaluate(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        row: dict[str, Any] = {"step": self.trainer.step, **metrics}
        if samples and self._run:
            text = partial(_text, labels=self._labels)
            rows = [
                [text(sample["prompt"]), text(sample["response"]), sample["reward"]] for sample in samples[:MAX_SAMPLES]
            ]
            row["samples"] = self._wandb.Table(columns=["prompt", "response", "reward"], data=rows)
        self._log(self._prefix, row)

    def on_round_end(self, metrics: dict[str, Any]) -> None:
        self._log("rounds/", metrics)

    def on_fit_end(self) -> None:
        if not self.pipeline:
            self._finish()

    def on_pipeline_end(self) -> None:
        self._finish()

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state["id"]

    def _start(self, run: TrainerView | PipelineView) -> None:
        if run.strategy.rank:
            return
        output = run.config.output
        defaults = {"project": "coach", "name": output and Path(output).name, "dir": output}
        options = _unless_in_environment(defaults)
        options |= {"reinit": "create_new", "allow_val_change": True}
        options |= self._options | ({"id": self._id, "resume": "allow"} if self._id else {})
        settings = _settings_of(run)
        options["config"] = shareable(settings) | self._options.get("config", {})
        self._labels = private_labels(settings)
        user_settings = self._options.get("settings") or {}
        user_settings = (
            user_settings if isinstance(user_settings, dict) else user_settings.model_dump(exclude_unset=True)
        )
        options["settings"] = _unless_in_environment(_NOTHING_LOCAL) | user_settings
        try:
            self._run = self._wandb.init(**options)
        except (self._wandb.Error, ValueError) as error:
            raise CoachError(
                f"Weights & Biases did not start: {redacted(str(error))}. With mode offline it needs no account"
            ) from error
        self._id = self._run.id

    def _plot(self, prefix: str, against: str) -> None:
        # A resume repeats the steps since its checkpoint. W&B would drop them on its built-in axis, so define another.
        if self._run:
            self._run.define_metric(prefix + against)
            self._run.define_metric(f"{prefix}*", step_metric=prefix + against)

    def _log(self, prefix: str, row: dict[str, Any]) -> None:
        if self._run:
            self._run.log({prefix + name: value for name, value in row.items()})

    def _finish(self) -> None:
        if self._run:
            self._run.finish()
            self._run = None


class MLflow(Callback):
    """Logs harmless settings and metrics from rank 0. By default the store is that of MLFLOW_TRACKING_URI.

    A resumed run goes on in the same MLflow run, and a fork gets a new one. So does each training of an agent pipeline.
    """

    def __init__(
        self, tracking_uri: str | None = None, experiment: str | None = None, run_name: str | None = None
    ) -> None:
        if find_spec("mlflow") is None:
            raise CoachError("MLflow needs `pip install mlflow`, which is coach's extra of that name")
        self._uri, self._name = tracking_uri, run_name
        self._experiment = experiment or os.environ.get("MLFLOW_EXPERIMENT_NAME", "coach")
        self._id: str | None = None
        self._client: Any = None

    def on_fit_start(self) -> None:
        if self.trainer.strategy.rank:
            return
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient, MlflowException, entities

        self._stopped, self._entities, output = False, entities, self.trainer.config.output
        atexit.register(self._end, "FAILED")  # after some errors no hook is called
        try:
            self._client = client = MlflowClient(self._uri)
            if self._id and self.trainer.resumed:
                client.update_run(self._id, "RUNNING")
                return
            found = client.get_experiment_by_name(self._experiment)
            experiment = found.experiment_id if found else client.create_experiment(self._experiment)
            name = self._name or (f"round-{self.pipeline.round}" if self.pipeline else output and Path(output).name)
            self._id = client.create_run(experiment, run_name=name).info.run_id
            settings = shareable(_settings_of(self.trainer))
            client.log_batch(self._id, params=[entities.Param(key, str(value)) for key, value in settings.items()])
        except MlflowException as error:
            raise CoachError(f"MLflow did not start: {redacted(str(error))}") from error

    def on_step_end(self, metrics: dict[str, float]) -> None:
        self._log({name: value for name, value in metrics.items() if name != "step" and not name.startswith("eval_")})

    def on_evaluate(self, metrics: dict[str, float], samples: list[dict[str, Any]]) -> None:
        self._log(metrics)

    def on_stop(self) -> None:
        self._end("FAILED" if isinstance(sys.exception(), Exception) else "KILLED")

    def on_fit_end(self) -> None:
        self._end("FINISHED")

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state["id"]

    def _log(self, metrics: dict[str, float]) -> None:
        if self._client:
            now, step = round(time.time() * 1000), self.trainer.step
            numbers = {
                re.sub(r"[^\w./ -]", "_", name): one for name, one in metrics.items() if isinstance(one, int | float)
            }
            self._client.log_batch(self._id, [self._entities.Metric(*item, now, step) for item in numbers.items()])

    def _end(self, status: str) -> None:
        atexit.unregister(self._end)
        if self._client and self._id and not self._stopped:
            self._stopped = True
            self._client.set_terminated(self._id, status)


def _settings_of(run: TrainerView | PipelineView) -> dict[str, Any]:
    resolved = {"strategy": run.strategy.name, "precision": run.strategy.precision, "seed": run.strategy.seed}
    return {field.name: getattr(run.config, field.name) for field in fields(run.config)} | resolved


def _text(content: Any, labels: dict[str, str]) -> str:
    content = redacted(content, labels)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False, default=str)


def _unless_in_environment(defaults: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if f"WANDB_{name.upper()}" not in os.environ}
