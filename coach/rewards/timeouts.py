"""Time limits for users' code: in the main thread, or on the one event loop and its threads."""

import asyncio
import functools
import math
import os
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent import futures
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

from coach.errors import CoachError
from coach.threads import DaemonExecutor
from coach.watchdog import Wait, duration

T = TypeVar("T")

_REPEAT_SECONDS = 1.0
"""Seconds until code that went on after an interruption is interrupted again."""

_CPU_TIMERS = {signal.SIGVTALRM: signal.ITIMER_VIRTUAL, signal.SIGPROF: signal.ITIMER_PROF}
_deadlines: list[float] = []
_background: ContextVar[list[Callable[[], bool]]] = ContextVar("background")


class TimeLimitExceeded(BaseException):
    """The time limit has passed. No `except Exception` in a reward hides it."""


class AsyncCall(Generic[T]):
    """A coroutine on the event loop. Its `seconds` count from when it has one of the `slots`.

    The waiting thread checks the deadline, since a user's coroutine may block the loop.
    """

    def __init__(
        self, work: Callable[[], Awaitable[T]], seconds: float = math.inf, slots: asyncio.Semaphore | None = None
    ) -> None:
        self._seconds, self._slots = seconds, slots
        self._deadline = None if slots else time.monotonic() + seconds
        self._in_time = True
        self.future = asyncio.run_coroutine_threadsafe(self._run(work), _event_loop())

    @property
    def seconds_left(self) -> float:
        """The seconds that it still has."""
        left = self._seconds if self._deadline is None else self._deadline - time.monotonic()
        return min(max(0, left), threading.TIMEOUT_MAX)

    @property
    def succeeded(self) -> bool:
        """Whether it has returned, and in time."""
        return self.future.done() and self._in_time and not self.future.cancelled() and not self.future.exception()

    def result(self) -> T:
        """What it returns or raises, or `TimeLimitExceeded`."""
        try:
            if not futures.wait([self.future], self.seconds_left).done or not self._in_time:
                raise TimeLimitExceeded
            return self.future.result()
        finally:
            self.future.cancel()

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        if task := asyncio.current_task():  # asyncio would log an exception that is never retrieved
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        async with self._slots or nullcontext():
            self._deadline = self._deadline or time.monotonic() + self._seconds
            try:
                return await work()
            finally:
                self._in_time = self.seconds_left > 0


