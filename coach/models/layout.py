# MOVED coach.models.packing
# ruff: noqa
import importlib
import sys

from coach.models.packing import *

sys.modules[__name__] = importlib.import_module("coach.models.packing")
