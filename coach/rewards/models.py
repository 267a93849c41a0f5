"""Models as rewards: a `RewardModel`, or a transformers sequence classifier."""

import logging
import math
import re
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from coach.config.data import DataConfig
from coach.data import Continuation, Encoder, Group, Tokens
from coach.errors import CoachError
from coach.models import RewardModel, adapter, families, loading, origin
from coach.models.score_heads import ScoreStatistics, statistics_of
from coach.rewards.answers import reply_text
from coach.rewards.base import Content, Reward, check_score, short_repr
from coach.strategies import Strategy
from coach.strategies.prepared import PreparedModel, score
from coach.strategies.world import World

log = logging.getLogger(__name__)

_MICRO_BATCH_TOKENS = 4096
_CLASSIFIER_BATCH_SIZE = 16

_GOOD_LABEL = re.compile(
    r"pos|positive|good|helpful|harmless|safe|benign|correct|acceptable|polite|chosen|preferred"
    r"|(?:non|not|no)[-_ ]?(?:toxic|hate|hateful|offensive|harmful|abusive|spam)"
)


class ModelReward(Reward):
    """The score of a `RewardModel`. Without a tokenizer it reads the actor's ids."""

    def __init__(
        self,
        model: RewardModel | PreparedModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        source: str | None = None,
    ) -> None:
        self.model, self.source = model, source
        self.tokenizer: PreTrainedTokenizerBase = tokenizer
        self.name = Path(source).name if source else "reward_model"
        self._encoder = None if tokenizer is None else Encoder(tokenizer, DataConfig())
        config = model.model.config
        stored = source is not None or loading.is_classifier(config)
        self._scores_after_eos = getattr(config, "scores_after_eos", not stored)
        self._trained_elsewhere = not self._scores_after_eos and statistics_of(config) is None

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

    def reads_ids_of(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int) -> bool:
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
        return not self._trained_elsewhere or _ids(self.group(probe, reply)) == _ids(encoder.group(probe, [reply]))

    def __call__(
        self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any
    ) -> list[float | None]:
        groups = [self.group(*sample) for sample in zip(prompts, completions, strict=True)]
        scores = self.score_groups(groups, World.alone())
        return [check_score(self.name, *sample) for sample in zip(scores, prompts, completions, strict=True)]

    def score_groups(self, groups: Sequence[Group], world: World, budget: int | None = None) -> list[float]:
        """A score for each continuation."""
        longest = max((len(group.prefix) + len(c.ids) for group in groups for c in group.continuations), default=0)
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
        elif self._trained_elsewhere and self.tokenizer.chat_template:
            reply = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
            ids = list(self.tokenizer.apply_chat_template([*prompt, *reply], return_dict=False))
        pad_id = getattr(self.model.model.config.get_text_config(), "pad_token_id", None)
        while self._trained_elsewhere and ids and ids[-1] == pad_id:  # it pools at the last token that is no padding
            ids.pop()
        if len(ids) > 1:
            return Group(tuple(ids[:-1]), (Continuation.of(tuple(ids[-1:])),))
        return encoder.group(prompt, [completion]).last_turns()


def _ids(group: Group) -> Tokens:
    return group.prefix + group.continuations[-1].ids


def label_index(config: PretrainedConfig, name: str, label: str | int | None) -> int:
    """The output of a classifier that `label` names, by default the one that is plainly good."""
    labels = {str(text).lower(): index for index, text in config.id2label.items()}
    if label is None:
        good = [index for text, index in labels.items() if len(labels) == 1 or _GOOD_LABEL.fullmatch(text)]
        if len(good) != 1:
            raise CoachError(
                f"the classifier {name} has the labels {', '.join(labels)}: say which to reward, with --reward_label, "
                "or in Python with load_reward's label"
            )
        return good[0]
    choices = {str(index): index for index in range(-len(labels), len(labels))} | labels
    if str(label).lower() not in choices:
        raise CoachError(f"the classifier {name} has no label {label!r}; it has {', '.join(labels)}")
    return choices[str(label).lower()]


