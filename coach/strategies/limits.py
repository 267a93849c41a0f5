# MOVED coach.strategies.base
# ruff: noqa
import importlib
import sys

from coach.strategies.base import *

sys.modules[__name__] = importlib.import_module("coach.strategies.base")
