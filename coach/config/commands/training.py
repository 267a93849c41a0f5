"""The settings of the commands that train."""

from dataclasses import dataclass, field, replace
from typing import Self

from coach.config.agent import IPRConfig
from coach.config.base import names_of
from coach.config.data import DataConfig
from coach.config.grpo import GRPOConfig, TRPAConfig
from coach.config.model import ModelConfig, check_quantized_strategy
from coach.config.offline import DPOConfig, RewardModelConfig, SFTConfig
from coach.config.online import OnlineConfig
from coach.config.ppo import PPOConfig
from coach.config.rollouts import EnvironmentConfig, RewardConfig, WaitConfig
from coach.config.strategy import DryRunConfig, OptimizerConfig, StrategyConfig
from coach.config.training import CallbackConfig, TrainConfig
from coach.errors import CoachError


@dataclass(frozen=True, kw_only=True)
class InputConfig(DataConfig):
    """What a training command reads."""

    data: list[str]
    """Files, folders or hub names, each with an optional proportion, as in a.jsonl:0.25."""

    eval_data: list[str] = field(default_factory=list)
    """The same, for evaluation."""

    resume_from: str | None = None
    """A checkpoint or run folder to fork from, into a new output. A fork may change any setting, and makes
    a whole pass over new data."""


@dataclass(frozen=True, kw_only=True)
class TrainCommand(
    ModelConfig, InputConfig, TrainConfig, OptimizerConfig, StrategyConfig, CallbackConfig, DryRunConfig
):
    """A training command."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.quantize:
            check_quantized_strategy(self.strategy)


@dataclass(frozen=True, kw_only=True)
class SFTCommand(TrainCommand, SFTConfig):
    """Supervised fine-tuning."""


@dataclass(frozen=True, kw_only=True)
class RMCommand(TrainCommand, RewardModelConfig):
    """Training a reward model."""


@dataclass(frozen=True, kw_only=True)
class DPOCommand(TrainCommand, DPOConfig):
    """The reference and the learning rate."""

    reference: str | None = None
    """The model that the log-ratios are taken against. By default, the one that the policy starts as."""

    _full_lr = 5e-6

    lr: float | None = None
    """The learning rate at the schedule's peak. By default 5e-6, and ten times that under LoRA."""


@dataclass(frozen=True, kw_only=True)
class OnlineCommand(TrainCommand, RewardConfig, EnvironmentConfig, OnlineConfig):
    """The prompts and the reference."""

    data: list[str] = field(default_factory=list)
    """Prompts: files, folders or hub names, each with an optional proportion, as in a.jsonl:0.25."""

    reference: str | None = None
    """The model that the policy is kept close to. By default, the one that it starts as."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.data and not self.env:
            raise CoachError("give prompts with --data, or an environment with --env")
        if not self.env:
            self._refuse("without env", "env_args")
        elif self.env != "tools":
            idle = (
                "data",
                "eval_data",
                "eval_ratio",
                "max_rows",
                "columns",
                *names_of(RewardConfig, beyond=WaitConfig),
            )
            self._refuse(f"with the environment {self.env}, which has its own tasks and reward", *idle)
        self.check_use(env=bool(self.env), evaluates=bool(self.env or self.eval_data or self.eval_ratio))
        if not self.needs_reference:
            self._refuse("with a kl_coef of 0, with which none is loaded", "reference")


@dataclass(frozen=True, kw_only=True)
class PPOCommand(PPOConfig, OnlineCommand):
    """The critic and the pretraining loss."""

    critic: str | None = None
    """What the critic starts from. By default the reward model, if that has the actor's vocabulary, or the actor."""

    critic_lr: float | None = None
    """The critic's learning rate. By default lr, or without that lr's default for a model such as the critic."""

    critic_weight_decay: float | None = None
    """The critic's weight decay. By default, weight_decay."""

    critic_gradient_checkpointing: bool | None = None
    """Whether the critic computes its activations again in the backward pass. By default, as the actor does."""

    ptx_data: list[str] = field(default_factory=list)
    """Supervised rows or plain text, whose cross-entropy is added to the policy loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "critic_lr", "critic_weight_decay")
        if not self.ptx_data:
            self._refuse("without ptx_data", "ptx_coef")

    def for_critic(self) -> Self:
        """These settings with the critic's own in place of the actor's."""
        own = {name: getattr(self, f"critic_{name}") for name in ("lr", "weight_decay", "gradient_checkpointing")}
        return replace(self, **{name: value for name, value in own.items() if value is not None})


@dataclass(frozen=True, kw_only=True)
class GRPOCommand(GRPOConfig, OnlineCommand):
    """The learning rate."""

    _full_lr = 1e-5

    lr: float | None = None
    """The learning rate at the schedule's peak. By default 1e-5, and ten times that under LoRA."""


@dataclass(frozen=True, kw_only=True)
class TRPACommand(TRPAConfig, OnlineCommand):
    """The learning rate."""

    _full_lr = 1e-5

    lr: float | None = None
    """The learning rate at the schedule's peak. By default 1e-5, and ten times that under LoRA."""


@dataclass(frozen=True, kw_only=True)
class AgentCommand(IPRConfig, EnvironmentConfig, StrategyConfig, CallbackConfig, DryRunConfig):
    """The expert."""

    data: list[str] = field(default_factory=list)
    """Files or folders of expert trajectories, in IPR's format. By default the environment's own expert plays its
    train tasks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.env:
            raise CoachError("an agent needs --env: sql, shop, textworld, or file.py:Class")
        if self.env == "tools":
            raise CoachError("the environment tools takes its outcome from --reward, which this command lacks")
