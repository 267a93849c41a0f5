"""What the trainers that sample share."""

from dataclasses import dataclass

from coach.config.rollouts import MAX_SAMPLES, EpisodeConfig, ScoringConfig
from coach.config.training import MAX_BATCH_SIZE, TrainConfig
from coach.errors import CoachError


@dataclass(frozen=True, kw_only=True)
class OnlineConfig(TrainConfig, EpisodeConfig, ScoringConfig):
    """Learning from samples."""

    mini_batch_size: int = 16
    """Responses in one update, over all ranks. A smaller batch is one update."""

    ppo_epochs: int = 1
    """Passes over the responses of a step."""

    unfinished_penalty: float = 0.0
    """Taken off the score that is learned from, for a response that runs into its limit."""

    eval_samples: int = 1
    """Responses to each prompt in an evaluation, which reports their mean."""

    eval_greedy: bool = False
    """Evaluate on the likeliest tokens, and not on responses drawn as in training."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._at_least(1, "mini_batch_size", "ppo_epochs", "eval_samples")
        self._within(1, MAX_SAMPLES, "eval_samples")
        self._within(1, MAX_BATCH_SIZE, "mini_batch_size")
        self._within(1, 1000, "ppo_epochs")
        self._at_least(0, "unfinished_penalty")
        if self.batch_size * self.num_samples > MAX_BATCH_SIZE:
            raise CoachError(
                f"a step has at most {MAX_BATCH_SIZE:,} responses, not {self.batch_size * self.num_samples:,}: lower "
                "batch_size or num_samples"
            )
        if self.eval_greedy and self.eval_samples > 1:
            raise CoachError("with eval_greedy all eval_samples would be the same: keep one of the two")

    @property
    def needs_reference(self) -> bool:
        """Whether the loss or the reward looks at the reference."""
        return True

    def check_use(self, *, env: bool, evaluates: bool) -> None:
        """Refuse what has no effect with or without an environment, or without evaluations."""
        if not env:
            self._refuse_episode_settings("without an environment")
        if env and self.unfinished_penalty:
            raise CoachError("unfinished_penalty is for single responses: for an episode, set limit_penalty")
        if not evaluates and (self.eval_greedy or self.eval_samples > 1):
            raise CoachError("eval_greedy and eval_samples have no effect without eval_data or eval_ratio")

    def for_evaluation(self) -> "OnlineConfig":
        """The settings that an evaluation samples with."""
        do_sample = self.do_sample and not self.eval_greedy
        return self.part(OnlineConfig, batch_size=1, num_samples=self.eval_samples, do_sample=do_sample)
