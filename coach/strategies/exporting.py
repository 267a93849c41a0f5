"""Model and adapter folders, gathered and written a few layers at a time, so that no rank holds all weights."""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor, nn

from coach.config.model import ExportConfig, ExportDtype
from coach.errors import CoachError
from coach.models import export as folders
from coach.models import lora, origin, stored
from coach.models.scorer import layers_of
from coach.runs import files
from coach.strategies.engine import Engine
from coach.strategies.prepared import PreparedModel
from coach.strategies.saving import scorer_of
from coach.strategies.world import World

FILE_BYTES = 2**30
"""The most that is gathered at one time, and so the size of a model's files, unless a single layer is larger."""

Staging = Callable[[Path], AbstractContextManager[Path]]
"""Gives a place to write to, which becomes the path if nothing fails."""


def folders_of(model: nn.Module, config: ExportConfig) -> list[str]:
    """Which of model/ and adapter/ a run writes."""
    scorer = scorer_of(model)
    adapted = bool(lora.adapters(scorer))
    if config.adapter_only and not adapted:
        raise CoachError("adapter_only has no effect without LoRA: set lora_rank, or leave it out")
    if config.adapter_only and not origin.of(scorer.model).name:
        raise CoachError("adapter_only would lose the base, whose weights are saved nowhere: leave it out")
    return ["model"] * (not config.adapter_only) + ["adapter"] * adapted


def write_model(
    world: World,
    model: nn.Module,
    path: Path,
    tokenizer: Any,
    writes: bool,
    staging: Staging,
    dtype: ExportDtype = "fp32",
) -> None:
    """A transformers folder, with LoRA merged. Every rank calls it, and those that do not write help to gather."""
    ExportConfig(export_dtype=dtype)  # for its check
    scorer, parts = scorer_of(model), _parts(model)
    inner = [f"part-{number:05}" for number in range(len(parts))] if len(parts) > 1 else [""]
    with _writer(world, path, writes, staging) as write:
        for folder, names in zip(inner, parts, strict=True):
            weights = _gather(model, names, writes)
            write(lambda to: folders.write_weights(to / folder, scorer, weights, dtype))  # noqa: B023
            weights.clear()
        write(lambda to: folders.add_unused(to / inner[-1], scorer))
        if len(parts) > 1:
            write(_join_parts)
        write(lambda to: folders.write_rest(to, scorer, tokenizer, dtype))


def write_adapter(
    world: World,
    model: nn.Module,
    path: Path,
    tokenizer: Any,
    writes: bool,
    staging: Staging,
    dtype: ExportDtype = "fp32",
) -> None:
    """A PEFT folder. Called like `write_model`."""
    ExportConfig(export_dtype=dtype)  # for its check
    scorer = scorer_of(model)
    weights = _gather(model, _adapter_names(model.engine) if isinstance(model, PreparedModel) else None, writes)
    with _writer(world, path, writes, staging) as write:
        write(lambda to: folders.write_adapter(to, scorer, weights, tokenizer, dtype))


def _gather(model: nn.Module, names: list[str] | None, keep: bool) -> dict[str, Tensor]:
    if isinstance(model, PreparedModel):
        return model.engine.state_dict(keep, names)
    state = model.state_dict(keep_vars=True)
    names = list(state) if names is None else names
    # One fp32 tensor for tied names. A weight that is still in its file stays there.
    copies = {state[name]: stored.data_of(state[name]).to(state[name].dtype) for name in names}
    return {name: copies[state[name]] for name in names}


@contextmanager
def _writer(world: World, path: Path, writes: bool, staging: Staging) -> Iterator[Callable[[Callable], Any]]:
    """Gives a function that runs some work on the staged folder of each rank that `writes`. All ranks share errors."""

    @files.writing(path)
    def run(work: Callable[[Path], None]) -> None:
        if staged:
            work(staged)

    with ExitStack() as stack:
        with world.failing_together():
            staged = stack.enter_context(staging(path)) if writes else None
        yield lambda work: world.each(partial(run, work))
        world.each(stack.close)


def _parts(model: nn.Module) -> list[list[str]]:
    """The names in the state dict, in parts that cut no layer. Tied weights stay together."""
    if isinstance(model, PreparedModel):
        shapes, aliases = model.engine.state_shapes(), model.engine.aliases
    else:
        state, names_of = model.state_dict(keep_vars=True), dict[Tensor, str]()
        shapes = {name: tensor.shape for name, tensor in state.items()}
        aliases = {name: names_of.setdefault(tensor, name) for name, tensor in state.items()}
    layers = set(layers_of(model))
    prefixes = [f"{name}." for name, module in scorer_of(model).named_modules() if module in layers]
    sizes = {name: 4 * shape.numel() for name, shape in shapes.items()}
    units: dict[str, list[str]] = {}
    for name in sizes:
        first = aliases.get(name, name)
        units.setdefault(next((prefix for prefix in prefixes if first.startswith(prefix)), ""), []).append(name)
    parts: list[list[str]] = []
    filled = 0
    for names in units.values():
        size = sum(sizes[name] for name in names if aliases.get(name, name) == name)
        if not parts or filled + size > FILE_BYTES:
            parts.append([])
            filled = 0
        parts[-1] += names
        filled += size
    return parts


def _adapter_names(engine: Engine) -> list[str]:
    """The state of the head and of the modules in which something trains, without the weights under an adapter."""
    owners = {name.rpartition(".")[0] for name, first in engine.aliases.items() if first in engine.trained}
    adapted = {f"{name}.weight" for name in lora.adapters(engine.module)}
    return [
        name
        for name in engine.state_shapes()
        if name.startswith("value_head.") or (name.rpartition(".")[0] in owners and name not in adapted)
    ]


def _join_parts(folder: Path) -> None:
    """Make one model, with an index of its files, of the folders that hold a part each."""
    parts = sorted(folder.glob("part-*"))
    sources = [file for part in parts for file in sorted(part.glob("model*.safetensors"))]
    index: dict[str, Any] = {"metadata": {"total_size": sum(file.stat().st_size for file in sources)}, "weight_map": {}}
    for number, source in enumerate(sources, 1):
        target = source.replace(folder / f"model-{number:05}-of-{len(sources):05}.safetensors")
        with safe_open(target, "pt") as opened:
            index["weight_map"] |= dict.fromkeys(opened.keys(), target.name)
    for part in parts:
        for rest in list(part.iterdir()):
            rest.replace(folder / rest.name)
        part.rmdir()
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")
