# MOVED coach.models.fusions
# ruff: noqa
import importlib
import sys

from coach.models.fusions import *

sys.modules[__name__] = importlib.import_module("coach.models.fusions")
