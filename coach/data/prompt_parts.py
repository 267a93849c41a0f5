# MOVED coach.data.columns
# ruff: noqa
import importlib
import sys

from coach.data.columns import *

sys.modules[__name__] = importlib.import_module("coach.data.columns")
