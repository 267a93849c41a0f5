"""Bursts of tokens on transformers' own cache."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS

from coach.models import Actor
from coach.sampling import actor_sampler
from coach.sampling.padded import PaddedDecoder
from tests.sampling.test_sampler import PROMPTS, STOPS, requests, sample
from tests.tiny import tiny_model

LONGROPE = {"rope_type": "longrope", "rope_theta": 100.0, "original_max_position_embeddings": 8, "factor": 16.0}
LONGROPE |= {"short_factor": [1.0] * 4, "long_factor": [4.0] * 4}


class Waits(TorchFunctionMode):
    """Records the calls that would wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("__bool__", "__int__", "__index__", "item", "tolist", "nonzero", "tensor", "new_tensor"):
            self.calls.append(func.__name__)
        return func(*args, **kwargs or {})


@pytest.mark.parametrize("prompts", [PROMPTS, [(5, 6, 7), (8, 9, 10)]], ids=["padded", "equal"])
@pytest.mark.parametrize("family", ["bloom", "falcon", "mamba", "qwen3_5_text", "longrope"])
def test_a_burst_gives_the_same_tokens_and_waits_for_nothing(family, prompts, monkeypatch):
    model = tiny_model("llama", rope_parameters=LONGROPE) if family == "longrope" else tiny_model(family)
    actor, wanted, theirs = Actor(model), requests(prompts), dict(ALL_MASK_ATTENTION_FUNCTIONS)
    expected = sample(actor, wanted, stop_token_ids=STOPS[:20])
    step, decode, waits, bursts = PaddedDecoder._step, PaddedDecoder.decode, Waits(), []

    def watched(*args):
        with waits:
            return step(*args)

    monkeypatch.setattr(actor_sampler, "tokens_at_once", lambda _: 5)
    monkeypatch.setattr(PaddedDecoder, "_step", watched)
    monkeypatch.setattr(PaddedDecoder, "decode", lambda *args: bursts.append(1) or decode(*args))
    found = sample(actor, wanted, stop_token_ids=STOPS[:20])
    assert found == expected
    for own, other in zip(found, expected, strict=True):
        torch.testing.assert_close(own.log_probs, other.log_probs)
    batches = len({len(prompt) for prompt in prompts}) if family == "mamba" else 1  # it takes no padding
    assert len(bursts) <= 3 * batches
    assert not waits.calls or family == "longrope", "only rotary frequencies that follow the length are read"
    assert dict(ALL_MASK_ATTENTION_FUNCTIONS) == theirs
