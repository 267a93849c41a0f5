"""A rank's environments: built when needed, brought to a state, stepped in threads, used again, and closed."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent import futures
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from numbers import Integral, Real
from typing import Any, Generic, TypeVar, cast

from coach.config.rollouts import EpisodeConfig
from coach.data.messages import brief, to_messages, to_tools
from coach.environments.base import Environment, EnvironmentFactory, Message, Step, build_environment
from coach.environments.episode import Start
from coach.errors import CoachError
from coach.plugins import cause_of, redacted
from coach.rewards.timeouts import AsyncCall, StallGuard, TimeLimitExceeded
from coach.threads import DaemonExecutor
from coach.watchdog import Wait, duration

log = logging.getLogger(__name__)

T = TypeVar("T")

DEFAULT_TURNS = 10


@dataclass
class State:
    """An episode so far, and its environment."""

    env: Environment | None = None
    is_copy: bool = False
    messages: list[Message] = field(default_factory=list)
    tools: list[dict[str, Any]] = field(default_factory=list)
    template_kwargs: dict[str, Any] = field(default_factory=dict)
    stop_strings: tuple[str, ...] = ()
    max_turns: int = DEFAULT_TURNS
    turns: int = 0
    reward: float = 0.0
    done: bool = False
    error: str | None = None

    def take(self, step: Step) -> None:
        """Add what the last turn led to."""
        self.messages += step.messages
        self.reward, self.done = self.reward + step.reward, step.done


@dataclass(frozen=True)
class Call(Generic[T]):
    """A call on the environment of `state`. `running` has the time limit, and `outcome` may come long after it."""

    what: str
    state: State
    running: AsyncCall[None]
    outcome: futures.Future[T]


class EnvironmentPool:
    """`restore` and `step` start a call. The methods that wait for them turn a failure into the state's `error`."""

    def __init__(self, make_env: EnvironmentFactory, config: EpisodeConfig) -> None:
        self._make_env, self._config = make_env, config
        self._guard = StallGuard(config.stall_seconds(config.env_timeout))
        self._threads, self._slots = DaemonExecutor(), asyncio.Semaphore(config.env_threads)
        self._closers, self._closing = DaemonExecutor(), set[futures.Future[None]]()
        self._idle: list[Environment] = []
        self.can_copy = callable(getattr(self.idle_env(), "copy", None))
        self.can_score = callable(getattr(self.idle_env(), "score", None))

    def run_guarded(self, method: str, work: Callable[[], T]) -> T:
        """The result of `work`, which calls an environment's `method` in this thread, under `stall_timeout`."""
        return self._guard.call(f"the environment's {method}", work)

    def idle_env(self) -> Environment:
        """An environment that no episode is using."""
        if not self._idle:
            self._idle.append(self.run_guarded("constructor", partial(build_environment, self._make_env)))
        return self._idle[-1]

    def restore(self, chain: Sequence[Start]) -> Call[list[State]]:
        """Bring an environment to each start. They have one task, and each replay extends the one before."""
        state = State(self._idle.pop() if self._idle else None)
        calls = len(chain) + len(chain[-1].replay)
        return self._start("reset or replay", state, partial(self._restore, state, chain), calls)

    def wait_for_restore(self, call: Call[list[State]], count: int) -> list[State]:
        """The states of a chain of `count` starts."""
        if self._finishes_in_time(call):
            return call.outcome.result()
        return [State(error=self._timeout_message(call.what)) for _ in range(count)]

    def step(self, state: State, message: Message) -> Call[Step]:
        """Act on `message`."""
        return self._start("step", state, partial(_step, cast(Environment, state.env), message))

    def wait_for_step(self, call: Call[Step], state: State) -> Step | None:
        """What a step gave, or None if it failed."""
        if not self._finishes_in_time(call):
            state.error = self._timeout_message(call.what)
        elif error := call.outcome.exception():
            state.error = _failure_message("step", error)
        return None if state.error else call.outcome.result()

    def abandon(self, call: Call[Any]) -> None:
        """Close the environments of a call whenever it ends. It is not made if it has not begun."""
        call.running.future.cancel()
        if call.outcome.cancel() or call.what == "step":
            env, call.state.env = call.state.env, None
            call.outcome.add_done_callback(lambda _: self._discard(env))
        else:
            call.outcome.add_done_callback(lambda done: self._discard(*(state.env for state in done.result())))

    def release(self, state: State) -> None:
        """Take an environment back. One that failed is not trusted again, and copies would pile up."""
        env, state.env = state.env, None
        if env is None or state.error or state.is_copy:
            self._discard(env)
        else:
            self._idle.append(env)

    def close(self) -> None:
        """Close the environments, and end the threads. The episodes are played, so a `close` that hangs is left."""
        seconds = min(self._config.env_timeout, self._guard.seconds, threading.TIMEOUT_MAX)
        with Wait("the environment's close", self._guard.seconds):
            while self._idle:
                self._discard(self._idle.pop())
            pending = self._closing.copy()
            while pending and (waited := futures.wait(pending, seconds, futures.FIRST_COMPLETED)).done:
                pending = waited.not_done
        if pending:
            log.warning("the environment's close has not returned after %s, and is left behind", duration(seconds))
        self._closing.clear()
        self._threads.shutdown()
        self._closers.shutdown()

    def _start(self, what: str, state: State, work: Callable[[], T], calls: int = 1) -> Call[T]:
        outcome = futures.Future[T]()

        async def in_thread() -> None:
            ended = asyncio.wrap_future(self._threads.submit_to(outcome, work))
            ended.add_done_callback(lambda done: done.cancelled() or done.exception())  # or asyncio logs the exception
            await asyncio.wait([ended])

        seconds = calls * self._config.env_timeout
        running = self._guard.start(f"the environment's {what}", in_thread, seconds, self._slots)
        return Call(what, state, running, outcome)

    def _finishes_in_time(self, call: Call[Any]) -> bool:
        """Whether `call` ends in time. Wait for calls in order: only waiting frees the slot of a late one."""
        try:
            self._guard.result(f"the environment's {call.what}", call.running)
        except TimeLimitExceeded:
            self.abandon(call)
            return False
        return True

    def _discard(self, *envs: Environment | None) -> None:
        """Close them in other threads, where a `close` that hangs holds up no episode."""
        for env in envs:
            if env is not None:
                self._closing.add(closed := self._closers.submit(_close, env))
                closed.add_done_callback(self._closing.discard)

    def _restore(self, state: State, chain: Sequence[Start]) -> list[State]:
        states: list[State] = []
        method = "reset"
        try:
            env: Any = self._reset(state, chain[0])
            for start in chain:
                method = "step"
                for message in start.replay[state.turns : state.max_turns]:
                    if not state.done:
                        state.messages.append(message)
                        state.turns += 1
                        state.take(_step(env, message))
                method, last = "copy", len(states) == len(chain) - 1
                reached = state if last else replace(state, env=None if state.done else env.copy(), is_copy=True)
                states.append(replace(reached, messages=list(state.messages)))
        except BaseException as error:  # a user's code may also call sys.exit
            self._discard(state.env)
            state.env, state.error = None, _failure_message(method, error)
        return states + [replace(state, messages=list(state.messages)) for _ in chain[len(states) :]]

    def _reset(self, state: State, start: Start) -> Environment:
        env = state.env = build_environment(self._make_env) if state.env is None else state.env
        state.messages = to_messages(env.reset(start.task), "what reset returned")
        if not state.messages or state.messages[-1]["role"] == "assistant":
            raise CoachError("reset must return messages that end with one for the agent to answer")
        state.tools = to_tools(getattr(env, "tools", None) or ())
        state.template_kwargs = dict(getattr(env, "row_template_kwargs", {}))  # only `tools` has rows
        stops = getattr(env, "stop_strings", None) or ()
        if isinstance(stops, str) or not all(stops):
            raise CoachError(f"stop_strings must be a list of texts that are not empty, not {brief(stops)}")
        state.stop_strings = (*self._config.stop_strings, *stops)
        turns: Any = self._config.max_turns or getattr(env, "max_turns", None) or DEFAULT_TURNS
        if not isinstance(turns, Integral) or int(turns) < 1:
            raise CoachError(f"max_turns must be a whole number of at least 1, not {brief(turns)}")
        state.max_turns = int(turns)
        return env

    def _timeout_message(self, what: str) -> str:
        return f"the environment's {what} took longer than env_timeout, {self._config.env_timeout:g} seconds"


def _step(env: Environment, message: Message) -> Step:
    step = env.step(deepcopy(message))
    if not isinstance(step, Step):
        raise CoachError(f"step must return a coach.environments.Step, not {brief(step)}")
    if not (isinstance(step.reward, Real) or hasattr(step.reward, "item")) or not math.isfinite(step.reward):
        raise CoachError(f"a step's reward must be a finite number, not {brief(step.reward)}")
    if not isinstance(step.errors, list | tuple):
        raise CoachError(f"a step's errors must be a list of texts, not {brief(step.errors)}")
    messages = to_messages(step.messages, "a step's messages")
    errors = [redacted(str(error)) for error in step.errors]
    return Step(messages, float(step.reward), step.done, step.invalid, errors)


def _failure_message(method: str, error: BaseException) -> str:
    cause = redacted(str(error)) if isinstance(error, CoachError) else cause_of(error)
    return f"the environment's {method} failed: {cause}"


def _close(env: Environment) -> None:
    try:
        env.close()
    except (Exception, SystemExit) as error:  # the episodes are played, and should not be lost to this
        log.warning("%s", _failure_message("close", error))
