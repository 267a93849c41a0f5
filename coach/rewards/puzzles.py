"""Generating Knights-and-Knaves puzzles with one solution, as prompts in verl's layout and worked solutions for SFT.

A claim is a nested tuple, spelt as in the published files: ("telling-truth", i), ("lying", i), ("not", claim), or
one of "and", "or", "->" and "<=>" with two claims. Person i makes the puzzle's claim i.
"""

import functools
import random
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from coach.errors import CoachError
from coach.keys import derive_key
from coach.runs import files

Claim = tuple[Any, ...]

KNIGHT, KNAVE = "telling-truth", "lying"
_WORDS = {"and": "{} and {}", "or": "{} or {}", "->": "if {} then {}", "<=>": "{} if and only if {}"}
_MAX_MISSES = 20_000
"""After so many draws in a row without a new puzzle, there are taken to be no more."""

_NAMES = "Ada Ben Cora Dev Elsa Finn Gia Hugo Iris Jon Kira Leo Mina Nils Olga Pia Quinn Rosa Sam Tara Uma Vic Wen Yuri"
_PROMPT = (
    "<|im_start|>system\nSolve the puzzle. Reason between <think> and </think>. Then, between <answer> and </answer>, "
    "give each person a line of the form '(1) NAME is a ROLE'.<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n<think>"
)
_QUIZ = (
    "Everyone on an island is either a knight, who only says what is true, or a knave, who only says what is false. "
    "You come across {}.\n{}Which of them are knights, and which are knaves?"
)
_HEAD, _FOOT = "I will try the roles one by one.", "Now every claim fits its speaker."
_TRAIN = {2: 150}
"""Two people make only about 300 different puzzles."""


def write_knights_and_knaves(
    folder: str | Path,
    people: Sequence[int] = (3,),
    *,
    train: int | None = None,
    test: int = 100,
    seed: int = 0,
    names: Sequence[str] = (),
    worked: bool = True,
) -> None:
    """Write train.parquet, test.parquet, and the training puzzles with their solutions as sft.parquet.

    Each number of `people` gets `train` puzzles (by default 900, or 150 for two people) and `test` others. Every puzzle
    has the first of `names`, or else names at random. Without `worked` the SFT rows leave the reasoning empty.
    """
    paths = {name: Path(folder) / f"{name}.parquet" for name in ("train", "test", "sft")}
    if taken := [path for path in paths.values() if path.exists()]:
        raise CoachError(f"{taken[0]} exists: give a new folder")
    _check_arguments(people, train, test, names)
    splits: dict[str, list[dict[str, Any]]] = {"test": [], "train": []}
    for size in people:
        wanted = test + (train or _TRAIN.get(size, 900))
        if len(drawn := list(islice(_draw_puzzles(size, seed), wanted))) < wanted:
            raise CoachError(f"{size} people make only {len(drawn)} different puzzles, not {wanted}: ask for fewer")
        for number, (claims, solution) in enumerate(drawn):  # the test puzzles come first, and so stay as train grows
            cast = names[:size] or random.Random(derive_key(seed, "names", size, number)).sample(_NAMES.split(), size)
            split = "test" if number < test else "train"
            splits[split].append(_row(claims, solution, cast, split, len(splits[split])))
    splits["sft"] = [_sft_row(row, worked) for row in splits["train"]]
    for name, path in paths.items():
        with files.replacing(path) as staged:
            pq.write_table(pa.Table.from_pylist(splits[name]), staged)


def _check_arguments(people: Sequence[int], train: int | None, test: int, names: Sequence[str]) -> None:
    if not isinstance(people, Sequence) or not people or len(set(people) & set(range(2, 9))) != len(people):
        raise CoachError(f"people must be a list of different numbers from 2 to 8, not {people}")
    if test < 1 or (train is not None and train < 1):
        raise CoachError("train and test must each be at least 1")
    fit = all(name.isalpha() and not re.search("knight|knave|^and$", name.lower()) for name in names)
    if names and (not fit or len({name.lower() for name in names}) != len(names) or len(names) < max(people)):
        raise CoachError(f"names must be {max(people)} or more different words, none a role or 'and', not {names}")


def _row(claims: Sequence[Claim], solution: list[bool], names: Sequence[str], split: str, index: int) -> dict[str, Any]:
    said = "".join(f'{name} says: "{_claim_text(claim, names)}."\n' for name, claim in zip(names, claims, strict=True))
    quiz = _QUIZ.format(f"{', '.join(names[:-1])} and {names[-1]}", said)
    lines = [f"({number}) {_role_text(*person)}" for number, person in enumerate(zip(names, solution, strict=True), 1)]
    truth = {"solution_text_format": "\n".join(lines), "statements": repr(tuple(claims))}
    return {
        "data_source": "kk_logic",
        "prompt": [{"role": "user", "content": _PROMPT.format(quiz)}],
        "ability": "logic",
        "reward_model": {"ground_truth": truth, "style": "rule"},
        "extra_info": {"index": index, "split": split},
        "quiz": quiz,
        "names": list(names),
        "solution": solution,
        **truth,
        "cot_head": _HEAD,
        "cot_repeat_steps": _reasoning(claims, names),
        "cot_foot": _FOOT,
    }


