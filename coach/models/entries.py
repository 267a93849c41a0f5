"""ColossalChat's model classes: one family each, built from a name, from a config, or from the family's defaults."""

from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar

from transformers import AutoConfig, PreTrainedConfig

from coach.errors import CoachError
from coach.models.loading import from_config, load_config
from coach.models.roles import Actor, Critic, RewardModel
from coach.models.scorer import Scorer


class _OneFamily(Scorer):
    """ColossalChat's constructor. It comes before the role's class among the bases."""

    family: ClassVar[str]

    def __init__(
        self,
        pretrained: str | Path | None = None,
        config: PreTrainedConfig | None = None,
        checkpoint: bool = False,
        lora_rank: int = 0,
        lora_train_bias: str = "none",
        **lora_options: Any,
    ) -> None:
        if pretrained is not None and config is not None:
            raise CoachError(f"{type(self).__name__} takes `pretrained` or `config`, not both")
        if config is None:
            config = AutoConfig.for_model(self.family) if pretrained is None else load_config(pretrained)
        if config.model_type != self.family:
            raise CoachError(
                f"{type(self).__name__} takes a {self.family} model, but {pretrained or 'the config'} is a "
                f"{config.model_type}: name the right family, or use `from_pretrained`, which takes any"
            )
        if pretrained is None:
            parts: tuple[Any, ...] = (from_config(deepcopy(config), language_model=self.kind == "actor"),)
        else:
            parts = self._load_parts(pretrained, from_scratch=False, quantized=bool(lora_options.get("quantize")))
        lora_options |= {"checkpoint": checkpoint, "lora_rank": lora_rank, "lora_train_bias": lora_train_bias}
        super().__init__(*parts, **lora_options)

    @classmethod
    def from_pretrained(cls, *args: Any, **options: Any) -> Any:
        """A plain `Actor`, `Critic` or `RewardModel`, of any family."""
        role = next(role for role in (Actor, Critic, RewardModel) if role.kind == cls.kind)
        return role.from_pretrained(*args, **options)


class GPTActor(_OneFamily, Actor):
    family = "gpt2"


class GPTCritic(_OneFamily, Critic):
    family = "gpt2"


class GPTRM(_OneFamily, RewardModel):
    family = "gpt2"


class BLOOMActor(_OneFamily, Actor):
    family = "bloom"


class BLOOMCritic(_OneFamily, Critic):
    family = "bloom"


class BLOOMRM(_OneFamily, RewardModel):
    family = "bloom"


class OPTActor(_OneFamily, Actor):
    family = "opt"


class OPTCritic(_OneFamily, Critic):
    family = "opt"


class OPTRM(_OneFamily, RewardModel):
    family = "opt"


class RoBERTaActor(_OneFamily, Actor):
    """A RoBERTa actor, made causal."""

    family = "roberta"


class RoBERTaCritic(_OneFamily, Critic):
    """A RoBERTa critic, made causal."""

    family = "roberta"


class RoBERTaRM(_OneFamily, RewardModel):
    """A RoBERTa reward model. It attends both ways, unless its config makes it a decoder."""

    family = "roberta"


class LlamaActor(_OneFamily, Actor):
    family = "llama"


class LlamaCritic(_OneFamily, Critic):
    family = "llama"


class LlamaRM(_OneFamily, RewardModel):
    family = "llama"
