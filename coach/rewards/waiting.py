"""Waiting for users' code under a time limit: in the main thread, or on the one event loop and its threads."""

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
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

from coach.errors import CoachError
from coach.watchdog import Wait, duration

T = TypeVar("T")

_AGAIN = 1.0
"""Seconds until code that went on after an interruption is interrupted again."""

_CPU_TIMERS = {signal.SIGVTALRM: signal.ITIMER_VIRTUAL, signal.SIGPROF: signal.ITIMER_PROF}
_deadlines: list[float] = []
_started: ContextVar[list[Callable[[], bool]]] = ContextVar("started")


class Late(BaseException):
    """The time limit has passed. No `except Exception` in a reward hides it."""


class Running(Generic[T]):
    """A coroutine on the event loop. Its `seconds` count from when it has one of the `slots`.

    The clock is read by whoever waits, since a user's coroutine may block the loop.
    """

    def __init__(
        self, work: Callable[[], Awaitable[T]], seconds: float = math.inf, slots: asyncio.Semaphore | None = None
    ) -> None:
        self._seconds, self._slots = seconds, slots
        self._deadline = None if slots else time.monotonic() + seconds
        self._in_time = True
        self.future = asyncio.run_coroutine_threadsafe(self._run(work), _event_loop())

    @property
    def left(self) -> float:
        """The seconds that it still has."""
        left = self._seconds if self._deadline is None else self._deadline - time.monotonic()
        return min(max(0, left), threading.TIMEOUT_MAX)

    @property
    def succeeded(self) -> bool:
        """Whether it has returned, and in time."""
        return self.future.done() and self._in_time and not self.future.cancelled() and not self.future.exception()

    def result(self) -> T:
        """What it returns or raises, or `Late`."""
        try:
            if not futures.wait([self.future], self.left).done or not self._in_time:
                raise Late
            return self.future.result()
        finally:
            self.future.cancel()

    async def _run(self, work: Callable[[], Awaitable[T]]) -> T:
        if task := asyncio.current_task():  # or asyncio logs what it raises as it is cancelled
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        async with self._slots or nullcontext():
            self._deadline = self._deadline or time.monotonic() + self._seconds
            try:
                return await work()
            finally:
                self._in_time = self.left > 0


