"""An export keeps what training did not change, and behaves in other libraries as it does in coach."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from coach import CoachError
from coach.data import Encoder
from coach.models import Actor, RewardModel, load_tokenizer, tokenizer_files
from coach.rewards import load_reward
from coach.strategies import NaiveStrategy, model_files
from tests.cli.test_offline import coach, jsonl, refused
from tests.data.published import NAMES, calls, published
from tests.models.reference import plain_log_probs, some_groups
from tests.models.test_made_elsewhere import edit_json, edit_tensors
from tests.tiny import VOCAB, tiny_folder, tiny_model, tiny_tokenizer

OLDER = Path(sys.prefix) / "transformers-4.57"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
PROMPT = [{"role": "user", "content": "My tent is torn."}]
REPLIES = [[{"role": "assistant", "content": text}] for text in ("We will replace it.", "Too bad.")]
PAIR = {"prompt": PROMPT, "chosen": REPLIES[0], "rejected": REPLIES[1]}
EXTRA = {
    "mtp.fc.weight": torch.arange(64.0).view(2, 32).bfloat16(),
    "mtp.layers.0.mlp.up_proj.weight": torch.ones(48, 32),
}


def hub_folder(folder, family="llama"):
    """A model as transformers 4 wrote it. As in SmolLM2, one token ends a turn, ends a text, and pads."""
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    tiny_model(family, vocab_size=VOCAB + 2, eos_token_id=end, pad_token_id=end).bfloat16().save_pretrained(folder)
    older = {"rope_parameters": None, "rope_theta": 1e6, "dtype": None, "torch_dtype": "bfloat16"}
    edit_json(folder / "config.json", **older, transformers_version="4.46.0", _name_or_path=str(folder))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    special = {"eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "additional_special_tokens": ["<|im_start|>"]}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": CHATML, "name_or_path": str(folder)}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | special))
    (folder / "special_tokens_map.json").write_text(json.dumps(special))
    # transformers loads a temperature without do_sample, and refuses to save it.
    generation = {"eos_token_id": end, "repetition_penalty": 1.05, "temperature": 0.7}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    (folder / "tokenizer.model").write_bytes(b"for other tools")
    (folder / "LICENSE").write_text("Apache")
    (folder / "notes.py").write_text("private")
    return folder


def read(folder, name):
    return json.loads((folder / name).read_text())


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Full and LoRA runs, a reward model, and `coach export` of each, from a base with more than transformers reads."""
    root = tmp_path_factory.mktemp("marked-place")
    base = hub_folder(root / "base")
    edit_tensors(base, EXTRA)
    edit_json(base / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.Own"})
    (base / "modeling_own.py").write_text("from .helpers import Own\n")
    (base / "helpers.py").write_text("raise RuntimeError('this must not run')\n")
    flags = {"pretrain": base, "data": jsonl(root / "a.jsonl", [PAIR]), "lr": 1e-2, "report": False}
    coach("sft", output=root / "full", **flags)
    coach("sft", output=root / "lora", lora_rank=2, **flags)
    coach("rm", output=root / "rm", lora_rank=2, max_steps=10, **flags)
    for name, source in {"of-full": "full", "of-lora": "lora", "of-adapter": "lora/adapter", "of-rm": "rm"}.items():
        coach("export", pretrain=root / source, output=root / name)
    return root


POLICIES = ["full/model", "lora/model", "of-full", "of-lora", "of-adapter"]


@pytest.mark.parametrize("name", POLICIES)
def test_what_training_did_not_change_is_carried_over(runs, name):
    base, folder = runs / "base", runs / name
    for file in ("tokenizer.model", "tokenizer.json", "modeling_own.py", "helpers.py", "LICENSE"):
        assert (folder / file).read_bytes() == (base / file).read_bytes()
    assert not (folder / "notes.py").exists()
    for file, changed in (
        ("config.json", "torch_dtype"),
        ("tokenizer_config.json", ""),
        ("generation_config.json", ""),
    ):
        kept = {key: value for key, value in read(base, file).items() if key != changed and "name_or_path" not in key}
        assert read(folder, file).items() >= kept.items()
    assert read(folder, "config.json")["torch_dtype"] == "float32"
    tensors = load_file(folder / "model.safetensors")
    torch.testing.assert_close({key: tensors[key] for key in EXTRA}, EXTRA, atol=0, rtol=0)


def test_a_tokenizer_that_only_the_models_config_names_opens_beside_an_adapter(tmp_path):
    (Path(base := tiny_folder(tmp_path / "base")) / "tokenizer_config.json").write_text("{}")  # as GPT-2's is
    tokenizer = load_tokenizer(base)
    NaiveStrategy().save_adapter(Actor.from_pretrained(base, lora_rank=2), tmp_path / "adapter", tokenizer=tokenizer)
    again = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert (type(again), again.eos_token, again("the film")) == (
        type(tokenizer),
        "<|endoftext|>",
        tokenizer("the film"),
    )


def test_no_export_names_a_local_path(runs):
    for name in (*POLICIES, "lora/adapter", "rm/model", "rm/adapter", "of-rm"):
        assert not [
            file for file in (runs / name).iterdir() if b"marked-place" in file.read_bytes() and file.suffix != ".md"
        ]


def test_a_model_in_several_files_has_the_unused_tensors_too(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(model_files, "FILE_BYTES", 1)
    coach("export", pretrain=runs / "lora", output=tmp_path, export_dtype="bf16")
    assert read(tmp_path, "model.safetensors.index.json")["weight_map"].keys() >= EXTRA.keys()
    found, exact = (AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path, runs / "lora/model"))
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(found.state_dict(), exact.bfloat16().state_dict(), atol=0, rtol=0)


def test_weights_that_fp16_cannot_hold_are_refused(tmp_path):
    actor = Actor(tiny_model("gpt2"))
    actor.model.transformer.ln_f.bias.data[0] = 1e5
    with pytest.raises(CoachError, match=r"ln_f.bias has values that are too large for fp16"):
        NaiveStrategy().save_model(actor, tmp_path, dtype="fp16")
    assert not list(tmp_path.iterdir())


def test_a_run_can_write_its_adapter_alone(runs, tmp_path):
    flags = {"pretrain": runs / "base", "data": runs / "a.jsonl", "lr": 1e-2, "adapter_only": True}
    coach("sft", output=tmp_path / "run", lora_rank=2, export_dtype="bf16", **flags)
    assert not (tmp_path / "run/model").exists()
    found, exact = (load_file(run / "adapter/adapter_model.safetensors") for run in (tmp_path / "run", runs / "lora"))
    torch.testing.assert_close(found, {name: exact[name].bfloat16() for name in exact}, atol=0, rtol=0)
    refused("adapter_only has no effect without LoRA", "sft", output=tmp_path / "full", **flags)


def classifier_scores(model, tokenizer, conversations):
    """One at a time, and padded."""
    alone = [model(**tokenizer.apply_chat_template(one, return_tensors="pt")).logits.item() for one in conversations]
    padded = model(**tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")).logits
    assert padded[:, 0].tolist() == pytest.approx(alone, abs=1e-4)
    return alone


@pytest.mark.parametrize("name", ["rm/model", "of-rm", "rm/adapter"])
def test_a_reward_model_scores_the_same_in_transformers(runs, name):
    folder, conversations = runs / name, [PROMPT + reply for reply in REPLIES]
    expected = RewardModel.from_pretrained(folder)(
        [Encoder(load_tokenizer(runs / "base")).group(PROMPT, REPLIES)]
    ).tolist()
    assert expected[0] - expected[1] > 1
    assert load_reward(folder)([PROMPT] * 2, REPLIES) == pytest.approx(expected, abs=1e-5)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if name == "rm/adapter":
        options = {"num_labels": 1, "pad_token_id": tokenizer.pad_token_id, "dtype": torch.float32}
        model = AutoModelForSequenceClassification.from_pretrained(runs / "base", **options)
        model = peft.PeftModel.from_pretrained(model, folder)
    else:
        model = AutoModelForSequenceClassification.from_pretrained(folder)
        texts = tokenizer.apply_chat_template(conversations, tokenize=False)
        results = pipeline("text-classification", str(folder))(texts, batch_size=2)
        assert [result["score"] for result in results] == pytest.approx(expected, abs=1e-4)
    assert classifier_scores(model, tokenizer, conversations) == pytest.approx(expected, abs=1e-4)


def test_a_reward_model_for_plain_text_scores_the_same_in_the_pipeline(tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template, model = None, RewardModel(tiny_model("gpt2"), torch.nn.Linear(32, 1, bias=False))
    NaiveStrategy().save_model(model, tmp_path, tokenizer=tokenizer)
    expected = model([Encoder(tokenizer).group("the film", [" was good", "s"])]).tolist()
    assert load_reward(tmp_path)(["the film"] * 2, [" was good", "s"]) == pytest.approx(expected, abs=1e-5)
    results = pipeline("text-classification", str(tmp_path))(["the film was good", "the films"], batch_size=2)
    assert [result["score"] for result in results] == pytest.approx(expected, abs=1e-4)


USUAL = ["qwen3", "llama3", "gemma", "glm4moe", "deepseek_r1_distill", "gptoss", "phi3"]
# These read a message only as a list of parts.
WITH_PARTS = ("idefics", "llava", "smolvlm")


@pytest.mark.parametrize(
    "name",
    USUAL + [pytest.param(n, marks=pytest.mark.slow) for n in NAMES if n not in USUAL and not n.startswith(WITH_PARTS)],
)
def test_a_reward_models_template_ends_where_its_score_is_read(name):
    encoder = Encoder(published(name))
    exported = tokenizer_files.for_reward_export(encoder.export_tokenizer())
    cases = [(PROMPT, REPLIES[0]), ([*PROMPT, *REPLIES[1], *PROMPT], REPLIES[0])]
    for prompt, reply in cases + [(PROMPT, [calls("Hull")])] * (name in ("qwen3", "glm4moe", "gptoss")):
        group = encoder.group(prompt, [reply])
        ids = exported.apply_chat_template(prompt + reply)["input_ids"]
        assert tuple(ids) == group.prefix + group.continuations[-1].ids and ids[-1] != exported.pad_token_id
        opened = exported.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        assert tuple(opened) == encoder.prompt(prompt)
    tokenizer_files.undo_reward_export(exported)
    assert Encoder(exported).group(prompt, [reply]) == group


def test_a_changed_base_is_refused_and_a_moved_one_can_be_named(tmp_path, monkeypatch):
    base, run = Path(tiny_folder(tmp_path / "base", "llama")), tmp_path / "run"
    coach(
        "sft", pretrain=base, data=jsonl(tmp_path / "a.jsonl", [PAIR]), output=run, lora_rank=2, lr=1e-2, report=False
    )
    expected = plain_log_probs(AutoModelForCausalLM.from_pretrained(run / "model"), some_groups())
    copy, moved = shutil.copytree(run / "adapter", tmp_path / "copy"), shutil.copytree(base, tmp_path / "moved")
    torch.testing.assert_close(Actor.from_pretrained(copy)(some_groups()), expected)  # by the note in the cache
    monkeypatch.setenv("COACH_CACHE", str(tmp_path / "another machine's"))
    torch.testing.assert_close(Actor.from_pretrained(run / "adapter")(some_groups()), expected)  # by the checkpoint
    refused("name it with --base", "export", pretrain=copy, output=tmp_path / "no")

    edit_json(base / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 5.0})
    for source in (run, run / "adapter"):
        refused("differs in rope_theta", "export", pretrain=source, output=tmp_path / "no")
    head = load_file(base / "model.safetensors")["lm_head.weight"].clone()
    head[17, 5] += 1e-6
    edit_tensors(base, {"lm_head.weight": head})
    for source in (run, run / "adapter"):
        refused("differs in its weights", "export", pretrain=source, output=tmp_path / "no")
    refused("has other weights than those", "generate", pretrain=run / "adapter", prompt="the")
    assert not (tmp_path / "no").exists()
    coach("export", pretrain=run, output=tmp_path / "anyway", accept_changes=True)
    assert "differs from that of training in its weights, rope_theta" in (tmp_path / "anyway/README.md").read_text()

    shutil.rmtree(base)
    refused("is no longer in .*base: name it with --base", "export", pretrain=run, output=tmp_path / "no")
    for number, source in enumerate((run, copy)):
        coach("export", pretrain=source, base=moved, output=tmp_path / str(number))
        found = plain_log_probs(AutoModelForCausalLM.from_pretrained(tmp_path / str(number)), some_groups())
        torch.testing.assert_close(found, expected)
    coach("generate", pretrain=copy, base=moved, prompt="the", max_new_tokens=1)
    refused("base has no effect", "generate", pretrain=moved, base=moved, prompt="the")


_IN_THE_OLDER_RELEASE = """
import json, sys, torch, transformers
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer
assert transformers.__version__.startswith("4.57"), transformers.__version__
conversation, results = json.loads(sys.argv[1]), []
for folder in sys.argv[2:]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.apply_chat_template(conversation, return_dict=True)["input_ids"]
    scores = "Classification" in open(folder + "/config.json").read()
    model = (AutoModelForSequenceClassification if scores else AutoModelForCausalLM).from_pretrained(folder)
    results.append([ids, tokenizer("the  film <eos>")["input_ids"], model(torch.tensor([ids])).logits[0].tolist()])
print(json.dumps(results))
"""


@pytest.mark.slow
def test_exports_give_the_same_ids_and_logits_in_transformers_4_57(runs, tmp_path):
    assert OLDER.is_dir(), "run `make .venv/transformers-4.57`"
    # One more from a base that transformers 5 wrote, with a tokenizer that the program changed.
    yarn = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e6}
    tokenizer = load_tokenizer(
        newer := tiny_folder(tmp_path / "base", "qwen3", rope_parameters=yarn, vocab_size=VOCAB + 2)
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.chat_template = CHATML
    NaiveStrategy().save_model(Actor.from_pretrained(newer), tmp_path / "model", tokenizer=tokenizer)

    folders, conversation = (
        [*(runs / name for name in (*POLICIES, "rm/model")), tmp_path / "model"],
        PROMPT + REPLIES[0],
    )
    command = [sys.executable, "-c", _IN_THE_OLDER_RELEASE, json.dumps(conversation), *folders]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(OLDER)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for folder, (ids, plain, logits) in zip(folders, json.loads(done.stdout), strict=True):
        tokenizer = load_tokenizer(folder)
        group = Encoder(tokenizer).group(PROMPT, REPLIES[:1])
        assert plain == tokenizer("the  film <eos>")["input_ids"]
        if folder.parent.name == "rm":
            assert tuple(ids) == group.prefix + group.continuations[0].ids
            expected = RewardModel.from_pretrained(folder)([group])
        else:
            assert tuple(ids[:-1]) == group.prefix + group.continuations[0].ids
            expected = Actor.from_pretrained(folder).model(torch.tensor([ids])).logits[0]
        torch.testing.assert_close(torch.tensor(logits), expected, atol=1e-5, rtol=0)
