"""Trajectories and pairs as the rows that the trainers take."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from coach.agents.records import Row, Trajectory, from_turns
from coach.config.data import DataConfig
from coach.data import Encoder, Group, Rows, load_groups
from coach.data.cells import Dropped
from coach.data.rows import Report, digest, to_json
from coach.data.truncation import Lengths


@dataclass(frozen=True)
class PairRows:
    """A group for each pair."""

    rows: Rows[Group]
    outcome: list[bool]
    """Whether each is an outcome pair."""


def expert_rows(experts: Sequence[Trajectory], tokenizer: Any, config: DataConfig, limit: int | None) -> Rows[Group]:
    """Rows that train the expert's turns, and not those of the opening."""
    data = [
        {"prompt": one.messages[: one.start], "completion": one.messages[one.start :], "tools": one.tools}
        for one in experts
    ]
    return load_groups(data, None, tokenizer, config, seed=0, pairs=False, limit=limit)[0]


def pair_rows(pairs: Sequence[Row], tokenizer: Any, config: DataConfig, limit: int | None) -> PairRows | None:
    """The pairs that teach something within the length limit, or None if none does."""
    encoder, lengths = Encoder(tokenizer, config), Lengths.of(config, limit)
    report = Report(read=len(pairs), conversations=len(pairs), layouts=Counter(pairs=len(pairs)))
    groups, outcome = [], []
    for number, pair in enumerate(pairs, 1):
        sides = [from_turns(pair[name]) for name in ("chosen", "rejected")]
        try:
            group = encoder.group(from_turns(pair["prompt"]), sides, tools=pair.get("tools", ()))
            groups.append(lengths.fit_group(group, encoder.tokens.bos, report, pair=True))
        except Dropped as reason:
            report.drop(str(reason), f"pair {number}")
        else:
            outcome.append(pair["step"] == 0)
    report.kept = len(groups)
    return (
        PairRows(Rows.of(groups, [digest(to_json(one).encode()) for one in groups], report), outcome)
        if groups
        else None
    )
