"""Chained stages, forks and resumes train the models that were meant, on the rows that were given."""

import json
import math
import shutil

import pytest
import yaml

from coach import CoachError
from coach.cli.main import main
from coach.models import Actor, RewardModel
from coach.runs.folder import RunFolder
from coach.trainers import DPOTrainer, GRPOTrainer, SFTTrainer
from tests import toy
from tests.runs.test_resume import CrashAt, run
from tests.tiny import tiny_folder, tiny_model, tiny_tokenizer

QUIET = {"tokenizer": None, "batch_size": 4, "progress": False, "report": False}
REWARD = "def f(completion_ids):\n    return [ids[0] % {} for ids in completion_ids]\n"


def chained(name, lora_rank, folder=None, sft_steps=3, *callbacks):
    """SFT, DPO and GRPO on one actor. All three trainers are built first. Gives the steps of the last two."""
    strategy, recorders = toy.strategy_named(name), [toy.Recorder(), toy.Recorder()]
    given = strategy, *strategy.prepare(toy.with_adam(Actor(tiny_model("gpt2"), lora_rank=lora_rank), lr=3e-2))
    sampling = {"num_samples": 3, "max_new_tokens": 4, "mini_batch_size": 12, "reward": toy.even_share}
    output = {stage: {"output": folder and str(folder / stage)} for stage in ("sft", "dpo")}
    stages = {
        "sft": SFTTrainer(*given, max_steps=sft_steps, **QUIET, **output["sft"]),
        "dpo": DPOTrainer(*given, max_steps=3, callbacks=[recorders[0], *callbacks], **QUIET, **output["dpo"]),
        "grpo": GRPOTrainer(*given, max_steps=2, callbacks=recorders[1:], **sampling, **QUIET),
    }
    for kind, trainer in stages.items():
        trainer.fit(toy.rows_for(kind))
    return [recorder.steps for recorder in recorders]


def assert_each_starts_at_its_reference(dpo, grpo, tolerance=1e-5):
    assert (dpo[0]["loss"], grpo[0]["kl"]) == pytest.approx((math.log(2), 0), abs=tolerance)
    assert min(abs(dpo[1]["margin"]), abs(grpo[1]["kl"])) > 1e-3, "and the reference stays behind"


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_stages_reference_is_the_model_as_it_starts_also_after_a_restart(tmp_path, lora_rank):
    dpo, grpo = chained("naive", lora_rank)
    assert_each_starts_at_its_reference(dpo, grpo)
    with pytest.raises(RuntimeError, match="crash"):
        chained("naive", lora_rank, tmp_path, 3, CrashAt(1))
    assert chained("naive", lora_rank, tmp_path) == [dpo[1:], grpo]
    with pytest.raises(CoachError, match="differ in the earlier training of pretrain"):
        chained("naive", lora_rank, tmp_path, 4)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_run_that_is_started_again_on_its_own_model_keeps_its_first_reference(tmp_path, lora_rank):
    def dpo(*attempts):
        strategy, output = toy.strategy_named("naive"), tmp_path / str(len(attempts))
        given = strategy, *strategy.prepare(toy.with_adam(Actor(tiny_model("gpt2"), lora_rank=lora_rank), lr=3e-2))
        SFTTrainer(*given, max_steps=1, **QUIET).fit(toy.rows_for("sft"))
        for steps in attempts:
            DPOTrainer(*given, max_steps=steps, output=str(output), **QUIET).fit(toy.rows_for("dpo"))
        return toy.logged(output)

    assert dpo(1, 3) == dpo(3)


@pytest.mark.parametrize("kind", ["sft", "grpo"])
def test_a_fork_onto_new_rows_trains_on_them_all_with_a_schedule_of_its_own(tmp_path, kind):
    run(kind, tmp_path / "a", max_steps=5)
    rows, seen = toy.rows_for(kind, 12, seed=1), toy.Recorder()
    for stop in ([toy.StopAt(6)], []):
        settings = {"output": str(tmp_path / "b"), "lr_schedule": "linear", "callbacks": [seen, *stop]}
        toy.toy_run(kind, toy.strategy_named("naive"), **settings)[0].fit(rows, resume_from=tmp_path / "a")
    expected = {row.prefix if kind == "sft" else tuple(row) for row in rows}
    assert {group.prefix for batch in seen.batches for group in batch} == expected
    assert {line["step"]: line["lr"] for line in seen.steps} == pytest.approx({6: 1e-3, 7: 2e-3 / 3, 8: 1e-3 / 3})


