"""The self-checks of a large model run on a narrow copy, and find what they would on the model."""

import sys
from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch
from transformers.integrations import hub_kernels
from transformers.models.qwen3_5 import modeling_qwen3_5

from coach import CoachError
from coach.models import Actor, Critic, RewardModel, families, scorer
from tests.tiny import tiny_model


def wide_model(family, **changes):
    return tiny_model(family, **{"hidden_size": 128, "num_attention_heads": 8, "vocab_size": 2048} | changes)


def findings(model):
    return model._head_is_known, {name for name, weight in model.named_parameters() if not weight.requires_grad}


@pytest.fixture
def checked(monkeypatch):
    """The widths of the models that were checked. Every model counts as large."""
    widths, check = [], scorer.Scorer._check

    def recorded(self):
        widths.append(self.model.config.get_text_config().hidden_size)
        return check(self)

    monkeypatch.setattr(scorer.Scorer, "_check", recorded)
    monkeypatch.setattr(scorer, "SMALL_MODEL", 0)
    monkeypatch.setattr(scorer, "_verdicts", {})
    return widths


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama", Actor, {"lora_rank": 2, "lora_train_tokens": [2000], "checkpoint": True}),
        ("gpt2", Critic, {}),
        ("roberta", RewardModel, {}),
        ("gemma3", Actor, {}),
        ("qwen3_5", Critic, {}),
        ("qwen3_moe", Actor, {"lora_rank": 2}),
        ("mamba", Actor, {"lora_rank": 2}),
    ],
)
def test_the_copy_gives_the_verdict_of_the_model_and_draws_nothing(checked, monkeypatch, family, kind, options):
    narrow = kind(wide_model(family), **options)
    after = torch.get_rng_state()
    assert checked == [48]
    monkeypatch.setattr(scorer, "SMALL_MODEL", 2**40)
    whole = kind(wide_model(family), **options)
    assert checked == [48, 128] and after.equal(torch.get_rng_state())
    assert findings(narrow) == findings(whole)
    assert bool(findings(narrow)[1]) == (family not in ("gpt2", "roberta"))


def test_an_encoder_that_was_made_causal_has_a_copy_too(checked):
    assert Actor(wide_model("roberta", is_decoder=False)).packs and checked == [48]


def test_equal_configs_are_checked_once(checked):
    for seed, changes in enumerate([{}, {}, {"rms_norm_eps": 0.1}]):
        Actor(wide_model("llama", seed=seed, **changes))
    assert checked == [48, 48]


def test_the_copy_shows_wrong_positions_and_an_unknown_cap(checked, monkeypatch):
    monkeypatch.setattr(families, "_CAPS", ())
    assert not Actor(wide_model("gemma2", final_logit_softcapping=30.0))._head_is_known
    assert checked == [48]
    monkeypatch.setattr(families, "first_position", lambda config: 0)
    with pytest.raises(CoachError, match="differently in a batch than alone"):
        Actor(wide_model("roberta"))


def test_a_model_that_was_changed_in_memory_is_checked_itself(checked, caplog):
    Actor(wide_model("llama"))
    hooked, broken = wide_model("llama"), wide_model("llama")
    hooked.model.embed_tokens.register_forward_hook(lambda _, inputs, output: output + output.mean(dim=1, keepdim=True))
    with pytest.raises(CoachError, match="looks at later tokens"):
        Actor(hooked)
    assert "other modules or hooks than its config describes" in caplog.text
    broken.model.norm.weight.data[0] = torch.nan
    with pytest.raises(CoachError, match="NaN or infinite"):
        Actor(broken)
    assert checked == [48, 128, 128]


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_the_copy_shows_that_a_family_cannot_be_quantised(checked):
    Actor(wide_model("llama"), lora_rank=2, quantize="nf4")
    assert checked == [48]
    with pytest.raises(CoachError, match="cannot be quantised"):
        Actor(wide_model("mamba"), lora_rank=2, quantize="nf4")


def test_a_models_own_code_is_copied_too(checked):
    model = wide_model("llama")

    class Own(type(model)):
        def __init__(self, config):
            super().__init__(config)
            self.spare = torch.nn.Linear(config.hidden_size, 1, bias=False)

        def forward(self, position_ids=None, **inputs):
            output = super().forward(position_ids=position_ids, **inputs)
            output.logits = 2 * output.logits
            return output

    assert findings(Actor(Own(model.config))) == (False, {"model.spare.weight"})
    assert checked == [48]


def test_a_heads_unused_weights_are_frozen():
    (head := torch.nn.Linear(32, 1)).spare = torch.nn.Parameter(torch.ones(1))
    assert findings(Critic(tiny_model("llama"), head))[1] == {"value_head.spare"}


def test_installed_cuda_kernels_get_none_of_the_hosts_tensors(monkeypatch):
    def needs_cuda(*args, **kwargs):
        raise RuntimeError("Expected x.is_cuda() to be true")

    monkeypatch.setitem(sys.modules, "causal_conv1d", SimpleNamespace(causal_conv1d_fn=needs_cuda))
    monkeypatch.setattr(hub_kernels, "_PACKAGE_SUPPORTED_DEVICES", {}, raising=False)  # as in transformers 5.17
    decorate = hub_kernels.use_kernel_func_from_hub_with_fallback("causal_conv1d_fn", "causal_conv1d")
    reference = modeling_qwen3_5.causal_conv1d_fn
    monkeypatch.setattr(modeling_qwen3_5, "causal_conv1d_fn", decorate(getattr(reference, "__wrapped__", reference)))
    actor = Actor(tiny_model("qwen3_5_text"))
    with pytest.raises(RuntimeError, match="is_cuda"):  # training gets the kernel
        actor.model(input_ids=torch.tensor([[1, 2, 3]]))
