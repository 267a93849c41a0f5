"""The memory that a run needs, worked out before any weight is loaded."""

from pathlib import Path
from typing import Any

from coach.agents.config import AgentCommand
from coach.algorithms import Algorithm
from coach.algorithms.dpo import DPO
from coach.config.base import suggestion
from coach.config.model import loading_pretrain
from coach.errors import CoachError
from coach.jobs.dry_run import RunPlan
from coach.jobs.settings import command_settings, load_algorithm
from coach.plugins import is_plugin
from coach.rewards.reward_set import RULES
from coach.trainers.estimate import MemoryEstimate
from coach.trainers.memory import Lengths, Machine

__all__ = ["MemoryEstimate", "estimate_memory"]


def estimate_memory(
    trainer: str | type[Algorithm[Any]],
    pretrain: str | Path,
    *,
    ranks: int = 1,
    gpu_gib: float | None = None,
    **settings: Any,
) -> MemoryEstimate:
    """What each of `ranks` needs to train `pretrain`, on this machine or on GPUs of `gpu_gib`. No weights are read.

    `trainer` is a command's name or an algorithm. The keywords are that command's settings, and `row_tokens`,
    `update_tokens`, `sampled_tokens` and `prefix_copies`, which a command takes from its data. What they leave
    automatic is chosen as in a run, and is in the result's `choices`.
    """
    lengths = Lengths(**{name: settings.pop(name) for name in Lengths.__dataclass_fields__ if name in settings})
    algorithm_class: Any = DPO if trainer == "agent" else load_algorithm(trainer)
    settings_class: Any = AgentCommand if trainer == "agent" else command_settings(algorithm_class)
    if unknown := settings.keys() - (known := settings_class.__dataclass_fields__).keys():
        raise CoachError(f"unknown setting {min(unknown)!r}{suggestion(min(unknown), known)}")
    unread = {"env": "unread"} if trainer == "agent" else {} if "env" in settings else {"data": ["unread"]}
    algorithm = algorithm_class(config := settings_class(**unread | settings, pretrain=str(pretrain)))
    reward_models = [spec for spec in settings.get("reward", ()) if spec not in RULES and not is_plugin(spec)]
    plan = RunPlan(algorithm, config, trainer == "agent" or algorithm.rows == "prompts", reward_models, lengths)
    with loading_pretrain(config):
        return plan.estimate(Machine.find(ranks, gpu_gib))
