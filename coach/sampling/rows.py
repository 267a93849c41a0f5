"""A sequence that is being sampled, and what a cache does for such rows."""

from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, Protocol

from torch import Tensor

from coach.sampling.sampler import Request

BURST = 16
"""An accelerator draws so many tokens a row before the host reads them. Those after a row's end are thrown away."""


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


class Drawn(NamedTuple):
    """A row's next tokens. One is -1 where the logits were not numbers, and those after the row's end mean nothing."""

    ids: list[int]
    log_probs: list[float]


def read_draws(draws: Tensor) -> list[Drawn]:
    """Each row's part of `draws`, which is [steps, tokens and log-probabilities, rows] so that one read gives both."""
    tokens, log_probs = draws.cpu().permute(1, 2, 0)
    return list(map(Drawn, tokens.long().tolist(), log_probs.tolist()))


class Decoder(Protocol):
    """Runs a model on rows that grow, with a key-value cache that they queue for."""

    def add(self, row: Row, unchanged: int) -> None:
        """Serve `row` from now on. If it was paused, its first `unchanged` ids are as they were then."""

    def decode(self, steps: int) -> list[tuple[Row, Drawn]]:
        """Draw up to `steps` tokens for each row that has room. The host reads them together, at the end."""

    def pause(self, row: Row) -> None:
        """Stop serving `row`, which may come back."""

    def drop(self, row: Row) -> None:
        """Forget a paused row."""
