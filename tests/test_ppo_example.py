import re
import runpy
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import launch, toy
from tests.tiny import FAMILIES

SCRIPT = str(launch.ROOT / "examples" / "train_ppo.py")


def test_a_colossalchat_script_runs_on_two_ranks_and_they_end_alike(tmp_path):
    command = launch.torchrun(2, "tests/colossalchat_script.py", tmp_path)
    status, output = launch.run(command, env=launch.environment(fresh=True))
    assert status == 0, output
    files = {file.stem: torch.load(file) for file in tmp_path.glob("*.pt")}
    assert toy.same_bits(files["actor-0"], files["actor-1"])
    assert toy.same_bits(files["actor-0"], files["actor"])
    assert toy.same_bits(files["initial-0"], files["initial-1"])
    assert toy.same_bits(files["optimizer-0"]["exp_avg"], files["optimizer-1"]["exp_avg"])
    assert files["optimizer-0"]["steps"] == 2 * 2 * 2
    assert 1e-5 < files["actor"]["model.transformer.ln_f.bias"].abs().max() < 1e-4, "eight steps of 5e-6 from zero"
    assert sorted(path.name for path in (tmp_path / "checkpoints").iterdir()) == ["step-1", "step-2"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_alone_trains_a_random_model_in_a_new_folder(tmp_path, monkeypatch, capsys, family):
    saving = [
        "--save_path",
        "saved",
        "--need_optim_ckpt",
        "True",
        "--save_ckpt_path",
        "kept",
        "--save_ckpt_interval",
        "2",
    ]
    length = ["--num_episodes", "2", "--experience_batch_size", "4", "--max_new_tokens", "4"]
    monkeypatch.setattr(sys, "argv", [SCRIPT, "--model", family, "--lora_rank", "2", *saving, *length])
    monkeypatch.chdir(tmp_path)
    for _ in range(2 if family == "gpt2" else 1):
        runpy.run_path(SCRIPT, run_name="__main__")
    assert f"small random {family} model on random prompts, offline" in capsys.readouterr().out
    runs = list((tmp_path / "runs").iterdir())
    assert len(runs) == (2 if family == "gpt2" else 1)
    assert [line["step"] for line in toy.logged(runs[0])] == [1, 2]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "saved").config.model_type == family
    assert torch.load(runs[0] / "actor_optim.pt")["steps"] == 2
    assert [path.name for path in (tmp_path / "kept").iterdir()] == ["step-2"]


def test_the_demos_held_out_prompts_are_not_trained_on():
    train, held_out = (
        (launch.ROOT / "examples/demo" / name).read_text().splitlines() for name in ("prompts.txt", "held_out.txt")
    )
    assert len(held_out) == 128
    assert not set(train) & set(held_out)


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("strategy", toy.STRATEGIES)
def test_the_demo_learns(tmp_path, strategy, ranks):
    env = launch.environment(HF_HUB_OFFLINE="0", OMP_NUM_THREADS="1")  # more would spin beside the other worker
    status, output = launch.run(
        launch.torchrun(ranks, SCRIPT, "--strategy", strategy, "--output", tmp_path), 1700, env=env
    )
    assert status == 0, output
    (before, _), (after, kl) = (map(float, found) for found in re.findall(r"([\d.]+)% positive.*KL (\S+)", output))
    assert (before < 60, after >= 90, kl <= 10) == (True, True, True), output
