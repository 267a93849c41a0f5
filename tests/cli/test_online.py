import json
from dataclasses import fields
from unittest import mock

import pytest
import yaml

from coach.cli.flags import parse_settings
from coach.cli.main import main, settings_of
from coach.models import Actor
from coach.trainers import GRPOConfig, PPOConfig, TRPAConfig
from tests import toy
from tests.launch import ROOT
from tests.runs.fault_cases import flags, write_inputs


@pytest.fixture
def coach(tmp_path):
    """Runs a command, and gives its metrics. A flag of None is left out."""
    write_inputs(tmp_path)

    def run(command, **changes):
        usual = {"strategy": "naive", "max_steps": 2, "batch_size": 2, "num_samples": 2, "mini_batch_size": 4}
        given = flags(tmp_path, **usual | changes)
        pairs = zip(given[::2], given[1::2], strict=True)
        main([command, *(part for pair in pairs if pair[1] != "None" for part in pair)])
        return toy.logged(tmp_path / "run")

    return run


@pytest.mark.parametrize(("command", "config"), [("ppo", PPOConfig), ("grpo", GRPOConfig), ("trpa", TRPAConfig)])
def test_a_command_has_the_defaults_of_the_library(command, config):
    kind = settings_of(command)[0]
    settings = parse_settings(kind, ["--pretrain=a", "--data=b"], prog="", description="")
    assert config(**{field.name: getattr(settings, field.name) for field in fields(config)}) == config()


@pytest.mark.parametrize("command", ["grpo", "trpa"])
def test_a_runs_config_runs_it_again(tmp_path, coach, command):
    (tmp_path / "own.py").write_text("def first(completion_ids): return [ids[0] for ids in completion_ids]")
    first = coach(command, reward="{}/own.py:first", lora_rank=2, lr=1e-2, eval_ratio=0.5)
    main([command, "--config", str(tmp_path / "run" / "config.yaml"), "--output", str(tmp_path / "again")])
    assert toy.logged(tmp_path / "again") == first
    assert first[-1]["kl"] != 0


@pytest.mark.parametrize("command", ["ppo", "grpo"])
def test_with_a_kl_coefficient_of_0_no_reference_is_loaded(coach, command):
    with mock.patch.object(Actor, "from_pretrained", wraps=Actor.from_pretrained) as load:
        assert "kl" not in coach(command, kl_coef=0)[0]
    assert load.call_count == 1


def test_the_data_source_picks_the_rule_and_is_reported_apart(tmp_path, coach):
    truths = {"openai/gsm8k": "7", "kk_logic": {"solution_text_format": "(1) Ada is a knight"}}
    for number, (source, truth) in enumerate(truths.items()):
        row = {"prompt": f"the film {number}", "data_source": source, "reward_model": {"ground_truth": truth}}
        (tmp_path / "rows").mkdir(exist_ok=True)
        (tmp_path / "rows" / f"{number}.jsonl").write_text(json.dumps(row))
        (tmp_path / "others").mkdir(exist_ok=True)
        (tmp_path / "others" / f"{number}.jsonl").write_text(json.dumps(row | {"prompt": f"bad {number}"}))
    last = coach("grpo", reward=None, data="{}/rows", eval_data="{}/others", eval_samples=3, entropy_coef=0.01)[-1]
    assert yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["reward"] == ["kk", "gsm8k"]
    samples = [row for row in toy.logged(tmp_path / "run", "samples.jsonl") if row["step"] == 2]
    for source in truths:
        rewards = [row["reward"] for row in samples if row["data_source"] == source]
        assert len(rewards) == 3
        assert last[f"eval_source/{source}/reward"] == pytest.approx(sum(rewards) / 3)
    assert (last["eval_source/kk_logic/reward"], last["eval_source/kk_logic/accuracy"]) == (-3, 0)


def test_a_greedy_evaluation_takes_the_likeliest_tokens(tmp_path, coach, capsys):
    (tmp_path / "others.txt").write_text("the story")
    coach("grpo", eval_data="{}/others.txt", eval_greedy=True)
    sample = toy.logged(tmp_path / "run", "samples.jsonl")[0]
    capsys.readouterr()
    limit = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())["max_new_tokens"]
    arguments = [f"--pretrain={tmp_path}/model", f"--prompt={sample['prompt']}", f"--max_new_tokens={limit}"]
    main(["generate", *arguments, "--temperature=0"])
    assert sample["response"].strip() in capsys.readouterr().out


def test_the_critic_has_its_own_rate_decay_and_checkpointing(tmp_path, coach):
    own = {"critic_lr": 0.5, "critic_weight_decay": 0.25, "critic_gradient_checkpointing": True}
    with mock.patch("coach.trainers.trainer.Trainer.fit", autospec=True) as fit, pytest.raises(FileNotFoundError):
        coach("ppo", lr=0.1, **own)
    trainer = fit.call_args.args[0]
    groups = {role: optimizer.param_groups[0] for role, optimizer in trainer.optimizers.items()}
    assert [(group["lr"], group["weight_decay"]) for group in groups.values()] == [(0.1, 0), (0.5, 0.25)]
    layers = [model.model.base_model.h[0] for model in (trainer.models["actor"], trainer.models["critic"])]
    assert ["forward" in vars(layer) for layer in layers] == [False, True]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward": None}, "give --reward"),
        ({"data": None}, "give prompts with --data, or an environment"),
        ({"kl_coef": 0, "reference": "{}/model"}, "reference has no effect with a kl_coef of 0"),
        ({"env": "shop"}, "data has no effect with the environment shop, which has its own"),
        ({"stop_strings": '["a"]'}, "takes its values one after the other"),
        ({"advantage": "{}/none.py:f"}, "there is no file"),
    ],
)
def test_mistakes_are_named(coach, changes, message):
    with pytest.raises(SystemExit, match=message):
        coach("grpo", **changes)


@pytest.mark.parametrize(
    "recipe", sorted((ROOT / "examples" / "recipes").glob("*ppo*.yaml")), ids=lambda path: path.name
)
def test_the_ppo_recipes_are_valid(recipe):
    kind = settings_of("ppo")[0]
    settings = parse_settings(kind, [f"--config={recipe}"], prog="", description="")
    assert settings.kl_coef == yaml.safe_load(recipe.read_text())["kl_coef"]
