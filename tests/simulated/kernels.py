"""CPU stand-ins for the kernels that only CUDA has. They assert what the real kernels demand of their inputs."""

import ctypes
import math
from types import SimpleNamespace

import torch

from coach import sampling
from coach.sampling import attention, graphs
from tests.simulated.rules import kernel

_HALF = (torch.bfloat16, torch.float16)


def _visible(starts_q, starts_k, left, right):
    """[queries, keys] Flash attention aligns each sequence's last query with its last key. -1 is no limit."""
    of_query, of_key = (torch.repeat_interleave(starts.diff().long()) for starts in (starts_q, starts_k))
    own_key = torch.arange(len(of_query)) + (starts_k - starts_q)[of_query + 1]
    ahead = torch.arange(len(of_key)) - own_key[:, None]
    return (of_query[:, None] == of_key) & ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))


def _flash_scores(q, k, v, starts_q, starts_k, max_q, max_k, dropout, causal, scale=None, **options):
    """The scores, their scale, and q, k and v in fp32 as [heads, tokens, size]."""
    left, right = (options.pop(f"window_size_{side}", -1) for side in ("left", "right"))
    assert not dropout and not options, f"the stand-in has no dropout and no {options}"
    assert q.dtype == k.dtype == v.dtype in _HALF and starts_q.dtype == starts_k.dtype == torch.int32
    assert q.shape[2] % 8 == 0 and q.shape[2] <= 256 and q.stride(2) == k.stride(2) == v.stride(2) == 1
    assert (starts_q[-1], starts_k[-1]) == (len(q), len(k))
    assert max_q >= starts_q.diff().max() and max_k >= starts_k.diff().max()
    scale = scale or q.shape[2] ** -0.5
    q, k, v = (part.float().repeat_interleave(q.shape[1] // part.shape[1], dim=1).transpose(0, 1) for part in (q, k, v))
    hidden = ~_visible(starts_q, starts_k, left, 0 if causal else right)
    return (q @ k.mT * scale).masked_fill(hidden, -torch.inf), scale, q, k, v


def _flash_forward(*args, **options):
    scores, _, _, _, v = _flash_scores(*args[:9], **options)
    output = (scores.softmax(dim=2) @ v).transpose(0, 1).to(args[0].dtype).contiguous()
    return output, scores.logsumexp(dim=2), *(torch.empty(0) for _ in range(3))


def _flash_backward(gradient, query, key, value, output, lse, *args, **options):
    scores, scale, q, k, v = _flash_scores(query, key, value, *args[:6], **options)
    weights, gradient = (scores - lse[..., None]).exp(), gradient.float().transpose(0, 1)
    by_score = scale * weights * (gradient @ v.mT - (gradient * output.transpose(0, 1)).sum(dim=2, keepdim=True))
    parts = zip((by_score @ k, by_score.mT @ q, weights.mT @ gradient), (query, key, value), strict=True)
    return tuple(
        part.unflatten(0, (of.shape[1], -1)).sum(dim=1).transpose(0, 1).to(of.dtype).contiguous() for part, of in parts
    )


def paged_attention(q, k, v, address, page_tokens, table, past, options):
    """Like the Triton kernel, it finds the cache by its address alone."""
    assert q.dtype == k.dtype == v.dtype and not address.storage_offset() % 2
    shape = (int(table.max()) + 1, 2, k.shape[1], page_tokens, k.shape[2])
    memory = (ctypes.c_byte * (math.prod(shape) * q.itemsize)).from_address(int(address[0]))
    return attention.by_page(q, k, v, torch.frombuffer(memory, dtype=q.dtype).view(shape), table, past, options)


def register():
    """An operator gets its stand-in from `register_kernel`, and a function that launches a kernel from `kernel`."""
    torch.library.register_kernel("aten::_flash_attention_forward", "cpu", _flash_forward)
    torch.library.register_kernel("aten::_flash_attention_backward", "cpu", _flash_backward)
    sampling.kernels = SimpleNamespace(paged_attention=kernel(paged_attention))
    attention.has_kernel = graphs.has_kernel = lambda device: True
