"""However a run ends, its work is kept, a user's files survive, and it says what is true."""

import json
import multiprocessing
import os
import re
import shlex
import shutil
import signal
import time

import pytest
from safetensors.torch import load_file

from coach import CoachError, watchdog
from coach.algorithms.ppo import PPO
from coach.callbacks import Callback, EarlyStopping, SaveCheckpoint
from coach.cli.main import main
from coach.runs import checkpoint
from coach.runs.folder import RunFolder
from coach.trainers import SFTConfig, store
from tests import toy
from tests.callbacks.test_early_stopping import Scripted
from tests.runs.test_resume import HELD_OUT, CrashAt, contents, run, steps_in

FLAKY = """
import os
def reward(completion_ids):
    if os.path.exists("down"):
        raise OSError("the judge is down")
    return [len(set(ids)) + ids[0] / 999 for ids in completion_ids]

from coach.callbacks import Callback
class Outage(Callback):
    def on_step_end(self, metrics):
        if metrics["step"] == 2:
            open("down", "w").close()
"""


def exported(folder):
    return load_file(folder / "model" / "model.safetensors")


def test_a_failing_reward_leaves_the_step_before_and_the_command_that_goes_on(
    tmp_path, gpt2_folder, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flaky.py").write_text(FLAKY)
    (tmp_path / "prompts.txt").write_text("the film\nbad\n")
    flags = f"--pretrain {gpt2_folder} --data prompts.txt --reward flaky.py:reward --callback flaky.py:Outage"
    with pytest.raises(SystemExit, match="the judge is down"):
        main(f"grpo {flags} --max_steps 3 --batch_size 2 --num_samples 2 --max_new_tokens 4 --report false".split())
    (folder,), said = (tmp_path / "runs").iterdir(), capsys.readouterr().err
    assert steps_in(folder) == [2]
    first, last = (shlex.split(found) for found in re.findall(r"o go on.*: .*?(grpo .*)", said))
    assert first == last, "a kill leaves no time to print it, so the opening has it too"
    (tmp_path / "down").unlink()
    main(last)
    assert [line["step"] for line in toy.logged(folder)] == [1, 2, 3]
    for private in ("run.json", "config.yaml", "checkpoints/step-3/manifest.json"):
        assert (folder / private).stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("failing_call", "saved"), [(5, [1, 2]), (6, [1])])
def test_an_error_in_a_step_is_saved_unless_an_update_has_changed_the_weights(
    tmp_path, monkeypatch, capsys, failing_call, saved
):
    """A step has two mini-batches, and adapts the KL coefficient before the first."""
    settings, calls, learn = {"max_steps": 3, "kl_target": 0.1, "kl_horizon": 4}, [], PPO.objectives
    whole = run("ppo", tmp_path / "whole", **settings)
    run("ppo", tmp_path / "broken", callbacks=[toy.StopAt(1)], **settings)

    def failing(algorithm, batch):
        calls.append(batch)
        if len(calls) + 2 == failing_call:
            raise MemoryError
        return learn(algorithm, batch)

    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr(PPO, "objectives", failing)
        run("ppo", tmp_path / "broken", **settings)
    assert steps_in(tmp_path / "broken") == saved
    assert ("between two updates" in capsys.readouterr().err) == (saved == [1])
    assert toy.same_bits(toy.weights_of(run("ppo", tmp_path / "broken", **settings)), toy.weights_of(whole))
    assert toy.logged(tmp_path / "broken") == toy.logged(tmp_path / "whole")


def test_a_failing_callback_leaves_its_step_also_in_a_folder_of_the_users(tmp_path):
    with pytest.raises(RuntimeError, match="crash"):
        run("sft", tmp_path / "run", max_steps=9, callbacks=[CrashAt(2), SaveCheckpoint(tmp_path / "own", 100)])
    assert (steps_in(tmp_path / "run"), list(checkpoint.find(tmp_path / "own"))) == ([2], [2])


def test_the_clock_asks_for_checkpoints(tmp_path, monkeypatch):
    class FourMinutes(Callback):
        now = 0.0

        def monotonic(self):
            return self.now

        def on_learn_batch_start(self):
            self.now += 240

    monkeypatch.setattr(store, "time", clock := FourMinutes())
    run("sft", tmp_path, max_steps=7, keep_checkpoints=0, callbacks=[clock])
    assert steps_in(tmp_path) == [3, 6, 7]


