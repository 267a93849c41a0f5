"""The `Reward` interface, Python functions as rewards, and calling them on one rank with time limits and retries."""

import asyncio
import inspect
import logging
import math
import reprlib
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from coach.config.rollouts import ScoringConfig
from coach.errors import CoachError
from coach.plugins import cause_of
from coach.rewards.timeouts import AsyncCall, StallGuard, TimeLimitExceeded, track_background_work

log = logging.getLogger(__name__)

Content = Any
"""A text, a list of messages, or a list of ids where no tokenizer can decode them."""

RETRIED, TIMED_OUT = "retried_rewards", "checker_timeouts"
INCIDENTS = (RETRIED, TIMED_OUT)
"""The metrics that count samples: those on which a function was called again, and those too costly for a rule."""

PAUSES = (2.0, 8.0)
"""The seconds before the first retry, and before each later one."""

_BACKGROUND_SECONDS = 60.0
"""The longest that a retry waits, after its pause, for the tasks and threads that the failed call left running."""

_FAILURES = (Exception, SystemExit, asyncio.CancelledError)
"""A function that runs the policy's code may meet `exit()`, which must not end the run as if all were well."""


class DecodedTurn(NamedTuple):
    """The policy's last turn, decoded with its special tokens, since those may mark its reasoning."""

    context: str = ""
    text: str | None = None


class TrainerState(NamedTuple):
    """What a function gets that names `trainer_state`, as in TRL."""

    global_step: int
    """The steps that the weights which drew the samples had taken."""
    max_steps: int
    epoch: float


@dataclass(frozen=True)
class RewardInputs:
    """The samples of one call of a reward. Each but `trainer_state` has an entry for each sample."""

    prompts: Sequence[Content]
    completions: Sequence[Content]
    columns: Mapping[str, Sequence[Any]]
    turns: Sequence[DecodedTurn] = ()
    """Empty unless coach sampled the completions, and a rule reads them."""
    trainer_state: TrainerState | None = None

    @staticmethod
    def concatenate(parts: Sequence["RewardInputs"]) -> "RewardInputs":
        """The samples of all `parts`, which have the same columns."""
        return RewardInputs(
            [prompt for part in parts for prompt in part.prompts],
            [completion for part in parts for completion in part.completions],
            {name: [cell for part in parts for cell in part.columns[name]] for name in parts[0].columns},
            [turn for part in parts for turn in part.turns],
            parts[0].trainer_state,
        )


class RewardResult(NamedTuple):
    """The reward of one sample. With neither a score nor an error, the reward does not apply to it."""

    score: float | None = None
    level: int | None = None
    """A rule's grade: 1 is a correct response, and the higher the worse."""
    error: str | None = None
    incidents: tuple[str, ...] = ()
    """Those of `INCIDENTS` that count this sample."""
    scores: Mapping[str, float | None] = {}
    """From a `RewardSet`: the score of each reward by its name. `score` is their weighted sum."""


class RewardFailed(CoachError):
    """A reward raised for a whole call. `on_reward_error` can skip this, but not a reward that is set up wrongly."""


class Reward:
    """Scores completions. `name` is what its mean is logged under."""

    name: str = "reward"
    model: Any = None
    """The model that scores, if one does: a `RewardModel` or a transformers classifier, prepared or not."""

    def __call__(
        self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any
    ) -> list[float | None]:
        """A score for each completion, or None where this reward does not apply. Each column has a value for each."""
        raise NotImplementedError


class ProgrammaticReward(Reward):
    """A function or a rule. Unlike a model, it may fail on one sample and still score the others."""

    def __call__(
        self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any
    ) -> list[float | None]:
        return [result.score for result in self._evaluate_or_raise(RewardInputs(prompts, completions, columns))]

    def evaluate(self, inputs: RewardInputs) -> list[RewardResult]:
        """A score or an error for each sample."""
        raise NotImplementedError

    def _evaluate_or_raise(self, inputs: RewardInputs) -> list[RewardResult]:
        if error := first_error(results := self.evaluate(inputs)):
            raise CoachError(error)
        return results