class ClassifierReward(Reward):
    """A sequence classifier on prompt and completion together: one label's probability, or a lone output's logit."""

    def __init__(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, name: str, label: str | int | None
    ) -> None:
        self.model, self.tokenizer, self.name = model, tokenizer, name
        self._label = label_index(model.config, name, label)
        self._limit = min(families.position_limit(model.config) or 2**30, tokenizer.model_max_length)
        # A decoder finds a row's last token by its pad id, so rows are batched only if the tokenizer pads with that id.
        pad_id = getattr(model.config, "pad_token_id", None)
        self._batch_size = _CLASSIFIER_BATCH_SIZE if pad_id is not None and pad_id == tokenizer.pad_token_id else 1
        tokenizer.truncation_side, tokenizer.padding_side = "left", "right"
        self._warned = False

    def __call__(
        self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any
    ) -> list[float | None]:
        samples = list(zip(prompts, completions, strict=True))
        scores: list[float] = []
        # A chat template writes the special tokens itself, and plain text gets them from the tokenizer.
        for templated, run in groupby(samples, key=lambda sample: self._is_templated(sample[0])):
            texts = [self._text(*sample) for sample in run]
            for start in range(0, len(texts), self._batch_size):
                scores += self._scores(texts[start : start + self._batch_size], add_special_tokens=not templated)
        return [check_score(self.name, score, *sample) for score, sample in zip(scores, samples, strict=True)]

    @torch.no_grad()
    def _scores(self, texts: list[str], add_special_tokens: bool) -> list[float]:
        inputs = self.tokenizer(
            texts,
            add_special_tokens=add_special_tokens,
            padding=self._batch_size > 1,
            truncation=True,
            max_length=self._limit,
            return_tensors="pt",
        )
        if inputs["input_ids"].shape[1] == self._limit and not self._warned:
            self._warned = True
            log.warning("the classifier %s reads only the last %d tokens of a sample", self.name, self._limit)
        logits = self.model(**inputs.to(self.model.device)).logits.float()
        independent = self.model.config.problem_type == "multi_label_classification"
        outputs = logits if logits.shape[1] == 1 else logits.sigmoid() if independent else logits.softmax(dim=1)
        return outputs[:, self._label].tolist()

    def _is_templated(self, prompt: Content) -> bool:
        return not isinstance(prompt, str) and bool(self.tokenizer.chat_template)

    def _text(self, prompt: Content, completion: Content) -> str:
        if (text := reply_text(completion)) is None:
            raise CoachError(
                f"the classifier {self.name} reads texts or messages, not {short_repr(completion)}. In training it "
                "needs a tokenizer that decodes"
            )
        if isinstance(prompt, str):
            return prompt + text
        reply = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        if self._is_templated(prompt):
            return self.tokenizer.apply_chat_template([*prompt, *reply], tokenize=False)
        return "\n".join(message["content"] for message in (*prompt, *reply))


def is_classifier(name: str | Path) -> bool:
    """Whether the model `name` scores through transformers' own classifier, and not as a `RewardModel`."""
    config = loading.load_config(name)
    if not loading.is_classifier(config) or adapter.is_adapter(name):
        return False
    return not (config.num_labels == 1 and families.score_classifier(config))


def load_model_reward(name: str | Path, strategy: Strategy | None, label: str | int | None) -> Reward:
    """The classifier or the reward model `name`, which `strategy` has yet to prepare."""
    if is_classifier(name):
        model = loading.load_weights(AutoModelForSequenceClassification, name)
        return ClassifierReward(model, loading.load_tokenizer(name), Path(name).name, label)
    with strategy.model_init_context() if strategy else nullcontext():
        body, head = loading.load_body_and_head(name)
        if head is None:
            raise _missing_head(name)
        model = RewardModel(body, head)
    return ModelReward(model, loading.load_tokenizer(name), str(name))


def check_reward_model(name: str, label: str | int | None) -> None:
    """Refuse what `load_model_reward` would, without loading weights."""
    if is_classifier(name):
        label_index(loading.load_config(name), Path(name).name, label)
    if not loading.has_head(name):
        raise _missing_head(name)


def _missing_head(name: str | Path) -> CoachError:
    return CoachError(f"{name} has no head weights, so its scores would be random: train it with `coach rm`")


def saved_tokenizer(model: RewardModel) -> PreTrainedTokenizerBase | None:
    """The one that `model` was trained with in this process, or else the one beside its weights."""
    tokenizer, source = getattr(model, "tokenizer", None), origin.of(model.model).name
    if tokenizer is None and source:
        with suppress(CoachError):  # the folder has weights alone, so the model reads the actor's ids
            return loading.load_tokenizer(source)
    return tokenizer


def critic_source(pretrain: str, reward_models: Iterable[str]) -> str:
    """What a critic starts from: the first reward model that reads the actor's ids, or the actor. Loads no weights."""
    return next((name for name in reward_models if not is_classifier(name) and _reads_ids(name, pretrain)), pretrain)


def _reads_ids(name: str, actor: str) -> bool:
    size, actor_size = (loading.load_config(model).get_text_config().vocab_size for model in (name, actor))
    if size < actor_size:
        return False
    try:
        return loading.load_tokenizer(name).get_vocab() == loading.load_tokenizer(actor).get_vocab()
    except CoachError:  # a memory estimate may have nothing but configs
        return size == actor_size
