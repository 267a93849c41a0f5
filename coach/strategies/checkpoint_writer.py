"""Writing checkpoints while training goes on. Training waits only until each rank has copied its slices.

A rank's background thread then writes them, and leaves their checksums in the rendezvous store. Once all are there,
rank 0's thread gives the folder its name. The threads make no collective call, so they cannot cross training's.
"""

import hashlib
import json
import math
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from coach.errors import CoachError
from coach.models import tokenizer_files
from coach.runs import checkpoint, files
from coach.runs.checkpoint import TOKENIZER, Manifest, SavedModel, Slices
from coach.strategies.buffered_files import Buffer, BufferedFiles
from coach.strategies.checkpointing import copy_slices, shapes_of
from coach.strategies.heartbeat import LostRank
from coach.strategies.prepared import PreparedOptimizer
from coach.strategies.world import World
from coach.watchdog import Wait

_POLL_SECONDS = 0.01
_GRACE_SECONDS = 2.0


class Extras(NamedTuple):
    """What a checkpoint holds beside the state of training."""

    files: Mapping[str, bytes] = {}
    """Rank 0's are written, for their owner alone."""
    weights: Mapping[str, Sequence[Tensor]] = {}
    """Copies of the first model's earlier masters, each under a role of its own."""


class CheckpointWriter:
    """Writes what trains under `optimizers`, one checkpoint at a time. Every rank calls `start` and `wait`."""

    def __init__(self, optimizers: Mapping[str, PreparedOptimizer], tokenizer: PreTrainedTokenizerBase | None) -> None:
        self._optimizers, self._tokenizer = optimizers, tokenizer
        self._tokenizer_files: dict[str, bytes] = {}
        engines = [optimizer.engine for optimizer in optimizers.values()]
        self._trains_on_host = any(engine.master_device.type == "cpu" for engine in engines)
        self._buffer = Buffer(pinned=any(engine.master_device.type == "cuda" for engine in engines))
        self._write: _Write | None = None

    def start(
        self,
        path: Path,
        world: World,
        descriptions: Mapping[str, dict[str, Any]],
        state: dict[str, Any],
        extras: Extras | None = None,
        *,
        background: bool = True,
        before_commit: Callable[[], None] = lambda: None,
        after_commit: Callable[[], None] = lambda: None,
    ) -> None:
        """Copy the tensors and `state`, and begin to write them. The folder gets its name once all of it is on disk.

        Rank 0's thread calls the two functions around that moment. A caller that will `wait` at once says
        `background=False`, so that no memory is taken for a copy.
        """
        self.wait()
        staged, extras, first = files.staging_path(path), extras or Extras(), next(iter(self._optimizers))

        @files.writing(path)
        def begin() -> str:
            files.remove(staged)
            staged.mkdir(parents=True)
            if self._tokenizer is not None and not self._tokenizer_files:  # here, since training may be using it
                tokenizer_files.write(self._tokenizer, staged / TOKENIZER)
                self._tokenizer_files = {name: (staged / name).read_bytes() for name in files.names_in(staged)}
            return uuid.uuid4().hex

        def commit(checksums: dict[str, str]) -> None:
            with files.writing(path):
                for name, content in {**self._tokenizer_files, **extras.files}.items():
                    (staged / name).parent.mkdir(parents=True, exist_ok=True)
                    (staged / name).touch(files.PRIVATE if name in extras.files else 0o666)
                    (staged / name).write_bytes(content)
                    checksums[name] = hashlib.sha256(content).hexdigest()
                Manifest(state, models, checksums).write(staged)
                before_commit()
                if path.exists():
                    checkpoint.remove(path)
                files.commit(staged, path)
            after_commit()

        if background:
            self._buffer.fit(world, self._trains_on_host)
        else:
            self._buffer.stop_growing()
        write = _Write(path, world, self._buffer)
        try:
            token = world.once(begin)
            models = {role: self._copy(role, own, write, descriptions[role]) for role, own in self._optimizers.items()}
            for role, masters in extras.weights.items():
                models[role] = self._copy(role, self._optimizers[first], write, descriptions[first], masters)
            state = deepcopy(state)  # a callback may go on changing what it gave
            write.finish(token, commit)
        except BaseException:
            write.close()
            raise
        self._write = write

    def has_ended(self) -> bool:
        """Whether this rank knows that the write has failed, or that the checkpoint is there. It talks to no rank."""
        write = self._write
        return write is not None and write.done.done() and (write.world.rank == 0 or bool(write.done.exception()))

    def wait(self) -> bool:
        """Wait until the checkpoint in progress has its name. False if none is. Any rank's failure is raised on all."""
        if write := self._write:
            with Wait(f"the write of {write.path}"):
                try:
                    # Rank 0's thread would wait for ever for a rank that has died. This first exchange notices one.
                    write.world.each(write.posted.result)
                    write.world.each(write.done.result)
                except LostRank:  # its files may be whole, which `wait_alone` finds out
                    raise
                except Exception:
                    self._end_write()
                    raise
            self._end_write()
        return write is not None

    def wait_alone(self) -> bool:
        """`wait` without collective calls, for when ranks may be lost. True on rank 0 if the checkpoint is there."""
        write = self._write
        try:
            return write is not None and write.settle()
        finally:
            self._end_write()

    def close(self) -> None:
        """Give up any write in progress, and free the buffer. It talks to no other rank."""
        self._end_write()
        self._buffer.shrink(0)

    def _end_write(self) -> None:
        write, self._write = self._write, None
        if write:
            write.close()

    def _copy(
        self,
        role: str,
        optimizer: PreparedOptimizer,
        write: "_Write",
        description: dict[str, Any],
        masters: Sequence[Tensor] | None = None,
    ) -> SavedModel:
        world, path = write.world, write.path
        file = files.staging_path(path) / f"{role}-{world.rank}.safetensors"
        with world.failing_together(), files.writing(path):
            if not file.parent.is_dir():
                raise CoachError(f"rank {world.rank} cannot see {path.parent}: all hosts must share that file system")
            write.files.create(file)
        slices = copy_slices(optimizer.engine, world, files.writing(path)(write.files.append), masters)
        by_file: dict[str, Slices] = dict(world.all_gather((file.name, slices)))
        return SavedModel(shapes_of(optimizer.engine), by_file, optimizer.counters(), description)


