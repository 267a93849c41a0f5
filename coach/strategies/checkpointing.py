"""Checkpoints from and into any strategy. Each rank writes its own slices, and reads only those that it needs."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import save_file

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
from coach.strategies.engine import Engine
from coach.strategies.prepared import PreparedOptimizer
from coach.strategies.world import World


class _File(NamedTuple):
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
    tokenizer: Any,
) -> None:
    """Write what trains under `optimizers`, and `state`. The folder gets its name only once all of it is on disk."""
    staged = files.staging_path(path)

    @files.writing(path)
    def begin() -> None:
        files.remove(staged)
        staged.mkdir(parents=True)

    @files.writing(path)
    def write() -> dict[str, _File]:
        if not staged.is_dir():
            raise CoachError(f"rank {world.rank} cannot see {path.parent}: all hosts must share that file system")
        return {
            role: _write_slices(staged / f"{role}-{world.rank}.safetensors", optimizer.engine, world)
            for role, optimizer in optimizers.items()
        }

    @files.writing(path)
    def commit(by_rank: list[dict[str, _File]]) -> None:
        checksums = {file.name: file.checksum for own in by_rank for file in own.values()}
        if tokenizer is not None:
            tokenizer_files.write(tokenizer, staged / TOKENIZER)
            own_files = (file for file in (staged / TOKENIZER).rglob("*") if file.is_file())
            checksums |= {file.relative_to(staged).as_posix(): checksum(file) for file in own_files}
        models = {}
        for role, optimizer in optimizers.items():
            slices = {own[role].name: own[role].slices for own in by_rank}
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
        if not (found := [verdict for verdict in verdicts if isinstance(verdict, str)]):
            if faults:
                world.warn(f"{'; '.join(faults)}; using {path} instead")
            assert isinstance(verdicts[0], Manifest)
            return path, verdicts[0]
        faults.append(found[0])
    raise CoachError(f"{'; '.join(faults)}. Restore it from a copy, or start again in a new output folder")


def check_fits(path: Path, manifest: Manifest, optimizers: Mapping[str, PreparedOptimizer]) -> None:
    """Refuse a checkpoint of other parameters than those under `optimizers`."""
    for role, optimizer in optimizers.items():
        if role not in manifest.models:
            raise CoachError(f"{path} has no {role}: it is from another trainer. Export it, and use that as pretrain")
        own, saved = _shapes(optimizer.engine), manifest.models[role].shapes
        if misfit := next((name for name in own | saved if own.get(name) != saved.get(name)), None):
            raise CoachError(f"the {role} in {path} trains other weights than this one, such as {misfit}")


def load_checkpoint(path: Path, manifest: Manifest, world: World, optimizers: Mapping[str, PreparedOptimizer]) -> None:
    """Set the masters, moments and counters under `optimizers`."""
    check_fits(path, manifest, optimizers)
    for role, optimizer in optimizers.items():
        world.each(partial(_read_slices, path, manifest.models[role], optimizer.engine))
        optimizer.engine.publish()
        optimizer.set_counters(manifest.models[role].optimizer)


def _shapes(engine: Engine) -> dict[str, list[int]]:
    return {name: list(engine.shapes[name]) for name in engine.trained}


def _write_slices(file: Path, engine: Engine, world: World) -> _File:
    tensors, slices = {}, {}
    for shard in engine.shards():
        start, end = 0, len(shard.master)
        if engine.replicated:  # all ranks have it all, and each writes a part
            start, end = end * world.rank // world.size, end * (world.rank + 1) // world.size
        if start < end:
            slices[shard.name] = shard.offset + start, end - start
            for kind, tensor in ({WEIGHT: shard.master} | engine.moments(shard)).items():
                tensors[tensor_key(shard.name, kind)] = tensor[start:end]
    save_file(tensors, file)
    files.flush(file)
    return _File(file.name, slices, checksum(file))


def _read_slices(path: Path, saved: SavedModel, engine: Engine) -> None:
    with TensorReader(path, saved) as reader:
        for shard in engine.shards():
            for kind, tensor in ({WEIGHT: shard.master} | engine.moments(shard)).items():
                reader.read_into(tensor, shard.name, kind, shard.offset)
