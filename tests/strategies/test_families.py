import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests import toy
from tests.models.reference import distance, gradients, plain_log_probs, plain_values, some_groups
from tests.strategies.family_cases import build, gradients_of, planned

CASES = [
    pytest.param(which, version, *case, marks=[pytest.mark.slow] * ((which, version) != ("quick", "0.3.6")))
    for which in ("quick", "rest")
    for version in ("0.3.6", "0.5.0")
    for case in planned(version, which)
]


@pytest.mark.parametrize(("which", "version", "name", "family", "lora_rank"), CASES)
def test_family_on_two_ranks(on_ranks, which, version, name, family, lora_rank):
    launch = on_ranks("tests.strategies.family_cases", 2, version, which, colossalai=version)
    assert launch("version") == [version, version]
    first, second = launch(name, family, lora_rank)
    half, groups = name == "colossalai_gemini", some_groups()

    actor, critic = build(launch.folder / family, lora_rank)
    (-plain_log_probs(actor.model, groups).mean()).backward()
    (plain_values(critic.model, critic.value_head, groups) - 1).square().mean().backward()
    for role, model in (("actor", actor), ("critic", critic)):
        # Rounding to bf16 switches some of OPT's ReLUs on or off, with or without Gemini.
        assert distance(first[role], gradients(model)) < (1e-5 if not half else 0.1 if family == "opt" else 5e-2)
    if half:
        alone = toy.strategy_named("naive", "bf16")
        unwrapped = gradients_of(alone, *alone.prepare(*map(toy.with_adam, build(launch.folder / family, lora_rank))))
        assert all(distance(first[role], unwrapped[role]) < 1.5e-2 for role in unwrapped)

    assert toy.same_bits(first["before"], actor.state_dict()), "prepare keeps every bit of the fp32 weights"
    assert toy.same_bits(first["after"], second["after"])
    moved = {key for key, weight in first["after"].items() if not weight.equal(first["before"][key])}
    trained = {key for key, p in actor.named_parameters(remove_duplicate=False) if p.requires_grad}
    assert moved <= trained
    assert len(moved) > 0.9 * len(trained)  # a key's bias has no gradient
    assert first["steps"] == second["steps"]
    assert first["steps"][0]["ratio"] == pytest.approx(1, abs=1e-2 if half else 1e-5)

    run = launch.folder / f"{name}-{family}-{lora_rank}"
    exported = plain_log_probs(AutoModelForCausalLM.from_pretrained(run / "model"), groups)
    torch.testing.assert_close(exported, first["log_probs"], atol=6e-2 if half else 1e-5, rtol=0)
    actor.load_state_dict(first["after"])
    torch.testing.assert_close(exported, actor(groups), atol=1e-5, rtol=0)
    assert (run / "adapter").exists() == bool(lora_rank)
    if lora_rank:
        adapted = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(launch.folder / family), run / "adapter"
        )
        torch.testing.assert_close(plain_log_probs(adapted, groups), exported, atol=1e-5, rtol=0)
