"""How files become rows, and rows tokens."""

from dataclasses import dataclass, field
from typing import Any

from coach.config.base import Config
from coach.errors import CoachError


@dataclass(frozen=True, kw_only=True)
class DataConfig(Config):
    """Reading and tokenising."""

    max_length: int | None = None
    """The most tokens in a row, prompt included. A longer row loses its oldest context, or its end where that is no
    help. By default, what the model allows."""

    max_prompt_length: int | None = None
    """The most tokens in a prompt. A longer one loses its beginning."""

    chat_template: str | None = None
    """A Jinja file or text, `model` for the model's own template, or `simple` for User: and Assistant: lines. By
    default the model's own, or `simple` if it has none."""

    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Variables for the chat template, such as '{enable_thinking: false}'."""

    system_prompt: str | None = None
    """A system turn for each conversation that has none."""

    encoding: str = "utf-8"
    """The encoding of the data files."""

    columns: dict[str, str] = field(default_factory=dict)
    """What the files call coach's columns, such as '{question: problem, answer: solution}'."""

    prompt_file: str | None = None
    """For Mind2Web and MoTIF rows: a file with the text before and after the actions, split at ===."""

    max_rows: int | None = None
    """Read only the first so many rows of each source."""

    eval_ratio: float | None = None
    """The share of the rows to hold out for evaluation, if there is no eval_data. A prompt's rows stay together."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(2, "max_length")
        self.check_at_least(1, "max_prompt_length", "max_rows")
        if self.eval_ratio is not None and not 0 < self.eval_ratio < 1:
            raise CoachError(f"eval_ratio must be above 0 and below 1, not {self.eval_ratio}")
        if self.max_length and self.max_prompt_length and self.max_prompt_length >= self.max_length:
            raise CoachError(
                f"max_prompt_length {self.max_prompt_length} leaves no room for a response under max_length "
                f"{self.max_length}, which includes the prompt"
            )
        try:
            "".encode(self.encoding)
        except LookupError:
            raise CoachError(f"unknown encoding {self.encoding!r}: use a name such as cp1252 or utf-16") from None


@dataclass(frozen=True, kw_only=True)
class SupervisedDataConfig(DataConfig):
    """Weighting tokens."""

    action_weight: float = 1.0
    """For Mind2Web and MoTIF rows: the weight of a summary's words that also occur in the action lines."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("action_weight")
