"""Sampling ahead: the lag is fixed, learning corrects for it, and neither timing nor the layout changes a run."""

import asyncio
import json
import shutil
import threading
from functools import cache

import pytest
import torch

from coach import CoachError
from coach.callbacks import Callback
from coach.data import Continuation, Group
from coach.models import Actor
from coach.rollouts.workers import LocalWorker
from coach.runs import checkpoint
from coach.strategies import signals
from tests import toy
from tests.environments.scripted import Count
from tests.models.reference import distance
from tests.rollouts.ahead_cases import RUNS, Held, observed, train
from tests.runs import kill_and_resume
from tests.tiny import tiny_folder, tiny_model

CASES = "tests.rollouts.ahead_cases"
LAYOUTS = {
    "1 + 2": (3, "auto", *RUNS, "preempted", "failing", "from_an_object"),
    "2 under FSDP + 1": (3, "fsdp", "grpo", "ppo, LoRA", "replaced ties"),
    "2 under ZeRO-2": (2, "colossalai_zero2", "grpo", "replaced ties"),
}
SAMPLERS = {"1 + 2": "2", "2 under FSDP + 1": "1", "2 under ZeRO-2": "0"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_folder((folder := tmp_path_factory.mktemp("ahead")) / "base", "llama")
    return folder


@cache
def alone(folder, name):
    return observed(folder, name)


def launched(on_ranks, layout):
    return on_ranks(CASES, *LAYOUTS[layout], SAMPLER_RANKS=SAMPLERS[layout])


def weights(run):
    return run.model.state_dict()


def assert_close_logs(found, expected):
    assert len(found) == len(expected)
    for row, wanted in zip(found, expected, strict=True):
        assert {name: row[name] for name in wanted} == pytest.approx(wanted, abs=2e-4)


def test_a_step_learns_from_the_weights_of_k_steps_before(folder):
    class Weights(toy.Recorder):
        def __init__(self):
            super().__init__()
            self.versions = []

        def on_episode_start(self, episode):
            self.versions.append(self.trainer.models["actor"].state_dict())

    run = train(folder, "grpo", "versions", callbacks=[seen := Weights()], importance_sampling_cap=1.2)
    actor = Actor(tiny_model("llama"))
    assert [row["staleness"] for row in run.metrics] == [0, 1, 2, 2, 2]
    for step, (experience, row) in enumerate(zip(seen.experiences, run.metrics, strict=True)):
        by_version = []
        for version in (max(0, step - 2), step):
            actor.load_state_dict(seen.versions[version])
            by_version.append(actor(experience.groups).detach())
        drawn, old = by_version
        torch.testing.assert_close(experience.per_token(lambda one: one.sample.log_probs), drawn, atol=1e-5, rtol=0)
        weights = experience.per_token(lambda one: one.importance_weights)
        torch.testing.assert_close(weights, (old - drawn).exp().clamp(max=1.2), atol=1e-4, rtol=0)
        assert row["sampler_gap"] == pytest.approx(float((old - drawn).abs().mean()), abs=1e-5)
        assert row["capped_share"] == pytest.approx(float(((old - drawn).exp() > 1.2).float().mean()))
        assert row["trainer_wait_seconds"] > 0 and row["sampler_wait_seconds"] > 0
    assert run.metrics[-1]["capped_share"] > 0.02


@pytest.mark.parametrize("cap", [0, 1.2])
def test_each_tokens_gradient_has_its_capped_ratio(folder, cap):
    class Last(toy.Recorder):
        def on_learn_batch_start(self):
            self.weights = self.trainer.models["actor"].state_dict()

    settings = {"kl_coef": 0, "importance_sampling_cap": cap, "mini_batch_size": 9, "max_steps": 3}
    with toy.recorded_gradients() as gradients:
        train(folder, "no lag", f"cap-{cap}", max_staleness=2, callbacks=[last := Last()], **settings)
    (actor := Actor(tiny_model("llama"))).load_state_dict(last.weights)
    samples, loss = [rollout.sample for rollout in last.experiences[-1].rollouts], 0
    rewards = torch.tensor([sample.score for sample in samples]).view(3, 3)
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-6)
    for sample, advantage in zip(samples, advantages.flatten(), strict=True):
        log_probs = actor([Group(sample.prompt.ids, [Continuation.of(sample.response.ids)])])
        ratios = (log_probs.detach() - torch.tensor(sample.log_probs)).exp()
        loss -= (advantage * log_probs * (ratios.clamp(max=cap) if cap else 1)).sum()
    (loss / sum(sample.length for sample in samples)).backward()
    assert distance(gradients[-1], {name: p.grad for name, p in actor.named_parameters()}) < 1e-5


@pytest.mark.parametrize(
    ("layout", "name"),
    [
        pytest.param(key, name, marks=[pytest.mark.slow] * (key != "1 + 2"))
        for key, (_, _, *own) in LAYOUTS.items()
        for name in own
        if name in RUNS
    ],
)
def test_every_layout_gives_one_processs_samples_and_gradients(on_ranks, folder, layout, name):
    (samples, gradients, log), by_rank = alone(folder, name), launched(on_ranks, layout)(name)
    assert by_rank[0][0] == samples
    assert max(map(distance, by_rank[0][1], gradients)) < 1e-4 and len(by_rank[0][1]) == len(gradients)
    for _, _, found in by_rank:  # a sampler rank returns once the run is written
        assert_close_logs(found, log)
    assert (by_rank[-1][1] == []) == (SAMPLERS[layout] != "0")
    assert not list(launched(on_ranks, layout).folder.glob("*/.sampler-*"))


