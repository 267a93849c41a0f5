"""Post-training for language models."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from coach.errors import CoachError, exit_on_error

if sys.platform == "win32":  # every module comes through here, before it can fail to import `fcntl` or `resource`
    with exit_on_error() if Path(sys.argv[0]).stem in ("coach", "-m") else nullcontext():
        raise CoachError(
            "coach runs on Linux and macOS. On Windows, run `wsl --install`, and install coach inside WSL, which can "
            "use the GPU too"
        )

__all__ = ["CoachError", "Run", "exit_on_error", "train"]


def __getattr__(name: str) -> Any:
    """`train` imports torch and transformers, for which `coach --help` should not wait."""
    if name not in ("Run", "train"):
        raise AttributeError(f"module 'coach' has no attribute {name!r}")
    from coach.jobs import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
