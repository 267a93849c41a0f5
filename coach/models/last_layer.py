"""Nothing attends to the last layer's output, so its feed-forward part runs only where a state is wanted."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from coach.models import families
from coach.models.forwards import Forward
from coach.models.transfer import to_device


def enable(model: PreTrainedModel) -> None:
    """Let the model follow `wanted_inputs`, if its family allows that."""
    if (layer := families.last_dense_layer(model)) is not None:
        layer.forward = Forward(_forward, layer)


def wanted_inputs(model: PreTrainedModel, places: Sequence[int] | np.ndarray, device: torch.device) -> dict[str, Any]:
    """The keywords after which the states of packed tokens are right at `places` alone.

    They are given even if all states or none are wanted, since Gemini hangs when the ranks' graphs differ.
    """
    if families.last_dense_layer(model) is None:
        return {}
    return {"coach_wanted": to_device(np.unique(places) if len(places) else [0], device)}


def _forward(layer: nn.Module, states: Tensor, *args: Any, coach_wanted: Tensor | None = None, **kwargs: Any) -> Any:
    """The places come as an argument, so that checkpointing has them when it runs the layer again."""
    if coach_wanted is None:
        return type(layer).forward(layer, states, *args, **kwargs)

    def pick(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        return inputs[0].index_select(1, coach_wanted)

    def spread(_: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        return output.new_zeros(states.shape).index_copy(1, coach_wanted, output)

    feed_forward = layer.get_submodule("mlp")
    with feed_forward.register_forward_pre_hook(pick), feed_forward.register_forward_hook(spread):
        return type(layer).forward(layer, states, *args, **kwargs)
