"""Reward models, classifiers, functions and rules behind one call."""

from coach.rewards.base import Reward
from coach.rewards.puzzles import write_knights_and_knaves
from coach.rewards.reward_set import load_reward

__all__ = ["Reward", "load_reward", "write_knights_and_knaves"]
