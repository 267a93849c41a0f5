# MOVED coach.models.lora
# ruff: noqa
import importlib
import sys

from coach.models.lora import *

sys.modules[__name__] = importlib.import_module("coach.models.lora")
