"""Embeddings of single tokens that train beside LoRA.

A base model's end-of-turn token often has the same untrained embedding as hundreds of unused ones. No state of the
body can then make it likelier than they are, so adapters alone never learn to end a reply. The rows of
all those tokens train, which is quicker than its own row alone.
"""

from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from coach.errors import CoachError
from coach.models import stored

NAME = "token_adapter"
"""The submodule of an embedding or an output layer that has its rows, as in PEFT."""

_ALIKE = 0.1
"""Two rows are alike if their distance is below this share of a usual one. For the end of a turn it is 0.02 in
SmolLM2-135M, and about 0.15 in its Instruct model."""

_COLUMNS = 64


class TokenRows(nn.Module):
    """Takes the place of some rows of a frozen `weight`. If `tied`, in the embedding and the output layer alike."""

    ids: Tensor
    start_rows: Tensor | None

    def __init__(self, weight: Tensor, ids: Sequence[int], tied: bool) -> None:
        super().__init__()
        self.tokens, self.tied, self.as_reference = list(ids), tied, False
        self.lora_rows = nn.Parameter(stored.data_of(weight)[self.tokens].float())
        self.register_buffer("ids", torch.tensor(self.tokens, device=weight.device), persistent=False)
        self.register_buffer("start_rows", None, persistent=False)

    def mark_start(self, rows: Tensor) -> None:
        """Make `rows` part of the reference."""
        self.start_rows = rows.detach().to(self.ids.device, copy=True)

    def current(self) -> Tensor | None:
        """The rows to compute with, or None for the base's own."""
        if self.as_reference:
            return self.start_rows
        return self.lora_rows if type(self.lora_rows) is nn.Parameter else self.lora_rows.clone().as_subclass(Tensor)


def add(model: PreTrainedModel, ids: Sequence[int], layers: Collection[Any] = ()) -> None:
    """Train the rows `ids` of `layers`, by default of the embedding and the output layer unless they train in full."""
    embedding, output = model.get_input_embeddings(), model.get_output_embeddings()
    if strangers := [token for token in ids if not 0 <= token < len(embedding.weight)]:
        raise CoachError(f"lora_train_tokens: the model has no token {strangers[0]}, only {len(embedding.weight)} ids")
    tied = output is not None and output.weight is embedding.weight
    for layer in [embedding] if tied else layers or filter(None, (embedding, output)):
        if not layer.weight.requires_grad and not hasattr(layer, NAME):
            layer.add_module(NAME, rows := TokenRows(layer.weight, ids, tied))
            if layer is embedding:
                embedding.register_forward_hook(partial(_embed, rows))
            if layer is output or tied:
                output.register_forward_hook(partial(_predict, rows))


def layers(model: nn.Module) -> dict[str, TokenRows]:
    """All rows that train, by the name of their module."""
    return {name: module for name, module in model.named_modules() if isinstance(module, TokenRows)}


def of_output_layer(model: PreTrainedModel) -> TokenRows | None:
    """The rows that the output layer uses."""
    shared = getattr(model.get_input_embeddings(), NAME, None)
    return shared if shared is not None and shared.tied else getattr(model.get_output_embeddings(), NAME, None)


@torch.no_grad()
def untrained(model: PreTrainedModel, ids: Collection[int]) -> list[int]:
    """Those of `ids` that the output layer cannot tell from other tokens, and those others."""
    if not isinstance(layer := model.get_output_embeddings(), nn.Linear):
        return []
    weight = stored.data_of(layer.weight)
    sample, found = weight[:, :: max(1, weight.shape[1] // _COLUMNS)].float(), set[int]()
    for part in torch.tensor([token for token in ids if 0 <= token < len(weight)], dtype=torch.long).split(64):
        distances = torch.cdist(sample[part], sample)
        usual = distances.kthvalue(len(weight) * 9 // 10 + 1, keepdim=True).values  # the unused tokens may be many
        alike = distances < _ALIKE * usual
        found.update(alike[alike.sum(dim=1) > 1].nonzero()[:, 1].tolist())
    return sorted(found)


def _embed(own: TokenRows, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if (rows := own.current()) is None:
        return output
    chosen = inputs[0][..., None] == own.ids
    replaced = chosen.to(output.dtype) @ rows.to(output.dtype) * getattr(layer, "embed_scale", 1)
    return torch.where(chosen.any(dim=-1, keepdim=True), replaced.to(output.dtype), output)


def _predict(own: TokenRows, layer: nn.Linear, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    if (rows := own.current()) is None:
        return output
    bias = None if layer.bias is None else layer.bias[own.ids]
    return output.index_copy(-1, own.ids, nn.functional.linear(inputs[0], rows.to(output.dtype), bias))
