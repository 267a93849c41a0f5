# MOVED coach.data.inputs
# ruff: noqa
import importlib
import sys

from coach.data.inputs import *

sys.modules[__name__] = importlib.import_module("coach.data.inputs")
