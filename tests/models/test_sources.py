"""Revisions on the hub, and models that bring code of their own."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants
from transformers import AutoModelForCausalLM, dynamic_module_utils

from coach import CoachError
from coach.cli.main import main
from coach.models import Actor, LlamaActor, RewardModel, load_tokenizer
from tests.cli.test_offline import coach, jsonl, refused
from tests.models.reference import plain_log_probs, some_groups
from tests.models.test_made_elsewhere import edit_json
from tests.tiny import tiny_folder, tiny_model
from tests.trainers.test_offline import PAIRS

GROUPS = some_groups()
MAIN, TAGGED = "a" * 40, "b" * 40
CODE = """
from transformers import LlamaConfig, LlamaForCausalLM, LlamaModel

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaModel):
    config_class = OwnConfig

    def forward(self, *args, **kwargs):
        output = super().forward(*args, **kwargs)
        output.last_hidden_state = 2 * output.last_hidden_state
        return output

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model = OwnModel(config)
        self.post_init()
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The cache of a machine that has downloaded two revisions of org/model, and is offline."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "hub/models--org--model"
    (repository / "refs").mkdir(parents=True)
    for seed, (ref, commit) in enumerate({"main": MAIN, "v1": TAGGED}.items()):
        (repository / "refs" / ref).write_text(commit)
        folder = tiny_folder(repository / "snapshots" / commit, "llama", seed)
        edit_json(f"{folder}/tokenizer_config.json", model_max_length=100 + seed)
    return repository


def test_a_revision_is_followed_and_pinned(hub, tmp_path):
    expected = plain_log_probs(tiny_model("llama", seed=1), GROUPS)
    for actor in (Actor.from_pretrained("org/model", revision="v1"), LlamaActor("org/model@v1")):
        torch.testing.assert_close(actor(GROUPS), expected)
    assert [load_tokenizer("org/model", revision=one).model_max_length for one in (None, "v1")] == [100, 101]

    run, data = tmp_path / "run", jsonl(tmp_path / "a.jsonl", PAIRS[:2])
    coach("sft", pretrain="org/model", revision="v1", data=data, output=run, lora_rank=2, lr=1e-30, report=False)
    config = json.loads((run / "adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/model", TAGGED)
    (hub / "refs/v1").write_text(MAIN)
    coach("export", pretrain=run, output=tmp_path / "merged")
    for folder in (run / "adapter", run / "model", tmp_path / "merged"):
        torch.testing.assert_close(Actor.from_pretrained(folder)(GROUPS), expected)
        assert load_tokenizer(folder).model_max_length == 101
    for command in ("data", "eval", "generate", "dpo"):
        with pytest.raises(SystemExit, match="cannot load the model"):
            main([command, "--pretrain=org/model", "--revision=v9", f"--data={data}"])
    refused("revision has no effect on the folder", "generate", pretrain=run / "model", revision="v1", prompt="a")


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda _: pytest.fail("transformers asked"))
    base, data = tiny_folder(tmp_path / "base", "llama"), jsonl(tmp_path / "a.jsonl", PAIRS[:2])
    (tmp_path / "base/modeling_own.py").write_text(CODE)
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_json(f"{base}/config.json", model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    for command in ("sft", "data", "eval", "generate"):
        with pytest.raises(SystemExit, match="pass --trust_remote_code"):
            main([command, f"--pretrain={base}", f"--data={data}"])
    with pytest.raises(CoachError, match="needs Python code of its own"):
        Actor.from_pretrained(base)
    assert not list(tmp_path.glob("modules/**/modeling_own.py"))

    flags = {"pretrain": base, "data": data, "trust_remote_code": True, "lr": 1e-30, "report": False}
    coach("sft", output=tmp_path / "sft", **flags)
    coach("rm", output=tmp_path / "rm", **flags)
    shutil.rmtree(base)
    coach("export", pretrain=tmp_path / "sft", output=tmp_path / "export", trust_remote_code=True)
    expected = plain_log_probs(tiny_model("llama"), GROUPS, temperature=0.5)
    for folder in (tmp_path / "sft/model", tmp_path / "export"):
        theirs = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
        for found in (plain_log_probs(theirs, GROUPS), Actor.from_pretrained(folder, trust_remote_code=True)(GROUPS)):
            torch.testing.assert_close(found, expected)
    assert type(RewardModel.from_pretrained(tmp_path / "rm/model", trust_remote_code=True).model).__name__ == "OwnModel"
