"""Checkpoints from and into any strategy. Each rank writes its own slices, and reads only those that it needs.

The format knows flat intervals only. A parameter whose shards are blocks is therefore gathered before it is saved,
and each rank writes an interval of it.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from coach.errors import CoachError
from coach.runs.checkpoint import (
    WEIGHT,
    DamagedCheckpoint,
    Manifest,
    SavedModel,
    Slices,
    TensorReader,
    safetensors_header,
    tensor_key,
)
from coach.strategies.adam import MOMENTS
from coach.strategies.engine import Engine
from coach.strategies.prepared import PreparedOptimizer
from coach.strategies.world import World

_KINDS = (WEIGHT, *MOMENTS)


def copy_slices(
    engine: Engine, world: World, append: Callable[[Tensor], None], masters: Sequence[Tensor] | None = None
) -> Slices:
    """Give `append` this rank's file of a model, piece by piece. Gives the slices in it. Every rank calls it.

    With `masters`, a copy of earlier ones, the file has those alone.
    """
    kinds = _KINDS if masters is None else (WEIGHT,)

    def share(length: int) -> slice:
        """This rank's part of values that all ranks hold."""
        return slice(length * world.rank // world.size, length * (world.rank + 1) // world.size)

    shards = {shard.name: shard for shard in engine.shards()}
    in_blocks = {name for name, shard in shards.items() if shard.block}
    if not engine.replicated:
        in_blocks = in_blocks.union(*world.all_gather(in_blocks))
    held = {
        name: share(len(shard.master)) if engine.replicated else slice(0, len(shard.master))
        for name, shard in shards.items()
        if name not in in_blocks and not shard.duplicate
    }
    gathered = {name: share(engine.shapes[name].numel()) for name in engine.trained if name in in_blocks}
    slices = {
        name: (part.start + (shards[name].offset if name in held else 0), part.stop - part.start)
        for name, part in (held | gathered).items()
        if part.stop > part.start
    }
    order = [(name, kind) for names in (held, gathered) for kind in kinds for name in names if name in slices]
    header = safetensors_header({tensor_key(name, kind): slices[name][1] for name, kind in order})
    with world.failing_together():
        states = dict(zip(shards, _states(engine, masters), strict=True))
        append(torch.frombuffer(bytearray(header), dtype=torch.uint8))
        for name, kind in order:
            if name in held:
                append(states[name][kind][held[name]].float())
    for kind in kinds:
        for name, whole in engine.assemble({name: state[kind] for name, state in states.items()}, in_blocks):
            with world.failing_together():
                append(whole.view(-1)[gathered[name]])
    return slices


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
        shapes, saved = shapes_of(optimizer.engine), manifest.models[role].shapes
        if misfit := next((name for name in shapes | saved if shapes.get(name) != saved.get(name)), None):
            raise CoachError(f"the {role} in {path} trains other weights than this one, such as {misfit}")


def load_checkpoint(path: Path, manifest: Manifest, world: World, optimizers: Mapping[str, PreparedOptimizer]) -> None:
    """Set the masters, moments and counters under `optimizers`."""
    check_fits(path, manifest, optimizers)
    for role, optimizer in optimizers.items():
        world.each(partial(_read, path, manifest.models[role], optimizer.engine))
        optimizer.engine.publish()
        optimizer.set_counters(manifest.models[role].optimizer)


def read_masters(path: Path, saved: SavedModel, engine: Engine, dtype: torch.dtype) -> list[Tensor]:
    """Saved weights, as `copy_masters` gives them."""
    masters = [torch.empty(len(shard.master), dtype=dtype) for shard in engine.shards()]
    _read(path, saved, engine, masters)
    return masters


def shapes_of(engine: Engine) -> dict[str, list[int]]:
    """The shapes of what trains, as a manifest has them."""
    return {name: list(engine.shapes[name]) for name in engine.trained}


def _states(engine: Engine, masters: Sequence[Tensor] | None) -> list[dict[str, Tensor]]:
    """For each shard, its tensors by kind."""
    if masters is not None:
        return [{WEIGHT: master} for master in masters]
    return [{WEIGHT: shard.master} | engine.moments(shard) for shard in engine.shards()]


def _read(path: Path, saved: SavedModel, engine: Engine, masters: Sequence[Tensor] | None = None) -> None:
    with TensorReader(path, saved) as reader:
        for shard, state in zip(engine.shards(), _states(engine, masters), strict=True):
            for kind, tensor in state.items():
                if not shard.block:
                    reader.read_into(tensor, shard.name, kind, shard.offset)
                    continue
                whole = torch.empty(engine.shapes[shard.name])
                span = shard.span(whole.shape)  # the rest of `whole` is not read, and not used
                reader.read_into(whole.view(-1)[span], shard.name, kind, span.start)
                tensor.copy_(shard.of(whole))
