"""The trainers and their settings, and what measures, samples and exports the models that they train."""

from coach.algorithms.dpo import DPOConfig
from coach.algorithms.grpo import GRPOConfig
from coach.algorithms.ppo import PPOConfig
from coach.algorithms.reward import RewardModelConfig
from coach.algorithms.sft import SFTConfig
from coach.algorithms.trpa import TRPAConfig
from coach.rollouts.responders import generate
from coach.trainers.classes import DPOTrainer, GRPOTrainer, PPOTrainer, RewardModelTrainer, SFTTrainer, TRPATrainer
from coach.trainers.evaluation import evaluate_loss, evaluate_pairs, evaluate_reward, evaluate_similarity
from coach.trainers.export import export_model

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "PPOConfig",
    "PPOTrainer",
    "RewardModelConfig",
    "RewardModelTrainer",
    "SFTConfig",
    "SFTTrainer",
    "TRPAConfig",
    "TRPATrainer",
    "evaluate_loss",
    "evaluate_pairs",
    "evaluate_reward",
    "evaluate_similarity",
    "export_model",
    "generate",
]