class Stall:
    """Raises a `CoachError` once a reward or an environment has been waited for `seconds` without completing a call."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._waited, self._progressed = 0.0, -math.inf

    def call(self, what: str, work: Callable[[], T], seconds: float = math.inf) -> T:
        """The result of `work` in this thread, or `Late` after `seconds`."""
        with self._waiting(what), Wait(what, self.seconds):
            result = within(min(seconds, self.seconds - self._waited), work)
            self._progress()
        return result

    def start(self, what: str, work: Callable[[], Awaitable[T]], *limits: Any) -> Running[T]:
        """`work` on the event loop, under the `limits` of `Running`."""
        wait = Wait(what, self.seconds)  # beforehand, since the work may keep the GIL from its first line on
        running = Running(work, *limits)
        running.future.add_done_callback(lambda _: wait.end())
        running.future.add_done_callback(lambda _: self._progress() if running.succeeded else None)
        return running

    def result(self, what: str, running: Running[T]) -> T:
        """As `running.result`. The calls that complete meanwhile count as progress."""
        while not running.future.done() and running.left:
            with self._waiting(what):
                futures.wait([running.future], min(running.left, self.seconds - self._waited))
        return running.result()

    def _progress(self) -> None:
        self._waited, self._progressed = 0.0, time.monotonic()

    @contextmanager
    def _waiting(self, what: str) -> Iterator[None]:
        began = time.monotonic()
        try:
            yield
        finally:
            self._waited += time.monotonic() - max(began, self._progressed)
            if self._waited >= self.seconds:
                self._progress()
                threading.Thread(target=_limit_exit, args=[what], name="coach-exit", daemon=True).start()
                raise CoachError(
                    f"{what} has completed nothing for {duration(self.seconds)}. If it needs that long, raise "
                    "stall_timeout"
                ) from None


def within(seconds: float, work: Callable[[], T]) -> T:
    """The result of `work`, or `Late`. Outside the main thread there is no limit.

    A signal interrupts it: a thread could not be stopped, and libraries such as math-verify need the main thread. The
    signal is not SIGALRM, which those use themselves. A CPU timer sends it to code that keeps the GIL, such as a
    regular expression, and a thread to code that waits.
    """
    if seconds == math.inf or threading.current_thread() is not threading.main_thread():
        return work()
    deadline, done, main = time.monotonic() + seconds, threading.Event(), threading.get_ident()
    number = next((one for one in _CPU_TIMERS if signal.getsignal(one) in (signal.SIG_DFL, _interrupt)), signal.SIGPROF)

    def watch() -> None:
        while not done.wait(min(left, threading.TIMEOUT_MAX) if (left := deadline - time.monotonic()) > 0 else _AGAIN):
            signal.pthread_kill(main, number)

    signal.signal(number, _interrupt)  # it stays, since by default a stray signal would end the process
    threading.Thread(target=watch, name="coach-timer", daemon=True).start()
    outer = signal.setitimer(_CPU_TIMERS[number], min(seconds, threading.TIMEOUT_MAX), _AGAIN)
    try:
        _deadlines.append(deadline)
        result = work()
    finally:
        _deadlines.pop()
        signal.setitimer(_CPU_TIMERS[number], *outer)
        done.set()
    if time.monotonic() >= deadline:
        raise Late
    return result


@contextmanager
def tracked() -> Iterator[list[Callable[[], bool]]]:
    """Gives, for each task and thread that the block starts, a function that says whether it has ended.

    A call that raised or was cancelled may have left some running. A plain function's threads count only if it was
    interrupted, since it may keep a pool of them between calls.
    """
    started: list[Callable[[], bool]] = []
    token, before = _started.set(started), set(threading.enumerate())
    try:
        yield started
    except Late:
        new = [one for one in threading.enumerate() if one not in before and not one.name.startswith("coach-")]
        started.append(lambda: not any(one.is_alive() for one in new))
        raise
    finally:
        _started.reset(token)


class Threads(futures.Executor):
    """As many as there are calls at once. Unlike a `ThreadPoolExecutor`, it lets the process end while one hangs."""

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Any]] = []

    def submit(self, work: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        return self.fulfil(futures.Future(), functools.partial(work, *args, **kwargs))

    def fulfil(self, future: futures.Future[T], work: Callable[[], T]) -> futures.Future[T]:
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
            self._idle.append(inbox)  # first, so that calls in turn stay in one thread
            if report:
                report()


class _Loop(asyncio.SelectorEventLoop):
    """Tells `tracked` of its tasks and threads, and gives `asyncio.to_thread` threads that may hang."""

    def __init__(self) -> None:
        super().__init__()
        self._threads = Threads()

    def create_task(self, coro: Any, **options: Any) -> Any:
        task = super().create_task(coro, **options)
        _started.get([]).append(task.done)
        return task

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        future = (executor or self._threads).submit(func, *args)
        _started.get([]).append(future.done)
        return asyncio.wrap_future(future, loop=self)

    def serve(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # the task that raised it has it as its outcome
                self.run_forever()


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One loop for the whole run, since clients that a reward keeps between calls are bound to their first."""
    loop = _Loop()
    threading.Thread(target=loop.serve, name="coach-loop", daemon=True).start()
    return loop


def _interrupt(number: int, frame: object) -> None:
    if _deadlines and time.monotonic() >= min(_deadlines):
        raise Late


def _limit_exit(what: str) -> None:
    """At its exit Python waits for all threads but daemons, and so for any that stalled code has left behind."""
    threading.main_thread().join()
    for thread in threading.enumerate():
        if not thread.daemon and thread.is_alive():
            with Wait(f"a thread that {what} left behind", limit=5):
                thread.join()


def _forget_parent() -> None:
    """A process that a user's code forks gets neither the handler nor a loop whose thread is gone."""
    _event_loop.cache_clear()
    for number in _CPU_TIMERS:
        if signal.getsignal(number) is _interrupt:
            signal.signal(number, signal.SIG_DFL)


os.register_at_fork(after_in_child=_forget_parent)
