"""Run folders and checkpoints, in one process."""

import json
import os
import resource
import shutil
import signal
import threading
from contextlib import nullcontext
from importlib.metadata import version

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import AutoModelForSequenceClassification

from coach import CoachError
from coach.callbacks import Callback
from coach.models import RewardModel
from coach.rewards import load_reward
from coach.runs import checkpoint, files, write_report
from coach.runs.folder import RunFolder, new_run_folder
from coach.trainers import RewardModelTrainer
from coach.trainers.store import RunStore
from coach.trainers.trainer import MAX_FAILURES
from tests import toy
from tests.tiny import tiny_config

HELD_OUT = {"eval_data": toy.rows_for("ppo", 3, seed=1)}


def run(kind, output, fit_options=None, *, precision="fp32", seed=42, **settings):
    trainer, fit = toy.toy_run(kind, toy.strategy_named("naive", precision, seed=seed), output=str(output), **settings)
    fit(**fit_options or {})
    return trainer


def steps_in(folder):
    return sorted(checkpoint.find(folder / "checkpoints"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


class CrashAt(Callback):
    def __init__(self, step):
        self._step = step

    def on_step_end(self, metrics):
        if metrics["step"] == self._step:
            raise RuntimeError("crash")


@pytest.mark.parametrize("kind", toy.TRAINERS)
def test_resuming_from_every_step_of_two_epochs_gives_the_same_rows_and_weights(tmp_path, kind):
    settings = {"epochs": 2, "lr_schedule": "linear"} | ({"kl_target": 0.1, "kl_horizon": 4} if kind == "ppo" else {})
    whole = run(
        kind, tmp_path / "whole", save_steps=1, keep_checkpoints=0, callbacks=[seen := toy.Recorder()], **settings
    )
    assert steps_in(tmp_path / "whole") == list(range(1, 6 if kind in toy.ONLINE else 7))
    for step in steps_in(tmp_path / "whole")[:-1]:
        start = {"resume_from": tmp_path / "whole" / "checkpoints" / f"step-{step}"}
        resumed = run(kind, tmp_path / str(step), start, callbacks=[again := toy.Recorder()], **settings)
        assert again.batches == seen.batches[-len(again.batches) :]
        assert again.steps == seen.steps[step:], "in PPO also the KL coefficient, and the KL from the original model"
        assert toy.same_bits(toy.weights_of(resumed), toy.weights_of(whole))


def test_the_logs_go_on_without_a_gap_or_a_repeat(tmp_path):
    settings = {"max_steps": 5, "save_steps": 2, "eval_steps": 3}
    run("ppo", tmp_path / "whole", HELD_OUT, **settings)
    with pytest.raises(RuntimeError, match="crash"):
        run("ppo", tmp_path / "broken", HELD_OUT, callbacks=[CrashAt(3)], **settings)
    with (tmp_path / "broken" / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "lo')
    run("ppo", tmp_path / "broken", HELD_OUT, **settings)
    for name in ("metrics.jsonl", "evaluations.jsonl", "samples.jsonl"):
        assert toy.logged(tmp_path / "broken", name) == toy.logged(tmp_path / "whole", name)
    events = EventAccumulator(str(tmp_path / "broken" / "tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize("call", [1, 2, 3, 5, 7])
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_abandons_the_rollout_or_evaluation_in_progress_and_saves(tmp_path, number, call):
    """The reward's calls: evaluation, step 1, evaluation, step 2, evaluation, step 3, evaluation."""
    calls, armed = [], threading.Event()

    def signalling(completion_ids):
        calls.append("started")
        if armed.is_set() and len(calls) == call:
            os.kill(os.getpid(), number)
            calls.append("went on")
        return toy.even_share(completion_ids)

    settings, before = {"max_steps": 3, "eval_steps": 1, "reward": signalling}, signal.getsignal(number)
    whole = run("ppo", tmp_path / "whole", HELD_OUT, **settings)
    calls.clear()
    armed.set()
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit):
        run("ppo", tmp_path / "broken", HELD_OUT, **settings)
    assert "went on" not in calls
    assert steps_in(tmp_path / "broken")[-1] == (call - 1) // 2
    assert signal.getsignal(number) is before
    resumed = run("ppo", tmp_path / "broken", HELD_OUT, **settings)
    assert toy.same_bits(toy.weights_of(resumed), toy.weights_of(whole))
    for name in ("metrics.jsonl", "samples.jsonl"):
        assert toy.logged(tmp_path / "broken", name) == toy.logged(tmp_path / "whole", name)


def test_a_finished_run_says_so_and_more_steps_keep_the_schedules_end(tmp_path, capsys):
    first, before = run("sft", tmp_path, max_steps=2, lr_schedule="cosine", min_lr_ratio=0.1), contents(tmp_path)
    again = run("sft", tmp_path, max_steps=2, lr_schedule="cosine", min_lr_ratio=0.1)
    assert "is finished, at step 2" in capsys.readouterr().err
    assert contents(tmp_path) == before
    assert toy.same_bits(toy.weights_of(again), toy.weights_of(first))
    run("sft", tmp_path, max_steps=4, lr_schedule="cosine", min_lr_ratio=0.1, precision="bf16", micro_batch_tokens=9)
    assert [line["lr"] for line in toy.logged(tmp_path)] == pytest.approx([1e-3, 5.5e-4, 1e-4, 1e-4])
    assert (
        contents(tmp_path)[tmp_path / "model" / "model.safetensors"] != before[tmp_path / "model" / "model.safetensors"]
    )
    config = yaml.safe_load((tmp_path / "config.yaml").read_text())
    assert (config["max_steps"], config["precision"], config["versions"]["torch"]) == (4, "bf16", version("torch"))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"batch_size": 5}, "batch_size: 4 and 5"),
        ({"seed": 1}, "seed: 42 and 1"),
        ({"lr": 0.5}, "lr"),
        ({"family": "llama"}, "weights of pretrain"),
        ({"lora_rank": 2}, "lora_rank"),
        ({"kind": "dpo"}, "trainer: 'SFTTrainer' and 'DPOTrainer'"),
    ],
)
def test_a_changed_setting_is_named_and_refused(tmp_path, change, named):
    run("sft", tmp_path, max_steps=1)
    before = contents(tmp_path)
    with pytest.raises(CoachError, match=f"differ in .*{named}.*fork"):
        run(**{"kind": "sft", "output": tmp_path, "max_steps": 2} | change)
    assert contents(tmp_path) == before


