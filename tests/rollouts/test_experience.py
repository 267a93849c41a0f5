import math
from copy import deepcopy
from functools import partial

import pytest
import torch

from coach import CoachError
from coach.algorithms import Experience, Rollout, Sample
from coach.algorithms.ppo import PPO, gae
from coach.data import Continuation, Group, Prompt
from coach.models import Actor, Critic, RewardModel
from coach.trainers import PPOConfig
from tests import toy
from tests.models.reference import plain_log_probs, plain_scores, plain_values
from tests.tiny import tiny_model


def experience_of(prompts, reward=toy.even_share, **settings):
    models = {"critic": Critic(tiny_model("llama")), "reference": Actor(tiny_model("gpt2", seed=1))}
    usual = {"max_new_tokens": 8, "stop_token_ids": toy.STOP_IDS, "kl_coef": 0.02}
    return toy.experience_of(prompts, reward, **models | usual | settings)


def advantages_by_ppo(log_ratios, score, values, **settings):
    ppo, zeros = PPO(PPOConfig(**settings)), torch.zeros(len(values))
    ppo.score = lambda *_: values
    sample = Sample(0, Prompt((5,), ""), Continuation.of((6,) * len(values)), None, True, zeros.numpy(), 0, score)
    (rollout,) = ppo.advantages(Experience.of([Rollout(sample, log_ratios, None, *[zeros] * 4)]), [sample])
    return rollout.advantages.tolist()


def test_the_worked_example():
    found = advantages_by_ppo(torch.tensor([0.5, -0.5, 1.0]), 2.0, torch.tensor([1.0, 0.5, 1.5]), kl_coef=0.02)
    assert found == pytest.approx([0.8827, 1.466, 0.48], abs=1e-6)


def test_the_score_is_clipped_and_gamma_discounts():
    assert advantages_by_ppo(torch.zeros(3), -9.0, torch.zeros(3), score_clip=4, gamma=0.5, gae_lambda=1) == [
        -1,
        -2,
        -4,
    ]


def test_observation_tokens_neither_stop_nor_enter_the_recursion():
    critic = Critic(tiny_model("gpt2"))
    episode = Group((5,), (Continuation((6, 7, 8, 9), (1.0, 0.0, 0.0, 1.0)),))
    every = critic([Group((5,), (Continuation.of((6, 7, 8, 9)),))]).tolist()
    last = 1 - every[3]
    found = gae(torch.tensor([0.0, 1.0]), critic([episode]), 1.0, 0.9)
    assert found.tolist() == pytest.approx([every[3] - every[0] + 0.9 * last, last])


def test_an_experience_equals_a_calculation_on_plain_transformers():
    reward_model = RewardModel(tiny_model("opt"), torch.nn.Linear(24, 1))
    critic = Critic(tiny_model("llama"))
    settings = {"temperature": 0.5, "num_samples": 2, "micro_batch_tokens": 20, "critic": deepcopy(critic)}
    experience = experience_of(toy.rows_for("ppo", 3), reward_model, **settings)
    assert [len(group.continuations) for group in experience.groups] == [2, 2, 2]
    for rollout in experience.rollouts:
        row = [Group(rollout.sample.prompt.ids, (rollout.sample.response,))]
        log_probs, reference = (plain_log_probs(tiny_model("gpt2", seed), row, 0.5).detach() for seed in (0, 1))
        values = plain_values(critic.model, critic.value_head, row).detach()
        score = plain_scores(reward_model.model, reward_model.value_head, row).item()
        rewards = -0.02 * (log_probs - reference)
        rewards[-1] += score
        advantages = gae(rewards, values, 1.0, 0.95)
        found = (rollout.log_probs, rollout.values, rollout.advantages, rollout.returns)
        torch.testing.assert_close(found, (log_probs, values, advantages, advantages + values))


