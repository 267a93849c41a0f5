"""Rule-based rewards, which compare a response with its row's ground truth: the base class, and most of the rules."""

import json
import logging
import re
import unicodedata
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from itertools import accumulate, chain
from typing import Any, ClassVar

from coach.data import reasoning_gym
from coach.errors import CoachError
from coach.rewards.answers import Answer, final_answer, is_formula, last_message, marked_answer, prefill_of, reply_text
from coach.rewards.base import Content, DecodedTurn, ProgrammaticReward, RewardInputs, RewardResult, short_repr

log = logging.getLogger(__name__)

TAGS = ("<think>", "</think>", "<answer>", "</answer>")

MAX_NESTING = 100
"""How deep the lists, objects and brackets of a ground truth may be."""

_NESTED = (Mapping, list, tuple)

# Words of a `data_source`, such as kk_logic, openai/gsm8k or lighteval/MATH. The first rule that matches has the row.
_SOURCES = {
    "reasoning_gym": "reasoning_gym",
    "kk": "kk|knights",
    "gsm8k": "gsm8k",
    "math": r"math|mathematics|aime|amc|numina(?:math)?",
}


def rule_of(source: object) -> str | None:
    """The name of the rule for a `data_source`, if one is known."""
    text = str(source).lower()
    return next((name for name, words in _SOURCES.items() if re.search(f"(?<![a-z])({words})(?![a-z])", text)), None)


class Rule(ProgrammaticReward):
    """Compares a response with its row's ground truth. Level 1 is a correct response, and the higher the worse."""

    _columns: ClassVar[tuple[str, ...]] = ("ground_truth", "answer", "solution")
    _expected_truth: ClassVar[str]
    _unanswered: ClassVar[RewardResult]
    """What a response gets that was cut off, or that ends in a tool call."""

    def __init__(self) -> None:
        self._warned_sources: set[str] = set()

    def levels(self, prompts: Sequence[Content], completions: Sequence[Content], **columns: Any) -> list[int | None]:
        """TRPA's level of each completion, or None on another rule's rows."""
        return [result.level for result in self._evaluate_or_raise(RewardInputs(prompts, completions, columns))]

    def evaluate(self, inputs: RewardInputs) -> list[RewardResult]:
        count = len(inputs.completions)
        used = ("data_source", "reward_model", "completion_finished", *self._columns)
        columns = {key: values for name, values in inputs.columns.items() if (key := name.strip().lower()) in used}
        for name, values in {"prompts": inputs.prompts, **columns}.items():
            if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or len(values) != count:
                raise CoachError(f"the rule {self.name} needs {name} as a list of {count}, one a completion")
        cells = {name: list(values) for name, values in columns.items()}
        rows = [{name: cells[name][i] for name in cells} for i in range(count)]
        samples = zip(inputs.prompts, inputs.completions, rows, inputs.turns or [DecodedTurn()] * count, strict=True)
        return [self._evaluate_one(*sample) for sample in samples]

    def check_row(self, prompt: Content, row: Mapping[str, Any]) -> RewardResult:
        """The error that any response in `row` would get, or else some score if the rule applies."""
        cells = {name.strip().lower(): cell for name, cell in row.items()}
        value = self._find_truth(cells) if self._applies_to(cells) else None
        if value is not None and not _too_deep(value) and self._may_be_truth(value):
            return RewardResult(0.0)
        return self._evaluate_one(prompt, "", cells, DecodedTurn())

    def _may_be_truth(self, value: Any) -> bool:
        """A check that is quick enough for all rows of a large file, at the start of a run."""
        return self._parse_truth(value) is not None

    def _parse_truth(self, value: Any) -> Any:
        """A ground truth in the form that `_grade` takes, or None if `value` is not one."""
        raise NotImplementedError

    def _grade(self, response: str, truth: Any, prefill: str) -> RewardResult:
        """`prefill` is the part of the assistant's turn that stood in the prompt."""
        raise NotImplementedError

    def _evaluate_one(
        self, prompt: Content, completion: Content, row: dict[str, Any], turn: DecodedTurn
    ) -> RewardResult:
        source = row.get("data_source")
        if not self._applies_to(row):
            return RewardResult()
        if (value := self._find_truth(row)) is None:
            return RewardResult(
                error=f"the rule {self.name} finds no ground truth for the prompt {short_repr(prompt)}. It looks in "
                f"the columns reward_model.ground_truth, {', '.join(self._columns)}; name another with --columns "
                "'{answer: NAME}'"
            )
        if _too_deep(value):
            return RewardResult(
                error=f"the ground truth of the prompt {short_repr(prompt)} is nested over {MAX_NESTING} deep"
            )
        if (truth := self._parse_truth(value)) is not None:
            reply, last = self._reply(completion), last_message(completion)
            if not row.get("completion_finished", True) or last.get("tool_calls") or last.get("role") == "tool":
                return self._unanswered
            if last.get("reasoning_content"):  # then the message holds the whole turn
                return self._grade(reply, truth, "")
            return self._grade(reply if turn.text is None else turn.text, truth, prefill_of(prompt, turn.context))
        problem = f"the rule {self.name} needs {self._expected_truth} as the ground truth, not {short_repr(value)}"
        if rule_of(source) or not source:
            return RewardResult(error=f"{problem}, in the row of the prompt {short_repr(prompt)}")
        if str(source) not in self._warned_sources:  # a task that coach does not know, which another reward may score
            self._warned_sources.add(str(source))
            log.warning("%s, so it gives no score to such rows of the data_source %s", problem, source)
        return RewardResult()

    def _applies_to(self, row: Mapping[str, Any]) -> bool:
        return rule_of(row.get("data_source")) in (None, self.name)

    def _find_truth(self, row: Mapping[str, Any]) -> Any:
        """The row's first ground truth, also inside objects, which CSV and mixed Parquet files hold as JSON."""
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
        if (reply := reply_text(completion)) is None:
            raise CoachError(
                f"the rule {self.name} reads texts or messages, not {short_repr(completion)}. In training it needs a "
                "tokenizer that decodes"
            )
        return reply


