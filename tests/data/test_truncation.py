"""What a long row keeps. A token is a character, ^ is the BOS, and capitals are trained on."""

import pytest

from coach.data import Continuation, Group
from coach.data.cells import Dropped
from coach.data.rows import Report
from coach.data.truncation import Lengths

CONTEXT, END = "oldest context, to fit max_length", "longer than max_length"


def group(text):
    """From `prefix side side`, with + between the continuations of one side."""
    prefix, *sides = text.split()

    def continuation(part):
        return Continuation(tuple(part.lower().encode()), tuple(float(letter.isupper()) for letter in part))

    return Group.of(tuple(prefix.encode()), [[*map(continuation, side.split("+"))] for side in sides])


def fitted(text, limit, prompt=None):
    report = Report()
    found = Lengths(limit, prompt, "max_length").fit_group(group(text), (ord("^"),), report, pair=text.count(" ") == 2)
    return found, [*report.cut.elements()]


@pytest.mark.parametrize(
    ("row", "kept", "cuts"),
    [
        ("^abcd EFG", "^abcd EFG", []),
        ("^abcdefghij KLM", "^ghij KLM", [CONTEXT]),
        ("abcdefghij KLM", "fghij KLM", [CONTEXT]),
        ("^abcdefghij KLMNOP", "^j KLMNOP", [CONTEXT]),
        # A reply that cannot fit leaves its question half of the row, or all that it needs.
        ("^abcdefghij KLMNOPQRS", "^hij KLMN", [CONTEXT, END]),
        ("^ab CDEFGHIJK", "^ab CDEFG", [END]),
        ("^ ABCDEFGHIJK", "^ ABCDEFG", [END]),
        # A conversation keeps its opening, unless its first trained turn lies too late.
        ("^ab CDefGHijKL", "^ab CDefG", [END]),
        ("^abcd EFghiJ", "^abcd EF", [END]),
        ("^a bcdefghiJkL", "^fghi JkL", [CONTEXT]),
        ("^abcdefgh IjKlMnOpQ", "^fgh IjK", [CONTEXT, END]),
        ("^ab CDefghijk", "^ab CD", [END]),
        # Pairs.
        ("^abcdefghij KLM KN", "^ghij KLM KN", [CONTEXT]),
        ("^abcd EfgH I", "^bcd EfgH I", [CONTEXT]),
        ("^ab CDEFGHIJX CDEFGHIJY", "^efghij X Y", [CONTEXT]),
        ("^abcdef G HIJKLMNOPQ", "^def G HIJK", [CONTEXT, END]),
        ("^abcdef G+ghI J", "^cdef G+ghI J", [CONTEXT]),
        ("^ab C+cdefghiJ K", "^ab C K", [END]),
        ("^abcdefghij K LM NOP", "^ghij K LM NOP", [CONTEXT]),
    ],
)
def test_a_row_is_cut_to_eight_tokens(row, kept, cuts):
    assert fitted(row, 8) == (group(kept), cuts)


def test_max_prompt_length_comes_first():
    assert fitted("^abcdefghij KLM", 8, prompt=3) == (group("^ij KLM"), ["prompt over max_prompt_length"])


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ("^a bc", "no trained token"),
        ("^a BC BC", "both sides are the same"),
        ("^a bcdefghiJ K", "no trained token within max_length"),
        ("^a BcdefghijK BdefghijkL", "both sides are the same within max_length"),
    ],
)
def test_a_row_that_teaches_nothing_is_dropped(row, reason):
    with pytest.raises(Dropped, match=f"^{reason}$"):
        fitted(row, 8)
