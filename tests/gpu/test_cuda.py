"""What only a CUDA device can show of single parts. `make test-gpu` runs these with its own checks."""

from copy import deepcopy

import pytest
import torch

from coach.algorithms import cross_entropy
from coach.models import Actor, packing
from coach.strategies import NaiveStrategy
from coach.trainers.gradients import run_objectives
from tests import toy
from tests.models.reference import distance, gradients, plain_log_probs, some_groups
from tests.sampling.test_sampler import STOPS, requests, sample
from tests.tiny import tiny_model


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
