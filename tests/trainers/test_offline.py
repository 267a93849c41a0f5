"""What SFT, reward models and DPO share, and the helpers of their tests."""

import os
import signal
from contextlib import nullcontext
from copy import deepcopy
from functools import cache
from unittest import mock

import pytest
import torch

from coach import CoachError
from coach.callbacks import Callback
from coach.data import Continuation, Encoder, Group
from coach.models import Actor, RewardModel
from coach.strategies import NaiveStrategy
from coach.trainers import DPOTrainer, PPOConfig, RewardModelTrainer, SFTConfig, SFTTrainer
from tests.tiny import VOCAB, tiny_model, tiny_tokenizer

tokenizer = cache(tiny_tokenizer)
PAIRS = [
    {
        "prompt": f"{i} the film" + " and the story" * (i % 4),
        "chosen": " was good" * (1 + i % 3),
        "rejected": f" bad {i}",
    }
    for i in range(10)
]
ROWS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
KINDS = [SFTTrainer, RewardModelTrainer, DPOTrainer]


class Log(Callback):
    def __init__(self, stop_at=None):
        self.steps, self.evaluations, self.batches, self.events, self._stop_at = [], [], [], [], stop_at

    def on_learn_epoch_start(self, epoch):
        self.events.append(f"start {epoch}")

    def on_learn_epoch_end(self, epoch):
        self.events.append(f"end {epoch}")

    def on_learn_batch_start(self):
        self.events.append("batch")

    def on_learn_batch_end(self, metrics, groups):
        self.events.append(len(groups))
        self.batches.append(groups)

    def on_evaluate(self, metrics, samples):
        assert metrics["eval_seconds"] > 0
        self.evaluations.append({name: value for name, value in metrics.items() if name != "eval_seconds"})

    def on_step_end(self, metrics):
        self.steps.append(metrics)
        if metrics["step"] == self._stop_at:
            self.trainer.request_stop()

    def column(self, name):
        return [metrics[name] for metrics in self.steps]


def built(kind, model=None, *, family="llama", lora_rank=0, lr=1e-3, log=None, **settings):
    """A trainer in fp32 and its log. DPO's reference is the starting model, unless one is given."""
    strategy, log = NaiveStrategy(precision="fp32"), log or Log()
    if model is None:
        model = (RewardModel if kind is RewardModelTrainer else Actor)(tiny_model(family), lora_rank=lora_rank)
    if kind is DPOTrainer and "reference" not in settings and not model.holds_reference:
        settings["reference"] = deepcopy(model)
    model, optim = strategy.prepare((model, torch.optim.Adam(model.parameters(), lr=lr)))
    settings = {"tokenizer": tokenizer(), "progress": False, "batch_size": 4} | settings
    return kind(strategy, model, optim, callbacks=[log], **settings), log


def trained(kind, data=PAIRS, eval_data=None, **options):
    trainer, log = built(kind, **options)
    # Tests compare an evaluation with the steps, so they may have it on the training rows, which no user can.
    with mock.patch("coach.data.dataset.apart_from", lambda train, _: train) if eval_data is data else nullcontext():
        trainer.fit(data, eval_data)
    return trainer, log


def groups_of(rows, sides=("chosen", "rejected")):
    return [Encoder(tokenizer()).group(row["prompt"], [row[side] for side in sides]) for row in rows]


def same_weights(one, other):
    one, other = one.state_dict(), other.state_dict()
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def test_each_epoch_has_every_row_once_and_ends_on_a_short_batch():
    _, log = trained(SFTTrainer, ROWS, epochs=2)
    epoch = ["batch", 4, "batch", 4, "batch", 2]
    assert log.events == ["start 0", *epoch, "end 0", "start 1", *epoch, "end 1"]
    assert log.column("epoch") == pytest.approx([0.4, 0.8, 1, 1.4, 1.8, 2])
    first, second = ([group for batch in log.batches[at : at + 3] for group in batch] for at in (0, 3))
    assert set(first) == set(second) == set(groups_of(ROWS, ["completion"]))
    assert first != second
    assert log.column("tokens") == [sum(len(group.continuations[0].ids) for group in batch) for batch in log.batches]


@pytest.mark.parametrize(("settings", "steps"), [({}, 3), ({"epochs": 1.5}, 5), ({"max_steps": 4}, 4)])
def test_the_length_of_a_run(settings, steps):
    _, log = trained(SFTTrainer, ROWS, **settings)
    assert log.column("step") == list(range(1, steps + 1))
    assert log.events[-1] == f"end {(steps - 1) // 3}"


