import logging
import math

import pytest
import torch

from coach import CoachError
from coach.callbacks import PerformanceEvaluator
from coach.data import Group
from coach.models import Actor
from coach.strategies import NaiveStrategy
from coach.trainers import GRPOConfig, GRPOTrainer, PPOConfig
from tests import toy
from tests.launch import ROOT
from tests.models.reference import distance, gradients, plain_log_probs
from tests.tiny import tiny_model

GSPO = f"{ROOT}/examples/gspo.py:gspo"


def grpo(kind="grpo", **settings):
    recorder = toy.Recorder()
    trainer, fit = toy.toy_run(kind, toy.strategy_named("naive"), callbacks=[recorder], **settings)
    return trainer, fit, recorder


def second_update(kind="grpo", **settings):
    """The second update on one batch, when policy, old policy and reference all differ.

    Gives its gradient and metrics, the actor before it, and each sample with plain transformers' log-probabilities.
    """
    strategy, recorder, weights = NaiveStrategy(precision="fp32"), toy.Recorder(), []
    actor, optim = strategy.prepare(toy.with_adam(Actor(tiny_model("llama")), lr=1e-2))
    recorder.on_learn_batch_start = lambda: weights.append(actor.state_dict())
    usual = {"max_steps": 1, "ppo_epochs": 2, "batch_size": 3, "num_samples": 4, "max_new_tokens": 6}
    usual |= {"stop_token_ids": toy.STOP_IDS, "temperature": 0.8, "micro_batch_tokens": 20, "reward": toy.even_share}
    usual |= {"reference": Actor(tiny_model("llama", seed=1)), "tokenizer": None, "progress": False}
    with toy.recorded_gradients() as found:
        toy.TRAINER_OF[kind](strategy, actor, optim, callbacks=[recorder], **usual | settings).fit(toy.rows_for(kind))
    now = Actor(tiny_model("llama"))
    now.load_state_dict(weights[1])
    responses = []
    for rollout in recorder.experiences[0].rollouts:
        row = [Group(rollout.sample.prompt.ids, (rollout.sample.response,))]
        models = now.model, tiny_model("llama"), tiny_model("llama", seed=1)
        policy, old, reference = (plain_log_probs(model, row, 0.8) for model in models)
        responses.append((rollout.sample, policy, old.detach(), reference.detach()))
    return found[1], recorder.updates[1], now, responses


def entropies(model, sample):
    logits = model(torch.tensor([sample.prompt.ids + sample.response.ids])).logits[0, len(sample.prompt.ids) - 1 : -1]
    return torch.distributions.Categorical(logits=logits / 0.8).entropy()


KL = {"low_var_kl": lambda u: u.exp() - u - 1, "kl": lambda u: -u, "abs": torch.abs, "mse": lambda u: u * u / 2}
ADVANTAGE = {
    "grpo": lambda s: (s - s.mean()) / (s.std() + 1e-6),
    "dr_grpo": lambda s: s - s.mean(),
    "rloo": lambda s: s - (s.sum() - s) / (len(s) - 1),
}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"kl_form": "kl", "advantage": "rloo", "loss_average": "response", "entropy_coef": 0.3},
        {"kl_form": "abs", "advantage": "dr_grpo", "loss_average": "constant", "unfinished_penalty": 0.7},
        {"kl_form": "mse", "eps_clip": 0.1, "eps_clip_high": 0.5, "advantage": lambda scores: scores.square()},
    ],
)
def test_loss_and_gradient_are_those_of_the_formulas(settings):
    config = GRPOConfig(kl_coef=0.2, max_new_tokens=6, **settings)
    found, metrics, actor, responses = second_update(kl_coef=0.2, **settings)
    scores = torch.tensor([s.score - config.unfinished_penalty * (not s.finished) for s, *_ in responses])
    advantages = torch.cat([ADVANTAGE.get(config.advantage, config.advantage)(own) for own in scores.view(3, 4)])
    losses = []
    for (sample, policy, old, reference), advantage in zip(responses, advantages, strict=True):
        ratio = (policy - old).exp()
        clipped = ratio.clamp(1 - config.eps_clip, 1 + (config.eps_clip_high or config.eps_clip))
        own = torch.maximum(-advantage * ratio, -advantage * clipped) + 0.2 * KL[config.kl_form](
            reference - policy
        ).clamp(max=10)
        losses.append(own - config.entropy_coef * entropies(actor.model, sample))
    loss = {
        "token": torch.cat(losses).mean(),
        "response": torch.stack([own.mean() for own in losses]).mean(),
        "constant": torch.cat(losses).sum() / (12 * 6),
    }[config.loss_average]
    loss.backward()
    assert 0.05 < metrics["clipped_share"] < 0.95
    assert not all(sample.finished for sample, *_ in responses)
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert distance(found, gradients(actor)) < 1e-5


