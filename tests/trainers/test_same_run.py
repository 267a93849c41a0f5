"""A run depends on its seed and settings, and not on the strategy, the ranks, the micro-batches or a resume."""

from functools import cache

import pytest
import torch

from coach.runs.checkpoint import Manifest, TensorReader
from tests import toy
from tests.models.reference import distance
from tests.trainers.same_run_cases import LAUNCHES, one_step, planned

GEMINI = "colossalai_gemini"
HALF_TOLERANCE = 5e-2
alone = cache(one_step)


@pytest.fixture
def launched(on_ranks):
    def launch(which, ranks, version):
        earlier = "none" if (ranks, version) == LAUNCHES[0] else launch(which, *LAUNCHES[0]).folder
        return on_ranks("tests.trainers.same_run_cases", ranks, earlier, which, version, colossalai=version)

    return launch


def over(wanted):
    """Gives a test `launch` and `case`, for each planned case of one sort."""
    found = [
        pytest.param((which, *launch), case, marks=marks, id="-".join(map(str, (which, *launch, *case))))
        for which, marks in (("quick", ()), ("all", [pytest.mark.slow, pytest.mark.timeout(1800)]))
        for launch in LAUNCHES
        for sort, *case in planned(which, *launch)
        if sort == wanted
    ]
    return pytest.mark.parametrize(("launch", "case"), found)


def assert_same_step(found, expected, name):
    (gradients, batches, steps), (expected_gradients, expected_batches, expected_steps) = found, expected
    assert batches == expected_batches
    for own, other in zip(gradients, expected_gradients, strict=True):
        assert distance(own, other) < (HALF_TOLERANCE if name == GEMINI else 1e-5)
    # DPO starts with margins of zero, so rounding alone decides its first accuracy.
    found_step, expected_step = (
        own[0] | ({"accuracy": 0} if "dpo_loss" in own[0] else {}) for own in (steps, expected_steps)
    )
    assert found_step == pytest.approx(expected_step, abs=0.3 if name == GEMINI else 1e-5, rel=1e-5)


@over("one_step")
def test_samples_and_gradients_are_those_of_one_process(launched, launch, case):
    for found in launched(*launch)("one_step", *case):
        assert_same_step(found, alone(case[0], "naive"), case[1])


@over("lora")
def test_so_they_are_with_lora(launched, launch, case):
    assert_same_step(launched(*launch)("lora", *case)[1], alone(case[0], "naive", lora_rank=2), case[1])


def test_ranks_do_not_draw_the_same_samples(launched):
    groups = launched("quick", 3, "0.3.6")("one_step", "ppo", "ddp", 8)[0][1][0]
    assert len({own.ids for group in groups for own in group.continuations}) == 6


@over("resumed")
def test_a_run_that_one_rank_stops_resumes_bit_for_bit(launched, launch, case):
    for stopped_at, whole, resumed, whole_log, resumed_log in launched(*launch)("resumed", *case):
        assert stopped_at == 2
        assert toy.same_bits(resumed, whole)
        assert resumed_log == whole_log
        assert [line["step"] for line in resumed_log] == [1, 2, 3, 4]


def saved(checkpoint, role, kind):
    model = Manifest.read(checkpoint).models[role]
    tensors = {name: torch.full(shape, torch.nan) for name, shape in model.shapes.items()}
    with TensorReader(checkpoint, model) as reader:
        for name, tensor in tensors.items():
            reader.read_into(tensor.view(-1), name, kind, 0)
    return tensors


@over("taken_over")
def test_a_checkpoint_goes_on_under_another_strategy_and_rank_count(launched, launch, case):
    kind, source, name = case
    run = launched(launch[0], *LAUNCHES[0]).folder / f"{kind}-{source}-None-0" / "whole"
    seen, steps = launched(*launch)("taken_over", *case)[-1]
    checkpoint, role = run / "checkpoints" / "step-2", "reward" if kind == "rm" else "actor"
    assert all(
        seen["weights"][f"{role}.{key}"].equal(value) for key, value in saved(checkpoint, role, "weight").items()
    )
    assert all(toy.same_bits(seen["optimizer"][m], saved(checkpoint, role, m)) for m in ("exp_avg", "exp_avg_sq"))
    half = GEMINI in (source, name)
    for found, expected in zip(steps, toy.logged(run)[2:], strict=True):
        compared = ["step", "lr"] + (list(expected) if not half else ["tokens"] * (kind not in toy.ONLINE))
        assert [found[key] for key in compared] == pytest.approx(
            [expected[key] for key in compared], abs=1e-4, rel=1e-4
        )
        assert kind in toy.ONLINE or found["loss"] == pytest.approx(expected["loss"], abs=2e-2)
