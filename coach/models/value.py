# MOVED coach.models.roles
# ruff: noqa
import importlib
import sys

from coach.models.roles import *

sys.modules[__name__] = importlib.import_module("coach.models.roles")
