"""From the body's hidden states to logits and log-probabilities, for the weighted positions only."""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from coach.models import families, prepacking
from coach.models.lora_layers import output_token_rows
from coach.models.parallel.vocabulary import VocabularyShard
from coach.models.transfer import materialize, plain_tensor

CHUNK_LOGITS, GPU_CHUNK_LOGITS = 2**25, 2**27
"""The most logits that are computed at one time. Each chunk adds to the whole gradient of the output layer."""

KEPT_CHUNKS = 2
"""This many final chunks keep their softmax for backward, which frees them before it computes the others again."""

_CACHED_LOGITS = 2**18
"""This many logits stay in a CPU's cache between one operation and the next."""

Entropy = bool | Literal["logged"]

ToLogits = Callable[[Tensor], Tensor]

ReduceLogits = Callable[[Tensor, slice], Tensor]
"""From a chunk of logits, [positions, vocabulary], and which positions those are, to a value for each."""


def output_layer(model: PreTrainedModel, copy: bool = False, shard: VocabularyShard | None = None) -> ToLogits:
    """The model's output layer as a function from [positions, width] to fp32 [positions, vocabulary].

    An engine may free the weights when the model's forward returns. With `copy` the function outlives that.
    """
    layer = model.get_output_embeddings()
    weight, bias = materialize(layer.weight, copy), None if layer.bias is None else materialize(layer.bias, copy)
    token_rows = output_token_rows(model)
    rows, ids = (None, None) if token_rows is None else (token_rows.current(copy), token_rows.ids)
    if shard and token_rows is not None and rows is not None:
        rows, ids = shard.own_rows(rows, token_rows.tokens)

    def to_logits(hidden: Tensor) -> Tensor:
        logits = _product(hidden.to(weight.dtype), weight)
        if ids is not None and rows is not None:
            logits = logits.index_copy(-1, ids, hidden.float() @ rows.float().T)
        return families.after_output_layer(model.config, logits if bias is None else logits + bias)

    return to_logits


def score_chunk(to_logits: ToLogits, states: Tensor, targets: Tensor, temperature: float, entropy: Entropy) -> Tensor:
    """`log_probabilities` of as many positions as have room for their logits."""
    if entropy is True:
        return plain_score_chunk(to_logits, states, targets, temperature, entropy)
    logits = to_logits(states)
    return _TargetLogProbs.apply(logits if temperature == 1 else logits / temperature, targets, bool(entropy))


def plain_score_chunk(
    to_logits: ToLogits, states: Tensor, targets: Tensor, temperature: float, entropy: Entropy
) -> Tensor:
    """`score_chunk` in torch's own operations, which the compiler fuses."""
    logits = to_logits(states)
    log_probs = (logits if temperature == 1 else logits / temperature).log_softmax(dim=1)
    if torch.compiler.is_compiling():  # the gradient of a gather would be scattered into a tensor of its own
        chosen = torch.where(torch.arange(logits.shape[1], device=logits.device) == targets[:, None], log_probs, 0).sum(
            1
        )
    else:
        chosen = log_probs.gather(1, targets[:, None])[:, 0]
    if not entropy:
        return chosen
    log_probs = log_probs if entropy is True else log_probs.detach()
    return torch.stack([chosen, -torch.linalg.vecdot(log_probs.exp(), log_probs)], dim=1)


def log_probabilities(
    to_logits: ToLogits,
    states: Tensor,
    targets: Tensor,
    temperature: float,
    vocab: int,
    entropy: Entropy = False,
    score: Callable[..., Tensor] = score_chunk,
) -> Tensor:
    """The log-probability of each target, [positions], or with `entropy` that and the entropy, [positions, 2]."""
    size = max(1, _chunk_logits(states) // vocab)
    parts = zip(states.split(size), targets.split(size), strict=True)
    chunks = [(to_logits, *part, temperature, entropy) for part in parts]
    early = [checkpoint(score, *chunk, use_reentrant=False) for chunk in chunks[:-KEPT_CHUNKS]]
    return torch.cat(early + [score(*chunk) for chunk in chunks[-KEPT_CHUNKS:]])


def reduce_in_chunks(to_logits: ToLogits, states: Tensor, reduce: ReduceLogits, vocab: int) -> Tensor:
    """[positions] What `reduce` makes of the logits. Backward computes each chunk again, so none is kept."""

    def chunk(states: Tensor, positions: slice) -> Tensor:
        return reduce(to_logits(states), positions)

    size = max(1, _chunk_logits(states) // 4 // vocab)  # a divergence holds several tensors of a chunk's size
    parts = ((part, slice(number * size, (number + 1) * size)) for number, part in enumerate(states.split(size)))
    return torch.cat([checkpoint(chunk, *part, use_reentrant=False) for part in parts])


class _TargetLogProbs(torch.autograd.Function):
    """The targets' log-probabilities, and if wanted an entropy without a gradient.

    Backward fills one tensor of the logits' size, where torch's own fills two.
    """

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, entropy: bool) -> Tensor:
        log_probs, ctx.entropy = logits.log_softmax(dim=1), entropy
        chosen = log_probs.gather(1, targets[:, None])
        ctx.save_for_backward(log_probs, targets)
        if not entropy:
            return chosen.squeeze_(1)
        pieces = log_probs.split(max(1, _CACHED_LOGITS // logits.shape[1])) if logits.is_cpu else [log_probs]
        return torch.stack([chosen[:, 0], -torch.cat([piece.exp().mul_(piece).sum(dim=1) for piece in pieces])], dim=1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        log_probs, targets = ctx.saved_tensors
        gradient = plain_tensor(gradient)[:, :1] if ctx.entropy else plain_tensor(gradient)[:, None]
        return log_probs.exp().mul_(-gradient).scatter_add_(1, targets[:, None], gradient), None, None


def _chunk_logits(states: Tensor) -> int:
    return GPU_CHUNK_LOGITS if states.is_cuda else CHUNK_LOGITS


def _product(hidden: Tensor, weight: Tensor) -> Tensor:
    if weight.dtype == torch.float32:
        return prepacking.linear(hidden, weight)
    # GPT-2's logits lie around -100, where bf16 has steps of 0.5: enough to push a ratio past PPO's clip. The
    # product accumulates in fp32, so taking each row's level off inside it leaves small numbers to be rounded.
    with torch.no_grad():
        level = (hidden @ weight[:: max(1, len(weight) // 256)].T).amax(dim=1, keepdim=True)
    return torch.addmm(-level, hidden, weight.T).float().add_(level)
