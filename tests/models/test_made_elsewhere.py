"""Adapters, heads and checkpoints that other libraries wrote load as they mean, or are refused."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from coach import CoachError
from coach.models import Actor, Critic, RewardModel, loading
from coach.rewards import load_reward
from coach.strategies import NaiveStrategy
from tests.cli.test_offline import coach, jsonl
from tests.models.reference import plain_log_probs, plain_scores, some_groups
from tests.tiny import VOCAB, tiny_config, tiny_folder, tiny_model
from tests.trainers.test_offline import ROWS

GROUPS = some_groups()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def edit_json(path, **changes):
    """None removes an entry."""
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({key: content[key] for key in content if changes.get(key, 0) is not None}))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = Path(folder, "model.safetensors")
    tensors = {key: value.clone() for key, value in (load_file(path) | changes).items() if value is not None}
    save_file(tensors, path, {"format": "pt"})


def peft_adapter(folder, base, added=0, **options):
    """Gives PEFT's own model, as if it had trained."""
    model = AutoModelForCausalLM.from_pretrained(base)
    if added:
        model.resize_token_embeddings(VOCAB + added, mean_resizing=False)
    model = peft.get_peft_model(model, peft.LoraConfig(**{"r": 2, "target_modules": ["q_proj"]} | options))
    for parameter in (parameter for parameter in model.parameters() if parameter.requires_grad):
        parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder)
    return model.eval()


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {
        tied: tiny_folder(tmp_path_factory.mktemp("base"), "llama", tie_word_embeddings=tied) for tied in (False, True)
    }


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"], "added": 3},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"added": 3},
        {"added": 3, "modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": list(range(5, 200, 3))},
        {"trainable_token_indices": [7, VOCAB], "added": 1},
        {"init_lora_weights": "gaussian", "layers_to_transform": [1], "lora_dropout": 0.1},
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_results(tmp_path, bases, tied, options):
    expected = plain_log_probs(peft_adapter(tmp_path, bases[tied], **options), GROUPS)
    actor = Actor.from_pretrained(tmp_path)
    torch.testing.assert_close(actor(GROUPS), expected, atol=1e-5, rtol=0)
    assert loading.load_config(tmp_path).vocab_size == actor.vocab_size == VOCAB + options.get("added", 0)


def test_an_adapter_with_added_tokens_and_an_adapted_head_trains_on_and_is_exported(tmp_path, bases):
    options = {"added": 3, "target_modules": ["q_proj", "lm_head"]}
    expected = plain_log_probs(peft_adapter(tmp_path / "theirs", bases[True], **options), GROUPS)
    coach(
        "sft", pretrain=tmp_path / "theirs", data=jsonl(tmp_path / "a.jsonl", ROWS), output=tmp_path / "run", lr=1e-30
    )
    coach("export", pretrain=tmp_path / "run", output=tmp_path / "merged")
    for folder in ("run/model", "merged"):
        found = plain_log_probs(AutoModelForCausalLM.from_pretrained(tmp_path / folder), GROUPS)
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    torch.testing.assert_close(Actor.from_pretrained(tmp_path / "run/adapter")(GROUPS), expected, atol=1e-5, rtol=0)
    assert Critic.from_pretrained(tmp_path / "run/adapter").vocab_size == VOCAB + 3


