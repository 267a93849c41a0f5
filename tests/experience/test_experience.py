import math
from copy import deepcopy

import pytest
import torch

from coach import CoachError
from coach.data import Continuation, Group
from coach.experience import ExperienceMaker, ReplayBuffer
from coach.experience.advantages import gae, token_rewards
from coach.models import Actor, Critic, RewardModel
from coach.trainers import PPOConfig
from tests import toy
from tests.environments.scripted import Count
from tests.models.reference import plain_log_probs, plain_scores, plain_values
from tests.tiny import tiny_model


def maker(reward=toy.even_share, tokenizer=None, **settings):
    actor, critic, reference = Actor(tiny_model("gpt2")), Critic(tiny_model("llama")), Actor(tiny_model("gpt2", seed=1))
    config = PPOConfig(**{"max_new_tokens": 8, "stop_token_ids": toy.STOP_IDS} | settings)
    return ExperienceMaker(actor, critic, reward, reference, 0.02, config=config, tokenizer=tokenizer)


def test_the_worked_example():
    rewards = token_rewards(torch.tensor([0.5, -0.5, 1.0]), score=2.0, kl_coef=0.02, score_clip=50)
    assert rewards.tolist() == pytest.approx([-0.01, 0.01, 1.98])
    assert gae(rewards, torch.tensor([1.0, 0.5, 1.5]), 1.0, 0.95).tolist() == pytest.approx(
        [0.8827, 1.466, 0.48], abs=1e-6
    )


def test_the_score_is_clipped_and_gamma_discounts():
    rewards = token_rewards(torch.zeros(3), score=-9.0, kl_coef=0.1, score_clip=4)
    assert gae(rewards, torch.zeros(3), 0.5, 1.0).tolist() == [-1, -2, -4]


def test_observation_tokens_neither_stop_nor_enter_the_recursion():
    critic = Critic(tiny_model("gpt2"))
    episode = Group((5,), (Continuation((6, 7, 8, 9), (1.0, 0.0, 0.0, 1.0)),))
    every = critic([Group((5,), (Continuation.of((6, 7, 8, 9)),))]).tolist()
    last = 1 - every[3]
    found = gae(torch.tensor([0.0, 1.0]), critic([episode]), 1.0, 0.9)
    assert found.tolist() == pytest.approx([every[3] - every[0] + 0.9 * last, last])


def test_an_experience_equals_a_calculation_on_plain_transformers():
    reward_model = RewardModel(tiny_model("opt"), torch.nn.Linear(24, 1))
    own = maker(reward_model, temperature=0.5, num_samples=2, micro_batch_tokens=20)
    experience = own.make_experience(toy.rows_for("ppo", 3))
    assert [len(group.continuations) for group in experience.groups] == [2, 2, 2]
    for rollout in experience.rollouts:
        row = [Group(rollout.sample.prompt.ids, (rollout.sample.response,))]
        log_probs, reference = (plain_log_probs(tiny_model("gpt2", seed), row, 0.5).detach() for seed in (0, 1))
        values = plain_values(own.critic.model, own.critic.value_head, row).detach()
        score = plain_scores(reward_model.model, reward_model.value_head, row).item()
        advantages = gae(token_rewards(log_probs - reference, score, 0.02, 50), values, 1.0, 0.95)
        found = (rollout.log_probs, rollout.values, rollout.advantages, rollout.returns)
        torch.testing.assert_close(found, (log_probs, values, advantages, advantages + values))


def test_the_kl_estimate_is_that_of_the_policy_from_the_reference():
    def fixed(probabilities):
        model = tiny_model("roberta")
        model.lm_head.layer_norm.weight.data.zero_()
        model.lm_head.decoder.bias.data.fill_(-50)[5:7] = torch.tensor(probabilities).log()
        return Actor(model)

    own = ExperienceMaker(fixed([0.9, 0.1]), Critic(tiny_model("gpt2")), toy.even_share, fixed([0.5, 0.5]), 0.1)
    rollouts = own.make_experience([[5]] * 100, max_new_tokens=40).rollouts
    exact = 0.9 * math.log(1.8) + 0.1 * math.log(0.2)
    assert sum(rollout.kl for rollout in rollouts) / 4000 == pytest.approx(exact, abs=0.03)
    assert exact == pytest.approx(0.368, abs=1e-3)


