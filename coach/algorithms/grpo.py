"""Group relative policy optimisation (arXiv 2402.03300). DAPO, Dr. GRPO, RLOO and REINFORCE++ are settings of it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from coach.algorithms import (
    CoachError,
    Experience,
    Frozen,
    GroupConfig,
    Objective,
    OnlineAlgorithm,
    Rollout,
    Sample,
    Term,
    Trained,
    by_prompt,
    clipped_loss,
    kl_estimate,
    load_function,
    ratios,
    users_code,
)


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(GroupConfig):
    """GRPO."""

    advantage: str = "grpo"
    """From a group's scores to their advantages: grpo (less the mean, over the deviation), dr_grpo (less the mean),
    rloo (less the mean of the others), or file.py:function. reinforce_pp (less each token's remaining KL) and
    reinforce_pp_baseline (less the mean) are then standardised over the step's tokens."""

    policy_loss: str = "clipped"
    """The loss on a response's tokens: clipped (PPO's), or file.py:function."""

    loss_average: Literal["token", "response", "constant"] = "token"
    """What the loss is a mean over: all tokens, each response's tokens and then the responses, or (Dr. GRPO)
    max_new_tokens for each response."""

    eps_clip: float = 0.2
    """How far the probability ratio may move from 1 before its gradient stops."""

    eps_clip_high: float | None = None
    """The same for a rising ratio alone. DAPO has 0.28. By default, eps_clip."""

    dual_clip: float | None = None
    """Where the advantage is negative, the gradient also stops at a probability ratio above this, such as 3."""

    kl_coef: float = 0.001
    """The weight of the KL to the reference in the loss. With 0, no reference is loaded."""

    kl_form: Literal["low_var_kl", "kl", "abs", "mse"] = "low_var_kl"
    """With u = log pi_ref - log pi for a token: e^u - u - 1, -u, |u|, or u^2 / 2."""

    ref_sync_steps: int | None = None
    """Move the reference toward the policy every so many steps. By default it stays as it is."""

    ref_sync_alpha: float = 1.0
    """The policy's share in the reference after such a move."""

    entropy_coef: float = 0.0
    """The weight of the policy's entropy, which is taken off the loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "kl_coef", "entropy_coef")
        self.check_positive("eps_clip", "eps_clip_high")
        self.check_at_least(1, "ref_sync_steps")
        self.check_positive("ref_sync_alpha")
        self.check_within(0, 1, "ref_sync_alpha")
        self.check_at_least(1 + (self.eps_clip_high or self.eps_clip), "dual_clip")
        if not self.kl_coef:
            self.refuse("with a kl_coef of 0", "kl_form", "ref_sync_steps")
        if not self.ref_sync_steps:
            self.refuse("without ref_sync_steps", "ref_sync_alpha")
        if not self.compares_samples:
            self.refuse("on reinforce_pp, which compares all of a step's tokens", "kl_form", "replace_equal_groups")
        if self.policy_loss != "clipped":
            self.refuse("on a policy_loss of your own", "dual_clip", advice="clip in it")
        if self.policy_loss != "clipped" and (self.is_set("eps_clip") or self.eps_clip_high):
            raise CoachError("eps_clip and eps_clip_high have no effect on a policy_loss of your own: clip in it")
        if self.loss_average == "constant" and not self.max_new_tokens:
            raise CoachError("loss_average constant divides by max_new_tokens: set that")

    @property
    def compares_samples(self) -> bool:
        return self.advantage != "reinforce_pp"


# From the rewards of one prompt's responses to their advantages. All are [responses].


def dr_grpo(rewards: Tensor) -> Tensor:
    """Each reward minus the mean. The first is subtracted beforehand, so that equal rewards give exactly 0."""
    shifted = rewards - rewards[0]
    return shifted - shifted.mean()


def grpo(rewards: Tensor) -> Tensor:
    """Each reward minus the mean, divided by the sample standard deviation."""
    centred = dr_grpo(rewards)
    return centred / (centred.norm() / max(1, len(rewards) - 1) ** 0.5 + 1e-6)


def rloo(rewards: Tensor) -> Tensor:
    """Each reward minus the mean of the others."""
    return dr_grpo(rewards) * len(rewards) / max(1, len(rewards) - 1)


ADVANTAGES: dict[str, Callable[[Tensor], Tensor]] = {
    "grpo": grpo,
    "dr_grpo": dr_grpo,
    "rloo": rloo,
    "reinforce_pp": torch.clone,
    "reinforce_pp_baseline": dr_grpo,
}


class GRPO(OnlineAlgorithm[GRPOConfig]):
    """Train a policy on how a prompt's responses compare."""

    models = {"actor": Trained(), "reference": Frozen()}
    lr = 1e-5
    off_policy_settings = ("eps_clip", "eps_clip_high", "dual_clip")

    def __init__(self, config: GRPOConfig) -> None:
        super().__init__(config)
        self.needs_reference = config.kl_coef > 0
        # In a step's only update the policy is still the old policy, so that update's forward pass gives both.
        self.needs_old_log_probs = not config.has_one_update() or (self.needs_reference and not config.compares_samples)
        self._kl_coef = config.kl_coef * config.compares_samples
        """That in the loss. REINFORCE++ has the KL in the reward."""
        self._advantage = load_function("advantage", config.advantage, ADVANTAGES)
        self._policy_loss = load_function("policy_loss", config.policy_loss, {"clipped": clipped_loss})

    def advantages(self, experience: Experience, samples: Sequence[Sample]) -> Iterator[Rollout]:
        """One advantage for all tokens of a response. A sample that is not learned from still counts in its group."""
        advantages: dict[int, float] = {}
        for group in by_prompt(samples):
            advantages |= zip(map(id, group), self.group_advantages(list(map(self.reward, group))), strict=True)
        return (rollout.with_advantage(advantages[id(rollout.sample)]) for rollout in experience.rollouts)

    def prepare(self, rollouts: list[Rollout]) -> list[Rollout]:
        if self.config.advantage not in ("reinforce_pp", "reinforce_pp_baseline"):
            return rollouts
        penalty = self.config.kl_coef - self._kl_coef
        returns = [one.advantages - penalty * one.log_ratios.flip(0).cumsum(0).flip(0) for one in rollouts]
        standardised = grpo(torch.cat(returns).double()).float().split(list(map(len, returns)))
        return [replace(one, advantages=own) for one, own in zip(rollouts, standardised, strict=True)]

    def end_step(self) -> None:
        if self.config.ref_sync_steps and self.trainer.step % self.config.ref_sync_steps == 0:
            self.sync_reference(self.config.ref_sync_alpha)

    def check_run(self, steps: int) -> None:
        if self.config.ref_sync_steps:
            self.trainer.frozen["reference"].check_following(self.config.ref_sync_alpha)

    def objectives(self, batch: Experience) -> Iterator[Objective]:
        config, tokens, on_policy = self.config, batch.tokens, not self.needs_old_log_probs
        has_reference = batch.rollouts[0].reference_log_probs is not None

        def loss(
            log_probs: Tensor,
            old: Tensor,
            reference: Tensor,
            advantages: Tensor,
            weights: Tensor,
            rows: Tensor,
            entropy: Tensor | None = None,
        ) -> dict[str, Tensor]:
            old = log_probs.detach() if on_policy else old
            losses, logged = {}, {"ratio": ratios(log_probs, old)}
            if self._policy_loss is clipped_loss:
                losses["policy_loss"], logged["clipped_share"] = clipped_loss(
                    log_probs, old, advantages, config.eps_clip, config.eps_clip_high, config.dual_clip
                )
            else:
                losses["policy_loss"] = self._custom_loss(rows, log_probs, old, advantages)
            if self._kl_coef:
                losses["kl_loss"] = kl_estimate(log_probs, reference, config.kl_form)
            if entropy is not None and config.entropy_coef:
                losses["entropy_loss"] = -entropy
            if entropy is not None and on_policy:
                logged |= {"entropy": entropy} | ({"kl": old - reference} if has_reference else {})
            return {name: weights * values for name, values in losses.items()} | logged

        counts = {"token": tokens, "response": len(batch), "constant": len(batch) * (config.max_new_tokens or 0)}
        coefficients = {"policy_loss": 1.0, "kl_loss": self._kl_coef, "entropy_loss": config.entropy_coef}
        terms = {name: Term(counts[config.loss_average], value) for name, value in coefficients.items() if value}
        terms |= {"ratio": Term(tokens, 0)}
        terms |= {"clipped_share": Term(tokens, 0)} if self._policy_loss is clipped_loss else {}
        if on_policy:  # no pass of the old policy has measured these
            terms |= {"entropy": Term(tokens, 0)} | ({"kl": Term(len(batch), 0)} if has_reference else {})
        inputs = {
            "old": batch.per_token(lambda rollout: rollout.log_probs),
            "reference": batch.per_token(lambda rollout: rollout.reference_log_probs if has_reference else 0),
            "advantages": batch.per_token(lambda rollout: rollout.advantages),
            "weights": batch.per_token(lambda one: 1 / one.sample.length if config.loss_average == "response" else 1),
            "rows": torch.repeat_interleave(batch.lengths),
        }
        entropy: bool | Literal["logged"] = True if config.entropy_coef else "logged" if on_policy else False
        yield Objective(batch.groups, loss, terms, inputs, temperature=config.temperature, entropy=entropy)

    def learns_from_ties(self, samples: Sequence[Sample]) -> bool:
        built_in = self._policy_loss is clipped_loss and self._advantage in ADVANTAGES.values()
        return not (built_in and self.config.compares_samples) or bool(self.config.entropy_coef)

    # A user's functions.

    def group_advantages(self, rewards: list[float]) -> list[float]:
        """What the advantage function gives for one group, if that is a finite number for each response."""
        with users_code(f"the advantage function failed on the scores {rewards}"):
            advantages = torch.as_tensor(self._advantage(torch.tensor(rewards, dtype=torch.float64)))
        if advantages.shape != (len(rewards),) or not advantages.isfinite().all():
            raise CoachError(
                f"the advantage function gave {advantages.tolist()} for the scores {rewards}: it must give a finite "
                "number for each"
            )
        return advantages.tolist()

    def _custom_loss(self, rows: Tensor, *tensors: Tensor) -> Tensor:
        """[tokens] The policy_loss on each response's part of `tensors`. One number stands for each of its tokens."""
        lengths, losses = rows.unique_consecutive(return_counts=True)[1].tolist(), []
        for log_probs, *others in zip(*(tensor.split(lengths) for tensor in tensors), strict=True):
            with users_code("the policy_loss failed"):
                loss = self._policy_loss(log_probs, *others)
            if not (isinstance(loss, Tensor) and loss.requires_grad and loss.shape in ((), log_probs.shape)):
                raise CoachError(
                    f"the policy_loss gave {loss!r} for a response of {len(log_probs)} tokens. It must give a tensor "
                    "that depends on the log-probabilities, with one value or one for each token"
                )
            losses.append(loss.expand_as(log_probs))
        return torch.cat(losses)
