"""The decoding step keeps its shapes, and the cache is filled with as many rows as it can finish."""

from collections import Counter
from unittest import mock

import pytest
import torch

from coach.config.rollouts import SamplingConfig
from coach.keys import derive_key
from coach.models import Actor
from coach.sampling import ActorSampler, Request, actor_sampler, sampler, step
from coach.sampling.paged import PagedDecoder
from coach.sampling.step import BUCKETS, DecodingStep
from coach.strategies.world import World
from tests.sampling.test_sampler import STOPS, requests, sample
from tests.tiny import VOCAB, tiny_model


def test_the_step_traces_whole_and_once_for_each_bucket(monkeypatch):
    actor, traces = Actor(tiny_model("llama"), lora_rank=2), []
    config, kept = SamplingConfig(repetition_penalty=1.2, top_k=50, temperature=0.8), ActorSampler(actor)

    def count(graph, inputs):
        traces.append(graph)
        return graph

    traced, buckets = torch.compile(DecodingStep.run, backend=count, fullgraph=True, dynamic=False), set()

    def run(self, size, config):
        buckets.add(size)
        return traced(self, size, config)

    for rows, longest in ((3, 9), (7, 150), (5, 70)):
        for name, parameter in actor.named_parameters():
            if "lora_B" in name:
                parameter.data.normal_(std=0.1)
        prompts = [tuple(range(2, 3 + row * longest // rows)) for row in range(rows)]
        wanted = [Request(row, ids, derive_key(rows, row), 3 + row, STOPS[:9]) for row, ids in enumerate(prompts)]
        expected = sampler.sample(ActorSampler(actor), wanted, config, World.alone())
        with monkeypatch.context() as patch:
            patch.setattr(DecodingStep, "run", run)
            patch.setattr(DecodingStep, "bucket", lambda _, rows: next(size for size in BUCKETS[1:] if size >= rows))
            assert sampler.sample(kept, wanted, config, World.alone()) == expected
    assert (len(traces), buckets) == (2, {4, 8})


@pytest.mark.parametrize("burst", [1, 16])
def test_the_host_finds_the_stop_tokens_that_the_step_has_no_room_for(burst, monkeypatch):
    actor = Actor(tiny_model("llama"))
    free = sample(actor, requests(new_tokens=40))
    monkeypatch.setattr(actor_sampler, "tokens_at_once", lambda _: burst)
    assert len(STOPS) > step._STOP_TOKENS
    for whole, cut in zip(free, sample(actor, requests(new_tokens=40), stop_token_ids=STOPS), strict=True):
        assert cut.ids == whole.ids[: next((at + 1 for at, token in enumerate(whole.ids) if token in STOPS), None)]


def test_a_sampler_follows_its_model_to_another_type():
    actor = Actor(tiny_model("llama"))
    kept = ActorSampler(actor)
    sampler.sample(kept, requests(), SamplingConfig(), World.alone())
    found = sampler.sample(kept, requests(), SamplingConfig(), World.alone()), actor.bfloat16()
    assert found[0] == sample(Actor(tiny_model("llama")), stop_token_ids=[])
    sampler.sample(kept, requests(), SamplingConfig(), World.alone())
    assert {layer.dtype for layer in kept.step.cache.layers.values()} == {torch.bfloat16}


def scheduled(wanted, budget):
    """The responses, the rows of each decoding step, and the share of all tokens that went through the model twice."""
    actor, rows, tokens = Actor(tiny_model("llama", max_position_embeddings=8192)), [], Counter()
    decode, prefill = DecodingStep.decode, PagedDecoder._prefill

    def counting_decode(self, running, *args):
        rows.append(len(running))
        return decode(self, running, *args)

    def counting_prefill(self, new):
        tokens["again"] += sum(count for row, count in new.items() if row.log_probs)
        prefill(self, new)

    with (
        mock.patch.object(DecodingStep, "decode", counting_decode),
        mock.patch.object(PagedDecoder, "_prefill", counting_prefill),
    ):
        responses = sampler.sample(ActorSampler(actor), wanted, SamplingConfig(cache_tokens=budget), World.alone())
    return responses, rows, tokens["again"] / sum(len(response.ids) for response in responses)


@pytest.mark.parametrize("spread", ["none", "wide"])
@pytest.mark.parametrize("scale", [8, pytest.param(1, marks=pytest.mark.slow)])
def test_rows_join_by_their_expected_length_and_few_tokens_are_computed_twice(scale, spread, monkeypatch):
    """512 responses of about 1,000 tokens, under a limit of 4,096 and in a cache of 204,800. CI scales that down."""
    count, limit, mean, budget = 512 // scale, 4096 // scale, 1000 // scale, 204800 // scale**2
    generator = torch.Generator().manual_seed(0)
    factors = torch.empty(count).normal_(1, 0.05, generator=generator)
    factors = factors if spread == "none" else torch.empty(count).exponential_(generator=generator)
    lengths = (factors * mean).clamp(1, limit).long().tolist()
    monkeypatch.setattr("coach.sampling.paged.LOOKAHEAD", 128 // scale)
    monkeypatch.setattr("coach.sampling.actor_sampler.page_tokens", lambda _: 64 // scale)
    monkeypatch.setattr(ActorSampler, "_stops", lambda _, row, new: len(row.log_probs) + 1 == lengths[row.request.id])
    prompts = [tuple(2 + (row + at) % (VOCAB - 2) for at in range(64 // scale)) for row in range(count)]
    wanted = [Request(row, prompt, row, limit, stop_strings=("",)) for row, prompt in enumerate(prompts)]
    responses, rows, twice = scheduled(wanted, budget)
    print(f"{max(rows)} rows at most, {sum(n * n for n in rows) / sum(rows):.0f} for the mean token; {twice:.1%} twice")
    assert [len(response.ids) for response in responses] == lengths
    assert max(rows) >= count // 4
    assert twice < 0.1
