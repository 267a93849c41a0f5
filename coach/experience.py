"""What an algorithm learns from: a batch of rows, or of sampled and scored responses."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from coach.data import Continuation, Group, Prompt

if TYPE_CHECKING:
    from coach.environments import Episode


@dataclass(frozen=True)
class Batch:
    """The groups of one update, the same on every rank. Its tensors are on the CPU."""

    groups: Sequence[Group]
    training: bool = True
    """False in an evaluation."""
    sampled: bool = False
    """Whether the actor wrote the completions."""
    row_numbers: Sequence[int] = ()
    """For rows of the data: where the groups stand in it."""
    cache: Callable[[Callable[[Sequence[Group]], Tensor]], Tensor] | None = None

    @cached_property
    def weights(self) -> Tensor:
        """[tokens] The weight of each trained token. It is 1 unless the data says otherwise."""
        weights = np.concatenate([[], *(one.weights for group in self.groups for one in group.continuations)])
        return torch.from_numpy(weights[weights != 0]).float()

    @cached_property
    def lengths(self) -> Tensor:
        """[completions] The number of trained tokens in each."""
        completions = (completion for group in self.groups for completion in group.completions)
        return torch.tensor([sum(len(one.trained) for one in completion) for completion in completions])

    @property
    def tokens(self) -> int:
        """The number of trained tokens."""
        return len(self.weights)

    def per_completion(self, values: Tensor) -> Tensor:
        """[completions] The weighted sums of `values`, which are [tokens]."""
        return torch.stack([part.sum() for part in (values * self.weights).split(self.lengths.tolist())])

    def cached(self, score: Callable[[Sequence[Group]], Tensor]) -> Tensor:
        """[completions] `score(groups)`. Rows of the data are scored once, and not in every epoch and evaluation."""
        return self.cache(score) if self.cache else score(self.groups)


@dataclass(frozen=True)
class Sample:
    """A response and its score. The samples of one prompt share `draw`, the running number of that prompt."""

    draw: int
    prompt: Prompt
    response: Continuation
    text: str | None
    """None where the tokenizer cannot decode."""
    finished: bool
    log_probs: np.ndarray = field(compare=False)
    """[tokens] The sampler's."""
    version: int
    """The steps that the weights which drew it had taken."""
    score: float | None = None
    """The weighted sum of `scores`, or None if no reward applies or one failed."""
    scores: Mapping[str, float | None] = field(default_factory=dict)
    """By reward."""
    level: int | None = None
    """TRPA's level, 1 being best, if a rule gives one."""
    failed: bool = False
    """Whether it has no score because a reward or the environment failed."""
    incidents: tuple[str, ...] = ()
    """The metrics that count what happened as it was scored."""
    episode: "Episode | None" = None
    """In an environment: the whole episode, of which `prompt` and `response` are the first row."""

    @property
    def rows(self) -> list[Group]:
        """The sampled ids in their contexts, each row with one continuation. An episode may have several, or none."""
        return [Group(self.prompt.ids, (self.response,))] if self.episode is None else self.episode.rows

    @property
    def length(self) -> int:
        """The number of sampled tokens."""
        return len(self.log_probs)

    def reward(self, unfinished_penalty: float) -> float:
        """The score that is learned from."""
        assert self.score is not None
        return self.score if self.finished else self.score - unfinished_penalty


@dataclass(frozen=True)
class Rollout:
    """A sample with what learning needs of each of its tokens. The tensors are [tokens]."""

    sample: Sample
    log_probs: Tensor
    """log pi_old: of the weights at the step's start, from the training path. The sampler's if `entropies` is None."""
    entropies: Tensor | None
    """None where the algorithm needs no pass of the old policy."""
    reference_log_probs: Tensor | None
    advantages: Tensor
    """0 until the algorithm's `advantages` has given them."""
    values: Tensor
    """0 where there is no critic."""
    returns: Tensor
    sampler_log_ratios: Tensor | None = None
    """log pi_old - log pi_sampler, where the two differ by more than rounding."""
    importance_weights: Tensor | float = 1.0
    """Then pi_old / pi_sampler, up to its cap. In a mini-batch the `advantages` are multiplied by it already."""

    @property
    def log_ratios(self) -> Tensor:
        """log pi_old - log pi_ref, or 0 where there is no reference."""
        return self.log_probs - (self.log_probs if self.reference_log_probs is None else self.reference_log_probs)

    @property
    def kl(self) -> float | None:
        """The sum of `log_ratios`, if there is a reference."""
        return None if self.reference_log_probs is None else float(self.log_ratios.sum())

    def with_advantage(self, advantage: float) -> Self:
        """This rollout with the same advantage for every token."""
        advantages = torch.full_like(self.log_probs, advantage)
        return replace(self, advantages=advantages, returns=advantages)


