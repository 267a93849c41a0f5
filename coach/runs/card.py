# MOVED coach.runs.exports
# ruff: noqa
import importlib
import sys

from coach.runs.exports import *

sys.modules[__name__] = importlib.import_module("coach.runs.exports")
