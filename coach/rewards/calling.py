# MOVED coach.rewards.base
# ruff: noqa
import importlib
import sys

from coach.rewards.base import *

sys.modules[__name__] = importlib.import_module("coach.rewards.base")
