"""Each shortcut is really taken, and changes results by rounding only."""

import gc
import pickle
import weakref
from copy import deepcopy
from unittest import mock

import pytest
import torch
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from coach.models import Actor, RewardModel, families, forwards, fusions, head, prepacking
from coach.models.fusions import RMSNorm
from tests.models.reference import distance, gradients, plain_log_probs, some_groups
from tests.sampling.test_sampler import generate, requests, sample
from tests.tiny import tiny_model

on_x86 = pytest.mark.skipif(not prepacking.library_for(torch.float32), reason="needs MKL and oneDNN")


def seen_by_the_last_mlp(scorer):
    positions = []
    first_product = next(families.last_dense_layer(scorer.model).mlp.children())
    first_product.register_forward_pre_hook(lambda _, inputs: positions.append(inputs[0].shape[1]))
    return positions


@pytest.mark.parametrize("checkpoint", [False, True])
@pytest.mark.parametrize("family", ["gpt2", "llama", "mistral", "qwen2", "qwen3"])
def test_the_last_feed_forward_runs_only_where_there_is_a_loss(family, checkpoint):
    plain = tiny_model(family, sliding_window=None)
    actor = pickle.loads(pickle.dumps(Actor(deepcopy(plain), checkpoint=checkpoint)))
    positions, expected = seen_by_the_last_mlp(actor), plain_log_probs(plain, some_groups())
    torch.testing.assert_close(found := actor(some_groups()), expected)
    found.sum().backward()
    expected.sum().backward()
    assert distance(gradients(actor.model), gradients(plain)) < 1e-5
    assert positions == [len(expected) - 3] * (1 + checkpoint), "continuations share their prefix's last state"


def test_a_reward_model_and_a_sampler_want_one_state_a_row():
    reward, actor = RewardModel(tiny_model("llama")), Actor(tiny_model("llama"))
    scoring, sampling = seen_by_the_last_mlp(reward), seen_by_the_last_mlp(actor)
    reward(some_groups())
    sample(actor, requests([(5, 6, 7), (8, 9)], 1))
    assert (scoring, sampling) == ([6], [1, 1, 2]), "one token measures the cache, and the prefill wants none"


def test_the_last_layer_has_one_graph_whatever_is_wanted():
    """Gemini hung when one rank wanted all states, and so ran a checkpointed layer again at another point."""
    model, cpu = tiny_model("llama"), torch.device("cpu")
    found = [forwards.last_layer_inputs(model, places, cpu)["coach_wanted"].tolist() for places in ([], [0], [2, 0, 2])]
    assert found == [[0], [0], [0, 2]]


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)])
def test_the_fused_norm_is_llamas(dtype, rounding, trains):
    torch.manual_seed(0)
    theirs, results = LlamaRMSNorm(48, eps=0.1), []
    theirs.weight.data.normal_()
    theirs.to(dtype).requires_grad_(trains)
    x, gradient = (torch.randn(2, 2, 9, 48) + 1).to(dtype)
    for norm in (RMSNorm(theirs.weight, 0.1), theirs):
        output = norm(own := x.clone().requires_grad_())
        results.append([output, *torch.autograd.grad(output, [own, norm.weight][: 1 + trains], gradient)])
    for found, expected in zip(*results, strict=True):
        assert found.dtype == dtype
        assert (found - expected).float().norm() < rounding * expected.float().norm()


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "qwen3_moe"])
def test_fused_blocks_give_transformers_gradient(family):
    yarn = {"rope_type": "yarn", "factor": 2.0, "rope_theta": 100.0}  # it scales the rotation
    plain = tiny_model(family, sliding_window=None, rope_parameters=yarn, mlp_only_layers=[0, 1])
    actor, expected = Actor(deepcopy(plain)), plain_log_probs(plain, some_groups())
    with (
        mock.patch.object(fusions, "_rotated", wraps=fusions._rotated) as rotated,
        mock.patch.object(fusions, "_gated", wraps=fusions._gated) as gated,
    ):
        (found := actor(some_groups())).sum().backward()
    expected.sum().backward()
    torch.testing.assert_close(found, expected)
    assert distance(gradients(actor.model), gradients(plain)) < 1e-5
    assert (rotated.call_count, gated.call_count) == (8, 4), "in two layers, forward and backward"


