"""Whole runs on the lock, with a tiny model."""

import math
import shutil
from contextlib import closing
from statistics import fmean

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from coach.agents import results
from coach.agents.trajectories import from_turns, state_of
from coach.callbacks import Callback
from coach.cli.main import main
from coach.config.rollouts import EpisodeConfig
from coach.data import DataConfig, load_groups
from coach.environments.base import Step
from coach.environments.episode import Start
from coach.environments.runner import EpisodeRunner
from coach.errors import CoachError
from coach.keys import derive_key
from coach.models import Actor
from tests import toy
from tests.agents import lock
from tests.agents.lock import Lock, read


def weights(folder):
    return load_file(folder / "model/model.safetensors")


def episodes(model, starts, **settings):
    """Each played alone."""
    config, tokenizer = EpisodeConfig(max_new_tokens=2, **settings), AutoTokenizer.from_pretrained(model)
    with closing(EpisodeRunner(Actor.from_pretrained(model), Lock, tokenizer=tokenizer, config=config)) as runner:
        return [runner.run([start])[0] for start in starts]


def test_results_follow_from_the_trajectories(whole):
    found = read(whole / "results.json")
    rewards = [np.array([row["reward"] for row in read(whole / f"round-{n}/test.json")]) for n in range(3)]
    for row, own in zip(found["rounds"], rewards, strict=True):
        assert row["test_reward"] == pytest.approx(own.mean())
        assert row["test_standard_error"] == pytest.approx(own.std(ddof=1) / math.sqrt(8))
        assert row["test_gain"] == pytest.approx((own - rewards[0]).mean())
        assert row["test_gain_standard_error"] == pytest.approx((own - rewards[0]).std(ddof=1) / math.sqrt(8))
    assert [row["steps"] for row in found["rounds"]] == [8, 2, 2]
    for row in found["rounds"][1:]:
        steps = [pair["step"] for pair in read(whole / f"round-{row['round']}/pairs.json")]
        assert 0 < row["outcome_pairs"] == steps.count(0) < len(steps) == row["trained_pairs"]
        assert row["step_pairs"] == len(steps) - steps.count(0)
    assert [(line["step"], line["round"]) for line in toy.logged(whole)][7:9] == [(8, 0), (9, 1)]
    assert yaml.safe_load((whole / "config.yaml").read_bytes())["num_samples"] == 3
    text = (whole / "round-0/test.txt").read_text()
    assert text.count("[user]\nGo") == 1
    assert f"=== Task 17: reward {rewards[0][1]:.4g}, turns 3, ended by: done\n\n[user]\naab" in text
    assert not list(whole.rglob("step-*"))


def test_test_tasks_have_no_say_in_the_best_round():
    figures = dict.fromkeys(("test_standard_error", "test_gain", "test_gain_standard_error"))
    pairs = enumerate([(0.1, 0.9), (0.5, 0.2), (0.5, 0.8)])
    found = results.summary([{"round": n, "validation_reward": v, "test_reward": t} | figures for n, (v, t) in pairs])
    assert (found["best_round"], found["test_reward"]) == (1, 0.2)


def test_the_model_is_the_best_rounds_and_earns_the_reported_reward(whole):
    found = read(whole / "results.json")
    assert toy.same_bits(weights(whole), weights(whole / f"round-{found['best_round']}/training"))
    played = episodes(whole / "model", [Start(task, 0) for task in Lock().tasks("test")], do_sample=False)
    assert fmean(one.reward for one in played) == found["test_reward"]


def test_step_rewards_are_the_sft_models_whatever_the_batch_and_are_computed_once(whole):
    first, second = (read(whole / f"round-{number}/step_rewards.json") for number in (1, 2))
    states = [state_of(row["id"], from_turns(row["actions"])) for row in first + second]
    assert len(set(states)) == len(states)
    assert any(len(set(row["outcomes"])) > 1 for row in first)
    for row in first[:2] + second[:2]:
        actions = from_turns(row["actions"])
        keys = [derive_key(42, "rollout", *state_of(row["id"], actions), sample) for sample in range(3)]
        played = episodes(whole / "round-0/training/model", [Start(row["id"], key, tuple(actions)) for key in keys])
        assert [one.reward for one in played] == row["outcomes"]
        assert row["step_reward"] == fmean(row["outcomes"])