def test_a_closed_terminal_saves_as_sigterm_does(tmp_path):
    class HangUp(Callback):
        def on_step_end(self, metrics):
            os.kill(os.getpid(), signal.SIGHUP)

    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        with pytest.raises(SystemExit, match="129"):
            run("sft", tmp_path, max_steps=3, callbacks=[HangUp()])
    finally:
        signal.signal(signal.SIGHUP, before)
    assert steps_in(tmp_path) == [1]


def test_a_users_files_survive_further_training(tmp_path):
    run("sft", tmp_path, max_steps=1, keep_checkpoints=1)
    model, first = tmp_path / "model", exported(tmp_path)
    card = (model / "README.md").read_text() + "\nMy results."
    theirs = {"README.md": card, "model-q4.gguf": "gguf", ".git/HEAD": "main", "model-merged.safetensors": "mine"}
    (model / ".git").mkdir()
    for name, text in (theirs | {"generation_config.json": "{}"}).items():
        (model / name).write_text(text)
    (tmp_path / "checkpoints/step-1/scores.csv").write_text("1")
    run("sft", tmp_path, max_steps=3, keep_checkpoints=1)
    assert {name: (model / name).read_text() for name in theirs} == theirs
    assert (model / "generation_config.json.bak").read_text() == "{}"
    assert "eos_token_id" in json.loads((model / "generation_config.json").read_text())
    assert not toy.same_bits(exported(tmp_path), first)
    assert [file.name for file in (tmp_path / "checkpoints/kept-step-1").iterdir()] == ["scores.csv"]


@pytest.mark.parametrize("left", [("model", "run.json", "metrics.jsonl"), ("model", "run.json"), ("model",)])
def test_a_model_that_cannot_be_written_again_is_not_replaced(tmp_path, left):
    run("sft", tmp_path, max_steps=3, callbacks=[toy.StopAt(2)])
    for path in (path for path in tmp_path.iterdir() if path.name not in left):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    before = contents(tmp_path)
    for settings in ({}, {"lr": 0.5, "accept_changes": True}):
        with pytest.raises(CoachError, match=r"checkpoints are gone|not a coach run"):
            run("sft", tmp_path, max_steps=3, **settings)
    assert contents(tmp_path) == before


def test_nor_is_it_replaced_by_an_earlier_one(tmp_path):
    run("sft", tmp_path, max_steps=3, save_steps=1)
    shutil.rmtree(tmp_path / "checkpoints/step-3")
    with pytest.raises(CoachError, match="holds the model of step 3"):
        run("sft", tmp_path, max_steps=2)


def test_the_model_may_be_a_link_and_the_output_a_new_disk(tmp_path):
    output, disk = tmp_path / "run", tmp_path / "disk"
    (output / "lost+found").mkdir(parents=True)
    (output / "model").symlink_to(disk)
    with pytest.raises(CoachError, match="link to a folder that is not there"):
        run("sft", output, max_steps=1)
    disk.mkdir()
    for steps in (1, 2):
        trainer = run("sft", output, max_steps=steps)
    assert (output / "model").is_symlink()
    name = "transformer.ln_f.weight"
    assert load_file(disk / "model.safetensors")[name].equal(toy.weights_of(trainer)[f"actor.model.{name}"])


@pytest.mark.parametrize("lost", ["model", "model/config.json", "report.html"])
def test_a_finished_run_writes_again_what_is_missing(tmp_path, lost):
    settings = {"max_steps": 1, "report": lost == "report.html"}
    run("sft", tmp_path, **settings)
    weights, log = exported(tmp_path), toy.logged(tmp_path)
    shutil.rmtree(tmp_path / lost) if lost == "model" else (tmp_path / lost).unlink()
    run("sft", tmp_path, **settings)
    assert (tmp_path / lost).exists()
    assert toy.same_bits(exported(tmp_path), weights)
    assert toy.logged(tmp_path) == log


def test_a_process_that_a_reward_forks_has_the_usual_signal_handlers(tmp_path):
    def reward(completion_ids):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[60])
        child.start()
        child.terminate()
        child.join(30)
        assert child.exitcode == -signal.SIGTERM
        with multiprocessing.get_context("fork").Pool(1) as pool:
            assert pool.apply(signal.getsignal, [signal.SIGTERM]) == usual
        return toy.even_share(completion_ids)

    usual = signal.getsignal(signal.SIGTERM)
    assert run("grpo", tmp_path, max_steps=2, reward=reward).step == 2


