"""Proportions and the held-out split. Both go by source rows, so that the pieces of a conversation stay together."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

import numpy as np

from coach.data.report import Report
from coach.data.rows import Part, Rows, T
from coach.errors import CoachError
from coach.keys import permutation


def mix(
    parts: Sequence[Part[T]], proportions: Sequence[Fraction], *, seed: int, eval_ratio: float | None
) -> tuple[Rows[T], Rows[T] | None]:
    """Take the shares below 1, then hold prompts out, and only then make copies, so that none is on both sides."""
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
        picks += [_items(origins, rows)] * copies
        picks.append(_items(origins, _share(rows, fraction, seed, "copy", number)))
    train, evaluation = np.concatenate(picks), _items(origins, held)
    distinct = len(_items(origins, np.concatenate(once)))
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
    prompts = _same_prompts(np.concatenate([train.prompts, evaluation.prompts]))
    if not (shared := np.isin(prompts[: len(train)], prompts[len(train) :])).any():
        return train
    if shared.all():
        raise CoachError(
            "eval_data has every prompt of data, so nothing is held out and nothing is left to train on: give "
            "eval_data other rows, or leave it out and set eval_ratio"
        )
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
    """[rows] Whether each is held out. Whole prompts are taken in a seeded order, for as long as they fit the share."""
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


def _items(origins: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The items that came from these rows, in the order of their sources."""
    return np.flatnonzero(np.isin(origins, rows))
