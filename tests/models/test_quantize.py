"""QLoRA."""

import importlib.util
import sys
from copy import deepcopy
from functools import partial

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from coach import CoachError
from coach.models import Actor, Critic, LlamaActor, RewardModel, quantize, stored
from coach.models.quantize import Nf4, packed
from coach.strategies import model_files
from tests import toy
from tests.cli.test_offline import coach, column, jsonl, refused
from tests.models.reference import distance, gradients, plain_log_probs, some_groups, wake_adapters
from tests.tiny import tiny_folder, tiny_model, tiny_tokenizer
from tests.trainers.test_offline import PAIRS, ROWS

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("bitsandbytes"), reason="needs bitsandbytes")

GROUPS = some_groups()
QLORA = {"lora_rank": 2, "quantize": "nf4"}


def rounded(weight):
    """To the nearest of NF4's 16 levels, in blocks of 64 that are each scaled to end at 1."""
    levels = quantize._library().get_4bit_type("nf4", device="cpu")
    blocks = torch.nn.functional.pad(weight.float().flatten(), (0, -weight.numel() % 64)).view(-1, 64)
    scales = blocks.abs().amax(dim=1, keepdim=True)
    nearest = ((blocks / scales)[..., None] - levels).abs().argmin(dim=2)
    return (levels[nearest] * scales).flatten()[: weight.numel()].view_as(weight)


