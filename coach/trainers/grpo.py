"""Group relative policy optimisation, and its variants as settings."""

from pathlib import Path
from typing import Any

from torch import Tensor

from coach.callbacks.dispatch import reads_new_experience
from coach.config.grpo import GRPOConfig
from coach.data.batching import MicroBatch
from coach.experience import Experience
from coach.losses.kl import kl_estimate
from coach.losses.ppo import policy_loss, ratios
from coach.models.head import Entropy
from coach.strategies.passes import by_continuation
from coach.trainers.grouped import GroupTrainer
from coach.trainers.objective import Objective, Term, take, trained_tokens
from coach.trainers.own_loss import load_policy_loss, per_response


class GRPOTrainer(GroupTrainer[GRPOConfig]):
    """Trains an `Actor` against `reward`, or in `env`. `reference=None` is the actor as `fit` finds it.

    The further keywords are fields of `GRPOConfig`. Here `advantage` and `policy_loss` may also be functions.
    """

    _defaults = GRPOConfig()

    def fit(self, data: Any = None, eval_data: Any = None, resume_from: str | Path | None = None) -> None:
        self._own_loss = load_policy_loss(self.config.policy_loss)
        self._experience_is_read = any(self._world.all_gather(any(map(reads_new_experience, self.callbacks))))
        super().fit(data, eval_data, resume_from)

    def _update_scores_policy(self) -> bool:
        """In a step's only update the policy is still the old policy, so that update's forward pass gives both."""
        return self._one_update and not self._experience_is_read

    def _learn_from(self, batch: Experience, first: bool) -> dict[str, float]:
        config, groups = self.config, batch.groups
        on_policy, seen = self._update_scores_policy(), list[tuple[MicroBatch, Tensor]]()
        entropy: Entropy = True if config.entropy_coef else "logged" if on_policy else False
        old, advantages = batch.per_row(lambda own: own.log_probs), batch.per_row(lambda own: own.advantages)
        reference = batch.per_row(lambda own: own.reference_log_probs) if config.kl_coef else []
        weights = batch.per_row(lambda own: 1 / len(own.log_probs) if config.loss_average == "response" else 1)

        def loss(outputs: Tensor, micro: MicroBatch) -> dict[str, Tensor]:
            seen.append((micro, outputs.detach()))
            log_probs = outputs[:, 0] if entropy else outputs
            before = log_probs.detach() if on_policy else take(old, micro, log_probs)
            given = log_probs, before, take(advantages, micro, log_probs)
            logged, parts = {"ratio": ratios(*given[:2])}, {}
            if self._own_loss:
                parts["policy_loss"] = per_response(self._own_loss, given, [len(old[row]) for row in micro.rows])
            else:
                parts["policy_loss"], logged["clipped_share"] = policy_loss(
                    *given, config.eps_clip, config.eps_clip_high
                )
            if config.kl_coef:
                parts["kl_loss"] = kl_estimate(log_probs, take(reference, micro, log_probs), config.kl_form)
            if config.entropy_coef:
                parts["entropy_loss"] = -outputs[:, 1]
            weight = take(weights, micro, log_probs)
            return logged | {name: part * weight for name, part in parts.items()}

        tokens = trained_tokens(groups)
        counts = {"token": tokens, "response": len(batch), "constant": len(batch) * (config.max_new_tokens or 0)}
        coefficients = {"policy_loss": 1.0, "kl_loss": config.kl_coef, "entropy_loss": config.entropy_coef}
        terms = {name: Term(counts[config.loss_average], value) for name, value in coefficients.items() if value}
        terms |= dict.fromkeys(["ratio"] if self._own_loss else ["ratio", "clipped_share"], Term(tokens, 0))
        options = {"temperature": config.temperature, "entropy": entropy}
        metrics = self._update("actor", Objective(groups, terms, loss, options))
        if on_policy:
            batch.fill(by_continuation(seen, self._world))
        return metrics
