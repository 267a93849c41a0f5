"""`make test-gpu` itself, on the CPU."""

import json
import multiprocessing
import sys
import time
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import torch

from coach.registry import ALGORITHMS
from tests import launch, toy
from tests.gpu import correctness, decoding, large_models, plan, training
from tests.gpu.results import NO_GPU, Results
from tests.gpu.runner import Check, Runner
from tests.gpu.worker import Context


def fault(name, function=None, **options):
    return Check(name, f"tests.gpu.faults:{function or name}", **options)


def run(folder, checks, machine="a", **options):
    (results := Results(folder / "results.json", gpu=False)).open({"name": machine}, {})
    context = Context(False, folder, None, False, {})
    Runner(results, context, multiprocessing.get_context("spawn"), 1).run("part", checks, **options)
    return results, json.loads(results.path.read_text())["checks"]


def test_it_goes_on_after_a_failure_or_a_crash(tmp_path):
    checks = [fault("passes", pool="p"), fault("fails", pool="p"), fault("next", "passes", pool="p"), fault("crashes")]
    checks += [fault("fails_on_rank_one", ranks=2), fault("blocked", "passes", needs=("fails",))]
    results, stored = run(tmp_path, [*checks, fault("optional", "passes", packages=("no_such_package",))])
    statuses = ["passed", "failed", "passed", "crashed", "failed", "not run", "skipped"]
    assert [entry["status"] for entry in stored.values()] == statuses
    assert results.failed == ["fails", "crashes", "fails_on_rank_one", "blocked"]
    first, second, third = (stored[name]["figures"]["process"] for name in ("passes", "fails", "next"))
    assert first == second != third
    assert (stored["crashes"]["figures"], "in crashes" in stored["crashes"]["error"]) == ({"before": 0.3333}, True)
    assert "FAILED fails: ValueError: a wrong result" in results.table([])


def test_a_hang_is_ended_with_its_children_and_shows_where_it_was(tmp_path, monkeypatch):
    def clock():
        """Time runs out once the check hangs, however long this machine takes to get there."""
        return 1000 * ("child" in (tmp_path / "results.json").read_text())

    monkeypatch.setattr("tests.gpu.runner.time", SimpleNamespace(monotonic=clock, sleep=lambda _: time.sleep(1)))
    _, stored = run(tmp_path, [fault("hangs"), fault("passes")])
    assert (stored["hangs"]["status"], "in hangs" in stored["hangs"]["error"]) == ("timed out", True)
    assert (stored["passes"]["status"], stored["passes"]["error"]) == ("not run", "its part ran out of time")
    child = stored["hangs"]["figures"]["child"]
    with suppress(psutil.NoSuchProcess):
        deadline = time.monotonic() + 20  # a killed process takes a moment to end
        while psutil.Process(child).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline, "the child is still running"
            time.sleep(0.05)


def test_no_results_are_lost(tmp_path):
    def names(name, machine):
        return list(run(tmp_path, [fault(name, packages=("no_such_package",))], machine)[1])

    assert [names("one", "a"), names("two", "a"), names("three", "b")] == [["one"], ["one", "two"], ["three"]]
    assert list(json.loads((tmp_path / "results.1.json").read_text())["checks"]) == ["one", "two"]
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(SystemExit, match="is no results file"):
        Results(tmp_path / "notes", gpu=False)


def test_the_plan_has_every_algorithm_under_every_strategy_and_can_be_narrowed():
    planned = [check.arguments for check in plan.select(["train"])["correctness"]]
    found = {(own["algorithm"], own["strategy"]) for own in planned if own.get("precision") == "bf16"}
    assert found == {(algorithm, strategy) for algorithm in ALGORITHMS for strategy in toy.STRATEGIES}
    parts = plan.select(["peers/trl-sft*", "training/sft-1b"])
    names = [[check.name for check in checks] for checks in parts.values()]
    assert names == [["rates", "files/1b", "training/sft-1b"], ["peers/trl-sft-1b"]]
    with pytest.raises(SystemExit, match="no part or check is called trian"):
        plan.select(["trian"])


def test_the_floors_against_the_models_own_sizes():
    context = SimpleNamespace(gpu=True)
    with torch.device("meta"):
        model = large_models.AutoModelForCausalLM.from_config(config := large_models.config_of(context, "1b"))
    weights = sum(weight.numel() for weight in model.parameters() if weight.ndim == 2)
    assert training.model_flops(config, 1024, 3) == 1024 * (6 * weights + 6 * 16 * 2048 * 1024)
    assert decoding.bytes_read(config, 16, 300, 2) == 2 * weights + 16 * 300 * 32 * 1024


@pytest.mark.parametrize(("part", "error"), [("gradients", "gradients are off"), ("export", "exported weights")])
def test_the_comparison_finds_a_wrong_gradient_and_an_export_that_did_not_learn(part, error):
    context, start = SimpleNamespace(report=dict), {"w": torch.ones(4)}
    right = {"gradients": [{"w": torch.ones(4)}], "metrics": [{"loss": 1.0}], "export": {"w": start["w"] - 1e-3}}
    wrong = right | {part: [{"w": torch.full((4,), 1.2)}] if part == "gradients" else start}
    correctness.compare_training(context, right, right, start, "bf16")
    with pytest.raises(AssertionError, match=error):
        correctness.compare_training(context, wrong, right, start, "bf16")


@pytest.mark.timeout(3000)
@pytest.mark.parametrize(
    "checks",
    [["train/grpo-naive-bf16", "training/sft-1b", "decoding/1b"], pytest.param([], marks=pytest.mark.slow)],
    ids=["some", "all"],
)
def test_a_trial_on_the_cpu_passes_and_says_what_it_is(tmp_path, checks):
    command = [sys.executable, "-m", "tests.gpu", "--cpu", "--results", tmp_path / "results.json", *checks]
    status, output = launch.run(command, timeout=2800)
    assert status == 0, output
    stored = json.loads((tmp_path / "results.json").read_text())
    assert (stored["run"], NO_GPU in output) == (NO_GPU, True)
    figures = {name: entry["figures"] for name, entry in stored["checks"].items()}
    assert 0 < figures["train/grpo-naive-bf16"]["gradient_error"] < 0.03
    assert {"model_flop_utilisation", "checkpoint_pause_seconds", "estimate_gib"} <= figures["training/sft-1b"].keys()
    assert figures["decoding/1b"]["log_prob_error"] < 0.01
