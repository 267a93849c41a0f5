"""Windows, soft caps and sinks in coach's attention, against the whole matrix of scores."""

import math
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from coach import CoachError
from coach.models import Actor, attention, families, packing
from coach.models.attention import AttentionOptions, attend
from coach.models.packing import GroupAttention, VarlenAttention
from tests.models.reference import some_groups
from tests.tiny import tiny_model

CPU = torch.device("cpu")
GROUPS = [[11, 9, 1, 14], [6], [2, 5, 5]]
CASES = {
    "plain": {},
    "window": {"window": 5},
    "window of one": {"window": 1},
    "wide window": {"window": 25, "scale": 0.7},
    "cap": {"softcap": 1.5},
    "sinks": {"sinks": True},
    "window and sinks": {"window": 5, "sinks": True, "scale": 0.7},
    "all": {"window": 7, "softcap": 1.5, "sinks": True, "scale": 0.7},
}


def inputs(groups, case, size=8, **where):
    """Queries, keys, values and options, with two heads to each key."""
    torch.manual_seed(0)
    tokens = sum(map(sum, groups))
    q, k, v = (torch.randn(1, heads, tokens, size).to(**where).requires_grad_() for heads in (4, 2, 2))
    sinks = (torch.randn(4) + 1).to(**where).requires_grad_() if case.get("sinks") else None
    return q, k, v, AttentionOptions(**case | {"sinks": sinks})


def by_definition(groups, q, k, v, options):
    tokens = [
        (group, segment, offset + (lengths[0] if segment else 0))
        for group, lengths in enumerate(groups)
        for segment, length in enumerate(lengths)
        for offset in range(length)
    ]
    group, segment, position = torch.tensor(tokens, device=q.device).T
    behind = position[:, None] - position
    visible = (group[:, None] == group) & ((segment[:, None] == segment) | (segment == 0))
    visible &= (behind >= 0) & (behind < (options.window or len(tokens)))
    scores = q.double() @ k.double().repeat_interleave(2, 1).mT * (options.scale or q.shape[-1] ** -0.5)
    weights = (options.softcap * (scores / options.softcap).tanh() if options.softcap else scores).exp() * visible
    sinks = 0 if options.sinks is None else options.sinks.double().exp()[:, None, None]
    return (weights / (weights.sum(dim=3, keepdim=True) + sinks) @ v.double().repeat_interleave(2, 1)).to(q.dtype)


def assert_right(output, groups, q, k, v, options, rounding=1e-5):
    expected, gradient = by_definition(groups, q, k, v, options), torch.randn_like(output)
    leaves = [q, k, v] + [options.sinks] * (options.sinks is not None)
    results = ([own, *torch.autograd.grad(own, leaves, gradient)] for own in (output, expected))
    for found, wanted in zip(*results, strict=True):
        assert (found - wanted).float().norm() <= rounding * (1 + wanted.float().norm())


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(attention, "CPU_BLOCK_QUERIES", 8)
    monkeypatch.setattr(attention, "BLOCK_SCORES", 4 * 8 * 16)


@pytest.fixture
def flash(monkeypatch):
    """Flash attention's two operators on a CPU, under torch's own `varlen_attn`. It can be given a fault."""
    state = SimpleNamespace(calls=[], fault=None)

    def scores(q, k, starts_q, starts_k, causal, backward, scale=None, window_size_left=-1, window_size_right=-1, **_):
        if state.fault == "not built":
            raise RuntimeError("not built")
        assert causal or window_size_right == 0
        before = window_size_left if window_size_left >= 0 else len(k)
        before += state.fault == "wider window" or (backward and state.fault == "wider window in backward")
        visible = torch.zeros(len(q), len(k), dtype=torch.bool)
        for (a, b), (c, d) in zip(pairwise(starts_q.tolist()), pairwise(starts_k.tolist()), strict=True):
            past = 0 if state.fault == "aligned at the first key" else (d - c) - (b - a)
            visible[a:b, c:d] = torch.ones(b - a, d - c).tril(past).triu(past - before)
        scale = scale or q.shape[-1] ** -0.5
        return (torch.einsum("qhd,khd->hqk", q, k) * scale).masked_fill(~visible, -math.inf), scale

    def forward(q, k, v, starts_q, starts_k, max_q, max_k, dropout, causal, debug, **options):
        assert (starts_q.dtype, max_q, max_k) == (torch.int32, starts_q.diff().max(), starts_k.diff().max())
        state.calls.append(SimpleNamespace(key_heads=k.shape[1], one_tensor=starts_q is starts_k))
        k, v = attention.repeat_heads(q, k, v)
        own, _ = scores(q, k, starts_q, starts_k, causal, False, **options)
        output = torch.einsum("hqk,khd->qhd", own.softmax(dim=2), v).contiguous()
        return output, own.logsumexp(dim=2), *(torch.empty(0) for _ in range(3))

    def backward(gradient, q, k, v, output, lse, starts_q, starts_k, max_q, max_k, dropout, causal, *_, **options):
        heads, (k, v) = k.shape[1], attention.repeat_heads(q, k, v)
        own, scale = scores(q, k, starts_q, starts_k, causal, True, **options)
        weights = (own - lse[..., None]).exp()
        ds = scale * weights * (torch.einsum("qhd,khd->hqk", gradient, v) - (gradient * output).sum(dim=2).T[..., None])
        dk, dv = torch.einsum("hqk,qhd->khd", ds, q), torch.einsum("hqk,qhd->khd", weights, gradient)
        return torch.einsum("hqk,khd->qhd", ds, k), *(part.unflatten(1, (heads, -1)).sum(dim=2) for part in (dk, dv))

    monkeypatch.setattr(packing, "supports", lambda _: True)
    packing._kernel_agrees.cache_clear()
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_flash_attention_forward", forward, "CPU")
        library.impl("_flash_attention_backward", backward, "CPU")
        yield state
    packing._kernel_agrees.cache_clear()


