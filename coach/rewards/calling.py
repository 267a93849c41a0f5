"""Calling functions, rules and classifiers on one rank: in what portions, how often, and what a failure becomes."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from coach.config.rollouts import ScoringConfig
from coach.errors import CoachError
from coach.rewards.base import RETRIED, Call, CodedReward, Reward, RewardFailed, Verdict, checked, describe, first_error
from coach.rewards.function import FunctionReward
from coach.rewards.waiting import Late, Running, Stall, tracked

log = logging.getLogger(__name__)

PAUSES = (2.0, 8.0)
"""The seconds before the first retry, and before each later one."""

_LEFTOVER_SECONDS = 60.0
"""The longest that a retry waits, after its pause, for what the failed call left running."""


@dataclass(eq=False)
class _Job:
    """One reward's work on one prompt's samples."""

    name: str
    call: Call
    verdicts: list[Verdict] = field(default_factory=list)
    leftovers: list[Callable[[], bool]] = field(default_factory=list)
    """Whether each task and thread of its last call has ended."""

    def take(self, verdicts: Sequence[Verdict]) -> None:
        """A sample keeps the first score that it got."""
        if self.verdicts:
            pairs = zip(self.verdicts, verdicts, strict=True)
            verdicts = [new._replace(incidents=(RETRIED,)) if old.error else old for old, new in pairs]
        self.verdicts = list(verdicts)

    @property
    def error(self) -> str | None:
        return first_error(self.verdicts)

    @property
    def has_ended(self) -> bool:
        return all(ended() for ended in self.leftovers)


class Caller:
    """Gets every reward's verdicts. All samples of a prompt reach a reward in one call."""

    def __init__(self, rewards: Mapping[str, Reward], config: ScoringConfig) -> None:
        self._classifiers = {name: reward for name, reward in rewards.items() if reward.model is not None}
        self._coded = {
            name: reward if isinstance(reward, CodedReward) else FunctionReward(reward, reward.name)
            for name, reward in rewards.items()
            if reward.model is None
        }
        self._functions = {name: one for name, one in self._coded.items() if isinstance(one, FunctionReward)}
        self._seconds, self._skip = config.reward_timeout or math.inf, config.on_reward_error == "skip"
        self._retries = config.reward_retries
        self._stalls = {name: Stall(config.stall_seconds(config.reward_timeout)) for name in self._coded}
        if not self._coded and (config.reward_timeout or self._skip):
            name = "reward_timeout" if config.reward_timeout else "on_reward_error"
            raise CoachError(f"{name} has no effect, since no reward is a function or a rule: leave it out")
        if not self._functions and self._retries != ScoringConfig.reward_retries:
            raise CoachError("reward_retries has no effect, since no reward is a function: leave it out")

    def judge(self, calls: Sequence[Call]) -> dict[str, list[Verdict]]:
        """By reward, the verdicts on the samples of all `calls`, each of which holds one prompt's."""
        if not calls:
            return {}
        verdicts = {name: _classified(reward, _joined(calls)) for name, reward in self._classifiers.items()}
        jobs = [_Job(name, call) for name in self._coded for call in calls]
        # Otherwise a call for each prompt, so that what is lost does not depend on how the ranks share the prompts.
        self._try(jobs, together=not self._skip and self._seconds == math.inf, last=not self._retries)
        for retry in range(self._retries):
            if not (failed := [job for job in jobs if job.error and job.name in self._functions]):
                break
            self._pause(failed, PAUSES[min(retry, len(PAUSES) - 1)])
            self._try([job for job in failed if job.has_ended], together=False, last=retry + 1 == self._retries)
        self._stop_on(jobs)
        return verdicts | {name: [one for job in own for one in job.verdicts] for name, own in _by_reward(jobs).items()}

    def _try(self, jobs: Sequence[_Job], together: bool, last: bool) -> None:
        """Call each job's reward once. The coroutines start first, and run while the other rewards are called."""
        started: dict[_Job, Running[list[Verdict]]] = {}
        try:
            for job in jobs:
                if (function := self._functions.get(job.name)) and function.is_async:
                    work = partial(function.judge_async, job.call)
                    with tracked() as job.leftovers:
                        started[job] = self._stalls[job.name].start(f"the reward {job.name}", work, self._seconds)
            plain = _by_reward([job for job in jobs if job not in started]).values()
            for batch in plain if together else [[job] for own in plain for job in own]:
                self._record(batch, partial(self._call, batch), last)
            for job, running in started.items():
                self._record([job], partial(self._stalls[job.name].result, f"the reward {job.name}", running), last)
        finally:
            for running in started.values():
                running.future.cancel()

    def _call(self, batch: Sequence[_Job]) -> list[Verdict]:
        if self._seconds < math.inf and threading.current_thread() is not threading.main_thread():
            raise CoachError(
                "reward_timeout interrupts a function by a signal: train in the main thread, or use async def"
            )
        name = batch[0].name
        work = partial(self._coded[name].judge, _joined([job.call for job in batch]))
        with tracked() as leftovers:
            for job in batch:
                job.leftovers = leftovers
            return self._stalls[name].call(f"the reward {name}", work, self._seconds)

    def _record(self, batch: Sequence[_Job], outcome: Callable[[], list[Verdict]], last: bool) -> None:
        name, first = batch[0].name, batch[0].call
        try:
            verdicts = outcome()
        except (RewardFailed, Late) as failure:
            late = f"the reward {name} passed the reward_timeout of {self._seconds} s"
            samples = describe(first.prompts[0], *first.completions)
            place = samples if len(batch) == 1 else f"a batch of {len(batch)} prompts"
            failed = Verdict(error=f"{late if isinstance(failure, Late) else failure}\non {place}")
            verdicts = [failed] * sum(len(job.call.completions) for job in batch)
        remaining = iter(verdicts)
        for job in batch:
            job.take([next(remaining) for _ in job.call.completions])
        if last or name not in self._functions:  # a rule would fail the same way again
            self._stop_on(batch)

    def _pause(self, failed: Sequence[_Job], seconds: float) -> None:
        # Not a warning, since the commands show only rank 0's.
        log.error(
            "%d failed prompts are tried again in %g s. The first failed because %s",
            len(failed),
            seconds,
            failed[0].error,
        )
        time.sleep(seconds)
        deadline = time.monotonic() + min(self._seconds, _LEFTOVER_SECONDS)
        while time.monotonic() < deadline and not all(job.has_ended for job in failed):
            time.sleep(0.02)

    def _stop_on(self, jobs: Sequence[_Job]) -> None:
        if not self._skip and (error := next(filter(None, (job.error for job in jobs)), None)):
            raise CoachError(f"{error}. To leave such samples out and go on, set on_reward_error to skip")


def _by_reward(jobs: Sequence[_Job]) -> dict[str, list[_Job]]:
    return {name: list(own) for name, own in groupby(jobs, key=lambda job: job.name)}


def _classified(reward: Reward, call: Call) -> list[Verdict]:
    scores = reward(**{**call.columns, "prompts": call.prompts, "completions": call.completions})
    return [Verdict(checked(reward.name, *one)) for one in zip(scores, call.prompts, call.completions, strict=True)]


def _joined(calls: Sequence[Call]) -> Call:
    return Call(
        [prompt for call in calls for prompt in call.prompts],
        [completion for call in calls for completion in call.completions],
        {name: [cell for call in calls for cell in call.columns[name]] for name in calls[0].columns},
        [turn for call in calls for turn in call.turns],
    )
