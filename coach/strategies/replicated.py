# MOVED coach.strategies.torch_engines
# ruff: noqa
import importlib
import sys

from coach.strategies.torch_engines import *

sys.modules[__name__] = importlib.import_module("coach.strategies.torch_engines")
