"""Rows to the groups that SFT, reward models and DPO learn from."""

from collections.abc import Sequence
from typing import Any

from coach.config.data import DataConfig
from coach.data.groups import Group
from coach.data.id_rows import beside_ids, groups_of_ids
from coach.data.layouts import Reading
from coach.data.preparing import Preparer
from coach.data.records import Dropped, Example
from coach.data.report import Report
from coach.data.rows import Prompt
from coach.data.tokens import is_tokenizer
from coach.errors import CoachError


class GroupPreparer(Preparer):
    """A row gives groups of one continuation, or with `pairs` one group of a chosen and a rejected one."""

    def __init__(self, tokenizer: Any, config: DataConfig, limit: int | None, *, pairs: bool) -> None:
        super().__init__("pairs" if pairs else "supervised", tokenizer, config, limit)
        self._pairs = pairs
        self._vocabulary = len(tokenizer) if is_tokenizer(tokenizer) else 2**31

    def takes(self, item: Group | Prompt) -> bool:
        return isinstance(item, Group) and (not self._pairs or len(item.completions) == 2)

    def _encoded(self, value: Any, report: Report, notes: set[str]) -> tuple[list[Group], Example | None]:
        self._check(value)
        if (groups := groups_of_ids(value, pairs=self._pairs)) is not None:
            report.layouts["ids"] += 1
            _count_columns(report, *beside_ids(value, pairs=self._pairs))
            self._check_ids(groups)
            return groups, None
        reading = self._read(value, report)
        self._check_completions(reading)
        example = reading.example
        _count_columns(report, reading.unread, reading.rejected)
        # A plain completion is a text even without a prompt, but a reply to an empty turn is a hole in the data.
        if example.prompt and not isinstance(example.prompt, str) and example.has_empty_prompt:
            raise Dropped("empty prompt")
        report.conversations += any(isinstance(part, list | dict) for part in (example.prompt, *example.completions))
        if self._pairs:
            return [self._encoder.encode_group(example, notes)], example
        # With max_prompt_length a turn is kept however late it comes.
        return self._encoder.encode_supervised(
            example, notes, None if self._lengths.prompt else self._lengths.row
        ), example

    def _fitted(self, item: Group, report: Report) -> Group:
        return self._lengths.fit_group(item, self._bos, report, pair=self._pairs)

    def _check_ids(self, groups: list[Group]) -> None:
        highest = max(
            max(part) for group in groups for part in (group.prefix, *(one.ids for one in group.continuations))
        )
        if highest >= self._vocabulary:
            raise CoachError(
                f"the row has the id {highest}, but the tokenizer has {self._vocabulary:,} tokens: tokenise the rows "
                "with the model's own"
            )

    def _check_completions(self, reading: Reading) -> None:
        if self._pairs and len(reading.example.completions) != 2:
            raise CoachError(
                f"a pair needs chosen and rejected, and this row's layout is {reading.layout}. Fill them in, or map "
                "other names with --columns '{chosen: NAME, rejected: NAME}'"
            )
        if not reading.example.completions:
            raise CoachError(
                "the row has a prompt but nothing to train on: no completion, output, answer or response. Fill one "
                f"in, or map one of its other columns ({', '.join(reading.columns) or 'it has none'}) with --columns "
                "'{completion: NAME}'"
            )


def _count_columns(report: Report, unread: Sequence[str], rejected: bool) -> None:
    if unread:
        report.unread.update(unread)
    if rejected:
        raise Dropped("marked as not to be trained on")
