"""Models with a scalar head: the critic, and the reward model."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from coach.config.model import TuningConfig, loading_from
from coach.data.groups import Group
from coach.models import families, tuning
from coach.models.experts import Routing
from coach.models.head import plain
from coach.models.loading import load_body_and_head
from coach.models.scorer import Scorer
from coach.models.statistics import ScoreStatistics, set_statistics, statistics_of


class ValueModel(Scorer):
    """The body of a transformers model under `value_head`, by default a new linear layer.

    The further keywords are the `lora_*` settings, `quantize` and so on.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        value_head: nn.Module | None = None,
        lora_rank: int = 0,
        lora_train_bias: Any = "none",
        *,
        checkpoint: bool = False,
        **lora_options: Any,
    ) -> None:
        settings = TuningConfig(lora_rank=lora_rank, lora_train_bias=lora_train_bias, **lora_options)
        super().__init__(families.body_of(model), settings, checkpoint)
        self.value_head = _new_head(self.model) if value_head is None else value_head.float()
        self._check_scoring_path()
        self._freeze_unused()

    def forward(self, groups: Sequence[Group], routing: Routing | None = None) -> Tensor:
        """The head's outputs, in order: fp32 [weighted tokens] for a critic, [continuations] for a reward model."""
        states = self.scored_states(groups, routing).to(next(self.value_head.parameters()).dtype)
        return plain(self.value_head(states)).float().flatten().clone()  # FSDP wants no view


class Critic(ValueModel):
    """Gives the value of the state just before each weighted token."""

    @staticmethod
    def from_pretrained(
        name: str | Path,
        *,
        from_scratch: bool = False,
        revision: str | None = None,
        base: str | Path | None = None,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> "Critic":
        """Load a reward model or critic with its head, or any causal transformers model under a new one."""
        source = loading_from(name, revision=revision, base=base, trust_remote_code=trust_remote_code)
        with source, tuning.loading_for(options.get("quantize")):
            return Critic(*load_body_and_head(name, from_scratch), **options)


class RewardModel(ValueModel):
    """Gives each continuation a score, read at its last token."""

    per_token = False

    @property
    def statistics(self) -> ScoreStatistics | None:
        """The mean and the standard deviation of its scores on the pairs that it was trained on, if they are known."""
        return statistics_of(self.model.config)

    def set_statistics(self, statistics: ScoreStatistics | None) -> None:
        """Store them, to be exported with the model. None forgets those of weights that have changed."""
        set_statistics(self.model.config, statistics)

    @staticmethod
    def from_pretrained(
        name: str | Path,
        *,
        from_scratch: bool = False,
        revision: str | None = None,
        base: str | Path | None = None,
        trust_remote_code: bool = False,
        **options: Any,
    ) -> "RewardModel":
        """Load a reward model with its head, or any causal transformers model under a new one."""
        source = loading_from(name, revision=revision, base=base, trust_remote_code=trust_remote_code)
        with source, tuning.loading_for(options.get("quantize")):
            return RewardModel(*load_body_and_head(name, from_scratch), **options)


def _new_head(body: PreTrainedModel) -> nn.Linear:
    # Without a bias, like transformers' `score` layer. Nearly zero, so that early advantages are the rewards.
    width = families.hidden_width(body.config)
    head = nn.Linear(width, 1, bias=False, device=body.device)
    nn.init.normal_(head.weight, std=0.1 / width)
    return head
