import math

import pytest
import torch

from coach import CoachError
from coach.algorithms import Batch
from coach.algorithms.dpo import DPO
from coach.data import Continuation, Group
from coach.models import Actor
from coach.trainers import DPOConfig, DPOTrainer, SFTTrainer
from tests.models.reference import plain_log_probs
from tests.tiny import tiny_folder, tiny_model
from tests.trainers.test_offline import PAIRS, ROWS, Log, built, groups_of, trained


def test_the_worked_example(monkeypatch):
    dpo = DPO(DPOConfig(sft_coef=1, sft_reduction="sum"))
    monkeypatch.setattr(dpo, "score", lambda *_, **__: torch.tensor([-11.0, -11.0]))
    (objective,) = dpo.objectives(Batch([Group((5,), (Continuation.of((6, 7)), Continuation.of((8, 9, 10))))]))
    parts = objective.loss(torch.tensor([-10.0, -12.0]), **objective.inputs)
    loss = sum(term.coefficient * parts[name].sum() / term.count for name, term in objective.terms.items())
    assert float(loss) == pytest.approx(10.598139, abs=1e-6)


@pytest.mark.parametrize(
    ("settings", "formula"),
    [
        ({}, lambda gap, **_: -(0.3 * gap).sigmoid().log().mean()),
        (
            {"label_smoothing": 0.2},
            lambda gap, **_: -(0.8 * (0.3 * gap).sigmoid().log() + 0.2 * (-0.3 * gap).sigmoid().log()).mean(),
        ),
        ({"loss": "hinge"}, lambda gap, **_: (1 - 0.3 * gap).clamp(min=0).mean()),
        ({"loss": "ipo"}, lambda mean_gap, **_: (mean_gap - 1 / 0.6).square().mean()),
        ({"sft_coef": 0.5}, lambda gap, chosen, **_: -(0.3 * gap).sigmoid().log().mean() - 0.5 * chosen.mean()),
        (
            {"sft_coef": 0.5, "sft_reduction": "sum"},
            lambda gap, chosen, **_: -(0.3 * gap).sigmoid().log().mean() - 0.5 * chosen.sum() / len(gap),
        ),
    ],
)
def test_each_variant_gives_its_formula_and_gradient_against_a_separate_reference(settings, formula):
    observed = Group((5, 6), (Continuation((7, 8, 9), (1.0, 0.0, 1.0)), Continuation.of((10,))))
    groups = [*groups_of(PAIRS[:4]), observed]
    policy, reference = tiny_model("gpt2"), tiny_model("llama", seed=1)
    sides = [[Group(group.prefix, (own,))] for group in groups for own in group.continuations]
    own = [plain_log_probs(policy, side) for side in sides]
    ratios = [mine - plain_log_probs(reference, side).detach() for mine, side in zip(own, sides, strict=True)]
    sums, means = (torch.stack([reduce(ratio) for ratio in ratios]).view(-1, 2) for reduce in (torch.sum, torch.mean))
    gap = sums[:, 0] - sums[:, 1]
    loss = formula(gap=gap, mean_gap=means[:, 0] - means[:, 1], chosen=torch.cat(own[0::2]))
    loss.backward()
    expected = {
        "loss": loss,
        "grad_norm": torch.nn.utils.get_total_norm([parameter.grad for parameter in policy.parameters()]),
        "accuracy": (gap > 0).float().mean(),
        "margin": 0.3 * gap.mean(),
        "chosen_reward": 0.3 * sums[:, 0].mean(),
        "rejected_reward": 0.3 * sums[:, 1].mean(),
    }
    options = {"reference": Actor(reference), "beta": 0.3, "batch_size": 5, "micro_batch_tokens": 24}
    _, log = trained(DPOTrainer, groups, family="gpt2", **options, **settings)
    assert {name: log.steps[0][name] for name in expected} == pytest.approx(
        {name: value.item() for name, value in expected.items()}, rel=1e-4, abs=1e-5
    )