def test_the_kl_estimate_is_that_of_the_policy_from_the_reference():
    def fixed(probabilities):
        model = tiny_model("roberta")
        model.lm_head.layer_norm.weight.data.zero_()
        model.lm_head.decoder.bias.data.fill_(-50)[5:7] = torch.tensor(probabilities).log()
        return Actor(model)

    rollouts = toy.experience_of(
        [[5]] * 100, actor=fixed([0.9, 0.1]), reference=fixed([0.5, 0.5]), max_new_tokens=40, mini_batch_size=100
    ).rollouts
    exact = 0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    assert sum(rollout.kl for rollout in rollouts) / 4000 == pytest.approx(exact, abs=0.03)
    assert exact == pytest.approx(0.368, abs=1e-3)


def test_callbacks_get_colossalchats_padded_views():
    settings = {"max_new_tokens": None, "stop_token_ids": [], "max_length": 7, "eos_token_id": 0, "pad_token_id": 1}
    experience = experience_of([[60, 61], [62, 63, 64, 65]], **settings)
    order = experience.sequences[:, 0].argsort()
    assert experience.sequences[order, :4].tolist() == [[1, 1, 60, 61], [62, 63, 64, 65]]
    assert experience.attention_mask[order].tolist() == [[0, 0] + [1] * 7, [1] * 7 + [0, 0]]
    assert experience.action_mask[order].sum(dim=1).tolist() == [5, 3]
    assert experience.action_log_probs.shape == experience.values.shape == experience.advantages.shape == (2, 5)
    assert experience.reward.tolist() == pytest.approx(
        toy.even_share([r.sample.response.ids for r in experience.rollouts])
    )


def test_rewards_get_the_ids_as_sampled_texts_messages_and_columns(tokenizer):
    calls = []

    def reward(prompts, completions, completion_ids, level, **rest):
        calls.append((prompts, completions, completion_ids, level))
        return [None if own else 1.0 for own in level]

    make = partial(
        experience_of, reward=reward, tokenizer=tokenizer, num_samples=2, stop_token_ids=[], max_new_tokens=30
    )
    experience = make([{"prompt": "the film", "level": 0}, {"prompt": "bad", "level": 1}])
    ((prompts, completions, ids, levels),) = calls
    assert sorted(zip(prompts, levels, strict=True)) == [("bad", 1)] * 2 + [("the film", 0)] * 2
    assert completions == tokenizer.batch_decode(ids, skip_special_tokens=True)
    kept = [list(rollout.sample.response.ids) for rollout in experience.rollouts]
    assert kept == [own for own, level in zip(ids, levels, strict=True) if not level]
    assert tokenizer(completions[0])["input_ids"] != ids[0], "encoding the text again would give other ids"
    make([{"prompt": [{"role": "user", "content": "hi"}], "level": 0}])
    assert calls[1][0][0] == [{"role": "user", "content": "hi"}]
    assert calls[1][1][0][0]["role"] == "assistant"


def test_a_step_whitens_all_its_timesteps_and_deals_each_rollout_once():
    recorder, batches = toy.Recorder(), []
    recorder.on_learn_batch_end = lambda _, batch: batches.append(batch)
    settings = {"experience_batch_size": 3, "num_samples": 2, "mini_batch_size": 4, "callbacks": [recorder]}
    toy.toy_run("ppo", toy.strategy_named("naive"), **settings)[1](1, 2, 2)
    assert [len(batch.groups) for batch in batches] == [2, 2, 2], "a prompt's samples stay together"
    rollouts = [rollout for batch in batches for rollout in batch.rollouts]
    draws = [rollout.sample.draw for rollout in rollouts]
    assert sorted(draws) == sorted(2 * list(range(6))) != draws
    advantages = torch.cat([rollout.advantages for rollout in rollouts])
    assert (advantages.mean().item(), advantages.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)
    returns = {id(rollout.returns) for experience in recorder.experiences for rollout in experience.rollouts}
    assert {id(rollout.returns) for rollout in rollouts} == returns


def test_models_that_cannot_work_together_are_refused():
    with pytest.raises(CoachError, match="critic knows 100 tokens"):
        experience_of([[5]], critic=Critic(tiny_model("gpt2", vocab_size=100)))
    with pytest.raises(CoachError, match="the reference is the model that trains"):
        experience_of([[5]], actor=(actor := Actor(tiny_model("gpt2"))), reference=actor)
    with pytest.raises(CoachError, match="id 300, but the model knows 300"):
        experience_of([[5, 300]])
