# MOVED coach.environments.base
# ruff: noqa
import importlib
import sys

from coach.environments.base import *

sys.modules[__name__] = importlib.import_module("coach.environments.base")
