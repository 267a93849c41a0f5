"""From data to rows for training and rows for evaluation: find the sources, prepare each, and mix them."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from coach.config.data import DataConfig
from coach.data import summaries
from coach.data.cache import cached
from coach.data.group_preparer import GroupPreparer
from coach.data.groups import Group
from coach.data.id_rows import groups_of_ids, is_id_pair
from coach.data.inputs import Input, inputs_of
from coach.data.layouts import Layouts
from coach.data.mixing import apart_from, mix
from coach.data.preparing import Kind, Preparer
from coach.data.prompt_preparer import PromptPreparer
from coach.data.records import Dropped, Record, naming
from coach.data.report import Report
from coach.data.rows import Part, Prompt, Rows, index_of
from coach.errors import CoachError


def load_prompts(
    data: Any, eval_data: Any, tokenizer: Any, config: DataConfig, *, seed: int, limit: int | None = None
) -> tuple[Rows[Prompt], Rows[Prompt] | None]:
    """Prompts to train on, and prompts to evaluate on if `eval_data` or `config.eval_ratio` gives any.

    Data is a file, folder or hub name, `sources(...)`, a dataset, a list of dicts, texts or conversations, or ids.
    `tokenizer` may be any callable from a list of prompts to `input_ids` and `attention_mask`, and None for ids.
    `limit` is the number of positions that the model has.
    """
    return _load(data, eval_data, PromptPreparer(tokenizer, config, limit), seed)


def load_groups(
    data: Any,
    eval_data: Any,
    tokenizer: Any,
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


def natural_kind(data: Any, config: DataConfig) -> Kind:
    """What the first row of the data is best used as. A row with a label counts as supervised: SFT reads it too."""
    layouts = Layouts(config)
    for where, value in inputs_of(data, "data")[0].records(config, layouts.is_column):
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


def _load(data: Any, eval_data: Any, preparer: Preparer, seed: int) -> tuple[Rows[Any], Rows[Any] | None]:
    ratio = preparer.config.eval_ratio
    if isinstance(data, Rows):
        # Its held-out part, if it has one, was split off when it was loaded.
        if ratio is not None and not data.report.held_out:
            raise CoachError("eval_ratio cannot split rows that are already loaded: set it when loading them")
    elif ratio is not None and eval_data is not None:
        raise CoachError("eval_data and eval_ratio are both given: keep one")
    # Every name is looked up before any file is read, so that a misspelt one does not wait for a long one.
    train_inputs, eval_inputs = _found(data, "data"), _found(eval_data, "eval_data")
    train, evaluation = _rows(data, train_inputs, preparer, seed, ratio)
    if eval_data is not None:
        evaluation, _ = _rows(eval_data, eval_inputs, preparer, seed, None)
        train = apart_from(train, evaluation)
    if train_inputs:
        _refuse_idle_settings(preparer.config, train.report + evaluation.report if evaluation else train.report)
    return train, evaluation


def _found(data: Any, name: str) -> list[Input]:
    return [] if data is None or isinstance(data, Rows) else inputs_of(data, name)


def _rows(
    data: Any, inputs: list[Input], preparer: Preparer, seed: int, ratio: float | None
) -> tuple[Rows[Any], Rows[Any] | None]:
    if isinstance(data, Rows):
        if not preparer.takes(data[0]):
            raise CoachError(f"these rows were not loaded as {preparer.kind}: pass their source instead")
        return data, None
    if not inputs:
        raise CoachError("there is no data: give a file, a folder, a hub name or a list of rows")
    parts = [_prepared(one, preparer) for one in inputs]
    return mix(parts, [one.proportion for one in inputs], seed=seed, eval_ratio=ratio)


def _prepared(source: Input, preparer: Preparer) -> Part[Any]:
    from tqdm import tqdm

    config, report = preparer.config, Report()
    records = _capped(source.records(config, preparer.layouts.is_column), config.max_rows, report)
    identity = source.identity() if preparer.cacheable else None

    def shown() -> Iterator[Record]:
        yield from tqdm(records, f"Reading {source.name}", unit=" rows", delay=3, disable=None, leave=False)

    def write(folder: Path) -> None:
        from coach.data import arrow

        counted = arrow.write(folder, shown(), preparer.prepare, report, source.name)
        _refuse_empty(source.name, counted)
        if identity != source.identity():
            raise CoachError(f"{source.name} changed while it was being read: start again once it is written")
        (folder / arrow.REPORT).write_text(json.dumps(vars(counted)))

    if identity:
        return cached([identity, preparer.identity], write)
    prepared = list(preparer.prepare(shown(), report))
    _refuse_empty(source.name, report)
    return Part([each.item for each in prepared], index_of(prepared), report)


def _capped(records: Iterable[Record], most: int | None, report: Report) -> Iterator[Record]:
    rows = 0
    for record in records:
        if not isinstance(record.value, Dropped):
            if rows == most:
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


def _refuse_idle_settings(config: DataConfig, report: Report) -> None:
    if missing := [theirs for ours, theirs in config.columns.items() if not report.mapped[ours]]:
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
