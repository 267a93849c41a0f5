"""The page, with its charts and samples. Jinja escapes its text, and the embedded Plotly draws the charts."""

import html
import json
import logging
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar

import jinja2

from coach.config.base import PRIVATE
from coach.errors import CoachError
from coach.runs import files
from coach.runs.report import summary
from coach.runs.report.summary import Row, Run, is_number, read_runs

log = logging.getLogger(__name__)

REPORT = "report.html"

_MARK = b'<meta name="generator" content="coach">'

COLOURS = ("#2f6fed", "#e8710a", "#12a06b", "#c2389a", "#7c5ce0", "#0d9bb5", "#d63c3c", "#8a8a2a")
MAX_POINTS = 1000
"""A longer curve shows the means of neighbouring steps."""

# The first six of these that a report has are shown at once, with the runs' losses between the two lists.
_MAIN_FIRST = ("reward", "kl", "response_length")
_MAIN_LAST = ("accuracy", "margin", "entropy", "grad_norm", "lr")

T = TypeVar("T")

MAX_SAMPLES, MAX_TASKS, MAX_CHARACTERS = 50, 100, 4000

_ROLES = {"human": "user", "gpt": "assistant"}


def write_report(runs: Sequence[str | Path] | str | Path, output: str | Path | None = None) -> Path:
    """Write a page about the run folders `runs`, finished or not, and give its path.

    By default that is report.html in the folder of a single run, and for several runs in the working directory.
    """
    from plotly.offline import get_plotlyjs

    paths = [runs] if isinstance(runs, str | Path) else runs
    loaded = read_runs(paths)
    path = Path(output or Path(paths[0] if len(loaded) == 1 else "", REPORT))
    with files.writing(path):
        if path.is_dir() or (path.exists() and not _is_report(path)):
            raise CoachError(f"{path} exists and is not a report: give the output another name")
    page = _template().render(runs=loaded, plotly=get_plotlyjs())
    with files.replacing(path) as staged:
        staged.write_text(page, encoding="utf-8", errors="backslashreplace")
    return path


def write_own_report(folder: Path) -> bool:
    """Write the report at the end of a run, and say whether that worked. No failure here may fail the run."""
    try:
        write_report(folder)
    except Exception as error:
        log.warning("the run is saved, but its report is not: %s. To try again: coach report %s", error, folder)
        return False
    return True


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(500)
    return not start or _MARK in start


@cache
def _template() -> jinja2.Template:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"number": _number, "duration": _duration, "setting": _setting}
    environment.globals |= {"private": PRIVATE, "summary": summary}
    environment.globals |= {f.__name__: f for f in (colour, metric_charts, round_charts, samples, episodes, error_turn)}
    environment.filters["turns"] = _turns
    return environment.get_template("page.html")


def _number(value: Any) -> str:
    if not is_number(value):
        return "none"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.2f} s" if seconds < 1 else f"{seconds:.1f} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _setting(value: Any) -> str:
    if value is ...:
        return "\N{EN DASH}"
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False, default=str)


@dataclass(frozen=True)
class Chart:
    """One figure. `traces` are Plotly's."""

    title: str
    axis: str
    traces: list[Row]
    main: bool = True


def colour(number: int) -> str:
    """The colour of the run `number`. Training is a line, and evaluation a dotted line with marks."""
    return COLOURS[number % len(COLOURS)]


def metric_charts(runs: Sequence[Run]) -> list[Chart]:
    """A chart for each metric that any of the runs has, the main ones first."""
    rows = (row for run in runs for row in (*run.steps, *run.evaluations))
    names = {name.removeprefix("eval_") for name in set[str]().union(*rows)} - {"step", "round", "epoch", "seconds"}
    losses = [name for run in runs for name in run.losses]
    main = [name for name in dict.fromkeys((*_MAIN_FIRST, *losses, *_MAIN_LAST)) if name in names][:6]
    charts = (Chart(name, "step", list(_traces(runs, name)), name in main) for name in main + sorted(names - {*main}))
    return [chart for chart in charts if chart.traces]


def round_charts(runs: Sequence[Run]) -> list[Chart]:
    """The validation and the test reward of pipelines, with their standard errors."""
    pipelines = [(number, run) for number, run in enumerate(runs) if run.results]
    return [
        Chart(f"{split} reward", "round", [_by_round(number, run, split) for number, run in pipelines])
        for split in ("validation", "test")
        if pipelines
    ]


