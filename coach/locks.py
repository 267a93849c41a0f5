"""A lock on a path that no killed process keeps, on any file system.

It is `flock`, which the system drops when its holder dies. Some Lustre and NFS mounts lack that. There it is a lease: a
file that its holder keeps touching, and that another process may take once it has seen it untouched for long enough.
"""

import errno
import fcntl
import logging
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Self

import filelock

from coach.errors import CoachError
from coach.watchdog import duration

log = logging.getLogger(__name__)

LEASE_SECONDS = 120.0
"""Longer than NFS caches a file's times. filelock refuses a lease of another length, so releases must agree on it."""

_RENEWALS = 30
_UNSUPPORTED = {errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.EINVAL}


class Lock:
    """Excludes other processes, on any host. A `with` block waits for as long as the holder lives."""

    def __init__(self, path: Path) -> None:
        self._path, self._lease = path, path.with_name(f"{path.name}.lease")
        self._lock: filelock.BaseFileLock | None = None

    def acquire(self, *, outwait_killed: bool = True) -> bool:
        """Take the lock, unless a live process has it. Without `outwait_killed`, any lease counts as live."""
        lock = self._built()
        if self._succeeds(lambda: lock.acquire(blocking=False)):
            return True
        if not outwait_killed or lock.lock_file == str(self._path):
            return False
        log.warning("Waiting up to %s to see whether the holder of %s lives", duration(LEASE_SECONDS), self._lease)
        first = self._renewed_at()
        return self._succeeds(
            lambda: lock.acquire(2 * LEASE_SECONDS, cancel_check=lambda: self._renewed_at() not in (first, None))
        )

    def release(self) -> None:
        """Give the lock up, if this object has it."""
        if self._lock:
            self._lock.release()

    def check(self) -> None:
        """Raise if another process has taken the lease, as it may while this one is suspended."""
        lease = self._lock
        if lease and lease.is_locked and lease.lock_file == str(self._lease):
            assert isinstance(lease, filelock.SoftFileLease)
            if (owner := lease.owner) and owner.token != lease.token:
                raise CoachError(self._loss())

    def __enter__(self) -> Self:
        self._built().acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _built(self) -> filelock.BaseFileLock:
        if self._lock is None and _has_flock(self._path.parent):
            self._lock = filelock.FileLock(self._path, thread_local=False)
        elif self._lock is None:
            self._lock = filelock.SoftFileLease(
                self._lease,
                lease_duration=LEASE_SECONDS,
                heartbeat_interval=LEASE_SECONDS / _RENEWALS,
                on_compromise=self._end_process,
                thread_local=False,
            )
        return self._lock

    @staticmethod
    def _succeeds(acquire: Callable[[], object]) -> bool:
        try:
            acquire()
        except filelock.Timeout:
            return False
        return True

    def _renewed_at(self) -> int | None:
        try:
            with self._lease.open("rb") as file:  # opening makes NFS ask its server
                return os.fstat(file.fileno()).st_mtime_ns
        except OSError:
            return None

    def _loss(self) -> str:
        return f"this process has lost the lock {self._lease}, so it stops: another run may be writing there now"

    def _end_process(self, _: object) -> None:
        """An exception would let the process write a last checkpoint over the new holder's."""
        try:
            print(f"coach: error: {self._loss()}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)


def _has_flock(folder: Path) -> bool:
    with tempfile.TemporaryFile(dir=folder, prefix=".lock") as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in _UNSUPPORTED:
                return False
            raise
    return True
