# MOVED coach.runs.files
# ruff: noqa
import importlib
import sys

from coach.runs.files import *

sys.modules[__name__] = importlib.import_module("coach.runs.files")