def test_a_second_fit_sees_all_its_rows():
    trainer, log = trained(SFTTrainer, ROWS)
    trainer.fit(ROWS[:7])
    assert [len(batch) for batch in log.batches[3:]] == [4, 3]
    assert {group for batch in log.batches[3:] for group in batch} == set(groups_of(ROWS[:7], ["completion"]))


@pytest.mark.parametrize(
    ("kind", "options"),
    [(SFTTrainer, {}), (RewardModelTrainer, {"lora_rank": 2}), (DPOTrainer, {"cache_reference": True})],
)
def test_resuming_from_every_step_gives_the_same_rows_and_weights(kind, options, tmp_path):
    options = options | {"epochs": 2, "lr_schedule": "cosine"}
    unbroken, expected = trained(kind, **options)
    for step in range(1, 7):
        resumed, log = trained(kind, output=str(tmp_path), log=Log(stop_at=step), **options)
        assert log.batches == [expected.batches[step - 1]]
        assert log.column("loss") == [expected.column("loss")[step - 1]]
    assert same_weights(resumed.model, unbroken.model)


@pytest.mark.parametrize("kind", KINDS)
def test_evaluation_leaves_training_alone(kind):
    plain, expected = trained(kind, family="gpt2", lora_rank=2)
    evaluated, log = trained(
        kind,
        eval_data=[pair | {"prompt": f"but {pair['prompt']}"} for pair in PAIRS[:3]],
        family="gpt2",
        lora_rank=2,
        eval_steps=1,
    )
    assert len(log.evaluations) == 4
    assert log.column("loss") == expected.column("loss")
    assert same_weights(evaluated.model, plain.model)


@pytest.mark.parametrize(
    ("kind", "options"), [(SFTTrainer, {}), (RewardModelTrainer, {"center_coef": 3}), (DPOTrainer, {"sft_coef": 0.5})]
)
def test_evaluation_in_slices_is_that_of_one_batch(kind, options, monkeypatch):
    monkeypatch.setattr("coach.trainers.sources.SLICE_ROWS", 3)
    _, log = trained(kind, eval_data=PAIRS, batch_size=10, max_steps=2, eval_steps=1, **options)
    after_one_step = {name.removeprefix("eval_"): value for name, value in log.evaluations[1].items()}
    assert after_one_step == pytest.approx({name: log.steps[1][name] for name in after_one_step}, abs=1e-5)


def test_a_signal_ends_an_evaluation_between_slices(monkeypatch):
    monkeypatch.setattr("coach.trainers.sources.SLICE_ROWS", 2)
    trainer, log = built(SFTTrainer)
    passes = []
    trainer.model.register_forward_hook(lambda *_: passes.append(os.kill(os.getpid(), signal.SIGTERM)))
    with pytest.raises(SystemExit) as stopped:
        trainer.fit(ROWS[:2], ROWS[2:])
    assert (stopped.value.code, len(passes), log.evaluations) == (128 + signal.SIGTERM, 1, [])


def test_exporting_in_the_middle_leaves_the_adapters_training(tmp_path):
    class Exporting(Log):
        def on_step_end(self, metrics):
            self.trainer.model.eval()
            self.trainer.save_model(tmp_path / "model")
            self.trainer.model.train()

    exporting, _ = trained(SFTTrainer, family="gpt2", lora_rank=2, log=Exporting())
    assert same_weights(exporting.model, trained(SFTTrainer, family="gpt2", lora_rank=2)[0].model)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("unknown", [VOCAB, -1])
def test_an_id_that_the_model_lacks_is_named(kind, unknown):
    group = Group((5, 6), (Continuation.of((7, unknown)), Continuation.of((8,))))
    with pytest.raises(CoachError, match=f"has the id {unknown}, but the .* model knows the ids 0 to {VOCAB - 1}"):
        trained(kind, [group])


def test_wrong_arguments_are_refused():
    with pytest.raises(CoachError, match="given a RewardModel as its Actor"):
        built(SFTTrainer, RewardModel(tiny_model("llama")))
    with pytest.raises(CoachError, match="given a PPOConfig as its SFTConfig"):
        built(SFTTrainer, config=PPOConfig())
    with pytest.raises(CoachError, match="batch_size is given both"):
        built(SFTTrainer, config=SFTConfig(batch_size=2))
    with pytest.raises(CoachError, match="unknown setting 'beta'"):
        built(SFTTrainer, beta=0.2)
    with pytest.raises(CoachError, match="a pair needs chosen and rejected"):
        trained(DPOTrainer, ROWS)
