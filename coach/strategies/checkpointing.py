"""Checkpoints from and into any strategy. Each rank writes its own slices, and reads only those that it needs.

The format knows flat intervals only. A parameter whose shards are blocks is therefore gathered before it is saved,
and each rank writes an interval of it.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from coach.errors import CoachError
from coach.models import tokenizer_files
from coach.runs import files
from coach.runs.checkpoint import (
    TOKENIZER,
    WEIGHT,
    DamagedCheckpoint,
    Manifest,
    SavedModel,
    Slices,
    TensorReader,
    checksum,
    remove,
    tensor_key,
)
from coach.strategies.adam import MOMENTS
from coach.strategies.engine import Engine, Shard
from coach.strategies.prepared import PreparedOptimizer
from coach.strategies.world import World


class _Interval(NamedTuple):
    """What this rank writes of one flattened parameter."""

    offset: int
    tensors: dict[str, Tensor]
    """The weight and each moment."""


class _WrittenFile(NamedTuple):
    """What one rank wrote of one model."""

    name: str
    slices: Slices
    checksum: str


def save_checkpoint(
    path: Path,
    world: World,
    optimizers: Mapping[str, PreparedOptimizer],
    descriptions: Mapping[str, dict[str, Any]],
    state: dict[str, Any],
    tokenizer: PreTrainedTokenizerBase | None,
) -> None:
    """Write what trains under `optimizers`, and `state`. The folder gets its name only once all of it is on disk."""
    staged = files.staging_path(path)
    intervals = {role: _intervals(optimizer.engine, world) for role, optimizer in optimizers.items()}

    @files.writing(path)
    def begin() -> None:
        files.remove(staged)
        staged.mkdir(parents=True)

    @files.writing(path)
    def write() -> dict[str, _WrittenFile]:
        if not staged.is_dir():
            raise CoachError(f"rank {world.rank} cannot see {path.parent}: all hosts must share that file system")
        return {role: _write(staged / f"{role}-{world.rank}.safetensors", intervals[role]) for role in optimizers}

    @files.writing(path)
    def commit(by_rank: list[dict[str, _WrittenFile]]) -> None:
        checksums = {file.name: file.checksum for written in by_rank for file in written.values()}
        if tokenizer is not None:
            tokenizer_files.write(tokenizer, staged / TOKENIZER)
            saved_files = (file for file in (staged / TOKENIZER).rglob("*") if file.is_file())
            checksums |= {file.relative_to(staged).as_posix(): checksum(file) for file in saved_files}
        models = {}
        for role, optimizer in optimizers.items():
            slices = {written[role].name: written[role].slices for written in by_rank}
            models[role] = SavedModel(_shapes(optimizer.engine), slices, optimizer.counters(), descriptions[role])
        Manifest(state, models, checksums).write(staged)
        if path.exists():
            remove(path)
        files.commit(staged, path)

    try:
        world.once(begin)
        world.once(partial(commit, world.each(write)))
    finally:
        if world.rank == 0:
            files.remove(staged)


def first_intact(paths: Sequence[Path], world: World) -> tuple[Path, Manifest]:
    """The first of `paths` that matches its checksums. The ranks share the reading."""

    def check(path: Path) -> Manifest | str:
        try:
            manifest = Manifest.read(path)
        except DamagedCheckpoint as error:
            return str(error)
        damaged = manifest.damaged(path, sorted(manifest.checksums)[world.rank :: world.size])
        return f"the checkpoint {path} is damaged: {damaged[0]} is missing or changed" if damaged else manifest

    faults: list[str] = []
    for path in paths:
        verdicts = world.each(partial(check, path))
        if not (problems := [verdict for verdict in verdicts if isinstance(verdict, str)]):
            if faults:
                world.warn(f"{'; '.join(faults)}; using {path} instead")
            assert isinstance(verdicts[0], Manifest)
            return path, verdicts[0]
        faults.append(problems[0])
    raise CoachError(f"{'; '.join(faults)}. Restore it from a copy, or start again in a new output folder")


def check_fits(path: Path, manifest: Manifest, optimizers: Mapping[str, PreparedOptimizer]) -> None:
    """Refuse a checkpoint of other parameters than those under `optimizers`."""
    for role, optimizer in optimizers.items():
        if role not in manifest.models:
            raise CoachError(f"{path} has no {role}: it is from another trainer. Export it, and use that as pretrain")
        shapes, saved = _shapes(optimizer.engine), manifest.models[role].shapes
        if misfit := next((name for name in shapes | saved if shapes.get(name) != saved.get(name)), None):
            raise CoachError(f"the {role} in {path} trains other weights than this one, such as {misfit}")


def load_checkpoint(path: Path, manifest: Manifest, world: World, optimizers: Mapping[str, PreparedOptimizer]) -> None:
    """Set the masters, moments and counters under `optimizers`."""
    check_fits(path, manifest, optimizers)
    for role, optimizer in optimizers.items():
        world.each(partial(_read, path, manifest.models[role], optimizer.engine))
        optimizer.engine.publish()
        optimizer.set_counters(manifest.models[role].optimizer)


def _shapes(engine: Engine) -> dict[str, list[int]]:
    return {name: list(engine.shapes[name]) for name in engine.trained}


def _state(engine: Engine, shard: Shard) -> dict[str, Tensor]:
    return {WEIGHT: shard.master} | engine.moments(shard)


def _intervals(engine: Engine, world: World) -> dict[str, _Interval]:
    """What this rank writes of each parameter. Every rank calls it, unless the engine is replicated."""

    def share(length: int) -> slice:
        """This rank's part of values that all ranks hold."""
        return slice(length * world.rank // world.size, length * (world.rank + 1) // world.size)

    shards = engine.shards()
    states = {shard.name: _state(engine, shard) for shard in shards}
    in_blocks = {shard.name for shard in shards if shard.block}
    if not engine.replicated:
        in_blocks = in_blocks.union(*world.all_gather(in_blocks))
    intervals = {}
    for shard in shards:
        if shard.name not in in_blocks and not shard.duplicate:
            part = share(len(shard.master)) if engine.replicated else slice(0, None)
            tensors = {kind: tensor[part] for kind, tensor in states[shard.name].items()}
            intervals[shard.name] = _Interval(shard.offset + part.start, tensors)
    for kind in (WEIGHT, *MOMENTS):
        for name, whole in engine.assemble({name: state[kind] for name, state in states.items()}, in_blocks):
            part = share(whole.numel())
            interval = intervals.setdefault(name, _Interval(part.start, {}))
            interval.tensors[kind] = whole.view(-1)[part].to("cpu", copy=True)
    return {name: interval for name, interval in intervals.items() if len(interval.tensors[WEIGHT])}


def _write(file: Path, intervals: Mapping[str, _Interval]) -> _WrittenFile:
    slices = {name: (offset, len(tensors[WEIGHT])) for name, (offset, tensors) in intervals.items()}
    named = {tensor_key(name, kind): tensor for name in intervals for kind, tensor in intervals[name].tensors.items()}
    save_file(named, file)
    files.flush(file)
    return _WrittenFile(file.name, slices, checksum(file))


def _read(path: Path, saved: SavedModel, engine: Engine) -> None:
    with TensorReader(path, saved) as reader:
        for shard in engine.shards():
            for kind, tensor in _state(engine, shard).items():
                if not shard.block:
                    reader.read_into(tensor, shard.name, kind, shard.offset)
                    continue
                whole = torch.empty(engine.shapes[shard.name])
                span = shard.span(whole.shape)  # the rest of `whole` is not read, and not used
                reader.read_into(whole.view(-1)[span], shard.name, kind, span.start)
                tensor.copy_(shard.of(whole))
