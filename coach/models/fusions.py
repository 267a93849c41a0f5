"""Hand-written faster forms of Llama's blocks and of RMS norms. They change results by rounding only."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from transformers import PreTrainedModel

from coach.models.forwards import Forward
from coach.models.packing import Attend, attention_options
from coach.models.prepacking import outputs
from coach.models.transfer import materialize, plain_tensor

_LLAMA_LIKE = ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen3Moe")


def fuse_blocks(model: PreTrainedModel) -> None:
    """Replace the forwards of Llama-like attention and MLP blocks. `Scorer` checks the attention's results."""
    for module in model.modules():
        if is_fused_attention(module):
            module.forward = Forward(attention, module)
        elif _is_known(module, "MLP") and model.config.get_text_config().hidden_act == "silu":
            module.forward = Forward(_feed_forward, module)


def has_llama_blocks(model: PreTrainedModel) -> bool:
    """Whether `fuse_blocks` finds any."""
    return any(_is_known(module, "MLP") for module in model.modules())


def _is_known(module: nn.Module, part: str) -> bool:
    kind = type(module)
    return kind.__module__.startswith("transformers.models.") and kind.__name__.removesuffix(part) in _LLAMA_LIKE


def is_fused_attention(module: nn.Module) -> bool:
    """Whether `attention` can be the forward of `module`."""
    return _is_known(module, "Attention")


def project(block: Any, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """An attention block's queries, keys and values, with rotary positions: [1, heads, tokens, head size]."""
    heads = (*x.shape[:2], -1, block.head_dim)
    q, k, v = (part.view(heads) for part in outputs(x, block.q_proj, block.k_proj, block.v_proj))
    if "q_norm" in block._modules:
        q, k = block.q_norm(q), block.k_norm(k)
    rotate = _Rotation.apply if torch.is_grad_enabled() else _rotated
    if torch.compiler.is_compiling():
        rotate = _plain_rotation
    q, k = (rotate(plain_tensor(part).transpose(1, 2), plain_tensor(cos), plain_tensor(sin)) for part in (q, k))
    return q, k, v.transpose(1, 2)


def attention(
    block: Any, *args: Any, coach_attend: Attend | None = None, project: Callable[..., Any] = project, **kwargs: Any
) -> Any:
    """The forward of a Llama-like attention block."""
    if coach_attend is None:  # the transformers model was called directly
        return type(block).forward(block, *args, **kwargs)
    q, k, v = project(block, kwargs["hidden_states"], *kwargs["position_embeddings"])
    output = coach_attend(block.layer_idx, q, k, v, attention_options(block, block.scaling))
    return outputs(output.transpose(1, 2).flatten(2), block.o_proj)[0], None


def _feed_forward(block: Any, x: Tensor) -> Tensor:
    gate, up = map(plain_tensor, outputs(x, block.gate_proj, block.up_proj))
    return outputs(_Gate.apply(gate, up) if torch.is_grad_enabled() else _gated(gate, up), block.down_proj)[0]


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, direction: int = 1) -> Tensor:
    """Rotary positions. `x` is [1, heads, tokens, head size], and the others are [1, tokens, head size]."""
    result, sin = x * cos, sin[..., : x.shape[-1] // 2]
    (first, second), (new_first, new_second) = x.chunk(2, dim=-1), result.chunk(2, dim=-1)
    new_first.addcmul_(second, sin, value=-direction)
    new_second.addcmul_(first, sin, value=direction)
    return result


def _plain_rotation(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`_rotated` as the compiler likes it, with nothing in place and in the order of `x` in memory."""
    (first, second), cos, sin = x.transpose(1, 2).chunk(2, dim=-1), cos[:, :, None], sin[:, :, None]
    return (x.transpose(1, 2) * cos + torch.cat([-second, first], dim=-1) * sin).transpose(1, 2)


def _gated(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate).mul_(up)


class _Rotation(torch.autograd.Function):
    """The gradient of a rotation is the rotation back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotated(x, cos, sin)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        cos, sin = ctx.saved_tensors
        return _rotated(plain_tensor(gradient), cos, sin, -1), None, None


class _Gate(torch.autograd.Function):
    """SwiGLU that does not keep the gate's activation, which is a sixth of what a layer keeps."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return _gated(gate, up)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        (gate, up), gradient = ctx.saved_tensors, plain_tensor(gradient)
        gate_gradient = gradient * up
        return torch.ops.aten.silu_backward.grad_input(gate_gradient, gate, grad_input=gate_gradient), _gated(
            gate, gradient
        )


# These are `weight * x / rms(x)`. Gemma's, for one, is not.
_LLAMA_NORMS = {f"{family}RMSNorm" for family in _LLAMA_LIKE}


class RMSNorm(nn.Module):
    """Replaces a family's RMS norm and shares its weight. Backward keeps only the input."""

    def __init__(self, weight: nn.Parameter, variance_epsilon: float) -> None:
        super().__init__()
        self.weight, self.variance_epsilon = weight, variance_epsilon

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cuda or torch.compiler.is_compiling():
            return nn.functional.rms_norm(x, self.weight.shape, self.weight, self.variance_epsilon)
        if torch.is_grad_enabled():
            return _CpuRMSNorm.apply(plain_tensor(x), materialize(self.weight), self.variance_epsilon)
        return _normalised(plain_tensor(x), materialize(self.weight), self.variance_epsilon)[0]


def fuse_norms(model: nn.Module) -> None:
    """Replace the norms that are known to compute what Llama's does."""
    modules: list[tuple[str, Any]] = list(model.named_modules())
    for name, module in modules:
        if type(module).__name__ in _LLAMA_NORMS:
            model.set_submodule(name, RMSNorm(module.weight, module.variance_epsilon))


def _normalised(x: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The result, and the reciprocal of each row's RMS."""
    length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
    scale = torch.full_like(length, epsilon).addcmul_(length, length, value=1 / len(weight)).rsqrt_()
    return (x * scale).to(x.dtype).mul_(weight), scale


class _CpuRMSNorm(torch.autograd.Function):
    """torch has no kernel for this on a CPU, but its backward is nearly that of a layer norm whose mean is 0."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        result, scale = _normalised(x, weight, epsilon)
        ctx.save_for_backward(x, weight, scale)
        return result

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None, None]:
        x, weight, scale = ctx.saved_tensors
        weight_fp32, gradient, needs_gradient = (
            weight.float(),
            plain_tensor(gradient).float(),
            [True, ctx.needs_input_grad[1], False],
        )
        x_gradient, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x.float(), weight.shape, torch.zeros_like(scale), scale, weight_fp32, None, needs_gradient
        )
        # A layer norm's gradient has its mean taken off, since the norm ignores a shift. This one does not.
        return (
            x_gradient.add_((gradient @ weight_fp32)[..., None] * scale, alpha=1 / len(weight)),
            weight_gradient,
            None,
        )
