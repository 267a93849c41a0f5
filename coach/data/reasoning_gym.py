"""The generated tasks of reasoning-gym (github.com/open-thought/reasoning-gym), as rows."""

import inspect
import os
import random
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from coach.errors import CoachError

NAME = "reasoning_gym"
SPLITS = {"train": (0, 10_000), "validation": (2 * 10**9, 500), "test": (3 * 10**9, 500)}
"""The seed of each split's first row, and its number of rows. Some tasks take no seed from 2**32 on."""
ENDLESS = 10**9

_BLOCK = 500
"""The rows in one of the package's datasets. Some tasks lay out all of theirs at once."""
_ORDERED_BY_HASH = ("isomorphic_strings", "ransom_note")
"""Their questions follow the order of a set of texts."""

_RUNS_CODE = re.compile(r"(?<![\w.])(eval|exec)\(|parse_expr|sympify")


@lru_cache(256)
def generator(task: str, first_seed: int = 0) -> Any:
    """A dataset of the task, with its default settings."""
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise CoachError(f"{NAME} needs `pip install reasoning-gym`, which is coach's extra of that name") from error
    if task not in DATASETS or task == "composite":
        raise CoachError(f"name a task as {NAME}@TASK. There are {', '.join(sorted(DATASETS.keys() - {'composite'}))}")
    if task in _ORDERED_BY_HASH and not os.environ.get("PYTHONHASHSEED", "").isdecimal():
        raise CoachError(f"reasoning-gym asks other {task} questions in each process: set PYTHONHASHSEED=0")
    dataset = create_dataset(task, seed=first_seed, size=_BLOCK)
    if _RUNS_CODE.search(_source_of(type(dataset), "score_answer", set())):
        raise CoachError(
            f"reasoning-gym scores {task} by running the model's answer as Python, with this process's rights. Choose "
            "another task, or score it in a sandbox with a reward of your own"
        )
    return dataset


def entry(task: str, seed: int) -> Any:
    """The question and its answer. Some tasks also draw from Python's global generator, so that is seeded meanwhile."""
    index, state = seed % _BLOCK, random.getstate()
    dataset = generator(task, seed - index)
    try:
        random.seed(seed)
        return dataset[index]
    finally:
        random.setstate(state)


def _source_of(kind: type, method: str, seen: set[str]) -> str:
    """With that of the methods which it calls."""
    if method in seen or not inspect.isroutine(function := getattr(kind, method, None)):
        return ""
    seen.add(method)
    source = inspect.getsource(function)
    return source + "".join(_source_of(kind, name, seen) for name in re.findall(r"\.(\w+)\(", source))


class Tasks(Sequence[dict[str, Any]]):
    """One split of one task. A row names its task and seed, from which the rule generates it again."""

    def __init__(self, task: str | None, split: str, endless: bool) -> None:
        if split not in SPLITS:
            raise CoachError(f"{NAME} has the splits {', '.join(SPLITS)}, not {split!r}")
        generator(task)
        self._task, (first, size) = str(task), SPLITS[split]
        self._seeds = range(first, first + (ENDLESS if endless else size))

    def __len__(self) -> int:
        return len(self._seeds)

    def __getitem__(self, index: Any) -> Any:
        question = entry(self._task, seed := self._seeds[index])["question"]
        content = f"{question.rstrip()}\n\nGive your final answer between <answer> and </answer>."
        truth = {"ground_truth": f"{self._task} {seed}", "data_source": f"{NAME}/{self._task}"}
        return {"prompt": [{"role": "user", "content": content}], **truth}
