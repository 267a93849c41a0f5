# MOVED coach.strategies.prepared
# ruff: noqa
import importlib
import sys

from coach.strategies.prepared import *

sys.modules[__name__] = importlib.import_module("coach.strategies.prepared")