def _too_deep(value: Any) -> bool:
    """Whether `value` is nested over `MAX_NESTING` deep. Recursion would overflow the stack on such a value."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        if any(isinstance(item, str) and _bracket_depth(item) > MAX_NESTING for item in level):
            return True
        nested = (item.values() if isinstance(item, Mapping) else item for item in level if isinstance(item, _NESTED))
        if not (level := list(chain.from_iterable(nested))):
            return False
    return True


def _bracket_depth(text: str) -> int:
    return max(accumulate(1 if bracket in "([{" else -1 for bracket in re.findall(r"[][(){}]", text)), default=0)


_KK_CORRECT, _KK_WRONG, _KK_UNPARSED = RewardResult(3.0, 1), RewardResult(-0.5, 2), RewardResult(-1.0, 3)
_KK_EMPTY, _KK_MALFORMED = RewardResult(-1.0, 4), RewardResult(-3.0, 4)

_KK_ROLE = re.compile(r"(?:\(\d+\) ?)?(\w.*) is a (knight|knave)\.?")


class KnightsAndKnaves(Rule):
    """3 for all roles right, -0.5 for a wrong one, -1 for an answer that does not parse, -3 for a wrong format."""

    name = "kk"
    _columns = ("ground_truth", "solution_text_format", "solution_text", "answer", "solution")
    _expected_truth = "lines like '(1) Amelia is a knight'"
    _unanswered = _KK_MALFORMED

    def _parse_truth(self, value: Any) -> dict[str, str] | None:
        parts = (" ".join(part.split()) for part in re.split(r"[\n,]|\band\b", str(value).lower()))
        entries = [_KK_ROLE.fullmatch(part) for part in parts if part]
        return {entry[1]: entry[2] for entry in entries if entry} if entries and all(entries) else None

    def _grade(self, response: str, truth: dict[str, str], prefill: str) -> RewardResult:
        turn = prefill + response
        places = [turn.find(tag) for tag in TAGS]
        if any(turn.count(tag) != 1 for tag in TAGS) or places != sorted(places):
            return _KK_MALFORMED
        answer = " ".join(turn[places[2] + len(TAGS[2]) : places[3]].lower().split())
        if not answer:
            return _KK_EMPTY
        claims = {name: re.search(rf"\b{re.escape(name)} is a (knight|knave)\b", answer) for name in truth}
        roles = {name: claim[1] for name, claim in claims.items() if claim}
        if len(roles) != len(truth) or answer.count("knight") + answer.count("knave") != len(truth):
            return _KK_UNPARSED
        return _KK_CORRECT if roles == truth else _KK_WRONG


CORRECT, WRONG, UNANSWERED = RewardResult(1.0, 1), RewardResult(0.0, 2), RewardResult(0.0, 3)

# Every repeat is possessive or bounded, so that no input makes a search go back over the text.
DIGITS = r"\d++(?:\.\d++)?+|(?<![\w.])\.\d++"
TIMES_TEN = (
    r" ?(?:[x*·\N{MULTIPLICATION SIGN}]|\\times|\\cdot) ?10 ?(?:\^|\*\*) ?"
    r"(?P<open>[{(] ?)?(?P<power>[-+]?\d++)(?(open) ?[})])"
)
SCALES = {"thousand": 3, "million": 6, "billion": 9, "trillion": 12}

_NUMBER = re.compile(
    r"(?=[-$€£\d.])(?P<minus>(?<![\w)-])-)?[$€£]?+"  # a hyphen after a word or a number is no sign
    r"(?:(?<![\d.])(?P<whole>\d{1,9}+) (?=\d{1,3}+/\d))?"
    rf"(?:10(?:\^|\*\*)[{{(]?(?P<ten_to>[-+]?\d++)[}})]?|(?P<digits>{DIGITS})(?:[eE](?P<e>[-+]?\d++)|{TIMES_TEN})?)"
    rf"(?: ?/ ?(?P<over>\d++(?:\.\d++)?+))?(?: (?P<scale>{'|'.join(SCALES)})\b)?"
)
_GROUPED = re.compile(r"(?<![\d.])\d{1,3}+(?:(?:,\d\d(?=,\d)){0,6}(?:[, _]\d{3}(?!\d))++)")
_SUPERSCRIPTS = str.maketrans("⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻", "0123456789+-")
_SPACES = re.compile(r"\\[,;: ]|[\N{NO-BREAK SPACE}\N{THIN SPACE}\N{NARROW NO-BREAK SPACE}]")
_SPELLINGS = {"\\$": "$", "\\!": "", "{,}": ",", "\\dfrac": "\\frac", "\\tfrac": "\\frac"}
_FRACTION = re.compile(r"(\d ?)?\\frac(?:\{(-?[\d.]++)\}|(\d))(?:\{([\d.]++)\}|(\d))")
_UNIT = re.compile(r"\\(?:text|mathrm|mbox)\{[^{}]*+\}(?:\^\{?\d\}?)?")
_SCALE_IN_TEXT = re.compile(rf" ?\\text\{{ ?({'|'.join(SCALES)})")
_EXPONENT_OF_UNIT = re.compile(r"(?<=[a-zA-Z])\^\{?\d\}?")
_SPACED_MINUS = re.compile(r"^\s*+- ")
_OPERATION = re.compile(r"\\(?:sqrt|pi)|π|\d(?:, |(?<!10)\^\{?| ?[*\N{MULTIPLICATION SIGN}] ?(?!10)| ?\+ ?| - )-?\d")

# With a fixed precision long digits cost nothing more, and without traps 1/0 is just wrong.
_EXACT = Context(prec=2000, Emax=MAX_EMAX, Emin=MIN_EMIN, traps=[])


class GSM8K(Rule):
    """1 if the number in the final answer equals the ground truth, and otherwise 0."""

    name = "gsm8k"
    _expected_truth = "a number, or a solution with one after #### or in \\boxed{}"
    _unanswered = UNANSWERED

    def _parse_truth(self, value: Any) -> Decimal | None:
        text = _SPACED_MINUS.sub("-", truth_text(value))
        numbers = (
            _stated_numbers(marked)
            if (marked := marked_answer(text))
            else list(_NUMBER.finditer(_normalize_numbers(text)))
        )
        return _possible_values(numbers[0])[0] if len(numbers) == 1 else None

    def _grade(self, response: str, truth: Decimal, prefill: str) -> RewardResult:
        if not (answer := final_answer(prefill, response)) or not (numbers := _stated_numbers(answer)):
            return UNANSWERED
        return CORRECT if all(truth in _possible_values(number) for number in numbers) else WRONG


class ReasoningGym(Rule):
    """reasoning-gym's own score, from 0 to 1, for the last text between <answer> and </answer>."""

    name = reasoning_gym.NAME
    _expected_truth = "a task and a seed, as the data reasoning_gym@TASK has them"
    _unanswered = UNANSWERED

    def _parse_truth(self, value: Any) -> tuple[str, int] | None:
        match = re.fullmatch(r"(\w+) (\d{1,18})", str(value))
        return (match[1], int(match[2])) if match else None

    def _grade(self, response: str, truth: tuple[str, int], prefill: str) -> RewardResult:
        turn, dataset = prefill + response, reasoning_gym.generator(truth[0])
        _, opened, rest = turn.rpartition("</think>")[2].rpartition("<answer>")
        answer, closed, _ = rest.partition("</answer>")
        if not (opened and closed) or turn.rfind("<think>") > turn.rfind("</think>"):
            return UNANSWERED
        entry = reasoning_gym.entry(*truth)
        try:
            score = float(dataset.score_answer(answer.strip(), entry))
        except (ArithmeticError, AttributeError, LookupError, SyntaxError, TypeError, ValueError):
            return UNANSWERED  # some of its scorers raise on an answer in the wrong form
        return RewardResult(score, CORRECT.level if score >= 1 else WRONG.level)


