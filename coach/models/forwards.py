"""Replacing the forward of a module inside a transformers model. It keeps its class, its name and its weights."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from torch.utils.checkpoint import checkpoint
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from coach.errors import CoachError
from coach.models import families
from coach.models.attention import without_cudnn
from coach.models.transfer import to_device


class Forward:
    """Calls `function` with the module first. Assign it to `module.forward`.

    A bound method would be a reference cycle, and keep a dropped model's weights until the next garbage collection.
    """

    def __init__(self, function: Callable[..., Any], module: nn.Module) -> None:
        self.function, self._module = function, weakref.ref(module)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self._module(), *args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the module gets a forward of its own."""
        return Forward, (self.function, self._module())


def checkpoint_layers(model: PreTrainedModel) -> None:
    """Activation checkpointing. That of transformers works only in training mode, which also turns dropout on."""
    if not (layers := families.layers_of(model)):
        raise CoachError(f"{type(model).__name__} has no layers that can be checkpointed: turn checkpointing off")
    for layer in layers:
        forward = layer.forward.function if isinstance(layer.forward, Forward) else type(layer).forward
        layer.forward = Forward(partial(_checkpointed, forward), layer)


def _checkpointed(forward: Callable[..., Any], layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    # Running a layer again would write to a cache twice. Only a direct call of the transformers model passes one.
    if not torch.is_grad_enabled() or any(isinstance(value, Cache) for value in (*args, *kwargs.values())):
        return forward(layer, *args, **kwargs)
    # Never reentrant: that crashes an engine that frees weights when one is in two checkpointed calls.
    return checkpoint(without_cudnn()(forward), layer, *args, use_reentrant=False, **kwargs)


def trim_last_layer(model: PreTrainedModel) -> None:
    """Run the last layer's MLP only at the positions in `last_layer_inputs`, if the family allows that.

    Nothing attends to the last layer's output, so the other positions need none.
    """
    if (layer := families.last_dense_layer(model)) is not None:
        layer.forward = Forward(_trimmed_forward, layer)


def last_layer_inputs(
    model: PreTrainedModel, positions: Sequence[int] | np.ndarray, device: torch.device
) -> dict[str, Any]:
    """The forward's keywords under which the hidden states of packed tokens are right only at `positions`.

    They are passed even if all states or none are wanted: a sharding engine hangs when the ranks' graphs differ.
    """
    if families.last_dense_layer(model) is None:
        return {}
    return {"coach_wanted": to_device(np.unique(positions) if len(positions) else [0], device)}


def _trimmed_forward(
    layer: nn.Module, states: Tensor, *args: Any, coach_wanted: Tensor | None = None, **kwargs: Any
) -> Any:
    """The positions come as an argument, so that checkpointing has them when it runs the layer again."""
    if coach_wanted is None:
        return type(layer).forward(layer, states, *args, **kwargs)

    def gather(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].index_select(1, coach_wanted)

    def scatter(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.new_zeros(states.shape).index_copy(1, coach_wanted, output)

    feed_forward = layer.get_submodule("mlp")
    with feed_forward.register_forward_pre_hook(gather), feed_forward.register_forward_hook(scatter):
        return type(layer).forward(layer, states, *args, **kwargs)


def scale_rope_per_row(model: PreTrainedModel) -> None:
    """Give each row the rotary frequencies of its own length, which is one more than its highest position id.

    Under `dynamic` and `longrope` scaling, transformers takes that length from the longest row of the batch, and under
    `dynamic` from earlier batches too.
    """
    if families.rope_depends_on_length(model.config):
        for module in families.text_body(model).modules():
            if hasattr(module, "rope_type"):
                module.forward = Forward(_rope_forward, module)


def _rope_forward(rotary: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    def frequencies(positions: Tensor) -> Any:
        return type(rotary).forward(rotary, x, positions, *args, **kwargs)

    config: PreTrainedConfig = rotary.config
    switches, dynamic = families.longrope_switches(config), "dynamic" in families.rope_types(config)
    rows_by_scaling = defaultdict(list)
    for row, last in enumerate(position_ids.movedim(-2, 0).flatten(1).amax(dim=1).tolist()):
        stretch = max(last + 1, config.max_position_embeddings) if dynamic else 0
        rows_by_scaling[stretch, *(last >= switch for switch in switches)].append(row)
    results = []
    for rows in rows_by_scaling.values():
        if dynamic:
            frequencies(torch.zeros_like(position_ids[..., :1, :1]))  # a short row makes it forget the longest so far
        results.append(frequencies(position_ids[..., rows, :]))
    if len(results) == 1:
        return results[0]
    order = torch.tensor([row for rows in rows_by_scaling.values() for row in rows], device=x.device).argsort()
    return tree_map(lambda *parts: torch.cat(parts, dim=-3).index_select(-3, order), *results)