def _sft_row(row: dict[str, Any], worked: bool) -> dict[str, str]:
    """Plain strings, which are trained on as they are: the prompt is then the very text that sampling starts from."""
    thought = "\n".join(["", row["cot_head"], *row["cot_repeat_steps"], row["cot_foot"], ""]) if worked else ""
    answer = f"<answer>{row['solution_text_format']}</answer>"
    return {"prompt": row["prompt"][0]["content"], "completion": f"{thought}</think>{answer}"}


def _draw_puzzles(people: int, seed: int) -> Iterator[tuple[tuple[Claim, ...], list[bool]]]:
    """Claims and who is a knight. No puzzle is an earlier one with its people or the halves of a claim swapped."""
    generator, seen, misses = random.Random(derive_key(seed, "knights and knaves", people)), set(), 0
    while (misses := misses + 1) < _MAX_MISSES:
        claims = tuple(_draw_claim(generator, people) for _ in range(people))
        worlds = _all_worlds(people)
        for speaker, claim in enumerate(claims):
            worlds &= _holds(("<=>", (KNIGHT, speaker), claim), people)
        if worlds.bit_count() == 1 and (shape := _canonical_form(claims)) not in seen:
            seen.add(shape)
            misses = 0
            yield claims, [bool(worlds & _holds((KNIGHT, person), people)) for person in range(people)]


def _claim_text(claim: Claim, names: Sequence[str]) -> str:
    """A claim as a clause."""
    kind, *parts = claim
    if kind in _WORDS:
        return _WORDS[kind].format(*(_claim_text(part, names) for part in parts))
    role, person = parts[0] if kind == "not" else claim
    return f"{names[person]} is {'not ' * (kind == 'not')}a {'knight' if role == KNIGHT else 'knave'}"


def _role_text(name: str, knight: bool) -> str:
    """A role as a clause."""
    return f"{name} is a {'knight' if knight else 'knave'}"


def _reasoning(claims: Sequence[Claim], names: Sequence[str]) -> list[str]:
    """The steps of a search that supposes one role at a time, and goes back from each contradiction."""
    people, steps = len(claims), []

    def search(roles: dict[int, bool], worlds: int) -> bool:
        for speaker, knight in roles.items():
            if not worlds & _holds(("<=>", (KNIGHT, speaker), claims[speaker]), people):
                told = f"Then what {names[speaker]} says is {'false' if knight else 'true'}"
                steps.append(f"{told}, but {_role_text(names[speaker], knight)}: a contradiction.")
                return False
        if len(roles) == people:
            return True
        person = _next_person(claims, roles)
        for knight in (True, False):
            steps.append(
                f"{'Suppose' if knight else 'Go back, and suppose instead'} {_role_text(names[person], knight)}."
            )
            if search(roles | {person: knight}, worlds & _holds((KNIGHT if knight else KNAVE, person), people)):
                return True
        return False

    search({}, _all_worlds(people))
    return steps


def _next_person(claims: Sequence[Claim], roles: Mapping[int, bool]) -> int:
    """Someone of whom the latest people spoke, so that a wrong guess shows early."""
    spoken_of = [person for speaker in reversed(list(roles)) for person in _subjects(claims[speaker])]
    return next(person for person in (*spoken_of, *range(len(claims))) if person not in roles)


def _subjects(claim: Claim) -> list[int]:
    return [claim[1]] if claim[0] in (KNIGHT, KNAVE) else [person for part in claim[1:] for person in _subjects(part)]


def _draw_claim(generator: random.Random, people: int) -> Claim:
    first, second = generator.sample([(role, person) for role in (KNIGHT, KNAVE) for person in range(people)], 2)
    kind = generator.choice(["plain", "not", *_WORDS])
    return first if kind == "plain" else (kind, first) if kind == "not" else (kind, first, second)


def _all_worlds(people: int) -> int:
    return (1 << 2**people) - 1


@functools.cache
def _holds(claim: Claim, people: int) -> int:
    """The worlds in which `claim` is true, a bit for each. In world w, person i is a knight if w has bit i."""
    kind, everywhere = claim[0], _all_worlds(people)
    if kind in (KNIGHT, KNAVE):
        return sum(1 << world for world in range(2**people) if (world >> claim[1] & 1) == (kind == KNIGHT))
    a, b = _holds(claim[1], people), _holds(claim[-1], people)
    return {"not": ~a, "and": a & b, "or": a | b, "->": ~a | b, "<=>": ~(a ^ b)}[kind] & everywhere


def _canonical_form(claims: Sequence[Claim]) -> tuple[int, ...]:
    """What stays the same when the people are renumbered: each is marked by their claim about the others' marks."""

    def spelt(claim: Claim, speaker: int, marks: Sequence[int]) -> str:
        kind, *parts = claim
        if kind in (KNIGHT, KNAVE):
            return f"{kind} {'self' if parts[0] == speaker else marks[parts[0]]}"
        halves = [spelt(part, speaker, marks) for part in parts]
        return f"{kind} {len(set(_subjects(claim)))} {halves if kind == '->' else sorted(halves)}"

    marks = [0] * len(claims)
    for _ in claims:
        marks = [derive_key(spelt(claim, speaker, marks)) for speaker, claim in enumerate(claims)]
    return tuple(sorted(marks))