@pytest.mark.parametrize("shape", [(5, 7), (48, 80), (3, 16, 32)])
def test_a_weight_is_rounded_to_the_nearest_level_in_slices(monkeypatch, shape):
    monkeypatch.setattr(quantize, "_SLICE_BLOCKS", 7)
    weight = torch.randn(shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    layer = Nf4(weight)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        torch.testing.assert_close(layer(dtype), rounded(weight).to(dtype))
    assert sum(b.nbytes for b in layer.buffers()) == -(-weight.numel() // 64) * 64 * quantize.BYTES_PER_WEIGHT


@pytest.mark.parametrize(
    ("family", "count", "options"),
    [("llama", 14, {"lora_targets": ["q_proj"]}), ("gpt2", 8, {"checkpoint": True}), ("qwen3_next", 19, {})],
)
def test_it_computes_what_lora_does_on_the_rounded_weights(family, count, options):
    actor = wake_adapters(Actor(tiny_model(family), **QLORA, **options))
    assert len(packed(actor)) == count
    assert not packed(actor).keys() & dict(actor.named_parameters()).keys()
    twin, state = Actor(tiny_model(family), lora_rank=2, **options), actor.state_dict()
    twin.load_state_dict(state | {name: rounded(state[name]) for name in packed(actor)})
    for model in (actor, twin):
        model(GROUPS).mean().backward()
    torch.testing.assert_close(actor(GROUPS), twin(GROUPS))
    torch.testing.assert_close(deepcopy(actor)(GROUPS, reference=True), twin(GROUPS, reference=True))
    assert distance(gradients(actor), gradients(twin)) < 1e-5


def test_no_unpacked_weight_is_kept_for_backward():
    actor, kept = Actor(tiny_model("qwen3_moe"), **QLORA), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(sorted(tensor.shape)), lambda _: None):
        actor(GROUPS)
    assert len(kept) > 50
    assert not [layer.shape for layer in packed(actor).values() if sorted(layer.shape) in kept]


@pytest.mark.parametrize(
    "load", [Actor.from_pretrained, Critic.from_pretrained, RewardModel.from_pretrained, LlamaActor]
)
def test_a_model_in_bf16_is_never_widened_to_be_quantised(tmp_path, load):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    model = load(tmp_path, **QLORA)
    assert {layer.original.dtype for layer in packed(model).values()} == {torch.bfloat16}
    assert {stored.data_of(p).dtype for p in model.parameters() if p.requires_grad} == {torch.float32}
    pairs = zip(packed(model).values(), packed(deepcopy(model)).values(), strict=True)
    assert all(one.original is other.original and one.codes is not other.codes for one, other in pairs)


@pytest.mark.parametrize("kind", toy.TRAINERS)
def test_every_trainer_learns_what_it_does_on_the_rounded_weights(kind, monkeypatch):
    def steps():
        recorder = toy.Recorder()
        strategy = toy.strategy_named("naive")
        toy.toy_run(kind, strategy, "llama", max_steps=2, batch_size=2, callbacks=[recorder], lora_rank=2)[1]()
        return recorder.steps

    def on_rounded_weights(family, **options):
        model = tiny_model(family, **options)
        for name, parameter in model.named_parameters():
            parameter.data = rounded(parameter.data) if name.endswith("_proj.weight") else parameter.data
        return model

    with monkeypatch.context() as patch:
        for model in (Actor, Critic, RewardModel):
            patch.setattr(toy, model.__name__, partial(model, quantize="nf4"))
        found = steps()
    monkeypatch.setattr(toy, "tiny_model", on_rounded_weights)
    assert found == [pytest.approx(step, abs=1e-4, rel=1e-3) for step in steps()]


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_run_resumes_and_merges_into_the_original_weights(tmp_path, monkeypatch, family):
    base, run, whole = tmp_path / "base", tmp_path / "run", tmp_path / "whole"
    tiny_model(family).bfloat16().save_pretrained(base)
    tiny_tokenizer().save_pretrained(base)
    flags = {"pretrain": base, "data": jsonl(tmp_path / "rows.jsonl", ROWS), "batch_size": 2, "lr": 1e-2} | QLORA
    flags |= {"lr_schedule": "constant", "warmup_ratio": 0}
    for output, steps in ((run, 1), (run, 3), (whole, 3)):
        coach("sft", output=output, max_steps=steps, **flags)
    assert column(run, "loss") == column(whole, "loss")
    refused("differ in .*(quantize|starting weights)", "sft", output=run, max_steps=4, **flags | {"quantize": "null"})

    monkeypatch.setattr(model_files, "FILE_BYTES", 1)
    coach("export", pretrain=run, output=tmp_path / "again")
    assert len(list((tmp_path / "again").glob("*.safetensors"))) == 3, "each layer is merged by itself"
    original = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before = plain_log_probs(original, GROUPS)
    expected = PeftModel.from_pretrained(original, run / "adapter").merge_and_unload()
    assert (plain_log_probs(expected, GROUPS) - before).abs().max() > 0.1
    for folder in (run / "model", tmp_path / "again"):
        torch.testing.assert_close(AutoModelForCausalLM.from_pretrained(folder).state_dict(), expected.state_dict())


def test_weights_that_are_loaded_later_are_quantised_too(tmp_path):
    strategy = toy.strategy_named("naive")
    one, other = (wake_adapters(Actor.from_pretrained(tiny_folder(tmp_path / str(s), seed=s), **QLORA)) for s in (0, 1))
    one, _ = strategy.prepare(toy.with_adam(one))
    strategy.save_adapter(other, tmp_path / "adapter")
    strategy.load_model(one, tmp_path / "adapter")
    torch.testing.assert_close(one(GROUPS), other(GROUPS))
    assert toy.same_bits(one.state_dict(), other.state_dict())
    torch.testing.assert_close(Actor.from_pretrained(tmp_path / "adapter", quantize="nf4")(GROUPS), other(GROUPS))


def test_a_reference_of_its_own_is_quantised_as_the_policy_is(tmp_path):
    base, data = tiny_folder(tmp_path / "base", "llama"), jsonl(tmp_path / "pairs.jsonl", PAIRS)
    for name, flags in {"copy": {"lora_train_modules": "o_proj"}, "named": {"reference": base}}.items():
        coach("dpo", pretrain=base, data=data, output=tmp_path / name, max_steps=1, batch_size=2, **QLORA, **flags)
        assert column(tmp_path / name, "loss") == [pytest.approx(0.693147, abs=1e-5)]


def test_what_cannot_be_quantised_is_refused(monkeypatch):
    flags = {"pretrain": "unread", "data": "unread.jsonl"}
    refused("quantize needs LoRA: set lora_rank", "sft", quantize="nf4", **flags)
    for name in ("fsdp", *toy.COLOSSAL):
        refused(
            f"quantize works under naive and ddp, not under {name}",
            "sft",
            strategy=name,
            precision="bf16",
            **flags,
            **QLORA,
        )
    with pytest.raises(CoachError, match="quantize needs LoRA"):
        toy.strategy_named("naive").prepare(toy.with_adam(Critic(tiny_model("llama"), quantize="nf4")))
    with pytest.raises(CoachError, match="unknown quantize 'int8': choose from nf4"):
        Actor(tiny_model("llama"), lora_rank=2, quantize="int8")
    with pytest.raises(CoachError, match="cannot be quantised: use plain LoRA"):
        Actor(tiny_model("mamba"), **QLORA)
    monkeypatch.setitem(sys.modules, "bitsandbytes", None)
    with pytest.raises(CoachError, match="pip install bitsandbytes"):
        Actor(tiny_model("llama"), **QLORA)
