"""Records to groups or prompts: parse, tokenise and truncate each, counting every row that is cut or dropped."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, Literal, cast

from coach.config.data import DataConfig
from coach.data import summaries
from coach.data.cells import Dropped, Record, check_size, is_blank, refuse_media
from coach.data.columns import REJECTED, snake_case
from coach.data.encoder import Encoder
from coach.data.groups import Group
from coach.data.layouts import ParsedRow, RowParser
from coach.data.marks import to_label
from coach.data.messages import Example
from coach.data.pretokenized import (
    CONTEXT_MARKS,
    groups_of_ids,
    ids_of,
    is_id_pair,
    is_ids,
    other_columns,
    tokenize_with_callable,
)
from coach.data.rows import Prepared, Prompt, PromptKey, Report, T, digest
from coach.data.templates import is_tokenizer
from coach.data.truncation import Lengths
from coach.errors import CoachError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Kind = Literal["supervised", "pairs", "unpaired", "prompts"]


class Preparer(ABC, Generic[T]):
    """Prepares rows of one kind, for one tokenizer and one set of settings. A subclass encodes and truncates them."""

    def __init__(self, kind: Kind, tokenizer: PreTrainedTokenizerBase, config: DataConfig, limit: int | None) -> None:
        self.kind, self.config, self._tokenizer = kind, config, tokenizer
        self._lengths = Lengths.of(config, limit)
        self.layouts = RowParser(config)
        self.cacheable = is_tokenizer(tokenizer)
        """A plain callable has no fingerprint, so what it returns is not cached."""

    @abstractmethod
    def accepts(self, item: Group | Prompt) -> bool:
        """Whether an item that is tokenised already is of this kind."""

    @abstractmethod
    def _encode(self, value: Any, report: Report, notes: set[str]) -> tuple[list[T], Example | None]:
        """The items of one row at full length, and its example if the row has text. May raise `Dropped`."""

    @abstractmethod
    def _truncate(self, item: T, report: Report) -> T:
        """An item, cut to the length limits. Raises `Dropped` if nothing useful is left."""

    @cached_property
    def identity(self) -> list[Any]:
        """Everything but the rows themselves that decides the result."""
        settings = {item.name: getattr(self.config, item.name) for item in fields(DataConfig)}
        resolved = {
            "eval_ratio": None,
            "chat_template": [bool(self.config.chat_template), self._encoder.template.source],
            "prompt_file": summaries.prompt_frame(self.config),
            "action_weight": summaries.action_weight(self.config),
        }
        vocabulary = hashlib.sha256(self._encoder.tokens.backend.to_str().encode()).hexdigest()
        return [self.kind, self._lengths, settings | resolved, vocabulary, self._tokenizer.special_tokens_map]

    def prepare(self, records: Iterable[Record], report: Report) -> Iterator[Prepared]:
        """The items of each record."""
        self.layouts.mapped_seen.clear()
        for where, value in records:
            try:
                items, prompt = self._items(value, where, report)
            except Dropped as reason:
                report.drop(str(reason), where)
                continue
            except CoachError as error:
                raise CoachError(f"{where}: {error}") from error.__cause__
            report.kept += len(items)
            for number, item in enumerate(items):
                yield Prepared(item, not number, prompt)
        report.mapped.update(self.layouts.mapped_seen)

    def __getstate__(self) -> dict[str, Any]:
        """A worker builds its own encoder."""
        return {name: value for name, value in vars(self).items() if name != "_encoder"}

    def _items(self, value: Any, where: str, report: Report) -> tuple[list[T], PromptKey]:
        if isinstance(value, Dropped):
            raise value
        notes: set[str] = set()
        if isinstance(value, Group | Prompt):
            uncut, example = [self._check_tokenised(value, report)], None
        else:
            uncut, example = self._encode(value, report, notes)
        report.added += len(uncut) - 1
        if notes:
            report.notes.update(notes)
        items = []
        for item in uncut:
            try:
                items.append(self._truncate(item, report))
            except Dropped as reason:
                report.drop(str(reason), where)
        return items, _key_of_text(example) if example else _key_of_ids(uncut[0])

    def _check_tokenised(self, item: Group | Prompt, report: Report) -> T:
        if not self.accepts(item):
            described = "a Prompt"
            if isinstance(item, Group):
                described = f"a group of {len(item.completions)}" + " with labels" * bool(item.labels)
            raise CoachError(f"{described} cannot be used as {self.kind} data: pass the text that it came from")
        report.layouts["groups" if isinstance(item, Group) else "prompts"] += 1
        return cast(T, item)

    def _check_row(self, value: Any) -> None:
        if isinstance(value, Mapping) and all(map(_is_empty, value.values())):
            raise Dropped("blank")
        check_size(value)

    def _read(self, value: Any, report: Report) -> ParsedRow:
        parsed = self.layouts.read(value)
        report.layouts[parsed.layout] += 1
        return parsed

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(self._tokenizer, self.config)

    @cached_property
    def _bos(self) -> tuple[int, ...]:
        """What stays at the start of a prompt that is cut."""
        return self._encoder.tokens.bos if is_tokenizer(self._tokenizer) else ()


class GroupPreparer(Preparer[Group]):
    """A row gives groups of one continuation, one group with the sides of a pair, or one group with labels."""

    def __init__(self, kind: Kind, tokenizer: PreTrainedTokenizerBase, config: DataConfig, limit: int | None) -> None:
        super().__init__(kind, tokenizer, config, limit)
        self._vocabulary = len(tokenizer) if is_tokenizer(tokenizer) else 2**31

    def accepts(self, item: Group | Prompt) -> bool:
        if not isinstance(item, Group) or bool(item.labels) != (self.kind == "unpaired"):
            return False
        return self.kind != "pairs" or len(item.completions) == 2

    def _check_tokenised(self, item: Group | Prompt, report: Report) -> Group:
        if self.kind == "unpaired" and isinstance(item, Group) and not item.labels:
            if len(item.completions) != 2:
                raise CoachError("the group is not a pair, and has no labels: give it labels, one for each completion")
            item = replace(item, labels=(True, False))
        return super()._check_tokenised(item, report)

    def _encode(self, value: Any, report: Report, notes: set[str]) -> tuple[list[Group], Example | None]:
        if self.kind != "unpaired":
            return self._encode_row(value, report, notes, pairs=self.kind == "pairs")
        # Without its label columns, the row is read as any other, and a false label does not drop it.
        value, label_cells = self.layouts.split_labels(value)
        has_rejected = isinstance(value, dict) and any(
            snake_case(str(name)) in REJECTED and not is_blank(cell) for name, cell in value.items()
        )
        groups, example = self._encode_row(value, report, notes, pairs=has_rejected or is_id_pair(value))
        if len(groups) > 1:
            raise CoachError("the row packs several sequences, and a label is about one: give each its own row")
        if len(groups[0].completions) == 1:
            return [replace(groups[0], labels=(to_label(label_cells),))], example
        report.unread.update(str(name) for name, cell in label_cells.items() if not is_blank(cell))
        return [replace(groups[0], labels=(True, False))], example

    def _encode_row(
        self, value: Any, report: Report, notes: set[str], *, pairs: bool
    ) -> tuple[list[Group], Example | None]:
        """With `pairs`, a row that has both ids and the texts of a pair is read as that pair."""
        self._check_row(value)
        if (groups := groups_of_ids(value, pairs=pairs)) is not None:
            report.layouts["ids"] += 1
            _count_columns(report, *other_columns(value, pairs=pairs))
            self._check_ids(groups)
            return groups, None
        parsed = self._read(value, report)
        self._check_completions(parsed)
        example = parsed.example
        _count_columns(report, parsed.unread, parsed.rejected)
        # A plain completion is a text even without a prompt, but a reply to an empty turn means that data is missing.
        if example.prompt and not isinstance(example.prompt, str) and example.has_empty_prompt:
            raise Dropped("empty prompt")
        report.conversations += any(isinstance(part, list | dict) for part in (example.prompt, *example.completions))
        if self.kind != "supervised":
            return [self._encoder.encode_group(example, notes)], example
        # With max_prompt_length a turn is kept however late it comes.
        limit = None if self._lengths.prompt else self._lengths.row
        return self._encoder.encode_supervised(example, notes, limit), example

    def _truncate(self, item: Group, report: Report) -> Group:
        return self._lengths.fit_group(item, self._bos, report, pair=self.kind != "supervised")

    def _check_ids(self, groups: list[Group]) -> None:
        parts = [ids for group in groups for ids in (group.prefix, *(each.ids for each in group.continuations))]
        if (highest := max(map(max, parts))) >= self._vocabulary:
            raise CoachError(
                f"the row has the id {highest}, but the tokenizer has {self._vocabulary:,} tokens: tokenise the rows "
                "with the model's own"
            )

    def _check_completions(self, parsed: ParsedRow) -> None:
        if self.kind == "unpaired" and (parsed.layout == "text" or parsed.example.completions in ((), [], [[]])):
            raise CoachError(
                f"the row has no completion for a label to be about: its layout is {parsed.layout}. Give it a prompt, "
                "a completion and a label, messages that end with the assistant's reply and a label, or chosen and "
                "rejected. Map other names with --columns '{prompt: NAME, completion: NAME, label: NAME}'"
            )
        if self.kind == "pairs" and len(parsed.example.completions) != 2:
            raise CoachError(
                f"a pair needs chosen and rejected, and this row's layout is {parsed.layout}. Fill them in, or map "
                "other names with --columns '{chosen: NAME, rejected: NAME}'"
            )
        if not parsed.example.completions:
            raise CoachError(
                "the row has a prompt but nothing to train on: no completion, output, answer or response. Fill one "
                f"in, or map one of its other columns ({', '.join(parsed.columns) or 'it has none'}) with --columns "
                "'{completion: NAME}'"
            )


class PromptPreparer(Preparer[Prompt]):
    """A row is in any layout, or is ids already. `tokenizer` may be a plain callable, or None for ids."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, config: DataConfig, limit: int | None) -> None:
        super().__init__("prompts", tokenizer, config, limit)
        self._plain_callable = callable(tokenizer) and not hasattr(tokenizer, "apply_chat_template")
        if self._plain_callable and (config.chat_template or config.chat_template_kwargs or config.system_prompt):
            raise CoachError(
                "chat_template, chat_template_kwargs and system_prompt need a transformers tokenizer: a plain callable "
                "gets the prompts as they are"
            )

    def accepts(self, item: Group | Prompt) -> bool:
        return isinstance(item, Prompt)

    def _encode(self, value: Any, report: Report, notes: set[str]) -> tuple[list[Prompt], Example | None]:
        if is_ids(value):
            report.layouts["ids"] += 1
            return [self._from_ids(value)], None
        self._check_row(value)
        parsed = self._read(value, report)
        example = parsed.example
        for name in parsed.unread:
            (report.for_rewards if name in parsed.columns else report.unread)[name] += 1
        report.with_tools += bool(example.tools)
        report.conversations += not isinstance(example.prompt, str)
        if example.has_empty_prompt:
            raise Dropped("empty prompt")
        if self._plain_callable:
            ids = tokenize_with_callable(self._tokenizer, example.prompt)
        else:
            ids = self._encoder.encode_prompt(example, notes)
        return [Prompt(ids, example.prompt, parsed.columns)], example

    def _truncate(self, item: Prompt, report: Report) -> Prompt:
        return replace(item, ids=self._lengths.fit_prompt(item.ids, self._bos, report))

    def _from_ids(self, value: Any) -> Prompt:
        columns: dict[str, Any] = {}
        if isinstance(value, Mapping):
            refuse_media(value, "the row")
            ids = ids_of(value["input_ids"], value.get("attention_mask"))
            if any(_masks_a_start(value.get(name), context) for name, context in CONTEXT_MARKS.items()):
                ids = tuple((groups_of_ids(value, pairs=False) or [])[0].prefix)  # the rest is the answer
            columns = {name: cell for name, cell in value.items() if name not in ("input_ids", "attention_mask")}
        elif self._plain_callable:
            ids = tokenize_with_callable(self._tokenizer, value)
        else:
            ids = ids_of(value)
        decodes = hasattr(self._tokenizer, "decode")
        return Prompt(ids, self._tokenizer.decode(ids, skip_special_tokens=True) if decodes else list(ids), columns)


