"""Faults in every stage, and what may change when a run goes on."""

import os
import re
import shutil
import signal
from collections import Counter

import pytest

from coach.agents.exploration import TrajectoryCollector
from coach.callbacks import Callback
from coach.environments.runner import EpisodeRunner
from coach.errors import CoachError
from coach.runs import files
from coach.runs.folder import RunFolder
from coach.strategies import NaiveStrategy
from coach.trainers.lifecycle import Lifecycle
from coach.trainers.store import RunStore
from tests import toy
from tests.agents import kill_and_resume, lock
from tests.agents.lock import Lock, expert_row, read
from tests.tiny import tiny_folder

SAME = {"sft_eval_epochs": 2}


class Killed(BaseException):
    pass


class Steps(Callback):
    def __init__(self):
        self.taken = Counter()

    def on_learn_batch_end(self, metrics, experience):
        self.taken[self.trainer.config.output, self.trainer.step] += 1


def test_killed_as_any_result_is_written_it_goes_on_to_the_same_and_repeats_no_stage(
    base, whole, tmp_path, monkeypatch
):
    killed, written, commit, steps = [], Counter(), files.commit, Steps()

    def dying(staged, path):
        name = path.relative_to(tmp_path).as_posix()
        wanted = path.parent.name != "training" or path.name == "model"
        wanted &= not name.endswith((".txt", ".yaml", "run.json", "manifest.json", "step-2", "step-6"))
        if wanted and name not in killed and not name.startswith("round-2"):
            killed.append(name)
            raise Killed
        written[name] += 1
        commit(staged, path)

    monkeypatch.setattr(files, "commit", dying)
    monkeypatch.setattr(Lifecycle, "rescue", lambda *_: None)  # a real kill leaves no time to save
    save = RunStore.save  # a kill also ends the training, which an error in the writing thread does only later
    monkeypatch.setattr(RunStore, "save", lambda *args, **options: save(*args, **options | {"wait": True}))
    for _ in range(50):
        try:
            lock.run(base, tmp_path, callbacks=[steps], save_steps=2, **SAME)
            break
        except Killed:
            (tmp_path / ".model.partial").mkdir(exist_ok=True)  # as after a real kill, which cleans nothing up
    stages = [f"round-1/{name}.json" for name in ("explored", "step_rewards", "pairs", "trained", "validation", "test")]
    others = ["experts.json", "round-0/training/checkpoints/step-4", "round-0/training/model", "model", "results.json"]
    assert set(killed) >= {*stages, *others}
    assert {written[name] for name in written if re.fullmatch(r"round-\d/\w+\.json", name)} == {1}
    sft = [steps.taken[str(tmp_path / "round-0/training"), step] for step in range(8)]
    assert sft == [1, 1, 2, 2, 1, 1, 2, 2]
    lock.assert_same_run(whole, tmp_path)


def test_sigterm_in_sfts_evaluation_and_in_a_round_then_more_rounds(base, whole, tmp_path, monkeypatch):
    class Terminate(Callback):
        def on_learn_batch_start(self):
            if "round-1" in self.trainer.config.output:
                os.kill(os.getpid(), signal.SIGTERM)

    run = EpisodeRunner.run
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="143"):
        patch.setattr(EpisodeRunner, "run", lambda *args: os.kill(os.getpid(), signal.SIGTERM) or run(*args))
        lock.run(base, tmp_path, rounds=0, **SAME)
    assert len(toy.logged(tmp_path / "round-0/training")) <= 2
    with pytest.raises(SystemExit, match="143"):
        lock.run(base, tmp_path, rounds=1, callbacks=[Terminate()], **SAME)
    assert [path.name for path in tmp_path.glob("round-*/training/checkpoints/*")] == ["step-1"]
    assert len(lock.run(base, tmp_path, rounds=1, **SAME)["rounds"]) == 2
    lock.run(base, tmp_path, **SAME)
    lock.assert_same_run(whole, tmp_path)


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def test_a_finished_run_plays_nothing_under_other_budgets_and_paths(base, whole, copy, tmp_path, monkeypatch):
    monkeypatch.setattr(TrajectoryCollector, "play", None)
    shutil.rmtree(copy / "model")
    lock.run(shutil.copytree(base, tmp_path / "moved"), copy, cache_tokens=99, micro_batch_tokens=99, **SAME)
    lock.assert_same_run(whole, copy)


