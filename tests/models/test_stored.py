"""Weights that stay in their files, and weights that are drawn from the seed."""

from contextlib import nullcontext
from copy import deepcopy

import pytest
import torch
from transformers import core_model_loading

from coach import CoachError
from coach.models import Actor, Critic, RewardModel, loading, origin, stored
from coach.strategies import NaiveStrategy
from tests import toy
from tests.models.reference import some_groups, wake_adapters
from tests.tiny import FAMILIES, tiny_config, tiny_model


def half_folder(path, family="llama"):
    tiny_model(family).bfloat16().save_pretrained(path)
    return path


def types_held(model):
    return {stored.data_of(p).dtype for name, p in model.model.named_parameters() if "lora_" not in name}


@pytest.mark.parametrize("family", [*FAMILIES, "gemma2", "mixtral"])
def test_building_a_model_widens_nothing_and_using_it_gives_fp32_results(tmp_path, family):
    half_folder(tmp_path, family)
    for kind, options in ((Actor, {"checkpoint": True}), (Critic, {"lora_rank": 2})):
        strategy = NaiveStrategy()
        eager = kind.from_pretrained(tmp_path, **options)
        with NaiveStrategy().model_init_context():
            lazy = deepcopy(kind.from_pretrained(tmp_path, **options))
        toy.with_adam(lazy)
        assert types_held(lazy) == {torch.bfloat16} and types_held(eager) == {torch.float32}
        assert [p.requires_grad for p in lazy.parameters()] == [p.requires_grad for p in eager.parameters()]
        torch.testing.assert_close(deepcopy(lazy)(some_groups()), eager(some_groups()))
        assert toy.same_bits(*(strategy.prepare(model).state_dict() for model in (lazy, eager)))


@pytest.mark.parametrize(("half", "lazy"), [(True, True), (True, False), (False, True)])
def test_transformers_is_patched_only_to_keep_half_precision(tmp_path, monkeypatch, half, lazy):
    tiny_model("llama").to(torch.bfloat16 if half else torch.float32).save_pretrained(tmp_path)
    if not (half and lazy):  # a release without that function would then do
        monkeypatch.setattr(stored, "core_model_loading", None)
    original = core_model_loading._materialize_copy
    with stored.keeping() if lazy else nullcontext():
        weight = loading.load_language_model(tmp_path).lm_head.weight
    assert stored.data_of(weight).dtype == (torch.bfloat16 if half and lazy else torch.float32)
    assert core_model_loading._materialize_copy is original


def test_a_fingerprint_is_the_same_in_bf16_as_in_fp32():
    weights = [torch.randn(2**20 + 2**11).bfloat16(), torch.full((2**12,), -0.0).bfloat16(), torch.ones(7).bfloat16()]
    assert origin._fingerprint(weights) == origin._fingerprint(weight.float() for weight in weights)


def test_a_change_before_prepare_is_exact_and_reaches_no_copy(tmp_path):
    with NaiveStrategy().model_init_context():
        actor = Actor.from_pretrained(half_folder(tmp_path))
    copy, new = deepcopy(actor), Actor(tiny_model("llama", seed=1)).state_dict()
    actor.load_state_dict(new)
    assert toy.same_bits(actor.state_dict(), new)
    assert toy.same_bits(copy.state_dict(), Actor.from_pretrained(tmp_path).state_dict())


def test_an_adapter_with_modules_that_train_in_full_loads_exactly(tmp_path):
    strategy = NaiveStrategy()
    actor = Actor.from_pretrained(half_folder(tmp_path / "base"), lora_rank=2, lora_train_modules=["norm"])
    wake_adapters(actor).model.model.norm.weight.data += 1e-4
    strategy.save_adapter(strategy.prepare(toy.with_adam(deepcopy(actor)))[0], tmp_path / "adapter")
    with strategy.model_init_context():
        loaded = Actor.from_pretrained(tmp_path / "adapter")
    assert stored.data_of(loaded.model.lm_head.weight).dtype == torch.bfloat16
    assert toy.same_bits(loaded.state_dict(), actor.state_dict())


@pytest.mark.parametrize("kind", [Actor, RewardModel])
def test_weights_from_scratch_depend_on_the_seed_alone(tmp_path, kind):
    tiny_config("llama").save_pretrained(tmp_path)

    def drawn():
        return kind.from_pretrained(tmp_path, from_scratch=True).model.state_dict()

    NaiveStrategy(seed=1)
    first, second = drawn(), drawn()
    NaiveStrategy(seed=2)
    assert toy.same_bits(first, second) and not toy.same_bits(first, drawn())
    with pytest.raises(CoachError, match="no weights: pass --from_scratch"):
        kind.from_pretrained(tmp_path)
