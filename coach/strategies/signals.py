"""Signals during training: noted for the next step boundary, or raised where work can be abandoned."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class Interrupted(BaseException):
    """A signal, whose number is the argument, ended work that can be done again. No `except Exception` hides it."""


@dataclass
class _State:
    received: int | None = None
    abandonable: bool = False
    previous_handlers: dict[signal.Signals, Callable | int | None] = field(default_factory=dict)


_state = _State()  # a signal belongs to the whole process
_forking = threading.local()


@contextmanager
def deferred() -> Iterator[None]:
    """Keep the signals from ending the process. A second Ctrl-C still does."""
    if _state.previous_handlers or threading.current_thread() is not threading.main_thread():
        yield
        return
    under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
    wanted = [number for number in _SIGNALS if not (under_nohup and number == signal.SIGHUP)]
    _state.previous_handlers = {number: signal.signal(number, _handle) for number in wanted}
    try:
        yield
    finally:
        _restore()


def received() -> int | None:
    """The signal that came, if any."""
    return _state.received


def check() -> None:
    """Raise `Interrupted` if a signal came."""
    if _state.received:
        raise Interrupted(_state.received)


def ending(number: int) -> BaseException:
    """What to raise for a signal, once all is saved."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def abandonable() -> Iterator[None]:
    """Around work that changes no weight and makes no collective call: a signal raises `Interrupted` in it at once.

    Only the main thread gets signals.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    _state.abandonable = True
    try:
        check()
        yield
    finally:
        _state.abandonable = False


@contextmanager
def postponed() -> Iterator[None]:
    """Around a part of `abandonable` work that must not be left half done. A signal is raised at its end."""
    if not _state.abandonable or threading.current_thread() is not threading.main_thread():
        yield
        return
    _state.abandonable = False
    yield
    _state.abandonable = True
    check()


def _handle(number: int, frame: object) -> None:
    if number == _state.received == signal.SIGINT:
        raise KeyboardInterrupt
    _state.received = number
    if _state.abandonable:
        _state.abandonable = False
        raise Interrupted(number)


def _restore() -> None:
    handlers = _state.previous_handlers
    _state.previous_handlers, _state.received, _state.abandonable = {}, None, False
    for number, handler in handlers.items():
        signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)


def _after_fork() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    _restore()
    _after_fork()


# A child with coach's handlers would outlive the SIGTERM with which `multiprocessing.Pool` ends its workers. Signals
# are blocked across the fork, since one that reached the child before its handlers are back would be lost.
os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
