"""Rejection sampling, as in RAFT (arXiv 2304.06767): SFT on the best of the responses that the policy gives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from coach.algorithms import Experience, GroupConfig, Objective, OnlineAlgorithm, Rollout, Sample, cross_entropy


@dataclass(frozen=True, kw_only=True)
class RejectionSamplingConfig(GroupConfig):
    """Rejection sampling."""

    min_reward: float | None = None
    """Learn from a prompt's best response if it scores at least this. By default, if it scores more than another."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse("on a loss that is SFT's", "importance_sampling_cap")


class RejectionSampling(OnlineAlgorithm[RejectionSamplingConfig]):
    """Fine-tune a policy on the best of its responses to each prompt."""

    needs_old_log_probs = False

    def advantages(self, experience: Experience, samples: Sequence[Sample]) -> Iterator[Rollout]:
        """The accepted responses. Where all tie they may all be wrong, so only `min_reward` accepts one then."""
        floor = self.config.min_reward
        for group in experience.by_prompt():
            rewards = [self.reward(rollout.sample) for rollout in group]
            if max(rewards) > min(rewards) if floor is None else max(rewards) >= floor:
                yield group[rewards.index(max(rewards))]

    def objectives(self, batch: Experience) -> Iterator[Objective]:
        self.log(accepted=len(batch))
        yield cross_entropy(batch.groups, "sft_loss")

    def is_tie(self, samples: Sequence[Sample]) -> bool:
        if (floor := self.config.min_reward) is None:
            return super().is_tie(samples)
        return all(self.reward(sample) < floor for sample in samples if sample.score is not None)