@dataclass(frozen=True, kw_only=True)
class Experience(Batch):
    """A batch of rollouts. Its padded views, which ColossalChat has, are for callbacks."""

    rollouts: list[Rollout]
    on_policy: bool = True
    """Whether the weights are still those of pi_old, as in a step's first update."""
    pad_token_id: int = 0

    @classmethod
    def of(cls, rollouts: Iterable[Rollout], **fields: Any) -> Self:
        """The batch of `rollouts`."""
        rollouts = list(rollouts)
        return cls(groups_of([rollout.sample for rollout in rollouts]), sampled=True, rollouts=rollouts, **fields)

    def __len__(self) -> int:
        return len(self.rollouts)

    def by_prompt(self) -> list[list[Rollout]]:
        """The rollouts of each prompt."""
        return rollouts_by_prompt(self.rollouts)

    def per_token(self, of: Callable[[Rollout], Tensor | float | None]) -> Tensor:
        """[tokens] What `of` gives for each rollout, end to end. One number stands for each of a rollout's tokens."""
        values = (torch.as_tensor(of(rollout), dtype=torch.float32) for rollout in self.rollouts)
        return torch.cat([value.expand(one.sample.length) for value, one in zip(values, self.rollouts, strict=True)])

    def per_rollout(self, values: Tensor) -> Sequence[Tensor]:
        """From [tokens] to each rollout's part."""
        return values.split([rollout.sample.length for rollout in self.rollouts])

    @property
    def reward(self) -> Tensor:
        """[rows] The scores."""
        return torch.tensor([rollout.sample.score for rollout in self.rollouts])

    @property
    def sequences(self) -> Tensor:
        """[rows, tokens] Prompts padded on the left, then responses padded on the right."""
        return self._padded(lambda ids: torch.tensor(list(ids)), self.pad_token_id)

    @property
    def attention_mask(self) -> Tensor:
        """[rows, tokens] Where `sequences` is not padding."""
        return self._padded(lambda ids: torch.ones(len(ids), dtype=torch.long), 0)

    @property
    def action_mask(self) -> Tensor:
        """[rows, actions] Where a response has a token."""
        return pad_sequence([torch.ones(rollout.sample.length, dtype=torch.bool) for rollout in self.rollouts], True)

    @property
    def action_log_probs(self) -> Tensor:
        """[rows, actions]"""
        return pad_sequence([rollout.log_probs for rollout in self.rollouts], True)

    @property
    def values(self) -> Tensor:
        """[rows, actions]"""
        return pad_sequence([rollout.values for rollout in self.rollouts], True)

    @property
    def advantages(self) -> Tensor:
        """[rows, actions]"""
        return pad_sequence([rollout.advantages for rollout in self.rollouts], True)

    def _padded(self, of: Callable[[Sequence[int]], Tensor], padding: int) -> Tensor:
        prompts = pad_sequence([of(rollout.sample.prompt.ids) for rollout in self.rollouts], True, padding, "left")
        responses = pad_sequence([of(rollout.sample.response.ids) for rollout in self.rollouts], True, padding)
        return torch.cat([prompts, responses], dim=1)


def by_prompt(samples: Iterable[Sample]) -> list[list[Sample]]:
    """The consecutive `samples` that come from one draw of a prompt."""
    return [list(group) for _, group in groupby(samples, key=lambda sample: sample.draw)]


def rollouts_by_prompt(rollouts: Iterable[Rollout]) -> list[list[Rollout]]:
    """As `by_prompt`."""
    return [list(group) for _, group in groupby(rollouts, key=lambda rollout: rollout.sample.draw)]


def groups_of(samples: Iterable[Sample]) -> list[Group]:
    """The rows of `samples` in order, neighbours from one prompt sharing their prefix."""
    rows = [((sample.draw, row.prefix), row.continuations[0]) for sample in samples for row in sample.rows]
    return [Group(prefix, tuple(row[1] for row in same)) for (_, prefix), same in groupby(rows, key=lambda row: row[0])]
