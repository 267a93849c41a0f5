from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from coach import CoachError
from coach.config.rollouts import SamplingConfig
from coach.data import Continuation, Group
from coach.keys import derive_key
from coach.models import Actor, families
from coach.sampling import ActorSampler, Request, actor_sampler, paged, sampler
from coach.sampling.draw import gumbel_max, truncate
from coach.strategies.world import World
from tests.models.reference import plain_log_probs
from tests.tiny import FAMILIES, VOCAB, tiny_model

PROMPTS = [(5, 6, 7), (9,), tuple(range(20, 37)), (5, 6, 7), (40, 41, 42, 43, 44, 45)]
STOPS = list(range(2, 40))


def requests(prompts=PROMPTS, new_tokens=12):
    return [Request(row, prompt, derive_key("test", row), new_tokens) for row, prompt in enumerate(prompts)]


def sample(actor, wanted=None, tokenizer=None, **settings):
    config = SamplingConfig(**settings)
    stops = {"stop_token_ids": {*actor.stop_ids, *config.stop_token_ids}, "stop_strings": tuple(config.stop_strings)}
    wanted = [replace(request, **stops) for request in wanted or requests()]
    return sampler.sample(ActorSampler(actor, tokenizer), wanted, config, World.alone())


def generate(model, prompt, **options):
    ids = torch.tensor([prompt])
    # `generate` counts positions from 0, and RoBERTa's own forward from after its pad index.
    if offset := families.first_position(model.config):
        options["position_ids"] = torch.arange(len(prompt))[None] + offset
    output = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=12, **options)
    return tuple(output[0, len(prompt) :].tolist())


@pytest.mark.parametrize("penalty", [1.0, 1.5])
@pytest.mark.parametrize("family", [*FAMILIES, "qwen3", "mistral", "gemma2", "granite", "cohere"])
def test_greedy_sampling_equals_generate(family, penalty):
    plain = tiny_model(family, initializer_range=0.3)
    if family == "gemma2":
        plain.set_attn_implementation("eager")
    stops = [0, generate(plain, PROMPTS[0], repetition_penalty=penalty)[3]]  # so that a row ends early
    expected = [generate(plain, prompt, eos_token_id=stops, repetition_penalty=penalty) for prompt in PROMPTS]
    found = sample(Actor(plain), do_sample=False, stop_token_ids=stops, repetition_penalty=penalty)
    assert [response.ids for response in found] == expected
    assert [response.finished for response in found] == [ids[-1] in stops for ids in expected]


@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        ("mamba", {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 2, "initializer_range": 1.0}),
        ("openai-gpt", {"n_embd": 16, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}),
    ],
)
def test_greedy_sampling_without_positions_or_without_a_cache(family, sizes):
    torch.manual_seed(0)
    plain = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, vocab_size=VOCAB, **sizes)).eval()
    expected = [generate(plain, prompt, use_cache=False) for prompt in PROMPTS]
    assert [response.ids for response in sample(Actor(plain), do_sample=False)] == expected


@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_tokens_depend_on_the_key_and_not_on_the_batch_or_the_budgets(family, monkeypatch):
    actor, settings = Actor(tiny_model(family)), {"stop_token_ids": STOPS, "repetition_penalty": 1.2}
    together = sample(actor, **settings)
    assert len({len(response.ids) for response in together}) > 2
    assert together[0] != together[3], "one prompt under two keys"
    assert [sample(actor, [request], **settings)[0] for request in requests()] == together
    monkeypatch.setattr(paged, "PREFILL_TOKENS", 5)
    assert sample(actor, **settings) == together
    assert sample(actor, requests()[::-1], cache_tokens=40, **settings) == together[::-1]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_prompt_is_read_once_and_finished_rows_are_dropped(family):
    actor, shapes = Actor(tiny_model(family)), []
    actor.model.get_input_embeddings().register_forward_hook(lambda _, ids, out: shapes.append(ids[0].numel()))
    found = sample(actor, requests([(5, 6, 7)] * 4 + [(8, 9, 10)] * 4), stop_token_ids=STOPS)
    lengths = [len(response.ids) for response in found]
    # The packed path measures its cache on one token, and leaves each prompt's last token to the decoding step.
    first = [1, 4, 8] if actor.packs else [6]
    assert shapes == first + [sum(length > step for length in lengths) for step in range(1, max(lengths))]


