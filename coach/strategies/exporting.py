# MOVED coach.strategies.model_files
# ruff: noqa
import importlib
import sys

from coach.strategies.model_files import *

sys.modules[__name__] = importlib.import_module("coach.strategies.model_files")