def test_changed_data_is_refused_and_a_fork_may_change_anything(tmp_path):
    run("sft", tmp_path / "a", max_steps=1)
    before, rows = contents(tmp_path / "a"), toy.rows_for("sft", seed=1)
    trainer, _ = toy.toy_run("sft", toy.strategy_named("naive"), output=str(tmp_path / "a"), max_steps=2)
    with pytest.raises(CoachError, match="differ in data"):
        trainer.fit(rows)
    for steps in (2, 3):  # the second time the fork resumes itself
        settings = {"output": str(tmp_path / "b"), "max_steps": steps, "lr": 0.01, "batch_size": 2}
        toy.toy_run("sft", toy.strategy_named("naive", seed=7), **settings)[0].fit(rows, resume_from=tmp_path / "a")
    assert [(line["step"], line["lr"]) for line in toy.logged(tmp_path / "b")] == [(2, 0.01), (3, 0.01)]
    with pytest.raises(CoachError, match="holds a run already"):
        run("sft", tmp_path / "a", {"resume_from": tmp_path / "b"}, max_steps=4)
    with pytest.raises(CoachError, match="is at step 3, and this run ends at step 2"):
        run("sft", tmp_path / "c", {"resume_from": tmp_path / "b"}, max_steps=2)
    with pytest.raises(CoachError, match="trains other weights"):
        run("sft", tmp_path / "c", {"resume_from": tmp_path / "a"}, family="llama")
    with pytest.raises(CoachError, match="there is no checkpoint at"):
        run("sft", tmp_path / "c", {"resume_from": tmp_path / "nothing"})
    assert contents(tmp_path / "a") == before


