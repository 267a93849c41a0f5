"""Saving and loading whole models under any strategy: as one torch file, a transformers folder or a PEFT folder.

Folders are gathered and written a few layers at a time, so that no rank holds all weights.
"""

import json
import pickle
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file as save_safetensors
from torch import Tensor, nn
from transformers import PreTrainedTokenizerBase

from coach.config.model import ExportConfig, ExportDtype
from coach.errors import CoachError
from coach.models import adapter, export, lora, origin, quantize, score_heads, stored, tokenizer_files
from coach.models.families import layers_of
from coach.models.scorer import Scorer
from coach.runs import exports, files
from coach.strategies.engine import Engine
from coach.strategies.prepared import PreparedModel, dtype_of, unwrap
from coach.strategies.world import World

FILE_BYTES = 2**30
"""The most that is gathered at one time, and so the size of a model's files, unless a single layer is larger."""

Staging = Callable[[Path], AbstractContextManager[Path]]
"""Gives a place to write to, which becomes the path if nothing fails."""


def scorer_of(model: nn.Module) -> Scorer:
    """The coach model in `model`. Only those have a form as a folder."""
    if not isinstance(scorer := unwrap(model), Scorer):
        raise CoachError(f"a {type(scorer).__name__} has no transformers folder: give a path that ends in .pt")
    return scorer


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
    tokenizer: PreTrainedTokenizerBase | None,
    writes: bool,
    staging: Staging,
    dtype: ExportDtype = "fp32",
) -> None:
    """A transformers folder, with LoRA merged. Every rank calls it, and those that do not write help to gather."""
    ExportConfig(export_dtype=dtype)  # for its check
    scorer, parts = scorer_of(model), parts_of(model)
    subfolders = [f"part-{number:05}" for number in range(len(parts))] if len(parts) > 1 else [""]
    with _staged_writer(world, path, writes, staging) as write:
        for folder, names in zip(subfolders, parts, strict=True):
            weights = _gather(model, names, writes)
            write(lambda staged: export.write_weights(staged / folder, scorer, weights, dtype))  # noqa: B023
            weights.clear()
        write(lambda staged: export.add_unused(staged / subfolders[-1], scorer))
        if len(parts) > 1:
            write(_join_parts)
        write(lambda staged: export.write_rest(staged, scorer, tokenizer, dtype))


def write_adapter(
    world: World,
    model: nn.Module,
    path: Path,
    tokenizer: PreTrainedTokenizerBase | None,
    writes: bool,
    staging: Staging,
    dtype: ExportDtype = "fp32",
) -> None:
    """A PEFT folder. Called like `write_model`."""
    ExportConfig(export_dtype=dtype)  # for its check
    scorer = scorer_of(model)
    weights = _gather(model, _adapter_names(model.engine) if isinstance(model, PreparedModel) else None, writes)
    with _staged_writer(world, path, writes, staging) as write:
        write(lambda staged: export.write_adapter(staged, scorer, weights, tokenizer, dtype))


def working_state(model: Scorer | PreparedModel, names: Collection[str]) -> dict[str, Tensor]:
    """Those entries of the state dict as the model computes with them. A tied weight has only its first name.

    Every rank calls it, and gets them whole.
    """
    if not isinstance(model, PreparedModel):
        state = model.state_dict()
        repeated = dict(model.named_parameters(remove_duplicate=False)).keys() - dict(model.named_parameters()).keys()
        weights = {name: state[name] for name in names if name not in repeated}
    else:
        engine, buffers = model.engine, dict(model.module.named_buffers())
        weights = dict(engine.working_weights(set(names))) | {name: buffers[name] for name in names if name in buffers}
    dtype = dtype_of(model)
    return weights | {name: nf4(dtype) for name, nf4 in quantize.packed(unwrap(model)).items() if name in names}


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """A safetensors file for another process to read soon. It is not flushed to the disk."""
    with files.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        copies = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in tensors.items()}
        save_safetensors(copies, path, {"format": "pt"})


def _gather(model: nn.Module, names: list[str] | None, keep: bool) -> dict[str, Tensor]:
    if isinstance(model, PreparedModel):
        return model.engine.state_dict(keep, names)
    state = model.state_dict(keep_vars=True)
    names = list(state) if names is None else names
    # One fp32 tensor for tied names. A weight that is still in its file stays there.
    copies = {state[name]: stored.data_of(state[name]).to(state[name].dtype) for name in names}
    return {name: copies[state[name]] for name in names}


