"""The formulas that several methods share. Each gives a value for each token or pair; the loop sums and divides."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

LOG_RATIO_LIMIT = 20.0  # keeps the ratio, and so the loss and its gradient, finite


def ratios(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """pi / pi_old."""
    return (log_probs - old_log_probs).clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()


def clipped_loss(
    log_probs: Tensor,
    old_log_probs: Tensor,
    advantages: Tensor,
    eps_clip: float,
    eps_clip_high: float | None = None,
    dual_clip: float | None = None,
) -> tuple[Tensor, Tensor]:
    """max(-A * ratio, -A * clip(ratio, 1 - eps_clip, 1 + eps_clip_high)), and where it is clipped.

    Where A is negative, `dual_clip` bounds the ratio from above.
    """
    ratio = ratios(log_probs, old_log_probs)
    free, clipped = -advantages * ratio, -advantages * ratio.clamp(1 - eps_clip, 1 + (eps_clip_high or eps_clip))
    loss, is_clipped = torch.where(clipped > free, clipped, free), clipped > free
    if dual_clip is None:
        return loss, is_clipped
    above = (advantages < 0) & (ratio > dual_clip)
    return torch.where(above, -advantages * dual_clip, loss), is_clipped | above


def kl_estimate(log_probs: Tensor, other_log_probs: Tensor, form: str = "low_var_kl") -> Tensor:
    """With u = log pi_other - log pi: low_var_kl is e^u - u - 1 up to 10, kl is -u, abs is |u|, and mse is u^2 / 2."""
    u = other_log_probs - log_probs
    if form == "low_var_kl":
        u = u.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT)
        return (u.expm1() - u).clamp(max=10)
    return {"kl": -u, "abs": u.abs(), "mse": u.square() / 2}[form]


def sigmoid_loss(margins: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """-log sigmoid(margin), where each label is taken to be wrong with the probability `label_smoothing`."""
    return -(1 - label_smoothing) * logsigmoid(margins) - label_smoothing * logsigmoid(-margins)


def wins(margins: Tensor) -> Tensor:
    """1 where the chosen side is ahead, and 0 where it is behind. A tie is a half, as a coin would get."""
    return (margins.detach().sign() + 1) / 2


PAIR_METRICS = ("accuracy", "margin", "chosen_reward", "rejected_reward")


def pair_metrics(chosen: Tensor, rejected: Tensor) -> dict[str, Tensor]:
    """What is logged about pairs, from the reward of each side."""
    return dict(zip(PAIR_METRICS, (wins(chosen - rejected), chosen - rejected, chosen, rejected), strict=True))
