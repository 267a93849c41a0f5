"""From a batch and its loss to gradients that do not depend on the micro-batch size or the number of ranks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from coach.data import Group
from coach.data.batching import MicroBatch
from coach.errors import CoachError
from coach.models.transfer import to_device
from coach.strategies.passes import continuations, my_micro_batches
from coach.strategies.prepared import PreparedOptimizer
from coach.strategies.world import World
from coach.trainers.balance import METRIC, Balance


@dataclass(frozen=True)
class Term:
    """A sum over the batch, which is divided by `count`. With a coefficient of 0 it is only logged."""

    count: float
    coefficient: float = 1.0


@dataclass(frozen=True)
class Objective:
    """What one model learns from one batch. Every rank builds the same."""

    groups: Sequence[Group]
    terms: Mapping[str, Term]
    loss: Callable[[Tensor, MicroBatch], Mapping[str, Tensor]]
    """From the model's outputs on a micro-batch to each term's summands."""
    options: Mapping[str, Any] = field(default_factory=dict)
    """Keywords for the model's forward."""
    whole_groups: bool = False
    """Whether the loss couples a group's continuations, as a pair's does."""


def run_objectives(
    model: Any, objectives: Sequence[Objective], world: World, budget: int, optimizer: PreparedOptimizer | None = None
) -> dict[str, float]:
    """Each term's mean over the whole batch, and their weighted sum as `loss`. With `optimizer`, its gradient too.

    A mixture of experts adds its routers' auxiliary loss as one more term.
    """
    work = [
        (o, micro) for o in objectives for micro in my_micro_batches(model, o.groups, world, budget, o.whole_groups)
    ]
    terms = {name: term for objective in objectives for name, term in objective.terms.items()}
    failure: CoachError | None = None
    sums = torch.zeros(len(terms) + 1, dtype=torch.float64, device=world.device)
    balance = Balance(model, [(micro, o.options) for o, micro in work], world, learning=optimizer is not None)
    for number, (objective, micro) in enumerate(work, 1):
        more = optimizer is not None and number < len(work)
        with model.engine.accumulating() if more else nullcontext(), torch.set_grad_enabled(optimizer is not None):
            outputs, auxiliary = balance.forward(micro, objective.options)
            try:
                parts = objective.loss(outputs, micro) if micro.groups and not failure else {}
            except (
                CoachError
            ) as error:  # a user's loss may fail on one rank, while the others wait in the backward pass
                failure, parts, sums[-1] = error, {}, 1
            # The empty sum is 0, but leads back to every parameter, so a rank without work joins in the backward pass.
            loss = outputs[:0].sum() + auxiliary
            for index, (name, term) in enumerate(terms.items()):
                if name in parts:
                    mean = parts[name].sum() / term.count
                    sums[index] += mean.detach()
                    loss = loss + term.coefficient * mean if term.coefficient else loss
            if optimizer is not None:
                optimizer.backward(loss * world.size)  # the engines average over the ranks
    *totals, failures = world.all_reduce(sums).tolist()
    if failures:
        with world.failing_together():
            if failure:
                raise failure
    means = dict(zip(terms, totals, strict=True))
    coefficients = {name: term.coefficient for name, term in terms.items()} | {METRIC: model.router_aux_loss_coef}
    means |= balance.metrics()
    return {"loss": sum(weight * means[name] for name, weight in coefficients.items() if weight)} | means


def take(per_row: Sequence[Tensor], micro: MicroBatch, like: Tensor) -> Tensor:
    """The tensors of the micro-batch's continuations, end to end and on the device of `like`."""
    return to_device(torch.cat([per_row[row] for row in micro.rows]), like.device)


def trained_tokens(groups: Sequence[Group]) -> int:
    """How many tokens have a weight."""
    return sum(len(own.weights) - own.weights.count(0) for own in continuations(groups))


def cross_entropy(groups: Sequence[Group], name: str, coefficient: float = 1.0) -> Objective:
    """The weighted negative log-likelihood, divided by the number of trained tokens."""

    def loss(log_probs: Tensor, micro: MicroBatch) -> dict[str, Tensor]:
        return {name: -_weighted(log_probs, micro.groups)}

    return Objective(groups, {name: Term(trained_tokens(groups), coefficient)}, loss)


def log_likelihoods(log_probs: Tensor, groups: Sequence[Group]) -> Tensor:
    """From an actor's outputs, [weighted tokens], to each continuation's weighted sum, [continuations]."""
    return sums_of(_weighted(log_probs, groups), [len(own.trained) for own in continuations(groups)])


def sums_of(values: Tensor, sizes: list[int]) -> Tensor:
    """[sizes] The sums of consecutive parts of `values`."""
    return torch.stack([part.sum() for part in values.split(sizes)])


def _weighted(log_probs: Tensor, groups: Sequence[Group]) -> Tensor:
    weights = [weight for own in continuations(groups) for weight in own.weights if weight]
    return log_probs * to_device(weights, log_probs.device, log_probs.dtype)
