import math

import pytest

from coach import CoachError
from coach.callbacks import Callback, EarlyStopping
from coach.runs.report import summary
from coach.runs.report.summary import read_runs
from tests import toy
from tests.agents import lock


class Scripted(Callback):
    """Puts the given values in place of a metric, by step or by round."""

    def __init__(self, name, values):
        self.name, self.values = name, values

    def on_evaluate(self, metrics, samples):
        if self.name in metrics:
            metrics[self.name] = self.values[self.trainer.step]

    def on_step_end(self, metrics):
        self.on_evaluate(metrics, [])

    def on_round_end(self, metrics):
        metrics[self.name] = self.values[metrics["round"]]


def run(*callbacks, kind="sft", resume_from=None, **settings):
    settings = {"max_steps": 7, "eval_steps": 1, "report": False} | settings
    trainer, fit = toy.toy_run(kind, toy.strategy_named("naive"), callbacks=callbacks, **settings)
    fit(eval_data=toy.rows_for(kind, 2, seed=1), resume_from=resume_from)
    return trainer.step


@pytest.mark.parametrize(
    ("kind", "name", "values", "options", "last"),
    [
        ("sft", "eval_loss", [5, 6, 4, 4, 4.5, 1, 1, 1], {}, 4),
        ("sft", "eval_loss", [5, 4.9, 4.8, 1, 1, 1, 1, 1], {"min_delta": 0.5}, 2),
        ("sft", "eval_loss", [5, math.nan, math.nan, 1, 1, 1, 1, 1], {}, 2),
        ("sft", "eval_loss", [8, 7, 6, 5, 4, 3, 2, 1], {}, 7),
        ("sft", "grad_norm", [0, 1, 2, 1, 1, 9, 9, 9], {"metric": "grad_norm", "mode": "max"}, 4),
        ("grpo", "eval_reward", [1, 2, 1, 2, 9, 9, 9, 9], {}, 3),
    ],
)
def test_it_stops_after_so_many_misses_in_a_row(kind, name, values, options, last):
    assert run(Scripted(name, values), EarlyStopping(patience=2, **options), kind=kind) == last


def test_the_better_direction_is_not_taken_from_a_chance_part_of_the_name():
    class Rising(Callback):
        def on_step_end(self, metrics):
            metrics["reward/glossary"] = metrics["step"]

    assert run(Rising(), EarlyStopping("reward/glossary", patience=1), max_steps=3) == 3
    for name in ("eval_reward_failures", "reward_seconds", "loss_scale"):
        with pytest.raises(CoachError, match=f"which {name} is better"):
            EarlyStopping(name)


def test_a_resume_keeps_the_count_and_a_fork_starts_anew(tmp_path, caplog):
    losses, output = Scripted("eval_loss", [5, 4, 6, 6, 6, 6, 6, 6]), str(tmp_path / "run")
    assert run(losses, EarlyStopping(patience=2), toy.StopAt(2), output=output) == 2
    assert run(losses, EarlyStopping(patience=2), output=output) == 3
    assert "eval_loss has not improved since step 1" in caplog.text
    assert run(losses, EarlyStopping(patience=2), output=output) == 3
    assert run(losses, EarlyStopping(patience=3), output=output) == 4
    assert run(losses, EarlyStopping(patience=2), output=str(tmp_path / "fork"), resume_from=output) == 6


def test_in_a_pipeline_it_stops_the_rounds(tmp_path):
    base = lock.base_model(tmp_path / "base")

    def rounds(patience):
        callbacks = [Scripted("validation_reward", [0.5, 0.4, 0.4, 0.9]), EarlyStopping(patience=patience)]
        found = lock.run(base, tmp_path / "run", rounds=3, callbacks=callbacks, pairs="outcome", **quick)
        return [row["steps"] for row in found["rounds"]]

    quick = {"without": ["num_samples"], "sft_epochs": 1, "max_steps": 1, "report": False}
    assert [rounds(1), rounds(1), rounds(2)] == [[1, 1], [1, 1], [1, 1, 1]]
    assert summary.status(*read_runs([tmp_path / "run"])) == ("stopped early", "SFT and 2 of 3 rounds")


def test_mistakes_are_named():
    for options, message in [({"patience": 0}, "patience of at least 1"), ({"metric": "kl"}, "which kl is better")]:
        with pytest.raises(CoachError, match=message):
            EarlyStopping(**options)
    with pytest.raises(CoachError, match="set eval_steps"):
        run(EarlyStopping(), eval_steps=None)
    with pytest.raises(CoachError, match="watches eval_accuracy, but there are only eval_loss"):
        run(EarlyStopping("eval_accuracy"))
