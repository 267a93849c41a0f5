"""What a run folder holds so far, and a summary of it: state, headline result, time and settings.

The run may be going on, or may have been killed at any moment.
"""

import json
import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, groupby, islice, takewhile
from pathlib import Path, PurePath
from statistics import fmean
from typing import Any

import yaml

from coach.errors import CoachError
from coach.plugins import redacted
from coach.runs import files
from coach.runs.folder import RunFolder
from coach.runs.settings import private_labels, shareable, stated_settings

Row = dict[str, Any]

_ROLLOUT_STEPS, _ROLLOUTS_A_STEP = 8, 8
_PHASES = ("sampling", "reward", "scoring", "learning")
_STAGES = {
    "experts": "playing the expert",
    "trained": "training",
    "explored": "exploring",
    "step_rewards": "step rewards",
    "pairs": "pairing",
    "validation": "evaluation",
    "test": "evaluation",
}


@dataclass(frozen=True)
class Run:
    """One run folder. A pipeline's `steps` and `evaluations` count on through its rounds, and each has its `round`."""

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
    rollouts: list[list[Row]] = field(default_factory=list)
    """The logged responses of a few steps, from the first to the last."""

    @property
    def trainer(self) -> str:
        """The name of the class that trained."""
        return self.record["identity"]["trainer"]

    @property
    def is_pipeline(self) -> bool:
        """Whether this is a run of `coach agent`."""
        return self.trainer == "IPRPipeline"

    @property
    def is_online(self) -> bool:
        """Whether it learns from rewards, so that its loss says nothing of progress."""
        return any("reward" in row for row in self.steps[:1])

    @property
    def losses(self) -> list[str]:
        """`loss`, or the names that an algorithm without rewards logs in its place, such as `kto_loss`."""
        names = [name for row in self.steps[:1] for name in row if name.endswith("_loss")]
        return ["loss"] if self.is_online or not names or "loss" in self.steps[0] else names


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
    stated = stated_settings(_parse_file(folder / "config.yaml", {}), record["identity"])
    shown, labels = shareable(stated), private_labels(stated)  # an environment may repeat an argument
    if record["identity"]["trainer"] != "IPRPipeline":
        steps, evaluations = (list(files.read_rows(folder / log)) for log in (files.METRICS, files.EVALUATIONS))
        samples = redacted(_first_and_last(folder / files.SAMPLES), labels)
        rollouts = redacted(_spread_steps(folder / files.ROLLOUTS, [row["step"] for row in steps]), labels)
        return Run(name, record, shown, stated, steps, evaluations, samples, rollouts=rollouts)
    rounds = list(takewhile(Path.is_dir, (folder / f"round-{number}" for number in count())))
    steps, evaluations = [], []
    for number, training in enumerate(path / "training" for path in rounds):
        before = len(steps)
        for rows, log in ((steps, files.METRICS), (evaluations, files.EVALUATIONS)):
            rows += (row | {"step": before + row["step"], "round": number} for row in files.read_rows(training / log))
    episodes = list(takewhile(bool, (_parse_file(path / "test.json", []) for path in rounds)))
    results, stages = _parse_file(folder / "results.json", {}), list(files.read_rows(folder / files.STAGES))
    return Run(name, record, shown, stated, steps, evaluations, [], results, redacted(episodes, labels), stages)


def _first_and_last(path: Path) -> list[list[Row]]:
    kept: list[list[Row]] = []
    for _, rows in groupby(files.read_rows(path), key=lambda row: row["step"]):
        kept[1:] = [list(rows)]
    return kept


