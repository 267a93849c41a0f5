"""From objectives to gradients that depend on neither the micro-batch size nor the number of ranks."""

from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from coach.algorithms import Batch, Objective
from coach.data.batching import MicroBatch
from coach.errors import CoachError, is_out_of_memory
from coach.models.scorer import Routing
from coach.models.transfer import to_device
from coach.strategies.prepared import IDLE, PreparedModel, PreparedOptimizer, my_micro_batches
from coach.strategies.recovery import MemoryGuard
from coach.strategies.reference import Reference
from coach.strategies.world import World
from coach.watchdog import Wait

ROUTER_METRIC = "router_aux_loss"


def run_objectives(
    model: PreparedModel,
    objectives: Sequence[Objective],
    world: World,
    budget: int,
    optimizer: PreparedOptimizer | None = None,
    frozen: Mapping[str, Reference] | None = None,
) -> dict[str, float]:
    """Each term's mean over the whole batch, and their weighted sum as `loss`. With `optimizer`, its gradient too.

    `frozen` has the frozen models by role. A mixture of experts adds its routers' auxiliary loss.
    After `MicroBatchTooLarge` the gradients are zero on all ranks.
    """
    frozen = frozen or {}
    work = [
        (split, micro)
        for split in (_SplitObjective(objective, model, frozen) for objective in objectives)
        for micro in my_micro_batches(model, split.objective.groups, world, budget, split.whole_groups)
    ]
    terms = {name: term for objective in objectives for name, term in objective.terms.items()}
    errors: list[Exception] = []
    sums = torch.zeros(len(terms) + 1, dtype=torch.float64, device=world.device)
    others = [frozen[objective.frozen].model for objective in objectives if objective.frozen]
    guard = MemoryGuard([model, *others], world, [(micro, split.whole_groups) for split, micro in work])
    routers = _RouterLoss(model, world, learning=optimizer is not None)

    # A pipeline's stage is ahead by as many forward passes as there are stages after it: the 1F1B schedule.
    awaiting_backward, lead = deque[tuple[Tensor, MicroBatch]](), world.pipeline.size - 1 - world.pipeline.rank

    def forward(split: _SplitObjective, micro: MicroBatch, **options: Any) -> Tensor:
        return guard.forward(partial(split.forward, **options), micro)

    def run(split: _SplitObjective, micro: MicroBatch, last: bool) -> None:
        outputs, auxiliary = routers.forward(partial(forward, split, micro), micro)
        # The empty sum is 0, but leads back to every parameter, so a rank without work joins in the backward pass.
        loss = outputs[:0].sum() + auxiliary
        with guard.catching(micro):
            try:
                has_loss = micro.groups and world.pipeline.is_last and not (errors or guard.failed)
                summands = split.loss(outputs, micro) if has_loss else {}
            except Exception as error:  # a user's loss may fail on one rank, while the others wait in backward
                if is_out_of_memory(error):
                    raise
                errors.append(error)
                summands = {}
            for index, (name, term) in enumerate(terms.items()):
                if name in summands:
                    mean = summands[name].sum() / term.count
                    sums[index] += mean.detach()
                    loss = loss + term.coefficient * mean if term.coefficient else loss
        if optimizer is not None:  # the engines average over the ranks
            awaiting_backward.append((loss * world.data.size, micro))
            while len(awaiting_backward) > (0 if last else lead):
                loss, micro = awaiting_backward.popleft()
                guard.backward(partial(optimizer.backward, loss), micro, last)

    routers.look_ahead([partial(forward, split, micro) for split, micro in work], [micro for _, micro in work])
    for number, (split, micro) in enumerate(work, 1):
        more = optimizer is not None and number < len(work)
        with model.engine.accumulating() if more else nullcontext(), torch.set_grad_enabled(optimizer is not None):
            run(split, micro, last=not more)
    if optimizer is not None:
        guard.complete_backward(optimizer.backward, lambda: run(work[-1][0], MicroBatch(), last=True))
    if not world.reports_outputs:
        sums.zero_()
    if errors or guard.failed:
        sums[-1] = 1
    *totals, failures = world.all_reduce(sums).tolist()
    if failures:
        if optimizer is not None:
            optimizer.zero_grad()
        with world.failing_together():
            if errors:
                raise errors[0]
        guard.check()
    means = dict(zip(terms, totals, strict=True)) | routers.metrics()
    weights = {name: term.coefficient for name, term in terms.items()} | {ROUTER_METRIC: model.router_aux_loss_coef}
    return {"loss": sum(weight * means[name] for name, weight in weights.items() if weight)} | means


def check_terms(objectives: Sequence[Objective], first_role: str) -> None:
    """Refuse names that would make two sums one, or hide one in the metrics."""
    terms = [(name, term, objective.role) for objective in objectives for name, term in objective.terms.items()]
    if repeated := [name for name, count in Counter(name for name, _, _ in terms).items() if count > 1]:
        raise CoachError(f"two objectives have a term named {repeated[0]!r}: give each a name of its own")
    weighted = [name for name, term, role in terms if term.coefficient and role in (None, first_role)]
    if weighted != ["loss"] and any(name == "loss" for name, _, _ in terms):
        raise CoachError(f"`loss` is the sum of the {first_role}'s terms, so only its sole term may have that name")


