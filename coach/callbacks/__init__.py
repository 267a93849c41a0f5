"""Hooks into a run, and the callbacks that ship."""

from coach.callbacks.base import Callback
from coach.callbacks.optional import EarlyStopping, PerformanceEvaluator, SaveCheckpoint
from coach.callbacks.trackers import MLflow, WeightsAndBiases

__all__ = ["Callback", "EarlyStopping", "MLflow", "PerformanceEvaluator", "SaveCheckpoint", "WeightsAndBiases"]