def test_pissa_is_refused_with_advice_that_works(tmp_path, bases):
    expected = plain_log_probs(peft_adapter(tmp_path / "adapter", bases[False], init_lora_weights="pissa"), GROUPS)
    with pytest.raises(CoachError, match=r"init_lora_weights='pissa'.*merge_and_unload"):
        Actor.from_pretrained(tmp_path / "adapter")
    base = AutoModelForCausalLM.from_pretrained(bases[False])
    peft.PeftModel.from_pretrained(base, tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    torch.testing.assert_close(Actor.from_pretrained(tmp_path / "merged")(GROUPS), expected, atol=1e-4, rtol=0)


def test_only_known_options_of_an_adapter_are_accepted(tmp_path, bases):
    peft_adapter(tmp_path, bases[False])
    options = [("init_lora_weights", start) for start in ("olora", "loftq", "corda", "pissa_niter_4")]
    for option, value in [*options, ("alora_invocation_tokens", [3]), ("of_next_year", True)]:
        edit_json(tmp_path / "adapter_config.json", **{option: value})
        with pytest.raises(CoachError, match=f"it has {option}="):
            Actor.from_pretrained(tmp_path)
        edit_json(tmp_path / "adapter_config.json", **{option: False})


@pytest.mark.parametrize(
    ("architecture", "head", "file"),
    [
        ("LlamaForSequenceClassification", "score", None),
        ("LlamaRewardModel", "value_head", None),
        ("LlamaForCausalLM", "v_head.summary", None),
        ("LlamaForCausalLM", "v_head.summary", "value_head.safetensors"),
    ],
)
def test_a_reward_head_is_found_by_its_tensors(tmp_path, architecture, head, file, caplog):
    tiny_folder(tmp_path, "llama")
    linear = torch.nn.Linear(32, 1, bias=head != "score")
    tensors = {f"{head}.{name}": tensor for name, tensor in linear.state_dict().items()}
    save_file(tensors, tmp_path / file) if file else edit_tensors(tmp_path, tensors)
    edit_json(tmp_path / "config.json", architectures=[architecture])
    expected = plain_scores(tiny_model("llama").base_model, linear, GROUPS)
    torch.testing.assert_close(RewardModel.from_pretrained(tmp_path)(GROUPS), expected)
    torch.testing.assert_close(load_reward(tmp_path).model(GROUPS), expected)
    assert not caplog.text


def test_a_head_that_coach_would_run_wrongly_is_refused(tmp_path, caplog):
    AutoModelForSequenceClassification.from_config(tiny_config("roberta", num_labels=1)).save_pretrained(tmp_path / "a")
    layers = {"score.0.weight": torch.ones(32, 32), "score.2.weight": torch.ones(1, 32)}
    edit_tensors(tiny_folder(tmp_path / "b", "llama"), layers)
    for name in "ab":
        with pytest.raises(CoachError, match="is not one linear layer on the last token"):
            RewardModel.from_pretrained(tmp_path / name)
    AutoModel.from_pretrained(tmp_path / "a").save_pretrained(tmp_path / "body")
    RewardModel.from_pretrained(tmp_path / "body")
    AutoModelForSequenceClassification.from_config(tiny_config("llama", num_labels=3)).save_pretrained(tmp_path / "c")
    RewardModel.from_pretrained(tmp_path / "c")
    assert "that exports leave out: score.weight" in caplog.text


LAYER = "model.layers.0.mlp.up_proj"


@pytest.mark.parametrize(
    ("method", "tensors", "named"),
    [
        ("bitsandbytes", {}, "quantised with bitsandbytes"),
        ("gptq", {}, "quantised with gptq"),
        ("awq", {}, "quantised with awq"),
        ("compressed-tensors", {}, "quantised with compressed-tensors"),
        (None, {f"{LAYER}.qweight": torch.ones(4, 48, dtype=torch.int32), f"{LAYER}.weight": None}, "GPTQ or AWQ"),
        (None, {f"{LAYER}.weight.quant_state.bitsandbytes__nf4": torch.ones(9, dtype=torch.uint8)}, "bitsandbytes"),
        (None, {f"{LAYER}.weight": torch.ones(48, 32).to(torch.float8_e4m3fn)}, "quantised with FP8"),
        ("fp8", {f"{LAYER}.weight": torch.ones(48, 32).to(torch.float8_e4m3fn)}, "quantised with FP8"),
        (None, {f"{LAYER}.bias": torch.ones(48)}, f"tensor {LAYER}.bias, for which"),
        (None, {"model.layers.0.self_attn.q_norm.weight": torch.ones(8)}, "q_norm.weight, for which"),
        (None, {f"{LAYER}.weight": torch.ones(40, 32)}, r"has the shape \(40, 32\)"),
    ],
)
def test_weights_that_would_be_misread_are_refused(tmp_path, bases, method, tensors, named):
    folder = shutil.copytree(bases[False], tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=method and {"quant_method": method})
    edit_tensors(folder, tensors)
    for kind in (Actor, RewardModel):
        with pytest.raises(CoachError, match=named):
            kind.from_pretrained(folder)


def test_fp8_is_unpacked_also_where_transformers_would_keep_it(tmp_path, monkeypatch):
    from transformers.quantizers import quantizer_finegrained_fp8

    h100 = SimpleNamespace(is_available=lambda: True, get_device_capability=lambda: (9, 0))
    monkeypatch.setattr(quantizer_finegrained_fp8, "torch", SimpleNamespace(**vars(torch) | {"cuda": h100}))
    folder, plain, packed = tiny_folder(tmp_path / "fp8", "llama"), tiny_model("llama"), {}
    for name, weight in plain.state_dict().items():
        if name.endswith("proj.weight"):
            blocks = weight.view(-1, 16, weight.shape[1] // 16, 16)
            scales = blocks.abs().amax(dim=(1, 3), keepdim=True) / 448
            codes = (blocks / scales).to(torch.float8_e4m3fn)
            packed |= {name: codes.view(weight.shape), f"{name}_scale_inv": scales[:, 0, :, 0]}
            blocks.copy_(codes.float() * scales)
    edit_tensors(folder, packed)
    edit_json(f"{folder}/config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    with (strategy := NaiveStrategy()).model_init_context():
        actor = Actor.from_pretrained(folder)
    strategy.save_model(actor, tmp_path / "export")
    assert "quantization_config" not in (tmp_path / "export/config.json").read_text()
    for found in (actor(GROUPS), plain_log_probs(AutoModelForCausalLM.from_pretrained(tmp_path / "export"), GROUPS)):
        torch.testing.assert_close(found, plain_log_probs(plain, GROUPS))
