"""From files and lists to groups of tokens."""

from coach.config.data import DataConfig
from coach.data.dataset import load_groups, load_prompts
from coach.data.encoder import Encoder
from coach.data.groups import Continuation, Group, Tokens
from coach.data.inputs import sources
from coach.data.rows import Prompt, Rows

__all__ = [
    "Continuation",
    "DataConfig",
    "Encoder",
    "Group",
    "Prompt",
    "Rows",
    "Tokens",
    "load_groups",
    "load_prompts",
    "sources",
]