class FunctionReward(ProgrammaticReward):
    """Calls `function` as TRL does, with those of `prompts`, `completions` and the columns that it takes."""

    def __init__(self, function: Callable[..., Any], name: str | None = None) -> None:
        self._function = function
        body = getattr(function, "forward", function)
        self._parameters = inspect.signature(body).parameters
        self.name = name or getattr(function, "__name__", type(function).__name__).strip("<>")
        self.is_async = any(map(inspect.iscoroutinefunction, (body, inspect.unwrap(body), type(function).__call__)))

    def evaluate(self, inputs: RewardInputs) -> list[RewardResult]:
        keywords = self._keywords(inputs)
        try:
            scores = self._function(**keywords)
            if inspect.isawaitable(scores):
                scores = AsyncCall(lambda: scores).result()
        except _FAILURES as error:
            raise RewardFailed(f"the reward {self.name} raised {cause_of(error)}") from error
        return self._to_results(scores, inputs)

    async def evaluate_async(self, inputs: RewardInputs) -> list[RewardResult]:
        """As `evaluate`, for a function that `is_async`."""
        keywords = self._keywords(inputs)
        try:
            scores = self._function(**keywords)
            if inspect.isawaitable(scores):  # a decorator may have run it already
                scores = await scores
        except _FAILURES as error:
            raise RewardFailed(f"the reward {self.name} raised {cause_of(error)}") from error
        return self._to_results(scores, inputs)

    def _keywords(self, inputs: RewardInputs) -> dict[str, Any]:
        available: dict[str, Any] = dict(inputs.columns)
        available |= {"prompts": list(inputs.prompts), "completions": list(inputs.completions)}
        if inputs.trainer_state and "trainer_state" in self._parameters:  # **kwargs has only columns
            available["trainer_state"] = inputs.trainer_state
        named = [p for p in self._parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        if missing := [p.name for p in named if p.default is p.empty and p.name not in available]:
            raise CoachError(
                f"the reward {self.name} needs {', '.join(missing)}, but there is only {', '.join(available)}"
            )
        if any(p.kind is p.VAR_KEYWORD for p in self._parameters.values()):
            return available
        return {p.name: available[p.name] for p in named if p.name in available}

    def _to_results(self, scores: Any, inputs: RewardInputs) -> list[RewardResult]:
        count = len(inputs.completions)
        if hasattr(scores, "tolist"):
            scores = scores.tolist()
        if not isinstance(scores, list | tuple) or len(scores) != count:
            returned = f"{len(scores)} scores" if isinstance(scores, list | tuple) else f"a {type(scores).__name__}"
            raise CoachError(f"the reward {self.name} returned {returned}, not a list of {count}, one a completion")
        return [
            RewardResult(error=f"the reward {self.name} raised {cause_of(score)}\non {_describe(*sample)}")
            if isinstance(score, Exception)
            else RewardResult(check_score(self.name, score, *sample))
            for score, *sample in zip(scores, inputs.prompts, inputs.completions, strict=True)
        ]


@dataclass(eq=False)
class _Job:
    """One reward's work on one prompt's samples."""

    name: str
    inputs: RewardInputs
    results: list[RewardResult] = field(default_factory=list)
    background: list[Callable[[], bool]] = field(default_factory=list)
    """For each task and thread that its last call started, a function that says whether it has ended."""

    def update(self, results: list[RewardResult]) -> None:
        """A retry replaces only errors, so a sample keeps the first score that it got."""
        if self.results:
            pairs = zip(self.results, results, strict=True)
            results = [new._replace(incidents=(RETRIED,)) if old.error else old for old, new in pairs]
        self.results = results

    @property
    def error(self) -> str | None:
        return first_error(self.results)

    @property
    def is_idle(self) -> bool:
        return all(has_ended() for has_ended in self.background)


class RewardCaller:
    """Calls functions and rules on one rank. All samples of a prompt reach a reward in the same call."""

    def __init__(self, rewards: Mapping[str, Reward], config: ScoringConfig) -> None:
        self._rewards = {
            name: reward if isinstance(reward, ProgrammaticReward) else FunctionReward(reward, reward.name)
            for name, reward in rewards.items()
        }
        self._functions = {name: reward for name, reward in self._rewards.items() if isinstance(reward, FunctionReward)}
        self._timeout, self._skip = config.reward_timeout or math.inf, config.on_reward_error == "skip"
        self._retries = config.reward_retries
        self._guards = {name: StallGuard(config.stall_seconds(config.reward_timeout)) for name in rewards}
        if not rewards and (config.reward_timeout or self._skip):
            name = "reward_timeout" if config.reward_timeout else "on_reward_error"
            raise CoachError(f"{name} has no effect, since no reward is a function or a rule: leave it out")
        if not self._functions and self._retries != ScoringConfig.reward_retries:
            raise CoachError("reward_retries has no effect, since no reward is a function: leave it out")

    def is_async(self, name: str) -> bool:
        """Whether that reward runs on the event loop, so that any thread may wait for it."""
        return name in self._functions and self._functions[name].is_async

    def evaluate(
        self, by_prompt: Sequence[RewardInputs], names: Sequence[str] | None = None
    ) -> dict[str, list[RewardResult]]:
        """For each reward, or each of `names`, its results on the samples of all the prompts."""
        names = list(self._rewards) if names is None else names
        jobs = [_Job(name, inputs) for name in names for inputs in by_prompt]
        # Where a call may be lost, each prompt gets its own, so that the loss does not depend on the number of ranks.
        self._attempt(jobs, batched=not self._skip and self._timeout == math.inf, last=not self._retries)
        for retry in range(self._retries):
            if not (failed := [job for job in jobs if job.error and job.name in self._functions]):
                break
            self._pause(failed, PAUSES[min(retry, len(PAUSES) - 1)])
            self._attempt([job for job in failed if job.is_idle], batched=False, last=retry + 1 == self._retries)
        self._raise_unless_skipping(jobs)
        return {name: [result for job in jobs if job.name == name for result in job.results] for name in names}

    def _attempt(self, jobs: Sequence[_Job], batched: bool, last: bool) -> None:
        """Call each job's reward once. The coroutines start first, and run while the other rewards are called."""
        started: dict[_Job, AsyncCall[list[RewardResult]]] = {}
        try:
            for job in jobs:
                if self.is_async(job.name):
                    work = partial(self._functions[job.name].evaluate_async, job.inputs)
                    with track_background_work() as job.background:
                        started[job] = self._guards[job.name].start(f"the reward {job.name}", work, self._timeout)
            blocking = [job for job in jobs if job not in started]
            for _, neighbours in groupby(blocking, key=lambda job: job.name if batched else job):
                batch = list(neighbours)
                self._record(batch, partial(self._call, batch), last)
            for job, call in started.items():
                self._record([job], partial(self._guards[job.name].result, f"the reward {job.name}", call), last)
        finally:
            for call in started.values():
                call.future.cancel()

    def _call(self, batch: Sequence[_Job]) -> list[RewardResult]:
        if self._timeout < math.inf and threading.current_thread() is not threading.main_thread():
            raise CoachError(
                "reward_timeout interrupts a function by a signal: train in the main thread, or use async def"
            )
        name = batch[0].name
        work = partial(self._rewards[name].evaluate, RewardInputs.concatenate([job.inputs for job in batch]))
        with track_background_work() as background:
            for job in batch:
                job.background = background
            return self._guards[name].call(f"the reward {name}", work, self._timeout)

    def _record(self, batch: Sequence[_Job], get_results: Callable[[], list[RewardResult]], last: bool) -> None:
        """Give each job its part of a call's results. A call that fails as a whole fails for each of its samples."""
        name, first = batch[0].name, batch[0].inputs
        try:
            results = get_results()
        except (RewardFailed, TimeLimitExceeded) as failure:
            late = f"the reward {name} passed the reward_timeout of {self._timeout} s"
            samples = _describe(first.prompts[0], *first.completions)
            place = samples if len(batch) == 1 else f"a batch of {len(batch)} prompts"
            failed = RewardResult(error=f"{failure if isinstance(failure, RewardFailed) else late}\non {place}")
            results = [failed] * sum(len(job.inputs.completions) for job in batch)
        remaining = iter(results)
        for job in batch:
            job.update([next(remaining) for _ in job.inputs.completions])
        if last or name not in self._functions:  # a rule is not retried, since it would fail the same way again
            self._raise_unless_skipping(batch)

    def _pause(self, failed: Sequence[_Job], seconds: float) -> None:
        # This is logged as an error, since the commands show only rank 0's warnings.
        message = "%d failed prompts are tried again in %g s. The first failed because %s"
        log.error(message, len(failed), seconds, failed[0].error)
        time.sleep(seconds)
        deadline = time.monotonic() + min(self._timeout, _BACKGROUND_SECONDS)
        while time.monotonic() < deadline and not all(job.is_idle for job in failed):
            time.sleep(0.02)

    def _raise_unless_skipping(self, jobs: Sequence[_Job]) -> None:
        if not self._skip and (error := first_error(result for job in jobs for result in job.results)):
            raise CoachError(f"{error}. To leave such samples out and go on, set on_reward_error to skip")


def first_error(results: Iterable[RewardResult]) -> str | None:
    """The first error among `results`, if there is one."""
    return next((result.error for result in results if result.error), None)


def check_score(name: str, score: Any, prompt: Content, completion: Content) -> float | None:
    """`score` as a float, if it is a finite number or None."""
    if score is not None and not (hasattr(score, "__float__") and math.isfinite(score)):
        shown = "NaN" if score != score else repr(score)
        raise CoachError(
            f"the reward {name} gave {shown} to {_describe(prompt, completion)}. A score must be a finite number, "
            "or None where the reward does not apply"
        )
    return None if score is None else float(score)


def short_repr(value: object) -> str:
    """`repr(value)`, short enough for an error message."""
    try:
        text = repr(value)
    except RecursionError:
        text = reprlib.repr(value)
    return text if len(text) <= 200 else f"{text[:100]} ... {text[-100:]}"


def _describe(prompt: Content, *completions: Content) -> str:
    """Samples of one prompt, short enough for an error message."""
    more = f", or one of {len(completions) - 1} more," if len(completions) > 1 else ""
    return f"the completion {short_repr(completions[0])}{more} of the prompt {short_repr(prompt)}"
