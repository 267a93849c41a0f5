"""The scoring path against plain transformers."""

from copy import deepcopy

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from coach import CoachError
from coach.data.groups import Continuation, Group
from coach.models import Actor, Critic, RewardModel, RoBERTaActor, RoBERTaCritic, RoBERTaRM, families, head
from tests.models.reference import distance, gradients, plain_log_probs, plain_scores, plain_values, some_groups
from tests.tiny import EOS, FAMILIES, VOCAB, tiny_config, tiny_model

OTHERS = ["qwen2", "qwen3", "mistral", "gemma2", "granite", "cohere", "minicpm3_head"]


def build(family):
    if family != "minicpm3_head":
        return tiny_model(family)
    # This family scales its states before the output layer, which `families` does not know.
    small = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 8}
    return tiny_model("minicpm3", num_key_value_heads=4, dim_model_base=8, head_dim=4, **small)


def assert_same(found, module, expected, plain):
    weights = torch.linspace(-1, 2, len(expected))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    (found * weights).sum().backward()
    (expected * weights).sum().backward()
    assert distance(gradients(module), gradients(plain)) < 1e-5


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("family", FAMILIES + OTHERS)
def test_log_probabilities_and_gradients_equal_plain_transformers(family, checkpoint):
    plain, groups = build(family), some_groups()
    if family == "gemma2":
        plain.set_attn_implementation("eager")
    actor = Actor(deepcopy(plain), checkpoint=checkpoint).train()
    assert actor._head_is_known == (family != "minicpm3_head")
    assert actor.packs == (family not in ("bloom", "minicpm3_head"))
    assert_same(actor(groups, temperature=0.7), actor.model, plain_log_probs(plain, groups, 0.7), plain)


@pytest.mark.parametrize(("kind", "expected"), [(Critic, plain_values), (RewardModel, plain_scores)])
@pytest.mark.parametrize("family", [*FAMILIES, "mistral"])
def test_values_scores_and_gradients_equal_plain_transformers(family, kind, expected):
    body, groups = tiny_model(family).base_model, some_groups()
    value_head = torch.nn.Linear(families.hidden_width(body.config), 1)
    model = kind(deepcopy(body), deepcopy(value_head)).train()
    assert_same(model(groups), model.model, expected(body, value_head, groups), body)


def test_chunks_of_the_output_layer_change_nothing(monkeypatch):
    plain, groups, sizes = tiny_model("roberta"), some_groups(), []
    actor = Actor(deepcopy(plain))
    product = head._product
    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * VOCAB)
    monkeypatch.setattr(head, "_product", lambda hidden, weight: sizes.append(len(hidden)) or product(hidden, weight))
    found = actor(groups)
    assert max(sizes) == 4
    assert sum(sizes) == len(found) == 33
    assert_same(found, actor.model, plain_log_probs(plain, groups), plain)
    assert sum(sizes) == 33 + 33 - (4 + 1), "backward computes all but the last two again"


def test_gpt2s_activation_is_fused():
    assert all(type(block.mlp.act) is torch.nn.GELU for block in Actor(tiny_model("gpt2")).model.transformer.h)


def test_a_shared_prefix_is_computed_once_and_nothing_is_padded():
    actor, shapes = Actor(tiny_model("gpt2")), []
    actor.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: shapes.append(tuple(ids[0].shape)))
    actor(some_groups())
    assert shapes == [(1, (5 + 8 + 0 + 6) + (1 + 2) + (23 + 1 + 13))]


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpointing_runs_each_layer_again_and_survives_a_copy(family):
    actor, calls = deepcopy(Actor(tiny_model(family), checkpoint=True)).eval(), []
    layer = families.layers_of(actor)[0]
    next(module for module in layer.modules() if hasattr(module, "weight")).register_forward_pre_hook(
        lambda *_: calls.append(1)
    )
    actor(some_groups()).sum().backward()
    assert len(calls) == 2


@pytest.mark.parametrize("family", FAMILIES)
def test_a_checkpointed_model_can_still_be_called_directly(family):
    plain, actor = tiny_model(family), Actor(tiny_model(family), checkpoint=True)
    assert_same(plain_log_probs(actor.model, some_groups()), actor.model, plain_log_probs(plain, some_groups()), plain)


