"""Rows to the groups that SFT, reward models and DPO learn from."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from coach.config.data import DataConfig
from coach.data.cells import is_blank
from coach.data.columns import REJECTED, snake_case
from coach.data.groups import Group
from coach.data.id_rows import beside_ids, groups_of_ids, is_id_pair
from coach.data.layouts import Reading
from coach.data.marks import to_label
from coach.data.preparing import Kind, Preparer
from coach.data.records import Dropped, Example
from coach.data.report import Report
from coach.data.rows import Prompt
from coach.data.tokens import is_tokenizer
from coach.errors import CoachError


class GroupPreparer(Preparer):
    """A row gives groups of one continuation, one group with the sides of a pair, or one group with labels."""

    def __init__(self, kind: Kind, tokenizer: Any, config: DataConfig, limit: int | None) -> None:
        super().__init__(kind, tokenizer, config, limit)
        self._vocabulary = len(tokenizer) if is_tokenizer(tokenizer) else 2**31

    def takes(self, item: Group | Prompt) -> bool:
        if not isinstance(item, Group) or bool(item.labels) != (self.kind == "unpaired"):
            return False
        return self.kind != "pairs" or len(item.completions) == 2

    def _ready(self, item: Group | Prompt, report: Report) -> Group | Prompt:
        if self.kind == "unpaired" and isinstance(item, Group) and not item.labels:
            if len(item.completions) != 2:
                raise CoachError("the group is not a pair, and has no labels: give it labels, one for each completion")
            item = replace(item, labels=(True, False))
        return super()._ready(item, report)

    def _encoded(self, value: Any, report: Report, notes: set[str]) -> tuple[list[Group], Example | None]:
        if self.kind != "unpaired":
            return self._unlabelled(value, report, notes, pairs=self.kind == "pairs")
        # Without its label columns, the row is read as any other, and a false label does not drop it.
        value, label_cells = self.layouts.split_labels(value)
        has_rejected = isinstance(value, dict) and any(
            snake_case(str(name)) in REJECTED and not is_blank(cell) for name, cell in value.items()
        )
        groups, example = self._unlabelled(value, report, notes, pairs=has_rejected or is_id_pair(value))
        if len(groups) > 1:
            raise CoachError("the row packs several sequences, and a label is about one: give each its own row")
        if len(groups[0].completions) == 1:
            return [replace(groups[0], labels=(to_label(label_cells),))], example
        report.unread.update(str(name) for name, cell in label_cells.items() if not is_blank(cell))
        return [replace(groups[0], labels=(True, False))], example

    def _unlabelled(
        self, value: Any, report: Report, notes: set[str], *, pairs: bool
    ) -> tuple[list[Group], Example | None]:
        """With `pairs`, a row that has both ids and the texts of a pair is read as that pair."""
        self._check(value)
        if (groups := groups_of_ids(value, pairs=pairs)) is not None:
            report.layouts["ids"] += 1
            _count_columns(report, *beside_ids(value, pairs=pairs))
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
        if self.kind != "supervised":
            return [self._encoder.encode_group(example, notes)], example
        # With max_prompt_length a turn is kept however late it comes.
        limit = None if self._lengths.prompt else self._lengths.row
        return self._encoder.encode_supervised(example, notes, limit), example

    def _fitted(self, item: Group, report: Report) -> Group:
        return self._lengths.fit_group(item, self._bos, report, pair=self.kind != "supervised")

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
        if self.kind == "unpaired" and (reading.layout == "text" or reading.example.completions in ((), [], [[]])):
            raise CoachError(
                f"the row has no completion for a label to be about: its layout is {reading.layout}. Give it a prompt, "
                "a completion and a label, messages that end with the assistant's reply and a label, or chosen and "
                "rejected. Map other names with --columns '{prompt: NAME, completion: NAME, label: NAME}'"
            )
        if self.kind == "pairs" and len(reading.example.completions) != 2:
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