@pytest.mark.parametrize("name", ["grpo", "ppo, LoRA", "episodes", "replaced ties"])
@pytest.mark.parametrize("how", ["stopped", "extended"])
def test_a_resumed_run_is_the_unbroken_one(folder, name, how):
    """A stopped run has its next batches whole. A finished one has drawn none, and has their weights."""
    alone(folder, name)
    first = {"callbacks": [toy.StopAt(2)]} if how == "stopped" else {"max_steps": 2}
    output = train(folder, name, f"{name}-{how}", **first).output
    stored = json.loads((output / "checkpoints/step-2/rollouts.json").read_text())
    assert [(one["step"], one["version"], one["samples"] is None) for one in stored] == [
        (2, 0, how == "extended"),
        (3, 1, how == "extended"),
    ]
    assert (output / "checkpoints/step-2/rollouts.json").stat().st_mode & 0o077 == 0
    resumed, whole = train(folder, name, f"{name}-{how}"), train(folder, name)
    assert toy.same_bits(weights(resumed), weights(whole))
    assert toy.logged(resumed.output)[2:] == toy.logged(whole.output)[2:]


def test_a_signal_while_sampling_ahead_loses_nothing(folder, monkeypatch):
    def draw(worker, job):
        if job.version == 2 and job.purpose == "train":
            raise signals.Interrupted(15)
        return real(worker, job)

    real = LocalWorker.draw
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(LocalWorker, "draw", draw)
        train(folder, "grpo", "signal")
    assert list(checkpoint.find(folder / "signal/checkpoints")) == [2]
    alone(folder, "grpo")
    assert toy.same_bits(weights(train(folder, "grpo", "signal")), weights(train(folder, "grpo")))


def test_preemption_does_not_wait_for_sampler_ranks(on_ranks, folder, monkeypatch):
    """One process then goes on from the weights that the checkpoint has in place of the batch."""
    results = launched(on_ranks, "1 + 2")
    for status, models in results("preempted"):
        assert status == 143 and "sampler-1" in models
    shutil.copytree(results.folder / "preempted", folder / "taken-over")
    samples, _, log = observed(folder, "episodes", "taken-over", env=Held)
    assert issubclass(Held, Count) and samples == alone(folder, "episodes")[0][2:]
    assert_close_logs(log, alone(folder, "episodes")[2])


def test_an_error_on_a_sampler_rank_ends_all_at_the_step_that_needs_its_batch(on_ranks):
    for error, saved in launched(on_ranks, "1 + 2")("failing"):
        assert "the reward third_batch_fails raised ZeroDivisionError" in error and saved == [2]


def test_sampler_ranks_take_a_loaded_model(on_ranks, folder):
    for log in launched(on_ranks, "1 + 2")("from_an_object"):
        assert_close_logs(log, alone(folder, "no lag")[2])


def test_a_fork_with_other_settings_draws_its_own_batches(folder):
    source = train(folder, "grpo", "source", callbacks=[toy.StopAt(2)]).output
    fork = train(folder, "grpo", "fork", resume_from=source, temperature=0.5)
    assert [row["staleness"] for row in fork.metrics] == [0, 1, 2]


def test_async_rewards_wait_while_the_ranks_learn_and_plain_ones_stay_in_the_main_thread(folder):
    learned, threads = threading.Event(), set()

    async def judge(completion_ids):
        """The second batch's scores cannot come before the first step has learned."""
        if next(calls) >= 3:
            assert await asyncio.to_thread(learned.wait, 30)
        return toy.even_share(completion_ids)

    def plain(completions):
        threads.add(threading.current_thread())
        return [0] * len(completions)

    class Learned(Callback):
        def on_learn_batch_end(self, metrics, experience):
            learned.set()

    calls, settings = iter(range(99)), {"max_staleness": 1, "max_steps": 2, "reward_retries": 0}
    run = train(folder, "no lag", "overlap", reward=[judge, plain], callbacks=[Learned()], **settings)
    assert len(run.metrics) == 2 and threads == {threading.main_thread()}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sampler_ranks": 1}, "sampler_ranks"),
        ({"sampler_ranks": 1, "sampler_url": "http://127.0.0.1:1"}, "sampler_ranks has no effect with sampler_url"),
        ({"sampler_dir": "somewhere"}, "sampler_dir has no effect"),
        ({"max_staleness": 0, "importance_sampling_cap": 2}, "importance_sampling_cap has no effect"),
        ({"max_staleness": -1}, "max_staleness must be between 0 and 64"),
        ({"importance_sampling_cap": 0.5}, "importance_sampling_cap must be at least 1"),
        ({"sampler_ranks": 8, "dry_run": True, "dry_run_ranks": 8}, "leaves none of the 8 ranks to learn"),
    ],
)
def test_what_cannot_work_is_refused(folder, settings, message):
    with pytest.raises(CoachError, match=message):
        train(folder, "grpo", "refused", **settings)


def test_a_dry_run_plans_for_both_sides(folder, capsys):
    train(folder, "grpo", "dry", sampler_ranks=2, dry_run=True, dry_run_ranks=8, dry_run_gpu_gib=80)
    printed = capsys.readouterr().out
    assert "on 6 x GPU" in printed and "each sampler rank holds" in printed and "earlier weights" in printed
    assert "key-value cache" not in printed


@pytest.mark.slow
def test_a_run_with_sampler_ranks_that_is_killed_20_times_ends_as_the_unbroken_one(tmp_path):
    found = kill_and_resume.check(tmp_path, 20, "naive", ahead=True)
    print(dict(found))
    assert found["kills"] == 20 and found["with weights in place of a batch"]
