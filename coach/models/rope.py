"""Rotary positions whose frequencies depend on a row's length: `dynamic` and `longrope` scaling.

transformers takes that length from the longest row of a batch, and under `dynamic` from earlier batches too.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map
from transformers import PreTrainedModel

from coach.models import families
from coach.models.forwards import Forward


def separate_rows(model: PreTrainedModel) -> None:
    """Give each row the frequencies of its own length, which is one more than its highest position id."""
    if families.rope_depends_on_length(model.config):
        for module in families.text_body(model).modules():
            if hasattr(module, "rope_type"):
                module.forward = Forward(_forward, module)


def _forward(rotary: nn.Module, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
    def own(positions: Tensor) -> Any:
        return type(rotary).forward(rotary, x, positions, *args, **kwargs)

    config: Any = rotary.config
    switches, dynamic = families.longrope_switches(config), "dynamic" in families.rope_types(config)
    alike = defaultdict(list)
    for row, last in enumerate(position_ids.movedim(-2, 0).flatten(1).amax(dim=1).tolist()):
        stretch = max(last + 1, config.max_position_embeddings) if dynamic else 0
        alike[stretch, *(last >= switch for switch in switches)].append(row)
    results = []
    for rows in alike.values():
        if dynamic:
            own(torch.zeros_like(position_ids[..., :1, :1]))  # a short row makes it forget the longest so far
        results.append(own(position_ids[..., rows, :]))
    if len(results) == 1:
        return results[0]
    order = torch.tensor([row for rows in alike.values() for row in rows], device=x.device).argsort()
    return tree_map(lambda *parts: torch.cat(parts, dim=-3).index_select(-3, order), *results)