def _spread_steps(path: Path, steps: Sequence[int]) -> list[list[Row]]:
    wanted = {steps[number * (len(steps) - 1) // (_ROLLOUT_STEPS - 1)] for number in range(_ROLLOUT_STEPS) if steps}
    by_step = groupby(files.read_rows(path), key=lambda row: row["step"])
    return [list(islice(rows, _ROLLOUTS_A_STEP)) for step, rows in by_step if step in wanted]


def _parse_file(path: Path, absent: Any) -> Any:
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


@dataclass(frozen=True)
class Headline:
    """How a metric moved."""

    name: str
    first: float
    last: float


def status(run: Run) -> tuple[str, str]:
    """Whether the run is finished, was stopped early by a callback, or is unfinished, and how far it is."""
    short = "unfinished" if run.record.get("stopped_at") is None else "stopped early"
    if run.is_pipeline:
        done, wanted = len(run.results.get("rounds", ())), run.settings.get("rounds", 0)
        position = f"SFT and {done - 1} of {wanted} rounds" if done else "round 0, which is SFT"
        return "finished" if done > wanted else short, position
    if (last := run.record["finished_at"]) is not None:
        return "finished", f"step {last:,}"
    step, end = run.steps[-1]["step"] if run.steps else 0, run.settings.get("max_steps") or run.record["schedule_end"]
    return short, f"step {step:,}" + (f" of {end:,}" if step <= end else "")


def headlines(run: Run) -> list[Headline]:
    """The first and the last value of the main metrics, from evaluations where there are any."""
    if run.is_pipeline:
        rounds, best = run.results.get("rounds", []), run.results.get("best_round")
        names = ("validation_reward", "test_reward") if rounds else ()
        return [Headline(f"{name}, SFT to best", rounds[0][name], rounds[best][name]) for name in names]
    result = []
    for metric in ("reward", "accuracy", "kl") if run.is_online else (*run.losses, "accuracy", "margin"):
        for name, rows in ((f"eval_{metric}", run.evaluations), (metric, run.steps)):
            if len(values := [row[name] for row in rows if is_number(row.get(name))]) > 1:
                result.append(Headline(name, values[0], values[-1]))
                break
    return result


@dataclass(frozen=True)
class Place:
    """A run in a ranking. Runs with the same value share their rank."""

    rank: int
    run: Run
    value: str
    step: int


def rankings(runs: Sequence[Run]) -> dict[str, list[Place]]:
    """For each measure that several runs have, those runs from the best down, with the digits that tell them apart."""
    results = defaultdict[str, list[tuple[float, int, Run]]](list)
    for run in runs:
        if best := _best(run):
            results[best[0]].append((*best[1:], run))
    ranked = {}
    for measure, entries in results.items():
        entries.sort(key=lambda entry: entry[0], reverse="reward" in measure)
        values = [value for value, _, _ in entries]
        digits = next(n for n in count(3) if len({f"{value + 0.0:.{n}g}" for value in values}) == len(set(values)))
        ranked[measure] = [
            Place(values.index(value) + 1, run, f"{value:#.{digits}g}", at) for value, at, run in entries
        ]
    return {measure: places for measure, places in ranked.items() if places[1:]}


def _best(run: Run) -> tuple[str, float, int] | None:
    """The run's measure, its best value, and the step of that. A training step's would only be its luckiest batch."""
    if run.is_pipeline:
        rounds, best = run.results.get("rounds"), run.results.get("best_round", 0)
        return ("best validation reward, by round", rounds[best]["validation_reward"], best) if rounds else None
    name, pick = ("reward", max) if run.is_online else (run.losses[0], min)
    kind = "" if run.is_online else f" of {run.trainer}"  # two methods' losses are on different scales
    if rows := [row for row in run.evaluations if is_number(row.get(f"eval_{name}"))]:
        row = pick(rows, key=lambda row: row[f"eval_{name}"])
        return f"best eval_{name}{kind}", row[f"eval_{name}"], row["step"]
    if rows := [row for row in run.steps[-math.ceil(len(run.steps) / 10) :] if is_number(row.get(name))]:
        return f"mean {name}{kind} in the last tenth of training", fmean(row[name] for row in rows), rows[-1]["step"]
    return None


def phases(run: Run) -> dict[str, float]:
    """The seconds spent in each phase. Loading, saving, and work that a resume did again are not counted."""
    seconds = defaultdict[str, float](float)
    for stage in run.stages:
        name = PurePath(stage["stage"]).stem
        seconds[_STAGES.get(name, name)] += stage["seconds"]
    if not seconds:
        seconds |= {name: _total(run.steps, f"{name}_seconds") for name in _PHASES}
        rest = _total(run.steps, "step_seconds") - sum(seconds.values())
        seconds["the rest of a step" if any(seconds.values()) else "training"] = rest
    if not run.stages:
        seconds["evaluation"] = _total(run.evaluations, "eval_seconds")
    return {name: value for name, value in seconds.items() if value > 0}


def settings(runs: Sequence[Run]) -> tuple[dict[str, list[Any]], Row]:
    """The settings that differ, with each run's value or `...` if it has none, and those that all runs share."""
    names = sorted({name for run in runs for name in run.settings} - ({"output"} if len(runs) > 1 else set()), key=str)
    table = {name: [run.settings.get(name, ...) for run in runs] for name in names}
    stored = {name: [run.all_settings.get(name, ...) for run in runs] for name in names}
    differing = {name: table[name] for name, values in stored.items() if any(value != values[0] for value in values)}
    return differing, {name: values[0] for name, values in table.items() if name not in differing}


def _total(rows: Sequence[Row], name: str) -> float:
    return sum(row[name] for row in rows if is_number(row.get(name)))


def is_number(value: object) -> bool:
    """A log may also hold nulls, and whatever a callback put there."""
    return isinstance(value, int | float) and math.isfinite(value)
