"""From logits to one token a row, as a function of the row's key and position alone."""

import math

import torch
from torch import Tensor, nn

from coach.config.rollouts import SamplingConfig

_BLOCK = 256


def choose(
    logits: Tensor, keys: Tensor, position: Tensor, seen: Tensor | None, config: SamplingConfig
) -> tuple[Tensor, Tensor]:
    """The next token of each row, or -1 where the logits are not numbers, and its log-probability.

    `logits` and the mask `seen`, which the repetition penalty needs, are [rows, vocabulary]; the others [rows].
    """
    temperature = config.temperature or 1.0
    scores = scaled = logits if temperature == 1 else logits / temperature
    if seen is not None:
        penalised = torch.where(logits < 0, logits * config.repetition_penalty, logits / config.repetition_penalty)
        scores = torch.where(seen, penalised, logits) / temperature
    if config.greedy:
        tokens, log_total = scores.argmax(dim=1), None
    else:
        scores = truncate(scores, **config.truncation_options)
        tokens, log_total = gumbel_max(scores, keys, position)
    if log_total is None or scores is not scaled:
        log_total = scaled.logsumexp(dim=1)
    log_probs = scaled.gather(1, tokens.clamp(max=logits.shape[1] - 1)[:, None])[:, 0] - log_total
    return torch.where(log_total.isfinite(), tokens, -1), log_probs


def truncate(logits: Tensor, top_k: int | None = None, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """`logits` with everything below `min_p`, then outside the top k, and then outside the top p, at minus infinity."""
    vocab = logits.shape[1]
    if min_p:
        logits = logits.masked_fill(logits < logits.amax(dim=1, keepdim=True) + math.log(min_p), -math.inf)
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


def gumbel_max(logits: Tensor, keys: Tensor, position: Tensor | int) -> tuple[Tensor, Tensor]:
    """A draw from softmax(logits), and their logsumexp.

    Rounding seldom changes this draw, unlike one through the cumulative distribution. It picks a block of tokens by its
    total probability and then a token in it, so it needs noise for a few hundred values and not the whole vocabulary.
    """
    rows, vocab = logits.shape
    padded = nn.functional.pad(logits, (0, -vocab % _BLOCK), value=-math.inf) if vocab % _BLOCK else logits
    blocks = padded.reshape(rows, -1, _BLOCK)
    noise = _gumbel(keys, position, _BLOCK + blocks.shape[1])
    totals = blocks.logsumexp(dim=2)
    block = (totals + noise[:, _BLOCK:]).argmax(dim=1)
    chosen = blocks[torch.arange(rows, device=logits.device), block]
    return block * _BLOCK + (chosen + noise[:, :_BLOCK]).argmax(dim=1), totals.logsumexp(dim=1)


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
