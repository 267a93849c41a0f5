"""The generated tasks of reasoning-gym (github.com/open-thought/reasoning-gym), as rows."""

import inspect
import re
from collections.abc import Sequence
from functools import cache
from typing import Any

from coach.errors import CoachError

NAME = "reasoning_gym"
SPLITS = {"train": (0, 10_000), "validation": (2**40, 500), "test": (2**41, 500)}
"""The seed of each split's first row, and its number of rows."""
ENDLESS = 2**39

_RUNS_CODE = re.compile(r"(?<![\w.])(eval|exec)\(|parse_expr|sympify")


@cache
def generator(task: str) -> Any:
    """The task's dataset with its default settings. Its row n comes from the seed n."""
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError as error:
        raise CoachError(f"{NAME} needs `pip install reasoning-gym`, which is coach's extra of that name") from error
    if task not in DATASETS or task == "composite":
        raise CoachError(f"name a task as {NAME}@TASK. There are {', '.join(sorted(DATASETS.keys() - {'composite'}))}")
    dataset = create_dataset(task, seed=0)
    if _RUNS_CODE.search(_source_of(type(dataset), "score_answer", set())):
        raise CoachError(
            f"reasoning-gym scores {task} by running the model's answer as Python, with this process's rights. Choose "
            "another task, or score it in a sandbox with a reward of your own"
        )
    return dataset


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
        self._task, self._generator, (first, size) = task, generator(task), SPLITS[split]
        self._seeds = range(first, first + (ENDLESS if endless else size))

    def __len__(self) -> int:
        return len(self._seeds)

    def __getitem__(self, index: Any) -> Any:
        question = self._generator[seed := self._seeds[index]]["question"]
        content = f"{question.rstrip()}\n\nGive your final answer between <answer> and </answer>."
        truth = {"ground_truth": f"{self._task} {seed}", "data_source": f"{NAME}/{self._task}"}
        return {"prompt": [{"role": "user", "content": content}], **truth}
