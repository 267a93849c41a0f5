"""Futures, and threads for calls that may hang."""

import functools
import threading
from collections.abc import Callable
from concurrent import futures
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class DaemonExecutor(futures.Executor):
    """A thread for each concurrent call. Unlike a `ThreadPoolExecutor`, it lets the process end while one hangs."""

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Any]] = []

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        return self.submit_to(futures.Future(), functools.partial(work, *args, **kwargs))

    def submit_to(self, future: futures.Future[T], work: Callable[[], T]) -> futures.Future[T]:
        """Give `future` the outcome of `work`, unless it is cancelled first."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], name="coach-worker", daemon=True).start()
        inbox.put((future, work))
        return future

    def shutdown(self, wait: bool = False, *, cancel_futures: bool = False) -> None:
        """End the threads that are idle."""
        while self._idle:
            self._idle.pop().put(None)

    def _serve(self, inbox: SimpleQueue[Any]) -> None:
        for future, work in iter(inbox.get, None):
            report = None
            try:
                if future.set_running_or_notify_cancel():
                    report = functools.partial(future.set_result, work())
            except BaseException as error:  # a user's code may also call sys.exit
                report = functools.partial(future.set_exception, error)
            self._idle.append(inbox)  # before the result is out, so that consecutive calls reuse this thread
            if report:
                report()


def finished(result: T) -> futures.Future[T]:
    """A future that has its result."""
    future: futures.Future[T] = futures.Future()
    future.set_result(result)
    return future
