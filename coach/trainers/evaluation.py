"""Measuring a model outside training.

`data` is what a trainer's `fit` takes, and the further keywords are data and sampling settings. With `strategy`,
the ranks share the work and all get the result. Each `*_interval` is a 95% confidence interval.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from coach.config.data import DataConfig, SupervisedDataConfig
from coach.config.rollouts import SamplingConfig, ScoringConfig
from coach.data import Group, Prompt, Rows, load_groups, load_prompts
from coach.data.inputs import Data
from coach.data.summaries import MARK
from coach.errors import CoachError
from coach.experience import Batch
from coach.losses import wins
from coach.models import Actor, RewardModel
from coach.models.scorer import Scorer, shortest_limit
from coach.rewards.reward_set import load_rewards
from coach.rollouts.responders import responses
from coach.rollouts.statistics import count_failures
from coach.sampling import make_sampler
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.prepared import PreparedModel, score, unwrap
from coach.trainers.budgets import MicroBatchSize, scoring_size
from coach.trainers.sources import readable, slices

_Z = NormalDist().inv_cdf(0.975)

Estimate = tuple[float, list[float] | None]
"""A value, and the two ends of its interval. One row has no spread, and so no interval."""


@dataclass(frozen=True, kw_only=True)
class _SamplingAndScoring(SamplingConfig, ScoringConfig):
    pass


def evaluate_loss(
    actor: Actor | PreparedModel,
    data: Data,
    *,
    tokenizer: PreTrainedTokenizerBase,
    strategy: Strategy | None = None,
    micro_batch_tokens: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """SFT's `loss`: the weighted negative log-likelihood of a trained token."""
    models = {"actor": actor}
    rows = _load(data, tokenizer, SupervisedDataConfig().with_keywords(settings), strategy, models, pairs=False)
    size = scoring_size(micro_batch_tokens, models, rows, strategy)
    sums, counts = list[float](), list[int]()
    for groups in _in_slices(rows, models):
        sums += (-_scores(actor, groups, strategy, size)).tolist()
        counts += Batch(groups).lengths.tolist()
    return _with_intervals(loss=pooled_mean(sums, counts)) | {"rows": len(rows), "tokens": sum(counts)}


