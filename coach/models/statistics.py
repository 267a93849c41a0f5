# MOVED coach.models.score_heads
# ruff: noqa
import importlib
import sys

from coach.models.score_heads import *

sys.modules[__name__] = importlib.import_module("coach.models.score_heads")
