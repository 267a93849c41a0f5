"""The settings of the commands that use a model without training it."""

from dataclasses import dataclass, field
from typing import Literal

from coach.config.base import names_of
from coach.config.data import DataConfig, SupervisedDataConfig
from coach.config.model import SourceConfig
from coach.config.rollouts import EnvironmentConfig, EpisodeConfig, RewardConfig, SamplingConfig, WaitConfig
from coach.config.strategy import Precision
from coach.config.training import TrainConfig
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
        self._at_least(0, "seed")
        self._positive("timeout")
        self._refuse("outside training", "eval_ratio", advice="put the rows to use in a file of their own")
        if self.greedy:
            self._refuse("when the likeliest token is always taken", "top_k", "top_p")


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
            self._refuse("without data", "encoding", "columns", "prompt_file", "max_rows")
        if not self.data and not self.chat:
            idle = ("chat_template", "chat_template_kwargs", "system_prompt")
            self._refuse("on a plain prompt", *idle, advice="add --chat")
        if self.chat and not self.prompt:
            self._refuse("in a chat, which goes on from one reply", "num_samples")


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

    micro_batch_tokens: int = TrainConfig.micro_batch_tokens
    """For the loss and the accuracy: the most tokens in one forward pass. It changes memory and speed only."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "micro_batch_tokens")
        measurements = ("reference", "env" if self.env else "reward", "embedding_model")
        if len(asked := list(filter(self.is_set, measurements))) > 1:
            raise CoachError(f"{asked[0]} and {asked[1]} ask for different measurements: keep one")
        if asked:
            self._refuse(f"with {asked[0]}, only on the loss", "action_weight")
        self._check_environment()
        if not self.reward and not self.env:
            self._refuse("without reward", *names_of(RewardConfig))
        if self.reward or self.embedding_model or self.env:
            self._refuse("on sampling", "micro_batch_tokens", advice="set cache_tokens")
        else:
            idle = names_of(SamplingConfig, beyond=DataConfig)
            self._refuse("without reward, env or embedding_model, since nothing is sampled", *idle)

    def _check_environment(self) -> None:
        if not self.env:
            if not self.data:
                raise CoachError("give rows with --data, or an environment with --env")
            self._refuse("without env", "env_args", "split")
            self._refuse_episode_settings("without env")
        elif self.env == "tools":
            self._refuse("with the environment tools, which plays all of data", "split")
        else:
            idle = ("data", "columns", "encoding", "prompt_file", *names_of(RewardConfig, beyond=WaitConfig))
            self._refuse(f"with the environment {self.env}, which has its own tasks and reward", *idle)
