"""Where the weights live. Nothing outside this package knows of ColossalAI, FSDP or torch.distributed."""

from coach.config.strategy import OptimizerConfig, StrategyConfig
from coach.strategies.adam import HybridAdam, make_optimizer
from coach.strategies.base import ColossalAIStrategy, DDPStrategy, FSDPStrategy, NaiveStrategy, Strategy, make_strategy

__all__ = [
    "ColossalAIStrategy",
    "DDPStrategy",
    "FSDPStrategy",
    "HybridAdam",
    "NaiveStrategy",
    "OptimizerConfig",
    "Strategy",
    "StrategyConfig",
    "make_optimizer",
    "make_strategy",
]
