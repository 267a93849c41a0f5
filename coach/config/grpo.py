"""The settings of the trainers that compare a prompt's responses with each other."""

from dataclasses import dataclass
from typing import Literal

from coach.config.online import OnlineConfig
from coach.errors import CoachError

KLForm = Literal["low_var_kl", "kl", "abs", "mse"]


@dataclass(frozen=True, kw_only=True)
class GroupConfig(OnlineConfig):
    """Groups of responses."""

    batch_size: int = 8
    """Prompts in a step, over all ranks."""

    num_samples: int = 8
    """Responses to each prompt."""

    mini_batch_size: int = 256
    """Responses in one update, over all ranks. A smaller batch is one update."""

    leave_out_truncated: bool = False
    """Learn nothing from a response that runs into its limit."""

    replace_equal_groups: bool = False
    """Draw another prompt in place of one whose responses all score the same, as DAPO does."""

    replace_rounds: int = 10
    """With replace_equal_groups: the most further rounds of sampling in a step. Then it learns from what it has."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._within(1, 10_000, "replace_rounds")
        if self.num_samples < 2 or self.greedy or self.top_k == 1:
            raise CoachError(
                "a prompt's responses are compared with each other, so they must differ: set num_samples to 2 or more, "
                "and sample at a temperature above 0. For a greedy evaluation, set eval_greedy"
            )
        if not self.replace_equal_groups:
            self._refuse("without replace_equal_groups", "replace_rounds")


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(GroupConfig):
    """GRPO."""

    advantage: str = "grpo"
    """From a group's scores to their advantages: grpo (less the mean, over the deviation), dr_grpo (less the mean),
    rloo (less the mean of the others), or file.py:function."""

    policy_loss: str = "clipped"
    """The loss on a response's tokens: clipped (PPO's), or file.py:function."""

    loss_average: Literal["token", "response", "constant"] = "token"
    """What the loss is a mean over: all tokens, each response's tokens and then the responses, or (Dr. GRPO)
    max_new_tokens for each response."""

    eps_clip: float = 0.2
    """How far the probability ratio may move from 1 before its gradient stops."""

    eps_clip_high: float | None = None
    """The same for a rising ratio alone. DAPO has 0.28. By default, eps_clip."""

    kl_coef: float = 0.001
    """The weight of the KL to the reference in the loss. With 0, no reference is loaded."""

    kl_form: KLForm = "low_var_kl"
    """With u = log pi_ref - log pi for a token: e^u - u - 1, -u, |u|, or u^2 / 2."""

    entropy_coef: float = 0.0
    """The weight of the policy's entropy, which is taken off the loss."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(0, "kl_coef", "entropy_coef")
        self._positive("eps_clip", "eps_clip_high")
        if not self.kl_coef:
            self._refuse("with a kl_coef of 0", "kl_form")
        if self.policy_loss != "clipped" and (self.is_set("eps_clip") or self.eps_clip_high):
            raise CoachError("eps_clip and eps_clip_high have no effect on a policy_loss of your own: clip in it")
        if self.loss_average == "constant" and not self.max_new_tokens:
            raise CoachError("loss_average constant divides by max_new_tokens: set that")

    @property
    def needs_reference(self) -> bool:
        return self.kl_coef > 0


@dataclass(frozen=True, kw_only=True)
class TRPAConfig(GroupConfig):
    """TRPA."""

    num_samples: int = 16
    """Responses to each prompt."""

    beta: float = 0.1
    """Scales the difference between the mean log-ratios of a pair's responses."""

    anisotropy: float = 2.5
    """Multiplies beta for a pair whose winner is on level 1."""

    tr_kl_coef: float = 0.001
    """The weight of the KL to the policy that sampled. It acts from a step's second update on."""

    levels: Literal["auto", "rule", "order"] = "auto"
    """Where levels come from: a rule, or the order of a group's scores. auto takes the rule where a group's scores
    are that rule's alone."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._positive("beta", "anisotropy")
        self._at_least(0, "tr_kl_coef")
        if self.mini_batch_size < self.num_samples * self.batch_size and self.mini_batch_size % self.num_samples:
            raise CoachError(
                f"TRPA pairs responses over whole groups, so mini_batch_size {self.mini_batch_size} must be a multiple "
                f"of num_samples {self.num_samples}"
            )
        if self.levels == "rule" and self.unfinished_penalty:
            raise CoachError("unfinished_penalty changes scores, so it has no effect with levels from a rule")
