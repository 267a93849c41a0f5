# MOVED coach.data.batching
# ruff: noqa
import importlib
import sys

from coach.data.batching import *

sys.modules[__name__] = importlib.import_module("coach.data.batching")
