# MOVED coach.models.origin
# ruff: noqa
import importlib
import sys

from coach.models.origin import *

sys.modules[__name__] = importlib.import_module("coach.models.origin")
