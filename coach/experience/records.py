"""What sampling leaves for learning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from coach.data import Continuation, Group, Prompt
from coach.environments.records import Episode
from coach.models.layout import pad


@dataclass(frozen=True)
class Sample:
    """A response and its score. The samples of one prompt share `draw`, the running number of that prompt."""

    draw: int
    prompt: Prompt
    response: Continuation
    text: str | None
    """None where the tokenizer cannot decode."""
    finished: bool
    scores: dict[str, float | None]
    """By reward."""
    score: float | None
    """The weighted sum of `scores`, or None if no reward applies or one failed."""
    level: int | None = None
    """TRPA's level, 1 being best, if a rule gives one."""
    failed: bool = False
    """Whether it has no score because a reward or the environment failed."""
    episode: Episode | None = None
    """In an environment: the whole episode, of which `prompt` and `response` are the first row."""
    incidents: tuple[str, ...] = ()
    """The metrics that count what happened as it was scored."""

    @property
    def rows(self) -> list[Group]:
        """The sampled ids in their contexts, each row with one continuation. An episode may have several, or none."""
        return [Group(self.prompt.ids, (self.response,))] if self.episode is None else self.episode.rows

    @property
    def lengths(self) -> list[int]:
        """How many tokens were sampled in each row."""
        return [len(own.weights) - own.weights.count(0) for row in self.rows for own in row.continuations]

    def penalised(self, unfinished_penalty: float) -> float:
        """The score that is learned from."""
        assert self.score is not None
        return self.score if self.finished else self.score - unfinished_penalty


@dataclass(frozen=True)
class Rollout:
    """A scored sample with what learning needs of each of its tokens. The tensors are [weighted tokens], on the CPU."""

    sample: Sample
    log_probs: Tensor
    entropies: Tensor
    reference_log_probs: Tensor | None
    values: Tensor
    """0 where there is no critic."""
    advantages: Tensor
    returns: Tensor

    @classmethod
    def of(cls, sample: Sample, outputs: Tensor, reference_log_probs: Tensor | None) -> "Rollout":
        """A rollout without advantages, from the actor's log-probabilities and entropies: [weighted tokens, 2]."""
        log_probs, entropies = outputs.T.contiguous()
        zeros = torch.zeros_like(log_probs)
        return cls(sample, log_probs, entropies, reference_log_probs, zeros, zeros, zeros)

    def with_advantage(self, advantage: float) -> "Rollout":
        """This rollout with the same advantage for every token."""
        advantages = torch.full_like(self.log_probs, advantage)
        return replace(self, advantages=advantages, returns=advantages)

    @property
    def log_ratios(self) -> Tensor:
        """log pi_old - log pi_ref, or 0 where there is no reference."""
        return self.log_probs - (self.log_probs if self.reference_log_probs is None else self.reference_log_probs)

    @property
    def kl(self) -> float | None:
        """The sum of `log_ratios`, if there is a reference."""
        return None if self.reference_log_probs is None else float(self.log_ratios.sum())


def by_prompt(samples: Sequence[Sample]) -> list[list[Sample]]:
    """The runs of `samples` that come from one draw of a prompt."""
    return [list(run) for _, run in groupby(samples, key=lambda sample: sample.draw)]


def groups_of(samples: Sequence[Sample]) -> list[Group]:
    """The rows of `samples` in order, neighbours from one prompt sharing their prefix."""
    rows = [((sample.draw, row.prefix), row.continuations[0]) for sample in samples for row in sample.rows]
    return [Group(prefix, tuple(own for _, own in run)) for (_, prefix), run in groupby(rows, key=lambda row: row[0])]


def per_sample(samples: Sequence[Sample], per_row: Sequence[Tensor]) -> list[Tensor]:
    """From a tensor for each row of `groups_of(samples)` to one for each sample."""
    rows = iter(per_row)
    return [torch.cat([next(rows) for _ in sample.rows]) for sample in samples]


@dataclass(frozen=True)
class Experience:
    """A batch of rollouts, the same on every rank. Training reads `groups`; the padded views are for callbacks."""

    rollouts: list[Rollout]
    left_out: int = 0
    """Samples without a score."""
    pad_token_id: int = 0

    def __len__(self) -> int:
        return len(self.rollouts)

    @property
    def groups(self) -> list[Group]:
        """The rollouts as the models take them."""
        return groups_of([rollout.sample for rollout in self.rollouts])

    def per_row(self, of: Callable[[Rollout], Any]) -> list[Tensor]:
        """For each row of `groups`, its tokens' part of what `of` gives for a rollout: a tensor, or one number."""
        return [
            row
            for own in self.rollouts
            for row in torch.as_tensor(of(own), dtype=torch.float32).expand_as(own.log_probs).split(own.sample.lengths)
        ]

    def fill(self, per_row: Sequence[Tensor]) -> None:
        """Set the log-probabilities and entropies that `policy=False` left out. A row's are [weighted tokens, 2]."""
        outputs = per_sample([rollout.sample for rollout in self.rollouts], per_row)
        for rollout, own in zip(self.rollouts, outputs, strict=True):
            rollout.log_probs[:], rollout.entropies[:] = own.T

    @property
    def reward(self) -> Tensor:
        """[rows] The scores."""
        return torch.tensor([rollout.sample.score for rollout in self.rollouts])

    @property
    def sequences(self) -> Tensor:
        """[rows, tokens] Prompts padded on the left, then responses padded on the right."""
        return self._joined()[0]

    @property
    def attention_mask(self) -> Tensor:
        """[rows, tokens] Where `sequences` is not padding."""
        return self._joined()[1]

    @property
    def action_mask(self) -> Tensor:
        """[rows, actions] Where a response has a token."""
        return pad_sequence([torch.ones(len(one.log_probs), dtype=torch.bool) for one in self.rollouts], True)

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

    def _joined(self) -> list[Tensor]:
        cpu, samples = torch.device("cpu"), [rollout.sample for rollout in self.rollouts]
        prompts = pad([sample.prompt.ids for sample in samples], cpu, left=True, value=self.pad_token_id)
        responses = pad([sample.response.ids for sample in samples], cpu, left=False, value=self.pad_token_id)
        return [torch.cat(parts, dim=1) for parts in zip(prompts, responses, strict=True)]
