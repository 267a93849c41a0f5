"""Scaled contexts."""

import pytest
import torch

from coach.models import Actor, families
from tests import toy
from tests.cli.test_offline import coach, jsonl
from tests.models.reference import plain_log_probs, rows_of, some_groups
from tests.sampling.test_sampler import requests, sample
from tests.tiny import tiny_config, tiny_folder, tiny_model

LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [5.0] * 4, "factor": 4.0}
SCALED = {
    "dynamic": ("llama", {"max_position_embeddings": 12, "rope_parameters": {"rope_type": "dynamic", "factor": 8.0}}),
    "longrope": ("llama", {"rope_parameters": LONGROPE | {"original_max_position_embeddings": 13}}),
    "phi3": ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 13}),
}


def scaled(kind):
    family, changes = SCALED[kind]
    changes = changes | {"rope_parameters": dict(changes["rope_parameters"]), "initializer_range": 0.3}
    return tiny_model(family, **changes)


@pytest.mark.parametrize(
    ("positions", "rope", "limit"),
    [
        (32, {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),  # Qwen2.5's advice
        (40, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),  # Qwen3's
        (128, {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32}, 128),
        (32, {"rope_type": "linear", "factor": 2.0}, 64),
        (32, {"rope_type": "dynamic", "factor": 2.0}, 64),
        (64, LONGROPE | {"original_max_position_embeddings": 32}, 64),
    ],
)
def test_the_length_limit_follows_the_scaling(positions, rope, limit):
    config = tiny_config("qwen2", max_position_embeddings=positions, rope_scaling=dict(rope))
    assert families.position_limit(config) == limit


def test_rows_four_times_as_long_are_read_under_yarn(tmp_path):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    folder = tiny_folder(tmp_path / "base", "qwen2", max_position_embeddings=16, rope_scaling=yarn)
    data = jsonl(tmp_path / "a.jsonl", [{"prompt": "1" * 60, "completion": "234"}])
    coach("sft", pretrain=folder, data=data, output=tmp_path / "run", report=False)
    assert toy.logged(tmp_path / "run")[0]["tokens"] == 4


@pytest.mark.parametrize("kind", SCALED)
def test_a_row_is_scored_as_it_is_alone(kind):
    groups = some_groups()
    alone = [type(group)(group.prefix, (own,)) for group in groups for own in group.continuations]
    assert {ids.shape[1] for ids, _ in rows_of(groups)} >= {12, 14, 37}
    expected = torch.cat([plain_log_probs(scaled(kind), [row]) for row in alone])
    actor = Actor(scaled(kind))
    torch.testing.assert_close(actor(groups), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(torch.cat([actor([row]) for row in alone[::-1]][::-1]), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", SCALED)
def test_a_row_is_sampled_as_it_is_alone(kind):
    prompts = [tuple(range(10, 10 + length)) for length in (2, 8, 11, 30)]
    for prompt, response in zip(
        prompts, sample(Actor(scaled(kind)), requests(prompts, 9), do_sample=False), strict=True
    ):
        # Under longrope all earlier keys change once, at the switch. Under dynamic a cache keeps them as they were.
        ids = scaled(kind).generate(torch.tensor([prompt]), max_new_tokens=9, use_cache=kind == "dynamic")
        assert response.ids == tuple(ids[0, len(prompt) :].tolist())
