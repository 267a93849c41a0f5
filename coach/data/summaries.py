"""Mind2Web and MoTIF rows as SummAct's task: from a user's actions, write the goal."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from coach.config.data import DataConfig, SupervisedDataConfig
from coach.data.cells import to_text
from coach.data.messages import Example, Span
from coach.errors import CoachError


class _Layout(NamedTuple):
    headers: dict[str, str]
    actions: str
    goal: str

    @property
    def columns(self) -> list[str]:
        return [*self.headers.values(), self.actions, "steps", self.goal]


LAYOUTS = {
    "Mind2Web": _Layout(
        {"Website": "website_en", "Domain": "domain_en", "Sub-domain": "subdomain_en"},
        "task_subintention",
        "task_description",
    ),
    "MoTIF": _Layout({"Application": "app"}, "instr", "goal"),
}
COLUMNS = {column for layout in LAYOUTS.values() for column in layout.columns}

MARK = "[SUMMARY] "
_WORD = re.compile(r"\w+")


class SummaryReader:
    """Writes the prompt, and weights the words of the goal that the actions contain."""

    def __init__(self, config: DataConfig) -> None:
        self._weight = action_weight(config)
        self._before, self._after = prompt_frame(config)

    def layout_of(self, row: dict[str, Any]) -> str | None:
        """The name of the row's layout, if it is one of these."""
        for name, layout in LAYOUTS.items():
            if layout.actions in row and layout.goal in row:
                return name
        return None

    def read(self, row: dict[str, Any], name: str) -> Example:
        """The row as a plain prompt and completion."""
        layout = LAYOUTS[name]
        sections = layout.headers | {
            "Actions (Each line is one action)": layout.actions,
            "Sub-intentions summarised from these actions": "steps",
        }
        if missing := [column for column in sections.values() if column not in row]:
            raise CoachError(f"a {name} row needs {', '.join(missing)} too")
        body = "".join(f"## {header}:\n{_lines(row[column], column)}\n\n" for header, column in sections.items())
        goal = to_text(row[layout.goal], layout.goal)
        target = MARK + goal[:1].upper() + goal[1:]
        acted = set(_WORD.findall(_lines(row[layout.actions], layout.actions).casefold()))
        words = _WORD.finditer(target, len(MARK))
        spans = [Span(*word.span(), self._weight) for word in words if word[0].casefold() in acted]
        return Example(self._before + body + self._after, [target if goal else ""], spans=[spans])


def action_weight(config: DataConfig) -> float:
    """The weight of a word that the actions contain."""
    return float(config.action_weight) if isinstance(config, SupervisedDataConfig) else 1.0


def prompt_frame(config: DataConfig) -> tuple[str, str]:
    """The text before and after the body of a prompt."""
    if config.prompt_file is None:
        return "", ""
    try:
        parts = Path(config.prompt_file).read_text("utf-8-sig").split("===")
    except (OSError, UnicodeError) as error:
        raise CoachError(f"{config.prompt_file}: cannot read the prompt file: {error}") from None
    if len(parts) != 2:
        raise CoachError(
            f"{config.prompt_file}: a prompt file needs one ===, where the actions go, not {len(parts) - 1}"
        )
    return parts[0], parts[1]


def _lines(value: Any, column: str) -> str:
    if isinstance(value, list | tuple):
        return "\n".join(f"- {to_text(item, column)}" for item in value)
    return to_text(value, column)
