"""Pipeline parallelism: each stage runs the model's own forward, in which the other stages' modules do nothing.

States go to the next stage in the forward pass, and their gradient comes back in the backward pass. Every stage lays
out the micro-batch itself, so it knows their shape. torch's schedules take one shape for all micro-batches.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from coach.models import families
from coach.models.forwards import Forward
from coach.models.parallel.collectives import Axis


def most_stages(model: PreTrainedModel) -> int:
    """Into how many stages `model` can be cut. Its config's plan says what comes before and after the layers."""
    plan = model.config.get_text_config().base_model_pp_plan or ()
    return len(families.text_body(model).layers) if "layers" in plan and families.packs(model.config) else 1


def stages_of(model: PreTrainedModel, head: nn.Module, size: int) -> dict[nn.Parameter, list[int]]:
    """For each weight, the stages that use it: one, or for tied embeddings the first and the last."""
    stages: dict[nn.Parameter, set[int]] = {}
    tied = [(model.get_input_embeddings(), size - 1)] * families.has_tied_embeddings(model)
    for module, stage in (*_modules(model, size), (head, size - 1), *tied):
        for weight in module.parameters():
            stages.setdefault(weight, set()).add(stage)
    return {weight: sorted(stages.get(weight, [0])) for weight in (*model.parameters(), *head.parameters())}


def keep_stage(model: PreTrainedModel, axis: Axis) -> None:
    """Make the modules of the other stages do nothing. The last one before this stage receives its states."""
    modules, width = _modules(model, axis.size), families.hidden_width(model.config)
    for module in (module for module, stage in modules if stage != axis.rank):
        module._forward_hooks.clear()
        module.forward = Forward(partial(_zeros, width) if isinstance(module, nn.Embedding) else _unchanged, module)
    if earlier := [module for module, stage in modules if stage < axis.rank]:
        earlier[-1].forward = Forward(partial(_received, axis), earlier[-1])


def send_on(states: Tensor, axis: Axis) -> Tensor:
    """Give the next stage `states`. A backward pass from the result, which is empty, receives their gradient."""
    return _Send.apply(states, axis, _anchor(states))


def _modules(model: PreTrainedModel, size: int) -> list[tuple[nn.Module, int]]:
    """The body's modules in the order in which they run, each with its stage."""
    body, names = families.text_body(model), list(model.config.get_text_config().base_model_pp_plan)
    before, after = names[: names.index("layers")], names[names.index("layers") + 1 :]
    layers = [(layer, number * size // len(body.layers)) for number, layer in enumerate(body.layers)]
    return [*((getattr(body, name), 0) for name in before), *layers, *((getattr(body, n), size - 1) for n in after)]


def _zeros(width: int, embedding: nn.Embedding, ids: Tensor) -> Tensor:
    return torch.zeros(*ids.shape, width, dtype=embedding.weight.dtype, device=ids.device)


def _unchanged(module: nn.Module, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return states


def _received(axis: Axis, module: nn.Module, states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return _Receive.apply(states.detach(), axis, _anchor(states))


def _anchor(like: Tensor) -> Tensor:
    """An input that wants a gradient, so that backward takes part also where nothing before it trains."""
    return like.new_zeros(0).requires_grad_()


class _Send(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, axis: Axis, anchor: Tensor) -> Tensor:
        ctx.axis, ctx.shape = axis, states.shape
        axis.send(states, 1)
        return states.new_zeros(0)

    @staticmethod
    def backward(ctx: Any, empty: Tensor) -> tuple[Tensor, None, None]:
        return ctx.axis.receive(empty.new_empty(ctx.shape), -1), None, None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, like: Tensor, axis: Axis, anchor: Tensor) -> Tensor:
        ctx.axis = axis
        return axis.receive(like.new_empty(like.shape), 1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.axis.send(gradient, -1)
        return None, None, None
