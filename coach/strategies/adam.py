"""Adam: the class that users build, and the one that steps on every strategy's fp32 shards."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adam import adam
from torch.optim.optimizer import ParamsT

from coach.config.strategy import OptimizerConfig
from coach.errors import CoachError
from coach.models import lora
from coach.strategies.batches import batches, converted

MOMENTS = ("exp_avg", "exp_avg_sq")


class HybridAdam(torch.optim.Adam):
    """ColossalAI's `HybridAdam` by its arguments and defaults, on any device and with nothing to compile."""

    def __init__(
        self,
        model_params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        adamw_mode: bool = True,
    ) -> None:
        if not bias_correction:
            raise CoachError("Adam without bias correction is not supported")
        super().__init__(model_params, lr, betas, eps, weight_decay, decoupled_weight_decay=adamw_mode)


def make_optimizer(model: nn.Module, config: OptimizerConfig) -> HybridAdam:
    """AdamW on what trains in `model`, with weight decay on its matrices alone."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": config.weight_decay},
        {"params": [parameter for parameter in trained if parameter.ndim <= 1]},
    ]
    lr = config.lr_for(lora=bool(lora.adapters(model)))
    return HybridAdam(groups, lr, betas=(config.adam_beta1, config.adam_beta2), eps=config.adam_eps)


class ShardAdam(torch.optim.Optimizer):
    """Takes over the groups of a user's Adam. An engine then replaces their parameters by its own shards.

    Unscaling and clipping happen here, by `divisor`, so that they are the same under every engine.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        colossal = type(optimizer).__module__.startswith("colossalai.") and type(optimizer).__name__ == "HybridAdam"
        if not colossal and not isinstance(optimizer, torch.optim.Adam):
            raise CoachError(f"a strategy takes Adam, AdamW or HybridAdam, not {type(optimizer).__name__}")
        if optimizer.state:
            raise CoachError("this optimizer has stepped already: prepare a new one, then call `load_optimizer`")
        for group in optimizer.param_groups:
            if group.get("amsgrad") or group.get("maximize") or not group.get("bias_correction", True):
                raise CoachError("Adam with amsgrad, with maximize or without bias correction is not supported")
            group.setdefault("decoupled_weight_decay", getattr(optimizer, "adamw_mode", False))
            group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
        if not (groups := [group for group in optimizer.param_groups if group["params"]]):  # ZeRO fails on an empty one
            raise CoachError("the optimizer has no parameter that requires a gradient")
        super().__init__(groups, optimizer.defaults)
        self.steps = 0
        self.divisor = 1.0

    def moments(self, key: Tensor, master: Tensor) -> dict[str, Tensor]:
        """The two moments of the shard `master`, which the groups know as `key`."""
        if not self.state[key]:
            self.state[key] = {name: torch.zeros(master.shape, device=master.device) for name in MOMENTS}
        return self.state[key]

    def step(self, closure: None = None, div_scale: float = -1) -> None:  # type: ignore[override]
        """The step as ColossalAI calls it, with each group's parameters being the shards."""
        assert div_scale == -1, "ColossalAI's own scaling and clipping are off"
        keys = [key for group in self.param_groups for key in group["params"] if key.grad is not None]
        self.update({key: (key.data, key.grad) for key in keys})

    @torch.no_grad()
    def update(self, shards: Mapping[Tensor, tuple[Tensor, Tensor]]) -> None:
        """Step on the (master, gradient) of each key. Gradients join their masters and widen in batches."""
        self.steps += 1
        for group in self.param_groups:
            masters = {key: shards[key][0] for key in group["params"] if key in shards and shards[key][0].numel()}
            for keys in batches(masters):
                first, moments = masters[keys[0]], [self.moments(key, masters[key]) for key in keys]
                adam(
                    [masters[key] for key in keys],
                    converted([shards[key][1] for key in keys], first.device, torch.float32),
                    [pair["exp_avg"] for pair in moments],
                    [pair["exp_avg_sq"] for pair in moments],
                    max_exp_avg_sqs=[],
                    state_steps=list(first.new_full((len(keys),), self.steps - 1)),
                    fused=True,
                    grad_scale=None if self.divisor == 1 else first.new_full((), self.divisor),
                    amsgrad=False,
                    maximize=False,
                    beta1=group["betas"][0],
                    beta2=group["betas"][1],
                    **{name: group[name] for name in ("lr", "eps", "weight_decay", "decoupled_weight_decay")},
                )