def _key_of_text(example: Example) -> PromptKey:
    """A text that is trained on whole is its own prompt, and so are two that share none."""
    prompt, sides = example.prompt, example.completions
    if isinstance(prompt, str):
        texts = [prompt if prompt.strip() else str(sides)]
        return PromptKey(_hash([example.opening] if example.opening else texts), _hash(texts))
    if example.whole and sides and isinstance(sides[0], list):
        prompt = prompt + [turn for turn in sides[0] if isinstance(turn, dict) and {"role", "content"} <= turn.keys()]
    asked = [turn for turn in prompt if turn["role"] not in ("assistant", "tool")]
    opening = next((turn for turn in asked if turn["role"] == "user"), None)
    texts = [str(turn["content"]) for turn in asked] or [str(sides)]
    return PromptKey(_hash([str(opening["content"])] if opening else texts), _hash(texts))


def _key_of_ids(item: Group | Prompt) -> PromptKey:
    """A prefix of one token is only the start of a text, which is then its own prompt."""
    texts = [str(item.ids if isinstance(item, Prompt) else item.prefix)]
    if isinstance(item, Group) and len(item.prefix) == 1:
        texts.append(str(item.continuations))
    return PromptKey(*[_hash(texts)] * 2)


def _hash(texts: list[str]) -> int:
    return digest("\0".join(map(str.strip, texts)).encode(errors="replace"))


def _is_empty(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell)


def _count_columns(report: Report, unread: Sequence[str], rejected: bool) -> None:
    if unread:
        report.unread.update(unread)
    if rejected:
        raise Dropped("marked as not to be trained on")


def _masks_a_start(marks: Any, context: int) -> bool:
    """Whether labels or a mask have context and then trained tokens. A lone label is for a reward."""
    marks = marks.tolist() if hasattr(marks, "tolist") else marks
    return isinstance(marks, list) and bool(marks) and marks[0] == context and marks.count(context) < len(marks)