def test_a_fork_with_larger_batches_finishes_the_epoch(tmp_path):
    run("sft", tmp_path / "a", max_steps=2, batch_size=2)
    run("sft", tmp_path / "b", {"resume_from": tmp_path / "a"}, batch_size=5)
    assert [(line["step"], line["epoch"]) for line in toy.logged(tmp_path / "b")] == [(3, 0.9), (4, 1.0)]
    with pytest.raises(CoachError, match="is at step 4, and this run ends at step 4"):
        run("sft", tmp_path / "c", {"resume_from": tmp_path / "b"}, batch_size=5)


def test_new_rows_that_are_accepted_in_a_finished_run_get_a_whole_pass(tmp_path):
    run("sft", tmp_path)
    trainer, _ = toy.toy_run("sft", toy.strategy_named("naive"), output=str(tmp_path), accept_changes=True)
    trainer.fit(toy.rows_for("sft", 16, seed=1))
    assert [line["epoch"] for line in toy.logged(tmp_path)[3:]] == [0.25, 0.5, 0.75, 1]


def test_a_fork_into_another_trainer_does_not_take_pretrain_for_its_reference(tmp_path):
    run("sft", tmp_path / "sft", max_steps=1)
    with pytest.raises(CoachError, match=r"the reference would be pretrain.*give its model as pretrain"):
        run("dpo", tmp_path / "dpo", {"resume_from": tmp_path / "sft"})


@pytest.fixture
def grpo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_folder(tmp_path / "base", "llama", num_hidden_layers=1)
    (tmp_path / "r.py").write_text(REWARD.format(7))
    (tmp_path / "prompts.txt").write_text("the film\nbad\n")
    usual = {"pretrain": "base", "data": "prompts.txt", "reward": "r.py:f", "output": "run", "lora_rank": 2}
    usual |= {"batch_size": 2, "num_samples": 3, "max_new_tokens": 3, "report": "false", "check_memory": "false"}

    def command(steps, **changes):
        settings = usual | {"max_steps": steps} | changes
        main(["grpo", *(word for name in settings for word in (f"--{name}", str(settings[name])))])
        return toy.logged(tmp_path / settings["output"])

    return command


def test_what_decides_the_result_is_compared_and_one_flag_accepts_a_change(tmp_path, grpo):
    assert grpo(1)[0]["lr"] == 1e-4, "ten times the full model's"
    shutil.copytree("base", "moved")
    grpo(2, reward="./r.py:f", pretrain="moved")
    config = json.loads((tmp_path / "base/config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 5.0
    (tmp_path / "base/config.json").write_text(json.dumps(config))
    (tmp_path / "r.py").write_text(REWARD.format(5))
    changes = ["the config of pretrain.rope_theta", "the code of reward"]
    for fork in ({}, {"resume_from": "run", "output": "fork"}):
        with pytest.raises(SystemExit, match="--accept_changes") as refusal:
            grpo(3, **fork)
        assert all(change in str(refusal.value) for change in changes)
    assert len(grpo(3, accept_changes=True)) == 3
    assert len(grpo(4)) == 4
    (accepted,) = RunFolder("run").read_record()["accepted_changes"]
    assert accepted["step"] == 2
    assert set(changes) <= set(accepted["changes"])
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["accept_changes"] is False


def test_a_fork_of_a_lora_run_needs_its_base_wherever_that_lies(tmp_path, grpo):
    grpo(1, lr=1e-5)
    shutil.copytree("base", "moved")
    assert grpo(2, pretrain="run/adapter", resume_from="run", output="a", lr=1e-5)[0]["lr"] == 1e-5
    tiny_folder(tmp_path / "base", "llama", seed=1, num_hidden_layers=1)
    with pytest.raises(SystemExit, match="differ in the base of pretrain"):
        grpo(2, resume_from="run", output="b")
    assert [line["step"] for line in grpo(2, pretrain="moved", resume_from="run", output="b")] == [2]


def test_a_reward_model_may_move(tmp_path, grpo):
    toy.strategy_named("naive").save_model(RewardModel(tiny_model("gpt2")), "judge", tokenizer=tiny_tokenizer())
    grpo(1, reward="judge")
    shutil.move("judge", "elsewhere")
    assert len(grpo(2, reward="elsewhere")) == 2


def test_a_setting_that_one_side_lacks_is_a_change(tmp_path):
    run("sft", tmp_path, max_steps=1)
    record = RunFolder(tmp_path).read_record()
    record["identity"]["clip_norm"] = record["identity"].pop("max_grad_norm")
    RunFolder(tmp_path).note(**record)
    with pytest.raises(CoachError, match=r"clip_norm: 1.0 and none; max_grad_norm: none and 1.0"):
        run("sft", tmp_path, max_steps=2)
