"""The rule for problems whose answer is an expression, which math-verify parses and compares."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product
from typing import Any

from coach.errors import CoachError
from coach.rewards.answers import BOX, Answer, final_answer, is_formula, marked_answer
from coach.rewards.base import TIMED_OUT, RewardResult
from coach.rewards.rules import CORRECT, DIGITS, SCALES, TIMES_TEN, UNANSWERED, WRONG, Rule, to_ascii, truth_text

SECONDS = 5
"""What math-verify gets for parsing one text, and for one comparison."""

MAX_CHARACTERS = 2000
"""The longest answer that math-verify reads. Its patterns take more than linear time."""

_SCIENTIFIC = re.compile(
    rf"(?<![\w.])(?P<digits>{DIGITS})"
    rf"(?:[eE](?P<e>[-+]?\d++)(?!\.\d)|{TIMES_TEN}| ?(?:\\text\{{ ?)?(?P<scale>{'|'.join(SCALES)})\b(?: ?\}})?)"
)
_DELIMITED = re.compile(r"(?<!\\)(?:\$.*\$|\\[(\[])")


class Math(Rule):
    """1 if the final answer is an expression equal to the ground truth, and otherwise 0."""

    name = "math"
    _expected_truth = f"an expression of at most {MAX_CHARACTERS:,} characters, or a solution with one in \\boxed{{}}"
    _unanswered = UNANSWERED

    def __init__(self) -> None:
        super().__init__()
        try:
            import math_verify.errors
        except ImportError as error:
            raise CoachError(f"the rule math needs `pip install math-verify` ({error})") from error
        # Stored runs hold the fingerprints of these two attributes' functions and keywords.
        self._parse = partial(math_verify.parse, parsing_timeout=SECONDS, raise_on_error=True)
        self._verify = partial(math_verify.verify, timeout_seconds=SECONDS, raise_on_error=True)
        self._timeout = math_verify.errors.TimeoutException

    def _may_be_truth(self, value: Any) -> bool:
        return bool(_true_answers(value))

    def _parse_truth(self, value: Any) -> list[Any] | None:
        if threading.current_thread() is not threading.main_thread():
            raise CoachError("the rule math runs only in the main thread, where math-verify's time limits work")
        try:
            return [form for answer in _true_answers(value) for form in self._expressions(answer)] or None
        except self._timeout:
            return None

    def _grade(self, response: str, truth: list[Any], prefill: str) -> RewardResult:
        if not (answer := final_answer(prefill, response)):
            return UNANSWERED
        too_costly = WRONG._replace(incidents=(TIMED_OUT,))
        if answer.form != "line" and len(answer.text) > MAX_CHARACTERS:
            return too_costly
        try:
            forms = self._expressions(answer._replace(text=answer.text[-MAX_CHARACTERS:]))
            return UNANSWERED if not forms else CORRECT if any(map(self._equal, product(truth, forms))) else WRONG
        except self._timeout:
            return too_costly

    def _expressions(self, answer: Answer) -> list[Any]:
        """The expressions that an answer may mean. 2e-1 is 0.2, or twice Euler's number less one."""
        # math-verify would read 70 000 as a product.
        text = re.sub(r"(?<=\d)(?:\\[,; ]|[^\S\n])(?=\d{3}(?!\d))", "", to_ascii(answer.text))
        # math-verify sees LaTeX only between delimiters, which a bare answer lacks.
        bare = not _DELIMITED.search(text)
        boxed = bare and (answer.form == "box" or is_formula(text))
        texts = [_SCIENTIFIC.sub(partial(_in_latex, "$" if bare and not boxed else ""), text)]
        texts += [text] if boxed and re.search(r"(?<![\d.])\d++e[-+]\d(?!\d)", text) else []
        lead = "The answer is " if answer.form == "statement" else ""  # so that it takes the first number, not the last
        forms = []
        for variant in texts:
            with suppress(Exception):  # what does not parse is no answer
                forms += self._parse(f"{BOX}{variant.rstrip('.')}}}" if boxed else lead + variant)
        return forms

    def _equal(self, pair: tuple[Any, Any]) -> bool:
        with suppress(Exception), _relative_comparison():  # sympy cannot compare everything with everything
            return bool(self._verify(*pair))
        return False


def _true_answers(value: Any) -> list[Answer]:
    """A list holds several, of which any is right."""
    if isinstance(value, list | tuple):
        return [answer for item in value for answer in _true_answers(item)]
    text = truth_text(value).strip()
    answer = marked_answer(text) or Answer(text, "box")
    fits = len(answer.text) <= MAX_CHARACTERS or _DELIMITED.search(text[-MAX_CHARACTERS:])
    return [answer._replace(text=answer.text[-MAX_CHARACTERS:])] if fits else []


def _in_latex(delimiter: str, number: re.Match[str]) -> str:
    exponent = (number["e"] or number["power"] or str(SCALES[number["scale"]])).removeprefix("+")
    exponent = re.sub(r"(?<!\d)0+(?=\d)", "", exponent)
    latex = f"{number['digits']}\\times10^{{{exponent}}}"
    return delimiter + (latex if number["power"] else f"{{{latex}}}") + delimiter  # 1/2e3 is 1/2000


@contextmanager
def _relative_comparison() -> Iterator[None]:
    """math-verify rounds to six decimals and chops small differences, so that all tiny numbers are equal.

    Its comparisons of sets, intervals, equations and matrices all end in the two functions that are replaced here.
    """
    from math_verify import grader

    numeric, symbolic = grader.sympy_numeric_eq, grader.sympy_symbolic_eq

    def numeric_eq(a: Any, b: Any, *precisions: int) -> bool:
        if getattr(a, "is_Matrix", False) or getattr(b, "is_Matrix", False):
            return numeric(a, b, *precisions)
        return _close(a, b) or _close(grader.get_pct_val(a, a), grader.get_pct_val(b, b))  # 9% is 0.09, and 9

    grader.sympy_numeric_eq, grader.sympy_symbolic_eq = numeric_eq, lambda a, b: symbolic(_exact(a), _exact(b))
    try:
        yield
    finally:
        grader.sympy_numeric_eq, grader.sympy_symbolic_eq = numeric, symbolic


def _close(a: Any, b: Any) -> bool:
    """A decimal may be rounded, to no fewer than six decimals and six significant digits. Other numbers are exact."""
    from sympy import Float

    rounded, a, b = a.has(Float) or b.has(Float), _exact(a).doit(), _exact(b).doit()
    if a == b or not (a.is_number and b.is_number and a.is_finite and b.is_finite):
        return bool(a == b)
    difference, size = abs((a - b).evalf(30, maxn=1000)), abs(a.evalf(30))
    if rounded:
        return bool(difference <= 5e-7 and difference <= 5e-6 * size)
    # Equal irrational numbers in two forms leave only the error of the evaluation.
    return not (a - b).is_Rational and bool(difference * 10**200 <= min(size, 1))


def _exact(expression: Any) -> Any:
    """With each decimal as the fraction that its digits mean."""
    from sympy import Float, Rational

    return expression.xreplace({number: Rational(str(number)) for number in expression.atoms(Float)})
