"""Rows to the prompts that online trainers sample from."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from coach.config.data import DataConfig
from coach.data.cells import refuse_media
from coach.data.groups import Group
from coach.data.id_prompts import ids_of, is_ids, through_callable
from coach.data.id_rows import CONTEXT_MARKS, groups_of_ids
from coach.data.preparing import Preparer
from coach.data.records import Dropped, Example
from coach.data.report import Report
from coach.data.rows import Prompt
from coach.errors import CoachError


class PromptPreparer(Preparer):
    """A row is in any layout, or is ids already. `tokenizer` may be a plain callable, or None for ids."""

    def __init__(self, tokenizer: Any, config: DataConfig, limit: int | None) -> None:
        super().__init__("prompts", tokenizer, config, limit)
        self._plain_callable = callable(tokenizer) and not hasattr(tokenizer, "apply_chat_template")
        if self._plain_callable and (config.chat_template or config.chat_template_kwargs or config.system_prompt):
            raise CoachError(
                "chat_template, chat_template_kwargs and system_prompt need a transformers tokenizer: a plain callable "
                "gets the prompts as they are"
            )

    def takes(self, item: Group | Prompt) -> bool:
        return isinstance(item, Prompt)

    def _encoded(self, value: Any, report: Report, notes: set[str]) -> tuple[list[Prompt], Example | None]:
        if is_ids(value):
            report.layouts["ids"] += 1
            return [self._from_ids(value)], None
        self._check(value)
        reading = self._read(value, report)
        example = reading.example
        for name in reading.unread:
            (report.for_rewards if name in reading.columns else report.unread)[name] += 1
        report.with_tools += bool(example.tools)
        report.conversations += not isinstance(example.prompt, str)
        if example.has_empty_prompt:
            raise Dropped("empty prompt")
        if self._plain_callable:
            ids = through_callable(self._tokenizer, example.prompt)
        else:
            ids = self._encoder.encode_prompt(example, notes)
        return [Prompt(ids, example.prompt, reading.columns)], example

    def _fitted(self, item: Prompt, report: Report) -> Prompt:
        return replace(item, ids=self._lengths.fit_prompt(item.ids, self._bos, report))

    def _from_ids(self, value: Any) -> Prompt:
        columns: dict[str, Any] = {}
        if isinstance(value, Mapping):
            refuse_media(value, "the row")
            ids = ids_of(value["input_ids"], value.get("attention_mask"))
            if any(_masks_a_start(value.get(name), context) for name, context in CONTEXT_MARKS.items()):
                ids = (groups_of_ids(value, pairs=False) or [])[0].prefix  # the rest is the answer
            columns = {name: cell for name, cell in value.items() if name not in ("input_ids", "attention_mask")}
        elif self._plain_callable:
            ids = through_callable(self._tokenizer, value)
        else:
            ids = ids_of(value)
        decodes = hasattr(self._tokenizer, "decode")
        return Prompt(ids, self._tokenizer.decode(ids, skip_special_tokens=True) if decodes else list(ids), columns)


def _masks_a_start(marks: Any, context: int) -> bool:
    """Whether labels or a mask have context and then trained tokens. A lone label is for a reward."""
    marks = marks.tolist() if hasattr(marks, "tolist") else marks
    return isinstance(marks, list) and bool(marks) and marks[0] == context and marks.count(context) < len(marks)
