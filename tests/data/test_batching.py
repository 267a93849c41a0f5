from hypothesis import given, settings
from hypothesis import strategies as st

from coach.data import Continuation, Group
from coach.data.batching import drawn, plan


def group(prefix, lengths, mark=0):
    return Group((mark,) * prefix, tuple(Continuation.of((row,) * length) for row, length in enumerate(lengths)))


def tokens(micro, packed):
    rows = [len(own.prefix) + len(one.ids) for own in micro.groups for one in own.continuations]
    repeated = sum(len(own.prefix) * (len(own.continuations) - 1) for own in micro.groups)
    return sum(rows) - repeated if packed else len(rows) * max(rows, default=0)


shapes = st.lists(st.tuples(st.integers(1, 40), st.lists(st.integers(1, 40), min_size=1, max_size=5)), max_size=8)


@settings(derandomize=True, deadline=None)
@given(shapes, st.integers(1, 200), st.integers(1, 4), st.booleans(), st.booleans())
def test_every_row_is_placed_once_and_within_the_budget(shapes, budget, ranks, packed, whole):
    groups = [group(*shape, mark) for mark, shape in enumerate(shapes)]
    hands = plan(groups, budget, ranks, packed=packed, whole_groups=whole)
    assert len(hands) == ranks
    assert len({len(hand) for hand in hands}) == 1
    placed = []
    for micro in (micro for hand in hands for micro in hand):
        placed += zip(micro.rows, [(g.prefix, one) for g in micro.groups for one in g.continuations], strict=True)
        assert tokens(micro, packed) <= budget or len(micro.groups if whole else micro.rows) == 1
        assert not whole or all(own in groups for own in micro.groups)
    assert sorted(placed, key=lambda row: row[0]) == list(
        enumerate((g.prefix, c) for g in groups for c in g.continuations)
    )


def test_four_prompts_of_eight_long_samples_keep_eight_ranks_busy():
    hands = plan([group(400, [4096] * 8, mark) for mark in range(4)], 100_000, 8, packed=True)
    loads = [sum(tokens(micro, True) for micro in hand) for hand in hands]
    assert max(loads) < 1.1 * min(loads)


def test_each_epoch_is_a_new_order_of_all_rows():
    rows = drawn(10, 0, 30, 42)
    assert all(sorted(rows[start : start + 10]) == list(range(10)) for start in (0, 10, 20))
    assert rows[:10] != rows[10:20] != drawn(10, 10, 10, 43)
    assert drawn(10, 7, 9, 42) == rows[7:16]
