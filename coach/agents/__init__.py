"""Training agents with iterative step-level process refinement (IPR)."""

from typing import TYPE_CHECKING, Any

from coach.agents.config import IPRConfig

if TYPE_CHECKING:
    from coach.agents.pipeline import IPRPipeline

__all__ = ["IPRConfig", "IPRPipeline"]


def __getattr__(name: str) -> Any:
    """The pipeline imports transformers, for which `coach agent --help` should not wait."""
    if name != "IPRPipeline":
        raise AttributeError(f"module 'coach.agents' has no attribute {name!r}")
    from coach.agents.pipeline import IPRPipeline

    return IPRPipeline