def test_another_reward_is_refused(tmp_path):
    run("ppo", tmp_path, max_steps=1)
    with pytest.raises(CoachError, match="differ in reward; the code of reward"):
        run("ppo", tmp_path, max_steps=2, reward=lambda completions: [0] * len(completions))


def test_steps_past_a_schedule_that_ended_at_zero_are_refused_or_stretch_it(tmp_path):
    run("sft", tmp_path, epochs=1, lr_schedule="cosine")
    before = contents(tmp_path)
    with pytest.raises(CoachError, match=r"is 0 from step 3 on.*--accept_changes to stretch it to step 6"):
        run("sft", tmp_path, epochs=2, lr_schedule="cosine")
    assert contents(tmp_path) == before
    run("sft", tmp_path, epochs=2, lr_schedule="cosine", accept_changes=True)
    assert [line["lr"] for line in toy.logged(tmp_path)[3:]] == pytest.approx([5e-4, 2.5e-4, 0.66987e-4], rel=1e-4)
    assert RunFolder(tmp_path).read_record()["accepted_changes"] == [
        {"step": 3, "changes": ["the schedule's end: 3 and 6"]}
    ]


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-40] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize("damage", [flip_a_bit, lambda file: file.unlink(), lambda file: os.truncate(file, 9)])
@pytest.mark.parametrize("name", ["actor-0.safetensors", "manifest.json"])
def test_a_damaged_checkpoint_is_reported_and_the_one_before_it_used(tmp_path, caplog, name, damage):
    whole, log = run("sft", tmp_path, max_steps=3, save_steps=1), toy.logged(tmp_path)
    damage(tmp_path / "checkpoints" / "step-3" / name)
    resumed = run("sft", tmp_path, max_steps=3, save_steps=1)
    assert "step-3 is damaged" in caplog.text
    assert (toy.logged(tmp_path), steps_in(tmp_path)) == (log, [2, 3])
    assert toy.same_bits(toy.weights_of(resumed), toy.weights_of(whole))
    for step in (2, 3):
        damage(tmp_path / "checkpoints" / f"step-{step}" / name)
    before = contents(tmp_path)
    with pytest.raises(CoachError, match=r"step-3 is damaged.*step-2 is damaged"):
        run("sft", tmp_path, max_steps=3, save_steps=1)
    assert contents(tmp_path) == before


def test_a_newer_format_is_refused(tmp_path):
    run("sft", tmp_path, max_steps=1)
    file = tmp_path / "checkpoints" / "step-1" / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 2}))
    with pytest.raises(CoachError, match="has format 2, and this coach reads 1"):
        run("sft", tmp_path, max_steps=2)


def test_pruning_keeps_the_latest_and_the_best_across_a_resume(tmp_path):
    def peak_at_2(completions):
        return [-abs(trainer.step - 2)] * len(completions)

    for steps in (4, 6):
        settings = {"output": str(tmp_path), "max_steps": steps, "save_steps": 1, "eval_steps": 1, "reward": peak_at_2}
        trainer, fit = toy.toy_run("ppo", toy.strategy_named("naive"), **settings)
        fit(**HELD_OUT)
        assert steps_in(tmp_path) == [2, steps - 1, steps]


def test_a_lora_checkpoint_holds_only_what_trains_in_fp32(tmp_path):
    run("sft", tmp_path, max_steps=1, lora_rank=2, precision="bf16")
    tensors = load_file(tmp_path / "checkpoints" / "step-1" / "actor-0.safetensors")
    assert len(tensors) == 3 * 2 * 8
    assert all(".lora_" in name and tensor.dtype == torch.float32 for name, tensor in tensors.items())


