"""Only in offline mode, with error reports off. The tests read the files that `wandb sync` would upload."""

import json
import os
import struct
import sys

import pytest

from coach import CoachError
from coach.callbacks import WeightsAndBiases
from tests import toy
from tests.agents import lock

BLOCK = 32768


@pytest.fixture(scope="module", autouse=True)
def offline(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        folders = {f"{kind}_DIR": tmp_path_factory.mktemp("wandb") for kind in ("CONFIG", "DATA", "CACHE")}
        quiet = {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}
        quiet |= {"X_DISABLE_STATS": "true", "X_DISABLE_META": "true", "X_DISABLE_MACHINE_INFO": "true"}
        for name, value in (quiet | folders).items():
            patch.setenv(f"WANDB_{name}", str(value))
        import wandb

        yield
        wandb.teardown()


def records(folder):
    """Each file is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        content, at, pending = path.read_bytes(), 7, b""
        while at < len(content):
            if BLOCK - at % BLOCK < 7:
                at += BLOCK - at % BLOCK
            _, size, kind = struct.unpack_from("<IHB", content, at)
            pending, at = pending + content[at + 7 : at + 7 + size], at + 7 + size
            if kind in (1, 4):  # whole, or a last piece
                yield Record.FromString(pending)
                pending = b""


def to_device(folder, kind):
    return [getattr(record, kind) for record in records(folder) if record.HasField(kind)]


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(folder, *names):
    rows = (as_dict(one.item) for one in to_device(folder, "history"))
    return [tuple(row[name] for name in names) for row in rows if row.keys() >= set(names)]


def test_a_resume_goes_on_in_the_same_run_and_a_fork_in_another(tmp_path, tokenizer):
    def train(output, max_steps, **options):
        callbacks = [WeightsAndBiases(project="mine")]
        settings = {"output": str(output), "max_steps": max_steps, "tokenizer": tokenizer, "report": False}
        toy.toy_run("grpo", toy.strategy_named("naive"), callbacks=callbacks, **settings)[1](["the film"], **options)

    run, fork = tmp_path / "run", tmp_path / "fork"
    train(run, 2)
    train(run, 3)
    train(fork, 4, resume_from=run)
    assert history(run, "step", "reward") == [(row["step"], row["reward"]) for row in toy.logged(run)]
    evaluations = toy.logged(run, "evaluations.jsonl")
    assert history(run, "step", "eval_reward") == [(row["step"], row["eval_reward"]) for row in evaluations]
    assert [row["step"] for row in evaluations] == [0, 2, 3]
    first, second, third = (one for folder in (run, fork) for one in to_device(folder, "run"))
    assert first.run_id == second.run_id != third.run_id
    assert (first.project, first.display_name, as_dict(first.config.update)["num_samples"]) == ("mine", "run", 3)
    assert ("*", "step") in [(one.glob_name, one.step_metric) for one in to_device(run, "metric")]
    table = json.loads(next(fork.glob("wandb/offline-run-*/files/media/table/*.json")).read_bytes())
    assert (table["columns"], table["data"][0][0]) == (["prompt", "response", "reward"], "the film")


def test_a_pipeline_is_one_run(tmp_path):
    base, run = lock.base_model(tmp_path / "base"), tmp_path / "run"
    for rounds in (0, 1):
        found = lock.run(base, run, rounds=rounds, callbacks=[WeightsAndBiases()], sft_epochs=2, report=False)
    assert len({one.run_id for one in to_device(run, "run")}) == 1
    assert history(run, "rounds/round", "rounds/test_reward") == [
        (r["round"], r["test_reward"]) for r in found["rounds"]
    ]
    losses = [loss for number in (0, 1) for (loss,) in history(run, f"round-{number}/loss")]
    assert losses == [row["loss"] for row in toy.logged(run)]


def test_mistakes_are_named(monkeypatch):
    with pytest.raises(CoachError, match="has no projet"):
        WeightsAndBiases(projet="a")
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(CoachError, match="pip install wandb"):
        WeightsAndBiases()
