# MOVED coach.data.cells
# ruff: noqa
import importlib
import sys

from coach.data.cells import *

sys.modules[__name__] = importlib.import_module("coach.data.cells")