def test_the_gspo_example_clips_a_whole_responses_ratio():
    found, metrics, actor, responses = second_update(policy_loss=GSPO, loss_average="response", kl_coef=0)
    advantages = torch.cat([ADVANTAGE["grpo"](own) for own in torch.tensor([r[0].score for r in responses]).view(3, 4)])
    ratios = torch.stack([((policy - old).sum() / len(old)).exp() for _, policy, old, _ in responses])
    (loss := -torch.minimum(advantages * ratios, advantages * ratios.clamp(1 - 3e-4, 1 + 4e-4)).mean()).backward()
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert distance(found, gradients(actor)) < 1e-5


def test_a_step_logs_what_a_user_watches():
    trainer, fit, recorder = grpo(max_steps=1, temperature=0.8, family="llama")
    recorder.on_step_end = recorder.steps.append
    fit()
    samples, (step,) = [rollout.sample for rollout in recorder.experiences[0].rollouts], recorder.steps
    scores = torch.tensor([sample.score for sample in samples])
    expected = {
        "reward": scores.mean().item(),
        "entropy": torch.cat([entropies(tiny_model("llama"), sample) for sample in samples]).mean().item(),
        "response_length": sum(len(sample.response.ids) for sample in samples) / 12,
        "truncated_share": sum(sample.response.ids[-1] not in [0, *toy.STOP_IDS] for sample in samples) / 12,
        "equal_groups_share": (scores.view(4, 3).std(dim=1) == 0).float().mean().item(),
        "kl": 0,
    }
    assert {name: step[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    phases = [step[f"{phase}_seconds"] for phase in ("sampling", "reward", "scoring", "learning")]
    assert min(phases) > 0
    assert sum(phases) <= step["step_seconds"]
    assert trainer.step == 1


def test_without_a_kl_term_there_is_no_reference():
    strategy, recorder = NaiveStrategy(), toy.Recorder()
    actor, optim = strategy.prepare(toy.with_adam(Actor(tiny_model("gpt2"))))
    settings = {"reward": toy.even_share, "tokenizer": None, "max_steps": 1, "max_new_tokens": 3, "progress": False}
    trainer = GRPOTrainer(strategy, actor, optim, kl_coef=0, callbacks=[recorder], **settings)
    trainer.fit([[5]])
    assert list(trainer.models) == ["actor"]
    assert "kl" not in recorder.steps[0]
    assert recorder.steps[0]["grad_norm"] > 0
    assert list(GRPOTrainer(strategy, actor, optim, **settings).models) == ["actor", "reference"]


def test_cut_off_responses_count_in_their_group_and_are_not_learned_from():
    runs = [grpo(max_steps=1, max_new_tokens=4, leave_out_truncated=leave) for leave in (False, True)]
    for _, fit, _ in runs:
        fit()
    every, kept = (recorder.experiences[0].rollouts for _, _, recorder in runs)
    assert 0 < len(kept) < len(every)
    assert [(r.sample, r.advantages.tolist()) for r in kept] == [
        (r.sample, r.advantages.tolist()) for r in every if r.sample.finished
    ]
    assert runs[1][2].steps[0]["truncated_share"] == 1 - len(kept) / len(every)


def test_a_sample_without_a_score_is_left_out_of_its_group():
    _, fit, recorder = grpo(max_steps=1, batch_size=2, reward=lambda completions: [1, None, 3, None, 7, None])
    fit()
    advantages = [rollout.advantages[0].item() for rollout in recorder.experiences[0].rollouts]
    assert advantages == pytest.approx([-math.sqrt(0.5), math.sqrt(0.5), 0], abs=1e-5)
    assert recorder.steps[0]["left_out"] == 3


def only_odd_prompts_differ(prompts, completion_ids):
    return [ids[0] * (prompt[0] % 2) for prompt, ids in zip(prompts, completion_ids, strict=True)]


@pytest.mark.parametrize("kind", ["grpo", "trpa"])
def test_equal_groups_are_replaced_and_a_resume_draws_the_same(kind, tmp_path):
    def run(output, *callbacks):
        settings = {"max_steps": 3, "replace_equal_groups": True, "reward": only_odd_prompts_differ}
        trainer, fit, recorder = grpo(kind, output=str(tmp_path / output), **settings)
        trainer.callbacks += callbacks
        fit()
        return recorder

    whole = run("whole")
    assert [[group.prefix[0] % 2 for group in own.groups] for own in whole.experiences] == [[1] * 4] * 3
    assert whole.experiences[-1].rollouts[-1].sample.draw > 12
    assert max(step["equal_groups_share"] for step in whole.steps) > 0, "the metrics cover all that was sampled"
    assert run("broken", toy.StopAt(1)).steps + run("broken").steps == whole.steps


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"reward": lambda completions: [0.35] * len(completions), "kl_coef": 0}, "all 12 rewards are equal (0.35)"),
        ({"reward": lambda prompts: [own[0] for own in prompts], "kl_coef": 0}, "equal within every group"),
        ({"reward": lambda prompts: [1] * len(prompts), "replace_equal_groups": True, "replace_rounds": 2}, "all 36"),
        ({"stop_token_ids": [], "max_new_tokens": 1, "leave_out_truncated": True}, "all 12 responses were cut off"),
        ({"reward": lambda completions: 1 / 0, "on_reward_error": "skip"}, "failed or did not apply on all 12"),
        ({"kind": "trpa", "reward": lambda completions: [0] * len(completions)}, "all 12 rewards are equal"),
    ],
)
def test_a_warning_says_once_that_nothing_can_be_learned(settings, warning, caplog):
    _, fit, recorder = grpo(max_steps=2, lr=1e-30, **settings)
    with caplog.at_level(logging.WARNING), pytest.raises(CoachError, match=r"made no update|no reward applies"):
        fit()
    assert sum(message.startswith("step") and warning in message for message in caplog.messages) == 1
    assert [step["grad_norm"] for step in recorder.steps] == [0, 0]


