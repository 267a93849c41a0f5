"""Hooks into a run, and the callbacks that ship."""

from coach.callbacks.base import Callback
from coach.callbacks.optional import EarlyStopping, PerformanceEvaluator, SaveCheckpoint
from coach.callbacks.weights_and_biases import WeightsAndBiases

__all__ = ["Callback", "EarlyStopping", "PerformanceEvaluator", "SaveCheckpoint", "WeightsAndBiases"]
