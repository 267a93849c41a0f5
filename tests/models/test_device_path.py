"""What can be checked of the CUDA path without a GPU, and the same on one."""

from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from coach.algorithms import cross_entropy
from coach.config.rollouts import SamplingConfig
from coach.models import Actor, packing
from coach.sampling import ActorSampler, Request
from coach.sampling.actor_sampler import BURST
from coach.strategies import NaiveStrategy, StrategyConfig, base
from coach.trainers.gradients import run_objectives
from tests import toy
from tests.models.reference import distance, gradients, plain_log_probs, some_groups
from tests.sampling.test_sampler import STOPS, requests, sample
from tests.tiny import tiny_model


class Waits(TorchFunctionMode):
    """Counts the copies to the meta device that would wait for a GPU. `tolist` gives ones; other reads raise."""

    count = reads = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ == "tolist" and args[0].is_meta:
            self.reads += 1
            return torch.ones(args[0].shape, dtype=args[0].dtype).tolist()
        result = func(*args, **(kwargs := kwargs or {}))
        if getattr(result, "is_meta", False) and not kwargs.get("non_blocking"):
            self.count += func.__name__ in ("tensor", "new_tensor") or (func.__name__ == "to" and args[0].is_cpu)
        return result


def test_no_micro_batch_waits_for_the_device():
    actor, passes = Actor(tiny_model("llama")).to("meta"), []
    actor.register_forward_hook(lambda *_: passes.append(1))
    axis = SimpleNamespace(size=1, rank=0, all_reduce=lambda sums: torch.zeros(len(sums)))
    world = SimpleNamespace(data=axis, device=torch.device("meta"))
    with Waits() as waits:
        run_objectives(actor, [cross_entropy(some_groups(), "nll")], world, 12)
    assert (len(passes) > 3, waits.count, waits.reads) == (True, 0, 0)


def test_the_sampler_waits_for_the_device_once_in_a_burst():
    config = SamplingConfig(top_p=0.9, repetition_penalty=1.1)
    sampler = ActorSampler(Actor(tiny_model("llama")).to("meta"))
    with sampler.sampling(config):
        for key in (1, 2):
            sampler.submit(Request(key, (key, 5, 6), key, 1 + 2 * BURST))
        with Waits() as waits:
            ended = [[response.id for response in sampler.collect()] for _ in range(3)]
    assert (ended, waits.count, waits.reads) == ([[], [], [1, 2]], 0, 3)


def test_tf32_is_set_where_there_is_a_gpu(monkeypatch, caplog):
    given = []
    monkeypatch.setattr(torch, "set_float32_matmul_precision", given.append)
    monkeypatch.setitem(base.STRATEGIES, "naive", base.StrategyEntry(None, lambda **_: None))
    for gpu, tf32 in ((False, True), (True, False), (True, True)):
        monkeypatch.setattr(torch.cuda, "is_available", lambda gpu=gpu: gpu)
        base.make_strategy(StrategyConfig(tf32=tf32))
    assert (given, caplog.messages) == (["high"], ["tf32 changes nothing without a GPU"])


@pytest.mark.gpu
def test_the_real_kernel_gives_the_cpus_gradient():
    plain, strategy = tiny_model("llama", head_dim=32), NaiveStrategy(precision="bf16")
    assert packing._kernel_agrees(strategy.device, torch.bfloat16, 32)
    actor, optim = strategy.prepare(toy.with_adam(Actor(deepcopy(plain))))
    run_objectives(actor, [cross_entropy(some_groups(), "nll")], strategy.world, 4096, optim)
    (-plain_log_probs(plain, some_groups()).mean()).backward()
    assert distance(toy.whole_gradients(optim), gradients(plain, "model.")) < 5e-2


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_a_gpu_samples_the_cpus_tokens(family):
    actor, wanted = Actor(tiny_model(family)), requests(new_tokens=70)
    settings = {"stop_token_ids": STOPS[:6], "repetition_penalty": 1.2, "top_p": 0.9}
    expected = sample(actor, wanted, **settings)
    assert sample(actor.cuda(), wanted, **settings) == expected
