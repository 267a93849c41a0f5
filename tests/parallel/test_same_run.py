"""Under any mesh, a run has the samples, gradients and export of one process."""

from functools import cache

import pytest

from tests.models.reference import distance
from tests.parallel import same_run_cases
from tests.parallel.same_run_cases import ALL, GEMINI, QUICK, outcome, part_of


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    run = cache(lambda case: outcome(tmp_path_factory.mktemp("alone"), case))
    return lambda case: run(case._replace(axes="", strategy="naive"))


def assert_same_run(ranks, expected, case):
    tolerance = 5e-2 if case.strategy == GEMINI else 1e-5
    expected_gradients, expected_batches, expected_evaluations, expected_metrics, expected_moves = expected
    for gradients, batches, evaluations, metrics, moves in ranks:
        assert batches == expected_batches
        assert max(map(distance, gradients, expected_gradients)) < tolerance and len(gradients) >= 2
        assert distance(moves, expected_moves) < 10 * tolerance
        for row, expected_row in zip(metrics + evaluations, expected_metrics + expected_evaluations, strict=True):
            names = [name for name in expected_row if "accuracy" not in name]  # DPO's margins begin at zero
            assert {name: row[name] for name in names} == pytest.approx(
                {name: expected_row[name] for name in names}, rel=10 * tolerance, abs=10 * tolerance
            )


@pytest.mark.parametrize("case", QUICK, ids=str)
def test_a_covering_choice(on_ranks, alone, case):
    assert_same_run(on_ranks(same_run_cases.__name__, case.ranks, "quick")(case), alone(case), case)


@pytest.mark.slow
@pytest.mark.parametrize("case", ALL, ids=str)
def test_every_axis_and_pair_of_axes(on_ranks, alone, case):
    assert_same_run(on_ranks(same_run_cases.__name__, case.ranks, part_of(case))(case), alone(case), case)
