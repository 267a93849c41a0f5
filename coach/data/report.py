"""What became of the rows."""

from collections import Counter
from dataclasses import dataclass, field, fields
from typing import Any

_MOST_NAMES = 40


@dataclass
class Report:
    """Every row is accounted for: kept = read + added - dropped - left_out - held_out + repeated."""

    read: int = 0
    added: int = 0
    """Further rows from conversations whose earlier turns the template rewrites."""
    left_out: int = 0
    """By a proportion below 1."""
    held_out: int = 0
    repeated: int = 0
    """By a proportion above 1."""
    kept: int = 0
    desirable: int = 0
    """The completions in the kept rows whose label is true."""
    undesirable: int = 0
    conversations: int = 0
    """The rows read that went through the chat template."""
    capped: int = 0
    """The sources that have more rows than `max_rows`."""
    layouts: Counter[str] = field(default_factory=Counter)
    cut: Counter[str] = field(default_factory=Counter)
    dropped: Counter[str] = field(default_factory=Counter)
    first_dropped: dict[str, str] = field(default_factory=dict)
    """For each reason, where the first such row is."""
    mapped: Counter[str] = field(default_factory=Counter)
    """For each name in the `columns` setting, the sources that have its column."""
    unread: Counter[str] = field(default_factory=Counter)
    """The columns and the keys of messages that nothing reads, each with the rows that have it."""
    for_rewards: Counter[str] = field(default_factory=Counter)
    """Likewise, the columns of prompts that only a reward can read."""
    with_tools: int = 0
    """The prompts that list their own tools."""
    notes: Counter[str] = field(default_factory=Counter)
    """Where the rows are not what the chat template alone would make of them."""

    @property
    def layout(self) -> str:
        """The layouts found, the commonest first."""
        return ", ".join(name for name, _ in self.layouts.most_common())

    def drop(self, reason: str, place: str, count: int = 1) -> None:
        """Count rows that are not trained on."""
        self.dropped[reason] += count
        self.first_dropped.setdefault(reason, place)

    def __add__(self, other: "Report") -> "Report":
        summed = {name: value + getattr(other, name) for name, value in vars(self).items() if name != "first_dropped"}
        return Report(**summed, first_dropped=other.first_dropped | self.first_dropped)

    @property
    def remarks(self) -> list[tuple[str, str]]:
        """What else a user should know about the rows, each with a heading."""
        names = {"Not read": self.unread, "For rewards only": self.for_rewards}
        listed = [(heading, _listed(found)) for heading, found in names.items() if found]
        return listed + [("Note", f"{_rows(count)}: {note}") for note, count in sorted(self.notes.items())]

    def __str__(self) -> str:
        return "\n  ".join([self.summary, *(f"{heading}: {text}" for heading, text in self.remarks)])

    @property
    def summary(self) -> str:
        """The counts, in one line."""
        counts = {
            "added by splitting conversations": self.added,
            "left out by a proportion": self.left_out,
            "repeated by a proportion": self.repeated,
            "held out": self.held_out,
            **{f"cut ({reason})": count for reason, count in self.cut.items()},
            **{f"dropped ({reason})": count for reason, count in self.dropped.items()},
        }
        parts = [f"{self.read:,} read" + (" (stopped at max_rows)" if self.capped else "")]
        parts += [f"{count:,} {what}" for what, count in counts.items() if count]
        labels = f"; {self.desirable:,} desirable and {self.undesirable:,} undesirable completions"
        return f"{_rows(self.kept)} of {self.layout}: {', '.join(parts)}" + labels * any(
            (self.desirable, self.undesirable)
        )

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Report":
        """The report whose `vars` these are."""
        counters: dict[str, Any] = {
            item.name: Counter(values[item.name]) for item in fields(cls) if item.default_factory is Counter
        }
        return cls(**values | counters)


def _rows(count: int) -> str:
    return f"{count:,} row{'' if count == 1 else 's'}"


def _listed(names: Counter[str]) -> str:
    shown = [f"{name} ({_rows(count)})" for name, count in names.most_common(_MOST_NAMES)]
    return ", ".join(shown) + (f", and {len(names) - len(shown):,} more" if len(names) > len(shown) else "")
