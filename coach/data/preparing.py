"""Records to prepared items, counting every row that is cut or dropped."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import fields
from functools import cached_property
from typing import Any, Literal

from coach.config.data import DataConfig
from coach.data import summaries
from coach.data.examples import ExampleEncoder
from coach.data.groups import Group
from coach.data.layouts import Layouts, Reading
from coach.data.records import Dropped, Example, Record, check_size
from coach.data.report import Report
from coach.data.rows import Prepared, Prompt, PromptKey, digest
from coach.data.tokens import is_tokenizer
from coach.data.truncation import Lengths
from coach.errors import CoachError

Kind = Literal["supervised", "pairs", "unpaired", "prompts"]


class Preparer:
    """Prepares rows of one kind, for one tokenizer and one set of settings. A subclass encodes and cuts them."""

    def __init__(self, kind: Kind, tokenizer: Any, config: DataConfig, limit: int | None) -> None:
        self.kind, self.config, self._tokenizer = kind, config, tokenizer
        self._lengths = Lengths.of(config, limit)
        self.layouts = Layouts(config)
        self.cacheable = is_tokenizer(tokenizer)
        """Nothing tells one plain callable from another, so what they return is not cached."""

    # What a subclass supplies.

    def takes(self, item: Group | Prompt) -> bool:
        """Whether an item that is tokenised already is of this kind."""
        raise NotImplementedError

    def _encoded(self, value: Any, report: Report, notes: set[str]) -> tuple[list[Any], Example | None]:
        """The items of one row, uncut, and the example that they are of if the row has text. May raise `Dropped`."""
        raise NotImplementedError

    def _fitted(self, item: Any, report: Report) -> Any:
        """An item, cut to the length limits. Raises `Dropped` if nothing useful is left."""
        raise NotImplementedError

    # What all kinds share.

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

    def _items(self, value: Any, where: str, report: Report) -> tuple[list[Any], PromptKey]:
        if isinstance(value, Dropped):
            raise value
        notes: set[str] = set()
        if isinstance(value, Group | Prompt):
            uncut, example = [self._ready(value, report)], None
        else:
            uncut, example = self._encoded(value, report, notes)
        report.added += len(uncut) - 1
        if notes:
            report.notes.update(notes)
        items = []
        for item in uncut:
            try:
                items.append(self._fitted(item, report))
            except Dropped as reason:
                report.drop(str(reason), where)
        return items, _key_of_text(example) if example else _key_of_ids(uncut[0])

    def _ready(self, item: Group | Prompt, report: Report) -> Group | Prompt:
        if not self.takes(item):
            found = "a Prompt"
            if isinstance(item, Group):
                found = f"a group of {len(item.completions)}" + " with labels" * bool(item.labels)
            raise CoachError(f"{found} cannot be used as {self.kind} data: pass the text that it came from")
        report.layouts["groups" if isinstance(item, Group) else "prompts"] += 1
        return item

    def _check(self, value: Any) -> None:
        if isinstance(value, Mapping) and all(map(_is_blank, value.values())):
            raise Dropped("blank")
        check_size(value)

    def _read(self, value: Any, report: Report) -> Reading:
        reading = self.layouts.read(value)
        report.layouts[reading.layout] += 1
        return reading

    @cached_property
    def _encoder(self) -> ExampleEncoder:
        return ExampleEncoder(self._tokenizer, self.config)

    @cached_property
    def _bos(self) -> tuple[int, ...]:
        """What stays at the start of a prompt that is cut."""
        return self._encoder.tokens.bos if is_tokenizer(self._tokenizer) else ()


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
    ids = (
        item.ids
        if isinstance(item, Prompt)
        else item.prefix
        if len(item.prefix) > 1
        else (item.prefix, item.continuations)
    )
    return PromptKey(*[_hash([str(ids)])] * 2)


def _hash(texts: list[str]) -> int:
    return digest("\0".join(map(str.strip, texts)).encode(errors="replace"))


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell)
