import json
import sys

import pytest
import yaml
from transformers import AutoModelForCausalLM, AutoTokenizer

from coach import CoachError
from coach.cli.flags import parse_settings
from coach.cli.main import COMMANDS, main
from coach.trainers import PPOConfig
from tests import launch, toy
from tests.runs.fault_cases import flags, write_inputs


@pytest.fixture
def ppo(tmp_path):
    write_inputs(tmp_path)
    usual = {"strategy": "naive", "max_steps": 2, "batch_size": 2}
    return lambda *more, **changes: main(["ppo", *flags(tmp_path, **usual | changes), *more])


def test_flags_override_the_config_wherever_they_stand(tmp_path, ppo, capsys):
    (tmp_path / "c.yaml").write_text("kl_coef: 0.5\nmax_steps: 9\nlr: 1e-4\nstop_strings: [a, b]")
    with pytest.raises(SystemExit):
        ppo("--config", str(tmp_path / "c.yaml"), "--gradient_checkpointing", "--print_config")
    shown = yaml.safe_load(capsys.readouterr().out)
    names = ("kl_coef", "max_steps", "lr", "stop_strings", "gradient_checkpointing")
    assert [shown[name] for name in names] == [0.5, 2, 1e-4, ["a", "b"], True]


def test_a_config_is_read_as_it_was_saved_or_refused_with_the_cause(tmp_path):
    def parse(name, content):
        (tmp_path / name).write_bytes(content)
        return parse_settings(PPOConfig, [f"--config={tmp_path / name}"], prog="", description="")

    text = "Sei höflich \U0001f600"
    assert parse("c.json", json.dumps({"system_prompt": text}).encode()).system_prompt == text
    config = parse("c.yaml", f"system_prompt: {text}\r\nkl_coef: 1e-3\r\n".encode("utf-8-sig"))
    assert (config.system_prompt, config.kl_coef) == (text, 1e-3)
    for content, message in ((b"", "must map the names"), (b"kl_coef:", "kl_coef needs a value"), (b"a: [", "c.yaml")):
        with pytest.raises(CoachError, match=message):
            parse("c.yaml", content)


def test_a_runs_config_runs_it_again(tmp_path, ppo):
    ppo(lora_rank=2, lr=1e-2, critic_lr=0, ptx_data="{}/prompts.txt", eval_ratio=0.5)
    main(["ppo", "--config", str(tmp_path / "run" / "config.yaml"), "--output", str(tmp_path / "again")])
    assert toy.logged(tmp_path / "again") == toy.logged(tmp_path / "run")
    assert {"ptx_loss", "eval_reward"} <= toy.logged(tmp_path / "run")[-1].keys()
    assert {"adapter", "model", "tensorboard", "samples.jsonl"} <= {path.name for path in (tmp_path / "run").iterdir()}


def test_the_model_carries_its_template_and_stop_tokens(tmp_path, ppo):
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "hi"}]}\n')
    ppo(data="{}/chat.jsonl", system_prompt="Be brief.", stop_token_ids=7)
    model = tmp_path / "run" / "model"
    text = AutoTokenizer.from_pretrained(model).apply_chat_template([{"role": "user", "content": "hi"}], tokenize=False)
    assert "Be brief." in text
    assert AutoModelForCausalLM.from_pretrained(model).generation_config.eos_token_id == [0, 7]


def test_a_changed_flag_is_refused_by_its_name(ppo):
    ppo()
    with pytest.raises(SystemExit, match=r"kl_coef: 0\.03 and 0\.5"):
        ppo(kl_coef=0.5)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"reward_label": "good"}, "reward_label has no effect"),
        ({"ptx_coef": 2}, "ptx_coef has no effect"),
        ({"epochs": 2}, "max_steps and epochs are both given"),
        ({"reward": "{}/model"}, "has no head weights"),
        ({"output": "{}/model"}, "not a coach run"),
    ],
)
def test_mistakes_are_named(ppo, changes, message):
    with pytest.raises(SystemExit, match=message):
        ppo(**changes)


def test_help_needs_no_transformers():
    program = f"""
import contextlib, sys
from coach.cli.main import main
for name in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        main([name, "--help"])
print("transformers" in sys.modules)
"""
    status, output = launch.run([sys.executable, "-c", program])
    assert (status, output.split()[-1]) == (0, "False")
    assert all(f"--{flag}" in output for flag in ("kl_coef", "action_weight", "center_coef", "beta", "chat", "best"))
