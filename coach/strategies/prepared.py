"""What `Strategy.prepare` returns, a model and an optimizer alike under every strategy, and scoring with it."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from coach.data.batching import MicroBatch, plan
from coach.data.groups import Continuation, Group
from coach.errors import CoachError
from coach.models.scorer import Scorer
from coach.models.transfer import plain_tensor
from coach.strategies.adam import MOMENTS
from coach.strategies.engine import Engine
from coach.strategies.recovery import MemoryGuard
from coach.strategies.world import World

IDLE = [Group((0,), (Continuation.of((0,)),))]
"""What a rank without work runs, since the engines need the same calls on every rank."""

_PER_STAGE, _SMALLEST_BUDGET = 4, 1024


class PreparedModel(nn.Module):
    """Calls go through the strategy's engine. Other attributes, such as `.model`, are those of `.module`."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self.module = engine.module
        self.engine = engine
        self.starts: dict[str, Any] = {}
        """For each `training_fingerprint` at which a run began: the reference that it made of this model, if any."""

    def training_fingerprint(self) -> str:
        """A hash of the trained weights, or empty if no optimizer step has changed them. Every rank calls it."""
        engine, digest = self.engine, hashlib.sha256()
        if not (engine.trained and engine.adam.steps):
            return ""
        for _, weight in engine.whole_masters():
            digest.update(weight.flatten()[:: max(1, weight.numel() // 256) | 1].cpu().numpy().tobytes())
        return digest.hexdigest()[:16]

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        def narrow(value: Any) -> Any:
            return value.to(self.engine.dtype) if isinstance(value, Tensor) and value.is_floating_point() else value

        def widen(tensor: Tensor) -> Tensor:
            return plain_tensor(tensor).float() if tensor.is_floating_point() else plain_tensor(tensor)

        with self.engine.computing():
            output = self.engine.forward(*map(narrow, args), **{name: narrow(kwargs[name]) for name in kwargs})
        return tree_map_only(Tensor, widen, output)

    @property
    def device(self) -> torch.device:
        """Where the model's inputs belong, wherever its weights are kept."""
        return self.engine.world.device

    def state_dict(self) -> dict[str, Tensor]:  # type: ignore[override]
        """The whole weights in fp32, under the names of the model before `prepare`. Every rank calls it."""
        return self.engine.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> None:  # type: ignore[override]
        """Set the weights. Every rank calls it."""
        self.engine.load_state_dict(state_dict, strict)

    def __getattr__(self, name: str) -> Any:
        module = self._modules["module"]
        return module if name == "module" else getattr(module, name)

    def __deepcopy__(self, memo: object) -> NoReturn:
        raise CoachError("a prepared model cannot be copied: copy it before `strategy.prepare`")


@dataclass
class LossScale:
    """Keeps fp16 gradients from vanishing: halves after an overflow, and doubles after a long run without one."""

    value: float
    adapts: bool
    good_steps: int = 0

    GROWTH_INTERVAL = 1000
    LARGEST = 2.0**24

    def update(self, finite: bool) -> bool:
        """Adapt to one step's gradient. True if it overflowed and a smaller scale may cure that."""
        if not self.adapts:
            return False
        self.good_steps = self.good_steps + 1 if finite else 0
        if self.good_steps == self.GROWTH_INTERVAL:
            self.value, self.good_steps = min(2 * self.value, self.LARGEST), 0
        if finite or self.value <= 1:
            return False
        self.value = max(1.0, self.value / 2)
        return True


class PreparedOptimizer(torch.optim.Optimizer):
    """Loss scaling, clipping and skipping over an engine's Adam. torch's learning-rate schedulers take it."""

    def __init__(self, engine: Engine, initial_scale: float | None) -> None:
        super().__init__(engine.adam.param_groups, engine.adam.defaults)
        self.engine = engine
        fp16 = engine.dtype == torch.float16
        self.scale = LossScale(initial_scale or (2.0**16 if fp16 else 1.0), adapts=fp16)
        self.failures = 0
        """Steps in a row whose gradient was not finite, leaving out those that a smaller loss scale may cure."""
        self._has_gradients = False

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss`, averaged over the data axis."""
        with self.engine.computing():
            self.engine.backward(loss * self.scale.value)
        self._has_gradients = True

    def step(  # type: ignore[override]
        self, closure: None = None, max_grad_norm: float | None = None, loss: float = 0.0
    ) -> float:
        """Update the weights and drop the gradients. Returns their norm before clipping.

        If that is not finite, every rank skips the update. If the `loss` is not, no smaller loss scale will help.
        """
        if closure is not None or not self._has_gradients:
            raise CoachError("call `strategy.backward(loss, model, optimizer)` before each step, and give no closure")
        norm = self.engine.gradient_norm() / self.scale.value
        if finite := math.isfinite(norm):
            clipping = max(1.0, (norm + 1e-6) / max_grad_norm) if max_grad_norm else 1.0
            self.engine.adam.divisor = self.scale.value * clipping
            self.engine.step()
        curable = (finite or math.isfinite(loss)) and self.scale.update(finite)
        self.failures = 0 if finite or curable else self.failures + 1
        self.zero_grad()
        return norm

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drop the gradients, accumulated ones included."""
        self.engine.zero_grad()
        self._has_gradients = False

    def counters(self) -> dict[str, Any]:
        """The state that is not per parameter."""
        return {"steps": self.engine.adam.steps, "failures": self.failures, "loss_scale": asdict(self.scale)}

    def set_counters(self, counters: Mapping[str, Any]) -> None:
        """Go on from `counters`. A loss scale carries over only from fp16 to fp16."""
        self.engine.adam.steps, self.failures = counters["steps"], counters["failures"]
        if self.scale.adapts and counters["loss_scale"]["adapts"]:
            self.scale = LossScale(**counters["loss_scale"])

    def state_dict(self, keep: bool = True) -> dict[str, Any]:
        """Whole moments by parameter name, which load under any strategy. Every rank calls it."""
        moments = {shard.name: self.engine.moments(shard) for shard in self.engine.shards()}
        state = self.counters()
        for kind in MOMENTS:
            wholes = self.engine.assemble({name: moments[name][kind] for name in moments})
            state[kind] = {name: whole.cpu() for name, whole in wholes if keep}
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Set the moments and counters. The learning rate and other settings stay as they are."""
        shapes = {name: self.engine.shapes[name] for name in self.engine.trained}
        if any({name: moment.shape for name, moment in state_dict.get(kind, {}).items()} != shapes for kind in MOMENTS):
            raise CoachError(
                "this optimizer state is not from `save_optimizer` on a model that trains the same weights"
            )
        for shard in self.engine.shards():
            for kind, moment in self.engine.moments(shard).items():
                moment.copy_(shard.of(state_dict[kind][shard.name]))
        self.set_counters(state_dict)


def unwrap(model: nn.Module) -> Any:
    """The model as it was given to `prepare`."""
    return model.module if isinstance(model, PreparedModel) else model


def dtype_of(model: Scorer | PreparedModel) -> torch.dtype:
    """The type that it computes in."""
    return model.engine.dtype if isinstance(model, PreparedModel) else model.model.dtype


def my_micro_batches(
    model: Scorer | PreparedModel, groups: Sequence[Group], world: World, budget: int, whole_groups: bool = False
) -> list[MicroBatch]:
    """This rank's micro-batches, dealt over the data axis. Every rank gets equally many."""
    if world.pipeline.size > 1:  # the stages wait for each other at the start and the end, so a pass needs several
        tokens = sum(len(group.prefix) + sum(len(one.ids) for one in group.continuations) for group in groups)
        budget = min(budget, max(_SMALLEST_BUDGET, tokens // (_PER_STAGE * world.pipeline.size * world.data.size)))
    return plan(groups, budget, world.data.size, packed=model.packs, whole_groups=whole_groups)[world.data.rank]


@torch.no_grad()
def score(
    model: Scorer | PreparedModel, groups: Sequence[Group], world: World, budget: int, **options: Any
) -> list[Tensor]:
    """The model's outputs for each continuation, on the CPU of every rank. Each rank computes its share."""
    micro_batches = my_micro_batches(model, groups, world, budget)
    guard = MemoryGuard([model], world, [(micro, False) for micro in micro_batches])
    outputs = [guard.forward(lambda part: (part, model(part.groups or IDLE, **options)), m) for m in micro_batches]
    guard.check()
    return _gather_rows(outputs, world, model.per_token)


def _gather_rows(outputs: Iterable[tuple[MicroBatch, Tensor]], world: World, per_token: bool = True) -> list[Tensor]:
    """Split each micro-batch's output by continuation, and gather all of them in the batch's order."""
    local_rows: dict[int, np.ndarray] = {}
    for micro, output in outputs:
        if micro.groups and world.reports_outputs:
            sizes = [len(row.trained) if per_token else 1 for group in micro.groups for row in group.continuations]
            parts = output.cpu().split(sizes)
            local_rows |= {row: part.numpy() for row, part in zip(micro.rows, parts, strict=True)}
    rows = {row: part for rank_rows in world.all_gather(local_rows) for row, part in rank_rows.items()}
    return [torch.from_numpy(rows[row]) for row in range(len(rows))]
