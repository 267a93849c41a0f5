"""A mixture's auxiliary loss, and LoRA on its experts."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM

from coach import CoachError
from coach.algorithms import cross_entropy
from coach.models import Actor, RewardModel, lora
from coach.trainers.gradients import run_objectives
from tests import toy
from tests.models.reference import distance, gradients, plain_batch, plain_log_probs, some_groups, wake_adapters
from tests.tiny import tiny_folder, tiny_model

GROUPS = some_groups()


@pytest.mark.parametrize(("family", "checkpoint"), [("qwen3_moe", True), ("qwen3_next", False)])
def test_the_auxiliary_loss_and_its_gradient_are_those_of_transformers_under_any_budget(family, checkpoint):
    plain, strategy = tiny_model(family, router_aux_loss_coef=2.0), toy.strategy_named("naive")
    actor, optim = strategy.prepare(toy.with_adam(Actor(deepcopy(plain), checkpoint=checkpoint)))
    expected = plain(**plain_batch(GROUPS), output_router_logits=True)
    expected.loss.backward()
    for budget in (12, 1000):  # with the first, a prefix is repeated
        found = run_objectives(actor, [cross_entropy(GROUPS, "nll")], strategy.world, budget, optim)
        assert found["router_aux_loss"] == pytest.approx(expected.aux_loss.item(), abs=1e-6)
        assert found["loss"] == pytest.approx(expected.loss.item(), abs=1e-5)
        assert distance(toy.whole_gradients(optim), gradients(plain, "model.")) < 1e-5
        optim.zero_grad()
    assert run_objectives(actor, [cross_entropy(GROUPS, "nll")], strategy.world, 12) == pytest.approx(found)


def test_the_setting_replaces_the_configs_coefficient():
    # A config that asks for the routers' logits makes the auxiliary loss the first of the model's outputs.
    plain, strategy = tiny_model("qwen3_moe", output_router_logits=True), toy.strategy_named("naive")
    actor, optim = strategy.prepare(toy.with_adam(Actor(deepcopy(plain), router_aux_loss_coef=0)))
    found = run_objectives(actor, [cross_entropy(GROUPS, "nll")], strategy.world, 12, optim)
    (-plain_log_probs(plain, GROUPS).mean()).backward()
    assert distance(toy.whole_gradients(optim), gradients(plain, "model.")) < 1e-5
    assert found["loss"] == found["nll"]
    assert found["router_aux_loss"] == pytest.approx(plain(**plain_batch(GROUPS)).aux_loss.item())
    assert actor.module._head_is_known
    with pytest.raises(CoachError, match="router_aux_loss_coef has no effect on this llama model"):
        Actor(tiny_model("llama"), router_aux_loss_coef=0.1)


def test_a_head_of_its_own_does_not_hide_the_routers():
    plain, world = tiny_model("qwen3_moe"), toy.strategy_named("naive").world
    plain.lm_head.__class__ = type("OwnHead", (torch.nn.Linear,), {})
    actor, expected = Actor(deepcopy(plain)), plain(**plain_batch(GROUPS), output_router_logits=True)
    assert not actor._head_is_known
    assert run_objectives(actor, [cross_entropy(GROUPS, "nll")], world, 99)["loss"] == pytest.approx(
        expected.loss.item()
    )


@pytest.mark.parametrize("kind", toy.TRAINERS)
def test_every_trainer_logs_the_auxiliary_loss(kind):
    recorder = toy.Recorder()
    toy.toy_run(kind, toy.strategy_named("naive"), "qwen3_moe", max_steps=1, batch_size=2, callbacks=[recorder])[1]()
    assert 1.9 < recorder.steps[0]["router_aux_loss"] < 3  # two experts for each token, almost evenly
    assert ("critic_router_aux_loss" in recorder.steps[0]) == (kind == "ppo")


@pytest.mark.parametrize(
    ("family", "targets", "count"),
    [
        ("qwen3_moe", [], 12),
        ("qwen3_moe", ["experts"], 4),
        ("qwen3_moe", ["q_proj", "layers.0.mlp.experts.gate_up_proj", "layers.1.mlp.experts.down_proj"], 4),
        ("qwen3_next", [], 19),
        ("gpt_oss", [], 12),  # its weights are transposed, and have biases
    ],
)
def test_adapters_on_the_experts_open_in_peft_and_merge(tmp_path, family, targets, count):
    base, strategy = tiny_folder(tmp_path / "base", family), toy.strategy_named("naive")
    actor = wake_adapters(Actor.from_pretrained(base, lora_rank=3, lora_targets=targets))
    assert len(lora.adapters(actor)) == count
    found = actor(GROUPS)
    strategy.save_adapter(actor, tmp_path / "adapter")
    strategy.save_model(actor, tmp_path / "merged")
    plain = AutoModelForCausalLM.from_pretrained(base)
    torch.testing.assert_close(actor(GROUPS, reference=True), plain_log_probs(plain, GROUPS))
    adapted = PeftModel.from_pretrained(plain, tmp_path / "adapter", is_trainable=True).eval()
    torch.testing.assert_close(expected := plain_log_probs(adapted, GROUPS), found)
    torch.testing.assert_close(
        plain_log_probs(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), GROUPS), found
    )
    torch.testing.assert_close(Actor.from_pretrained(tmp_path / "adapter")(GROUPS, reference=True), found)
    found.sum().backward()
    expected.sum().backward()
    norms = [sorted(float(gradient.norm()) for gradient in gradients(model).values()) for model in (actor, adapted)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


def test_an_adapter_that_peft_put_on_the_experts_loads(tmp_path):
    base = tiny_folder(tmp_path / "base", "qwen3_moe")
    config = LoraConfig(r=2, target_modules=["v_proj"], target_parameters=["down_proj", "experts.gate_up_proj"])
    adapted = wake_adapters(get_peft_model(AutoModelForCausalLM.from_pretrained(base), config)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(Actor.from_pretrained(tmp_path / "adapter")(GROUPS), plain_log_probs(adapted, GROUPS))
    assert len(lora.adapters(RewardModel.from_pretrained(tmp_path / "adapter"))) == 6


def test_targets_that_pass_the_experts_by_say_so(caplog):
    Actor(tiny_model("qwen3_moe"), lora_rank=2)
    assert not caplog.text
    Actor(tiny_model("qwen3_moe"), lora_rank=2, lora_targets=["q_proj"])
    assert "LoRA does not reach the experts" in caplog.text
    with pytest.raises(CoachError, match=r"no module 'up_proj'; it has .*experts.*gate_up_proj"):
        Actor(tiny_model("qwen3_moe"), lora_rank=2, lora_targets=["up_proj"])