def truth_text(truth: object) -> str:
    """A ground truth as text."""
    return format(Decimal(str(truth)), "f") if isinstance(truth, float) else str(truth)


def to_ascii(text: str) -> str:
    """With LaTeX in place of superscripts, roots and fractions such as ½, and plain minus signs."""
    text = re.sub("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]++", lambda match: f"^{{{match[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda match: _as_fraction(match[0]), text)
    text = re.sub(r"√(?:(\d++(?:\.\d++)?|[a-z])|\(([^()]*+)\))", r"\\sqrt{\1\2}", text)
    return re.sub(r"\N{MINUS SIGN}|\N{EN DASH}(?=\d)", "-", text)


def _as_fraction(character: str) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", character).split("\N{FRACTION SLASH}")
    return f"\\frac{{{numerator}}}{{{denominator}}}"


def _normalize_numbers(text: str) -> str:
    """With fractions as `2 1/2`, and without the separators of thousands."""
    text = _SPACES.sub(" ", to_ascii(text))
    for variant, spelling in _SPELLINGS.items():
        text = text.replace(variant, spelling)
    text = _GROUPED.sub(lambda match: re.sub("[, _]", "", match[0]), text)
    return _FRACTION.sub(lambda f: f"{f[1][0] + ' ' if f[1] else ''}{f[2] or f[3]}/{f[4] or f[5]}", text)


def _stated_numbers(answer: Answer) -> list[re.Match[str]]:
    """The number that an answer gives, or all that it offers with "or". A list or an expression is no one number."""
    text = _SCALE_IN_TEXT.sub(r" \1\\text{", _normalize_numbers(answer.text)).replace("\\text{ or }", " or ")
    text = _EXPONENT_OF_UNIT.sub("", text if answer.form == "line" else text.rpartition("=")[2])
    text = bare if re.search(r"\d", bare := _UNIT.sub(" ", text)) else text
    if answer.form != "line" and is_formula(text):
        text = _SPACED_MINUS.sub("-", text)
        if _OPERATION.search(text):
            return []
    numbers = list(_NUMBER.finditer(text))
    if answer.form != "statement":
        numbers.reverse()
    if len(numbers) > 1:
        first, second = sorted(numbers[:2], key=re.Match.start)
        if text[first.end() : second.start()].strip(", $") == "or":
            return numbers[:2]
    return numbers[:1]


def _possible_values(number: re.Match[str]) -> list[Decimal]:
    """Its value. "3 million" may also answer a question that counts in millions."""
    exponent = number["e"] or number["power"] or number["ten_to"] or 0
    value = _EXACT.create_decimal(f"{number['digits'] or 1}e{exponent}")
    value = _EXACT.divide(value, _EXACT.create_decimal(number["over"] or 1))
    value = _EXACT.add(value, Decimal(number["whole"])) if number["whole"] else value
    value = value.copy_negate() if number["minus"] else value
    return [_EXACT.scaleb(value, SCALES[number["scale"]]), value] if number["scale"] else [value]
