"""A user's function in place of GRPO's clipped loss."""

from collections.abc import Callable

import torch
from torch import Tensor

from coach.errors import CoachError
from coach.plugins import is_plugin, load_plugin, users_code
from coach.watchdog import Wait

PolicyLoss = Callable[[Tensor, Tensor, Tensor], Tensor]
"""From one response's log-probabilities, old log-probabilities and advantages, all [tokens], to each token's loss."""


def load_policy_loss(spec: str | PolicyLoss) -> PolicyLoss | None:
    """The user's function that `spec` is or names, or None for the clipped loss."""
    if callable(spec):
        return spec
    if spec != "clipped" and not is_plugin(spec):
        raise CoachError(f"unknown policy_loss {spec!r}: choose clipped, or give file.py:function")
    return None if spec == "clipped" else load_plugin(spec)


def per_response(function: PolicyLoss, tensors: tuple[Tensor, ...], lengths: list[int]) -> Tensor:
    """[tokens] `function` on each response's part of `tensors`. One number stands for each of its tokens."""
    responses = list(zip(*(tensor.split(lengths) for tensor in tensors), strict=True))
    with Wait("the policy_loss"), users_code("the policy_loss failed"):
        given = [function(*parts) for parts in responses]
    losses = []
    for parts, loss in zip(responses, given, strict=True):
        if not (isinstance(loss, Tensor) and loss.requires_grad and loss.shape in ((), parts[0].shape)):
            raise CoachError(
                f"the policy_loss gave {loss!r} for a response of {len(parts[0])} tokens. It must give a tensor that "
                "depends on the log-probabilities, with one value or one for each token"
            )
        losses.append(loss.expand_as(parts[0]))
    return torch.cat(losses)