@pytest.mark.parametrize("budget", [64, 10**4])
@pytest.mark.parametrize("family", ["gpt2", "llama", "bloom"])
def test_bursts_give_the_same_tokens_in_fewer_readings(family, budget, monkeypatch):
    actor, wanted = Actor(tiny_model(family)), requests(new_tokens=70)
    settings = {"stop_token_ids": STOPS[:6], "repetition_penalty": 1.2, "cache_tokens": budget}
    with mock.patch.object(ActorSampler, "collect", autospec=True, side_effect=ActorSampler.collect) as step:
        expected, single = sample(actor, wanted, **settings), step.call_count
        monkeypatch.setattr(actor_sampler, "tokens_at_once", lambda _: actor_sampler.BURST)
        assert sample(actor, wanted, **settings) == expected
    assert {response.finished for response in expected} == {False, True}
    assert step.call_count - single < single / 4


def test_each_row_has_its_own_limit():
    wanted = [
        replace(request, max_new_tokens=limit) for request, limit in zip(requests(), (1, 7, 2, 4, 3), strict=True)
    ]
    assert [len(response.ids) for response in sample(Actor(tiny_model("gpt2")), wanted)] == [1, 7, 2, 4, 3]


def test_the_generation_config_gives_its_stop_tokens_and_nothing_else():
    actor = Actor(tiny_model("gpt2"))
    free = sample(actor)
    stops = [free[0].ids[1], free[1].ids[5]]
    actor.model.generation_config.update(
        do_sample=True, top_k=1, temperature=0.1, repetition_penalty=3.0, eos_token_id=stops
    )
    assert [response.ids for response in sample(actor)[:2]] == [free[0].ids[:2], free[1].ids[:6]]


def test_a_stop_string_ends_a_response_across_tokens(tokenizer):
    actor = Actor(tiny_model("gpt2"))
    ids = sample(actor, requests(new_tokens=40))[0].ids
    end = next(i for i in range(3, 40) if (text := tokenizer.decode(ids[i - 2 : i])).isascii() and text.isprintable())
    stopped = sample(actor, requests(new_tokens=40), tokenizer, stop_strings=[tokenizer.decode(ids[end - 2 : end])])[0]
    assert (stopped.ids, stopped.finished) == (ids[:end], True)


def test_the_sampler_sees_a_lora_update():
    actor = Actor(tiny_model("gpt2"), lora_rank=2)
    before = sample(actor, do_sample=False)
    for name, parameter in actor.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_()
    after = sample(actor, do_sample=False)
    assert after != before
    assert after[0].ids == generate(actor.model, PROMPTS[0])


def test_logits_that_are_not_numbers_are_an_error():
    actor = Actor(tiny_model("gpt2"))
    actor.model.transformer.ln_f.bias.data[0] = torch.nan
    with pytest.raises(CoachError, match="logits are not finite"):
        sample(actor)


@pytest.mark.parametrize("over", ["keys", "positions"])
def test_draws_follow_the_softmax(over):
    logits, likely, draws = torch.full((700,), -30.0), [0, 3, 255, 256, 511, 699], 4000
    logits[likely] = torch.tensor([0.3, 0.05, 0.15, 0.2, 0.05, 0.25]).log()
    if over == "keys":
        tokens = gumbel_max(logits.expand(draws, -1), torch.arange(draws), 0)[0].tolist()
    else:
        tokens = [int(gumbel_max(logits[None], torch.tensor([7]), position)[0]) for position in range(draws)]
    counts, expected = Counter(tokens), logits[likely].exp() * draws
    assert sorted(counts) == likely
    assert (
        (torch.tensor([counts[token] for token in likely]) - expected).square() / expected
    ).sum() < 20.5  # p = 0.001


def test_the_temperature_divides_the_logits():
    plain = tiny_model("gpt2", initializer_range=0.3)
    expected = (plain(torch.tensor([[5, 6, 7]])).logits[0, -1] / 0.5).softmax(-1).max(0)
    found = sample(Actor(plain), requests([(5, 6, 7)] * 2000, 1), temperature=0.5)
    share = sum(response.ids[0] == expected.indices for response in found) / 2000
    assert share == pytest.approx(expected.values.item(), abs=0.035)


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (None, 0.3), (None, 0.95), (400, 0.9), (5000, 1.0), (1, 0.5)])
def test_truncation_keeps_what_transformers_keeps(top_k, top_p):
    logits = torch.randn(6, 3000, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 2
    expected = TopKLogitsWarper(top_k or 3000)(None, logits)
    assert torch.equal(truncate(logits, top_k, top_p), TopPLogitsWarper(top_p)(None, expected))


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3}, {"temperature": 0}]
)
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_responses_have_their_log_probabilities_at_the_temperature_and_before_any_truncation(family, settings):
    for prompt, response in zip(PROMPTS, sample(Actor(tiny_model(family)), **settings), strict=True):
        row = [Group(prompt, (Continuation.of(response.ids),))]
        expected = plain_log_probs(tiny_model(family), row, settings.get("temperature") or 1.0)
        assert response.log_probs.tolist() == pytest.approx(expected.tolist(), abs=1e-5)
