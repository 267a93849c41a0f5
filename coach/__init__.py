"""Post-training for language models."""

from typing import Any

from coach.errors import CoachError, exit_on_error

__all__ = ["CoachError", "Run", "exit_on_error", "train"]


def __getattr__(name: str) -> Any:
    """`train` imports torch and transformers, for which `coach --help` should not wait."""
    if name not in ("Run", "train"):
        raise AttributeError(f"module 'coach' has no attribute {name!r}")
    from coach.jobs import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return __all__
