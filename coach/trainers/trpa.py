"""Trust region preference approximation: pairs of responses on different levels, within each group."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from coach.config.grpo import TRPAConfig
from coach.data.batching import MicroBatch
from coach.errors import CoachError
from coach.experience import Experience
from coach.experience.records import Sample, by_prompt, per_sample
from coach.losses.kl import kl_estimate
from coach.losses.ppo import ratios
from coach.losses.trpa import pair_logits, trpa_loss, unpaired_logits
from coach.strategies.passes import score
from coach.trainers.grouped import GroupTrainer
from coach.trainers.objective import Objective, Term, take, trained_tokens


class TRPATrainer(GroupTrainer[TRPAConfig]):
    """Trains an `Actor` against `reward`, or in `env`. `reference=None` is the actor as `fit` finds it.

    The further keywords are fields of `TRPAConfig`.
    """

    _defaults = TRPAConfig()

    def _mini_batches(self, *key: int | str) -> Iterator[Experience]:
        return self.replay_buffer.batches(*key, prompts=self.config.mini_batch_size // self.config.num_samples)

    def _alike(self, samples: Sequence[Sample]) -> bool:
        scored = [sample for sample in samples if sample.score is not None]
        return len({sample.level for sample in scored}) < 2 if self._has_rule_levels(scored) else super()._alike(scored)

    def _learn_from(self, batch: Experience, first: bool) -> dict[str, float]:
        """The loss couples responses that may be in different micro-batches or on different ranks. So a pass without
        gradients gives its derivative by each response's g, and each response then backpropagates its own."""
        config, groups, tokens = self.config, batch.groups, trained_tokens(batch.groups)
        log_ratios = self._mean_log_ratios(batch, first).requires_grad_()
        pairs, logits = self._logits([rollout.sample for rollout in batch.rollouts], log_ratios)
        value = trpa_loss(logits)
        by_response = dict(zip(map(id, batch.rollouts), torch.autograd.grad(value, log_ratios)[0], strict=True))
        slopes = batch.per_row(lambda own: by_response[id(own)] / len(own.log_probs))
        old = batch.per_row(lambda own: own.log_probs)

        def loss(log_probs: Tensor, micro: MicroBatch) -> dict[str, Tensor]:
            before, change = take(old, micro, log_probs), log_probs - log_probs.detach()
            return {
                "trpa_loss": value.item() / tokens + take(slopes, micro, log_probs) * change,
                "tr_kl_loss": kl_estimate(log_probs, before),
                "ratio": ratios(log_probs, before),
            }

        terms = {"trpa_loss": Term(1), "tr_kl_loss": Term(tokens, config.tr_kl_coef), "ratio": Term(tokens, 0)}
        objective = Objective(groups, terms, loss, {"temperature": config.temperature})
        return self._update("actor", objective) | {"pairs": pairs}

    def _mean_log_ratios(self, batch: Experience, first: bool) -> Tensor:
        """[responses] g, the mean of log pi - log pi_ref under the weights as they are now."""
        config, now = self.config, [rollout.log_probs for rollout in batch.rollouts]
        if not first:
            rows = score(
                self.actor, batch.groups, self._world, config.micro_batch_tokens, temperature=config.temperature
            )
            now = per_sample([rollout.sample for rollout in batch.rollouts], rows)
        pairs = zip(now, batch.rollouts, strict=True)
        return torch.stack([(own - rollout.log_probs + rollout.log_ratios).mean() for own, rollout in pairs])

    def _logits(self, samples: list[Sample], log_ratios: Tensor) -> tuple[int, Tensor]:
        """The number of pairs, and the logits that the loss is a mean over."""
        config, groups = self.config, by_prompt(samples)
        by_rule = [self._has_rule_levels(group) for group in groups]
        own = (
            [sample.level for sample in group] if rule else levels_by_order(group, config.unfinished_penalty)
            for group, rule in zip(groups, by_rule, strict=True)
        )
        levels = torch.tensor([level for group in own for level in group])
        numbers = torch.tensor([number for number, group in enumerate(groups) for _ in group])
        if len(logits := pair_logits(log_ratios, levels, numbers, config.beta, config.anisotropy)):
            return len(logits), logits
        # Without a pair only a rule's levels mean something: by order, a group's best is level 1 however bad it is.
        return 0, unpaired_logits(log_ratios, levels)[torch.tensor(by_rule)[numbers]]

    def _has_rule_levels(self, group: Sequence[Sample]) -> bool:
        config, levelled = self.config, all(sample.level is not None for sample in group)
        if config.levels == "rule" and not levelled:
            raise CoachError("levels is 'rule', but no rule gave a level to some samples: add a rule, or use 'order'")
        if config.levels != "auto":
            return config.levels == "rule"
        alone = all(sum(value is not None for value in sample.scores.values()) == 1 for sample in group)
        return levelled and alone and not config.unfinished_penalty


def levels_by_order(group: Sequence[Sample], unfinished_penalty: float) -> list[int]:
    """1 for the group's highest score, 2 for the next, and so on."""
    scores = [sample.penalised(unfinished_penalty) for sample in group]
    order = sorted(set(scores), reverse=True)
    return [order.index(own) + 1 for own in scores]
