import json
import runpy
import sys

import pyarrow.parquet as pq
import pytest
import yaml

from coach.cli.main import main
from tests.launch import ROOT
from tests.rewards.test_rules import published
from tests.tiny import tiny_folder


def run(command, recipe, **changes):
    flags = [f"--{name}={value}" for name, value in changes.items()]
    main([command, "--config", str(ROOT / f"examples/recipes/{recipe}.yaml"), "--progress=false", *flags])


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.mark.parametrize("method", ["grpo", pytest.param("trpa", marks=pytest.mark.slow)])
def test_the_published_settings_train_on_the_published_files_as_they_are(method, tmp_path):
    train, test = published("kk/3ppl_train.parquet"), published("kk/3ppl_test.parquet")
    small = {"max_rows": 4, "epochs": 1, "max_new_tokens": 4, "max_prompt_length": 2000}
    cpu = {"strategy": "naive", "precision": "fp32", "offload": "false"}
    model = tiny_folder(tmp_path / "model", "llama", max_position_embeddings=2048)
    run(
        method,
        f"kk_{method}_published",
        pretrain=model,
        data=train,
        eval_data=test,
        output=tmp_path / "run",
        **small | cpu,
    )
    [step] = lines(tmp_path / "run/metrics.jsonl")
    assert (step["reward"], step["eval_reward"], step["eval_accuracy"]) == (-3, -3, 0)
    prompts = {turns[0]["content"] for turns in pq.read_table(test)["prompt"].to_pylist()}
    assert lines(tmp_path / "run/samples.jsonl")[0]["prompt"] in prompts, "not templated again"


def test_the_vllm_recipe_is_the_published_one_with_that_sampler():
    plain, vllm = (
        yaml.safe_load((ROOT / f"examples/recipes/kk_grpo_published{end}.yaml").read_text()) for end in ("", "_vllm")
    )
    assert vllm == plain | {"sampler": "vllm", "max_length": 400 + 4096, "output": "runs/kk_grpo_vllm"}


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_cpu_recipe_lifts_held_out_accuracy_above_chance(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "puzzles --train 8000 --test 1000 --names Ada Ben Cora --no_reasoning --tiny_model"
    monkeypatch.setattr(sys, "argv", ["knights_and_knaves.py", *flags.split()])
    runpy.run_path(str(ROOT / "examples/knights_and_knaves.py"), run_name="__main__")
    run("sft", "kk_cpu_sft")
    run("grpo", "kk_cpu_grpo", max_steps=50)
    assert lines(tmp_path / "runs/kk-grpo/metrics.jsonl")[-1]["eval_accuracy"] > 0.2
