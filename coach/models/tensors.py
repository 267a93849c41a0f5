# MOVED coach.models.quantize
# ruff: noqa
import importlib
import sys

from coach.models.quantize import *

sys.modules[__name__] = importlib.import_module("coach.models.quantize")
