"""A sequence classifier as a reward."""

import logging
import re
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import torch

from coach.errors import CoachError
from coach.models import families
from coach.rewards.base import Content, Reward, checked, clip
from coach.rewards.replies import reply_of

log = logging.getLogger(__name__)

_CLASSIFIER_ROWS = 16

_GOOD_LABEL = re.compile(
    r"pos|positive|good|helpful|harmless|safe|benign|correct|acceptable|polite|chosen|preferred"
    r"|(?:non|not|no)[-_ ]?(?:toxic|hate|hateful|offensive|harmful|abusive|spam)"
)


def label_index(config: Any, name: str, label: str | int | None) -> int:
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

    def __init__(self, model: Any, tokenizer: Any, name: str, label: str | int | None) -> None:
        self.model, self.tokenizer, self.name = model, tokenizer, name
        self._label = label_index(model.config, name, label)
        self._limit = min(families.position_limit(model.config) or 2**30, tokenizer.model_max_length)
        # A decoder finds a row's last token by its pad id. Unless the tokenizer pads with that id, rows go singly.
        pad_id = getattr(model.config, "pad_token_id", None)
        self._rows = _CLASSIFIER_ROWS if pad_id is not None and pad_id == tokenizer.pad_token_id else 1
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
            for start in range(0, len(texts), self._rows):
                scores += self._scores(texts[start : start + self._rows], add_special_tokens=not templated)
        return [checked(self.name, score, *sample) for score, sample in zip(scores, samples, strict=True)]

    @torch.no_grad()
    def _scores(self, texts: list[str], add_special_tokens: bool) -> list[float]:
        inputs = self.tokenizer(
            texts,
            add_special_tokens=add_special_tokens,
            padding=self._rows > 1,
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
        if (text := reply_of(completion)) is None:
            raise CoachError(
                f"the classifier {self.name} reads texts or messages, not {clip(completion)}. In training it needs a "
                "tokenizer that decodes"
            )
        if isinstance(prompt, str):
            return prompt + text
        reply = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        if self._is_templated(prompt):
            return self.tokenizer.apply_chat_template([*prompt, *reply], tokenize=False)
        return "\n".join(message["content"] for message in (*prompt, *reply))
