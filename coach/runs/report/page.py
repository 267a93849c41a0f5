"""The page. Its text is escaped by Jinja, and its charts are drawn in the browser by Plotly, which it embeds."""

import json
import logging
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from coach.config.base import PRIVATE
from coach.errors import CoachError
from coach.runs import files
from coach.runs.report import charts, tables, texts
from coach.runs.report.reading import read_runs

log = logging.getLogger(__name__)

REPORT = "report.html"

_MARK = b'<meta name="generator" content="coach">'


def write_report(runs: Sequence[str | Path] | str | Path, output: str | Path | None = None) -> Path:
    """Write a page about the run folders `runs`, finished or not, and give its path.

    By default that is report.html in the folder of a single run, and for several runs in the working directory.
    """
    from plotly.offline import get_plotlyjs

    paths = [runs] if isinstance(runs, str | Path) else runs
    found = read_runs(paths)
    path = Path(output or Path(paths[0] if len(found) == 1 else "", REPORT))
    with files.writing(path):
        if path.is_dir() or (path.exists() and not _is_report(path)):
            raise CoachError(f"{path} exists and is not a report: give the output another name")
    page = _template().render(runs=found, charts=charts, tables=tables, texts=texts, plotly=get_plotlyjs())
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
    environment.globals["private"] = PRIVATE
    return environment.get_template("page.html")


def _number(value: Any) -> str:
    if not charts.is_number(value):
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
