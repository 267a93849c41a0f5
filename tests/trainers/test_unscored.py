"""Rows that get no score, and settings that can have no effect, are found early and lose no work."""

import pytest

from coach import CoachError
from coach.models import Actor, RewardModel, load_tokenizer
from coach.rewards import load_reward
from coach.rewards.base import RewardResult
from coach.rewards.rules import GSM8K
from coach.strategies import NaiveStrategy
from tests import toy
from tests.tiny import tiny_model, tiny_tokenizer

ROWS = [{"prompt": f"the film {number}", "answer": str(number)} for number in range(8)]


def fit(rows, kind="grpo", eval_data=None, vocab_size=300, **settings):
    strategy, recorder = NaiveStrategy(), toy.Recorder()
    actor, optim = strategy.prepare(toy.with_adam(Actor(tiny_model("llama", vocab_size=vocab_size), lora_rank=2)))
    usual = {"reward": "gsm8k", "batch_size": 1, "num_samples": 2, "max_new_tokens": 2, "progress": False}
    options = {"tokenizer": tiny_tokenizer(), "callbacks": [recorder]} | usual | settings
    # A random model solves no task, so the entropy bonus is all that it has to learn from.
    options |= {"entropy_coef": 0.01} if kind == "grpo" else {}
    toy.TRAINER_OF[kind](strategy, actor, optim, **options).fit(rows, eval_data)
    return recorder.steps


def test_steps_in_which_no_reward_applies_do_not_end_the_run():
    steps = fit(ROWS, reward=lambda answer: [1.0 if one == "3" else None for one in answer])
    assert sorted(step["left_out"] for step in steps) == [0] + [2] * 7


def test_a_bad_ground_truth_is_found_before_the_first_step(caplog):
    rows = [*ROWS, {"prompt": "the story", "answer": "2 or 3"}]
    with pytest.raises(CoachError, match=r"1 rows of data cannot be scored.*'2 or 3'.*the story.*on_reward_error"):
        fit(rows, max_steps=1)
    assert len(fit(rows, max_steps=1, batch_size=2, on_reward_error="skip")) == 1
    assert "1 rows of data cannot be scored" in caplog.text


def test_rows_of_another_rule_are_named(caplog):
    other = [row | {"prompt": f"bad {row['answer']}", "data_source": "aime24"} for row in ROWS]
    with pytest.raises(CoachError, match="no reward applies to 8 rows of eval_data, whose data_source is aime24"):
        fit(ROWS, eval_data=other)
    fit([*other[:2], *(row | {"data_source": "gsm8k"} for row in ROWS)], max_steps=1, batch_size=4)
    assert "no reward applies to 2 rows of data" in caplog.text


def test_a_clip_that_cannot_act_is_named(caplog):
    for size, said in ((1, False), (2, True)):
        fit(ROWS, max_steps=1, eps_clip_high=0.28, mini_batch_size=size)
        assert ("eps_clip_high has no effect, since a step is one update" in caplog.text) == said


def test_trpa_keeps_a_group_of_equal_scores_on_different_levels(caplog):
    class Levels(GSM8K):
        def evaluate(self, call):
            return [RewardResult(0.0, 2 + number % 2) for number in range(len(call.completions))]

    (step,) = fit(ROWS, "trpa", reward=Levels(), max_steps=1, replace_equal_groups=True)
    assert step["pairs"] == 1
    assert "nothing can be learned" not in caplog.text


def test_a_reward_model_with_fewer_embeddings_reads_text(tmp_path):
    NaiveStrategy().save_model(RewardModel(tiny_model("llama")), tmp_path, tokenizer=tiny_tokenizer())
    assert load_tokenizer(tmp_path).get_vocab() == tiny_tokenizer().get_vocab()
    (step,) = fit(ROWS, reward=load_reward(tmp_path), vocab_size=600, max_steps=1, num_samples=8)
    assert step["left_out"] == 0