class _SplitObjective:
    """An objective whose inputs are cut up by continuation or by completion, for whichever micro-batch has those."""

    def __init__(self, objective: Objective, model: PreparedModel, frozen: Mapping[str, Reference]) -> None:
        self.objective, self._model, self._frozen = objective, model, frozen
        self.whole_groups = objective.per == "completion"
        if not model.per_token and not self.whole_groups:
            raise CoachError("a reward model gives a score for each completion: give its objective per='completion'")
        if objective.frozen and not (objective.from_logits and objective.frozen in frozen):
            raise CoachError(f"an objective's frozen needs from_logits, and one of the roles {', '.join(frozen)}")
        if objective.frozen and frozen[objective.frozen].model.context is not model.context:
            raise CoachError(f"the {objective.frozen} takes the padded path, so context_parallel cannot split it")
        batch, groups = Batch(objective.groups), objective.groups
        sizes = [len(continuation.trained) for group in groups for continuation in group.continuations]
        self._lengths, self._weights = batch.lengths.tolist(), batch.weights.split(sizes)
        completions = [completion for group in groups for completion in group.completions]
        self._completion_of = [number for number, completion in enumerate(completions) for _ in completion]
        sizes = [1] * len(completions) if self.whole_groups else sizes
        for name, values in objective.inputs.items():
            if len(values) != sum(sizes):
                raise CoachError(f"the input {name} has {len(values)} values, for {sum(sizes)} {objective.per}s")
        self._inputs = {name: torch.as_tensor(values).split(sizes) for name, values in objective.inputs.items()}

    def forward(self, micro: MicroBatch, **options: Any) -> Tensor:
        """The model's outputs. Every rank calls it, also one without work."""
        objective, groups = self.objective, micro.groups or IDLE
        if from_logits := objective.from_logits:
            with torch.no_grad():
                others = [self._frozen[objective.frozen].forward(groups, lazy_logits=True)] if objective.frozen else []

            def reduce(logits: Tensor, positions: slice) -> Tensor:
                chunks = (logits, *(other(positions) for other in others))
                return from_logits(*(chunk / objective.temperature for chunk in chunks))

            options["reduce_logits"] = reduce
        elif objective.temperature != 1 or objective.entropy:
            options |= {"temperature": objective.temperature, "entropy": objective.entropy}
        return self._model(groups, **options)

    def loss(self, outputs: Tensor, micro: MicroBatch) -> Mapping[str, Tensor]:
        """Each term's summands."""

        def taken(parts: Sequence[Tensor], numbers: Sequence[int]) -> Tensor:
            return to_device(torch.cat([parts[number] for number in numbers]), outputs.device)

        objective, numbers = self.objective, micro.rows
        columns = list(outputs.unbind(1)) if objective.entropy else [outputs]
        if self.whole_groups:
            numbers = list(dict.fromkeys(self._completion_of[row] for row in micro.rows))
        if self.whole_groups and self._model.per_token:
            weights, lengths = taken(self._weights, micro.rows), [self._lengths[number] for number in numbers]
            columns = [torch.stack([part.sum() for part in (column * weights).split(lengths)]) for column in columns]
        inputs = {name: taken(parts, numbers) for name, parts in self._inputs.items()}
        with Wait("the algorithm's loss"):
            summands = objective.loss(columns[0], **inputs, **{"entropy": columns[1]} if objective.entropy else {})
        if not isinstance(summands, Mapping) or summands.keys() != objective.terms.keys():
            found = ", ".join(summands) if isinstance(summands, Mapping) else f"a {type(summands).__name__}"
            raise CoachError(f"the loss must give a dict with the terms {', '.join(objective.terms)}, not {found}")
        return summands


class _RouterLoss:
    """The auxiliary loss that keeps a mixture's experts equally busy, over a batch that is cut into micro-batches.

    It is N * sum(f * p) over the N experts, with f the share of tokens that go to an expert and p its mean router
    probability. Only once f is known for the whole batch is that a sum over tokens, which micro-batches can add up.
    """

    def __init__(self, model: PreparedModel, world: World, learning: bool) -> None:
        self._has_routers, self._world = model.router_aux_loss_coef is not None, world
        self._coefficient = model.router_aux_loss_coef if learning else 0
        self._seen: list[Tensor] = []
        self._whole: Tensor | None = None

    @torch.no_grad()
    def look_ahead(self, forwards: Sequence[Callable[..., Tensor]], micro_batches: Sequence[MicroBatch]) -> None:
        """Find f in a first pass, if the first backward comes before the last forward."""
        if self._coefficient and len(forwards) > 1:
            self._whole = self._total([_route(*work)[1] for work in zip(forwards, micro_batches, strict=True)])

    def forward(self, forward: Callable[..., Tensor], micro: MicroBatch) -> tuple[Tensor, Tensor | float]:
        """The model's outputs, and this micro-batch's part of the weighted auxiliary loss."""
        if not self._has_routers:
            return forward(), 0.0
        outputs, sums = _route(forward, micro)
        self._seen.append(sums.detach())
        if not self._coefficient:
            return outputs, 0.0
        whole = self._total(self._seen) if self._whole is None else self._whole
        return outputs, self._coefficient * _balance(whole, sums[1])

    def metrics(self) -> dict[str, float]:
        """The auxiliary loss of the whole batch, if the model has one."""
        if not self._seen:
            return {}
        whole = self._total(self._seen)
        return {ROUTER_METRIC: float(_balance(whole, whole[1]))}

    def _total(self, sums: list[Tensor]) -> Tensor:
        return self._world.pipeline.all_reduce(self._world.data.all_reduce(torch.stack(sums).double().sum(dim=0)))


def _route(forward: Callable[..., Tensor], micro: MicroBatch) -> tuple[Tensor, Tensor]:
    outputs = forward(routing=(routing := Routing()))
    return outputs, routing.sums * bool(micro.groups)


def _balance(whole: Tensor, probabilities: Tensor) -> Tensor:
    """The part that the summed `probabilities` have in the loss of a batch whose `Routing.sums` are `whole`."""
    decisions = whole[1].sum()  # each layer's probabilities for a token add up to 1
    weights = len(probabilities) * whole[0] / decisions**2
    return (weights.to(probabilities.dtype) * probabilities).sum()