def test_a_run_that_can_learn_has_no_warning(caplog):
    with caplog.at_level(logging.WARNING):
        grpo(max_steps=2)[1]()
    assert not caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_samples": 1}, "set num_samples to 2 or more"),
        ({"temperature": 0}, "so they must differ"),
        ({"advantage": "gae"}, "unknown advantage 'gae'"),
        ({"advantage": lambda scores: scores.mean()}, "a finite number for each"),
        ({"advantage": lambda scores: scores / 0}, "a finite number for each"),
        ({"policy_loss": "gspo"}, "unknown policy_loss 'gspo'"),
        ({"policy_loss": lambda new, old, advantages: old}, "depends on the log-probabilities"),
        ({"policy_loss": lambda new: new}, "the policy_loss failed: TypeError"),
        ({"policy_loss": GSPO, "eps_clip": 0.3}, "no effect on a policy_loss of your own"),
        ({"kl_coef": 0, "kl_form": "abs"}, "kl_form has no effect"),
        ({"replace_rounds": 3}, "replace_rounds has no effect"),
        ({"eval_greedy": True}, "no effect without eval_data"),
        ({"max_turns": 3}, "max_turns has no effect without an environment"),
        ({"reward": None}, "give a reward, or an environment"),
        ({"config": PPOConfig()}, "given a PPOConfig as its GRPOConfig"),
        ({"kind": "trpa", "mini_batch_size": 4}, "must be a multiple of num_samples 3"),
        ({"kind": "trpa", "levels": "rule"}, "no rule gave a level"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(CoachError, match=message):
        grpo(max_steps=1, **settings)[1]()


@pytest.mark.parametrize("entropy_coef", [0, 0.1])
def test_a_steps_only_update_scores_the_old_policy_too(entropy_coef, monkeypatch):
    runs = []
    for extra_pass in (True, False):
        recorder, passes, batches = toy.Recorder(), [], []
        monkeypatch.setattr(GRPOConfig, "has_one_update", lambda *_, extra_pass=extra_pass: not extra_pass)
        recorder.on_learn_batch_end = lambda _, batch, batches=batches: batches.append(batch.action_log_probs)
        settings = {"max_steps": 2, "batch_size": 2, "mini_batch_size": 64, "ppo_epochs": 1, "micro_batch_tokens": 30}
        strategy, callbacks = toy.strategy_named("naive"), [recorder, PerformanceEvaluator()]
        trainer, fit = toy.toy_run("grpo", strategy, callbacks=callbacks, entropy_coef=entropy_coef, **settings)
        trainer.models["actor"].register_forward_hook(lambda *_, passes=passes: passes.append(torch.is_grad_enabled()))
        with toy.recorded_gradients() as found:
            fit()
        assert all(passes) != extra_pass
        runs.append((recorder.steps, found, batches))
    (steps, found, batches), (expected_steps, expected, expected_batches) = runs
    assert steps == [pytest.approx(step, abs=1e-5) for step in expected_steps]
    assert max(map(distance, found, expected)) < 1e-5
    torch.testing.assert_close(batches, expected_batches)
