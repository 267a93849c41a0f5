# MOVED coach.data.groups
# ruff: noqa
import importlib
import sys

from coach.data.groups import *

sys.modules[__name__] = importlib.import_module("coach.data.groups")
