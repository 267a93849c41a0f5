"""The settings that algorithms build on."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from coach.config.base import Config
from coach.config.data import DataConfig
from coach.config.model import ExportConfig
from coach.config.rollouts import MAX_SAMPLES, EpisodeConfig, ScoringConfig
from coach.errors import CoachError

Schedule = Literal["constant", "linear", "cosine", "exponential", "noam"]

MAX_BATCH_SIZE = 2**20
"""The most rows, pairs or prompts in a step."""
MAX_EPOCHS = 10**6
MAX_STALENESS = 64


@dataclass(frozen=True, kw_only=True)
class TrainConfig(DataConfig, ExportConfig):
    """Training."""

    output: str | None = None
    """The run folder. The same command on the same folder resumes. A command makes a new one under runs/ by default;
    the library writes nothing without one."""

    batch_size: int = 32
    """Rows, pairs or prompts in a step, over all ranks. At most 1,048,576."""

    max_steps: int | None = None
    """Steps to train for. In online trainers a step is one round of sampling and learning."""

    epochs: float | None = None
    """Passes over the data, if there is no max_steps. By default, 1."""

    streaming: bool = False
    """Read the data as it is needed, and again from its start when it ends. It takes max_steps. A source's proportion
    is then its weight in the mix."""

    shuffle_buffer: int = 10_000
    """With streaming: how many rows are shuffled at a time."""

    micro_batch_tokens: int | None = None
    """The most tokens in one forward pass. A longer row goes alone. By default the fastest size that fits. It changes
    memory, speed and rounding only."""

    max_grad_norm: float = 1.0
    """Each model's gradient is scaled down to this norm. 0 turns clipping off."""

    lr_schedule: Schedule = "constant"
    """How the learning rate goes on after the warm-up."""

    warmup_steps: int = 0
    """Steps in which the learning rate rises linearly from 0."""

    warmup_ratio: float = 0.0
    """The warm-up as a share of all steps, instead of warmup_steps."""

    min_lr_ratio: float = 0.0
    """Where the cosine schedule ends, as a share of the learning rate."""

    eval_steps: int | None = None
    """Evaluate every so many steps. With evaluation data, a run always evaluates at its start and at its end."""

    save_steps: int = 100
    """Write a checkpoint every so many steps, and at a new best evaluation. 0 turns both off."""

    save_minutes: float = 10.0
    """Also write one after the first step that ends this long after the last checkpoint. 0 turns that off."""

    keep_checkpoints: int = 2
    """How many of the latest checkpoints stay, beside the best. 0 keeps all."""

    accept_changes: bool = False
    """Go on although settings, data, models or code differ from the stored run's. run.json records what changed."""

    progress: bool = True
    """Show the progress on standard error."""

    report: bool = True
    """Write report.html into the run folder at the end."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(1, "batch_size", "max_steps", "micro_batch_tokens", "eval_steps")
        self.check_at_least(0, "max_grad_norm", "warmup_steps", "save_steps", "save_minutes", "keep_checkpoints")
        self.check_within(1, MAX_BATCH_SIZE, "batch_size")
        self.check_within(0, 1, "warmup_ratio", "min_lr_ratio")
        self.check_positive("epochs")
        self.check_within(0, MAX_EPOCHS, "epochs")
        self.check_within(1, 10**8, "shuffle_buffer")
        if not self.streaming and self.shuffle_buffer != TrainConfig.shuffle_buffer:
            self.refuse("without streaming", "shuffle_buffer")
        if self.streaming and (not self.max_steps or self.max_rows or self.eval_ratio):
            raise CoachError("a stream has no known length: give max_steps, and neither max_rows nor eval_ratio")
        for first, second in (("max_steps", "epochs"), ("warmup_steps", "warmup_ratio")):
            if getattr(self, first) and getattr(self, second):
                raise CoachError(f"{first} and {second} are both given: keep one")
        if self.lr_schedule == "noam" and not (self.warmup_steps or self.warmup_ratio):
            raise CoachError("the noam schedule needs a warm-up: set warmup_steps")
        if self.min_lr_ratio and self.lr_schedule != "cosine":
            raise CoachError(f"min_lr_ratio is the floor of the cosine schedule, but lr_schedule is {self.lr_schedule}")

    def check_eval_steps(self, *, evaluates: bool) -> None:
        """Refuse `eval_steps` in a run that has no evaluation."""
        if self.eval_steps and not evaluates:
            raise CoachError("eval_steps is set, but there is nothing to evaluate on: give eval_data or eval_ratio")

    def schedule_of(self, role: str) -> "TrainConfig":
        """The settings whose learning-rate schedule the model `role` follows."""
        return self

    def lr_factor(self, step: int, end: int) -> float:
        """The share of the learning rate for `step`, counted from 0, on a schedule that holds from `end` on."""
        warmup = self.warmup_steps or math.ceil(self.warmup_ratio * end)
        if end == 1 and self.warmup_ratio and self.lr_schedule != "noam":  # a share of one step must not take all of it
            warmup = 0
        step = min(step, max(end, warmup))
        if self.lr_schedule == "noam":
            return min(step / warmup**1.5, step**-0.5) if step else 0.0
        if step < warmup:
            return step / warmup
        done = (step - warmup) / max(1, end - warmup)
        return {
            "constant": 1.0,
            "linear": 1 - done,
            "cosine": self.min_lr_ratio + (1 - self.min_lr_ratio) * (1 + math.cos(math.pi * done)) / 2,
            "exponential": 0.95 ** (step - warmup),
        }[self.lr_schedule]


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(TrainConfig, EpisodeConfig, ScoringConfig):
    """Learning from samples."""

    mini_batch_size: int = 16
    """Responses in one update, over all ranks. A smaller batch is one update."""

    ppo_epochs: int = 1
    """Passes over the responses of a step."""

    unfinished_penalty: float = 0.0
    """Taken off the score that is learned from, for a response that runs into its limit."""

    max_staleness: int = 0
    """Sample so many steps ahead: a step learns from the samples of the weights that are so many steps older."""

    importance_sampling_cap: float = 3.0
    """Where the sampler's policy is not the trainer's, through max_staleness or vLLM, each token is weighted by the
    ratio of their probabilities, up to this. 0 turns the weights off."""

    eval_samples: int = 1
    """Responses to each prompt in an evaluation, which reports their mean."""

    eval_greedy: bool = False
    """Evaluate on the likeliest tokens, and not on responses drawn as in training."""

    log_rollouts: int = 4
    """How many of each step's responses go into rollouts.jsonl: the best and the worst of its first prompts."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(1, "mini_batch_size", "ppo_epochs", "eval_samples")
        self.check_within(1, MAX_SAMPLES, "eval_samples")
        self.check_within(1, MAX_BATCH_SIZE, "mini_batch_size")
        self.check_within(1, 1000, "ppo_epochs")
        self.check_at_least(0, "unfinished_penalty", "log_rollouts")
        self.check_within(0, MAX_STALENESS, "max_staleness")
        self.check_at_least(1 if self.importance_sampling_cap else 0, "importance_sampling_cap")
        if self.sampler == "vllm" and self.repetition_penalty != 1 and self.importance_sampling_cap:
            raise CoachError(
                "vLLM's log-probabilities include the repetition_penalty, so they cannot be compared with the "
                "trainer's: leave it out, or set importance_sampling_cap to 0"
            )
        if self.batch_size * self.num_samples > MAX_BATCH_SIZE:
            raise CoachError(
                f"a step has at most {MAX_BATCH_SIZE:,} responses, not {self.batch_size * self.num_samples:,}: lower "
                "batch_size or num_samples"
            )
        if self.eval_greedy and self.eval_samples > 1:
            raise CoachError("with eval_greedy all eval_samples would be the same: keep one of the two")

    @property
    def compares_samples(self) -> bool:
        """Whether a prompt's responses teach only by how they differ."""
        return False

    def has_one_update(self, batch_size: int | None = None) -> bool:
        """Whether a step of so many prompts, by default `batch_size`, is a single update."""
        return self.ppo_epochs == 1 and (batch_size or self.batch_size) * self.num_samples <= self.mini_batch_size

    def check_use(self, *, env: bool, evaluates: bool) -> None:
        """Refuse what has no effect with or without an environment, or without evaluations."""
        if not env:
            self.refuse_episode_settings("without an environment")
        if env:
            self.refuse("in an environment, which lists its tasks", "streaming")
        if env and self.unfinished_penalty:
            raise CoachError("unfinished_penalty is for single responses: for an episode, set limit_penalty")
        if not evaluates and (self.eval_greedy or self.eval_samples > 1):
            raise CoachError("eval_greedy and eval_samples have no effect without eval_data or eval_ratio")

    def for_evaluation(self) -> "OnlineConfig":
        """The settings that an evaluation samples with."""
        do_sample = self.do_sample and not self.eval_greedy
        return self.part(
            OnlineConfig, batch_size=1, num_samples=self.eval_samples, do_sample=do_sample, sampler_dir=None
        )


