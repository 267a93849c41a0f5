"""From data to rows for training and for evaluation: find the sources, prepare each, mix them, and hold rows out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from coach.config.data import DataConfig
from coach.data import summaries
from coach.data.cells import Dropped, Record, naming
from coach.data.groups import Group
from coach.data.inputs import Data, Input, inputs_of
from coach.data.layouts import RowParser
from coach.data.preparing import GroupPreparer, Kind, Preparer, PromptPreparer
from coach.data.pretokenized import groups_of_ids, is_id_pair
from coach.data.rows import Prompt, Report, Rows, SourceItems, T, index_of
from coach.data.streaming import RowStream, StreamedRows
from coach.errors import CoachError
from coach.keys import permutation

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def load_prompts(
    data: Data,
    eval_data: Data | None,
    tokenizer: PreTrainedTokenizerBase | Callable[..., Any] | None,
    config: DataConfig,
    *,
    seed: int,
    limit: int | None = None,
) -> tuple[Rows[Prompt], Rows[Prompt] | None]:
    """Prompts to train on, and prompts to evaluate on if `eval_data` or `config.eval_ratio` gives any.

    Data is a file, folder or hub name, `sources(...)`, a dataset, a list of dicts, texts or conversations, or ids.
    `tokenizer` may be any callable from a list of prompts to `input_ids` and `attention_mask`, and None for ids.
    `limit` is the number of positions that the model has.
    """
    return _load(data, eval_data, PromptPreparer(tokenizer, config, limit), seed)


def load_groups(
    data: Data,
    eval_data: Data | None,
    tokenizer: PreTrainedTokenizerBase,
    config: DataConfig,
    *,
    seed: int,
    pairs: bool = False,
    labels: bool = False,
    limit: int | None = None,
) -> tuple[Rows[Group], Rows[Group] | None]:
    """As `load_prompts`, but supervised rows, or with `pairs` groups of a chosen and a rejected completion.

    With `labels`, the rows are unpaired preferences: one completion with its label, or a pair as `(True, False)`.
    """
    if pairs and labels:
        raise CoachError("pairs and labels are both set: keep one. With labels alone, pairs are read too")
    kind: Kind = "pairs" if pairs else "unpaired" if labels else "supervised"
    return _load(data, eval_data, GroupPreparer(kind, tokenizer, config, limit), seed)


def natural_kind(data: Data, config: DataConfig) -> Kind:
    """What the first row of the data is best used as. A row with a label counts as supervised: SFT reads it too."""
    layouts = RowParser(config)
    for where, value in inputs_of(data, "data", bool(_shuffle_buffer(config)))[0].records(config, layouts.is_column):
        if isinstance(value, Dropped):
            continue
        with naming(where):
            if is_id_pair(value) or groups_of_ids(value, pairs=False):
                return "pairs" if is_id_pair(value) else "supervised"
            example = layouts.read(value).example
        answered = not isinstance(example.prompt, str) and any(turn["role"] == "assistant" for turn in example.prompt)
        if not example.completions or (example.completions == [[]] and not answered):
            return "prompts"
        return "pairs" if len(example.completions) == 2 else "supervised"
    return "supervised"


def _load(data: Data, eval_data: Data | None, preparer: Preparer[T], seed: int) -> tuple[Rows[T], Rows[T] | None]:
    ratio = preparer.config.eval_ratio
    if isinstance(data, Rows):
        # Its held-out part, if it has one, was split off when it was loaded.
        if ratio is not None and not data.report.held_out:
            raise CoachError("eval_ratio cannot split rows that are already loaded: set it when loading them")
    elif ratio is not None and eval_data is not None:
        raise CoachError("eval_data and eval_ratio are both given: keep one")
    # Every name is looked up before any file is read, so that a misspelt one does not wait for a long one.
    buffer = _shuffle_buffer(preparer.config)
    train_inputs, eval_inputs = _find_inputs(data, "data", bool(buffer)), _find_inputs(eval_data, "eval_data")
    if buffer and not isinstance(data, StreamedRows):
        if isinstance(data, Rows):
            raise CoachError("these rows are loaded already: for streaming, pass their source")
        evaluation = None if eval_data is None else _mixed_rows(eval_data, eval_inputs, preparer, seed, None)[0]
        stream = RowStream(train_inputs, preparer, buffer, seed, partial(_without_prompts_of, evaluation))
        _refuse_empty(f"the start of {', '.join(source.name for source in train_inputs)}", stream.first.report)
        train: Rows[T] = StreamedRows(stream, train_inputs)
    else:
        train, evaluation = _mixed_rows(data, train_inputs, preparer, seed, ratio)
        if eval_data is not None:
            evaluation, _ = _mixed_rows(eval_data, eval_inputs, preparer, seed, None)
            train = train if buffer else apart_from(train, evaluation)
    if train_inputs:
        _refuse_unused_settings(preparer.config, train.report + evaluation.report if evaluation else train.report)
    return train, evaluation


def _shuffle_buffer(config: Any) -> int:
    """Its size with streaming, and otherwise 0."""
    return config.shuffle_buffer if getattr(config, "streaming", False) else 0


def _find_inputs(data: Data | None, name: str, streaming: bool = False) -> list[Input]:
    return [] if data is None or isinstance(data, Rows) else inputs_of(data, name, streaming)


def _mixed_rows(
    data: Data, inputs: list[Input], preparer: Preparer[T], seed: int, ratio: float | None
) -> tuple[Rows[T], Rows[T] | None]:
    if isinstance(data, Rows):
        if not preparer.accepts(data[0]):
            raise CoachError(f"these rows were not loaded as {preparer.kind}: pass their source instead")
        return data, None
    if not inputs:
        raise CoachError("there is no data: give a file, a folder, a hub name or a list of rows")
    parts = [_prepare_source(source, preparer) for source in inputs]
    return _mix(parts, [source.proportion for source in inputs], seed=seed, eval_ratio=ratio)


def _prepare_source(source: Input, preparer: Preparer[T]) -> SourceItems[T]:
    from tqdm import tqdm

    config, report = preparer.config, Report()
    records = _first_rows(source.records(config, preparer.layouts.is_column), config.max_rows, report)
    identity = source.identity() if preparer.cacheable else None

    def with_progress() -> Iterator[Record]:
        yield from tqdm(records, f"Reading {source.name}", unit=" rows", delay=3, disable=None, leave=False)

    if not identity:
        prepared = list(preparer.prepare(with_progress(), report))
        _refuse_empty(source.name, report)
        return SourceItems([cast(T, each.item) for each in prepared], index_of(prepared), report)

    from coach.data import cache  # pyarrow is slow to import

    def write(folder: Path) -> Report:
        counted = cache.write_rows(folder, with_progress(), preparer.prepare, report, source.name)
        _refuse_empty(source.name, counted)
        if identity != source.identity():
            raise CoachError(f"{source.name} changed while it was being read: start again once it is written")
        return counted

    return cache.cached([identity, preparer.identity], write)


def _first_rows(records: Iterable[Record], max_rows: int | None, report: Report) -> Iterator[Record]:
    rows = 0
    for record in records:
        if not isinstance(record.value, Dropped):
            if rows == max_rows:
                report.capped = 1
                return
            rows += 1
        report.read += 1
        yield record


def _refuse_empty(name: str, report: Report) -> None:
    if report.kept:
        return
    if set(report.dropped) <= {"blank", "above the header"}:
        raise CoachError(f"{name} is empty: it has no rows")
    reasons = "; ".join(f"{reason}: {count:,}" for reason, count in report.dropped.items())
    advice = ". Raise max_length, or set max_prompt_length to cut long prompts" if " within " in reasons else ""
    raise CoachError(f"{name}: every row was dropped ({reasons}){advice}")


def _refuse_unused_settings(config: DataConfig, report: Report) -> None:
    if missing := [column for name, column in config.columns.items() if not report.mapped[name]]:
        raise CoachError(f"the columns setting names {missing[0]!r}, but no row has such a column")
    for name in ("system_prompt", "chat_template_kwargs"):
        if getattr(config, name) and not report.conversations:
            raise CoachError(
                f"{name} has no effect, since the rows ({report.layout}) are plain text and go through no chat "
                "template. Leave it out, or read them as questions: --columns '{question: prompt}'"
            )
    has_summaries = any(layout in summaries.LAYOUTS for layout in report.layouts)
    if not has_summaries and (config.prompt_file or summaries.action_weight(config) != 1):
        name = "prompt_file" if config.prompt_file else "action_weight"
        raise CoachError(f"{name} applies to Mind2Web and MoTIF rows, and these are {report.layout}: leave it out")


def _mix(
    parts: Sequence[SourceItems[T]], proportions: Sequence[Fraction], *, seed: int, eval_ratio: float | None
) -> tuple[Rows[T], Rows[T] | None]:
    """Take the shares below 1, then hold prompts out, and only then make copies, so that none is on both sides.

    All this goes by source rows, so that the items from one conversation stay together.
    """
    firsts = np.cumsum([0, *(int(part.origins[-1]) + 1 for part in parts)])
    origins = np.concatenate([part.origins + first for part, first in zip(parts, firsts, strict=False)])
    taken = [
        _share(np.arange(firsts[number], firsts[number + 1]), min(proportion, Fraction(1)), seed, "share", number)
        for number, proportion in enumerate(proportions)
    ]
    rows = np.concatenate(taken)
    prompts = np.concatenate([part.index["prompt"] for part in parts])[origins.searchsorted(rows)]
    held = rows[:0] if eval_ratio is None else rows[_held_out(_same_prompts(prompts), eval_ratio, seed)]
    once = [rows[~np.isin(rows, held)] for rows in taken]
    picks = []
    for number, (rows, proportion) in enumerate(zip(once, proportions, strict=True)):
        copies, fraction = divmod(max(proportion, Fraction(1)), 1)
        picks += [_items_of(origins, rows)] * copies
        picks.append(_items_of(origins, _share(rows, fraction, seed, "copy", number)))
    train, evaluation = np.concatenate(picks), _items_of(origins, held)
    distinct = len(_items_of(origins, np.concatenate(once)))
    report = replace(
        sum((part.report for part in parts), Report()),
        kept=len(train),
        held_out=len(evaluation),
        repeated=len(train) - distinct,
        left_out=len(origins) - distinct - len(evaluation),
    )
    held_report = Report(
        read=len(held), added=len(evaluation) - len(held), kept=len(evaluation), layouts=report.layouts
    )
    return Rows(parts, train, report), Rows(parts, evaluation, held_report) if len(held) else None


def apart_from(train: Rows[T], evaluation: Rows[T]) -> Rows[T]:
    """`train` without the rows whose prompt `evaluation` has, which stays whole so that its figures mean the same."""
    if not (kept := _without_prompts_of(evaluation, train)):
        raise CoachError(
            "eval_data has every prompt of data, so nothing is held out and nothing is left to train on: give "
            "eval_data other rows, or leave it out and set eval_ratio"
        )
    return kept


def _without_prompts_of(evaluation: Rows[T] | None, train: Rows[T]) -> Rows[T]:
    if evaluation is None:
        return train
    prompts = _same_prompts(np.concatenate([train.prompts, evaluation.prompts]))
    if not (shared := np.isin(prompts[: len(train)], prompts[len(train) :])).any():
        return train
    report = train.report + Report(kept=-int(shared.sum()))
    report.drop(
        "its prompt is in eval_data", f"row {int(shared.argmax()) + 1} of those that were kept", int(shared.sum())
    )
    return train.select(~shared, report)


def _same_prompts(prompts: np.ndarray) -> np.ndarray:
    """[rows] A number that rows with the same prompt share, from their `PromptKey`s.

    Conversations that open alike have the same prompt. But an opening that most of them share is an instruction or a
    greeting, and those that have it are told apart by all that they ask.
    """
    openings, counts = np.unique(np.unique(prompts, axis=0)[:, 0], return_counts=True)
    common = openings[(counts > 1) & (2 * counts > counts.sum())]
    return np.where(np.isin(prompts[:, 0], common), prompts[:, 1], prompts[:, 0])


def _held_out(prompts: np.ndarray, ratio: float, seed: int) -> np.ndarray:
    """[rows] Whether each is held out. Whole prompts are taken in a seeded order, while they fit the share."""
    _, firsts, of_row, sizes = np.unique(prompts, return_index=True, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise CoachError(
            "eval_ratio needs at least two rows with different prompts, one for each side, and the data has one prompt"
        )
    order = np.argsort(firsts)[permutation(len(sizes), seed, "held out")]
    wanted = max(round(Fraction(ratio) * len(prompts)), sizes.min())
    order = order[sizes[order] <= wanted]
    return np.isin(of_row, order[np.cumsum(sizes[order]) <= wanted][: len(sizes) - 1])


def _share(rows: np.ndarray, share: Fraction, *key: int | str) -> np.ndarray:
    """A seeded share of the rows. A share above 0 has at least one."""
    if share in (0, 1):
        return rows[: len(rows) * int(share)]
    return rows[permutation(len(rows), *key)[: max(round(share * len(rows)), 1)]]


def _items_of(origins: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The items that came from these rows, in the order of their sources."""
    return np.flatnonzero(np.isin(origins, rows))
