"""The settings of the IPR pipeline, and those of its stages that follow from them."""

from dataclasses import dataclass, field, replace
from typing import Literal, Self

from coach.algorithms.dpo import DPOConfig
from coach.config.model import ModelConfig
from coach.config.rollouts import TRUNCATION, EnvironmentConfig, EpisodeConfig
from coach.config.strategy import DryRunConfig, OptimizerConfig, StrategyConfig, default_lr
from coach.config.training import MAX_BATCH_SIZE, MAX_EPOCHS, CallbackConfig, Schedule
from coach.errors import CoachError

_SFT_LR, _MAX_ROUNDS = 2e-5, 1000
_SFT = ("sft_batch_size", "sft_lr_schedule", "sft_warmup_ratio", "sft_eval_epochs")
_STEP_PAIRS = ("step_threshold", "length_rule", "num_samples", "do_sample", "temperature", *TRUNCATION)


@dataclass(frozen=True, kw_only=True)
class IPRConfig(DPOConfig, EpisodeConfig, ModelConfig, OptimizerConfig):
    """IPR. Training settings without sft_ are those of a round, and sampling settings those of the rollouts."""

    sft_epochs: float = 3
    """Passes over the expert trajectories. With 0, pretrain is the SFT model."""

    sft_lr: float | None = None
    """SFT's learning rate at the schedule's peak. By default 2e-5, and ten times that under LoRA."""

    sft_batch_size: int = 48
    """Trajectories in a step of SFT."""

    sft_lr_schedule: Schedule = "cosine"
    """How SFT's learning rate goes on after the warm-up."""

    sft_warmup_ratio: float = 0.03
    """SFT's warm-up as a share of its steps."""

    sft_eval_epochs: float | None = None
    """Play the validation tasks every so many epochs of SFT and at its end, and keep the best of those models. By
    default the last model is kept."""

    rounds: int = 4
    """Rounds of exploring and learning after SFT. A run may be given more later."""

    explore_trajectories: int | None = None
    """Explore only so many expert trajectories in a round, and others in the next. By default, all."""

    num_samples: int = 5
    """Rollouts by the SFT model whose mean outcome is an action's step reward."""

    pairs: Literal["all", "outcome"] = "all"
    """all has outcome pairs and step pairs. outcome alone is ETO."""

    winner: Literal["either", "expert"] = "either"
    """Who may be the chosen side of a pair."""

    traj_threshold: float = 0.01
    """A side wins only if its outcome is higher by more than this."""

    step_threshold: float = 0.01
    """In a step pair, its step reward must also be higher by more than this."""

    length_rule: bool = False
    """The agent also wins a step pair, whatever the outcomes, if it takes fewer turns and its step reward is higher."""

    ipr_loss: Literal["code", "paper"] = "code"
    """code pools the pairs, and adds the SFT term to all. paper has a mean for each kind of pair, and the SFT term for
    outcome pairs alone."""

    worked_example: str | None = None
    """A file of trajectories that the agent reads before each task. They are not trained on."""

    skip_held_out: bool = False
    """Leave out, and count, the expert trajectories of validation and test tasks. By default they are refused."""

    eval_tasks: int | None = None
    """Play at most so many validation tasks, and so many test tasks. They are the same ones under every seed."""

    eval_ratio: float | None = None
    """For an environment without validation tasks: the share of its train tasks that become those."""

    max_rows: int | None = None
    """Take only the first so many expert trajectories of each source."""

    batch_size: int = 48
    """Pairs in a step, over all ranks."""

    max_steps: int | None = None
    """Steps to train for in each round."""

    epochs: float | None = None
    """Passes over a round's pairs, if there is no max_steps. By default, 3."""

    _full_lr = 3e-6

    lr: float | None = None
    """A round's learning rate at the schedule's peak. By default 3e-6, and ten times that under LoRA."""

    sft_coef: float = 1.0
    """The weight of the chosen side's negative log-likelihood in a round's loss."""

    sft_reduction: Literal["mean", "sum"] = "sum"
    """Whether that term is a mean over the chosen tokens, or a mean over pairs of the sum over tokens."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "sft_epochs", "sft_lr", "rounds", "traj_threshold", "step_threshold")
        self.check_at_least(1, "sft_batch_size", "explore_trajectories", "eval_tasks")
        self.check_within(0, 1, "sft_warmup_ratio")
        self.check_within(1, MAX_BATCH_SIZE, "sft_batch_size")
        self.check_within(0, MAX_EPOCHS, "sft_epochs")
        self.check_within(0, _MAX_ROUNDS, "rounds")
        self.check_positive("sft_eval_epochs")
        self.refuse("in an agent pipeline", "eval_steps", "columns", "prompt_file", "max_prompt_length", "streaming")
        if self.loss in ("orpo", "simpo"):
            raise CoachError(f"IPR's loss compares with a reference, so it cannot be {self.loss}")
        self.refuse("in an agent pipeline, whose stages read each other's models", "export_dtype", "adapter_only")
        if not self.sft_epochs:
            unused = _SFT if self.sft_lr == _SFT_LR else ("sft_lr", *_SFT)  # older runs' configs state that rate
            self.refuse("with sft_epochs 0", *unused)
        if self.pairs == "outcome":
            self.refuse("with outcome pairs alone", *_STEP_PAIRS)
        if self.winner == "expert":
            self.refuse("where only the expert wins", "length_rule")
        if self.greedy and self.num_samples > 1:
            raise CoachError("greedy rollouts are all the same: set num_samples to 1, or sample them")
        if self.from_scratch and (self.lora_rank or not self.sft_epochs):
            raise CoachError("from_scratch needs SFT of all weights: leave lora_rank out, and give sft_epochs above 0")
        if self.sft_lr_schedule == "noam" and not self.sft_warmup_ratio:
            raise CoachError("the noam schedule needs a warm-up: set sft_warmup_ratio")

    def with_rates(self, *, lora: bool) -> Self:
        """These settings with the default learning rates filled in, for a model with or without LoRA adapters."""
        sft_lr = default_lr(_SFT_LR, lora=lora and self.sft_epochs > 0) if self.sft_lr is None else self.sft_lr
        return replace(self, lr=self.lr_for(lora=lora), sft_lr=sft_lr)


@dataclass(frozen=True, kw_only=True)
class AgentCommand(IPRConfig, EnvironmentConfig, StrategyConfig, CallbackConfig, DryRunConfig):
    """Expert trajectories."""

    data: list[str] = field(default_factory=list)
    """Files or folders of expert trajectories, in IPR's format. By default the environment's own expert plays its
    train tasks."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.env:
            raise CoachError("an agent needs --env: sql, shop, textworld, or file.py:Class")
        if self.env == "tools":
            raise CoachError("the environment tools takes its outcome from --reward, which this command lacks")
