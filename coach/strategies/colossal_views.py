# MOVED coach.strategies.colossal_compat
# ruff: noqa
import importlib
import sys

from coach.strategies.colossal_compat import *

sys.modules[__name__] = importlib.import_module("coach.strategies.colossal_compat")
