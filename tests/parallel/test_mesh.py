"""Checkpoints between meshes, the axes and shards, and the meshes that are refused."""

import json
import re
from typing import get_args

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig

from coach import CoachError
from coach.config.strategy import SPLITTING, StrategyName
from coach.jobs.dry_run import verdict
from coach.memory import estimate_memory
from coach.strategies import DDPStrategy, FSDPStrategy
from coach.strategies.base import STRATEGIES
from coach.strategies.engine import Shard
from tests import toy
from tests.models.reference import distance
from tests.parallel import mesh_cases
from tests.parallel.mesh_cases import LEGS, MOVED, STEPS, own_loop
from tests.parallel.same_run_cases import make_models, train
from tests.runs import kill_and_resume
from tests.tiny import tiny_config
from tests.trainers.test_same_run import saved


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """An unbroken run of one process, and one that it has stopped for the ranks to go on with."""
    base = make_models(folder := tmp_path_factory.mktemp("meshes"), MOVED)
    train(base, folder / "whole", MOVED, **STEPS)
    train(base, folder / "moved", MOVED, callbacks=toy.StopAt(2), **STEPS)
    return folder


@pytest.fixture(scope="module")
def case(on_ranks, folder):
    return on_ranks(mesh_cases.__name__, 4, make_models(folder, MOVED), folder / "moved")


@pytest.mark.parametrize(("step", "tolerance"), [(2, 1e-5), (4, 1e-5), (6, 5e-2)], ids=LEGS.get)
def test_a_run_moves_from_mesh_to_mesh_and_then_to_gemini(case, folder, step, tolerance):
    case("leg", step)
    moved, whole = (folder / name / "checkpoints" / f"step-{step + 2}" for name in ("moved", "whole"))
    for kind in ("weight", "exp_avg", "exp_avg_sq"):
        print(kind, error := distance(saved(moved, "actor", kind), saved(whole, "actor", kind)))
        assert error < tolerance
    losses = [[row["loss"] for row in toy.logged(folder / name)[: step + 2]] for name in ("moved", "whole")]
    assert losses[0] == pytest.approx(losses[1], abs=tolerance)


def test_a_checkpoint_under_a_mesh_has_format_1_and_each_weight_once(case, folder):
    size = AutoModelForCausalLM.from_pretrained(folder / "whole" / "model").num_parameters()
    for step in (4, 6):
        manifest = json.loads((folder / f"moved/checkpoints/step-{step}/manifest.json").read_text())
        stored = sum(length for file in manifest["models"]["actor"]["files"].values() for _, length in file.values())
        assert (manifest["format"], stored) == (1, size)


def test_one_process_goes_on_from_a_mesh(case, folder):
    resume_from = folder / "moved/checkpoints/step-6"
    run = train(make_models(folder, MOVED), folder / "back", MOVED, resume_from=resume_from, **STEPS)
    found, expected = (load_file(output / "model/model.safetensors") for output in (run.output, folder / "whole"))
    assert distance(found, expected) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("axis", ["context_parallel", "pipeline_parallel"])
def test_a_killed_run_resumes_bit_for_bit(tmp_path, axis):
    assert kill_and_resume.check(tmp_path, 10, "fsdp", tensor_parallel=2, **{axis: 2})["kills"] == 10


def test_the_tensor_axis_joins_neighbours_and_rank_0_alone_sends_nothing(case):
    sums, rescuer = case("axes")[0]
    assert sums == {"data": 1, "context": 101, "replicas": 101, "tensor": 11, "pipeline": 1}
    assert rescuer == (1, 7)


@pytest.mark.parametrize("mesh", [(), ("context",)], ids=["tensor and pipeline", "context"])
def test_a_users_own_loop_and_state_dicts_work_under_a_mesh(case, mesh):
    expected_scores, expected_norm, expected_weights, expected_moments = own_loop()
    for scores, norm, weights, moments in case("own loop", *mesh):
        torch.testing.assert_close(scores, expected_scores)
        assert norm == pytest.approx(expected_norm, rel=1e-5)
        assert distance(moments, expected_moments) < 1e-5 and distance(weights, expected_weights) < 1e-4


def test_a_sampler_of_ones_own_draws_from_the_whole_actor(case):
    assert case("own sampler") == [mesh_cases.own_sampler()] * 4