def test_a_change_is_named_and_refused(base, whole, copy, tmp_path):
    fewer = type("Fewer", (Lock,), {"tasks": lambda self, split: Lock().tasks(split)[: 7 if split == "test" else 8]})
    for changes, message in [
        ({"step_threshold": 0.5, "max_steps": 3}, "max_steps: 2 and 3; .*step_threshold: 0.01 and 0.5"),
        ({"strategy": NaiveStrategy(seed=1)}, "seed: 42 and 1"),
        ({"data": [expert_row(0, "aaa")]}, "differ in data"),
        ({"env": fewer}, "differ in the environment's tasks"),
        ({"pretrain": tiny_folder(tmp_path / "other", "llama", 1, num_hidden_layers=1)}, "starting weights"),
        ({"rounds": 1}, "has finished 2 rounds"),
    ]:
        with pytest.raises(CoachError, match=message):
            lock.run(**{"pretrain": base, "output": copy} | SAME | changes)
    lock.assert_same_run(whole, copy)
    assert (copy / "config.yaml").read_bytes() == (whole / "config.yaml").read_bytes()


def test_a_run_that_got_nowhere_may_start_as_another(base, tmp_path):
    for rows in (3, 2):
        with lock.pipeline(base, tmp_path, max_rows=rows) as pipeline:
            assert len(pipeline.experts()) == rows


def test_foreign_and_locked_folders_are_refused(base, whole, copy, tmp_path):
    with pytest.raises(CoachError, match="not a coach run"):
        lock.run(base, tmp_path)
    with pytest.raises(CoachError, match="a run of another command"):
        lock.run(base, copy / "round-0/training")
    with lock.pipeline(base, copy, **SAME) as pipeline:
        with pytest.raises(CoachError, match="another run is using"):
            lock.run(base, copy, **SAME)
        with pytest.raises(CoachError, match="are 1 to 2, and not 0"):
            pipeline.explore(0)
    with pytest.raises(CoachError, match="inside `with"):
        pipeline.run()
    (copy / "metrics.jsonl").unlink()  # so that other commands also refuse a pipeline that has not reported yet
    assert RunFolder(copy).record() == read(whole / "run.json")


def test_a_damaged_stage_file_is_named_and_can_be_made_again(base, whole, copy):
    (copy / "round-2/pairs.json").write_text("[{")
    with pytest.raises(CoachError, match=r"round-2/pairs\.json .* delete it"):
        lock.run(base, copy, **SAME)
    (copy / "round-2/pairs.json").unlink()
    lock.run(base, copy, **SAME)
    lock.assert_same_run(whole, copy)


@pytest.mark.slow
def test_real_kills_in_every_stage(tmp_path):
    assert kill_and_resume.check(tmp_path) == len(kill_and_resume.MOMENTS)


def test_a_stage_that_plays_keeps_its_finished_chunks_across_an_error(whole, tmp_path, monkeypatch, capsys):
    played, play = [], TrajectoryCollector.play

    def failing_once(player, load, starts, greedy):
        played.append(len(starts))
        if len(played) == 2:
            raise MemoryError
        return play(player, load, starts, greedy=greedy)

    monkeypatch.setattr("coach.agents.pipeline.CHUNK", 4)
    monkeypatch.setattr(TrajectoryCollector, "play", failing_once)
    given = whole / "round-0/training/model", tmp_path
    with pytest.raises(MemoryError):
        lock.run(*given, without=["sft_"], sft_epochs=0, rounds=0)
    assert f"To go on: run it again with the output {tmp_path}" in capsys.readouterr().err
    lock.run(*given, without=["sft_"], sft_epochs=0, rounds=0)
    assert played == [4, 2, 2, 4, 4], "six validation tasks, and eight for the test"
    assert read(tmp_path / "round-0/validation.json") == read(whole / "round-0/validation.json")
    assert not (tmp_path / ".parts").exists()


def test_a_mended_environment_needs_the_flag_and_a_users_files_survive(base, whole, tmp_path):
    class Mended(lock.Lock):
        def close(self):
            self.typed = []

    copy = shutil.copytree(whole, tmp_path / "run")
    (copy / "model/README.md").write_text("mine")
    (copy / "model/model.safetensors").unlink()
    with pytest.raises(CoachError, match="differ in the code of env"):
        lock.run(base, copy, env=Mended, **SAME)
    lock.run(base, copy, env=Mended, accept_changes=True, **SAME)
    assert read(copy / "run.json")["accepted_changes"] == [{"round": 3, "changes": ["the code of env"]}]
    assert (copy / "model/README.md").read_text() == "mine"
    assert (copy / "model/model.safetensors").read_bytes() == (whole / "model/model.safetensors").read_bytes()


def test_lora_has_its_own_default_learning_rates(base, tmp_path):
    config = lock.pipeline(base, tmp_path, without=["lr", "sft_lr"], lora_rank=2).config
    assert (config.sft_lr, config.lr) == (2e-4, 3e-5)
