"""Measuring a model outside training.

`data` is what a trainer's `fit` takes, and the further keywords are data and sampling settings. With `strategy`,
the ranks share the work and all get the result. Each `*_interval` is a 95% confidence interval.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from coach.config.data import DataConfig, SupervisedDataConfig
from coach.config.rollouts import SamplingConfig, ScoringConfig
from coach.config.training import TrainConfig
from coach.data import Group, Prompt, Rows, load_groups, load_prompts
from coach.data.summaries import MARK
from coach.errors import CoachError
from coach.experience.generation import responses
from coach.experience.statistics import count_failures
from coach.losses.preference import wins
from coach.models import RewardModel
from coach.models.scorer import shortest_limit
from coach.rewards.loading import load_rewards
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.passes import continuations, score
from coach.strategies.prepared import unwrap
from coach.trainers.intervals import Estimate, pooled_mean, proportion
from coach.trainers.objective import log_likelihoods, sums_of
from coach.trainers.rows import readable, slices


@dataclass(frozen=True, kw_only=True)
class _SamplingAndScoring(SamplingConfig, ScoringConfig):
    pass


def evaluate_loss(
    actor: Any,
    data: Any,
    *,
    tokenizer: Any,
    strategy: Strategy | None = None,
    micro_batch_tokens: int = TrainConfig.micro_batch_tokens,
    **settings: Any,
) -> dict[str, Any]:
    """SFT's `loss`: the weighted negative log-likelihood of a trained token."""
    models = {"actor": actor}
    rows = _load(data, tokenizer, SupervisedDataConfig().with_keywords(settings), strategy, models, pairs=False)
    sums, counts = list[float](), list[int]()
    for groups in _in_slices(rows, models):
        sums += (-_scores(actor, groups, strategy, micro_batch_tokens)).tolist()
        counts += [len(own.trained) for own in continuations(groups)]
    return _named(loss=pooled_mean(sums, counts)) | {"rows": len(rows), "tokens": sum(counts)}


def evaluate_pairs(
    model: Any,
    data: Any,
    *,
    tokenizer: Any,
    reference: Any = None,
    strategy: Strategy | None = None,
    micro_batch_tokens: int = TrainConfig.micro_batch_tokens,
    **settings: Any,
) -> dict[str, Any]:
    """`accuracy` and `margin`, by a reward model's scores or by an actor's log-ratios to `reference`."""
    if isinstance(unwrap(model), RewardModel) != (reference is None):
        raise CoachError("pair accuracy takes either a reward model alone, or a policy with a reference")
    models = {"reward": model} if reference is None else {"actor": model, "reference": reference}
    rows = _load(data, tokenizer, DataConfig().with_keywords(settings), strategy, models, pairs=True)
    margins: list[float] = []
    for groups in _in_slices(rows, models):
        if reference is None:
            scores = _scores(model, [group.last_turns() for group in groups], strategy, micro_batch_tokens)
        else:
            ours, theirs = (_scores(one, groups, strategy, micro_batch_tokens) for one in (model, reference))
            scores = sums_of(ours - theirs, [len(side) for group in groups for side in group.completions])
        margins += (scores[0::2] - scores[1::2]).tolist()
    accuracy = proportion(float(wins(torch.tensor(margins)).sum()), len(rows))
    return _named(accuracy=accuracy, margin=pooled_mean(margins, [1] * len(rows))) | {"rows": len(rows)}


def evaluate_reward(
    actor: Any,
    data: Any,
    reward: Any,
    *,
    tokenizer: Any,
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
    for samples in responses(actor, prompts, tokenizer, config, strategy, rewards, reward_weights, scoring=config):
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
        _named(reward=pooled_mean(sums, counts))
        | lengths
        | {"left_out": drawn - sum(counts), **failures, "rows": len(prompts)}
    )


def evaluate_similarity(
    actor: Any, data: Any, embedder: Any, *, tokenizer: Any, strategy: Strategy | None = None, **settings: Any
) -> dict[str, Any]:
    """The mean cosine `similarity` of sampled responses and each row's last reply.

    `embedder.encode(texts)` gives a vector for each text, as a `SentenceTransformer` does.
    """
    config = SamplingConfig().with_keywords(settings)
    rows = _load(data, tokenizer, config, strategy, {"actor": actor}, pairs=False)
    world, sums, truncated = world_and_seed(strategy)[0], list[float](), 0
    for numbers in slices(len(rows)):
        prompts = [_last_reply_apart(rows[number], tokenizer) for number in numbers]
        drawn = responses(actor, prompts, tokenizer, config, strategy, first_draw=numbers.start)
        samples = [sample for own in drawn for sample in own]
        pairs = [(str(sample.text), sample.prompt.columns["target"]) for sample in samples]
        truncated += sum(not sample.finished for sample in samples)
        cosines = world.once(partial(_cosines, embedder, pairs))
        sums += cosines.view(-1, config.num_samples).sum(dim=1).tolist()
    similarity = _named(similarity=pooled_mean(sums, [config.num_samples] * len(rows)))
    return similarity | {"truncated_share": truncated / (len(rows) * config.num_samples), "rows": len(rows)}


def _load(
    data: Any, tokenizer: Any, config: DataConfig, strategy: Strategy | None, models: Mapping[str, Any], pairs: bool
) -> Rows[Group]:
    seed = world_and_seed(strategy)[1]
    return load_groups(data, None, tokenizer, config, seed=seed, pairs=pairs, limit=shortest_limit(models.values()))[0]


def _in_slices(rows: Rows[Group], models: Mapping[str, Any]) -> Iterator[list[Group]]:
    return (readable(rows[numbers.start : numbers.stop], models) for numbers in slices(len(rows)))


def _scores(model: Any, groups: list[Group], strategy: Strategy | None, budget: int) -> Tensor:
    """[continuations] A reward model's scores, or an actor's log-likelihoods."""
    outputs = torch.cat(score(model, groups, world_and_seed(strategy)[0], budget))
    if not outputs.isfinite().all():
        raise CoachError("the model's outputs are not finite: its weights are broken, or it needs bf16 or fp32")
    return log_likelihoods(outputs, groups) if model.per_token else outputs


def _last_reply_apart(group: Group, tokenizer: Any) -> Prompt:
    """What stands before the last run of trained tokens, with the text of that run as its `target`."""
    own = group.continuations[0]
    end = own.trained[-1] + 1
    start = max((position + 1 for position in range(end) if not own.weights[position]), default=0)
    context = group.prefix + own.ids[:start]
    target = tokenizer.decode(own.ids[start:end], skip_special_tokens=True)
    return Prompt(context, tokenizer.decode(context), {"target": target})


def _cosines(embedder: Any, pairs: list[tuple[str, str]]) -> Tensor:
    # Every summary starts with the same mark, which would make any two look alike.
    sides = ([text.strip().removeprefix(MARK) for text in side] for side in zip(*pairs, strict=True))
    written, wanted = (torch.as_tensor(embedder.encode(side)).float().cpu() for side in sides)
    return torch.cosine_similarity(written, wanted)


def _named(**estimates: Estimate) -> dict[str, Any]:
    results: dict[str, Any] = {}
    for name, (value, interval) in estimates.items():
        results |= {name: value, f"{name}_interval": interval}
    return results