@dataclass(frozen=True, kw_only=True)
class GroupConfig(OnlineConfig):
    """Groups of responses."""

    batch_size: int = 8
    num_samples: int = 8
    mini_batch_size: int = 256

    leave_out_truncated: bool = False
    """Learn nothing from a response that runs into its limit."""

    replace_equal_groups: bool = False
    """Draw another prompt in place of one whose responses all score the same, as DAPO does."""

    replace_rounds: int = 10
    """With replace_equal_groups: the most further rounds of sampling in a step. Then it learns from what it has."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_within(1, 10_000, "replace_rounds")
        if self.compares_samples and (self.num_samples < 2 or self.draws_alike):
            raise CoachError(
                "a prompt's responses are compared with each other, so they must differ: set num_samples to 2 or more, "
                "and sample at a temperature above 0. For a greedy evaluation, set eval_greedy"
            )
        if not self.replace_equal_groups:
            self.refuse("without replace_equal_groups", "replace_rounds")
        elif self.streaming and self.max_staleness:
            raise CoachError("a stream that is sampled ahead has no rows to replace others: drop replace_equal_groups")

    @property
    def compares_samples(self) -> bool:
        return True


@dataclass(frozen=True, kw_only=True)
class CallbackConfig(Config):
    """Callbacks."""

    callback: list[str] = field(default_factory=list)
    """EarlyStopping, WeightsAndBiases, MLflow, PerformanceEvaluator, SaveCheckpoint, or file.py:Class. They run in the
    order given."""

    callback_args: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Their arguments by the name of the class, such as '{EarlyStopping: {patience: 5}}'."""

    def __post_init__(self) -> None:
        super().__post_init__()
        names = [class_name(spec) for spec in self.callback]
        if unused := next((name for name in self.callback_args if name not in names), None):
            raise CoachError(f"callback_args has {unused}, but the callbacks are {', '.join(names) or 'none'}")