def test_a_callback_keeps_its_state(tmp_path):
    class Counter(Callback):
        count = 0

        def on_step_end(self, metrics):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    run("sft", tmp_path, max_steps=2, callbacks=[Counter()])
    run("sft", tmp_path, max_steps=5, callbacks=[toy.Recorder(), counter := Counter()])
    assert counter.count == 5


def test_a_folder_in_use_or_with_other_things_is_refused(tmp_path):
    (holder := RunFolder(tmp_path / "busy")).lock()
    with pytest.raises(CoachError, match="another run is using"):
        run("sft", tmp_path / "busy")
    holder.unlock()
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "config.yaml").write_text("a: 1")
    with pytest.raises(CoachError, match="not a coach run"):
        run("sft", tmp_path / "mine")
    assert [file.name for file in (tmp_path / "mine").iterdir()] == ["config.yaml"]


@pytest.mark.parametrize("record", ['{"status": "COMPLETED"}', '{"format": "csv"}', "[]"])
def test_another_programs_run_json_is_not_taken_for_a_run(tmp_path, record):
    theirs = {"run.json": record, "config.yaml": "a: 1"}
    for name, text in theirs.items():
        (tmp_path / name).write_text(text)
    for use in (lambda: run("sft", tmp_path), lambda: write_report(tmp_path)):
        with pytest.raises(CoachError, match=r"run\.json is another program's"):
            use()
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == theirs


@pytest.mark.parametrize("rest", [b"\0\0\0\n", b"\n", b"[]\n", b'\0\0 3}\n{"step": 4}\n', b'{"step": 2}'])
def test_what_a_power_cut_left_in_a_log_does_not_stop_a_resume(tmp_path, rest):
    run("sft", tmp_path, max_steps=2)
    with (tmp_path / "metrics.jsonl").open("ab") as log:
        log.write(rest)
    run("sft", tmp_path, max_steps=3)
    assert [row["step"] for row in toy.logged(tmp_path)] == [1, 2, 3]


def test_non_finite_gradients_are_skipped_and_logged_and_several_in_a_row_stop_the_run(tmp_path, caplog):
    class Poison(Callback):
        def on_fit_start(self):
            weight = self.trainer.models["actor"].model.transformer.ln_f.weight
            weight.register_hook(lambda gradient: gradient * (1 if self.trainer.step in (0, 2, 3) else torch.inf))

    with pytest.raises(CoachError, match=f"not finite {MAX_FAILURES} times in a row, up to step 9"):
        run("sft", tmp_path, max_steps=20, save_steps=4, callbacks=[Poison()])
    lines = toy.logged(tmp_path)
    assert [line["skipped_updates"] for line in lines] == [0, 1, 0, 0, 1, 1, 1, 1]
    assert lines[1]["grad_norm"] is None
    assert "step 2: the actor's gradient is not finite" in caplog.text
    assert all(weight.isfinite().all() for weight in toy.weights_of(run("sft", tmp_path, max_steps=9)).values())


def test_a_finished_run_without_its_checkpoints_is_left_alone(tmp_path):
    run("sft", tmp_path, max_steps=2)
    shutil.rmtree(tmp_path / "checkpoints")
    before = contents(tmp_path)
    with pytest.raises(CoachError, match="is finished, and cannot go on since its checkpoints are gone"):
        run("sft", tmp_path, max_steps=2)
    assert contents(tmp_path) == before