@pytest.mark.parametrize(
    ("family", "options"),
    [("gpt2", {}), ("llama", {"checkpoint": True}), ("qwen3_moe", {"lora_rank": 2, "quantize": "nf4"})],
)
def test_a_dropped_model_frees_its_weights_at_once(family, options):
    actor = deepcopy(Actor(tiny_model(family), **options))
    actor(some_groups()).sum().backward()
    modules = weakref.WeakSet(actor.modules())
    gc.disable()
    try:
        del actor
        assert not list(modules)
    finally:
        gc.enable()


def test_another_activation_is_not_taken_for_silu():
    plain = tiny_model("llama", hidden_act="gelu")
    torch.testing.assert_close(Actor(deepcopy(plain))(some_groups()), plain_log_probs(plain, some_groups()))


def test_only_plain_norms_are_fused():
    counts = [sum(type(own) is RMSNorm for own in Actor(tiny_model(name)).modules()) for name in ("qwen3", "gemma2")]
    assert counts == [9, 0]


@pytest.mark.parametrize("entropy", [False, "logged"])
def test_the_fused_loss_is_torchs(entropy, monkeypatch):
    monkeypatch.setattr(head, "CHUNK_LOGITS", 4 * 50)
    monkeypatch.setattr(head, "_CACHED_LOGITS", 3 * 50)
    torch.manual_seed(0)
    logits, targets, weights = torch.randn(15, 50, requires_grad=True), torch.randint(50, (15,)), torch.randn(15)
    found = head.log_probabilities(torch.clone, logits, targets, 0.7, 50, entropy).view(15, -1)
    drawn = torch.distributions.Categorical(logits=logits / 0.7)
    expected = torch.stack([drawn.log_prob(targets), drawn.entropy().detach()], dim=1)[:, : 1 + bool(entropy)]
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad((weights @ own).sum(), logits) for own in (found, expected)))


@on_x86
@torch.no_grad()
@pytest.mark.parametrize(("library", "dtype"), [("MKL", "float32"), ("oneDNN", "float32"), ("oneDNN", "bfloat16")])
@pytest.mark.parametrize(("inputs", "outputs"), [(256, 300), (250, 8203), (1536, 64)])
def test_a_prepacked_layer_gives_torchs_product_for_any_number_of_rows(library, dtype, inputs, outputs, monkeypatch):
    if prepacking.library_for(dtype := getattr(torch, dtype)) is None:
        pytest.skip("oneDNN has no bf16 on this processor")
    monkeypatch.setattr(prepacking, "library_for", lambda _: library)
    torch.manual_seed(0)
    layer, tolerance = torch.nn.Linear(inputs, outputs, dtype=dtype), 1e-5 if dtype == torch.float32 else 2e-2
    given = [torch.randn(1, rows, inputs, dtype=dtype) for rows in (5, 2, 16, 19, 97, 512)]
    expected = [layer(x) for x in given]
    with prepacking.prepacked(layer), mock.patch("torch.nn.functional.linear", side_effect=AssertionError):
        torch.testing.assert_close([layer(x) for x in given], expected, atol=tolerance, rtol=tolerance)


@on_x86
@pytest.mark.parametrize(
    ("family", "lora_rank", "layers"), [("llama", 0, 9), ("qwen2", 0, 9), ("llama", 2, 15), ("gpt2", 0, 9)]
)
def test_each_round_prepacks_every_weight_once_and_anew(family, lora_rank, layers, monkeypatch):
    monkeypatch.setattr(prepacking, "SMALL_WEIGHT", 0)
    plain, wanted = tiny_model(family, eos_token_id=None, initializer_range=0.3), requests()
    actor = Actor(deepcopy(plain), lora_rank=lora_rank)
    for _ in range(2):
        with mock.patch.object(prepacking, "_prepack", wraps=prepacking._prepack) as prepack:
            found = sample(actor, wanted, do_sample=False)
        assert [response.ids for response in found] == [generate(plain, request.prompt) for request in wanted]
        assert prepack.call_count == layers
        for model in (plain, actor.model):
            next(p for name, p in model.named_parameters() if "mlp" in name).data.neg_()
    assert not any("forward" in vars(layer) for layer in families.linear_layers(actor.model))
