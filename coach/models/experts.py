# MOVED coach.models.scorer
# ruff: noqa
import importlib
import sys

from coach.models.scorer import *

sys.modules[__name__] = importlib.import_module("coach.models.scorer")
