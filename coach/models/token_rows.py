# MOVED coach.models.lora_layers
# ruff: noqa
import importlib
import sys

from coach.models.lora_layers import *

sys.modules[__name__] = importlib.import_module("coach.models.lora_layers")
