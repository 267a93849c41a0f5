import json
from copy import deepcopy

import loralib
import peft
import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from coach import CoachError, models
from coach.models import Actor, Critic, RewardModel, lora
from coach.strategies import NaiveStrategy
from tests import toy
from tests.models.reference import plain_log_probs, plain_scores, rows_of, some_groups, wake_adapters
from tests.tiny import FAMILIES, tiny_config, tiny_folder, tiny_model

GROUPS = some_groups()


def trained(model):
    """As if it had trained: everything that may move has."""
    torch.manual_seed(2)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.add_(torch.randn_like(parameter) / 20)
    return model


def test_the_defaults_adapt_every_linear_layer_of_the_body_conv1d_included():
    layers = lora.adapters(Actor(tiny_model("gpt2"), lora_rank=4).model)
    names = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
    assert list(layers) == [f"transformer.h.{block}.{name}" for block in (0, 1) for name in names]
    assert all(isinstance(layer, loralib.Linear) and layer.scaling == 2 for layer in layers.values())


@pytest.mark.parametrize("family", FAMILIES)
def test_the_reference_is_the_actor_with_its_adapter_off(family):
    actor, expected = wake_adapters(Actor(tiny_model(family), lora_rank=4)), plain_log_probs(tiny_model(family), GROUPS)
    assert actor.holds_reference
    torch.testing.assert_close(actor(GROUPS, reference=True), expected)
    assert (actor(GROUPS) - expected).abs().max() > 0.01


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"lora_train_bias": "all"}),
        ("opt", {"lora_train_bias": "lora_only", "lora_targets": ["q_proj", "fc1"]}),
        ("llama", {"lora_train_modules": ["norm", "lm_head", "o_proj"], "lora_alpha": 3}),
        ("gpt2", {"lora_train_modules": ["lm_head"]}),
        ("roberta", {"lora_train_modules": ["lm_head"], "lora_train_bias": "all"}),
    ],
)
def test_what_trains_beside_the_adapters_is_exported_and_loaded_again(tmp_path, family, options):
    base = tiny_folder(tmp_path / "base", family)
    actor, strategy = trained(Actor.from_pretrained(base, lora_rank=2, **options)), NaiveStrategy()
    assert not actor.holds_reference
    strategy.save_model(actor, tmp_path / "model")
    strategy.save_adapter(actor, tmp_path / "adapter")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    adapted = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    again = Actor.from_pretrained(tmp_path / "adapter")
    for found in (plain_log_probs(merged, GROUPS), plain_log_probs(adapted, GROUPS), again(GROUPS)):
        torch.testing.assert_close(found, actor(GROUPS), atol=1e-5, rtol=0)


def test_a_loaded_adapter_trains_on_and_is_part_of_the_reference(tmp_path):
    base = AutoModelForCausalLM.from_pretrained(tiny_folder(tmp_path / "base", "llama"))
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=["q_proj"], init_lora_weights=False, use_rslora=True)
    (theirs := peft.get_peft_model(base, config)).save_pretrained(tmp_path / "adapter")
    actor = trained(Actor.from_pretrained(tmp_path / "adapter", lora_rank=4))
    assert actor.holds_reference
    torch.testing.assert_close(actor(GROUPS, reference=True), plain_log_probs(theirs, GROUPS))
    assert not torch.allclose(actor(GROUPS), actor(GROUPS, reference=True))
    assert len(lora.adapters(Critic.from_pretrained(tmp_path / "adapter"))) == 2
    with pytest.raises(CoachError, match="adapters already, of rank 4"):
        Actor.from_pretrained(tmp_path / "adapter", lora_rank=8)
    file = tmp_path / "adapter" / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    with pytest.raises(CoachError, match="not a plain LoRA adapter"):
        Actor.from_pretrained(tmp_path / "adapter")


def test_eval_and_exporting_leave_the_live_weights_alone(tmp_path):
    strategy = NaiveStrategy(precision="fp32")
    actor, optim = strategy.prepare(toy.with_adam(wake_adapters(Actor(tiny_model("gpt2"), lora_rank=4))))
    before, outputs = actor.state_dict(), actor(GROUPS)
    strategy.save_model(actor.eval(), tmp_path / "model")
    assert toy.same_bits(actor.state_dict(), before)
    assert torch.equal(actor.train()(GROUPS), outputs)
    strategy.backward(-actor(GROUPS).mean(), actor, optim)
    strategy.optimizer_step(optim)
    assert actor(GROUPS).mean() > outputs.mean()


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("family", FAMILIES)
def test_a_reward_model_scores_the_same_after_reloading(tmp_path, family, lora_rank):
    base, strategy = tiny_folder(tmp_path / "base", family, pad_token_id=1), NaiveStrategy()
    model = trained(RewardModel.from_pretrained(base, lora_rank=lora_rank))
    strategy.save_model(model, tmp_path / "model")
    if lora_rank:
        strategy.save_adapter(model, tmp_path / "adapter")
    for folder in ["model", "adapter"][: 1 + bool(lora_rank)]:
        torch.testing.assert_close(RewardModel.from_pretrained(tmp_path / folder)(GROUPS), model(GROUPS))
        auto = AutoModel if family == "roberta" else AutoModelForSequenceClassification
        plain = auto.from_pretrained(tmp_path / "model" if folder == "model" else base, num_labels=1)
        plain = plain if folder == "model" else peft.PeftModel.from_pretrained(plain, tmp_path / folder)
        if family == "roberta":  # its classifier reads the first token, so the head lies beside the body
            found = plain_scores(plain, model.value_head, GROUPS)
        else:
            found = torch.cat([plain(input_ids=ids).logits[0] for ids, _ in rows_of(GROUPS)])
        torch.testing.assert_close(found, model(GROUPS))


