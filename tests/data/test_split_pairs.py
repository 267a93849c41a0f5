"""Pairs with a side that the template splits into several continuations, from the rows to the figures."""

import pytest
import torch

from coach.data import Group
from coach.models import Actor, RewardModel
from coach.trainers import DPOTrainer, RewardModelTrainer, evaluate_pairs
from tests.data.helpers import chat_tokenizer, groups
from tests.data.published import reply, user
from tests.models.reference import plain_log_probs
from tests.tiny import tiny_model
from tests.trainers.test_offline import trained

LONG, SHORT = [reply("b", "so"), user("c"), reply("d", "then")], [reply("e", "hm")]
ROWS = [
    {"prompt": [user("a")], "chosen": LONG, "rejected": SHORT},
    {"prompt": [user("the film")], "chosen": SHORT, "rejected": LONG},
]


def model(seed):
    return tiny_model("llama", seed=seed, vocab_size=len(chat_tokenizer("qwen3")), max_position_embeddings=256)


def first_step(kind, learner, **settings):
    _, log = trained(kind, ROWS, model=learner, tokenizer=chat_tokenizer("qwen3"), batch_size=2, **settings)
    return log.steps[0]


def test_dpo_and_its_evaluation_sum_the_turns_of_a_side():
    tokenizer, policy, reference = chat_tokenizer("qwen3"), model(0), model(1)
    pairs = groups(ROWS, tokenizer, pairs=True)
    assert [list(map(len, pair.completions)) for pair in pairs] == [[2, 1], [1, 2]]
    sides = [[Group(pair.prefix, (own,)) for own in side] for pair in pairs for side in pair.completions]
    with torch.no_grad():
        ratios = [float((plain_log_probs(policy, side) - plain_log_probs(reference, side)).sum()) for side in sides]
    margin = (sum(ratios[0::2]) - sum(ratios[1::2])) / 2
    figures = evaluate_pairs(Actor(policy), ROWS, tokenizer=tokenizer, reference=Actor(reference))
    assert figures["margin"] == pytest.approx(margin, abs=1e-4)
    step = first_step(DPOTrainer, Actor(policy), reference=Actor(reference), beta=0.5)
    assert step["margin"] == pytest.approx(0.5 * margin, abs=1e-4)


def test_a_reward_model_and_its_evaluation_score_the_last_turn_of_a_side():
    tokenizer, scorer = chat_tokenizer("qwen3"), RewardModel(model(0))
    torch.nn.init.normal_(scorer.value_head.weight)
    lasts = [
        Group(pair.prefix, tuple(side[-1] for side in pair.completions)) for pair in groups(ROWS, tokenizer, pairs=True)
    ]
    margin = evaluate_pairs(scorer, lasts, tokenizer=tokenizer)["margin"]
    assert abs(margin) > 1e-3
    assert evaluate_pairs(scorer, ROWS, tokenizer=tokenizer)["margin"] == pytest.approx(margin, abs=1e-4)
    assert first_step(RewardModelTrainer, scorer)["margin"] == pytest.approx(margin, abs=1e-4)
