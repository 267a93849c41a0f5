"""What the rules share: which rows are theirs, and where a row keeps its ground truth."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from typing import Any, ClassVar

from coach.errors import CoachError
from coach.rewards.base import Call, CodedReward, Content, Turn, Verdict, accepted, clip
from coach.rewards.replies import last_message, opening_of, reply_of

log = logging.getLogger(__name__)

TAGS = ("<think>", "</think>", "<answer>", "</answer>")

MAX_NESTING = 100
"""How deep the lists, objects and brackets of a ground truth may be."""

_NESTED = (Mapping, list, tuple)

# Words of a `data_source`, such as kk_logic, openai/gsm8k or lighteval/MATH. The first rule that matches has the row.
_SOURCES = {"kk": "kk|knights", "gsm8k": "gsm8k", "math": r"math|mathematics|aime|amc|numina(?:math)?"}


def rule_of(source: Any) -> str | None:
    """The name of the rule for a `data_source`, if one is known."""
    text = str(source).lower()
    return next((name for name, words in _SOURCES.items() if re.search(f"(?<![a-z])({words})(?![a-z])", text)), None)


class Rule(CodedReward):
    """Compares a response with its row's ground truth. Level 1 is a correct response, and the higher the worse."""

    _columns: ClassVar[tuple[str, ...]] = ("ground_truth", "answer", "solution")
    _expects: ClassVar[str]
    _unanswered: ClassVar[Verdict]
    """What a response gets that was cut off, or that ends in a tool call."""

    def __init__(self) -> None:
        self._passed_over: set[str] = set()

    def levels(self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any) -> list[int | None]:
        """TRPA's level of each completion, or None on another rule's rows."""
        return [verdict.level for verdict in accepted(self.judge(Call(prompts, completions, columns)))]

    def judge(self, call: Call) -> list[Verdict]:
        count = len(call.completions)
        used = ("data_source", "reward_model", "completion_finished", *self._columns)
        columns = {key: values for name, values in call.columns.items() if (key := name.strip().lower()) in used}
        for name, values in {"prompts": call.prompts, **columns}.items():
            if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or len(values) != count:
                raise CoachError(f"the rule {self.name} needs {name} as a list of {count}, one a completion")
        cells = {name: list(values) for name, values in columns.items()}
        rows = [{name: cells[name][at] for name in cells} for at in range(count)]
        samples = zip(call.prompts, call.completions, rows, call.turns or [Turn()] * count, strict=True)
        return [self._judge_one(*sample) for sample in samples]

    def preview(self, prompt: Content, row: Mapping[str, Any]) -> Verdict:
        """The error that any response in `row` would get, or else some score if the rule applies."""
        cells = {name.strip().lower(): cell for name, cell in row.items()}
        value = self._find_truth(cells) if self._owns(cells) else None
        if value is not None and not _too_deep(value) and self._may_be_truth(value):
            return Verdict(0.0)
        return self._judge_one(prompt, "", cells, Turn())

    def _may_be_truth(self, value: Any) -> bool:
        """A check that is quick enough for all rows of a large file, at the start of a run."""
        return self._read_truth(value) is not None

    def _read_truth(self, value: Any) -> Any:
        """A ground truth in the form that `_grade` takes, or None if `value` is not one."""
        raise NotImplementedError

    def _grade(self, response: str, truth: Any, opening: str) -> Verdict:
        """`opening` is the part of the assistant's turn that stood in the prompt."""
        raise NotImplementedError

    def _judge_one(self, prompt: Content, completion: Content, row: dict[str, Any], turn: Turn) -> Verdict:
        source = row.get("data_source")
        if not self._owns(row):
            return Verdict()
        if (value := self._find_truth(row)) is None:
            return Verdict(
                error=f"the rule {self.name} finds no ground truth for the prompt {clip(prompt)}. It looks in the "
                f"columns reward_model.ground_truth, {', '.join(self._columns)}; name another with --columns "
                "'{answer: NAME}'"
            )
        if _too_deep(value):
            return Verdict(error=f"the ground truth of the prompt {clip(prompt)} is nested over {MAX_NESTING} deep")
        if (truth := self._read_truth(value)) is not None:
            reply, last = self._reply(completion), last_message(completion)
            if not row.get("completion_finished", True) or last.get("tool_calls") or last.get("role") == "tool":
                return self._unanswered
            if last.get("reasoning_content"):  # then the message holds the whole turn
                return self._grade(reply, truth, "")
            return self._grade(reply if turn.text is None else turn.text, truth, opening_of(prompt, turn.context))
        problem = f"the rule {self.name} needs {self._expects} as the ground truth, not {clip(value)}"
        if rule_of(source) or not source:
            return Verdict(error=f"{problem}, in the row of the prompt {clip(prompt)}")
        if str(source) not in self._passed_over:  # a task that coach does not know, which another reward may score
            self._passed_over.add(str(source))
            log.warning("%s, so it gives no score to such rows of the data_source %s", problem, source)
        return Verdict()

    def _owns(self, row: Mapping[str, Any]) -> bool:
        return rule_of(row.get("data_source")) in (None, self.name)

    def _find_truth(self, row: Mapping[str, Any]) -> Any:
        """The first cell that holds one, followed into objects. CSV and mixed Parquet files have those as JSON."""
        for name in ("reward_model", *self._columns):
            if _too_deep(value := row.get(name)):
                return value
            if isinstance(value, str) and value.startswith('{"'):
                with suppress(ValueError):
                    value = json.loads(value)
            if isinstance(value, Mapping):
                value = self._find_truth(value)
            elif name == "reward_model" or (isinstance(value, str) and not value.strip()):
                continue
            if value is not None:
                return value
        return None

    def _reply(self, completion: Content) -> str:
        if (reply := reply_of(completion)) is None:
            raise CoachError(
                f"the rule {self.name} reads texts or messages, not {clip(completion)}. In training it needs a "
                "tokenizer that decodes"
            )
        return reply


def _too_deep(value: Any) -> bool:
    """Without recursion, which is what such a value would exhaust."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if any(isinstance(one, str) and _bracket_depth(one) > MAX_NESTING for one in level):
            return True
        nested = (one.values() if isinstance(one, Mapping) else one for one in level if isinstance(one, _NESTED))
        if not (level := list(chain.from_iterable(nested))):
            return False
    return True


def _bracket_depth(text: str) -> int:
    return max(accumulate(1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", text)), default=0)
