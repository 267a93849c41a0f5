# MOVED coach.data.encoder
# ruff: noqa
import importlib
import sys

from coach.data.encoder import *

sys.modules[__name__] = importlib.import_module("coach.data.encoder")
