"""Offloading, split frozen models, loading and exporting change no number, and really happen."""

import pytest
import torch

from coach import CoachError
from coach.models import Actor
from coach.strategies import ColossalAIStrategy, DDPStrategy, NaiveStrategy, StrategyConfig, hardware
from tests import toy
from tests.strategies.memory_cases import mixed_model
from tests.tiny import tiny_model

NAMES = ["ddp", "fsdp", *toy.COLOSSAL]


def engines(names):
    newer = [pytest.param(name, "0.5.0", marks=pytest.mark.slow) for name in names if name in toy.COLOSSAL]
    return pytest.mark.parametrize(("name", "version"), [(name, "0.3.6") for name in names] + newer)


@pytest.fixture
def case(on_ranks, version):
    names = NAMES if version == "0.3.6" else toy.COLOSSAL
    return on_ranks("tests.strategies.memory_cases", 2, *names, colossalai=version)


@engines(NAMES)
def test_offloading_moves_every_model_and_changes_no_number(case, name):
    for plain, offloaded in zip(case("offloaded", name, False), case("offloaded", name, True), strict=True):
        assert offloaded[0] == plain[0]
        assert toy.same_bits(offloaded[1], plain[1])
        assert offloaded[2] == dict.fromkeys(["actor", "critic", "reference", "reward"], True)
        assert not any(plain[2].values())
    said = " ".join(case("offloaded", name, True)[0][3])
    assert "saves nothing without a GPU" in said
    assert ("fsdp and colossalai_gemini can" in said) == (name in ("ddp", "colossalai_zero2"))


@engines(["fsdp", "colossalai_gemini"])
def test_a_frozen_model_is_split_and_gives_what_a_whole_one_does(case, name):
    for found, split_share, whole_share, trains in case("frozen", name):
        assert all(toy.same_bits(*pair) for pair in found)
        assert not found[1][0]["out"].equal(found[3][0]["out"])
        assert (split_share, whole_share, trains) == (0.5, 1, False)


@engines(NAMES)
def test_weights_that_stay_in_their_file_give_the_same_run(case, name):
    given = {f"model.{key}": weight.float() for key, weight in mixed_model().state_dict().items()}
    for lazy, eager in case("from_files", name):
        assert lazy[0] == eager[0]
        assert toy.same_bits(lazy[1], given), "exact masters, and rank 0's"
        assert toy.same_bits(lazy[2], eager[2]) and not toy.same_bits(lazy[2], given)
        assert toy.same_bits(lazy[3], {key: weight.bfloat16().float() for key, weight in given.items()})


@engines(["fsdp", "colossalai_gemini"])
def test_a_model_is_written_in_parts(case, name):
    states, names, said = case("exported", name)[0]
    assert toy.same_bits(*states)
    parts = [f"model-0000{number}-of-00003.safetensors" for number in (1, 2, 3)]
    assert names == ["config.json", "generation_config.json", *parts, "model.safetensors.index.json"]
    assert any("LoRA" in note and "fsdp can" in note for note in said) == (name == "colossalai_gemini")


@pytest.mark.parametrize(("bytes_a_weight", "returned"), [(63, True), (65, False)])
def test_freed_tensors_go_back_to_the_system_once_memory_is_scarce(monkeypatch, bytes_a_weight, returned):
    calls = []
    monkeypatch.setattr(hardware, "_mallopt", calls.append)
    monkeypatch.setattr(hardware, "host_bytes", lambda: 8 * bytes_a_weight)
    NaiveStrategy().prepare(toy.with_adam(torch.nn.Linear(7, 1)))
    assert bool(calls) == returned


def test_what_each_setting_offloads():
    assert ColossalAIStrategy(3, "cpu").offloaded == {"optimizer", "parameters"}
    assert ColossalAIStrategy(2, "cpu", offload=["frozen"]).offloaded == {"optimizer", "frozen"}
    assert toy.strategy_named("naive", offload_parts=["frozen"]).offloaded == {"frozen"}
    for mistake, message in (
        (lambda: DDPStrategy(offload=["parameters"]), "ddp cannot offload parameters: use fsdp or colossalai_gemini"),
        (lambda: NaiveStrategy(offload=["cache"]), "cannot offload 'cache': choose from optimizer"),
        (lambda: StrategyConfig(offload_parts=["parameters"]), "cannot offload parameters"),
    ):
        with pytest.raises(CoachError, match=message):
            mistake()


@pytest.mark.gpu
@pytest.mark.parametrize("name", toy.STRATEGIES)
def test_offloading_frees_the_gpu(name):
    held, losses = [], []
    for offload in (False, True):
        strategy, before = toy.strategy_named(name, "bf16", offload=offload), torch.cuda.memory_allocated()
        trainer, fit = toy.toy_run("dpo", strategy, max_steps=3, callbacks=[recorder := toy.Recorder()])
        fit()
        assert {shard.master.is_cuda for shard in trainer.models["actor"].engine.shards()} == {not offload}
        held.append(torch.cuda.memory_allocated() - before)
        losses.append([step["loss"] for step in recorder.steps])
    assert losses[1] == pytest.approx(losses[0], abs=1e-2)
    assert held[1] < held[0] / 2


@pytest.mark.gpu
def test_an_offloaded_frozen_model_scores_and_samples_on_the_gpu():
    model = NaiveStrategy(offload=["frozen"]).prepare(Actor(tiny_model("llama")))
    assert model(toy.rows_for("sft")).is_cuda
    with model.engine.gathered() as whole:
        assert whole(toy.rows_for("sft")).is_cuda
    assert not any(tensor.is_cuda for tensor in (*model.parameters(), *model.buffers()))