def test_a_merged_model_loads_into_a_pipeline_with_lora(case, folder):
    expected = load_file(f"{make_models(folder, MOVED)}-teacher/model.safetensors")["model.embed_tokens.weight"]
    assert all(weight.equal(expected) for weight in case("merged"))


def test_a_loss_that_fails_on_the_last_stage_ends_every_rank_with_its_error(case):
    assert all("ZeroDivisionError" in error for error in case("failing loss"))


def test_a_reward_model_that_cannot_be_split_scores_whole(case):
    for found, expected in zip(*case("other reward model")[0], strict=True):
        assert found == pytest.approx(expected, abs=1e-4)


def test_a_strategy_refuses_a_model_that_its_mesh_cannot_split(case):
    assert "takes an Actor, a Critic or a RewardModel" in case("refused", "module")[0]
    assert "It works with --tensor_parallel 2" in case("refused", "critic")[0]


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("llama", {"tensor_parallel": 4}, "takes a tensor_parallel of 2, .* It works with --tensor_parallel 2$"),
        ("llama", {"pipeline_parallel": 4}, "2 layers, too few for 4 stages. It works with --pipeline_parallel 2$"),
        ("gpt2", {"tensor_parallel": 2, "context_parallel": 2}, "no plan .* It works with --context_parallel 2$"),
        ("gpt2", {"pipeline_parallel": 2}, "no plan for pipeline_parallel"),
        ("bloom", {"context_parallel": 2}, "padded path.* none of these settings"),
        ("llama", {"context_parallel": 3}, "a multiple of 3 ranks that learn, and there are 4: start 6"),
        ("llama", {"tensor_parallel": 2, "strategy": "ddp"}, "use --strategy fsdp"),
        ("llama", {"tensor_parallel": 2, "lora_rank": 2, "quantize": "nf4"}, "naive and ddp"),
        ("llama", {"context_parallel": 0}, "context_parallel must be at least 1"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused_from_the_config_alone(tmp_path, family, settings, message):
    tiny_config(family).save_pretrained(tmp_path)
    with pytest.raises(CoachError, match=message):
        estimate_memory("sft", tmp_path, ranks=4, **settings)


def test_one_process_has_no_mesh():
    with pytest.raises(CoachError, match="start 2 with torchrun"):
        FSDPStrategy(tensor_parallel=2)
    with pytest.raises(CoachError, match="use --strategy fsdp"):
        DDPStrategy(pipeline_parallel=2)


@pytest.mark.parametrize(
    ("block", "offset", "positions"),
    [
        ((), 3, [3, 4, 5, 6]),
        ((slice(1, 3),), 0, [4, 5, 6, 7, 8, 9, 10, 11]),
        ((slice(None), slice(1, 3)), 0, [1, 2, 5, 6, 9, 10]),
        ((slice(1, 3), slice(1, 4)), 2, [7, 9, 10]),
    ],
    ids=["interval", "rows", "columns", "interval of a block"],
)
def test_a_shard_reads_and_writes_its_slice(block, offset, positions):
    whole, written = torch.arange(12).view(3, 4), torch.zeros(3, 4)
    shard = Shard("weight", offset, master := torch.ones(len(positions)), master, block)
    shard.write_into(written, master)
    assert shard.of(whole).tolist() == whole[written == 1].tolist() == positions
    assert shard.span(whole.shape) == slice(positions[0], positions[-1] + 1)


def test_the_settings_name_the_strategies_of_the_table():
    """They repeat this much of it, since they import no torch."""
    assert set(get_args(StrategyName)) == {"auto", *STRATEGIES}
    assert set(SPLITTING) == {name for name, entry in STRATEGIES.items() if entry.engine.splits_weights}


@pytest.mark.parametrize(
    ("algorithm", "settings", "mesh"),
    [
        ("sft", {"row_tokens": 128000}, "--context_parallel 2 "),
        ("grpo", {"ranks": 16, "gpu_gib": 20}, "--tensor_parallel "),
    ],
)
def test_the_dry_run_names_the_simplest_mesh_that_fits(tmp_path, algorithm, settings, mesh):
    LlamaConfig(intermediate_size=14336, num_key_value_heads=8, vocab_size=128256).save_pretrained(tmp_path)
    [line] = re.findall(
        ".*_parallel .*GiB.*", verdict(estimate_memory(algorithm, tmp_path, **{"ranks": 8, "gpu_gib": 80} | settings))
    )
    assert line.count("_parallel") == 1 and mesh in line
