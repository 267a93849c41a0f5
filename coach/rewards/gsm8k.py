"""The rule for problems whose answer is a number, and the ways in which people write numbers."""

import re
import unicodedata
from decimal import MAX_EMAX, MIN_EMIN, Context, Decimal
from typing import Any

from coach.rewards.base import Verdict
from coach.rewards.replies import Answer, final_answer, is_formula, marked_answer
from coach.rewards.rule import Rule

CORRECT, WRONG, UNANSWERED = Verdict(1.0, 1), Verdict(0.0, 2), Verdict(0.0, 3)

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
    _expects = "a number, or a solution with one after #### or in \\boxed{}"
    _unanswered = UNANSWERED

    def _read_truth(self, value: Any) -> Decimal | None:
        text = _SPACED_MINUS.sub("-", written(value))
        numbers = _stated(marked) if (marked := marked_answer(text)) else list(_NUMBER.finditer(_plain(text)))
        return _readings(numbers[0])[0] if len(numbers) == 1 else None

    def _grade(self, response: str, truth: Decimal, opening: str) -> Verdict:
        if not (answer := final_answer(opening, response)) or not (numbers := _stated(answer)):
            return UNANSWERED
        return CORRECT if all(truth in _readings(number) for number in numbers) else WRONG


def written(truth: Any) -> str:
    """A ground truth as text."""
    return format(Decimal(str(truth)), "f") if isinstance(truth, float) else str(truth)


def in_ascii(text: str) -> str:
    """With LaTeX in place of superscripts, roots and fractions such as ½, and plain minus signs."""
    text = re.sub("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]++", lambda found: f"^{{{found[0].translate(_SUPERSCRIPTS)}}}", text)
    text = re.sub("[¼-¾⅐-⅞]", lambda found: _as_fraction(found[0]), text)
    text = re.sub(r"√(?:(\d++(?:\.\d++)?|[a-z])|\(([^()]*+)\))", r"\\sqrt{\1\2}", text)
    return re.sub(r"\N{MINUS SIGN}|\N{EN DASH}(?=\d)", "-", text)


def _as_fraction(character: str) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", character).split("\N{FRACTION SLASH}")
    return f"\\frac{{{numerator}}}{{{denominator}}}"


def _plain(text: str) -> str:
    """With fractions as `2 1/2`, and without the separators of thousands."""
    text = _SPACES.sub(" ", in_ascii(text))
    for theirs, ours in _SPELLINGS.items():
        text = text.replace(theirs, ours)
    text = _GROUPED.sub(lambda found: re.sub("[, _]", "", found[0]), text)
    return _FRACTION.sub(lambda f: f"{f[1][0] + ' ' if f[1] else ''}{f[2] or f[3]}/{f[4] or f[5]}", text)


def _stated(answer: Answer) -> list[re.Match[str]]:
    """The number that an answer gives, or all that it offers with "or". A list or an expression is no one number."""
    text = _SCALE_IN_TEXT.sub(r" \1\\text{", _plain(answer.text)).replace("\\text{ or }", " or ")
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


def _readings(number: re.Match[str]) -> list[Decimal]:
    """Its value. "3 million" may also answer a question that counts in millions."""
    exponent = number["e"] or number["power"] or number["ten_to"] or 0
    value = _EXACT.create_decimal(f"{number['digits'] or 1}e{exponent}")
    value = _EXACT.divide(value, _EXACT.create_decimal(number["over"] or 1))
    value = _EXACT.add(value, Decimal(number["whole"])) if number["whole"] else value
    value = value.copy_negate() if number["minus"] else value
    return [_EXACT.scaleb(value, SCALES[number["scale"]]), value] if number["scale"] else [value]
