"""coach's CUDA paths on the simulated device. None of this is a run on a GPU."""

import re
from functools import cache
from importlib.util import find_spec
from unittest import mock

import pytest
import torch

from coach.sampling.rows import BURST
from tests import toy
from tests.models.reference import distance
from tests.simulated import device_cases, training_cases
from tests.simulated.device_cases import MIXED, PLANTED, RULES, SAMPLED, VARLEN
from tests.simulated.training_cases import AXES, COVERING, PRODUCT, ZERO2

FALLBACK = re.compile(".*(does not work as a CUDA graph|variable-length attention fails).*")
TOLERANCE = {"fp32": 1e-4, "fp16": 1e-2, "bf16": 5e-2}


@pytest.fixture(scope="module")
def on_device(on_ranks):
    results = on_ranks(device_cases.__name__, 1, simulated=True)
    return lambda *case: results(*case)[0]


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    """The results of a case's unbroken run in one process, in fp32, and with the settings that change results."""

    @cache
    def run(case):
        training_cases.make_models(folder := tmp_path_factory.mktemp("cpu"), case.family)
        with mock.patch.object(torch.cuda, "is_available", lambda: False):
            whole = training_cases.train(folder, case, strategy="naive", precision="fp32", initial_scale=None)
        return training_cases.results(whole, folder / case.family)

    return lambda case: run(case._replace(strategy="naive", offload=False, more="" if case.more in AXES else case.more))


@pytest.mark.parametrize("expression", RULES)
def test_the_device_follows_cudas_rules(on_device, expression):
    found, expected = on_device("rules")[expression], RULES[expression]
    assert found[: len(expected)] == expected


def test_a_graph_replays_its_launches_and_not_its_python(on_device):
    assert on_device("graph") == 2


@pytest.mark.parametrize("module", PLANTED)
def test_a_tensor_that_coach_leaves_on_the_host_is_caught(on_device, module):
    assert on_device("planted", module).startswith(MIXED)


def assert_as_on_the_cpu(launch, expected, case):
    assert not FALLBACK.search(launch.output)
    (expected_metrics, expected_moves), tolerance = expected, TOLERANCE[case.precision]
    ranks_results = launch(*case)
    for (device, resumed), waits, metrics, moves in ranks_results:
        assert (device, resumed) == ("cuda", True)
        for row, expected_row in zip(metrics, expected_metrics, strict=True):
            # Margins begin at zero, so rounding decides an accuracy.
            names = [name for name in expected_row if "accuracy" not in name]
            assert {name: row[name] for name in names} == pytest.approx(
                {name: expected_row[name] for name in names}, rel=tolerance, abs=tolerance
            )
        assert distance(moves, expected_moves) < 2 * tolerance
        assert waits
        for micro_batch in waits:
            # Offloading copies by its nature, and ZeRO-2 waits for the stream on which it reduces the gradients.
            others = [wait for wait in micro_batch if not (case.offload and wait.startswith("a blocking copy"))]
            if case.family == "bloom":  # transformers 5.17 waits when it builds the mask of padded rows
                others = [wait for wait in others if "transformers.masking_utils" not in wait]
            assert len(others) == (case.strategy == ZERO2 and len(ranks_results) > 1), others


@pytest.mark.parametrize(("ranks", "case"), [(ranks, case) for ranks in COVERING for case in COVERING[ranks]], ids=str)
def test_a_resumed_run_gives_the_cpus_metrics_and_model(on_ranks, on_cpu, ranks, case):
    if case.more == "nf4" and not find_spec("bitsandbytes"):
        pytest.skip("needs bitsandbytes")
    module = device_cases if ranks == 1 else training_cases
    assert_as_on_the_cpu(on_ranks(module.__name__, ranks, simulated=True), on_cpu(case), case)


@pytest.mark.slow
@pytest.mark.parametrize("case", PRODUCT, ids=str)
def test_so_does_every_algorithm_under_every_strategy(on_ranks, on_cpu, case):
    launch = on_ranks(training_cases.__name__, 2, case.algorithm, simulated=True)
    assert_as_on_the_cpu(launch, on_cpu(case), case)


@pytest.mark.parametrize("family", VARLEN)
def test_one_variable_length_call_a_layer_gives_plain_transformers_gradient(on_device, family):
    counts, error = on_device("varlen", family)
    assert counts.launches["_varlen_attn"] == counts.launches["_varlen_attn_backward"] == VARLEN[family]
    assert error < TOLERANCE["fp16"]


def test_an_update_waits_once_however_many_micro_batches_it_has(on_device):
    counts, _ = on_device("micro-batches")
    assert counts.launches["embedding"] > 3
    assert len(counts.waits) == 1, counts.waits


@pytest.mark.parametrize("family", SAMPLED)
def test_the_sampler_waits_once_in_a_burst_of_decoding_steps(on_device, family):
    collects = on_device("decoding", family)
    assert [(len(counts.waits), ended) for counts, ended in collects] == [(1, []), (1, [1, 2])], collects


def test_a_packed_decoding_step_is_one_graph_and_so_never_waits(on_device):
    for counts, _ in on_device("decoding", "llama"):
        assert (counts.launches["replay"], counts.launches["embedding"]) == (BURST, 0)


@pytest.mark.parametrize("family", SAMPLED)
def test_the_device_samples_the_cpus_tokens(on_device, family):
    expected, found = on_device("sampled", family)
    assert found == expected


def test_tf32_is_set_where_there_is_a_gpu(on_device, caplog, monkeypatch):
    assert on_device("tf32") == ["highest", "high"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    toy.strategy_named("naive", tf32=True)
    assert (torch.get_float32_matmul_precision(), caplog.messages) == (
        "highest",
        ["tf32 changes nothing without a GPU"],
    )
