"""A run's state, headline figures, time and settings."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from coach.runs.report.charts import is_number
from coach.runs.report.reading import Row, Run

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
class Figure:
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


def headlines(run: Run) -> list[Figure]:
    """The first and the last value of the main metrics, from evaluations where there are any."""
    if run.is_pipeline:
        rounds, best = run.results.get("rounds", []), run.results.get("best_round")
        names = ("validation_reward", "test_reward") if rounds else ()
        return [Figure(f"{name}, SFT to best", rounds[0][name], rounds[best][name]) for name in names]
    figures = []
    online = any("reward" in row for row in run.steps[:1])  # a policy loss says nothing of progress
    for metric in ("reward", "accuracy", "kl") if online else ("loss", "accuracy", "margin"):
        for name, rows in ((f"eval_{metric}", run.evaluations), (metric, run.steps)):
            if len(values := [row[name] for row in rows if is_number(row.get(name))]) > 1:
                figures.append(Figure(name, values[0], values[-1]))
                break
    return figures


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
