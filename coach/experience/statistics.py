"""What is logged about a set of samples."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args

import torch

from coach.environments.records import Ending
from coach.experience.records import Rollout, Sample
from coach.rewards.base import INCIDENTS


def mean(values: Iterable[float | None]) -> float:
    """The mean of the values that there are, or NaN."""
    present = [value for value in values if value is not None]
    return sum(present) / len(present) if present else math.nan


def mean_of_each(rows: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """For each name, the mean over `rows`."""
    return {name: mean(row[name] for row in rows) for name in rows[0]}


def summarise(samples: Sequence[Sample]) -> dict[str, float]:
    """Means over responses. Several rewards are also given apart, unweighted."""
    metrics = _outcome(samples) | {
        "response_length": mean(sum(sample.lengths) for sample in samples),
        "truncated_share": mean(not sample.finished for sample in samples),
        "left_out": sum(sample.score is None for sample in samples),
    }
    metrics |= count_failures(samples)
    if any(len(sample.scores) > 1 for sample in samples):
        names = dict.fromkeys(name for sample in samples for name, value in sample.scores.items() if value is not None)
        metrics |= {f"reward/{name}": mean(sample.scores.get(name) for sample in samples) for name in names}
    if episodes := [sample.episode for sample in samples if sample.episode]:
        metrics |= {"turns": mean(own.turns for own in episodes), "invalid_actions": mean(e.invalid for e in episodes)}
        metrics |= {name: sum(len(getattr(own, name)) for own in episodes) for name in ("tool_errors", "cut_turns")}
        metrics |= {f"ending/{ending}": mean(own.ending == ending for own in episodes) for ending in get_args(Ending)}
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
    if not rollouts:
        return {}
    entropy = {"entropy": float(torch.cat([rollout.entropies for rollout in rollouts]).mean())}
    return entropy if rollouts[0].kl is None else entropy | {"kl": mean(rollout.kl for rollout in rollouts)}


def explained_variance(rollouts: Sequence[Rollout]) -> float:
    """1 - Var(returns - values) / Var(returns), over all tokens."""
    returns, values = (torch.cat([getattr(own, name) for own in rollouts]).double() for name in ("returns", "values"))
    return 1 - float((returns - values).var(correction=0) / (returns.var(correction=0) + 1e-12))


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
