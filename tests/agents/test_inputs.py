"""Tasks, expert data and settings."""

import json
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from coach.agents import IPRConfig
from coach.agents.config import AgentCommand
from coach.agents.inputs import Inputs
from coach.cli.flags import parse_settings
from coach.errors import CoachError
from coach.strategies.world import World
from tests.agents.lock import Lock, expert_row

RECIPES = Path(__file__).parents[2] / "examples" / "recipes"


def inputs(data=None, env=Lock, **settings):
    return Inputs.read(env, data, IPRConfig(pretrain="none", **settings), World.alone())


def experts(*args, **options):
    played = inputs(*args, **options).play_experts(World.alone())
    return [(one.task, "".join(action["content"] for action in one.actions), one.reward) for one in played]


def with_tasks(**splits):
    return type("Other", (Lock,), {"tasks": lambda self, split: splits.get(split, Lock().tasks(split))})


def test_a_file_gives_the_actions_and_the_environment_the_rest(tmp_path, caplog):
    rows = [expert_row(5, "bab"), expert_row(0, "ax") | {"id": "0"}, expert_row(1, "a")]
    rows[0]["conversations"][0]["value"] = "Other instructions"
    del rows[1]["conversations"][:2]
    (tmp_path / "expert.json").write_text(json.dumps(rows))
    assert experts(tmp_path / "expert.json") == [(5, "bab", 0.75), (0, "ax", 0.25), (1, "a", 0.0)]
    played = inputs(tmp_path / "expert.json").play_experts(World.alone())
    assert played[0].row()["conversations"] == expert_row(5, "bab")["conversations"]
    assert [one.ending for one in played] == ["done", "done", "turns"]
    assert experts(tmp_path / "expert.json", max_rows=1) == [(5, "bab", 0.75)]
    assert not caplog.text


def test_a_trajectory_of_another_task_is_refused():
    with pytest.raises(CoachError, match=r"data, row 2: the trajectory's task has 'aab' where .* task 6 has 'bba'"):
        experts([expert_row(0, "aaa"), expert_row(1, "aab") | {"id": 6}])


@pytest.mark.parametrize(
    ("text", "same"), [(" aab\r\n", True), ("Type it in.\n\naab", True), ("ab", False), ("aab a", False)]
)
def test_a_task_is_the_same_apart_from_spaces_and_instructions_before_it(text, same, caplog):
    row = expert_row(1, "aab")
    row["conversations"][:3] = [{"from": "human", "value": text}]
    with nullcontext() if same else pytest.raises(CoachError, match="answer another task"):
        assert experts([row]) == [(1, "aab", 0.75)]
    assert not caplog.text


def test_other_observations_are_reported(caplog):
    row = expert_row(6, "bba")
    row["conversations"][4]["value"] = "one"
    assert experts([expert_row(0, "aaa"), row]) == [(0, "aaa", 0.75), (6, "bba", 0.75)]
    assert "1 of 2 expert trajectories have other observations" in caplog.text
    assert "task 6" in caplog.text


def test_the_environments_expert_may_skip_tasks():
    odd = type("Odd", (Lock,), {"expert": lambda self, task: Lock().expert(task) if task % 2 else None})
    assert experts(env=odd, max_rows=2) == [(1, "aab", 0.75), (3, "abb", 0.75)]


def test_experts_come_in_any_form_that_a_trainer_takes(tmp_path):
    rows = [expert_row(5, "bab"), expert_row(1, "aab")]
    for number, row in enumerate(rows):
        (tmp_path / f"{number}.json").write_text(json.dumps(row))
    for data in (pd.DataFrame(rows), sorted(tmp_path.iterdir())):
        assert experts(data) == [(5, "bab", 0.75), (1, "aab", 0.75)]
    with pytest.raises(CoachError, match="pass one split"):
        inputs({"train": rows})
    with pytest.raises(CoachError, match="take no proportion"):
        inputs(f"{tmp_path}:0.5")


def test_tasks_may_be_numpy_numbers():
    assert json.dumps(inputs(env=with_tasks(train=np.arange(3))).tasks.train) == "[0, 1, 2]"