def _traces(runs: Sequence[Run], name: str) -> Iterator[Row]:
    for number, run in enumerate(runs):
        label, evaluated = f"{run.name}, " if len(runs) > 1 else "", f"eval_{name}"
        if line := _points(run.steps, name):
            mode = "lines" if len(line["x"]) > 20 else "lines+markers"
            yield line | _style(number, f"{label}training", mode, width=1.6) | {"marker": {"size": 4}}
        # A callback can add an eval_ metric to a step's row, or one without that prefix to an evaluation's.
        line = _points(run.evaluations, evaluated) or _points(run.steps, evaluated) or _points(run.evaluations, name)
        if line:
            marks = {"marker": {"size": 8, "symbol": "diamond"}}
            yield line | _style(number, f"{label}evaluation", "lines+markers", width=1.2, dash="dot") | marks


def _points(rows: Sequence[Row], name: str) -> Row:
    """A curve with a gap between rounds, or nothing if no row has the metric."""
    rows = [row for row in rows if is_number(row.get(name))]
    size, points = math.ceil(len(rows) / MAX_POINTS), list[tuple[Any, Any]]()
    for _, neighbours in groupby(rows, key=lambda row: row.get("round")):
        part = list(neighbours)
        buckets = (part[first : first + size] for first in range(0, len(part), size))
        points += ((bucket[-1]["step"], float(f"{fmean(row[name] for row in bucket):.6g}")) for bucket in buckets)
        points.append((None, None))
    return dict(zip("xy", zip(*points[:-1], strict=True), strict=True)) if rows else {}


def _by_round(number: int, run: Run, split: str) -> Row:
    x, y, errors = (
        [row[name] for row in run.results["rounds"]] for name in ("round", f"{split}_reward", f"{split}_standard_error")
    )
    marks = {"marker": {"size": 8}, "error_y": {"array": errors, "thickness": 1, "color": colour(number)}}
    return {"x": x, "y": y} | _style(number, run.name, "lines+markers", width=2) | marks


def _style(number: int, name: str, mode: str, **line: Any) -> Row:
    return {"name": html.escape(name, quote=False), "mode": mode, "line": {"color": colour(number), **line}}


@dataclass(frozen=True)
class Turn:
    """A message as it is shown. Plain text has no role."""

    role: str
    text: str


@dataclass(frozen=True)
class Comparison:
    """One prompt or task, and what became of it at different times. An attempt is its row, with its `turns`."""

    name: str
    prompt: list[Turn]
    attempts: list[Row]


def samples(run: Run) -> list[Comparison]:
    """Evaluations go through their prompts in the same order. A resume may have changed the prompts, though."""
    if not run.samples:
        return []
    comparisons = []
    for place, last in _spread(list(enumerate(run.samples[-1])), MAX_SAMPLES):
        earlier = [
            row for rows in run.samples[:-1] for row in rows[place : place + 1] if row["prompt"] == last["prompt"]
        ]
        attempts = [row | {"turns": _turns(row["response"])} for row in (*earlier, last)]
        comparisons.append(Comparison(str(last.get("task", "")), _turns(last["prompt"]), attempts))
    return comparisons


def episodes(run: Run) -> list[Comparison]:
    """Each test task with its episode of every round."""
    comparisons = []
    for rows in _spread(list(zip(*run.episodes, strict=False)), MAX_TASKS):
        attempts = [row | {"turns": _turns(row["conversations"][row["start"] :])} for row in rows]
        comparisons.append(
            Comparison(str(rows[0]["id"]), _turns(rows[0]["conversations"][: rows[0]["start"]]), attempts)
        )
    return comparisons


def _turns(content: Any) -> list[Turn]:
    """Text, token ids, messages, or turns in IPR's format."""
    if not (isinstance(content, list) and all(isinstance(message, dict) for message in content)):
        return [Turn("", _shortened(content))]
    result = []
    for message in content:
        role = message.get("role") or message.get("from", "")
        calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
        parts = filter(None, [message.get("reasoning_content"), message.get("content") or message.get("value"), *calls])
        result.append(Turn(_ROLES.get(role, role), "\n".join(map(_shortened, parts))))
    return result


def error_turn(error: str) -> Turn:
    """An environment's error without its traceback and its paths."""
    return Turn("error", re.sub(r"\S*/\S+", PRIVATE, error.partition("\n")[0]))


def _shortened(content: Any) -> str:
    text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
    half, over = MAX_CHARACTERS // 2, len(text) - MAX_CHARACTERS
    return f"{text[:half]}\n[{over:,} characters are left out]\n{text[-half:]}" if over > 0 else text


def _spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many, evenly spaced, since a file's first rows are often of one kind."""
    shown = min(most, len(items))
    return [items[number * len(items) // shown] for number in range(shown)]