@contextmanager
def _staged_writer(world: World, path: Path, writes: bool, staging: Staging) -> Iterator[Callable[[Callable], object]]:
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


def parts_of(model: nn.Module) -> list[list[str]]:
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
        layer = next((prefix for prefix in prefixes if aliases.get(name, name).startswith(prefix)), "")
        units.setdefault(layer, []).append(name)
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


def save_file(world: World, path: Path, only_rank0: bool, gather: Callable[[bool], object]) -> None:
    """One torch file. All ranks `gather` its content, which only those that write it are told to keep."""
    writes = is_writer(world, path, only_rank0)
    state = gather(writes)
    world.each(lambda: _write_file(path, state) if writes else None)


def is_writer(world: World, path: Path, only_rank0: bool) -> bool:
    """Rank 0 writes, or the first rank that names each path."""
    return world.rank == (0 if only_rank0 else world.all_gather(path.resolve()).index(path.resolve()))


def weights_of(model: nn.Module, keep: bool) -> dict[str, Tensor]:
    """The state dict of a model, prepared or not."""
    return model.engine.state_dict(keep) if isinstance(model, PreparedModel) else model.state_dict()


def _write_file(path: Path, state: object) -> None:
    if path.is_dir():
        raise CoachError(f"{path} is a folder, and this is saved as one file: give a path such as {path / 'state.pt'}")
    with files.replacing(path) as staged, staged.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as error:  # torch hides the OSError of a full disk behind one of its own
            raise error.__context__ or error from None


@contextmanager
def staging_into(path: Path) -> Iterator[Path]:
    """A place to write a model or adapter to. It replaces an earlier one's files in `path`, and leaves others alone."""
    if path.is_file():
        raise CoachError(f"{path} is a file, but a model is saved as a folder unless its path ends in .pt")
    staged = files.staging_path(path / "model")
    try:
        with files.writing(path):
            files.remove(staged)
            staged.mkdir(parents=True)
            yield staged
            if all((path / name).exists() or (staged / name).exists() for name in ("config.json", adapter.CONFIG_FILE)):
                raise CoachError(f"{path} would hold both a model and an adapter: give each a folder of its own")
            # These files of an earlier model would be loaded together with the new ones.
            stale = {file for file in path.iterdir() if exports.WEIGHTS.fullmatch(file.name)}
            stale |= {*path.glob(score_heads.STATISTICS_FILE)}
            if (staged / tokenizer_files.CONFIG_FILE).exists():
                stale |= {file for name in tokenizer_files.STATE_FILES for file in path.glob(name)}
            for new in list(staged.iterdir()):
                if new.name not in exports.DOCUMENTS or not (path / new.name).exists():
                    files.commit(new, path / new.name)
                stale.discard(path / new.name)
            for old in stale:
                old.unlink()
    finally:
        files.remove(staged)


def load_model(world: World, path: Path, model: nn.Module, strict: bool) -> None:
    """Set the weights of `model` from a .pt file, a model folder or an adapter folder."""
    with world.failing_together():
        state, loaded = (read_file(path), None) if path.suffix == ".pt" else export.read_model(path, scorer_of(model))
    if not isinstance(scorer := unwrap(model), Scorer):
        model.load_state_dict(state, strict)
    elif loaded is not None:  # an adapter: the model is now as `from_pretrained` would give it, reference included
        model.load_state_dict(state, strict)
        scorer.model.name_or_path = loaded.name_or_path
        origin.assign(scorer.model, origin.of(loaded))
        lora.mark_start(scorer, state)
    else:
        other_base = _changes_frozen_weights(model, state)
        model.load_state_dict(state, strict)
        score_heads.set_statistics(scorer.model.config, None)  # the old mean and deviation belong to other weights
        if other_base:  # an adapter or a checkpoint must not name a base that it does not fit
            scorer.model.name_or_path = ""
            origin.assign(scorer.model, replace(origin.of(scorer.model), name=""))


def read_file(path: Path) -> Any:
    """One torch file of plain tensors."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
        raise CoachError(f"cannot read {path} as a file of tensors: {str(error).partition(chr(10))[0]}") from error


def _changes_frozen_weights(model: nn.Module, state: Mapping[str, Tensor]) -> bool:
    frozen = [name for name, parameter in unwrap(model).named_parameters() if not parameter.requires_grad]
    frozen += quantize.packed(unwrap(model))
    before = model.state_dict() if frozen else {}
    shared = (name for name in frozen if name in before and name in state)
    return any(not before[name].equal(state[name].to(before[name])) for name in shared)