def test_a_round_goes_on_from_the_last_with_the_sft_model_as_reference(whole):
    first, second = (toy.logged(whole / f"round-{number}/training")[0] for number in (1, 2))
    assert first["dpo_loss"] == pytest.approx(math.log(2))
    assert abs(second["chosen_reward"]) > 1e-3


def test_the_files_are_data_for_the_other_commands(whole, tokenizer):
    for name, pairs in (("experts.json", False), ("round-1/pairs.json", True)):
        rows, _ = load_groups(whole / name, None, tokenizer, DataConfig(), seed=0, pairs=pairs)
        assert len(rows) == len(read(whole / name))


def test_sft_keeps_its_best_model(base, tmp_path):
    """The validation reward is best at the second of three evaluations."""
    rewards, seen = iter([0.1, 0.9, 0.5]), []
    with lock.pipeline(base, tmp_path, sft_epochs=3, sft_eval_epochs=1, save_steps=0) as pipeline:
        pipeline._validation_reward = lambda model: seen.append(model.state_dict()) or next(rewards)
        assert pipeline.train(0) == {"steps": 3, "kept_step": 2, "model_round": 0}
    name = "model.norm.weight"
    kept = weights(tmp_path / "round-0/training")[name]
    assert [kept.equal(state[f"model.{name}"]) for state in seen] == [False, True, False]


def test_a_given_sft_model_gives_the_same_rounds(whole, tmp_path):
    found = lock.run(whole / "round-0/training/model", tmp_path, without=["sft_"], sft_epochs=0, rounds=1)
    assert found["rounds"][0]["steps"] == 0
    assert found["rounds"][1] == read(whole / "results.json")["rounds"][1]
    assert toy.same_bits(weights(tmp_path / "round-1/training"), weights(whole / "round-1/training"))


def test_rounds_without_pairs_keep_the_model_and_play_nothing_twice(whole, tmp_path, monkeypatch):
    sizes, run = [], EpisodeRunner.run
    monkeypatch.setattr(EpisodeRunner, "run", lambda self, starts: sizes.append(len(starts)) or run(self, starts))
    sft = whole / "round-0/training"
    with pytest.raises(CoachError, match="made no update: it has no SFT, and no round had a pair"):
        lock.run(sft / "model", tmp_path, without=["sft_"], sft_epochs=0, traj_threshold=1)
    found = lock.read(tmp_path / "results.json")
    assert [(row["steps"], row["model_round"], row["test_gain"]) for row in found["rounds"]] == [(0, 0, 0)] * 3
    assert (found["best_round"], sizes) == (0, [6, 8, 24])
    assert toy.same_bits(weights(tmp_path), weights(sft))


def test_a_worked_example_is_in_the_context_and_not_in_the_pairs(whole, tmp_path):
    (tmp_path / "example.json").write_text(str([lock.expert_row(5, "x")]).replace("'", '"'))
    settings = {"sft_epochs": 0, "worked_example": str(tmp_path / "example.json"), "explore_trajectories": 4}
    with lock.pipeline(whole / "model", tmp_path / "run", without=["sft_"], **settings) as pipeline:
        explored, pairs, picked = pipeline.explore(1), pipeline.pairs(1), pipeline._picked(2)
    assert sorted({row["id"] for row in explored} | set(picked)) == list(range(8))
    assert len(explored) == 4 * 3
    for row in explored:
        assert [turn["value"] for turn in row["conversations"][:5]] == ["Go", "OK", "bab", "x", lock.code_of(row["id"])]
    assert pairs
    for pair in pairs:
        expert = lock.expert_row(pair["id"], lock.code_of(pair["id"]))["conversations"]
        assert pair["prompt"] + pair["chosen"] == expert
        assert len(pair["rejected"]) <= len(pair["chosen"])


