"""A sequence that is being sampled, and what a cache does for such rows."""

from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from torch import Tensor

from coach.sampling.sampler import Request


@dataclass(eq=False)
class Row:
    """One response, or the turns of one episode."""

    request: Request
    """Its latest."""
    ids: list[int] = field(default_factory=list)
    """The prompt, and then what was drawn after it."""
    log_probs: list[float] = field(default_factory=list)
    number: int = field(default_factory=count().__next__)
    """Older rows are served first."""

    @property
    def start(self) -> int:
        """The length of the prompt."""
        return len(self.request.prompt)

    @property
    def limit(self) -> int:
        """The length at which the response is cut."""
        return self.start + self.request.max_new_tokens

    @property
    def position(self) -> int:
        """The tokens drawn in all turns. With the request's key it names the next draw."""
        return self.request.position + len(self.log_probs)

    @property
    def response(self) -> list[int]:
        """What was drawn after the prompt."""
        return self.ids[self.start :]


class Decoder(Protocol):
    """Runs a model on rows that grow, with a key-value cache that they queue for."""

    def add(self, row: Row, unchanged: int) -> None:
        """Serve `row` from now on. If it was paused, its first `unchanged` ids are as they were then."""

    def advance(self) -> tuple[list[Row], Tensor | None]:
        """The rows that have room, and the state after the last id of each: [rows, width]."""

    def run_ahead(self, rows: list[Row], tokens: Tensor) -> Tensor | None:
        """The states of the last `advance`'s rows after one more token each, which the host has not seen yet.

        None if the rows must go through `advance` instead.
        """

    def pause(self, row: Row) -> None:
        """Stop serving `row`, which may come back."""

    def drop(self, row: Row) -> None:
        """Forget a paused row."""
