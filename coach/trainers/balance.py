"""The auxiliary loss that keeps a mixture's experts equally busy, over a batch that is cut into micro-batches.

It is N * sum(f * p) over the N experts, with f the share of tokens that go to an expert and p its mean router
probability. Only once f is known for the whole batch is that a sum over tokens, which micro-batches can add up.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from coach.data.batching import MicroBatch
from coach.models.experts import Routing
from coach.strategies.passes import IDLE
from coach.strategies.world import World

METRIC = "router_aux_loss"

Work = tuple[MicroBatch, Mapping[str, Any]]
"""A micro-batch, and the keywords for the model's forward."""


class Balance:
    """Runs the forward passes of one batch. Every rank makes the same calls."""

    def __init__(self, model: Any, work: Sequence[Work], world: World, learning: bool) -> None:
        self._model, self._world = model, world
        self._coefficient = model.router_aux_loss_coef if learning else 0
        self._seen: list[Tensor] = []
        self._whole: Tensor | None = None
        if self._coefficient and len(work) > 1:  # the first backward comes before the last forward
            with torch.no_grad():
                self._whole = self._added_up([self._route(*one)[1] for one in work])

    def forward(self, micro: MicroBatch, options: Mapping[str, Any]) -> tuple[Tensor, Tensor | float]:
        """The model's outputs, and this micro-batch's part of the weighted auxiliary loss."""
        if self._model.router_aux_loss_coef is None:
            return self._model(micro.groups or IDLE, **options), 0.0
        outputs, sums = self._route(micro, options)
        self._seen.append(sums.detach())
        if not self._coefficient:
            return outputs, 0.0
        whole = self._added_up(self._seen) if self._whole is None else self._whole
        return outputs, self._coefficient * _loss(whole, sums[1])

    def metrics(self) -> dict[str, float]:
        """The auxiliary loss of the whole batch, if the model has one."""
        if not self._seen:
            return {}
        whole = self._added_up(self._seen)
        return {METRIC: float(_loss(whole, whole[1]))}

    def _route(self, micro: MicroBatch, options: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
        routing = Routing()
        outputs = self._model(micro.groups or IDLE, routing=routing, **options)
        return outputs, routing.sums * bool(micro.groups)

    def _added_up(self, sums: list[Tensor]) -> Tensor:
        return self._world.all_reduce(torch.stack(sums).double().sum(dim=0))


def _loss(whole: Tensor, probabilities: Tensor) -> Tensor:
    """The part that the summed `probabilities` have in the loss of a batch whose `Routing.sums` are `whole`."""
    decisions = whole[1].sum()  # each layer's probabilities for a token add up to 1
    weights = len(probabilities) * whole[0] / decisions**2
    return (weights.to(probabilities.dtype) * probabilities).sum()
