"""One download from the hub for all the ranks that share a cache.

They meet at a lock in that cache, and make no collective call. So one rank may load a model alone, and hosts that share
no disk each download their own copy, at the same time.
"""

import hashlib
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from coach.locks import Lock
from coach.watchdog import LocalWork


@contextmanager
def downloading(repository: str, *part: object, cache: str | Path | None = None) -> Iterator[bool]:
    """Around code that fetches the `part` of a repository into `cache`, by default the hub's. A folder needs nothing.

    One rank runs the block while the others wait. They then run it side by side, and are given True: all that it needs
    is in the cache and fresh. If that rank fails or is killed, the next takes its place.
    """
    from huggingface_hub import constants

    if os.environ.get("WORLD_SIZE", "1") == "1" or constants.HF_HUB_OFFLINE or os.path.isdir(repository):  # noqa: PTH112
        yield False
        return
    key = hashlib.sha256(repr((repository, *part)).encode()).hexdigest()[:32]
    stamp = Path(cache or constants.HF_HUB_CACHE, ".locks", "coach", key)
    before = _read(stamp)
    with LocalWork(f"the download of {repository}"), ExitStack() as held:
        with suppress(OSError):  # nothing is downloaded into a cache that cannot be written
            stamp.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(Lock(stamp.with_suffix(".lock")))
        if fetched := _read(stamp) != before:
            held.close()
        yield fetched
        if not fetched:
            with suppress(OSError):
                stamp.write_text(secrets.token_hex(8))


def _read(stamp: Path) -> bytes | None:
    try:
        return stamp.read_bytes()
    except OSError:
        return None