@pytest.mark.parametrize("case", CASES)
def test_segments_in_turn_give_the_definitions_values_and_gradients(case, small_blocks):
    given = inputs(GROUPS, CASES[case])
    assert_right(GroupAttention(GROUPS)(0, *given), GROUPS, *given)


@pytest.mark.parametrize("groups", [GROUPS, [[20], [3]]], ids=["shared prefixes", "rows"])
@pytest.mark.parametrize("case", CASES)
def test_one_variable_length_call_gives_them_too(case, groups, flash, small_blocks):
    given = inputs(groups, CASES[case])
    assert_right(VarlenAttention(groups, CPU)(*given), groups, *given)
    call = SimpleNamespace(key_heads=2 if torch.__version__ >= "2.12" else 4, one_tensor=groups != GROUPS)
    assert flash.calls == ([] if "softcap" in CASES[case] else [call])


@pytest.mark.parametrize("case", ["window", "window and sinks"])
def test_the_kernel_is_checked_once_also_from_a_checkpointed_layer(case, flash):
    given = inputs(GROUPS, CASES[case])
    assert_right(checkpoint(GroupAttention(GROUPS), 0, *given, use_reentrant=False), GROUPS, *given)
    assert len(flash.calls) == 4 + 2


@pytest.mark.parametrize("fault", ["not built", "aligned at the first key", "wider window", "wider window in backward"])
def test_a_kernel_that_fails_or_masks_otherwise_is_not_used(fault, flash, caplog):
    flash.fault, given = fault, inputs(GROUPS, CASES["window"])
    with torch.inference_mode():
        GroupAttention(GROUPS)(0, *given)
    flash.calls.clear()
    assert_right(GroupAttention(GROUPS)(0, *given), GROUPS, *given)
    assert (flash.calls, caplog.text.count("attended to in turn")) == ([], 1)


@pytest.mark.parametrize("case", ["window", "cap", "sinks"])
def test_a_long_row_never_has_all_its_scores_at_once(case, monkeypatch):
    monkeypatch.setattr(attention, "BLOCK_SCORES", 2**17)
    tokens, saved = 1024, {}

    def save(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with mock.patch.object(attention, "_attend_block", wraps=attention._attend_block) as block:
        with saved_tensors_hooks(save, lambda tensor: tensor):
            output = attend(*inputs([[tokens]], CASES[case]))
        output.sum().backward()
    assert max(4 * call.args[0].shape[2] * call.args[1].shape[2] for call in block.call_args_list) <= 2**17
    assert sum(saved.values()) < tokens * tokens, "the scores of four heads in fp32 are 16 times that"


@pytest.mark.parametrize("keyword", [{"position_bias": torch.ones(1)}, {"is_causal": False}])
def test_an_attention_keyword_that_coach_does_not_know_is_refused(keyword):
    actor = Actor(tiny_model("gpt2"))
    block = families.layers_of(actor)[0].attn
    block.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | keyword), with_kwargs=True)
    with pytest.raises(CoachError, match=f"GPT2Attention asks its attention for {next(iter(keyword))}"):
        actor(some_groups())


@pytest.mark.parametrize("family", ["llama", "falcon"])
def test_cudnn_is_off_in_a_forward_and_its_recomputation_and_on_again_after(family, monkeypatch):
    actor, enabled = Actor(tiny_model(family), checkpoint=True), []
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def record(*args, **kwargs):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return sdpa(*args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record)
    actor(some_groups()[1:2]).sum().backward()
    assert (enabled, torch.backends.cuda.cudnn_sdp_enabled()) == ([False] * 4, True)


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "rounding"), [(torch.bfloat16, 3e-2), (torch.float32, 3e-3)])
@pytest.mark.parametrize("size", [64, 256])
@pytest.mark.parametrize("case", ["plain", "window", "cap", "sinks", "window and sinks"])
def test_a_gpu_gives_the_definitions_values_and_gradients(case, size, dtype, rounding):
    groups = [[300, 200, 1, 700], [6], [150]]
    given = inputs(groups, CASES[case] | {"scale": None}, size, device="cuda", dtype=dtype)
    if packing.supports(given[0]):
        assert packing._kernel_agrees(given[0].device, dtype, size, "sinks" in case)
    assert_right(GroupAttention(groups)(0, *given), groups, *given, rounding)
