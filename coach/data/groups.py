"""The one record that every model scores and every trainer learns from."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, pairwise

from coach.errors import CoachError


@dataclass(frozen=True)
class Continuation:
    """Token ids with a weight each. Weight 0 marks context, such as an observation or a user's turn."""

    ids: tuple[int, ...]
    weights: tuple[float, ...]

    def __post_init__(self) -> None:
        if not self.ids or len(self.ids) != len(self.weights):
            raise CoachError(
                f"a continuation needs at least one token and a weight for each, not {len(self.ids)} ids and "
                f"{len(self.weights)} weights"
            )

    @classmethod
    def of(cls, ids: tuple[int, ...]) -> "Continuation":
        """A continuation in which every token has weight 1."""
        return cls(ids, (1.0,) * len(ids))

    @property
    def trained(self) -> list[int]:
        """The positions of the weighted tokens."""
        return [position for position, weight in enumerate(self.weights) if weight]


@dataclass(frozen=True)
class Group:
    """A prefix and its continuations: one for an SFT row, two for a preference pair, n for n samples of a prompt."""

    prefix: tuple[int, ...]
    continuations: tuple[Continuation, ...]
    sizes: tuple[int, ...] = ()
    """How many continuations each completion has, if not one. A completion of several turns takes several where the
    chat template rewrites earlier turns."""

    def __post_init__(self) -> None:
        if not self.prefix or not self.continuations:
            raise CoachError("a group needs a prefix of at least one token, and at least one continuation")
        if self.sizes and (min(self.sizes) < 1 or sum(self.sizes) != len(self.continuations)):
            raise CoachError(f"the sizes {self.sizes} do not divide {len(self.continuations)} continuations")

    @classmethod
    def of(cls, prefix: tuple[int, ...], completions: Sequence[Sequence[Continuation]]) -> "Group":
        """The group whose `completions` these are."""
        sizes = tuple(map(len, completions))
        return cls(prefix, tuple(chain.from_iterable(completions)), sizes if set(sizes) != {1} else ())

    @property
    def completions(self) -> list[tuple[Continuation, ...]]:
        """The continuations of each completion. Those of a pair are its chosen and its rejected side."""
        ends = accumulate(self.sizes or [1] * len(self.continuations), initial=0)
        return [self.continuations[start:end] for start, end in pairwise(ends)]

    def last_turns(self) -> "Group":
        """With the last continuation of each completion: the whole conversation, which a reward model scores."""
        return Group(self.prefix, tuple(completion[-1] for completion in self.completions))
