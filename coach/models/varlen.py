"""All packed groups in one call of flash attention's variable-length kernel, on GPUs that have it."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from coach.models.head import plain
from coach.models.transfer import to_device


def supports(query: Tensor) -> bool:
    """Whether the kernel takes this device, type and head size."""
    half, size = query.dtype in (torch.bfloat16, torch.float16), query.shape[-1]
    return query.is_cuda and half and size <= 256 and not size % 8 and torch.cuda.get_device_capability() >= (8, 0)


class VarlenAttention:
    """Each run of tokens is one sequence to the kernel. A continuation's keys are its prefix's and then its own.

    The kernel aligns its causal mask at the last query and the last key, so every query sees all of the prefix.
    """

    def __init__(self, groups: Sequence[Sequence[int]], device: torch.device) -> None:
        """`groups` has for each the length of its prefix, then those of its continuations."""
        queries, keys, order, start = list[int](), list[int](), list[Tensor](), 0
        for lengths in groups:
            prefix = torch.arange(start, start + lengths[0])
            for number, length in enumerate(lengths):
                order += [prefix, torch.arange(start, start + length)] if number else [prefix]
                queries.append(length)
                keys.append(length + lengths[0] if number else length)
                start += length
        self._order = None if keys == queries else to_device(torch.cat(order), device)
        of_queries, of_keys = (to_device([0, *accumulate(lengths)], device, torch.int32) for lengths in (queries, keys))
        self._starts, self._longest = (of_queries, of_keys), (max(queries), max(keys))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """All tensors are [1, heads, tokens, head size]."""
        q, k, v = (plain(tensor)[0].transpose(0, 1) for tensor in (query, key, value))
        if self._order is not None:
            k, v = k.index_select(0, self._order), v.index_select(0, self._order)
        if (shared := q.shape[1] // k.shape[1]) > 1:  # older releases of torch do not share keys between heads
            k, v = k.repeat_interleave(shared, dim=1), v.repeat_interleave(shared, dim=1)
        q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
        output = varlen_attn(q, k, v, *self._starts, *self._longest, scale=scale, window_size=(-1, 0))
        assert isinstance(output, Tensor)
        return output.transpose(0, 1)[None]
