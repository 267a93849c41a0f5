"""Actors, critics and reward models over transformers models."""

from coach.models.entries import (
    BLOOMRM,
    GPTRM,
    OPTRM,
    BLOOMActor,
    BLOOMCritic,
    GPTActor,
    GPTCritic,
    LlamaActor,
    LlamaCritic,
    LlamaRM,
    OPTActor,
    OPTCritic,
    RoBERTaActor,
    RoBERTaCritic,
    RoBERTaRM,
)
from coach.models.families import small_config
from coach.models.loading import load_tokenizer
from coach.models.roles import Actor, Critic, RewardModel

__all__ = [
    "BLOOMRM",
    "GPTRM",
    "OPTRM",
    "Actor",
    "BLOOMActor",
    "BLOOMCritic",
    "Critic",
    "GPTActor",
    "GPTCritic",
    "LlamaActor",
    "LlamaCritic",
    "LlamaRM",
    "OPTActor",
    "OPTCritic",
    "RewardModel",
    "RoBERTaActor",
    "RoBERTaCritic",
    "RoBERTaRM",
    "load_tokenizer",
    "small_config",
]