def test_colossalchats_call_shape_gives_padded_views():
    ids, mask = torch.tensor([[1, 1, 60, 61], [62, 63, 64, 65]]), torch.tensor([[0, 0, 1, 1], [1, 1, 1, 1]])
    own = maker(max_new_tokens=None, stop_token_ids=[])
    experience = own.make_experience(input_ids=ids, attention_mask=mask, max_length=7, eos_token_id=0, pad_token_id=1)
    assert experience.sequences[:, :4].equal(ids)
    assert experience.attention_mask.tolist() == [[0, 0] + [1] * 7, [1] * 7 + [0, 0]]
    assert experience.action_mask.sum(dim=1).tolist() == [5, 3]
    assert experience.action_log_probs.shape == experience.values.shape == experience.advantages.shape == (2, 5)
    assert experience.reward.tolist() == pytest.approx(
        toy.even_share([r.sample.response.ids for r in experience.rollouts])
    )


def test_rewards_get_the_ids_as_sampled_texts_messages_and_columns(tokenizer):
    calls = []

    def reward(prompts, completions, completion_ids, level, **rest):
        calls.append((prompts, completions, completion_ids, level))
        return [None if own else 1.0 for own in level]

    own = maker(reward, tokenizer, num_samples=2, stop_token_ids=[], max_new_tokens=30)
    experience = own.make_experience([{"prompt": "the film", "level": 0}, {"prompt": "bad", "level": 1}])
    ((prompts, completions, ids, levels),) = calls
    assert (prompts, levels) == (["the film", "the film", "bad", "bad"], [0, 0, 1, 1])
    assert completions == tokenizer.batch_decode(ids, skip_special_tokens=True)
    assert [list(one.ids) for one in experience.groups[0].continuations] == ids[:2]
    assert tokenizer(completions[0])["input_ids"] != ids[0], "encoding the text again would give other ids"
    assert (len(experience), experience.left_out) == (2, 2)
    own.make_experience([{"prompt": [{"role": "user", "content": "hi"}], "level": 0}])
    assert calls[1][0][0] == [{"role": "user", "content": "hi"}]
    assert calls[1][1][0][0]["role"] == "assistant"


def test_the_buffer_whitens_and_deals_each_rollout_once():
    own, buffer = maker(num_samples=2), ReplayBuffer(4)
    for _ in range(2):
        buffer.append(own.make_experience(toy.rows_for("ppo", 3)[:3]))
    returns = buffer[0].returns
    buffer.whiten()
    batches = list(buffer.batches(1))
    assert [len(batch.groups) for batch in batches] == [2, 2, 2], "a prompt's samples stay together"
    draws = [rollout.sample.draw for batch in batches for rollout in batch.rollouts]
    assert sorted(draws) == sorted(2 * list(range(6))) != draws
    advantages = torch.cat([rollout.advantages for batch in batches for rollout in batch.rollouts])
    assert (advantages.mean().item(), advantages.std(correction=0).item()) == pytest.approx((0, 1), abs=1e-5)
    assert buffer[0].returns is returns
    assert len(buffer.sample()) == 4
    (limited := ReplayBuffer(2, limit=3)).append(batches[0])
    assert [limited[i] for i in range(len(limited))] == batches[0].rollouts[1:]


@pytest.mark.parametrize(
    ("name", "message"),
    [("temprature", "did you mean temperature"), ("kl_coef", "'kl_coef'"), ("max_turns", "'max_turns'")],
)
def test_a_call_refuses_what_is_no_sampling_setting(name, message):
    with pytest.raises(CoachError, match=f"takes sampling settings, and not .*{message}"):
        maker().make_experience([[5]], **{name: 1})


def test_a_call_with_its_own_settings_closes_the_environments_that_it_built(tokenizer):
    alive = []

    class Tracked(Count):
        def __init__(self):
            alive.append(self)

        def close(self):
            alive.remove(self)

    actor, critic = Actor(tiny_model("gpt2"), lora_rank=1), Critic(tiny_model("gpt2"))
    own = ExperienceMaker(actor, critic, None, None, tokenizer=tokenizer, env=Tracked)
    before = list(alive)
    assert len(own.make_experience([1, 2], max_new_tokens=2, max_turns=1)) == 2
    assert alive == before


def test_models_that_cannot_work_together_are_refused():
    actor, critic = Actor(tiny_model("gpt2")), Critic(tiny_model("gpt2"))
    with pytest.raises(CoachError, match="critic knows 100 tokens"):
        ExperienceMaker(actor, Critic(tiny_model("gpt2", vocab_size=100)), toy.even_share, deepcopy(actor))
    with pytest.raises(CoachError, match="the reference is the model that trains"):
        ExperienceMaker(actor, critic, toy.even_share, actor)
    with pytest.raises(CoachError, match="id 300, but the model knows 300"):
        maker().make_experience([[5, 300]])
