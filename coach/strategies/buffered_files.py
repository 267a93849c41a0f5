"""Files that background threads write and hash, from a bounded buffer in the host's memory."""

import hashlib
import logging
import mmap
import os
import re
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from coach.strategies.hardware import available_host_bytes
from coach.strategies.world import World

log = logging.getLogger(__name__)

T = TypeVar("T")

BLOCK_BYTES = 2**26
"""A power of two, since torch rounds pinned memory up to one."""
_MIN_BLOCKS = 2
MIN_BUFFER_BYTES = _MIN_BLOCKS * BLOCK_BYTES
"""What a rank takes however little memory is available: one block is filled while the other is written."""


class Buffer:
    """Up to `limit` blocks of host memory. Each is allocated when it is first needed, and then used again."""

    def __init__(self, pinned: bool) -> None:
        self.limit, self._pinned, self._refused = _MIN_BLOCKS, pinned, False
        self._blocks: list[Tensor] = []

    def fit(self, world: World, trains_on_host: bool) -> None:
        """Allow this rank its share of half the memory that its host can spare. Every rank calls it."""
        host, held = socket.gethostname(), len(self._blocks) * BLOCK_BYTES
        # Between steps the gradients and activations are freed, and the next step needs that memory back.
        reclaimed = _bytes_below_peak() if trains_on_host else 0
        reports = world.all_gather((host, available_host_bytes(), held - reclaimed))
        available, balances = zip(*(report[1:] for report in reports if report[0] == host), strict=True)
        self.limit = max(_MIN_BLOCKS, (min(available) + sum(balances)) // 2 // len(balances) // BLOCK_BYTES)
        self.shrink(self.limit)

    def shrink(self, blocks: int) -> None:
        """Give all but so many blocks back to the system."""
        excess = len(self._blocks) > blocks
        del self._blocks[blocks:]
        if excess and self._pinned and hasattr(torch._C, "_host_emptyCache"):  # public only after torch 2.11
            torch._C._host_emptyCache()

    def stop_growing(self) -> None:
        """Make do with the blocks that there are."""
        self.limit = max(_MIN_BLOCKS, len(self._blocks))

    def block(self, index: int) -> Tensor:
        """A block, as bytes. They are asked for in order."""
        if index == len(self._blocks):
            self._blocks.append(self._allocate())
        return self._blocks[index]

    def _allocate(self) -> Tensor:
        if self._pinned and not self._refused:
            try:
                return torch.empty(BLOCK_BYTES, dtype=torch.uint8, pin_memory=True)
            except RuntimeError as error:  # WSL, for one, limits pinned memory
                log.warning("checkpoints are copied more slowly, since no more memory can be pinned: %s", error)
                self._refused = True
        return _mapped_block()


class BufferedFiles:
    """Files that are filled one after the other. One thread writes the buffer's blocks, and another hashes them.

    When the buffer is full, `append` waits for its oldest block. So the start of what does not fit is written through,
    and only the end is held.
    """

    def __init__(self, buffer: Buffer) -> None:
        self._buffer = buffer
        self._files: list[tuple[FileIO, hashlib._Hash]] = []
        self._index, self._filled = 0, 0
        self._jobs: dict[int, list[Future[None]]] = {}
        self._error: Exception | None = None
        self._writer = ThreadPoolExecutor(1, "coach-write")
        self._hasher = ThreadPoolExecutor(1, "coach-hash")
        # The threads would slow the copying, for which training waits. So they start when it ends or needs room.
        self._started = threading.Event()
        for thread in (self._writer, self._hasher):
            thread.submit(self._started.wait)

    def create(self, path: Path) -> None:
        """Begin the next file."""
        self._submit_block()
        self._files.append((FileIO(path, "w"), hashlib.sha256()))

    def append(self, tensor: Tensor) -> None:
        """Copy a flat tensor, from any device, to the end of the latest file. It may change once this returns."""
        rest = tensor.detach().view(torch.uint8)
        while count := min(len(rest), BLOCK_BYTES - self._filled):
            if self._index in self._jobs:
                self._started.set()
                self._await(self._index)
            self._buffer.block(self._index)[self._filled : self._filled + count].copy_(rest[:count])
            rest, self._filled = rest[count:], self._filled + count
            if self._filled == BLOCK_BYTES:
                self._submit_block()

    def finish(self) -> Future[dict[str, str]]:
        """Write the rest in the background. The result is each file's SHA-256 by name, once all are on the disk."""

        def flush() -> dict[str, str]:
            for file, _ in self._files:
                self._unless_failed(os.fsync, file.fileno())
                file.close()
            for index in list(self._jobs):
                self._await(index)
            if self._error:
                raise self._error
            return {Path(file.name).name: digest.hexdigest() for file, digest in self._files}

        self._submit_block()
        self._started.set()
        return self.then(flush)

    def then(self, work: Callable[[], T]) -> Future[T]:
        """Run `work` in the writing thread, after all that it has been given so far."""
        return self._writer.submit(work)

    def close(self) -> None:
        """Drop what is not written yet, and end the threads. The buffer is free again after that."""
        self._error = self._error or InterruptedError("the write was cancelled")
        self._started.set()
        for thread in (self._writer, self._hasher):
            thread.shutdown()
        for file, _ in self._files:
            with suppress(OSError):  # a network file system repeats the write's error here
                file.close()

    def _submit_block(self) -> None:
        if self._filled:
            data, (file, digest) = self._buffer.block(self._index)[: self._filled].numpy().data, self._files[-1]
            self._jobs[self._index] = [
                self._writer.submit(self._unless_failed, _write_all, file, data),
                self._hasher.submit(self._unless_failed, digest.update, data),
            ]
            self._index, self._filled = (self._index + 1) % self._buffer.limit, 0

    def _await(self, index: int) -> None:
        for job in self._jobs.pop(index):
            job.result()
        if self._error:
            raise self._error

    def _unless_failed(self, work: Callable[..., None], *arguments: object) -> None:
        try:
            if not self._error:
                work(*arguments)
        except Exception as error:
            self._error = error


def _write_all(file: FileIO, data: memoryview) -> None:
    while data:
        data = data[file.write(data) :]


def _mapped_block() -> Tensor:
    """Memory that goes back to the system when it is freed, which glibc's does not in a run."""
    memory = mmap.mmap(-1, BLOCK_BYTES, flags=mmap.MAP_PRIVATE)
    # Huge pages spare the first copy most of its page faults. A forked worker would keep a second copy of each page.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with suppress(AttributeError, OSError):  # only Linux has them
            memory.madvise(getattr(mmap, advice))
    return torch.frombuffer(memory, dtype=torch.uint8)


def _bytes_below_peak() -> int:
    """How much more memory this process has had than it has now, where the system tells."""
    with suppress(OSError, ValueError):
        peak, now = re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"))
        return 1024 * (int(peak) - int(now))
    return 0
