"""What decides a run's memory: its models and settings, and the machine."""

import os
from dataclasses import dataclass, field
from typing import Literal

import torch

from coach.config.model import ModelConfig, check_quantized_strategy
from coach.config.rollouts import SamplingConfig
from coach.config.strategy import StrategyConfig
from coach.config.training import TrainConfig
from coach.errors import CoachError
from coach.strategies.host import host_bytes
from coach.strategies.precision import DTYPES, is_native

GIB = 2**30


@dataclass(frozen=True, kw_only=True)
class Job(ModelConfig, StrategyConfig):
    """A run. The settings that commands have too mean the same here."""

    trainer: Literal["sft", "rm", "dpo", "ppo", "grpo", "trpa", "agent"]
    reference: str | None = None
    needs_reference: bool = True
    """False for GRPO without a KL term."""
    critic: str | None = None
    critic_gradient_checkpointing: bool | None = None
    reward_models: list[str] = field(default_factory=list)
    micro_batch_tokens: int = TrainConfig.micro_batch_tokens
    cache_tokens: int = SamplingConfig.cache_tokens
    row_tokens: int = 1
    """The longest row, or pair. It goes through the model whole, whatever the budgets are."""
    update_tokens: int | None = None
    """The tokens of one update over all ranks. By default, enough for several micro-batches on each."""
    sampled_tokens: int | None = None
    """The tokens of one step's prompts and responses over all ranks. By default, enough to fill each cache."""
    prefix_copies: float = 0
    """For each token of a micro-batch, the tokens of a shared prefix whose keys a continuation keeps for backward."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "micro_batch_tokens", "cache_tokens", "row_tokens", "update_tokens", "sampled_tokens")
        if self.quantize:
            check_quantized_strategy(self.strategy)

    @property
    def samples(self) -> bool:
        """Whether the actor writes responses."""
        return self.trainer not in ("sft", "rm", "dpo")


@dataclass(frozen=True)
class Machine:
    """Where a job would run."""

    ranks: int
    ranks_on_host: int
    gpu_bytes: float | None
    """None without a GPU."""
    host_bytes: float | None
    """None where it is not known."""
    native: frozenset[str] = frozenset(DTYPES)
    """The precisions that the device has instructions for."""

    @classmethod
    def find(cls, ranks: int, gpu_gib: float | None = None) -> "Machine":
        """This machine with so many ranks, or some other with GPUs of `gpu_gib`."""
        if ranks < 1 or (gpu_gib is not None and not gpu_gib > 0):
            raise CoachError(f"ranks and gpu_gib must be above 0, not {ranks} and {gpu_gib}")
        if gpu_gib:
            return cls(ranks, 1, gpu_gib * GIB, None)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        gpu = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        launched = os.environ.get("LOCAL_WORLD_SIZE") if os.environ.get("WORLD_SIZE") == str(ranks) else None
        on_host = int(launched) if launched else min(ranks, torch.cuda.device_count()) if gpu else ranks
        native = frozenset(name for name, dtype in DTYPES.items() if is_native(dtype, device))
        return cls(ranks, on_host, gpu, host_bytes(), native)

    def precision(self, job: Job) -> str:
        """What `job.precision` means here."""
        if job.precision != "auto":
            return job.precision
        return "bf16" if "bf16" in self.native or job.strategy == "colossalai_gemini" else "fp32"
