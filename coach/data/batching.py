"""Which rows a batch has, and how it is cut into micro-batches by a token budget and split between the ranks."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from coach.data.groups import Group
from coach.keys import permutation


def drawn(size: int, start: int, count: int, *key: int | str) -> list[int]:
    """The rows of draws `start` to `start + count` from `size` rows, which each epoch shuffles anew.

    The order depends only on the key and the epoch, so a position in the data is one integer.
    """
    return [int(_epoch(size, draw // size, key)[draw % size]) for draw in range(start, start + count)]


@lru_cache(maxsize=4)
def _epoch(size: int, epoch: int, key: tuple[int | str, ...]) -> np.ndarray:
    return permutation(size, *key, "order", epoch)


@dataclass
class MicroBatch:
    """The groups of one forward pass. `rows` numbers their continuations within the whole batch."""

    groups: list[Group] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    tokens: int = 0
    longest: int = 0

    def joined(self, other: "MicroBatch") -> "MicroBatch":
        """This micro-batch followed by `other`."""
        longest = max(self.longest, other.longest)
        return MicroBatch(self.groups + other.groups, self.rows + other.rows, self.tokens + other.tokens, longest)


def plan(
    groups: Sequence[Group], budget: int, ranks: int, *, packed: bool, whole_groups: bool = False
) -> list[list[MicroBatch]]:
    """For each rank, equally many micro-batches of at most `budget` tokens. Some may be empty.

    A large group splits, repeating its prefix, unless `whole_groups`. What cannot split goes alone, whatever its size.
    """

    def cost(*parts: MicroBatch) -> int:
        if packed:
            return sum(part.tokens for part in parts)
        return sum(len(part.rows) for part in parts) * max(part.longest for part in parts)

    pieces = list(_pieces(groups, math.inf, math.inf, packed))
    if not whole_groups:
        # A group also splits where it would exceed a rank's share, so that a few large groups keep all ranks busy.
        share = math.ceil(sum(map(cost, pieces)) / ranks)
        pieces = list(_pieces(groups, budget, share, packed))
    pieces.sort(key=cost if packed else lambda piece: piece.longest, reverse=True)
    # Largest first, each piece goes to the least loaded rank, into the first of its micro-batches that has room.
    by_rank: list[list[MicroBatch]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for piece in pieces:
        rank = loads.index(min(loads))
        loads[rank] += cost(piece)
        queue = by_rank[rank]
        if (fit := next((i for i, micro in enumerate(queue) if cost(micro, piece) <= budget), None)) is None:
            queue.append(piece)
        else:
            queue[fit] = queue[fit].joined(piece)
    steps = max(map(len, by_rank))
    return [queue + [MicroBatch() for _ in range(steps - len(queue))] for queue in by_rank]


def _pieces(groups: Sequence[Group], budget: float, share: float, packed: bool) -> Iterator[MicroBatch]:
    """Each group, cut into runs of continuations that cost at most `budget`, and `share` without the prefix."""
    first_row = 0
    for group in groups:
        lengths, prefix, start = [len(each.ids) for each in group.continuations], len(group.prefix), 0
        for end in range(1, len(lengths) + 1):
            grown = lengths[start : end + 1]
            size = prefix + sum(grown) if packed else (prefix + max(grown)) * len(grown)
            if end == len(lengths) or size > budget or size - prefix > share:
                piece, taken = Group(group.prefix, group.continuations[start:end]), lengths[start:end]
                rows = list(range(first_row + start, first_row + end))
                yield MicroBatch([piece], rows, prefix + sum(taken), prefix + max(taken))
                start = end
        first_row += len(lengths)
