"""The frozen model that a policy is kept close to."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from coach.data.groups import Group
from coach.errors import CoachError
from coach.models import Actor
from coach.strategies.base import Strategy
from coach.strategies.prepared import PreparedModel, score, unwrap
from coach.strategies.world import World

Adapters = dict[tuple[str, str], Tensor | None]
"""A copy of what LoRA trains, by the module and the name of its buffer. None for an adapter that changes nothing."""


class Reference:
    """`model`, or with None the policy as it is when training starts.

    Under LoRA that takes a copy of the adapters alone, and otherwise one of the whole model. Every rank calls every
    method.
    """

    def __init__(
        self, policy: Actor | PreparedModel, model: Actor | PreparedModel | None, strategy: Strategy | None
    ) -> None:
        if model is not None and not isinstance(unwrap(model), Actor):
            raise CoachError(
                f"the reference must be an Actor, not a {type(unwrap(model)).__name__}. A transformers model becomes "
                "one with `Actor(model)`"
            )
        if model is not None and unwrap(model) is unwrap(policy):
            raise CoachError("the reference is the model that trains: pass None for a copy of it as training starts")
        if strategy and model is not None and not isinstance(model, PreparedModel):
            model = strategy.prepare(model)
        self.model: Any = policy if model is None else model
        self._policy, self._strategy = policy if model is None else None, strategy
        self._adapters = _copy_adapters(policy) if model is None and policy.holds_reference else None
        self._followed: Any = policy
        self.masters: list[Tensor] | None = None
        """Once it follows the policy: this rank's part of the weights that train there, as `copy_masters` has them."""

    def check_following(self, alpha: float) -> None:
        """Refuse a reference that cannot move toward the policy by `alpha`."""
        policy = self._followed.engine
        if alpha != 1 and any(".lora_" in name for name in policy.trained):
            raise CoachError("a mix of two LoRA adapters is no mix of their models: leave ref_sync_alpha at 1")
        if any(self.model.engine.shapes.get(name) != policy.shapes[name] for name in policy.trained):
            raise CoachError("a reference that follows the policy needs its layers and adapters: leave reference out")

    def follow(self, alpha: float) -> None:
        """Become `alpha` of the policy, and the rest of what this was."""
        self.check_following(alpha)
        policy = self._followed.engine
        masters = policy.copy_masters()
        if alpha != 1:
            masters = list(map(partial(torch.lerp, weight=alpha), self.masters or self._own_masters(), masters))
        self.load(masters)

    def load(self, masters: list[Tensor]) -> None:
        """Take such `masters`, one whole weight at a time."""
        self.masters, policy = masters, self._followed.engine
        pieces = {shard.name: own.to(shard.master.device) for shard, own in zip(policy.shards(), masters, strict=True)}
        if self._adapters is not None:
            self._adapters = _copy_adapters(self._followed, dict(policy.assemble(pieces)))
            return
        for name, whole in policy.assemble(pieces):
            self.model.engine.load_state_dict({name: whole}, strict=False)

    def _own_masters(self) -> list[Tensor]:
        shards, own = {shard.name: shard for shard in self._followed.engine.shards()}, dict[str, Tensor]()
        for name in self._followed.engine.trained:
            whole = self.model.engine.state_dict(names=[name])[name]
            own |= {name: shards[name].of(whole).clone()} if name in shards else {}
        return [own[name] for name in shards]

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
        assert isinstance(policy, PreparedModel)
        fingerprint = stored if stored is not None and policy.starts.get(stored) else policy.training_fingerprint()
        if fingerprint != stored or not policy.starts.get(fingerprint):
            # Whole copies are large, so only the latest stays.
            policy.starts = {key: kept if isinstance(kept, dict) else None for key, kept in policy.starts.items()}
            policy.starts[fingerprint] = self._frozen_copy() if self._adapters is None else _copy_adapters(policy)
        if self._adapters is None:
            self.model = policy.starts[fingerprint]
        else:
            self._adapters = policy.starts[fingerprint]
        return fingerprint

    def score(self, groups: Sequence[Group], world: World, budget: int, **options: Any) -> list[Tensor]:
        """The log-probabilities of each continuation's weighted tokens."""
        if self._adapters is not None:
            with _reference_adapters(self.model, self._adapters):
                return score(self.model, groups, world, budget, **options, reference=True)
        if self.model is self._policy:  # outside a trainer
            self.model = self._frozen_copy()
        return score(self.model, groups, world, budget, **options)

    def forward(self, groups: Sequence[Group], **options: Any) -> Any:
        """The model's output on one micro-batch."""
        if self._adapters is None:
            return self.model(groups, **options)
        with _reference_adapters(self.model, self._adapters):
            return self.model(groups, **options, reference=True)

    def _frozen_copy(self) -> nn.Module:
        policy = self._policy
        assert policy is not None
        if not isinstance(policy, PreparedModel):
            return deepcopy(policy).requires_grad_(False)
        with policy.engine.gathered(whole=True) as whole:
            copy = deepcopy(whole).requires_grad_(False)
        if self._strategy:
            copy = self._strategy.prepare(copy)
            copy.engine.fingerprint = policy.engine.fingerprint  # its own would depend on the precision
        return copy


def _copy_adapters(policy: Actor | PreparedModel, trained: Mapping[str, Tensor] | None = None) -> Adapters:
    """With `trained` in place of those weights."""
    names = [name for name, _ in unwrap(policy).named_parameters() if ".lora_" in name]
    state = policy.engine.state_dict(names=names) if isinstance(policy, PreparedModel) else policy.state_dict()
    state.update(trained or {})
    zeroed = {name.removesuffix(".lora_B") for name in names if name.endswith(".lora_B") and not state[name].any()}
    return {
        (module, f"start_{kind}"): None if module in zeroed else state[name].to(policy.device, copy=True)
        for name in names
        for module, _, kind in [name.rpartition(".lora_")]
    }


@contextmanager
def _reference_adapters(policy: Actor | PreparedModel, adapters: Adapters) -> Iterator[None]:
    """Put `adapters` into the policy for a while. Several trainers may share a policy, each with its own reference."""
    modules = dict(unwrap(policy).named_modules())

    def set_buffers(buffers: Adapters) -> None:
        for (module, name), value in buffers.items():
            setattr(modules[module], name, value)

    previous = {(module, name): getattr(modules[module], name) for module, name in adapters}
    set_buffers(adapters)
    try:
        yield
    finally:
        set_buffers(previous)