class _Write:
    """This rank's part in one checkpoint."""

    posted: Future[float]
    """The seconds after which this rank's files were on the disk, and their checksums in the store."""
    done: Future[bool]
    """Whether this rank has given the checkpoint its name."""

    def __init__(self, path: Path, world: World, buffer: Buffer) -> None:
        self.path, self.world, self.files = path, world, BufferedFiles(buffer)
        self._began, self._deadline = time.monotonic(), math.inf

    def finish(self, token: str, commit: Callable[[dict[str, str]], None]) -> None:
        """Leave the rest to the background. `token` is the same on all ranks, and differs between checkpoints."""
        store = dist.distributed_c10d._get_default_store() if self.world.size > 1 else dist.HashStore()
        keys = [f"coach/checkpoint/{token}/{rank}" for rank in range(self.world.size)]
        written = self.files.finish()

        def post() -> float:
            store.set(keys[self.world.rank], json.dumps(None if written.exception() else written.result()))
            with files.writing(self.path):
                written.result()
            return time.monotonic() - self._began

        def publish() -> bool:
            self.posted.result()
            if self.world.rank:
                return False
            while not store.check(keys):
                if time.monotonic() > self._deadline:
                    return False
                time.sleep(_POLL_SECONDS)
            by_rank = [json.loads(store.get(key)) for key in keys]
            for key in keys:
                store.delete_key(key)
            if whole := None not in by_rank:  # a rank that has failed raises its own error
                commit({name: checksum for checksums in by_rank for name, checksum in checksums.items()})
            return whole

        self.posted = self.files.then(post)
        self.done = self.files.then(publish)

    def settle(self) -> bool:
        """Finish this rank's files, and give the other ranks as long again for theirs. Gives `done`'s result."""
        if not self.posted.exception():
            self._deadline = time.monotonic() + max(_GRACE_SECONDS, self.posted.result())
        return not self.done.exception() and self.done.result()

    def close(self) -> None:
        """End the threads, and remove the folder unless it has got its name."""
        self._deadline = 0
        self.files.close()
        if self.world.rank == 0:
            with suppress(OSError):  # another rank may still be writing. The next start removes it
                files.remove(files.staging_path(self.path))
