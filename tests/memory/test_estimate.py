"""The estimate against hand calculations and against what the engines and autograd really hold."""

import re

import pytest
import torch

from coach import CoachError
from coach.data import Continuation, Group
from coach.jobs.dry_run import cannot_fit, verdict
from coach.memory import estimate_memory
from coach.models import Actor
from tests.tiny import tiny_config, tiny_model, tiny_tokenizer

WEIGHTS = 8_030_261_248
GIB = 2**30
FIXED = {"micro_batch_tokens": 4096, "gradient_checkpointing": False}


def parts(estimate, model="actor", on_host=False):
    return {part.name: part.bytes for part in estimate.parts if (part.model, part.on_host) == (model, on_host)}


@pytest.mark.parametrize(
    ("strategy", "per_weight"), [("ddp", 16), ("colossalai_zero2", 2 + 14 / 8), ("colossalai_gemini", 2), ("fsdp", 2)]
)
def test_the_state_is_what_the_zero_paper_says(llama_8b, strategy, per_weight):
    found = parts(estimate_memory("sft", llama_8b, ranks=8, gpu_gib=80, strategy=strategy))
    state = sum(found.get(name, 0) for name in ("weights", "gradients", "master weights", "Adam's moments"))
    assert state == WEIGHTS * per_weight


def test_frozen_models_are_split_offloaded_or_left_out(llama_8b):
    def reference(trainer="dpo", on_host=False, strategy="ddp", **settings):
        estimate = estimate_memory(trainer, llama_8b, ranks=4, gpu_gib=80, strategy=strategy, **settings)
        return parts(estimate, "reference", on_host).get("weights")

    assert (reference(), reference(strategy="fsdp")) == (2 * WEIGHTS, 2 * WEIGHTS / 4)
    assert (reference(offload=True), reference(on_host=True, offload=True)) == (None, 2 * WEIGHTS)
    assert reference(lora_rank=8) is reference("grpo", kl_coef=0) is None


def test_a_teachers_output_layer_is_held_while_the_student_learns(llama_8b):
    found = parts(estimate_memory("distill", llama_8b, teacher=str(llama_8b), gpu_gib=80), "teacher")
    assert (found["weights"], found["a copy of the output layer"]) == (2 * WEIGHTS, 2 * 128256 * 4096)


def test_qlora_and_sampling_by_hand(llama_8b):
    found = parts(estimate_memory("grpo", llama_8b, gpu_gib=24, lora_rank=16, quantize="nf4", cache_tokens=1000))
    body = 32 * 4096 * (2 * 4096 + 2 * 1024 + 3 * 14336)
    assert found["4-bit weights"] == body * 4.5 / 8
    assert found["frozen weights"] == 2 * (WEIGHTS - body)
    assert found["master weights"] == 4 * 41_943_040
    assert found["key-value cache"] == 1000 * 32 * 2 * 1024 * 2
    split = parts(estimate_memory("grpo", llama_8b, ranks=64, gpu_gib=80, strategy="fsdp"))
    assert split["a whole copy to sample from"] == 2 * WEIGHTS


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "mixtral"])
def test_activations_are_near_what_autograd_keeps(tmp_path, family):
    sizes = {"num_hidden_layers": 8} | ({} if family in ("gpt2", "bloom") else {"intermediate_size": 112})
    tiny_config(family, **sizes).save_pretrained(tmp_path)
    actor, kept = Actor(tiny_model(family, **sizes)), {}
    weights = {parameter.untyped_storage().data_ptr() for parameter in actor.parameters()}

    def keep(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        _graph = actor.scored_states([Group((2,), (Continuation.of((3,) * 32),))] * 4)
    estimate = estimate_memory("sft", tmp_path, precision="fp32", row_tokens=32, update_tokens=128)
    one_more_layer = 9 / 8  # backward works on one
    assert parts(estimate)["activations"] / one_more_layer == pytest.approx(sum(kept.values()), rel=0.25)


def test_only_what_cannot_fit_within_the_error_is_refused(llama_8b):
    needed = estimate_memory("sft", llama_8b, gpu_gib=80, **FIXED).device_bytes / GIB
    estimates = [estimate_memory("sft", llama_8b, gpu_gib=needed * share, **FIXED) for share in (1.01, 0.76, 0.74)]
    assert [(one.fits, cannot_fit(one)) for one in estimates] == [(True, False), (False, False), (False, True)]


def test_each_remedy_fits(llama_8b):
    text = verdict(estimate_memory("dpo", llama_8b, gpu_gib=24))
    remedies = [line for line in text.splitlines() if line.startswith("  ")]
    assert "cannot fit" in text and "--quantize nf4" in text and "GPUs" in text and "--offload" in text
    for line in remedies:
        flags = re.findall(r"--(\w+)(?: (\w+))?", line)
        settings = {name: int(value) if value.isdigit() else value or True for name, value in flags}
        ranks = int(found[1]) if (found := re.search(r"(\d+) GPUs", line)) else 1
        assert estimate_memory("dpo", llama_8b, ranks=ranks, gpu_gib=24, **settings).fits, line


def test_mistakes_are_named(llama_8b):
    for settings, message in (
        ({"learning_rate": 1}, "did you mean lr"),
        ({"ranks": 0}, "must be above 0"),
        ({"lora_rank": 2, "lora_targets": ["query"]}, "no module 'query'"),
        ({"lora_rank": 2, "quantize": "nf4", "strategy": "fsdp"}, "naive and ddp"),
    ):
        with pytest.raises(CoachError, match=message):
            estimate_memory("sft", llama_8b, **settings)


def test_the_critic_starts_from_the_actor_beside_a_reward_model_of_another_vocabulary(llama_8b, tmp_path):
    tiny_config("gpt2").save_pretrained(tmp_path)
    found = estimate_memory("ppo", llama_8b, gpu_gib=80, reward=[str(tmp_path)])
    assert parts(found, "critic")["weights"] == pytest.approx(2 * WEIGHTS, rel=0.1)


def test_the_critic_is_sized_from_the_model_that_a_run_would_start_it_from(gpt2_folder, tmp_path):
    def critic_weights(tokenizer):
        tiny_config("gpt2", num_hidden_layers=8).save_pretrained(tmp_path)
        tokenizer.save_pretrained(tmp_path)
        return parts(estimate_memory("ppo", gpt2_folder, gpu_gib=80, reward=[str(tmp_path)]), "critic")["weights"]

    of_the_actor = parts(estimate_memory("ppo", gpt2_folder, gpu_gib=80), "critic")["weights"]
    other = tiny_tokenizer().train_new_from_iterator(["quite other words"], 300)
    assert critic_weights(other) == of_the_actor < critic_weights(tiny_tokenizer())


def test_each_continuation_keeps_its_prefixs_keys_and_values(llama_8b):
    sizes = [estimate_memory("grpo", llama_8b, gpu_gib=80, prefix_copies=copies, **FIXED) for copies in (0, 3)]
    without, with_copies = (next(p.bytes for p in one.parts if p.name == "activations") for one in sizes)
    assert with_copies - without == pytest.approx((32 + 1) * 3 * 4096 * 2 * 4096 * 2)
