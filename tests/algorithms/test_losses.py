import math

import pytest
import torch

from coach.algorithms.dpo import DPO, DPOConfig
from coach.algorithms.grpo import ADVANTAGES, GRPO, GRPOConfig
from coach.algorithms.ppo import value_loss
from coach.algorithms.trpa import pair_logits, trpa_loss, unpaired_logits
from coach.losses import clipped_loss, kl_estimate, sigmoid_loss, wins


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("grpo", [1.3647, 0.1321, -0.7484, -0.7484]),
        ("dr_grpo", [3.875, 0.375, -2.125, -2.125]),
        ("rloo", [3 + 6.5 / 3, 0.5, -3 + 0.5 / 3, -3 + 0.5 / 3]),
    ],
)
def test_group_advantages(name, expected):
    advantages_of = GRPO(GRPOConfig(advantage=name)).group_advantages
    assert advantages_of([3, -0.5, -3, -3]) == pytest.approx(expected, abs=1e-4)
    assert advantages_of([0.35] * 7) == ADVANTAGES[name](torch.full((7,), 0.35)).tolist() == [0] * 7
    assert advantages_of([0.35]) == [0]


@pytest.mark.parametrize(("form", "expected"), [("low_var_kl", 0.106531), ("kl", 0.5), ("abs", 0.5), ("mse", 0.125)])
def test_the_kl_forms(form, expected):
    assert kl_estimate(torch.tensor([-1.0]), torch.tensor([-1.5]), form).item() == pytest.approx(expected, abs=1e-6)
    log_probs = torch.tensor([-200.0, 0.0], requires_grad=True)
    (values := kl_estimate(log_probs, torch.tensor([0.0, -200.0]), form)).sum().backward()
    assert torch.cat([values, log_probs.grad]).isfinite().all()
    assert form != "low_var_kl" or values.tolist() == [10, 10]


def test_the_upper_clip_is_its_own():
    ratios, advantages = torch.tensor([1.25, 1.3, 0.75]), torch.tensor([1.0, 1.0, -1.0])
    loss, clipped = clipped_loss(ratios.log(), torch.zeros(3), advantages, 0.2, 0.28)
    assert loss.tolist() == pytest.approx([-1.25, -1.28, 0.8])
    assert clipped.tolist() == [False, True, True]


def test_trpas_worked_example():
    g, levels = torch.tensor([0.2, 0, -0.4]), torch.tensor([1, 2, 4])
    logits = pair_logits(g, levels, torch.zeros(3), 0.1, 2.5)
    assert logits.tolist() == pytest.approx([0.05, 0.15, 0.04])
    assert trpa_loss(logits).item() == pytest.approx(0.654255, abs=1e-6)
    assert not len(pair_logits(g, levels, torch.arange(3), 0.1, 2.5)), "responses to different prompts never pair"
    assert unpaired_logits(g, levels).tolist() == pytest.approx([0.2, 0, 0.4])


def test_the_policy_loss_clips_only_where_that_makes_it_worse():
    log_probs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    loss, clipped = clipped_loss(log_probs, torch.zeros(5), torch.tensor([2.0, -2.0, 2.0, -2.0, 1.0]), 0.2)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([-2.4, 3.0, -1.0, 1.6, -1.1])
    assert clipped.tolist() == [True, False, False, True, False]
    assert log_probs.grad.tolist() == pytest.approx([0, 3.0, -1.0, 0, -1.1])


def test_the_value_loss_takes_the_larger_error():
    values = torch.tensor([1.0, 1.0, 0.1], requires_grad=True)
    loss = value_loss(values, torch.zeros(3), torch.tensor([2.0, -1.0, 1.0]), 0.4)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([1.6**2 / 2, 2.0, 0.9**2 / 2])
    assert values.grad.tolist() == pytest.approx([0, 2.0, -0.9])


def test_a_log_ratio_of_200_leaves_loss_and_gradient_finite():
    log_probs = torch.tensor([200.0, 200.0, -200.0, -200.0], requires_grad=True)
    loss, _ = clipped_loss(log_probs, torch.zeros(4), torch.tensor([1.0, -1.0, 1.0, -1.0]), 0.2)
    loss.sum().backward()
    assert loss.isfinite().all()
    assert log_probs.grad.isfinite().all()


MARGINS = torch.tensor([0.0, 0.2, -1.0, 3.0])


def test_sigmoid_loss_is_minus_log_sigmoid():
    assert sigmoid_loss(MARGINS).tolist() == pytest.approx([math.log(2), 0.598139, 1.313262, 0.048587], abs=1e-6)


def test_label_smoothing_mixes_in_the_opposite_label():
    assert float(sigmoid_loss(torch.tensor(0.2), 0.1)) == pytest.approx(0.9 * 0.598139 + 0.1 * 0.798139, abs=1e-6)


def test_smoothed_loss_is_lowest_where_the_model_is_as_sure_as_the_labels():
    margin = torch.tensor(math.log(0.9 / 0.1), requires_grad=True)
    sigmoid_loss(margin, 0.1).backward()
    assert float(margin.grad) == pytest.approx(0, abs=1e-7)


def dpo_loss(gaps, **settings):
    """For pairs of single tokens, whose log-ratios differ by `gaps`."""
    policy = torch.stack([gaps, torch.zeros_like(gaps)], dim=1).flatten()
    return DPO(DPOConfig(**settings)).loss(policy, torch.zeros_like(policy), torch.ones_like(policy))["dpo_loss"]


def test_hinge_stops_at_a_margin_of_one():
    assert dpo_loss(MARGINS, loss="hinge", beta=1).tolist() == pytest.approx([1, 0.8, 2, 0])


def test_ipo_aims_at_half_the_inverse_of_beta():
    assert dpo_loss(torch.tensor([0.0, 2.0, 5.0, 7.0]), loss="ipo").tolist() == pytest.approx([25, 9, 0, 4])


def test_a_tie_is_half_a_win():
    assert wins(MARGINS).tolist() == [0.5, 1, 0, 1]


def test_huge_margins_leave_loss_and_gradient_finite():
    margins = torch.tensor([200.0, -200.0], requires_grad=True)
    loss = sigmoid_loss(margins, 0.1)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([20, 180])
    assert margins.grad.tolist() == pytest.approx([0.1, -0.9])
