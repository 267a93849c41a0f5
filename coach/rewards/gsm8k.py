# MOVED coach.rewards.rules
# ruff: noqa
import importlib
import sys

from coach.rewards.rules import *

sys.modules[__name__] = importlib.import_module("coach.rewards.rules")
