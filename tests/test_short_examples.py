"""The script of each trainer, the reward of one's own, and the recipe for summaries, on a tiny model."""

import importlib
import json
import math
import sys
from types import SimpleNamespace

import pytest

from coach.cli.flags import parse_settings
from coach.cli.main import settings_of
from tests import toy
from tests.cli.test_eval import Letters
from tests.cli.test_offline import coach, column
from tests.launch import ROOT
from tests.tiny import tiny_folder


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


@pytest.mark.parametrize("name", ["sft", "rm", "dpo"])
def test_an_offline_script_lowers_its_loss(name, example, gpt2_folder, tmp_path):
    example(f"train_{name}").main(gpt2_folder, str(tmp_path))
    losses = column(tmp_path, "loss")
    assert sum(losses[4:]) < sum(losses[:4])
    assert name != "dpo" or losses[0] == pytest.approx(math.log(2))
    assert [row["step"] for row in toy.logged(tmp_path, "evaluations.jsonl")] == [0, 8]


@pytest.mark.parametrize("name", ["grpo", "trpa"])
def test_an_online_script_learns_from_the_reward_of_ones_own(name, example, gpt2_folder, tmp_path):
    example(f"train_{name}").main(gpt2_folder, str(tmp_path), steps=1)
    samples = toy.logged(tmp_path, "samples.jsonl")
    assert [one["reward"] for one in samples] == pytest.approx([-len(one["response"].lower()) / 200 for one in samples])
    assert (column(tmp_path, "kl"), column(tmp_path, "grad_norm")[0] > 0) == ([0], True)


def test_the_reward_of_ones_own(example):
    replies = [[{"role": "assistant", "content": text}] for text in ("Sorry about the lamp", "A new lamp", "")]
    scores = example("own_reward").courteous([[{"role": "user", "content": "My lamp is broken."}]] * 3, replies)
    assert scores == pytest.approx([1.9, 0.95, 0])


def test_the_recipe_for_summaries_weights_its_tokens_and_is_scored(example, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    example("action_summaries").write(tmp_path / "actions")
    flags = {"config": "examples/recipes/summaries_cpu.yaml", "max_steps": 1, "max_rows": 4, "report": "false"}
    flags["pretrain"] = tiny_folder(tmp_path / "model", max_position_embeddings=320)
    coach("sft", **flags)
    coach("sft", action_weight=1, output="plain", **flags)
    assert "8 rows of Mind2Web, MoTIF" in capsys.readouterr().err
    (weighted,), (plain,) = (column(tmp_path / run, "loss") for run in ("runs/summaries", "plain"))
    assert 1.2 < weighted / plain < 1.6, "about 4 in 10 tokens are of words in the actions, and count twice"
    monkeypatch.setitem(sys.modules, "sentence_transformers", SimpleNamespace(SentenceTransformer=Letters))
    flags = {"data": "actions/test/mind2web.json", "prompt_file": "examples/recipes/summaries_prompt.txt"}
    coach("eval", pretrain="runs/summaries/model", embedding_model="letters", max_new_tokens=2, max_rows=1, **flags)
    assert (json.loads(capsys.readouterr().out)["rows"], Letters.seen[1]) == (1, "Book a boat in Oslo for Monday")


def test_the_published_recipe_for_summaries_is_valid():
    found = parse_settings(
        settings_of("sft")[0], [f"--config={ROOT}/examples/recipes/summaries_paper.yaml"], prog="", description=""
    )
    assert (found.lr, found.adam_beta2, found.warmup_steps) == (1e-5, 0.95, 1000)
