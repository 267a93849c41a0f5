"""What is logged about a set of samples, and the warnings that they could teach nothing."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, get_args

import torch

from coach.environments.episode import Ending
from coach.experience import Rollout, Sample, by_prompt
from coach.rewards.base import INCIDENTS

log = logging.getLogger(__name__)

_REMINDERS = {1, 10, 100, 1000}


def mean(values: Iterable[float | None]) -> float:
    """The mean of the values that there are, or NaN."""
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else math.nan


def mean_of_each(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """For each name, the mean over the `rows` that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return dict(rows[0]) if len(rows) == 1 else {name: mean(row.get(name) for row in rows) for name in names}


def summarise_lengths(samples: Sequence[Sample]) -> dict[str, float]:
    """The mean number of tokens, and the share of responses that were cut off."""
    lengths, cut = (sample.length for sample in samples), (not sample.finished for sample in samples)
    return {"response_length": mean(lengths), "truncated_share": mean(cut)}


def summarise(samples: Sequence[Sample]) -> dict[str, float]:
    """Means over responses. Several rewards are also given apart, unweighted."""
    metrics = _outcome(samples) | summarise_lengths(samples) | count_failures(samples)
    metrics["left_out"] = sum(sample.score is None for sample in samples)
    if any(len(sample.scores) > 1 for sample in samples):
        names = dict.fromkeys(name for sample in samples for name, value in sample.scores.items() if value is not None)
        metrics |= {f"reward/{name}": mean(sample.scores.get(name) for sample in samples) for name in names}
    if episodes := [sample.episode for sample in samples if sample.episode]:
        metrics["turns"] = mean(episode.turns for episode in episodes)
        metrics["invalid_actions"] = mean(episode.invalid for episode in episodes)
        metrics["tool_errors"] = sum(len(episode.tool_errors) for episode in episodes)
        metrics["cut_turns"] = sum(len(episode.cut_turns) for episode in episodes)
        for ending in get_args(Ending):
            metrics[f"ending/{ending}"] = mean(episode.ending == ending for episode in episodes)
    return metrics


def count_failures(samples: Sequence[Sample]) -> dict[str, int]:
    """The samples that rewards had trouble with. An environment's failures count among its endings."""
    failures = sum(sample.failed and not (sample.episode and sample.episode.error) for sample in samples)
    return {"reward_failures": failures} | {name: sum(name in one.incidents for one in samples) for name in INCIDENTS}


def by_source(samples: Sequence[Sample]) -> dict[str, float]:
    """The reward and the accuracy for each value of the column `data_source`."""
    sources = defaultdict[str, list[Sample]](list)
    for sample in samples:
        if (source := sample.prompt.columns.get("data_source")) is not None:
            sources[source].append(sample)
    return {f"source/{source}/{name}": value for source in sources for name, value in _outcome(sources[source]).items()}


def summarise_tokens(rollouts: Sequence[Rollout]) -> dict[str, float]:
    """The entropy of a token and, if there is a reference, the KL of a response."""
    if not (entropies := [rollout.entropies for rollout in rollouts if rollout.entropies is not None]):
        return {}  # the algorithm's update measures them
    entropy = {"entropy": float(torch.cat(entropies).mean())}
    return entropy if rollouts[0].kl is None else entropy | {"kl": mean(rollout.kl for rollout in rollouts)}


def summarise_importance(rollouts: Sequence[Rollout], cap: float) -> dict[str, float]:
    """How far the sampler's log-probabilities are from the trainer's, and the share of capped weights."""
    if not (parts := [one.sampler_log_ratios for one in rollouts if one.sampler_log_ratios is not None]):
        return {}
    log_ratios = torch.cat(parts)
    capped = float((log_ratios > math.log(cap)).float().mean()) if cap else 0.0
    return {"sampler_gap": float(log_ratios.abs().mean()), "capped_share": capped}


def sample_row(sample: Sample, kl: float | None) -> dict[str, Any]:
    """A line of samples.jsonl."""
    response: Any = list(sample.response.ids) if sample.text is None else sample.text
    if sample.episode:
        response = sample.episode.messages[sample.episode.first_sampled :]
    known = {"data_source": sample.prompt.columns.get("data_source"), "task": sample.episode and sample.episode.task}
    known |= {"error": sample.episode and (sample.episode.error or sample.episode.score_error)}
    known |= {"level": sample.level, "kl": kl, "rewards": sample.scores if len(sample.scores) > 1 else None}
    row = {"prompt": sample.prompt.content, "response": response, "reward": sample.score, "finished": sample.finished}
    return row | {name: value for name, value in known.items() if value is not None}


def _outcome(samples: Sequence[Sample]) -> dict[str, float]:
    right = [sample.level == 1 for sample in samples if sample.level is not None]
    return {"reward": mean(sample.score for sample in samples)} | ({"accuracy": mean(right)} if right else {})


class RolloutWarnings:
    """Warns of each sign when it first shows, and again at its 10th, 100th and 1000th step."""

    def __init__(self, is_tie: Callable[[Sequence[Sample]], bool], compares_within_groups: bool) -> None:
        self._is_tie, self._grouped = is_tie, compares_within_groups
        self._seen = Counter[str]()

    def check(self, step: int, samples: Sequence[Sample]) -> None:
        """Look at the samples of `step`."""
        for sign, message in self._signs(samples):
            self._seen[sign] += 1
            if (count := self._seen[sign]) in _REMINDERS:
                log.warning("step %d: %s%s", step, message, f" (so far in {count} steps)" if count > 1 else "")

    def _signs(self, samples: Sequence[Sample]) -> Iterator[tuple[str, str]]:
        size, scored = len(samples), [sample for sample in samples if sample.score is not None]
        episodes = [sample.episode for sample in samples if sample.episode]
        if episodes and all(episode.tool_errors for episode in episodes):
            yield "tools", f"an action raised an error in all {size} episodes: {episodes[0].tool_errors[0]}"
        elif not any(sample.finished for sample in samples):
            limit = "max_turns or max_length" if samples[0].episode else "max_new_tokens"
            yield "cut off", f"all {size} responses were cut off. If they should end by themselves, raise {limit}"
        elif not episodes and (cut := sum(not sample.finished for sample in samples if sample.level)) > size / 4:
            yield "many cut", f"{cut} of {size} responses were cut off, and so have no answer: raise max_new_tokens"
        if not scored:
            cause = f"{'the environment or ' * bool(episodes)}a reward failed or did not apply"
            yield "failed", f"{cause} on all {size} samples, so nothing can be learned"
        elif len(scored) > 1 and self._is_tie(scored):
            yield "equal", f"all {len(scored)} rewards are equal ({scored[0].score:g}), so nothing can be learned"
        elif self._grouped and all(map(self._is_tie, by_prompt(scored))):
            yield (
                "equal groups",
                "the rewards are equal within every group, so nothing can be learned: raise num_samples or "
                "the temperature, or use prompts that the model sometimes gets right and sometimes wrong",
            )
