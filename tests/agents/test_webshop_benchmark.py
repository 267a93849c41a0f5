"""The comparison on WebShop's products, on a generated shop in its formats."""

import json

import pytest
import yaml

from benchmarks import agent_webshop as benchmark
from coach.agents import exploration
from coach.environments.shop import write_shop
from tests.agents.lock import read
from tests.launch import ROOT


@pytest.fixture
def files(tmp_path):
    write_shop(tmp_path, products=6, goals=12, test=2, validation=2)
    attributes = read(path := tmp_path / "items_ins_v2.json")
    for entry in attributes.values():
        entry |= {"instruction": "Find me one", "instruction_attributes": entry["attributes"]}
    path.write_text(json.dumps(attributes))
    return {"products": str(tmp_path / "items_shuffle.json"), "attributes": str(path)}


def test_each_product_is_tested_by_one_seed_and_demonstrated_by_the_others(files):
    products = benchmark.tasks_by_product(**files)
    splits = [benchmark.split(products, seed) for seed in benchmark.SEEDS]
    assert len(products) == 6
    for tasks in map(set, products):
        counts = [(len(tasks & set(split["train"])), len(tasks & set(split["test"]))) for split in splits]
        assert sorted(counts) == [(0, 3), (1, 0), (1, 0)]


def test_rejection_sampling_takes_the_solved_episode_with_most_of_the_agents_turns():
    played = [(7, 0, 0.5), (7, 1, 1), (7, 2, 1), (3, 0, 0.9), (4, 0, 1)]
    rows = [{"id": task, "step": step, "reward": reward, "conversations": step} for task, step, reward in played]
    assert benchmark.accepted(rows) == [{"id": 4, "conversations": 0}, {"id": 7, "conversations": 1}]


def test_the_table_weighs_products_alike():
    def arm(*rewards):
        return {"steps": 5, "test": [{"id": task, "reward": reward} for task, reward in enumerate(rewards)]}

    lines = benchmark.table({1: {"SFT": arm(0, 0, 0, 1), "IPR": arm(1, 0, 0.5, 1)}}, [[0, 1, 2], [3]]).splitlines()
    assert lines[2:] == [
        "| SFT | 50.0 ± 50.0 | 50.0 ± 50.0 |  | +25.0 ± 25.0 | 5 |",
        "| IPR | 75.0 ± 25.0 | 75.0 ± 25.0 | +25.0 ± 25.0 |  | 5 |",
    ]


def test_the_arms_share_one_exploration(files, tmp_path, monkeypatch):
    explore, calls = exploration.explore, []
    monkeypatch.setattr(exploration, "explore", lambda *arguments: calls.append(1) or explore(*arguments))
    monkeypatch.setattr(benchmark, "accepted", lambda rows: read(tmp_path / "ipr/experts.json"))  # it solves none
    recipe = yaml.safe_load((ROOT / "examples/recipes/agent_webshop_small.yaml").read_text())
    recipe |= {"pretrain": str(ROOT / "examples/recipes/agent_shop"), "from_scratch": True, "max_rows": 2}
    recipe |= {"max_new_tokens": 2, "max_length": None, "report": False, "check_memory": False}
    arms = benchmark.measure(recipe | {"env_args": files | {"test": 2, "validation": 2}}, tmp_path)
    pairs = read(tmp_path / "ipr/round-1/pairs.json")
    assert calls == [1] and [len(arm["test"]) for arm in arms.values()] == [2] * 4
    assert read(tmp_path / "outcome/round-1/pairs.json") == [pair for pair in pairs if pair["step"] == 0] != []
    assert arms["IPR"]["trained_pairs"] == len(pairs) > arms["Outcome pairs alone"]["trained_pairs"]
