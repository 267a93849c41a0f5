"""The settings of the commands that only read and write files."""

from dataclasses import dataclass, field
from typing import Literal

from coach.config.base import Config
from coach.config.data import SupervisedDataConfig
from coach.config.model import ExportDtype, SourceConfig
from coach.config.strategy import StrategyConfig


@dataclass(frozen=True, kw_only=True)
class DataCommand(SupervisedDataConfig, SourceConfig):
    """What to show."""

    data: list[str]
    """Files, folders or hub names (NAME@SUBSET#SPLIT), each with an optional proportion: a.jsonl:0.25."""

    pretrain: str
    """The model whose tokenizer, chat template and length limit apply: a hub name or a folder."""

    eval_data: list[str] = field(default_factory=list)
    """Data to evaluate on, named as data is."""

    kind: Literal["auto", "supervised", "pairs", "prompts"] = "auto"
    """Read the rows as sft does, as rm and dpo do, or as the online trainers do. By default, by their layout."""

    seed: int = StrategyConfig.seed
    """Picks the rows of a proportion, and those held out, as the same seed does in a run."""

    show: int = 3
    """How many rows to print, with the trained tokens marked."""

    json: bool = False
    """Print each training row's ids and weights as a line of JSON. The summary goes to standard error."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "show")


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
