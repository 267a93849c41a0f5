"""`coach data`: what a file will be trained on as. It loads the tokenizer, but no weights."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any

import numpy as np
from transformers import PreTrainedTokenizerBase

from coach.cli.settings import DataCommand
from coach.cli.terminal import note, show
from coach.data import Continuation, Group, Prompt, Rows, load_groups, load_prompts, sources
from coach.data.dataset import natural_kind
from coach.data.rows import to_json
from coach.errors import CoachError
from coach.models import families, loading

_SHOWN_CHARACTERS = 600


def run(settings: DataCommand) -> None:
    """Prepare the data as a trainer would, and describe it."""
    data, eval_data = sources(*settings.data), sources(*settings.eval_data) if settings.eval_data else None
    kind = natural_kind(data, settings) if settings.kind == "auto" else settings.kind
    if kind != "supervised" and settings.action_weight != 1:
        raise CoachError(f"action_weight applies to supervised rows, not to {kind}: leave it out")
    limit = families.position_limit(loading.load_config(settings.pretrain))
    tokenizer = loading.load_tokenizer(settings.pretrain)
    loaded: tuple[Rows[Any], Rows[Any] | None]
    if kind == "prompts":
        loaded = load_prompts(data, eval_data, tokenizer, settings, seed=settings.seed, limit=limit)
    else:
        loaded = load_groups(
            data,
            eval_data,
            tokenizer,
            settings,
            seed=settings.seed,
            pairs=kind == "pairs",
            labels=kind == "unpaired",
            limit=limit,
        )
    train, evaluation = loaded
    summary = [f"Read as:    {kind}", *_summary(train, tokenizer, settings)]
    if evaluation is not None:
        summary.append(f"Evaluation: {evaluation.report}")
    if settings.json:
        note("\n".join(summary))
        show(map(to_json, train))
    else:
        show([*summary, *_examples(train[: settings.show], tokenizer)])


def _summary(rows: Rows[Any], tokenizer: PreTrainedTokenizerBase, settings: DataCommand) -> list[str]:
    report = rows.report
    tokens, trained, longest = np.fromiter(map(_counts, rows), np.dtype((np.int64, 3)), len(rows)).T
    low, median, high, most = np.percentile(longest, [0, 50, 95, 100], method="nearest")
    lines = [f"Layout:     {report.layout}"]
    if report.conversations:
        default = "the model's" if tokenizer.chat_template else "simple, since the model has none"
        lines.append(f"Template:   {_shortened(settings.chat_template or default)}")
    lines += [
        f"Rows:       {report.summary}",
        f"Tokens:     {tokens.sum():,}" + (f", of which {trained.sum():,} are trained on" if trained.any() else ""),
        f"Lengths:    shortest {low:,}, median {median:,}, 95th percentile {high:,}, longest {most:,}",
    ]
    lines += [f"{heading + ':':11} {text}" for heading, text in report.remarks]
    return lines + [
        f"Dropped:    {count:,}, {reason}; the first is {report.first_dropped[reason]}"
        for reason, count in report.dropped.items()
    ]


def _counts(row: Group | Prompt) -> tuple[int, int, int]:
    """A row's tokens, its trained tokens, and its longest sequence."""
    if isinstance(row, Prompt):
        return len(row.ids), 0, len(row.ids)
    lengths = [len(continuation.ids) for continuation in row.continuations]
    untrained = sum(continuation.weights.count(0) for continuation in row.continuations)
    return len(row.prefix) + sum(lengths), sum(lengths) - untrained, len(row.prefix) + max(lengths)


def _examples(rows: Sequence[Group | Prompt], tokenizer: PreTrainedTokenizerBase) -> Iterator[str]:
    for number, row in enumerate(rows, 1):
        if isinstance(row, Prompt):
            yield f"\n--- Row {number} (other columns: {', '.join(row.columns) or 'none'})"
            yield _shortened(tokenizer.decode(row.ids))
            continue
        label = f"{'desirable' if row.labels[0] else 'undesirable'}; " if len(row.labels) == 1 else ""
        yield f"\n--- Row {number} ({label}trained tokens in [[ ]])"
        prefix = _shortened(tokenizer.decode(row.prefix))
        sides = [
            "\n--- and\n".join(_marked(continuation, tokenizer) for continuation in side) for side in row.completions
        ]
        yield prefix + sides[0] if len(sides) == 1 else f"{prefix}\n--- chosen\n{sides[0]}\n--- rejected\n{sides[1]}"


def _marked(continuation: Continuation, tokenizer: PreTrainedTokenizerBase) -> str:
    text = ""
    for weight, run in groupby(zip(continuation.weights, continuation.ids, strict=True), key=lambda pair: pair[0]):
        piece = _shortened(tokenizer.decode([token for _, token in run]))
        text += f"[[{piece}]]{'' if weight == 1 else f'*{weight:g}'}" if weight else piece
    return text


def _shortened(text: str) -> str:
    half = _SHOWN_CHARACTERS // 2
    if len(text) <= _SHOWN_CHARACTERS + 40:
        return text
    return f"{text[:half]} (... {len(text) - 2 * half:,} characters ...) {text[-half:]}"
