"""The Knights-and-Knaves rule: a score for the format and the roles."""

import re
from typing import Any

from coach.rewards.base import Verdict
from coach.rewards.rule import TAGS, Rule

CORRECT, WRONG, UNPARSED = Verdict(3.0, 1), Verdict(-0.5, 2), Verdict(-1.0, 3)
EMPTY, MALFORMED = Verdict(-1.0, 4), Verdict(-3.0, 4)

_ENTRY = re.compile(r"(?:\(\d+\) ?)?(\w.*) is a (knight|knave)\.?")


class KnightsAndKnaves(Rule):
    """3 for all roles right, -0.5 for a wrong one, -1 for an answer that does not parse, -3 for a wrong format."""

    name = "kk"
    _columns = ("ground_truth", "solution_text_format", "solution_text", "answer", "solution")
    _expects = "lines like '(1) Amelia is a knight'"
    _unanswered = MALFORMED

    def _read_truth(self, value: Any) -> dict[str, str] | None:
        parts = (" ".join(part.split()) for part in re.split(r"[\n,]|\band\b", str(value).lower()))
        entries = [_ENTRY.fullmatch(part) for part in parts if part]
        return {entry[1]: entry[2] for entry in entries if entry} if entries and all(entries) else None

    def _grade(self, response: str, truth: dict[str, str], opening: str) -> Verdict:
        turn = opening + response
        places = [turn.find(tag) for tag in TAGS]
        if any(turn.count(tag) != 1 for tag in TAGS) or places != sorted(places):
            return MALFORMED
        answer = " ".join(turn[places[2] + len(TAGS[2]) : places[3]].lower().split())
        if not answer:
            return EMPTY
        claims = {name: re.search(rf"\b{re.escape(name)} is a (knight|knave)\b", answer) for name in truth}
        roles = {name: claim[1] for name, claim in claims.items() if claim}
        if len(roles) != len(truth) or answer.count("knight") + answer.count("knave") != len(truth):
            return UNPARSED
        return CORRECT if roles == truth else WRONG
