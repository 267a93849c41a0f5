# MOVED coach.data.dataset
# ruff: noqa
import importlib
import sys

from coach.data.dataset import *

sys.modules[__name__] = importlib.import_module("coach.data.dataset")
