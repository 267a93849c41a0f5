"""What an adapter from PEFT may do to a model's embedding and output layer: adapt them, add tokens, or untie them."""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from coach.models import stored, token_rows

log = logging.getLogger(__name__)

_ROWS = f"{token_rows.NAME}.lora_rows"


def reshape(model: PreTrainedModel, size: int, tied: bool) -> None:
    """Give `model` a vocabulary of `size`, and unless it is to stay `tied`, an output layer of its own."""
    if size != len(model.get_input_embeddings().weight):
        with torch.random.fork_rng(devices=[]):
            model.resize_token_embeddings(size, mean_resizing=False)
    if is_tied(model) and not tied:
        output = model.get_output_embeddings()
        output.weight = nn.Parameter(stored.data_of(output.weight).to(torch.float32, copy=True))
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}


def is_tied(model: PreTrainedModel) -> bool:
    """Whether the output layer multiplies by the embedding's weight."""
    output = model.get_output_embeddings()
    return output is not None and output.weight is model.get_input_embeddings().weight


def fold(
    model: PreTrainedModel, weights: Mapping[str, Tensor], config: Mapping[str, Any], scaling: float
) -> tuple[dict[str, Tensor], dict[str, list[int]]]:
    """An adapter's `weights`, with those for the two layers as whole weights, which `model` is reshaped to take.

    Rows of single tokens stay rows if nothing else changes those layers. Their ids are given too, by layer.
    """
    layers = {name: layer for name, layer in model.named_modules() if layer is model.get_input_embeddings()}
    layers |= {name: layer for name, layer in model.named_modules() if layer is model.get_output_embeddings()}
    weights = {key.replace(f".{token_rows.NAME}.weight", ".weight"): value for key, value in weights.items()}
    rows = {name: _token_ids(name, config) for name in layers if f"{name}.{_ROWS}" in weights}
    parts = ("weight", "lora_A", "lora_embedding_A")
    if not any(f"{name}.{part}" in weights for name in layers for part in parts):
        return weights, rows

    saved, tied = tuple(f".{name}" for name in config.get("modules_to_save") or ()), is_tied(model)
    copied = {name for name in layers if f".{name}".endswith(saved)}  # PEFT trains a copy, which is tied to nothing
    given = {name: weights.pop(f"{name}.weight") for name in layers if f"{name}.weight" in weights}
    shared = [given[name] for name in given if tied and (name not in copied or config.get("ensure_weight_tying"))]
    wholes = {}
    for name, layer in layers.items():
        whole = given.get(name, shared[0] if shared else stored.data_of(layer.weight)).float()
        if f"{name}.lora_A" in weights:
            whole = whole + weights.pop(f"{name}.lora_B").float() @ weights.pop(f"{name}.lora_A").float() * scaling
        if f"{name}.lora_embedding_A" in weights:
            a, b = (weights.pop(f"{name}.lora_embedding_{matrix}").float() for matrix in "AB")
            whole = whole + (b @ a).T * scaling
        for owner in rows.keys() if tied else rows.keys() & {name}:
            whole = whole.index_copy(0, torch.tensor(rows[owner]), weights[f"{owner}.{_ROWS}"].float())
        wholes[name] = whole
    changed = {name for name in layers if not torch.equal(wholes[name], stored.data_of(layers[name].weight).float())}
    first, *others = wholes.values()
    reshape(model, len(first), tied=all(torch.equal(first, other) for other in others))
    if changed - copied:
        log.info("the adapter changes %s, which is therefore trained in full", " and ".join(sorted(changed - copied)))
    rest = {key: value for key, value in weights.items() if not key.endswith(_ROWS)}
    return rest | {f"{name}.weight": wholes[name] for name in changed | copied}, {}


def _token_ids(layer: str, config: Mapping[str, Any]) -> list[int]:
    ids = config.get("trainable_token_indices") or []
    if isinstance(ids, dict):  # its names may be those of a model with a head
        return next((ids[name] for name in ids if layer.endswith(name) or name.endswith(layer)), [])
    return ids