def test_game_file_comes_before_id():
    games = with_tasks(train=[0, "train/heat/game.tw-pddl", "train/cool/game.tw-pddl"])
    (found,) = inputs([expert_row(0, "a", game_file="data/json_2.1.1/train/cool/game.tw-pddl")], games).demonstrations
    assert found.task == "train/cool/game.tw-pddl"


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (expert_row(8, "aaa"), "data, row 2: 8 is a validation task"),
        (expert_row(16, "aaa"), "data, row 2: 16 is a test task"),
        (expert_row(99, "aaa"), "data, row 2: 99 is no task"),
        (expert_row(0, "aaa", id=None), "row 2: .* needs the id"),
        ({"id": 0}, "row 2: a trajectory is an object with an id and conversations"),
        ({"id": 0, "conversations": [{"from": "cat", "value": ""}]}, "row 2: .* role 'cat'"),
        (expert_row(3, ""), "task 3 has no action"),
    ],
)
def test_bad_expert_data_is_refused(row, message):
    with pytest.raises(CoachError, match=message):
        experts([expert_row(0, "aaa"), row])


def test_held_out_trajectories_can_be_left_out(caplog):
    assert experts([expert_row(8, "aaa"), expert_row(0, "aaa")], skip_held_out=True) == [(0, "aaa", 0.75)]
    assert "1 expert trajectories are of validation or test tasks" in caplog.text


def test_validation_tasks_from_the_train_tasks():
    env, rows = with_tasks(validation=[]), [expert_row(task, "aaa") for task in range(8)]
    tasks = inputs(env=env, eval_ratio=0.25).tasks
    assert (len(tasks.validation), sorted(tasks.train + tasks.validation)) == (2, list(range(8)))
    for data in (None, rows):
        assert [task for task, _, _ in experts(data, env, eval_ratio=0.25)] == tasks.train


def test_eval_tasks():
    tasks = inputs(eval_tasks=3).tasks
    assert len(set(tasks.validation) & set(range(8, 14))) == len(set(tasks.test) & set(range(16, 24))) == 3


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (with_tasks(test=[7, 20]), {}, "7 is in both train and test"),
        (with_tasks(validation=[]), {}, "no validation tasks.*eval_ratio"),
        (with_tasks(test=[]), {}, "no test tasks"),
        (Lock, {"eval_ratio": 0.5}, "validation tasks of its own"),
        (Lock, {"skip_held_out": True}, "no effect without data"),
        (
            type("Bare", (), {name: getattr(Lock, name) for name in ("tasks", "reset", "step", "close")}),
            {},
            "Bare has no `expert`",
        ),
        (type("Mute", (Lock,), {"expert": lambda self, task: None}), {}, "no expert trajectory"),
        (type("Broken", (Lock,), {"step": lambda self, message: 1 / 0}), {}, "task 0, .* ZeroDivisionError"),
        (type("Terse", (Lock,), {"expert": lambda self, task: "aaa"}), {}, "must give a list of texts"),
        (type("Partial", (Lock,), {"tasks": lambda self, split: {"train": [0]}[split]}), {}, "KeyError: 'validation'"),
    ],
)
def test_an_unfit_environment_is_refused(env, settings, message):
    with pytest.raises(CoachError, match=message):
        experts(env=env, **settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"sft_epochs": 0, "sft_lr": 1e-3},
        {"pairs": "outcome", "step_threshold": 0.5},
        {"winner": "expert", "length_rule": True},
        {"eval_steps": 5},
        {"temperature": 0},
        {"from_scratch": True, "lora_rank": 2},
        {"rounds": -1},
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings):
    with pytest.raises(CoachError):
        IPRConfig(pretrain="none", **settings)


@pytest.mark.parametrize(
    ("name", "env", "turns", "threshold"),
    [("webshop", "shop", 10, 0.01), ("intercode_sql", "sql", 10, 0.1), ("alfworld", "textworld", 20, 0.5)],
)
def test_the_papers_recipes_parse(name, env, turns, threshold):
    found = parse_settings(
        AgentCommand, ["--config", str(RECIPES / f"agent_{name}_paper.yaml")], prog="", description=""
    )
    assert (found.env, found.max_turns, found.step_threshold) == (env, turns, threshold)
    assert (found.rounds, found.num_samples, found.lr, found.sft_lr, found.ipr_loss) == (4, 5, 3e-6, 2e-5, "paper")
