# MOVED coach.models.forwards
# ruff: noqa
import importlib
import sys

from coach.models.forwards import *

sys.modules[__name__] = importlib.import_module("coach.models.forwards")
