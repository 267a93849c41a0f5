"""From logits to one token a row, as a function of the row's key and position alone."""

import math

import torch
from torch import Tensor, nn

from coach.config.rollouts import SamplingConfig

_BLOCK = 256


def choose(logits: Tensor, keys: Tensor, position: Tensor, seen: Tensor | None, config: SamplingConfig) -> Tensor:
    """The next token of each row, or -1 where the logits are not numbers.

    `logits` and the mask `seen`, which the repetition penalty needs, are [rows, vocabulary]; the others [rows].
    """
    if seen is not None:
        penalised = torch.where(logits < 0, logits * config.repetition_penalty, logits / config.repetition_penalty)
        logits = torch.where(seen, penalised, logits)
    if config.greedy:
        tokens = logits.argmax(dim=1)
    else:
        logits = logits if config.temperature == 1 else logits / config.temperature
        tokens = gumbel_max(truncate(logits, config.top_k, config.top_p), keys, position)
    return torch.where(logits.amax(dim=1).isfinite(), tokens, -1)


def truncate(logits: Tensor, top_k: int | None, top_p: float) -> Tensor:
    """`logits` with everything outside the top k, and then outside the top p, at minus infinity."""
    vocab = logits.shape[1]
    if top_k and top_k < vocab:
        logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -math.inf)
    if top_p == 1:
        return logits
    total, most = logits.logsumexp(dim=1, keepdim=True), min(top_k or vocab, vocab)
    # The nucleus is nearly always far smaller than the vocabulary, which a CPU is slow to sort. Asking a GPU whether it
    # is would wait for the GPU.
    size = min(256, most) if logits.is_cpu else most
    while True:
        best = logits.topk(size).values
        short = (best - total).exp().cumsum(dim=1) < top_p
        if size == most or not short[:, -1].any():
            lowest = best.gather(1, short.sum(dim=1, keepdim=True).clamp(max=size - 1))
            return logits.masked_fill(logits < lowest, -math.inf)
        size = min(8 * size, most)


def gumbel_max(logits: Tensor, keys: Tensor, position: Tensor | int) -> Tensor:
    """A draw from softmax(logits) that rounding seldom changes, unlike one through the cumulative distribution.

    It picks a block of tokens by its total probability and then a token in it, so it needs noise for a few hundred
    values instead of the whole vocabulary.
    """
    rows, vocab = logits.shape
    blocks = nn.functional.pad(logits, (0, -vocab % _BLOCK), value=-math.inf).view(rows, -1, _BLOCK)
    noise = _gumbel(keys, position, _BLOCK + blocks.shape[1])
    block = (blocks.logsumexp(dim=2) + noise[:, _BLOCK:]).argmax(dim=1)
    chosen = blocks[torch.arange(rows, device=logits.device), block]
    return block * _BLOCK + (chosen + noise[:, :_BLOCK]).argmax(dim=1)


def _gumbel(keys: Tensor, position: Tensor | int, count: int) -> Tensor:
    """[rows, count] of Gumbel noise from integer arithmetic, which is the same on every device."""
    positions = torch.as_tensor(position, device=keys.device).reshape(-1, 1)
    counters = torch.arange(count, device=keys.device) + positions * 2**32
    bits = _mix(keys[:, None] + _mix(counters))
    return -(-((_shift(bits, 12).double() + 0.5) / 2**52).log()).log()


def _mix(bits: Tensor) -> Tensor:
    """SplitMix64's output function. The constants are its unsigned ones, read as signed."""
    bits = (bits ^ _shift(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shift(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shift(bits, 31)


def _shift(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & (2 ** (64 - by) - 1)