def evaluate_pairs(
    model: Scorer | PreparedModel,
    data: Data,
    *,
    tokenizer: PreTrainedTokenizerBase,
    reference: Actor | PreparedModel | None = None,
    strategy: Strategy | None = None,
    micro_batch_tokens: int | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """`accuracy` and `margin`, by a reward model's scores or by an actor's log-ratios to `reference`."""
    if isinstance(unwrap(model), RewardModel) != (reference is None):
        raise CoachError("pair accuracy takes either a reward model alone, or a policy with a reference")
    models = {"reward": model} if reference is None else {"actor": model, "reference": reference}
    rows = _load(data, tokenizer, DataConfig().with_keywords(settings), strategy, models, pairs=True)
    size = scoring_size(micro_batch_tokens, models, rows, strategy)
    margins: list[float] = []
    for groups in _in_slices(rows, models):
        if reference is None:
            scores = _scores(model, [group.last_turns() for group in groups], strategy, size)
        else:
            policy, frozen = (_scores(side, groups, strategy, size) for side in (model, reference))
            scores = policy - frozen
        margins += (scores[0::2] - scores[1::2]).tolist()
    accuracy = proportion(float(wins(torch.tensor(margins)).sum()), len(rows))
    return _with_intervals(accuracy=accuracy, margin=pooled_mean(margins, [1] * len(rows))) | {"rows": len(rows)}


def evaluate_reward(
    actor: Actor | PreparedModel,
    data: Data,
    reward: Any,
    *,
    tokenizer: PreTrainedTokenizerBase,
    strategy: Strategy | None = None,
    reward_weights: Sequence[float] = (),
    **settings: Any,
) -> dict[str, Any]:
    """The mean `reward` of sampled responses. `reward` is any reward, or a list of them.

    The keywords may also be the settings of scoring, such as `reward_timeout` and `normalize_reward`.
    """
    config, seed = _SamplingAndScoring().with_keywords(settings), world_and_seed(strategy)[1]
    prompts, _ = load_prompts(data, None, tokenizer, config, seed=seed, limit=actor.position_limit)
    rewards = load_rewards(reward, strategy=strategy)
    sums, counts, tokens, truncated, failures = [], [], 0, 0, Counter[str]()
    for samples in responses(actor, prompts, tokenizer, config, strategy, rewards, reward_weights):
        tokens += sum(len(sample.response.ids) for sample in samples)
        truncated += sum(not sample.finished for sample in samples)
        failures.update(count_failures(samples))
        if scores := [sample.score for sample in samples if sample.score is not None]:
            sums.append(sum(scores))
            counts.append(len(scores))
    drawn = len(prompts) * config.num_samples
    if not sums:
        raise CoachError(f"no reward applies to any of the {drawn} samples: all got None, or were skipped")
    lengths = {"response_length": tokens / drawn, "truncated_share": truncated / drawn}
    return (
        _with_intervals(reward=pooled_mean(sums, counts))
        | lengths
        | {"left_out": drawn - sum(counts), **failures, "rows": len(prompts)}
    )


def evaluate_similarity(
    actor: Actor | PreparedModel,
    data: Data,
    embedder: Any,
    *,
    tokenizer: PreTrainedTokenizerBase,
    strategy: Strategy | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """The mean cosine `similarity` of sampled responses and each row's last reply.

    `embedder.encode(texts)` gives a vector for each text, as a `SentenceTransformer` does.
    """
    config = SamplingConfig().with_keywords(settings)
    rows = _load(data, tokenizer, config, strategy, {"actor": actor}, pairs=False)
    world, sums, truncated = world_and_seed(strategy)[0], list[float](), 0
    with closing(make_sampler(config, actor, tokenizer, world)) as sampler:
        for numbers in slices(len(rows)):
            prompts = [_split_last_reply(rows[number], tokenizer) for number in numbers]
            drawn = responses(actor, prompts, tokenizer, config, strategy, first_draw=numbers.start, sampler=sampler)
            samples = [sample for group in drawn for sample in group]
            pairs = [(str(sample.text), sample.prompt.columns["target"]) for sample in samples]
            truncated += sum(not sample.finished for sample in samples)
            cosines = world.once(partial(_cosines, embedder, pairs))
            sums += cosines.view(-1, config.num_samples).sum(dim=1).tolist()
    similarity = _with_intervals(similarity=pooled_mean(sums, [config.num_samples] * len(rows)))
    return similarity | {"truncated_share": truncated / (len(rows) * config.num_samples), "rows": len(rows)}


def _load(
    data: Data,
    tokenizer: PreTrainedTokenizerBase,
    config: DataConfig,
    strategy: Strategy | None,
    models: Mapping[str, Scorer | PreparedModel],
    pairs: bool,
) -> Rows[Group]:
    seed = world_and_seed(strategy)[1]
    return load_groups(data, None, tokenizer, config, seed=seed, pairs=pairs, limit=shortest_limit(models.values()))[0]


def _in_slices(rows: Rows[Group], models: Mapping[str, Scorer | PreparedModel]) -> Iterator[list[Group]]:
    return (readable(rows[numbers.start : numbers.stop], models) for numbers in slices(len(rows)))


def _scores(
    model: Scorer | PreparedModel, groups: list[Group], strategy: Strategy | None, size: MicroBatchSize
) -> Tensor:
    """[completions] A reward model's scores, or an actor's log-likelihoods."""
    outputs = torch.cat(size.run(partial(score, model, groups, world_and_seed(strategy)[0])))
    if not outputs.isfinite().all():
        raise CoachError("the model's outputs are not finite: its weights are broken, or it needs bf16 or fp32")
    return Batch(groups).per_completion(outputs) if model.per_token else outputs


def _split_last_reply(group: Group, tokenizer: PreTrainedTokenizerBase) -> Prompt:
    """What stands before the last run of trained tokens, with the text of that run as its `target`."""
    reply = group.continuations[0]
    end = reply.trained[-1] + 1
    start = max((position + 1 for position in range(end) if not reply.weights[position]), default=0)
    context = group.prefix + reply.ids[:start]
    target = tokenizer.decode(reply.ids[start:end], skip_special_tokens=True)
    return Prompt(context, tokenizer.decode(context), {"target": target})


def _cosines(embedder: Any, pairs: list[tuple[str, str]]) -> Tensor:
    # Every summary starts with the same mark, which would make any two look alike.
    sides = ([text.strip().removeprefix(MARK) for text in side] for side in zip(*pairs, strict=True))
    sampled, targets = (torch.as_tensor(embedder.encode(side)).float().cpu() for side in sides)
    return torch.cosine_similarity(sampled, targets)


# 95% confidence intervals, for rows that are drawn independently.


def proportion(successes: float, trials: int) -> Estimate:
    """Wilson's interval, which stays within 0 and 1 and has a width even if all trials agree."""
    share, pull = successes / trials, _Z**2 / trials
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return share, [max(0.0, centre - half), min(1.0, centre + half)]


def pooled_mean(sums: Sequence[float], counts: Sequence[int]) -> Estimate:
    """The mean of items that come in rows, such as tokens or a prompt's samples, from each row's sum and count.

    The items of one row are alike, so the normal interval is taken from the spread between rows.
    """
    rows, total = len(sums), sum(counts)
    mean = math.fsum(sums) / total
    if rows < 2:
        return mean, None
    squares = math.fsum((part - mean * count) ** 2 for part, count in zip(sums, counts, strict=True))
    half = _Z * math.sqrt(squares * rows / (rows - 1)) / total
    return mean, [mean - half, mean + half]


def _with_intervals(**estimates: Estimate) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name, (value, interval) in estimates.items():
        results |= {name: value, f"{name}_interval": interval}
    return results