@pytest.mark.parametrize("rank", [0, 2])
def test_it_starts_at_ln_2_despite_dropout_and_learns_to_rank_unseen_pairs(rank):
    _, log = trained(DPOTrainer, PAIRS[:8], PAIRS[8:], family="gpt2", lora_rank=rank, lr=1e-2, epochs=3)
    assert log.steps[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    before, after = log.evaluations
    assert (before["eval_accuracy"], after["eval_accuracy"]) == (0.5, 1)
    assert after["eval_loss"] < 0.5
    assert after["eval_chosen_reward"] > 0 > after["eval_rejected_reward"]


def test_a_trained_adapter_is_part_of_the_reference(tmp_path):
    actor = Actor.from_pretrained(tiny_folder(tmp_path / "base"), lora_rank=2)
    trained(SFTTrainer, ROWS, model=actor, lr=1e-2, output=str(tmp_path / "sft"))
    _, itself = trained(DPOTrainer, model=Actor.from_pretrained(tmp_path / "sft/adapter"), lr=1e-2)
    merged = Actor.from_pretrained(tmp_path / "sft/model")
    _, apart = trained(DPOTrainer, model=Actor.from_pretrained(tmp_path / "sft/adapter"), lr=1e-2, reference=merged)
    assert itself.column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    assert itself.column("loss")[-1] < 0.65
    assert itself.column("loss") == pytest.approx(apart.column("loss"), abs=1e-5)


def test_caching_scores_each_pair_once_and_changes_no_loss():
    logs, scored = {}, {False: [], True: []}
    for cached, seen in scored.items():
        trainer, logs[cached] = built(DPOTrainer, epochs=3, eval_steps=3, cache_reference=cached)
        trainer.models["reference"].register_forward_pre_hook(lambda _, args, seen=seen: seen.extend(args[0]))
        trainer.fit(PAIRS[:7], PAIRS[7:])
    assert (len(scored[False]), len(scored[True])) == (3 * 7 + 3 * 3, 7 + 3)
    assert logs[True].column("loss")[:2] == logs[False].column("loss")[:2]
    assert logs[True].column("loss") == pytest.approx(logs[False].column("loss"), abs=1e-6)
    assert logs[True].evaluations[-1] == pytest.approx(logs[False].evaluations[-1], abs=1e-5)


def test_a_second_fit_does_not_read_the_first_ones_cache():
    trainer, log = trained(DPOTrainer, PAIRS[:4], lr=1e-30, cache_reference=True)
    trainer.fit(PAIRS[4:8])
    assert log.column("loss") == pytest.approx([math.log(2)] * 2, abs=1e-6)


def test_a_resume_may_turn_caching_on_but_not_change_the_reference(tmp_path):
    options = {"epochs": 2, "output": str(tmp_path)}
    trained(DPOTrainer, log=Log(stop_at=4), **options)
    with pytest.raises(CoachError, match="the starting weights of reference"):
        trained(DPOTrainer, reference=Actor(tiny_model("llama", seed=1)), **options)
    _, log = trained(DPOTrainer, cache_reference=True, **options)
    assert log.column("loss") == pytest.approx(trained(DPOTrainer, epochs=2)[1].column("loss")[4:], abs=1e-6)


def test_the_reference_is_a_copy_by_default_and_must_read_the_rows():
    assert trained(DPOTrainer, reference=None)[1].column("loss")[0] == pytest.approx(math.log(2), abs=1e-6)
    with pytest.raises(CoachError, match="the reference model knows the ids 0 to 99"):
        trained(DPOTrainer, reference=Actor(tiny_model("llama", vocab_size=100)))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"beta": 0}, "beta must be above 0"),
        ({"label_smoothing": 0.5}, "below 0.5"),
        ({"label_smoothing": 0.1, "loss": "ipo"}, "applies to the sigmoid loss"),
        ({"sft_reduction": "sum"}, "no effect without sft_coef"),
        ({"loss": "kto"}, "choose from sigmoid, hinge, ipo"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(CoachError, match=message):
        DPOConfig(**settings)
