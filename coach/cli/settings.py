"""The settings of the commands that do not train."""

from dataclasses import dataclass, field
from typing import Literal

from coach.config.base import Config, names_of
from coach.config.data import DataConfig, SupervisedDataConfig
from coach.config.model import ExportDtype, SourceConfig
from coach.config.rollouts import TRUNCATION, EnvironmentConfig, EpisodeConfig, RewardConfig, SamplingConfig, WaitConfig
from coach.config.strategy import Precision, StrategyConfig
from coach.errors import CoachError


@dataclass(frozen=True, kw_only=True)
class InferenceCommand(SamplingConfig, SourceConfig):
    """The model."""

    pretrain: str
    """A hub name, a transformers folder, or a folder with a LoRA adapter."""

    precision: Precision = "auto"
    """The type that models compute in. auto is bf16 where the hardware has it, and otherwise fp32."""

    seed: int = 42
    """Decides the sampled tokens, and the rows of a proportion."""

    timeout: float = 1800
    """Seconds that a rank waits for the others before it gives up."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "seed")
        self.check_positive("timeout")
        self.refuse("outside training", "eval_ratio", advice="put the rows to use in a file of their own")
        if self.greedy:
            self.refuse("when the likeliest token is always taken", *TRUNCATION)


@dataclass(frozen=True, kw_only=True)
class GenerateCommand(InferenceCommand):
    """What to respond to."""

    prompt: str = ""
    """A text to continue. With chat, a user's turn to answer."""

    data: list[str] = field(default_factory=list)
    """Files, folders or hub names with prompts. Each response is printed as a line of JSON."""

    chat: bool = False
    """Go through the chat template. Without a prompt, read the user's turns from standard input, one a line."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.data) == bool(self.chat or self.prompt):
            raise CoachError("give --prompt TEXT, --data FILE or --chat. Only --prompt and --chat go together")
        if not self.data:
            self.refuse("without data", "encoding", "columns", "prompt_file", "max_rows")
        if not self.data and not self.chat:
            unused = ("chat_template", "chat_template_kwargs", "system_prompt")
            self.refuse("on a plain prompt", *unused, advice="add --chat")
        if self.chat and not self.prompt:
            self.refuse("in a chat, which goes on from one reply", "num_samples")


@dataclass(frozen=True, kw_only=True)
class EvalCommand(InferenceCommand, EnvironmentConfig, EpisodeConfig, RewardConfig, SupervisedDataConfig):
    """What to measure. By default a language model's loss, or a reward model's accuracy on pairs."""

    data: list[str] = field(default_factory=list)
    """Files, folders or hub names, each with an optional proportion, as in a.jsonl:0.25."""

    split: Literal["train", "validation", "test"] = "test"
    """With env: the tasks to play. max_rows takes only the first so many."""

    reference: str | None = None
    """Measure how often the model's log-ratio to this one is higher for a pair's chosen side, as DPO does."""

    embedding_model: str | None = None
    """Measure the cosine similarity of sampled responses and the data's, under this sentence-transformers model."""

    micro_batch_tokens: int | None = None
    """For the loss and the accuracy: the most tokens in one forward pass. By default the fastest size that fits."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(1, "micro_batch_tokens")
        measurements = ("reference", "env" if self.env else "reward", "embedding_model")
        if len(asked := list(filter(self.is_set, measurements))) > 1:
            raise CoachError(f"{asked[0]} and {asked[1]} ask for different measurements: keep one")
        if asked:
            self.refuse(f"with {asked[0]}, only on the loss", "action_weight")
        self._check_environment()
        if not self.reward and not self.env:
            self.refuse("without reward", *names_of(RewardConfig))
        if self.reward or self.embedding_model or self.env:
            self.refuse("on sampling", "micro_batch_tokens", advice="set cache_tokens")
        else:
            unused = names_of(SamplingConfig, beyond=DataConfig)
            self.refuse("without reward, env or embedding_model, since nothing is sampled", *unused)

    def _check_environment(self) -> None:
        if not self.env:
            if not self.data:
                raise CoachError("give rows with --data, or an environment with --env")
            self.refuse("without env", "env_args", "split")
            self.refuse_episode_settings("without env")
        elif self.env == "tools":
            self.refuse("with the environment tools, which plays all of data", "split")
        else:
            unused = ("data", "columns", "encoding", "prompt_file", *names_of(RewardConfig, beyond=WaitConfig))
            self.refuse(f"with the environment {self.env}, which has its own tasks and reward", *unused)


@dataclass(frozen=True, kw_only=True)
class DataCommand(SupervisedDataConfig, SourceConfig):
    """What to show."""

    data: list[str]
    """Files, folders or hub names (NAME@SUBSET#SPLIT), each with an optional proportion: a.jsonl:0.25."""

    pretrain: str
    """The model whose tokenizer, chat template and length limit apply: a hub name or a folder."""

    eval_data: list[str] = field(default_factory=list)
    """Data to evaluate on, named as data is."""

    kind: Literal["auto", "supervised", "pairs", "unpaired", "prompts"] = "auto"
    """Read the rows as sft, dpo, kto or the online trainers do. By default, by their layout."""

    seed: int = StrategyConfig.seed
    """Picks the rows of a proportion, and those held out, as the same seed does in a run."""

    show: int = 3
    """How many rows to print, with the trained tokens marked."""

    json: bool = False
    """Print each training row's ids and weights as a line of JSON. The summary goes to standard error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "show")


@dataclass(frozen=True, kw_only=True)
class ExportCommand(SourceConfig):
    """What to export."""

    pretrain: str
    """A checkpoint folder, a run folder, or a folder with a LoRA adapter. Of a run, the latest intact checkpoint."""

    output: str
    """A new or empty folder for the model."""

    best: bool = False
    """Take the checkpoint of the run's best evaluation."""

    role: str | None = None
    """Which of a checkpoint's models: actor, critic or reward. By default, the one that its run exports."""

    export_dtype: ExportDtype = "fp32"
    """The type of the exported weights. bf16 and fp16 take half the space, and round small updates away."""

    accept_changes: bool = False
    """Merge LoRA into a base whose weights or config have changed since the run. The model card says so."""


@dataclass(frozen=True, kw_only=True)
class ReportCommand(Config):
    """What to report on."""

    runs: list[str] = field(metadata={"positional": "RUN"})
    """Run folders, finished or not. Several are overlaid, with the settings that differ."""

    output: str | None = None
    """The HTML file. By default report.html in the folder of a single run, and for several in the working directory."""