class StallGuard:
    """Raises a `CoachError` once a reward or an environment has been waited for `seconds` without completing a call."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._waited, self._progressed = 0.0, -math.inf

    def call(self, what: str, work: Callable[[], T], seconds: float = math.inf) -> T:
        """The result of `work` in this thread, or `TimeLimitExceeded` after `seconds`."""
        with self._waiting(what), Wait(what, self.seconds):
            result = _call_with_timeout(min(seconds, self.seconds - self._waited), work)
            self._note_progress()
        return result

    def start(
        self, what: str, work: Callable[[], Awaitable[T]], seconds: float, slots: asyncio.Semaphore | None = None
    ) -> AsyncCall[T]:
        """Start `work` on the event loop. Wait for it with `result`."""
        wait = Wait(what, self.seconds)  # it begins first, since the work may keep the GIL from its first line on
        call = AsyncCall(work, seconds, slots)
        call.future.add_done_callback(lambda _: wait.end())
        call.future.add_done_callback(lambda _: self._note_progress() if call.succeeded else None)
        return call

    def result(self, what: str, call: AsyncCall[T]) -> T:
        """As `call.result`. The calls that complete meanwhile count as progress."""
        while not call.future.done() and call.seconds_left:
            with self._waiting(what):
                futures.wait([call.future], min(call.seconds_left, self.seconds - self._waited))
        return call.result()

    def _note_progress(self) -> None:
        self._waited, self._progressed = 0.0, time.monotonic()

    @contextmanager
    def _waiting(self, what: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._waited += time.monotonic() - max(began, self._progressed)
            if self._waited >= self.seconds:
                self._note_progress()
                threading.Thread(target=_limit_wait_at_exit, args=[what], name="coach-exit", daemon=True).start()
                raise CoachError(
                    f"{what} has completed nothing for {duration(self.seconds)}. If it needs that long, raise "
                    "stall_timeout"
                ) from None


def _call_with_timeout(seconds: float, work: Callable[[], T]) -> T:
    """The result of `work`, or `TimeLimitExceeded`. Outside the main thread there is no limit.

    A signal interrupts it: a thread could not be stopped, and libraries such as math-verify need the main thread. The
    signal is not SIGALRM, which those use themselves. A CPU timer sends it to code that keeps the GIL, such as a
    regular expression, and a thread to code that waits.
    """
    if seconds == math.inf or threading.current_thread() is not threading.main_thread():
        return work()
    deadline, done, main = time.monotonic() + seconds, threading.Event(), threading.get_ident()
    unused = (signum for signum in _CPU_TIMERS if signal.getsignal(signum) in (signal.SIG_DFL, _interrupt))
    signum = next(unused, signal.SIGPROF)

    def watch() -> None:
        delay = seconds
        while not done.wait(min(delay, threading.TIMEOUT_MAX)):
            signal.pthread_kill(main, signum)
            delay = _REPEAT_SECONDS

    signal.signal(signum, _interrupt)  # it stays installed, since by default a late signal would end the process
    threading.Thread(target=watch, name="coach-timer", daemon=True).start()
    outer = signal.setitimer(_CPU_TIMERS[signum], min(seconds, threading.TIMEOUT_MAX), _REPEAT_SECONDS)
    try:
        _deadlines.append(deadline)
        result = work()
    finally:
        _deadlines.pop()
        signal.setitimer(_CPU_TIMERS[signum], *outer)
        done.set()
    if time.monotonic() >= deadline:
        raise TimeLimitExceeded
    return result


@contextmanager
def track_background_work() -> Iterator[list[Callable[[], bool]]]:
    """Gives, for each task and thread that the block starts, a function that says whether it has ended.

    A call that raised or was cancelled may have left some running. A plain function's threads count only if it was
    interrupted, since it may keep a pool of them between calls.
    """
    started: list[Callable[[], bool]] = []
    token, before = _background.set(started), set(threading.enumerate())
    try:
        yield started
    except TimeLimitExceeded:
        new = [
            thread for thread in threading.enumerate() if thread not in before and not thread.name.startswith("coach-")
        ]
        started.append(lambda: not any(thread.is_alive() for thread in new))
        raise
    finally:
        _background.reset(token)


class _EventLoop(asyncio.SelectorEventLoop):
    """Tells `track_background_work` of its tasks and threads, and gives `asyncio.to_thread` threads that may hang."""

    def __init__(self) -> None:
        super().__init__()
        self._threads = DaemonExecutor()

    def create_task(self, coro: Any, **options: Any) -> asyncio.Task[Any]:
        task = super().create_task(coro, **options)
        _background.get([]).append(task.done)
        return task

    def run_in_executor(  # type: ignore[override]
        self, executor: futures.Executor | None, func: Callable[..., T], *args: Any
    ) -> asyncio.Future[T]:
        future = (executor or self._threads).submit(func, *args)
        _background.get([]).append(future.done)
        return asyncio.wrap_future(future, loop=self)

    def serve(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # the task that raised it has it as its outcome
                self.run_forever()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, since clients that a reward keeps between calls are bound to their first."""
    loop = _EventLoop()
    threading.Thread(target=loop.serve, name="coach-loop", daemon=True).start()
    return loop


def _interrupt(signum: int, frame: object) -> None:
    if _deadlines and time.monotonic() >= min(_deadlines):
        raise TimeLimitExceeded


def _limit_wait_at_exit(what: str) -> None:
    """At its exit Python waits for all threads but daemons, and so for any that stalled code has left behind."""
    threading.main_thread().join()
    for thread in threading.enumerate():
        if not thread.daemon and thread.is_alive():
            with Wait(f"a thread that {what} left behind", limit=5):
                thread.join()


def _reset_after_fork() -> None:
    """A process that a user's code forks gets neither the handler nor a loop whose thread is gone."""
    _event_loop.cache_clear()
    for signum in _CPU_TIMERS:
        if signal.getsignal(signum) is _interrupt:
            signal.signal(signum, signal.SIG_DFL)


os.register_at_fork(after_in_child=_reset_after_fork)
