# MOVED coach.models.adapter
# ruff: noqa
import importlib
import sys

from coach.models.adapter import *

sys.modules[__name__] = importlib.import_module("coach.models.adapter")
