# MOVED coach.models.tokenizer_files
# ruff: noqa
import importlib
import sys

from coach.models.tokenizer_files import *

sys.modules[__name__] = importlib.import_module("coach.models.tokenizer_files")
