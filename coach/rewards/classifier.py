# MOVED coach.rewards.models
# ruff: noqa
import importlib
import sys

from coach.rewards.models import *

sys.modules[__name__] = importlib.import_module("coach.rewards.models")
