"""Every family that packs, against transformers' eager attention, on rows that are longer than the window."""

from copy import deepcopy

import pytest
import torch

from coach.models import Actor, RewardModel, attention, families
from tests.models.reference import distance, gradients, plain_batch, plain_log_probs, plain_scores, some_groups
from tests.sampling.test_sampler import generate, requests, sample
from tests.tiny import FAMILIES, tiny_config, tiny_model

GROUPS = some_groups()
COMMON = ["mistral", "qwen3", "gemma2", "gemma3", "gpt_oss"]
REST = sorted((families._PACKABLE | families._WRAPPERS).difference(FAMILIES, COMMON))
PACKED = [*COMMON, *(pytest.param(family, marks=pytest.mark.slow) for family in REST)]
WINDOWS = {"sliding_window": 4, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}


def eager_model(family, **changes):
    """A family that has no windows gets the same config, and must ignore it as transformers' masks do."""
    model = tiny_model(family, **changes)
    model.set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        if name.endswith(".sinks"):
            parameter.data.normal_(std=2)
    return model


@pytest.mark.parametrize("family", PACKED)
def test_log_probabilities_and_gradients_equal_eager_transformers(family, monkeypatch):
    monkeypatch.setattr(attention, "CPU_BLOCK_QUERIES", 8)
    plain = eager_model(family, **WINDOWS)
    actor = Actor(deepcopy(plain), checkpoint=len(family) % 2 == 0)
    assert (actor.packs, actor._head_is_known) == (True, True)
    found, expected = actor(GROUPS), plain_log_probs(plain, GROUPS)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)
    found.mean().backward()
    expected.mean().backward()
    theirs = {name: gradient for name, gradient in gradients(plain).items() if gradient is not None}
    assert distance(gradients(actor.model), theirs) < 1e-5
    torch.testing.assert_close(gradients(actor.model), theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize("family", PACKED)
def test_greedy_sampling_equals_generate_past_the_window(family):
    windows = WINDOWS if family in {*families._SOME_SLIDING, "gemma3"} else {}
    windows = {"sliding_window": 4, "use_sliding_window": True} if family in families._ALL_SLIDING else windows
    plain = eager_model(family, initializer_range=0.3, tie_word_embeddings=False, **windows)
    if families.has_tied_embeddings(plain):  # a wrapper ties them anyway, and would only repeat its last token
        plain.lm_head.weight = torch.nn.Parameter(torch.randn_like(plain.lm_head.weight))
    prompts = [(9,), tuple(range(20, 90)), (*range(20, 86), 5, 6)]  # the last two share a page
    expected = [generate(plain, prompt) for prompt in prompts]
    assert len({token for ids in expected for token in ids}) > 4
    assert [response.ids for response in sample(Actor(plain), requests(prompts), do_sample=False)] == expected


@pytest.mark.parametrize("family", ["mistral", "gemma2", "gpt_oss"])
def test_a_direct_call_gives_transformers_own_results(family):
    plain, batch = eager_model(family, **WINDOWS), plain_batch(GROUPS)
    model = Actor(deepcopy(plain)).model
    torch.testing.assert_close(model(**batch).loss, plain(**batch).loss)
    torch.testing.assert_close(plain_log_probs(model, GROUPS[:1]), plain_log_probs(plain, GROUPS[:1]))


def test_a_direct_call_still_sees_an_image():
    plain = eager_model("gemma3")
    plain.config.image_token_index = 7
    plain.model.multi_modal_projector.mm_input_projection_weight.data.normal_()
    ids = torch.tensor([[5, 7, 7, 7, 7, 6, 8]])
    inputs = {"input_ids": ids, "token_type_ids": (ids == 7).long(), "pixel_values": torch.randn(1, 3, 28, 28)}
    torch.testing.assert_close(Actor(deepcopy(plain)).model(**inputs).logits, plain(**inputs).logits)


@pytest.mark.parametrize(
    ("family", "changes"), [("gemma3_text", {"use_bidirectional_attention": True}), ("llama", {"is_causal": False})]
)
def test_a_model_that_attends_both_ways_stays_padded(family, changes):
    body = tiny_model(family, **changes).base_model
    model = RewardModel(deepcopy(body))
    assert (model.packs, families.packs(tiny_config(family))) == (False, True)
    torch.testing.assert_close(model(GROUPS), plain_scores(body, model.value_head, GROUPS))


def test_only_mixtures_read_device_values():
    assert [families.reads_device_values(tiny_model(family)) for family in ("gemma2", "gpt_oss")] == [False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("family", COMMON)
def test_a_gpu_gives_the_cpus_gradient_in_bf16(family):
    plain = eager_model(family, head_dim=64, num_experts_per_tok=4, **WINDOWS)  # rounding cannot change the experts
    actor = Actor(deepcopy(plain), checkpoint=True).to("cuda", torch.bfloat16)
    actor(GROUPS).mean().backward()
    plain_log_probs(plain, GROUPS).mean().backward()
    found = {name: gradient.cpu() for name, gradient in gradients(actor.model).items()}
    assert distance(found, {name: gradients(plain)[name] for name in found}) < 0.1
