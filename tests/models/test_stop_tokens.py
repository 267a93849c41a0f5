"""LoRA on a base that never learned the token with which its template ends a turn."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from coach import CoachError
from coach.models import Actor, Critic, lora_layers
from coach.strategies import NaiveStrategy
from tests.cli.test_offline import coach, jsonl
from tests.models.reference import plain_log_probs, some_groups
from tests.models.test_lora import trained
from tests.tiny import tiny_model, tiny_tokenizer
from tests.trainers.test_reward import TEMPLATE

END = 1
GROUPS = [*some_groups(), type(group := some_groups()[0])((5, END, 6), (type(group.continuations[0]).of((7, END)),))]


def unlearned_base(folder, tied=False, template=TEMPLATE, family="llama"):
    """Its end of turn is nearly the same as the tokens of 128 bytes that no test writes."""
    model, tokenizer = tiny_model(family, tie_word_embeddings=tied), tiny_tokenizer()
    unused = [END, *(number for number in range(2, 258) if "\ufffd" in tokenizer.decode([number]))]
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data[unused] = layer.weight.data[END] + 1e-4 * torch.randn(len(unused), 32)
    tokenizer.chat_template = template
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tokenizer


@pytest.mark.parametrize("tied", [False, True])
def test_replies_end_in_every_export(tmp_path, tied):
    tokenizer = unlearned_base(base := tmp_path / "base", tied)
    prompt, run = [{"role": "user", "content": "the film"}], tmp_path / "run"
    data = jsonl(tmp_path / "a.jsonl", [{"messages": [*prompt, {"role": "assistant", "content": "bad"}]}])
    coach("sft", pretrain=base, data=data, output=run, lora_rank=8, lr=2e-2, max_steps=40)
    coach("export", pretrain=run, output=tmp_path / "merged")
    models = [AutoModelForCausalLM.from_pretrained(folder) for folder in (run / "model", tmp_path / "merged")]
    models.append(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), run / "adapter"))
    text = tokenizer.apply_chat_template(prompt, chat_template=TEMPLATE, add_generation_prompt=True, tokenize=False)
    ids, settings = torch.tensor([tokenizer.encode(text)]), GenerationConfig.from_pretrained(run / "adapter")
    for model in models:
        reply = model.generate(input_ids=ids, generation_config=settings, max_new_tokens=9)
        assert tokenizer.decode(reply[0, ids.shape[1] :]) == "bad<unused>"
        assert model(input_ids=reply[:, :-1]).logits[0, -1].softmax(0)[END] > 0.9


@pytest.mark.parametrize(("family", "tied"), [("llama", False), ("gemma3_text", True)])
def test_the_rows_are_part_of_the_adapter_and_not_of_the_reference(tmp_path, family, tied):
    unlearned_base(base := tmp_path / "base", tied, family=family)
    actor, plain = trained(Actor.from_pretrained(base, lora_rank=2)), AutoModelForCausalLM.from_pretrained(base)
    assert actor.holds_reference and [len(rows.tokens) for rows in lora_layers.token_rows_of(actor).values()] == [
        129
    ] * (2 - tied)
    torch.testing.assert_close(actor(GROUPS, reference=True), plain_log_probs(plain, GROUPS))
    NaiveStrategy().save_adapter(actor, tmp_path / "adapter")
    NaiveStrategy().save_model(actor, tmp_path / "model")
    again = Actor.from_pretrained(tmp_path / "adapter")
    theirs = [peft.PeftModel.from_pretrained(plain, tmp_path / "adapter"), actor.model]
    theirs.append(AutoModelForCausalLM.from_pretrained(tmp_path / "model"))
    for found in (again(GROUPS), trained(again)(GROUPS, reference=True), *(plain_log_probs(m, GROUPS) for m in theirs)):
        torch.testing.assert_close(found, actor(GROUPS), atol=1e-5, rtol=0)
    assert len(lora_layers.token_rows_of(Critic.from_pretrained(tmp_path / "adapter"))) == 1


def test_nothing_more_trains_where_it_need_not(tmp_path, gpt2_folder):
    unlearned_base(tmp_path / "base")
    idle = [{"lora_train_tokens": []}, {"lora_train_modules": ["lm_head"]}, {"stop_ids": ()}]
    for name, options in [(gpt2_folder, {}), *((tmp_path / "base", options) for options in idle)]:
        actor = Actor.from_pretrained(name, lora_rank=2, **options)
        assert not lora_layers.token_rows_of(actor)
    NaiveStrategy().save_adapter(actor, tmp_path / "adapter")
    assert "trainable_token_indices" not in json.loads((tmp_path / "adapter/adapter_config.json").read_text())


def test_a_stop_token_that_comes_too_late_to_be_learned_is_refused(tmp_path):
    unlearned_base(tmp_path, template=None)
    with pytest.raises(CoachError, match=r"build the actor with stop_ids=\[1\]"):
        Actor.from_pretrained(tmp_path, lora_rank=2).add_stop_ids([END])
    Actor.from_pretrained(tmp_path, lora_rank=2, stop_ids=[END]).add_stop_ids([END])
