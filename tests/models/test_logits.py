"""The two ways in which a loss reads the whole vocabulary, against plain transformers."""

from copy import deepcopy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from coach.models import Actor, head
from tests.models.reference import distance, gradients, rows_of, some_groups, wake_adapters
from tests.models.test_scoring import build
from tests.tiny import VOCAB

GROUPS, TOKENS, CHUNK = some_groups(), 33, 5
CASES = ["gpt2", "roberta", "bloom", "gemma2", "minicpm3_head", "llama with LoRA"]
TEACHER = torch.randn(TOKENS, VOCAB, generator=torch.Generator().manual_seed(0)).softmax(dim=1)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * CHUNK * VOCAB)


def actor_and_plain(case):
    """gemma2 has a soft cap, minicpm3 a head that coach does not know, and the LoRA's peer is PEFT."""
    plain = build(case.removesuffix(" with LoRA"))
    if case == "gemma2":
        plain.set_attn_implementation("eager")
    if not case.endswith("LoRA"):
        return Actor(deepcopy(plain)), plain
    actor = wake_adapters(Actor(deepcopy(plain), lora_rank=2, lora_targets=["q_proj", "down_proj"]))
    plain = get_peft_model(
        plain, LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "down_proj"])
    ).get_base_model()
    for name, parameter in plain.named_parameters():
        if parameter.requires_grad:
            parameter.data.copy_(actor.model.get_parameter(name.removesuffix(".default.weight")))
    return actor, plain


def plain_logits(model):
    return torch.cat([model(input_ids=ids).logits[0, trained - 1] for ids, trained in rows_of(GROUPS)])


def cross_entropy(logits, positions=slice(None)):
    """Each token has a teacher's distribution of its own, so a chunk with the wrong positions would show."""
    return -(TEACHER[positions] * logits.log_softmax(dim=1)).sum(dim=1)


def assert_same_gradients(losses, actor, plain):
    weights = torch.linspace(-1, 2, TOKENS)
    (losses * weights).sum().backward()
    (cross_entropy(plain_logits(plain)) * weights).sum().backward()
    expected = {name.removesuffix(".default.weight"): gradient for name, gradient in gradients(plain).items()}
    assert distance(gradients(actor.model), expected) < 1e-5


@pytest.mark.parametrize("case", CASES)
def test_reduced_logits_and_their_gradients_equal_plain_transformers(case):
    (actor, plain), chunks = actor_and_plain(case), []
    assert actor._head_is_known == (case != "minicpm3_head")

    def reduce(logits, positions):
        chunks.append(logits.detach())
        return cross_entropy(logits, positions)

    losses = actor(GROUPS, reduce_logits=reduce)
    assert [len(chunk) for chunk in chunks] == [CHUNK] * 6 + [3]
    torch.testing.assert_close(torch.cat(chunks), plain_logits(plain), atol=1e-5, rtol=0)
    torch.testing.assert_close(losses, cross_entropy(plain_logits(plain)), atol=1e-5, rtol=0)
    assert_same_gradients(losses, actor, plain)
    assert len(chunks) == 2 * 7, "backward computes every chunk again"


@pytest.mark.parametrize("case", CASES)
def test_lazy_logits_and_their_gradients_equal_plain_transformers(case):
    actor, plain = actor_and_plain(case)
    logits_at = actor(GROUPS, lazy_logits=True)
    logits = torch.cat([logits_at(slice(start, start + CHUNK)) for start in range(0, TOKENS, CHUNK)])
    torch.testing.assert_close(logits, plain_logits(plain), atol=1e-5, rtol=0)
    assert_same_gradients(cross_entropy(logits), actor, plain)


@torch.no_grad()
@pytest.mark.parametrize("reference", [False, True])
def test_lazy_logits_outlive_the_weights_and_the_reference_switch(reference):
    """An engine may free or reshard every weight as soon as the forward returns."""
    actor = wake_adapters(Actor(build("llama"), lora_rank=2, lora_train_tokens=[5, 6]))
    actor.model.lm_head.token_adapter.lora_rows.add_(1)
    expected = plain_logits(build("llama") if reference else actor.model)
    logits_at = actor(GROUPS, reference=reference, lazy_logits=True)
    for parameter in actor.parameters():
        parameter.zero_()
    torch.testing.assert_close(logits_at(slice(None)), expected, atol=1e-5, rtol=0)
