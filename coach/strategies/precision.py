# MOVED coach.strategies.hardware
# ruff: noqa
import importlib
import sys

from coach.strategies.hardware import *

sys.modules[__name__] = importlib.import_module("coach.strategies.hardware")
