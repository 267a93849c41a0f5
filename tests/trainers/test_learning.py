"""Each online trainer learns a toy task from the rule `gsm8k`, with its default settings but for the rate."""

from copy import deepcopy
from unittest import mock

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from coach.models import Actor, Critic
from coach.strategies import NaiveStrategy, OptimizerConfig, make_optimizer
from coach.trainers import PPOTrainer
from tests import toy
from tests.tiny import tiny_model

WORDS = ["<eos>", "after", *map(str, range(6))]
ROWS = [{"prompt": f"after {number}", "answer": f"#### {(number + 1) % 6}"} for number in range(6)]
CHANCE = 1 / len(WORDS)
RATE_AND_STEPS = {"ppo": (1e-3, 140), "grpo": (3e-3, 100), "trpa": (3e-3, 100)}


def word_tokenizer():
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "after"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>")


def word_model(seed, **changes):
    return tiny_model("llama", seed, vocab_size=len(WORDS), **{"initializer_range": 0.02} | changes)


def accuracies(kind, seed, lr, steps, strategy=None, model=None, **more):
    """The share of right answers among 300 sampled ones, before and after."""
    strategy, found = strategy or NaiveStrategy(seed, "fp32"), []
    model = model or word_model(seed)
    critic, actor = Critic(deepcopy(model)), Actor(model, more.pop("lora_rank", 0))
    reference = None if actor.holds_reference else deepcopy(actor)
    actor, optim = strategy.prepare((actor, make_optimizer(actor, OptimizerConfig(lr=lr))))
    (recorder := toy.Recorder()).on_evaluate = lambda metrics, samples: found.append(metrics["eval_accuracy"])
    settings = {"tokenizer": word_tokenizer(), "progress": False} | more
    settings |= {"max_steps": steps, "max_new_tokens": 1, "eval_samples": 50, "callbacks": [recorder]}
    settings["stop_token_ids"] = list(range(len(WORDS)))  # a response that is cut off has no answer
    if kind == "ppo":
        critic, critic_optim = strategy.prepare((critic, make_optimizer(critic, OptimizerConfig(lr=lr))))
        trainer = PPOTrainer(strategy, actor, critic, "gsm8k", reference, optim, critic_optim, **settings)
    else:
        trainer = toy.TRAINER_OF[kind](strategy, actor, optim, reward="gsm8k", reference=reference, **settings)
    with mock.patch("coach.data.dataset.apart_from", lambda train, _: train):  # it is to learn these very rows
        trainer.fit(ROWS, eval_data=ROWS)
    return found


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
@pytest.mark.parametrize("kind", toy.ONLINE)
def test_from_chance_to_above_90_percent(kind, seed):
    before, after = accuracies(kind, seed, *RATE_AND_STEPS[kind])
    print(f"{kind}, seed {seed}: {before:.3f} to {after:.3f}")
    assert before == pytest.approx(CHANCE, abs=0.06)
    assert after > 0.9


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("staleness", [1, 2])
@pytest.mark.parametrize("kind", ["grpo", "ppo"])
def test_also_from_stale_samples(kind, staleness, seed):
    before, after = accuracies(kind, seed, *RATE_AND_STEPS[kind], max_staleness=staleness)
    print(f"{kind}, max_staleness {staleness}, seed {seed}: {before:.3f} to {after:.3f}")
    assert after > 0.9
