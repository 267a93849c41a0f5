"""Where an engine's weights lie, what `prepare` sends between ranks, and steps in batches of tensors."""

from copy import deepcopy
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

from coach.models import Actor, quantize
from coach.strategies import batches, engine
from tests import toy
from tests.models.reference import some_groups
from tests.tiny import tiny_model


def step(strategy, model, optimizer):
    for seed in range(2):
        with model.engine.accumulating():
            strategy.backward(model(some_groups(seed)).mean(), model, optimizer)
    strategy.backward(model(some_groups(2)).mean(), model, optimizer)
    return strategy.optimizer_step(optimizer, max_grad_norm=0.1)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("name", toy.STRATEGIES)
def test_gathered_weights_keep_their_addresses_or_their_places_in_one_buffer(name, lora_rank):
    strategy = toy.strategy_named(name, "bf16")
    model, optimizer = strategy.prepare(toy.with_adam(Actor(tiny_model("llama"), lora_rank=lora_rank)))
    model.engine.emulated = False  # a processor without bf16 would sample on copies in fp32

    def gather():
        with model.engine.gathered() as whole:
            return whole, {key: weight.data for key, weight in whole.named_parameters()}

    module, before = gather()
    step(strategy, model, optimizer)
    model.load_state_dict(state := Actor(tiny_model("llama", seed=1), lora_rank=lora_rank).state_dict())
    again, after = gather()
    moves = {after[key].data_ptr() - before[key].data_ptr() for key in before}
    assert again is module and len(moves - {0}) == (name in ("fsdp", "colossalai_gemini"))
    assert all(weight.cpu().equal(state[key].bfloat16()) for key, weight in after.items())


def test_a_load_does_not_write_to_the_file_that_another_model_reads(tmp_path):
    tiny_model("llama").bfloat16().save_pretrained(tmp_path)
    strategy = toy.strategy_named("naive", "bf16")
    with strategy.model_init_context():
        actor = Actor.from_pretrained(tmp_path)
    one, other = strategy.prepare(deepcopy(actor), actor)
    for seed in (1, 2):
        one.load_state_dict(Actor(tiny_model("llama", seed)).state_dict())
    assert toy.same_bits(other.state_dict(), Actor.from_pretrained(tmp_path).state_dict())


@pytest.mark.parametrize("rank", [0, 1, 2])
def test_only_tensors_that_differ_between_ranks_are_sent(rank):
    held = [[torch.ones(3).bfloat16(), torch.tensor(7), torch.zeros(999), torch.ones(2)] for _ in range(3)]
    held[1][2][500], held[2][3] = -0.0, torch.ones(2).half()
    hashes, sent = [[(tensor.dtype, engine._hash(tensor)) for tensor in tensors] for tensors in held], []

    def broadcast(tensor):
        sent.append(tensor.copy_(held[0][2 + len(sent)]).numel())

    addresses = [tensor.data_ptr() for tensor in held[rank]]
    engine._take_rank_0s(held[rank], SimpleNamespace(rank=rank, size=3, each=lambda _: hashes, broadcast=broadcast))
    assert sent == [999, 2]
    assert [(tensor.dtype, engine._hash(tensor)) for tensor in held[rank]] == hashes[0]
    assert sum(tensor.data_ptr() != address for tensor, address in zip(held[rank], addresses, strict=True)) == bool(
        rank
    )


def test_batches_are_bounded_and_change_no_bit(monkeypatch):
    found = []
    for values, count in ((0, 21), (2**12, 7), (2**30, 1)):
        for limit in ("_HOST_VALUES", "_DEVICE_VALUES"):
            monkeypatch.setattr(batches, limit, values)
        strategy = toy.strategy_named("naive", "bf16")
        model, optimizer = strategy.prepare(toy.with_adam(Actor(tiny_model("llama"))))
        assert len(list(batches.batches(dict(model.named_parameters())))) == count
        found.append(([step(strategy, model, optimizer) for _ in range(2)], model.state_dict()))
    assert all(norms == found[0][0] and toy.same_bits(state, found[0][1]) for norms, state in found)


@pytest.mark.gpu
def test_the_norm_on_a_gpu_is_that_of_the_whole_gradient():
    strategy = toy.strategy_named("naive", "bf16")
    model, optimizer = strategy.prepare(toy.with_adam(Actor(tiny_model("llama"))))
    strategy.backward(model(some_groups()).mean(), model, optimizer)
    expected = torch.cat(list(model.engine.gradients().values())).double().norm().item()
    assert model.engine.gradient_norm() == pytest.approx(expected, rel=1e-5)


@pytest.mark.gpu
def test_offloaded_weights_are_pinned():
    strategy = toy.strategy_named("fsdp", "bf16", offload=True)
    (model, _), frozen = strategy.prepare(toy.with_adam(Actor(tiny_model("llama"))), Actor(tiny_model("llama")))
    assert all(shard.master.is_pinned() for shard in model.engine.shards())
    assert all(weight.is_pinned() for weight in frozen.parameters())


@pytest.mark.gpu
@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_a_gpu_packs_what_the_host_would(monkeypatch):
    on_gpu = quantize.Nf4(weight := torch.randn(300, 70).bfloat16())
    monkeypatch.setattr(quantize, "compute_device", lambda: torch.device("cpu"))
    on_host = quantize.Nf4(weight)
    assert on_gpu.scales.equal(on_host.scales) and (on_gpu.codes != on_host.codes).float().mean() < 1e-3


@pytest.mark.gpu
def test_a_model_that_is_checked_whole_multiplies_on_the_gpu(tmp_path):
    tiny_model("gemma3").bfloat16().save_pretrained(tmp_path)
    eager, allocations = Actor.from_pretrained(tmp_path), torch.cuda.memory_stats().get("allocation.all.allocated", 0)
    with toy.strategy_named("naive").model_init_context():
        lazy = Actor.from_pretrained(tmp_path)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] > allocations
    assert [p.requires_grad for p in lazy.parameters()] == [p.requires_grad for p in eager.parameters()]