@pytest.mark.parametrize("kind", [Actor, Critic, RewardModel])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_a_row_is_the_same_alone_and_beside_any_neighbour(family, kind):
    model, (row, *others) = kind(tiny_model(family)), some_groups()
    alone = model([row])
    for neighbours in (others, some_groups(seed=1)):
        torch.testing.assert_close(model([*neighbours, row])[-len(alone) :], alone, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_token_moves_the_next_value_and_none_before(family):
    critic = Critic(tiny_model(family))
    one, other = (critic([Group((5, 6), (Continuation.of((7, 8, token, 10, 11)),))]) for token in (9, 99))
    assert torch.equal(one[:3], other[:3])
    assert one[3] != other[3]


def test_the_score_is_read_at_the_last_token_also_with_an_eos_inside():
    body = tiny_model("gpt2", pad_token_id=EOS).base_model
    model = RewardModel(deepcopy(body))
    groups = [Group((5, EOS, 6), (Continuation.of((7, EOS, 8, EOS)), Continuation.of((9,))))]
    torch.testing.assert_close(model(groups), plain_scores(body, model.value_head, groups))


def test_a_final_eos_is_scored_when_it_is_also_the_pad_token():
    plain = tiny_model("bloom", pad_token_id=EOS)
    groups = [Group((5, 6), (Continuation.of((7, EOS)), Continuation.of((7, 8, 9, 10, EOS))))]
    torch.testing.assert_close(Actor(deepcopy(plain))(groups), plain_log_probs(plain, groups))


def test_roberta_is_causal_as_actor_and_critic_but_not_as_reward_model():
    config, groups = tiny_config("roberta", is_decoder=False), some_groups()
    actor, critic, reward = (kind(config=config) for kind in (RoBERTaActor, RoBERTaCritic, RoBERTaRM))
    causal = tiny_model("roberta")
    causal.load_state_dict(actor.model.state_dict())
    torch.testing.assert_close(actor(groups), plain_log_probs(causal, groups))
    torch.testing.assert_close(actor(groups), plain_log_probs(actor.model, groups))
    assert (critic.packs, reward.packs, config.is_decoder) == (True, False, False)
    torch.testing.assert_close(reward(groups), plain_scores(reward.model, reward.value_head, groups))


def test_a_model_that_the_scoring_path_gets_wrong_is_refused(monkeypatch):
    monkeypatch.setattr(families, "first_position", lambda config: 0)
    with pytest.raises(CoachError, match="differently in a batch than alone"):
        Actor(tiny_model("roberta"))


def test_an_unknown_cap_is_found_although_a_new_models_logits_are_small(monkeypatch):
    monkeypatch.setattr(families, "_CAPS", ())
    assert not Actor(tiny_model("gemma2", final_logit_softcapping=30.0))._head_is_known


def test_a_recurrent_model_takes_the_padded_path():
    torch.manual_seed(0)
    config = AutoConfig.for_model("mamba", vocab_size=VOCAB, hidden_size=16, state_size=4, num_hidden_layers=2)
    plain, groups = AutoModelForCausalLM.from_config(config).eval(), some_groups()
    torch.testing.assert_close(Actor(deepcopy(plain))(groups), plain_log_probs(plain, groups))


def test_large_logits_keep_their_differences_in_bf16():
    torch.manual_seed(0)
    hidden, weight = torch.randn(64, 256), torch.randn(2048, 256) / 8
    hidden[:, 0], weight[:, 0] = -100, 1
    hidden, weight = hidden.bfloat16(), weight.bfloat16()
    exact = (hidden.float() @ weight.float().T).log_softmax(-1)
    assert ((hidden @ weight.T).float().log_softmax(-1) - exact).abs().max() > 0.2
    assert (head._product(hidden, weight).log_softmax(-1) - exact).abs().max() < 0.07


def test_what_text_never_reaches_is_frozen():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = tiny_config("gemma3_text", sliding_window=4).to_dict()
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision | {"image_size": 28, "patch_size": 14}, mm_tokens_per_image=4
    )
    for lora_rank in (0, 2):
        actor = Actor(AutoModelForCausalLM.from_config(config), lora_rank)
        actor(some_groups()).sum().backward()
        assert all(gradient is not None for gradient in gradients(actor).values())
        assert not any("vision" in name for name in gradients(actor))
        assert sum("language_model.layers.1" in name for name in gradients(actor)) >= 13


def test_the_position_limit_of_each_kind_of_config():
    configs = [tiny_config("gpt2"), tiny_config("roberta"), AutoConfig.for_model("bloom"), AutoConfig.for_model("mpt")]
    assert [families.position_limit(config) for config in configs] == [128, 126, None, 2048]
