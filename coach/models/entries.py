"""ColossalChat's model classes: one family each, built from a name, from a config, or from the family's defaults."""

from copy import deepcopy
from pathlib import Path
from typing import Any, ClassVar

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedConfig

from coach.config.base import names_of
from coach.config.model import SourceConfig, loading_from
from coach.errors import CoachError
from coach.models import tuning
from coach.models.actor import Actor
from coach.models.loading import load_body_and_head, load_config, load_language_model, quietly
from coach.models.value import Critic, RewardModel


class _Entry:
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
        source = {name: lora_options.pop(name) for name in names_of(SourceConfig) if name in lora_options}
        if source and pretrained is None:
            raise CoachError(f"{min(source)} has no effect without `pretrained`: leave it out")
        if config is None:
            config = AutoConfig.for_model(self.family) if pretrained is None else load_config(pretrained, **source)
        if config.model_type != self.family:
            raise CoachError(
                f"{type(self).__name__} takes a {self.family} model, but {pretrained or 'the config'} is a "
                f"{config.model_type}: name the right family, or use `from_pretrained`, which takes any"
            )
        parts: tuple[Any, ...]
        if pretrained is None:
            auto = AutoModelForCausalLM if isinstance(self, Actor) else AutoModel
            with quietly():
                parts = (auto.from_config(deepcopy(config), dtype=torch.float32),)
        else:
            with loading_from(pretrained, **source), tuning.loading_for(lora_options.get("quantize")):
                parts = (
                    (load_language_model(pretrained),) if isinstance(self, Actor) else load_body_and_head(pretrained)
                )
        options = {"checkpoint": checkpoint, "lora_rank": lora_rank, "lora_train_bias": lora_train_bias}
        super().__init__(*parts, **options, **lora_options)


class GPTActor(_Entry, Actor):
    """A GPT-2 actor."""

    family = "gpt2"


class GPTCritic(_Entry, Critic):
    """A GPT-2 critic."""

    family = "gpt2"


class GPTRM(_Entry, RewardModel):
    """A GPT-2 reward model."""

    family = "gpt2"


class BLOOMActor(_Entry, Actor):
    """A BLOOM actor."""

    family = "bloom"


class BLOOMCritic(_Entry, Critic):
    """A BLOOM critic."""

    family = "bloom"


class BLOOMRM(_Entry, RewardModel):
    """A BLOOM reward model."""

    family = "bloom"


class OPTActor(_Entry, Actor):
    """An OPT actor."""

    family = "opt"


class OPTCritic(_Entry, Critic):
    """An OPT critic."""

    family = "opt"


class OPTRM(_Entry, RewardModel):
    """An OPT reward model."""

    family = "opt"


class RoBERTaActor(_Entry, Actor):
    """A RoBERTa actor, made causal."""

    family = "roberta"


class RoBERTaCritic(_Entry, Critic):
    """A RoBERTa critic, made causal."""

    family = "roberta"


class RoBERTaRM(_Entry, RewardModel):
    """A RoBERTa reward model. It attends both ways, unless its config makes it a decoder."""

    family = "roberta"


class LlamaActor(_Entry, Actor):
    """A Llama actor."""

    family = "llama"


class LlamaCritic(_Entry, Critic):
    """A Llama critic."""

    family = "llama"


class LlamaRM(_Entry, RewardModel):
    """A Llama reward model."""

    family = "llama"
