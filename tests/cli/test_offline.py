"""`coach sft`, `coach rm` and `coach dpo`, and the helpers of the other commands' tests."""

import json
import math

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from coach.cli.main import main
from coach.models import Actor
from coach.trainers import DPOTrainer, SFTTrainer
from tests.tiny import tiny_folder, tiny_tokenizer
from tests.trainers.test_offline import PAIRS, ROWS, trained
from tests.trainers.test_reward import TEMPLATE

CHAT_PAIRS = [pair | {"prompt": [{"role": "user", "content": pair["prompt"]}]} for pair in PAIRS]


def coach(command, **flags):
    """Run a command, in fp32 if it computes. A flag whose value is True stands alone."""
    flags = flags if command == "export" else {"precision": "fp32"} | flags
    main([command, *(f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items())])


def refused(message, command, **flags):
    with pytest.raises(SystemExit, match=f"coach: error: .*{message}"):
        coach(command, **flags)


def jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def column(run, name):
    return [json.loads(line).get(name) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_sft_is_the_library_and_the_same_command_goes_on(gpt2_folder, tmp_path, capsys):
    flags = {"pretrain": gpt2_folder, "data": jsonl(tmp_path / "a.jsonl", ROWS), "output": tmp_path / "run"}
    for epochs in (1, 2, 2):
        coach("sft", lr=1e-3, batch_size=4, epochs=epochs, **flags)
    assert "is finished, at step 6" in capsys.readouterr().err
    _, log = trained(SFTTrainer, ROWS, family="gpt2", epochs=2)
    assert column(tmp_path / "run", "loss") == pytest.approx(log.column("loss"), abs=1e-6)
    refused("differ in .*batch_size: 4 and 2", "sft", lr=1e-3, batch_size=2, **flags)


def test_a_model_trained_on_chats_carries_its_template_and_stop_token(gpt2_folder, tmp_path):
    data, template = jsonl(tmp_path / "a.jsonl", CHAT_PAIRS), tmp_path / "t.jinja"
    template.write_text(TEMPLATE)
    coach("sft", pretrain=gpt2_folder, data=data, output=tmp_path / "run", chat_template=template, system_prompt="Hi")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "run/model")
    text = tokenizer.apply_chat_template(CHAT_PAIRS[0]["prompt"], tokenize=False, add_generation_prompt=True)
    assert text == "[system]Hi<unused>[user]0 the film<unused>[assistant]"
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "run/model").generation_config.eos_token_id == [0, 1]


@pytest.mark.parametrize("lora", [{}, {"lora_rank": 2}])
def test_dpo_starts_from_its_own_reference(lora, gpt2_folder, tmp_path):
    coach("dpo", pretrain=gpt2_folder, data=jsonl(tmp_path / "a.jsonl", PAIRS), output=tmp_path / "run", **lora)
    assert column(tmp_path / "run", "loss") == pytest.approx([math.log(2)], abs=1e-6)
    assert column(tmp_path / "run", "lr") == [5e-5 if lora else 5e-6]
    assert (tmp_path / "run/adapter").exists() == bool(lora)


def test_dpo_with_a_reference_is_the_library(gpt2_folder, tmp_path):
    reference = tiny_folder(tmp_path / "reference", seed=1)
    settings = {"beta": 0.3, "label_smoothing": 0.1, "sft_coef": 0.2, "cache_reference": True, "batch_size": 4}
    data = jsonl(tmp_path / "a.jsonl", PAIRS)
    coach("dpo", pretrain=gpt2_folder, reference=reference, data=data, output=tmp_path / "run", lr=1e-3, **settings)
    _, log = trained(DPOTrainer, family="gpt2", reference=Actor.from_pretrained(reference), **settings)
    assert column(tmp_path / "run", "loss") == pytest.approx(log.column("loss"), abs=1e-5)


def test_a_reference_with_other_tokens_is_refused(gpt2_folder, tmp_path):
    reference = tiny_folder(tmp_path / "reference")
    tiny_tokenizer().train_new_from_iterator(["quite other words"], 300).save_pretrained(reference)
    flags = {"data": jsonl(tmp_path / "a.jsonl", PAIRS), "output": tmp_path / "run"}
    refused("another vocabulary", "dpo", pretrain=gpt2_folder, reference=reference, **flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("folder", ["model", "adapter"])
def test_ppo_takes_a_reward_model_as_reward_and_critic(folder, gpt2_folder, tmp_path, capsys):
    data, template = jsonl(tmp_path / "a.jsonl", CHAT_PAIRS[:4]), tmp_path / "t.jinja"
    template.write_text(TEMPLATE)
    flags = {"pretrain": gpt2_folder, "data": data, "chat_template": template}
    coach("rm", output=tmp_path / "rm", lora_rank=2, lr=1e-2, max_steps=4, **flags)
    assert column(tmp_path / "rm", "accuracy")[-1] == 1
    flags |= {"reward": tmp_path / "rm" / folder, "max_new_tokens": 3}
    own = {"data": jsonl(tmp_path / "b.jsonl", CHAT_PAIRS[4:8]), "eval_data": data, "critic": flags["reward"]}
    coach("ppo", output=tmp_path / "ppo", max_steps=1, batch_size=4, **flags | own)
    capsys.readouterr()
    coach("eval", **flags | {"reward": tmp_path / "rm/model"})
    at_start = json.loads((tmp_path / "ppo/evaluations.jsonl").read_text().splitlines()[0])
    assert at_start["eval_reward"] == pytest.approx(json.loads(capsys.readouterr().out)["reward"], abs=1e-5)
    assert abs(at_start["eval_reward"]) > 0.01


def test_bad_data_is_refused_before_a_model_is_loaded(gpt2_folder, tmp_path, monkeypatch):
    monkeypatch.delattr(AutoModelForCausalLM.__base__, "from_pretrained")
    for command in ("rm", "dpo"):
        refused("a.jsonl, row 1: a pair needs", command, pretrain=gpt2_folder, data=jsonl(tmp_path / "a.jsonl", ROWS))
