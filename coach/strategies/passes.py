"""Running a model over a batch of groups, each rank on its share."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from coach.data.batching import MicroBatch, plan
from coach.data.groups import Continuation, Group
from coach.strategies.world import World

IDLE = [Group((0,), (Continuation.of((0,)),))]
"""What a rank without work runs, since the engines need the same calls on every rank."""


def my_micro_batches(
    model: Any, groups: Sequence[Group], world: World, budget: int, whole_groups: bool = False
) -> list[MicroBatch]:
    """This rank's micro-batches. Every rank gets equally many."""
    return plan(groups, budget, world.size, packed=model.packs, whole_groups=whole_groups)[world.rank]


@torch.no_grad()
def score(model: Any, groups: Sequence[Group], world: World, budget: int, **options: Any) -> list[Tensor]:
    """The model's outputs for each continuation, on the CPU of every rank."""
    micro_batches = my_micro_batches(model, groups, world, budget)
    outputs = [(micro, model(micro.groups or IDLE, **options)) for micro in micro_batches]
    return by_continuation(outputs, world, model.per_token)


def by_continuation(outputs: Iterable[tuple[MicroBatch, Tensor]], world: World, per_token: bool = True) -> list[Tensor]:
    """From each rank's micro-batches and their outputs to each continuation's, on the CPU of every rank."""
    mine: dict[int, Any] = {}
    for micro, output in outputs:
        if micro.groups:
            sizes = [len(own.trained) if per_token else 1 for own in continuations(micro.groups)]
            mine |= {row: part.numpy() for row, part in zip(micro.rows, output.cpu().split(sizes), strict=True)}
    rows = {row: part for theirs in world.all_gather(mine) for row, part in theirs.items()}
    return [torch.from_numpy(rows[row]) for row in range(len(rows))]


def continuations(groups: Sequence[Group]) -> Iterator[Continuation]:
    """All continuations, in the order of a model's outputs."""
    return (own for group in groups for own in group.continuations)
