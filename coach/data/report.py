# MOVED coach.data.rows
# ruff: noqa
import importlib
import sys

from coach.data.rows import *

sys.modules[__name__] = importlib.import_module("coach.data.rows")