def test_a_head_with_a_bias_survives_saving(tmp_path):
    critic = Critic(tiny_model("gpt2"), torch.nn.Linear(32, 1))
    NaiveStrategy().save_model(critic, tmp_path / "critic")
    torch.testing.assert_close(Critic.from_pretrained(tmp_path / "critic")(GROUPS), critic(GROUPS))


@pytest.mark.parametrize("role", ["Actor", "Critic", "RM"])
@pytest.mark.parametrize(
    ("prefix", "family"), list(zip(["GPT", "BLOOM", "OPT", "RoBERTa", "Llama"], FAMILIES, strict=True))
)
def test_family_entries_survive_a_copy_and_a_move(tmp_path, prefix, family, role):
    kind = getattr(models, prefix + role)
    for model in (kind(None, tiny_config(family), True, 2, "all"), kind(tiny_folder(tmp_path, family), lora_rank=2)):
        copy = deepcopy(wake_adapters(model)).to("cpu")
        assert torch.equal(copy(GROUPS), model(GROUPS))
        assert not torch.equal(trained(copy)(GROUPS), model(GROUPS))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda _: Actor(tiny_model("gpt2"), lora_rank=2, lora_targets=["q_proj"]),
            "no module 'q_proj'; it has .*c_attn",
        ),
        (lambda _: Actor(tiny_model("gpt2"), lora_rank=2, lora_targets=["wte"]), "not a linear layer"),
        (lambda _: Actor(tiny_model("gpt2"), lora_alpha=4), "no effect without lora_rank"),
        (lambda _: Actor(tiny_model("gpt2").base_model), "language-modelling head"),
        (lambda folder: models.LlamaActor(folder), "takes a llama model, but .* is a gpt2"),
        (lambda folder: Actor.from_pretrained(f"{folder}/nothing"), "cannot load the model .*nothing"),
    ],
)
def test_mistakes_are_named(gpt2_folder, build, message):
    with pytest.raises(CoachError, match=message):
        build(gpt2_folder)


def test_a_folder_that_lacks_weights_or_a_tokenizer_is_refused(tmp_path):
    tiny_model("llama").base_model.save_pretrained(tmp_path)
    with pytest.raises(CoachError, match=r"lacks weights.*lm_head"):
        Actor.from_pretrained(tmp_path)
    tiny_model("gpt2").save_pretrained(tmp_path)
    with pytest.raises(CoachError, match="has no tokenizer"):
        models.load_tokenizer(tmp_path)


def test_falcons_own_linear_layers_get_adapters():
    config = AutoConfig.for_model("falcon", vocab_size=300, hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    plain = AutoModelForCausalLM.from_config(config).eval()
    actor = Actor(deepcopy(plain), lora_rank=2)
    assert len(lora.adapters(actor)) == 4
    torch.testing.assert_close(actor(GROUPS), plain_log_probs(plain, GROUPS))


def test_a_model_given_in_half_precision_is_held_in_fp32():
    half = tiny_model("llama").bfloat16()
    expected = plain_log_probs(deepcopy(half).float(), GROUPS)
    torch.testing.assert_close(Actor(half, lora_rank=2)(GROUPS), expected)


def test_load_model_keeps_an_adapters_base_scale_and_reference_right(tmp_path):
    one, other = (tiny_folder(tmp_path / str(seed), seed=seed) for seed in (0, 1))
    strategy = NaiveStrategy(precision="fp32")
    strategy.save_adapter(source := trained(Actor.from_pretrained(other, lora_rank=2)), tmp_path / "adapter")
    strategy.save_model(source, tmp_path / "state.pt")
    with pytest.raises(CoachError, match="has rank 2 and alpha 4, and this model 2 and 9"):
        strategy.load_model(Actor.from_pretrained(one, lora_rank=2, lora_alpha=9), tmp_path / "adapter")

    actor, _ = strategy.prepare(toy.with_adam(Actor.from_pretrained(one, lora_rank=2)))
    fingerprint = actor.engine.fingerprint
    strategy.load_model(actor, tmp_path / "adapter")
    assert actor.engine.fingerprint != fingerprint
    torch.testing.assert_close(actor(GROUPS, reference=True), source(GROUPS))
    strategy.save_adapter(actor, tmp_path / "again")
    torch.testing.assert_close(Actor.from_pretrained(tmp_path / "again")(GROUPS), source(GROUPS))

    for base, named in ((other, other), (one, "")):
        strategy.load_model(actor := Actor.from_pretrained(base, lora_rank=2), tmp_path / "state.pt")
        assert actor.model.name_or_path == named