def test_an_evaluation_that_a_signal_put_off_can_still_be_the_best(tmp_path):
    def rising(completions):
        if trainer.step == 2 and not trainer.resumed:
            os.kill(os.getpid(), signal.SIGTERM)
        return [trainer.step] * len(completions)

    for interrupt in (True, False):
        settings = {"output": str(tmp_path), "max_steps": 2, "eval_steps": 1, "reward": rising}
        trainer, fit = toy.toy_run("ppo", toy.strategy_named("naive"), **settings)
        with pytest.raises(SystemExit) if interrupt else nullcontext():
            fit(**HELD_OUT)
    assert checkpoint.Manifest.read(tmp_path / "checkpoints" / "step-2").state["position"]["best"]["step"] == 2


@pytest.mark.parametrize("during", ["export", "wrap_up"])
def test_a_signal_while_the_results_are_written_ends_the_program_after_them(tmp_path, monkeypatch, during):
    write = getattr(RunStore, during)

    def signalled(*args, **options):
        os.kill(os.getpid(), signal.SIGINT)
        return write(*args, **options)

    monkeypatch.setattr(RunStore, during, signalled)
    with pytest.raises(KeyboardInterrupt):
        run("sft", tmp_path, max_steps=1)
    assert RunFolder(tmp_path).read_record()["finished_at"] == 1


def test_runs_that_start_in_the_same_second_get_folders_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("time.strftime", lambda _: "now")
    (tmp_path / "runs").touch()
    with pytest.raises(CoachError, match="cannot write runs/sft-now"):
        new_run_folder("sft")
    (tmp_path / "runs").unlink()
    assert [new_run_folder("sft") for _ in range(3)] == ["runs/sft-now", "runs/sft-now-2", "runs/sft-now-3"]


def test_more_episodes_go_on_after_a_short_last_step(tmp_path):
    for episodes in (3, 4):
        length = {"num_episodes": episodes, "max_timesteps": 1, "update_timesteps": 2}
        run("ppo", tmp_path, length, experience_batch_size=2, callbacks=[recorder := toy.Recorder()])
    assert [[rollout.sample.draw for rollout in one.rollouts] for one in recorder.experiences] == [[6, 7]]
    assert [line["step"] for line in toy.logged(tmp_path)] == [1, 2, 3]


def test_a_changed_classifier_is_refused(tmp_path, tokenizer):
    def with_classifier(seed):
        torch.manual_seed(seed)
        AutoModelForSequenceClassification.from_config(tiny_config("gpt2")).save_pretrained(tmp_path / "judge")
        tokenizer.save_pretrained(tmp_path / "judge")
        rewards = [toy.even_share, load_reward(tmp_path / "judge", label=1)]
        run("ppo", tmp_path / "run", max_steps=1 + seed, reward=rewards, tokenizer=tokenizer)

    with_classifier(0)
    with pytest.raises(CoachError, match="differ in the starting weights of reward"):
        with_classifier(1)


def test_new_heads_and_adapters_may_be_drawn_differently_on_a_resume(tmp_path, gpt2_folder):
    for seed in (1, 2):
        strategy = toy.strategy_named("naive")
        torch.manual_seed(seed)
        model, optim = strategy.prepare(toy.with_adam(RewardModel.from_pretrained(gpt2_folder, lora_rank=2)))
        RewardModelTrainer(strategy, model, optim, tokenizer=None, output=str(tmp_path), max_steps=seed).fit(
            toy.rows_for("rm")
        )
    assert [line["step"] for line in toy.logged(tmp_path)] == [1, 2]


@pytest.mark.parametrize("writer", ["tokenizer", "safetensors", "python"])
def test_every_writers_report_of_a_full_disk_becomes_a_clear_error(tmp_path, tokenizer, writer):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    write = {
        "tokenizer": lambda path: tokenizer.backend_tokenizer.save(str(path)),
        "safetensors": lambda path: save_file({"a": torch.zeros(999)}, path),
        "python": lambda path: path.write_bytes(bytes(999)),
    }[writer]
    with (
        pytest.raises(CoachError, match=r"cannot write .*File too large"),
        files.replacing(tmp_path / "file") as staged,
    ):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
        try:
            write(staged)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(tmp_path.iterdir())
