"""Context parallelism as in DeepSpeed-Ulysses: a rank has a part of the packed tokens, and in attention of the heads.

Every rank ends with all outputs, and so computes the same loss. The engines average gradients over these ranks, where
they must add up, so whatever joins the ranks' parts multiplies its gradient by their number.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from coach.models.attention import AttentionOptions
from coach.models.packing import Attend, Layout, attention_inputs
from coach.models.parallel.collectives import Axis, all_gather, all_to_all
from coach.models.transfer import to_device


class TokenShard:
    """This rank's consecutive part of a packed `layout`, in which the states at `wanted` give the outputs."""

    def __init__(self, layout: Layout, wanted: np.ndarray, axis: Axis) -> None:
        ids, size = layout.inputs["input_ids"], axis.size
        tokens, length = ids.shape[1], -(-ids.shape[1] // size)
        own, padding = slice(axis.rank * length, (axis.rank + 1) * length), (0, length * size - tokens)
        names = [name for name in ("input_ids", "position_ids") if name in layout.inputs]
        attend = UlyssesAttention(layout.inputs["coach_attend"], tokens, axis)
        self.inputs: dict[str, Any] = {name: pad(layout.inputs[name], padding)[:, own] for name in names}
        self.inputs |= attention_inputs(attend, length, ids.device)
        self.row_counts = np.pad(layout.row_counts, padding)[own]
        # A long prompt leaves its ranks no output, so the outputs are dealt anew. That also makes every rank's share
        # the same for two models, whatever their layouts.
        positions = np.resize(wanted, (size, -(-len(wanted) // size)))
        holders = positions // length
        self.positions = positions[holders == axis.rank] - own.start
        """Those of the `wanted` that lie in this part, in the order in which they are sent."""
        self._axis, self._sources = axis, holders[axis.rank]
        self._sent = (holders == axis.rank).sum(axis=1).tolist()

    def deal(self, states: Tensor) -> Tensor:
        """From the states at `positions` to those of this rank's `share_of` the outputs."""
        received = np.bincount(self._sources, minlength=self._axis.size).tolist()
        order = to_device(self._sources.argsort(kind="stable").argsort(), states.device)
        return all_to_all(states, self._axis, self._sent, received).index_select(0, order)


def share_of(values: np.ndarray, axis: Axis) -> np.ndarray:
    """This rank's part of a value for each output. All parts have one length, so the last may repeat some."""
    return np.resize(values, (axis.size, -(-len(values) // axis.size)))[axis.rank]


def joined(outputs: Tensor, count: int, axis: Axis) -> Tensor:
    """All `count` outputs, from each rank's share."""
    return all_gather(outputs, axis, axis.size).flatten(0, 1)[:count].clone()  # FSDP's hooks need no view


@dataclass(frozen=True)
class UlyssesAttention:
    """`attend` on all `tokens` and some of the heads, between two all-to-alls."""

    attend: Attend
    tokens: int
    axis: Axis

    def __call__(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        size, (_, heads, length, _), key_heads = self.axis.size, query.shape, key.shape[1]
        # Keys are repeated until the ranks divide their heads. If they never do, heads of zeros fill up.
        shared, extra = heads // key_heads, -heads % size
        repeats = next((n for n in range(1, shared) if not (shared % n or key_heads * n % size)), shared)
        parts = [query[0], *(tensor[0].repeat_interleave(repeats, dim=0) for tensor in (key, value))]
        parts = [(pad(part, (0, 0, 0, 0, 0, extra)) if extra else part).unflatten(0, (size, -1)) for part in parts]
        whole = all_to_all(torch.cat(parts, dim=1), self.axis).transpose(0, 1).flatten(1, 2)[None, :, : self.tokens]
        if options.sinks is not None:
            options = options._replace(sinks=pad(options.sinks, (0, extra)).view(size, -1)[self.axis.rank])
        q, k, v = whole.split([part.shape[1] for part in parts], dim=1)
        output = pad(self.attend(layer, q, k, v, options)[0], (0, 0, 0, size * length - self.tokens))
        return all_to_all(output.unflatten(1, (size, length)).transpose(0, 1), self.axis).flatten(0, 1)[None, :heads]
