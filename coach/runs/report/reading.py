# MOVED coach.runs.report.summary
# ruff: noqa
import importlib
import sys

from coach.runs.report.summary import *

sys.modules[__name__] = importlib.import_module("coach.runs.report.summary")
