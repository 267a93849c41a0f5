"""An actor's weights as vLLM reads them: under the names of a transformers checkpoint, or as a PEFT adapter."""

import json
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from coach.models import Actor, adapter, export, lora, quantize
from coach.models.lora_layers import LoraLinear
from coach.strategies import model_files
from coach.strategies.prepared import PreparedModel, unwrap


def adapter_rank(actor: Actor | PreparedModel) -> int:
    """The rank of its LoRA adapter if vLLM can add that to the base, and otherwise 0. Then it gets merged weights."""
    module = unwrap(actor)
    layers = lora.adapters(module)
    trained = actor.engine.trained if isinstance(actor, PreparedModel) else []
    matrices = {f"{name}.lora_{kind}" for name, layer in layers.items() if type(layer) is LoraLinear for kind in "AB"}
    is_plain = bool(trained) and set(trained) == matrices and len(matrices) == 2 * len(layers)
    return next(iter(layers.values())).r if is_plain and not quantize.packed(module) else 0


def checkpoint_parts(actor: Actor | PreparedModel, merged: bool) -> Iterator[dict[str, Tensor]]:
    """The weights that the actor computes with, a few layers at a time. Every rank goes through them.

    Without `merged`, LoRA is left out.
    """
    module = unwrap(actor)
    rename = export.checkpoint_renaming(module)
    for names in model_files.parts_of(actor):
        weights = model_files.working_state(actor, [name for name in names if merged or ".lora_" not in name])
        yield rename(lora.merge(module, weights))


def adapter_tensors(actor: PreparedModel) -> dict[str, Tensor]:
    """The adapter of an actor that has an `adapter_rank`, under PEFT's names. Every rank calls it."""
    weights = model_files.working_state(actor, actor.engine.trained)
    return {f"base_model.{name}.weight": weight for name, weight in weights.items()}


def write_adapter(folder: Path, actor: PreparedModel, tensors: dict[str, Tensor]) -> None:
    """Write `adapter_tensors` as a PEFT folder."""
    layers = lora.adapters(actor.module)
    first, targets = next(iter(layers.values())), sorted({name.rpartition(".")[2] for name in layers})
    config = {"peft_type": "LORA", "r": first.r, "lora_alpha": first.lora_alpha, "target_modules": targets}
    model_files.write_tensors(folder / adapter.WEIGHTS_FILE, tensors)
    (folder / adapter.CONFIG_FILE).write_text(json.dumps(config), encoding="utf-8")
