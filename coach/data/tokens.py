# ruff: noqa
from coach.data.templates import TextTokenizer as Tokens  # RENAMED
