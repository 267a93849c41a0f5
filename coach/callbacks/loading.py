"""From the names of callbacks to the callbacks."""

import inspect
from typing import Any

from coach.callbacks.base import Callback
from coach.callbacks.checkpoint import SaveCheckpoint
from coach.callbacks.early_stopping import EarlyStopping
from coach.callbacks.performance import PerformanceEvaluator
from coach.callbacks.weights_and_biases import WeightsAndBiases
from coach.config.training import CallbackConfig, class_name
from coach.errors import CoachError
from coach.plugins import is_plugin, load_plugin, users_code, with_arguments

BUILT_IN = {kind.__name__: kind for kind in (EarlyStopping, PerformanceEvaluator, SaveCheckpoint, WeightsAndBiases)}


def load_callbacks(config: CallbackConfig) -> list[Callback]:
    """Those that `config` names, each built with its arguments."""
    return [_built(spec, config.callback_args.get(class_name(spec), {})) for spec in config.callback]


def _built(spec: str, args: dict[str, Any]) -> Callback:
    if (kind := load_plugin(spec) if is_plugin(spec) else BUILT_IN.get(spec)) is None:
        raise CoachError(f"unknown callback {spec!r}: choose from {', '.join(BUILT_IN)}, or give file.py:Class")
    if not (inspect.isclass(kind) and issubclass(kind, Callback)):
        raise CoachError(f"{spec} must be a subclass of coach.callbacks.Callback")
    name = class_name(spec)
    build = with_arguments(kind, args, f"the callback {name}", f"callback_args.{name}")
    with users_code(f"the callback {name} cannot be built"):
        return build()
