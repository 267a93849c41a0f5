import re

import yaml
from huggingface_hub import ModelCard

from coach.runs.exports import Card
from coach.trainers import export_model
from tests import toy
from tests.agents import lock
from tests.cli.test_offline import coach, jsonl
from tests.runs.test_format1 import FIXTURE
from tests.trainers.test_offline import ROWS


def card_in(folder):
    """The header as the hub reads it, the text, and the settings."""
    card = ModelCard.load(folder / "README.md")
    return card.data.to_dict(), card.text, yaml.safe_load(re.search(r"````yaml\n(.*)````", card.text, re.S)[1])


def test_each_export_of_a_run_carries_its_settings(gpt2_folder, tmp_path):
    flags = {"pretrain": gpt2_folder, "data": jsonl(tmp_path / "a.jsonl", ROWS), "output": tmp_path / "run"}
    flags |= {
        "callback": "SaveCheckpoint",
        "callback_args": f"{{SaveCheckpoint: {{path: {tmp_path}/secret, interval: 1}}}}",
    }
    coach("sft", lr=0.02, max_steps=2, batch_size=3, lora_rank=2, report="false", **flags)
    header, text, settings = model = card_in(tmp_path / "run/model")
    assert header == {"library_name": "transformers", "tags": ["generated_from_coach"]}, "a folder is no base_model"
    assert "Trained with coach's `SFTTrainer`. These are the weights of step 2." in text
    assert (settings["lr"], settings["batch_size"], settings["lora_rank"], settings["precision"]) == (
        0.02,
        3,
        2,
        "fp32",
    )
    assert (settings["pretrain"], settings["data"], "secret" in text) == ("<private>", ["<private>"], False)
    assert card_in(tmp_path / "run/adapter") == (header | {"library_name": "peft"}, text, settings)
    for name, source in {"merged": "run/adapter", "latest": "run", "first": "secret/step-1"}.items():
        export_model(tmp_path / source, tmp_path / name)
    assert card_in(tmp_path / "merged") == card_in(tmp_path / "latest") == model
    assert card_in(tmp_path / "first")[1] == text.replace("step 2", "step 1")


def test_a_scripts_card_has_the_optimizers_settings_and_spares_a_users_readme(tmp_path):
    trainer, fit = toy.toy_run("sft", toy.strategy_named("naive"), max_steps=1, lr=0.5)
    fit()
    trainer.save_model(tmp_path)
    assert (card_in(tmp_path)[2]["lr"], card_in(tmp_path)[2]["weight_decay"]) == (0.5, 0.01)
    (tmp_path / "README.md").write_text("mine")
    trainer.save_model(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_a_hub_name_is_the_base_model_unless_it_gave_no_weights(tmp_path):
    for scratch, base in ((False, "someone/model"), (True, None)):
        Card.of({"pretrain": "someone/model", "from_scratch": scratch}, {"trainer": "T"}, "").write(tmp_path, "step 1")
        assert card_in(tmp_path)[0].get("base_model") == base


def test_a_checkpoint_of_format_1_gives_what_it_knows(tmp_path):
    export_model(FIXTURE / "run", tmp_path / "critic", role="critic")
    _, text, settings = card_in(tmp_path / "critic")
    assert ("the weights of the critic at step 2" in text, settings["kl_horizon"]) == (True, 8)


def test_a_pipelines_model_has_the_pipelines_settings(tmp_path):
    lock.run(lock.base_model(tmp_path / "base"), tmp_path / "run", rounds=0, sft_epochs=1, report=False)
    _, text, settings = card_in(tmp_path / "run/model")
    assert ("`IPRPipeline`. These are the weights of round 0." in text, settings["sft_lr"]) == (True, 0.04)
