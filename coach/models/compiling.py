"""`torch.compile` for the parts of a model that treat each token on its own, which is all but attention.

The number of tokens is then the only size that changes. It is left open from the first call, and all layers share one
compilation. torch keeps the compiled code on disk between runs.
"""

import logging
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

from coach.models import families, fusions, head
from coach.models.forwards import Forward
from coach.models.quantize import Nf4
from coach.models.roles import Actor
from coach.models.scorer import Scorer

log = logging.getLogger(__name__)

USUAL_TOKENS = 1024
"""Kernels are tuned for so many. With the first call's number, rounding would depend on where a run was resumed."""


def compile_blocks(scorer: Scorer, layers: bool = True) -> None:
    """Compile the output layer with its softmax, and with `layers` the norms, projections and MLPs of packed layers.

    Without `layers`, the weights get their gradients in the same order as they do without the compiler.
    """
    if isinstance(scorer, Actor) and (layers or scorer.model.get_output_embeddings().bias is None):
        scorer.score_chunk = _compiled(head.plain_score_chunk, 0)
    for layer in families.layers_of(scorer) if layers and scorer.packs else ():
        for name, module in layer.named_children():
            if any(isinstance(part, Nf4) for part in module.modules()):
                continue  # bitsandbytes' kernels
            if fusions.is_fused_attention(module):
                module.forward = Forward(partial(fusions.attention, project=_compiled(fusions.project, 1)), module)
            elif (name == "mlp" and not families.is_mixture(layer)) or "Norm" in type(module).__name__:
                module.forward = Forward(_compiled(type(module).forward, -2), module)


@cache
def compiler_error(device: torch.device) -> str | None:
    """Why nothing can be compiled for `device` on this machine, or None."""
    try:
        torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(8, device=device))
    except Exception as error:
        return _first_line(error)
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@cache
def _compiled(function: Callable[..., Any], dim: int) -> Callable[..., Any]:
    """`function`, whose tensor arguments all have their tokens along `dim`."""
    config = torch._dynamo.config
    # Each model has a form with gradients and one without. DDP's buckets are larger than any of these graphs.
    config.recompile_limit, config.optimize_ddp = max(config.recompile_limit, 64), False
    torch._functorch.config.force_non_lazy_backward_lowering = True  # so that it can fail only in a forward pass
    # Without `deterministic`, the compiler times several orders of summation and keeps the fastest.
    # Mixed-order reductions guard on the number of tokens, and USUAL_TOKENS would decide that guard.
    options: dict[str, Any] = {"deterministic": True, "triton.mix_order_reduction": False}
    optimized, failed = torch.compile(_own_code(function), fullgraph=True, options=options), False

    def call(*args: Any) -> Any:
        nonlocal failed
        if any(isinstance(value, Tensor) and value.shape[dim] < 2 for value in args):
            return function(*args)  # torch would compile again for these sizes
        args = tuple(_with_open_size(value, dim) if isinstance(value, Tensor) else value for value in args)
        try:
            if not failed:
                return optimized(*args)
        except (AssertionError, TorchDynamoException, FailOnRecompileLimitHit) as error:
            log.warning("%s runs without the compiler, which failed: %s", function.__qualname__, _first_line(error))
            failed = True
        with torch.compiler.set_stance("eager_on_recompile"):  # checkpointing must repeat what did run compiled
            return optimized(*args)

    return call


def _with_open_size(tensor: Tensor, dim: int) -> Tensor:
    tensor = tensor.contiguous()
    torch._dynamo.mark_dynamic(tensor, dim % tensor.ndim, hint_override=USUAL_TOKENS)
    return tensor


def _own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch refuses to start a compilation in the forward of one of its own modules."""
    return (lambda *args: function(*args)) if function.__module__.startswith(nn.__name__) else function
