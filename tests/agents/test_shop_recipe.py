import json
import runpy
from pathlib import Path

import pytest
import yaml

from coach.agents.config import AgentCommand
from coach.cli.flags import parse_settings
from coach.environments.shop import ShopEnvironment
from tests.agents.lock import read

ROOT = Path(__file__).parents[2]
RECIPE, MODEL = ROOT / "examples/recipes/agent_shop.yaml", ROOT / "examples/recipes/agent_shop"
BENCHMARK = runpy.run_path(str(ROOT / "benchmarks/agent_shop.py"))


@pytest.fixture(autouse=True)
def at_the_root(monkeypatch):
    monkeypatch.chdir(ROOT)


def test_the_recipe_keeps_sfts_best_model_and_has_500_test_tasks():
    found = parse_settings(AgentCommand, ["--config", str(RECIPE)], prog="", description="")
    assert found.sft_eval_epochs < found.sft_epochs
    assert (found.pairs, found.max_rows) == ("all", None)
    assert found.eval_tasks == len(ShopEnvironment(**found.env_args).tasks("test")) == 500


def test_the_models_folder_is_what_its_script_writes(tmp_path):
    runpy.run_path(str(ROOT / "examples/recipes/agent_shop_model.py"))["write"](tmp_path)
    assert (tmp_path / "chat_template.jinja").read_text() == (MODEL / "chat_template.jinja").read_text()
    for part in ("model", "pre_tokenizer", "added_tokens"):
        assert read(tmp_path / "tokenizer.json")[part] == read(MODEL / "tokenizer.json")[part]
    written, committed = (read(folder / "config.json") | {"transformers_version": None} for folder in (tmp_path, MODEL))
    assert written == committed


def test_a_cut_down_recipe_runs_with_its_controls(tmp_path, capsys):
    recipe = yaml.safe_load(RECIPE.read_text())
    recipe["env_args"] |= {"products": 12, "goals": 12, "test": 2, "validation": 2}
    recipe |= {"sft_epochs": 2, "rounds": 1, "explore_trajectories": 2, "max_turns": 5, "max_new_tokens": 2}
    (tmp_path / "small.json").write_text(json.dumps(recipe | {"report": False, "check_memory": False}))
    flags = ["--config", str(tmp_path / "small.json"), "--output", str(tmp_path), "--seeds", "1"]
    BENCHMARK["main"](flags)
    table, seed = capsys.readouterr().out, tmp_path / "seed-1"
    ipr, outcome, more, best = (
        read(seed / name / "results.json") for name in ("ipr", "outcome", "more-sft", "best-sft")
    )
    assert ipr["rounds"][1]["outcome_pairs"] == outcome["rounds"][1]["trained_pairs"] == 2
    assert ipr["rounds"][1]["steps"] == more["rounds"][0]["steps"] == best["rounds"][0]["steps"] > 0
    assert ipr["expert_reward"] == more["expert_reward"] < best["expert_reward"] == 1
    assert f"| Demonstrations | {100 * ipr['expert_reward']:.1f} ±" in table
    assert "| Further SFT on the best demonstrations | 0.0 ± 0.0 (+0.0 ± 0.0) |" in table


@pytest.mark.slow
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_ipr_gains_5_points_over_sft(tmp_path, seed):
    BENCHMARK["main"](["--output", str(tmp_path), "--seeds", str(seed), "--no_controls"])
    found = read(tmp_path / f"seed-{seed}/ipr/results.json")
    assert found["test_gain"] >= 0.05
    assert found["rounds"][0]["test_reward"] >= found["expert_reward"] - 0.05, "SFT is about as good as its data"
