"""`compile`: what is traced and how often, what auto chooses, and that a compiled run is the same run."""

import json
import math
from unittest import mock

import pytest
import torch

import coach
from coach import CoachError
from coach.models import compiling
from coach.strategies import base
from coach.strategies.engine import Engine
from coach.trainers import choosing
from tests import toy
from tests.models.reference import distance
from tests.trainers.compiled_cases import ONE_STEP, RESUMED
from tests.trainers.test_same_run import alone, assert_same_step

TEXTS = [{"text": "the film was good " * (1 + row)} for row in range(8)]


@pytest.fixture
def traces(monkeypatch):
    """The graphs that torch traces. They run as they are, since building C++ takes a minute."""
    graphs, real = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, options=None, **more: real(function, backend=backend, **more)
    )
    monkeypatch.setattr(base, "compiler_error", lambda _: None)
    yield graphs
    compiling._compiled.cache_clear()
    torch._dynamo.reset()


def gradients_of(kind, family, compile, **settings):
    strategy = toy.strategy_named("naive", compile=compile)
    _, fit = toy.toy_run(kind, strategy, family, lr=1e-12, max_steps=3, micro_batch_tokens=40, **settings)
    with toy.recorded_gradients() as gradients:
        fit()
    return gradients


@pytest.mark.parametrize(
    ("kind", "family", "settings", "most"),
    [("sft", "llama", {}, 6), ("dpo", "qwen3", {"checkpoint": True}, 10), ("sft", "gpt2", {"lora_rank": 2}, 6)],
)
def test_all_layers_and_lengths_share_a_few_graphs(traces, caplog, kind, family, settings, most):
    expected = gradients_of(kind, family, False, **settings)
    assert not traces
    for found, wanted in zip(gradients_of(kind, family, True, **settings), expected, strict=True):
        assert distance(found, wanted) < 1e-5
    assert 3 <= len(traces) <= most
    assert "without the compiler" not in caplog.text


def test_a_part_that_fails_to_compile_runs_without_and_says_so(traces, monkeypatch, caplog):
    monkeypatch.setattr(compiling, "_own_code", lambda function: lambda *args: print() or function(*args))
    found, expected = (gradients_of("sft", "llama", compile) for compile in (True, False))
    assert distance(found[0], expected[0]) < 1e-5
    assert caplog.text.count("LlamaMLP.forward runs without the compiler") == 1


def test_what_was_compiled_before_a_failure_stays_so_for_checkpointing(traces, monkeypatch, caplog):
    """Under LoRA the first layer's input needs no gradient, so the second layer is traced anew."""

    def failing(function):
        return lambda module, x, *more: (x.requires_grad and print()) or function(module, x, *more)

    monkeypatch.setattr(
        compiling, "_own_code", lambda function: failing(function) if function.__name__ == "project" else function
    )
    found, expected = (gradients_of("sft", "llama", compile, lora_rank=2, checkpoint=True) for compile in (True, False))
    assert distance(found[0], expected[0]) < 1e-5
    assert caplog.text.count("project runs without the compiler") == 1


def test_true_without_a_compiler_is_an_error(monkeypatch):
    monkeypatch.setattr("torch._inductor.config.cpp.cxx", ("/no/such/compiler",))
    monkeypatch.setattr("torch._inductor.config.force_disable_caches", True)
    monkeypatch.setattr(base, "compiler_error", compiling.compiler_error.__wrapped__)
    with pytest.raises(CoachError, match=r"compile is true, but nothing can be compiled here: .*C\+\+ compiler"):
        toy.strategy_named("naive", compile=True)


@pytest.fixture
def train(gpt2_folder, tmp_path, capsys):
    def run(steps, from_flops, error=None):
        """Whether the run compiled, and what it said."""
        options = {"pretrain": gpt2_folder, "data": TEXTS, "output": tmp_path, "report": False, "precision": "fp32"}
        with (
            mock.patch.dict(choosing.COMPILE_FROM_FLOPS, cpu=from_flops),
            mock.patch.object(base, "compiler_error", return_value=error),
            mock.patch.object(Engine, "compile") as compiled,
        ):
            coach.train("sft", max_steps=steps, **options)
        assert json.loads((tmp_path / "run.json").read_text())["chosen"]["compile"] is compiled.called
        return compiled.called, capsys.readouterr().err

    return run


@pytest.mark.parametrize("long", [False, True])
def test_auto_goes_by_the_runs_length_says_so_and_keeps_that_on_a_resume(train, long):
    for steps, from_flops in enumerate([1, math.inf] if long else [math.inf, 1], 1):
        compiled, said = train(steps, from_flops)
        assert compiled is long
        assert f"--compile {str(long).lower()}\n" in said


def test_auto_goes_on_without_a_compiler(train, caplog):
    train(1, 1)
    compiled, said = train(2, 1, error="no compiler")
    assert not compiled and "--compile false, in place of --compile true" in said
    assert "does not work here: no compiler" in caplog.text


@pytest.fixture
def launched(on_ranks):
    def results(*case):
        launch = on_ranks("tests.trainers.compiled_cases", 2)
        assert "without the compiler" not in launch.output
        found, graphs = zip(*launch(*case), strict=True)
        assert all(graphs)
        return found

    return results


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "name"), ONE_STEP)
def test_compiled_ranks_give_the_samples_and_gradients_of_one_eager_process(launched, kind, name):
    for found in launched("one_step", kind, name):
        assert_same_step(found, alone(kind, "naive"), name)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_so_they_do_with_lora_and_beside_an_idle_rank(launched):
    assert_same_step(launched("idle")[1], alone("grpo", "naive"), "colossalai_zero2")
    assert_same_step(launched("lora")[1], alone("grpo", "naive", lora_rank=2), "fsdp")


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("kind", "name"), RESUMED)
def test_a_compiled_run_resumes_bit_for_bit(launched, kind, name):
    for _, whole, resumed, whole_log, resumed_log in launched("resumed", kind, name):
        assert toy.same_bits(resumed, whole)
        assert resumed_log == whole_log
