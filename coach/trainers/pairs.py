"""The sides of pairs, and what reward models and DPO log about them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from coach.data import Group
from coach.losses.preference import wins
from coach.trainers.objective import Term


def side_sizes(groups: Sequence[Group]) -> list[int]:
    """How many continuations each side has: the first pair's chosen, its rejected, and so on."""
    return [len(side) for group in groups for side in group.completions]


def side_lengths(groups: Sequence[Group]) -> Tensor:
    """[sides] The numbers of trained tokens."""
    return torch.tensor([sum(len(one.trained) for one in side) for group in groups for side in group.completions])


def pair_terms(pairs: int) -> dict[str, Term]:
    """Means over so many pairs, which add nothing to the loss."""
    return dict.fromkeys(("accuracy", "margin", "chosen_reward", "rejected_reward"), Term(pairs, 0))


def pair_summands(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """Their summands, from each side's reward, [pairs]."""
    margin = chosen - rejected
    return {"accuracy": wins(margin), "margin": margin, "chosen_reward": chosen, "rejected_reward": rejected}
