"""The key-value cache that is really allocated, against `cache_tokens`."""

from unittest import mock

import pytest
import torch

from coach.models import Actor
from coach.sampling import ActorSampler
from coach.sampling.pages import Cache
from tests.sampling.test_sampler import requests, sample
from tests.tiny import tiny_model


def allocated_bytes(cache):
    """Of the storage behind coach's tensors or transformers', so that a view cannot hide any."""
    if isinstance(cache, Cache):
        tensors = cache.layers.values()
    else:
        tensors = [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors)


def sample_and_measure(actor, wanted, budget):
    """The responses, and the most that the cache took after any forward pass, in tokens."""
    config, step, sizes = actor.model.config, ActorSampler.collect, []
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    values = 2 * config.num_hidden_layers * heads * config.hidden_size // config.num_attention_heads

    def measuring(batch):
        ended = step(batch)
        sizes.append(allocated_bytes(batch._decoder._cache))
        return ended

    with mock.patch.object(ActorSampler, "collect", measuring):
        responses = sample(actor, wanted, cache_tokens=budget)
    return responses, max(sizes) // (values * torch.float32.itemsize)


@pytest.mark.parametrize(
    ("family", "count", "length"),
    [("llama", 30, 24), ("bloom", 30, 24), pytest.param("llama", 256, 1024, marks=pytest.mark.slow)],
)
def test_responses_stay_within_a_tenth_of_their_tokens_and_are_the_same(family, count, length):
    actor = Actor(tiny_model(family, eos_token_id=None, max_position_embeddings=2048))
    wanted = requests([(2 + row, *range(7)) for row in range(count)], length)
    budget = count * length // 10
    expected, whole = sample_and_measure(actor, wanted, 10**9)
    found, held = sample_and_measure(actor, wanted, budget)
    print(f"{held:,} tokens under a budget of {budget:,}, and {whole:,} without one")
    assert {len(response.ids) for response in expected} == {length}
    assert budget // 2 < held <= budget < count * length <= whole
    assert found == expected
