"""The frozen model that a policy is kept close to."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from typing import Any

from torch import Tensor

from coach.data.groups import Group
from coach.errors import CoachError
from coach.models import Actor
from coach.strategies.base import Strategy
from coach.strategies.passes import score
from coach.strategies.prepared import PreparedModel, unwrap
from coach.strategies.world import World

Adapters = dict[tuple[str, str], Tensor | None]
"""A copy of what LoRA trains, by the module and the name of its buffer. None for an adapter that changes nothing."""


class Reference:
    """`model`, or with None the policy as it is when training starts.

    Under LoRA that takes a copy of the adapters alone, and otherwise one of the whole model. Every rank calls every
    method.
    """

    def __init__(self, policy: Any, model: Any, strategy: Strategy | None) -> None:
        if model is not None and not isinstance(unwrap(model), Actor):
            raise CoachError(
                f"the reference must be an Actor, not a {type(unwrap(model)).__name__}. A transformers model becomes "
                "one with `Actor(model)`"
            )
        if model is not None and unwrap(model) is unwrap(policy):
            raise CoachError("the reference is the model that trains: pass None for a copy of it as training starts")
        if strategy and model is not None and not isinstance(model, PreparedModel):
            model = strategy.prepare(model)
        self.model = policy if model is None else model
        self._policy, self._strategy = policy if model is None else None, strategy
        self._adapters = _adapters_of(policy) if model is None and policy.holds_reference else None

    def keep_loaded_adapters(self) -> None:
        """Under LoRA, stand for the policy as `from_pretrained` gave it, whatever weights it has been given since."""
        if self._adapters is not None:
            self._policy, self._adapters = None, {}

    def start(self, stored: str | None) -> str:
        """Take the prepared policy as it is now. Gives the `training_fingerprint` of the model that this stands for.

        `stored` is what it gave in a run that is about to be resumed. If the policy began that run in this process,
        its first reference holds.
        """
        if (policy := self._policy) is None:
            return self.model.training_fingerprint()
        training = stored if policy.starts.get(stored) else policy.training_fingerprint()
        if training != stored or not policy.starts.get(stored):
            # Whole copies are large, so only the latest stays.
            policy.starts = {key: kept if isinstance(kept, dict) else None for key, kept in policy.starts.items()}
            policy.starts[training] = self._copy() if self._adapters is None else _adapters_of(policy)
        if self._adapters is None:
            self.model = policy.starts[training]
        else:
            self._adapters = policy.starts[training]
        return str(training)

    def score(self, groups: Sequence[Group], world: World, budget: int, **options: Any) -> list[Tensor]:
        """The log-probabilities of each continuation's weighted tokens."""
        if self._adapters is not None:
            with _starting_from(self.model, self._adapters):
                return score(self.model, groups, world, budget, **options, reference=True)
        if self.model is self._policy:  # outside a trainer
            self.model = self._copy()
        return score(self.model, groups, world, budget, **options)

    def _copy(self) -> Any:
        policy: Any = self._policy
        prepared = isinstance(policy, PreparedModel)
        with policy.engine.gathered() if prepared else nullcontext(policy) as whole:
            copy = deepcopy(whole).requires_grad_(False)
        if not (prepared and self._strategy):
            return copy
        copy = self._strategy.prepare(copy)
        copy.engine.fingerprint = policy.engine.fingerprint  # its own would depend on the precision
        return copy


def _adapters_of(policy: Any) -> Adapters:
    names = [name for name, _ in unwrap(policy).named_parameters() if ".lora_" in name]
    state = policy.engine.state_dict(names=names) if isinstance(policy, PreparedModel) else policy.state_dict()
    idle = {name.removesuffix(".lora_B") for name in names if name.endswith(".lora_B") and not state[name].any()}
    return {
        (module, f"start_{kind}"): None if module in idle else state[name].to(policy.device, copy=True)
        for name in names
        for module, _, kind in [name.rpartition(".lora_")]
    }


@contextmanager
def _starting_from(policy: Any, adapters: Adapters) -> Iterator[None]:
    """Several trainers may share one policy, each with a start of its own."""
    modules = dict(unwrap(policy).named_modules())

    def put(buffers: Adapters) -> None:
        for (module, name), value in buffers.items():
            setattr(modules[module], name, value)

    before = {(module, name): getattr(modules[module], name) for module, name in adapters}
    put(adapters)
    try:
        yield
    finally:
        put(before)
