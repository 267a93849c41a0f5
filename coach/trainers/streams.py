"""The order in which a run draws its rows, and how far it has come."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from coach.data import Group, Prompt, Rows
from coach.data.batching import drawn
from coach.data.streaming import StreamedRows

T = TypeVar("T", Group, Prompt)


@dataclass
class Stream(Generic[T]):
    """Rows in an order that `key` names, shuffled anew for each epoch. Its state is the number that were drawn."""

    rows: Rows[T]
    key: tuple[int | str, ...]
    drawn: int = 0

    def __getitem__(self, number: int) -> T:
        return self.rows[number]

    @property
    def size(self) -> int:
        """The draws in an epoch."""
        return len(self.rows)

    def numbers(self, first_draw: int, count: int) -> list[int]:
        """The numbers of the rows of those draws."""
        return drawn(self.size, first_draw, count, *self.key)

    def take(self, count: int) -> list[int]:
        """The numbers of the next `count` rows."""
        self.drawn += count
        return self.numbers(self.drawn - count, count)

    def state(self) -> dict[str, Any] | None:
        """What a resume needs beside `drawn`."""
        return None

    def seek(self, draw: int, state: dict[str, Any] | None) -> None:
        """Go on from there."""
        self.drawn = draw

    def metrics(self) -> dict[str, float]:
        """What a step logs about the rows so far."""
        return {}

    def first(self, count: int) -> list[T]:
        """The rows that the first epoch begins with."""
        return [self.rows[number] for number in drawn(len(self.rows), 0, min(count, len(self.rows)), *self.key)]


class EndlessStream(Stream[T]):
    """For streaming. It has one epoch, in which a row's number is that of its draw."""

    rows: StreamedRows[T]
    size = 2**52

    def __getitem__(self, number: int) -> T:
        return self.rows.stream[number]

    def numbers(self, first_draw: int, count: int) -> list[int]:
        return list(range(first_draw, first_draw + count))

    def state(self) -> dict[str, Any] | None:
        return self.rows.stream.state(self.drawn)

    def seek(self, draw: int, state: dict[str, Any] | None) -> None:
        super().seek(draw, state)
        self.rows.stream.seek(draw, state)

    def metrics(self) -> dict[str, float]:
        return {"dropped_rows": self.rows.stream.dropped(self.drawn - 1)}