def test_a_wait_for_a_callback_is_named(tmp_path):
    class Upload(Callback):
        def on_step_end(self, metrics):
            self.waits = watchdog.waiting_for()

    run("sft", tmp_path, max_steps=1, callbacks=[upload := Upload()])
    assert upload.waits == ["the callback Upload's on_step_end"]


@pytest.mark.parametrize(
    ("kind", "settings", "problem"),
    [
        ("sft", {"lr": 0}, "learning rate is 0"),
        ("sft", {"warmup_steps": 5, "max_steps": 1}, "only step is the warm-up's first"),
        ("ppo", {"critic_only_steps": 2}, "all 2 steps are critic_only_steps"),
        ("grpo", {"reward": lambda completions: [1] * len(completions)}, "made no update to the actor in 2 steps"),
    ],
)
def test_a_run_without_an_update_fails(tmp_path, kind, settings, problem):
    for _ in range(2):
        with pytest.raises(CoachError, match=problem):
            run(kind, tmp_path, **{"max_steps": 2} | settings)
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(("steps", "problem"), [(12, "not finite 5 times in a row, up to step 5"), (2, "no update")])
def test_activations_that_overflow_in_fp16_end_in_an_error_that_names_bf16(tmp_path, steps, problem):
    class Overflow(Callback):
        def on_fit_start(self):
            layer = self.trainer.models["actor"].model.transformer.h[0].mlp
            layer.register_forward_hook(lambda module, inputs, output: output * 1e4 * 1e4)

    with pytest.raises(CoachError, match=f"{problem}.*bf16"):
        run("sft", tmp_path, max_steps=steps, precision="fp16", callbacks=[Overflow()])
    assert not (tmp_path / "model").exists()


@pytest.mark.parametrize(
    ("rewards", "advice"), [([0.65, 0.3, 0], "No evaluation beat"), ([0.65, 0.9, 0], "best at step 1: coach export")]
)
def test_a_run_that_ended_worse_than_it_began_says_so_also_after_a_resume(tmp_path, caplog, rewards, advice):
    class Scores:
        def __call__(self, completion_ids):
            held_out = len(completion_ids) == 3
            return [rewards[self.trainer.step]] * 3 if held_out else toy.even_share(completion_ids)

    for callbacks in ([toy.StopAt(1)], []):
        settings = {"output": str(tmp_path), "max_steps": 2, "eval_steps": 1, "callbacks": callbacks}
        scores = Scores()
        scores.trainer, fit = toy.toy_run("grpo", toy.strategy_named("naive"), reward=scores, **settings)
        fit(**HELD_OUT)
    assert re.search(f"worse than it began: its evaluation reward went from 0.65 to 0. .*{advice}", caplog.text)


@pytest.mark.parametrize(("slope", "warns"), [(1, True), (-1, False)])
def test_without_evaluations_the_steps_tell(tmp_path, caplog, slope, warns):
    run("sft", tmp_path, max_steps=10, callbacks=[Scripted("loss", [20 + slope * step for step in range(11)])])
    assert ("its loss went from 23 in the first 5 steps to 28" in caplog.text, bool(caplog.text)) == (warns, warns)


def test_early_stopping_leaves_the_best_model(tmp_path):
    def stopped(output, *callbacks):
        callbacks = [Scripted("eval_loss", [5, 4, 3, 6, 6, 6]), EarlyStopping(patience=3), *callbacks]
        settings = {"max_steps": 9, "eval_steps": 1, "save_steps": 0, "keep_checkpoints": 1, "callbacks": callbacks}
        trainer, fit = toy.toy_run("sft", toy.strategy_named("naive"), output=output, **settings)
        fit(eval_data=toy.rows_for("sft", 2, seed=1))
        return toy.weights_of(trainer)

    best, folder = toy.weights_of(run("sft", tmp_path / "two", max_steps=2)), tmp_path / "run"
    stopped(str(folder), toy.StopAt(3))
    assert toy.same_bits(stopped(str(folder)), best)
    assert toy.same_bits(stopped(None), best)
    assert (steps_in(folder), RunFolder(folder).read_record()["stopped_at"]) == ([2, 5], 5)
    shutil.rmtree(folder / "checkpoints/step-2")
    stopped(str(folder))
    assert toy.same_bits(exported(folder), exported(tmp_path / "two"))
    assert "weights of step 2" in (folder / "model/README.md").read_text()


@pytest.mark.parametrize("setting", ["batch_size", "epochs"])
def test_a_size_of_a_billion_is_refused(setting):
    with pytest.raises(CoachError, match=f"{setting} must be between"):
        SFTConfig(**{setting: 10**9})
