"""What a run folder holds so far. The run may be going on, or may have been killed at any moment."""

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, takewhile
from pathlib import Path
from typing import Any

import yaml

from coach.errors import CoachError
from coach.plugins import redacted
from coach.runs import logs
from coach.runs.folder import RunFolder
from coach.runs.settings import private_labels, shareable, stated_settings

Row = dict[str, Any]


@dataclass(frozen=True)
class Run:
    """A pipeline's `steps` and `evaluations` count on through its rounds, and each has its `round`."""

    name: str
    record: Row
    settings: Row
    """As they may be shown."""
    all_settings: Row
    """With the private ones, only to tell which differ."""
    steps: list[Row]
    evaluations: list[Row]
    samples: list[list[Row]] = field(default_factory=list)
    """Those of the first evaluation, and of the last if there were several."""
    results: Row = field(default_factory=dict)
    episodes: list[list[Row]] = field(default_factory=list)
    """The test episodes of each round."""
    stages: list[Row] = field(default_factory=list)

    @property
    def trainer(self) -> str:
        """The name of the class that trained."""
        return self.record["identity"]["trainer"]

    @property
    def is_pipeline(self) -> bool:
        """Whether this is a run of `coach agent`."""
        return self.trainer == "IPRPipeline"


def read_runs(paths: Sequence[str | Path]) -> list[Run]:
    """The runs, each named by its folder, after as few parents as tell it from the others."""
    folders = list(dict.fromkeys(Path(os.path.abspath(path)) for path in paths))  # noqa: PTH100, links keep their names
    if not folders:
        raise CoachError("a report needs at least one run folder")
    return [_read(folder, _name(folder, folders)) for folder in folders]


def _name(folder: Path, folders: Sequence[Path]) -> str:
    parts = next(n for n in count(1) if sum(other.parts[-n:] == folder.parts[-n:] for other in folders) == 1)
    return str(Path(*folder.parts[-parts:]))


def _read(folder: Path, name: str) -> Run:
    record = RunFolder(folder).read_record()
    stated = stated_settings(_parsed(folder / "config.yaml", {}), record["identity"])
    settings, labels = shareable(stated), private_labels(stated)  # an environment may repeat an argument
    if record["identity"]["trainer"] != "IPRPipeline":
        steps, evaluations = (list(logs.read(folder / log)) for log in (logs.METRICS, logs.EVALUATIONS))
        samples = redacted(_first_and_last(folder / logs.SAMPLES), labels)
        return Run(name, record, settings, stated, steps, evaluations, samples)
    rounds = list(takewhile(Path.is_dir, (folder / f"round-{number}" for number in count())))
    steps, evaluations = [], []
    for number, training in enumerate(path / "training" for path in rounds):
        before = len(steps)
        for rows, log in ((steps, logs.METRICS), (evaluations, logs.EVALUATIONS)):
            rows += (row | {"step": before + row["step"], "round": number} for row in logs.read(training / log))
    episodes = list(takewhile(bool, (_parsed(path / "test.json", []) for path in rounds)))
    results, stages = _parsed(folder / "results.json", {}), list(logs.read(folder / logs.STAGES))
    return Run(name, record, settings, stated, steps, evaluations, [], results, redacted(episodes, labels), stages)


def _first_and_last(path: Path) -> list[list[Row]]:
    kept: list[list[Row]] = []
    for _, rows in groupby(logs.read(path), key=lambda row: row["step"]):
        kept[1:] = [list(rows)]
    return kept


def _parsed(path: Path, absent: Any) -> Any:
    """The content of a JSON or YAML file, which is of the same type as `absent`."""
    if not path.exists():
        return absent
    try:
        content = (json.loads if path.suffix == ".json" else yaml.safe_load)(path.read_bytes())
    except yaml.YAMLError:  # its message quotes the line, which may hold a key
        raise CoachError(f"cannot read {path}: it is not YAML") from None
    except (OSError, ValueError) as error:
        raise CoachError(f"cannot read {path}: {error}") from error
    if not isinstance(content, type(absent)):
        raise CoachError(f"cannot read {path}: it is not as coach wrote it")
    return content