class Firsts(Callback):
    """The policy's adapter as each training starts, and whether the policy is its own reference."""

    def __init__(self):
        self.seen = []

    def on_fit_start(self):
        actor, reference = self.trainer.models["actor"], self.trainer.models.get("reference")
        self.seen.append((actor.state_dict(), reference is actor))


@pytest.mark.parametrize("more", [{}, pytest.param({"lora_train_modules": ["lm_head"]}, marks=pytest.mark.slow)])
def test_lora_trains_one_adapter_on_and_no_model_outlives_its_stage(whole, tmp_path, more):
    from peft import PeftModel

    start, firsts = whole / "round-0/training/model", Firsts()
    with lock.counted_models() as counts:
        lock.run(start, tmp_path, callbacks=[firsts], lora_rank=2, sft_epochs=1, sft_lr_schedule="constant", **more)
    assert max(counts) == 1 + bool(more)
    assert [own for _, own in firsts.seen] == [False, not more, not more]
    name = "model.layers.0.mlp.up_proj.lora_B"
    last = load_file(tmp_path / "round-1/training/adapter/adapter_model.safetensors")[f"base_model.model.{name}.weight"]
    assert last.any()
    assert firsts.seen[2][0][f"model.{name}"].equal(last)
    test_a_round_goes_on_from_the_last_with_the_sft_model_as_reference(tmp_path)
    ids, folder = torch.tensor([[5, 6, 7]]), tmp_path / "round-2/training"
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(start), folder / "adapter")
    torch.testing.assert_close(adapted(ids).logits, AutoModelForCausalLM.from_pretrained(folder / "model")(ids).logits)
    assert (tmp_path / "adapter/adapter_config.json").exists()


def test_an_environment_that_changes_or_always_fails_is_refused_and_nothing_is_kept(whole, tmp_path):
    class Moody(Lock):
        mood = "steady"

        def step(self, message):
            assert Moody.mood != "broken", "the server is down"
            step = super().step(message)
            return step if step.done else Step([{"role": "user", "content": Moody.mood}])

    with lock.pipeline(whole / "model", tmp_path, env=Moody, without=["sft_"], sft_epochs=0) as pipeline:
        pipeline.experts()
        for Moody.mood, message in (("odd", "'steady' at first and 'odd' now"), ("broken", "the server is down")):
            with pytest.raises(CoachError, match=message):
                pipeline.explore(1)
    assert not (tmp_path / "round-1").exists()


def test_the_command_from_scratch_with_outcome_pairs_alone(base, tmp_path, capsys):
    shutil.copytree(base, tmp_path / "empty", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "expert.yaml").write_text(yaml.safe_dump(lock.SETTINGS | {"num_samples": 5, "progress": True}))
    flags = ["--env", f"{lock.__file__}:Lock", "--pretrain", str(tmp_path / "empty"), "--from_scratch"]
    flags += ["--pairs", "outcome", "--rounds", "1", "--sft_coef", "0", "--output", str(tmp_path / "run")]
    main(["agent", "--config", str(tmp_path / "expert.yaml"), *flags, "--dry_run"])
    assert not (tmp_path / "run").exists()
    main(["agent", "--config", str(tmp_path / "expert.yaml"), *flags])
    row = read(tmp_path / "run/results.json")["rounds"][1]
    assert (row["explored"], row["rollouts"], row["step_pairs"], row["steps"]) == (8, 0, 0, 2)
    assert toy.logged(tmp_path / "run")[8]["loss"] == pytest.approx(math.log(2))
    capsys.readouterr()
    main(["agent", "--config", str(tmp_path / "run/config.yaml")])
    assert capsys.readouterr().err.startswith("The run is finished. Round ")


def test_an_environment_that_scores_whole_episodes_is_refused(base, tmp_path):
    judged = type("Judged", (lock.Lock,), {"score": lambda _, episodes: [1] * len(episodes)})
    with pytest.raises(CoachError, match="cannot use the environment's `score`"):
        lock.run(base, tmp_path / "run", None, judged)
