# MOVED coach.rewards.timeouts
# ruff: noqa
import importlib
import sys

from coach.rewards.timeouts import *

sys.modules[__name__] = importlib.import_module("coach.rewards.timeouts")
