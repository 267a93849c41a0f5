# MOVED coach.rewards.reward_set
# ruff: noqa
import importlib
import sys

from coach.rewards.reward_set import *

sys.modules[__name__] = importlib.import_module("coach.rewards.reward_set")
