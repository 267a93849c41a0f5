"""Both losses against plain transformers, also with a template that rewrites earlier turns."""

import pytest
import torch
from torch.nn.functional import logsigmoid

from coach.agents.stage_training import Paper, Pooled, pair_rows
from coach.agents.trajectories import from_turns
from coach.data import DataConfig
from coach.models import Actor
from coach.strategies import NaiveStrategy
from coach.trainers import DPOConfig
from coach.trainers.trainer import Trainer
from tests import toy
from tests.agents.lock import TEMPLATE, expert_row
from tests.tiny import tiny_model

FORGETFUL = TEMPLATE.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")


def pair(step, chosen, rejected):
    one, other = (
        expert_row(0, [f"<think>{letter}</think>{letter}" for letter in side])["conversations"]
        for side in (chosen, rejected)
    )
    at = 3 + 2 * step
    return {"id": 0, "step": step, "prompt": one[:at], "chosen": one[at:], "rejected": other[at:]}


PAIRS = [pair(0, "aaa", "bx"), pair(1, "aaa", "abb"), pair(2, "aaa", "aab"), pair(0, "x", "bab"), pair(1, "ax", "aba")]


def likelihood(model, tokenizer, template, prompt, side):
    """Each turn alone, after the context that inference would give it. Also the number of tokens."""
    total, count = 0, 0
    for at in range(0, len(side), 2):
        messages = from_turns(prompt + side[:at])
        text = tokenizer.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, tokenize=False
        )
        context, turn = tokenizer.encode(text), tokenizer.encode(side[at]["value"] + "<eos>")
        logits = model(torch.tensor([context + turn])).logits[0, len(context) - 1 : -1]
        total, count = total + logits.log_softmax(-1)[range(len(turn)), turn].sum(), count + len(turn)
    return total, count


@pytest.mark.parametrize(
    ("kind", "template", "settings"),
    [
        (Pooled, TEMPLATE, {"sft_reduction": "sum"}),
        (Pooled, FORGETFUL, {"sft_reduction": "mean", "cache_reference": True}),
        (Paper, TEMPLATE, {"sft_reduction": "mean"}),
        (Paper, FORGETFUL, {"sft_reduction": "sum", "micro_batch_tokens": 1}),
    ],
    ids=["code", "code, rewriting", "paper", "paper, rewriting"],
)
def test_loss_and_gradient(tokenizer, kind, template, settings):
    policy, reference = tiny_model("llama", 1), tiny_model("llama", 2)
    (chosen, tokens), (rejected, _), (old_chosen, _), (old_rejected, _) = (
        zip(*(likelihood(model, tokenizer, template, one["prompt"], one[name]) for one in PAIRS), strict=True)
        for model in (policy, reference)
        for name in ("chosen", "rejected")
    )
    chosen, rejected, old_chosen, old_rejected = map(torch.stack, (chosen, rejected, old_chosen, old_rejected))
    dpo = -logsigmoid(0.2 * (chosen - old_chosen - rejected + old_rejected))
    outcome = torch.tensor([one["step"] == 0 for one in PAIRS])
    taught = outcome if kind is Paper else torch.ones_like(outcome)
    count = taught.sum() if settings["sft_reduction"] == "sum" else torch.tensor(tokens)[taught].sum()
    preference = dpo[outcome].mean() + dpo[~outcome].mean() if kind is Paper else dpo.mean()
    expected = preference - 0.5 * chosen[taught].sum() / count
    expected.backward()

    data = pair_rows(PAIRS, tokenizer, DataConfig(chat_template=template), None)
    assert [len(group.completions[0]) for group in data.rows] == ([3, 2, 1, 1, 1] if template is FORGETFUL else [1] * 5)
    metrics, gradients = step(kind, data, tokenizer, beta=0.2, sft_coef=0.5, **settings)
    assert metrics["loss"] == pytest.approx(expected.item(), rel=1e-5)
    for name, parameter in policy.named_parameters():
        torch.testing.assert_close(gradients[f"model.{name}"], parameter.grad, atol=1e-4, rtol=1e-3)


def step(kind, data, tokenizer, **settings):
    strategy, actor = NaiveStrategy(precision="fp32"), Actor(tiny_model("llama", 1))
    actor, optim = strategy.prepare((actor, torch.optim.AdamW(actor.parameters())))
    algorithm, recorder = kind(DPOConfig(max_steps=1, progress=False, **settings), data.outcome), toy.Recorder()
    models = {"actor": actor, "reference": Actor(tiny_model("llama", 2))}
    trainer = Trainer(algorithm, strategy, models, {"actor": optim}, tokenizer=tokenizer, callbacks=[recorder])
    with toy.recorded_gradients() as gradients:
        trainer.fit(data.rows)
    return recorder.updates[0], gradients[0]


def test_a_batch_without_outcome_pairs_has_only_the_step_term(tokenizer):
    data = pair_rows(PAIRS[1:3], tokenizer, DataConfig(chat_template=TEMPLATE), None)
    metrics, _ = step(Paper, data, tokenizer, sft_coef=1.0)
    assert metrics["outcome_dpo_loss"] == metrics["sft_loss"] == 0
    assert metrics["loss"] == metrics["step_dpo_loss"] == pytest.approx(metrics["dpo_loss"])


def test_pairs_that_teach_nothing_are_counted_and_the_rest_fit_and_keep_their_kind(tokenizer):
    same, config = pair(0, "ab", "ab"), DataConfig(chat_template=TEMPLATE, max_length=30)
    data = pair_rows([same, *PAIRS], tokenizer, config, None)
    assert data.outcome == [True, False, False, True, False]
    assert data.rows.report.dropped == {"both sides are the same": 1}
    assert max(len(group.prefix) + len(one.ids) for group in data.rows for one in group.continuations) == 30
    assert pair_rows([same], tokenizer, config, None) is None


def test_an_empty_turn_can_be_rejected(tokenizer):
    silent = PAIRS[2] | {"rejected": [{"from": "gpt", "value": ""}]}
    (group,) = pair_rows([silent], tokenizer, DataConfig(chat_template=TEMPLATE), None).rows
    assert group.continuations[1].ids == (tokenizer.eos_token_id,)
