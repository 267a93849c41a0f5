from contextlib import nullcontext
from itertools import permutations

import pytest
import torch
from torch.nn.functional import logsigmoid

from coach import CoachError
from coach.rewards import load_reward
from tests.models.reference import distance, gradients
from tests.trainers.test_grpo import grpo, second_update


def test_loss_and_gradient_are_those_of_the_formulas_with_groups_over_many_micro_batches():
    found, metrics, actor, responses = second_update("trpa", beta=0.3, tr_kl_coef=0.2)
    logits = []
    for group in (responses[start : start + 4] for start in (0, 4, 8)):
        best = max(sample.score for sample, *_ in group)
        for (winner, policy, _, reference), (loser, other, _, other_reference) in permutations(group, 2):
            if winner.score > loser.score:
                gap = (policy - reference).mean() - (other - other_reference).mean()
                logits.append(0.3 * (2.5 if winner.score == best else 1) * gap)
    u = torch.cat([old - policy for _, policy, old, _ in responses])
    (loss := -logsigmoid(torch.stack(logits)).mean() + 0.2 * (u.exp() - u - 1).clamp(max=10).mean()).backward()
    assert metrics["pairs"] == len(logits) > 6
    assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert distance(found, gradients(actor)) < 1e-5


def test_a_mini_batch_has_whole_groups_although_samples_are_left_out():
    _, fit, recorder = grpo("trpa", max_steps=1, reward=lambda completions: [None, *range(len(completions) - 1)])
    fit()
    sizes = [[len(group.continuations) for group in batch] for batch in recorder.batches]
    assert sorted(map(sorted, sizes)) == [[2, 3], [3, 3]]


@pytest.mark.parametrize(("levels", "learns"), [("auto", True), ("order", False)])
def test_without_a_pair_only_a_rules_levels_teach(levels, learns, tokenizer):
    settings = {"tokenizer": tokenizer, "reward": load_reward("kk"), "levels": levels, "max_steps": 1, "batch_size": 2}
    trainer, _, recorder = grpo("trpa", **settings)
    truth = {"ground_truth": {"solution_text_format": "(1) Ada is a knight"}}
    with nullcontext() if learns else pytest.raises(CoachError, match="made no update"):
        trainer.fit([{"prompt": "who is who", "reward_model": truth}])
    rollouts, (step,) = recorder.experiences[0].rollouts, recorder.steps
    assert {rollout.sample.level for rollout in rollouts} == {4}
    assert (step["pairs"], step["accuracy"], step["grad_norm"] > 0) == (0, 0, learns)
    assert step["loss"] == pytest.approx(0.693147 * learns, abs=1e-5)
    after = trainer.source.maker.rollouts_of([rollout.sample for rollout in rollouts])
    assert not learns or all(rollout.kl < 0 for rollout in after), "responses on level 4 get less likely"
