"""All that is needed to write an algorithm. The built-in ones, a file each, import nothing else of coach."""

from coach.algorithms.base import Algorithm, Frozen, Objective, OnlineAlgorithm, Term, Trained, cross_entropy
from coach.config.data import SupervisedDataConfig
from coach.config.rollouts import SamplingConfig
from coach.config.training import GroupConfig, OnlineConfig, Schedule, TrainConfig
from coach.data import Continuation, Group
from coach.errors import CoachError
from coach.experience import Batch, Experience, Rollout, Sample, by_prompt
from coach.losses import PAIR_METRICS, clipped_loss, kl_estimate, pair_metrics, ratios, sigmoid_loss
from coach.plugins import load_function, users_code

__all__ = [
    "PAIR_METRICS",
    "Algorithm",
    "Batch",
    "CoachError",
    "Continuation",
    "Experience",
    "Frozen",
    "Group",
    "GroupConfig",
    "Objective",
    "OnlineAlgorithm",
    "OnlineConfig",
    "Rollout",
    "Sample",
    "SamplingConfig",
    "Schedule",
    "SupervisedDataConfig",
    "Term",
    "TrainConfig",
    "Trained",
    "by_prompt",
    "clipped_loss",
    "cross_entropy",
    "kl_estimate",
    "load_function",
    "pair_metrics",
    "ratios",
    "sigmoid_loss",
    "users_code",
]
