# MOVED coach.models.export
# ruff: noqa
import importlib
import sys

from coach.models.export import *

sys.modules[__name__] = importlib.import_module("coach.models.export")
