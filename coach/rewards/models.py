"""A reward model as a reward."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coach.config.data import DataConfig
from coach.data import Continuation, Encoder, Group
from coach.errors import CoachError
from coach.models.loading import is_classifier
from coach.models.statistics import ScoreStatistics, statistics_of
from coach.rewards.base import Content, Reward, checked
from coach.strategies.passes import score
from coach.strategies.world import World

_MICRO_BATCH_TOKENS = 4096


class ModelReward(Reward):
    """The score of a `RewardModel`. Without a tokenizer it reads the actor's ids."""

    def __init__(self, model: Any, tokenizer: Any = None, source: str | None = None) -> None:
        self.model, self.tokenizer, self.source = model, tokenizer, source
        self.name = Path(source).name if source else "reward_model"
        self._encoder = None if tokenizer is None else Encoder(tokenizer, DataConfig())
        config = model.model.config
        stored = source is not None or is_classifier(config)
        self._scores_after_eos = getattr(config, "scores_after_eos", not stored)
        self._from_elsewhere = not self._scores_after_eos and statistics_of(config) is None

    def statistics(self) -> ScoreStatistics:
        """The mean and the standard deviation of its scores, as they were stored when it was trained."""
        match statistics_of(self.model.model.config):
            case {"mean": float() | int() as mean, "std": float() | int() as std} if std > 0 and math.isfinite(mean):
                return ScoreStatistics(mean=mean, std=std)
            case None:
                raise CoachError(
                    f"normalize_reward needs the mean and std of the scores of {self.source or self.name}, which "
                    "`coach rm` stores at the end of a run. Give such a model, or leave the setting out"
                )
            case other:
                raise CoachError(f"the score_statistics of {self.name} need a mean and a std above 0, not {other}")

    def reads_ids_of(self, tokenizer: Any, vocab_size: int) -> bool:
        """Whether ids from `tokenizer` mean the same to this model. A policy may draw any below its `vocab_size`."""
        if self.tokenizer is None or not hasattr(tokenizer, "get_vocab"):
            return True
        return self.model.vocab_size >= vocab_size and tokenizer.get_vocab() == self.tokenizer.get_vocab()

    def shares_template_with(self, encoder: Encoder | None) -> bool:
        """Whether `encoder` writes a conversation as this model saw them in training, if it saw any."""
        if encoder is None or self._encoder is None or not self.tokenizer.chat_template:
            return True
        probe, reply = [{"role": "user", "content": "Hello"}], [{"role": "assistant", "content": "Hello"}]
        if encoder.prompt(probe) != self._encoder.prompt(probe):
            return False
        return not self._from_elsewhere or _ids(self.group(probe, reply)) == _ids(encoder.group(probe, [reply]))

    def __call__(
        self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any
    ) -> list[float | None]:
        groups = [self.group(*sample) for sample in zip(prompts, completions, strict=True)]
        scores = self.score_groups(groups, World.alone())
        return [checked(self.name, *sample) for sample in zip(scores, prompts, completions, strict=True)]

    def score_groups(self, groups: Sequence[Group], world: World, budget: int | None = None) -> list[float]:
        """A score for each continuation."""
        longest = max((len(group.prefix) + len(own.ids) for group in groups for own in group.continuations), default=0)
        if (limit := self.model.position_limit) and longest > limit:
            raise CoachError(
                f"the reward {self.name} reads {limit} tokens, but a sample has {longest}: lower max_length"
            )
        return [float(value) for value in score(self.model, groups, world, budget or _MICRO_BATCH_TOKENS)]

    def group(self, prompt: Content, completion: Content) -> Group:
        """A sample in this model's own tokens."""
        if (encoder := self._encoder) is None:
            raise CoachError("a RewardModel without a tokenizer cannot score text: give load_reward one")
        # coach trains reward models on completions that end in a stop token. Others are read as transformers does.
        ids: list[int] = []
        if isinstance(prompt, str) and not self._scores_after_eos:
            ids = list(self.tokenizer(prompt + completion)["input_ids"])
        elif self._from_elsewhere and self.tokenizer.chat_template:
            reply = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
            ids = list(self.tokenizer.apply_chat_template([*prompt, *reply], return_dict=False))
        pad_id = getattr(self.model.model.config.get_text_config(), "pad_token_id", None)
        while self._from_elsewhere and ids and ids[-1] == pad_id:  # it pools at the last token that is no padding
            ids.pop()
        if len(ids) > 1:
            return Group(tuple(ids[:-1]), (Continuation.of(tuple(ids[-1:])),))
        return encoder.group(prompt, [completion]).last_turns()


def _ids(group: Group) -> tuple[int, ...]:
    return group.prefix + group.continuations[-1].ids