def class_name(spec: str) -> str:
    """What a callback is called in `callback_args`."""
    return spec.rpartition(":")[2]


FREE_ON_RESUME = frozenset(
    {
        # They change the length of the run, or what it records.
        *("max_steps", "epochs", "eval_steps", "eval_data", "save_steps", "keep_checkpoints", "progress"),
        *("eval_samples", "eval_greedy", "report", "dry_run", "dry_run_ranks", "dry_run_gpu_gib", "check_memory"),
        *("callback", "callback_args", "save_minutes", "accept_changes", "export_dtype", "adapter_only"),
        *("log_rollouts", "push_to_hub", "hub_public"),
        # They get a run past a failing reward or a slow environment.
        *("reward_timeout", "on_reward_error", "env_timeout", "stall_timeout", "reward_retries"),
        # They change speed, memory and rounding.
        *("strategy", "precision", "initial_scale", "timeout", "deterministic", "tf32", "compile"),
        *("micro_batch_tokens", "cache_tokens", "cache_reference", "gradient_checkpointing"),
        *("critic_gradient_checkpointing", "offload", "offload_parts"),
        *("context_parallel", "tensor_parallel", "pipeline_parallel"),
        *("parallel_episodes", "env_threads", "sampler_ranks", "sampler_tensor_parallel", "sampler_args"),
        *("sampler_url", "sampler_dir", "sampler_timeout"),
        # They say where things are. What is there is compared instead.
        *("output", "resume_from", "data", "ptx_data", "pretrain", "reference", "critic", "algorithm"),
        *("revision", "base", "trust_remote_code", "lora_train_tokens"),
    }
)
"""The settings that may differ when a run resumes in its own folder. So may a field with `free` in its metadata."""
