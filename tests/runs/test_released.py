"""Runs that the first release's own code stopped half-way end where its unbroken ones do."""

import io
import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import launch, toy
from tests.runs import released_cases
from tests.tiny import tiny_folder

RELEASE = "ac79da9"

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released")
    archive = subprocess.run(["git", "archive", RELEASE, "coach"], cwd=launch.ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"this checkout lacks the commit {RELEASE}")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder / "release", filter="data")
    tiny_folder(folder / "base", "llama")
    rows = [
        json.dumps({"prompt": f"the film {n}", "chosen": " good" * (1 + n % 3), "rejected": " bad"}) for n in range(14)
    ]
    (folder / "pairs.jsonl").write_text("\n".join(rows[:10]))
    (folder / "others.jsonl").write_text("\n".join(rows[10:]))
    command = [sys.executable, shutil.copy(released_cases.__file__, folder), *released_cases.NAMES]
    env = launch.environment(fresh=True) | {"PYTHONPATH": str(folder / "release")}
    status, output = launch.run(command, timeout=600, cwd=folder, env=env)
    assert status == 0, output[-4000:]
    return folder


@pytest.mark.parametrize("name", released_cases.NAMES)
def test_it_ends_where_the_unbroken_run_does(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    log = Path("round-1/training" if name == "agent" else "")
    whole, stopped = Path("whole", name), Path("stopped", name)
    assert len(toy.logged(stopped / log)) == 3
    assert "version" not in json.loads((stopped / "run.json").read_text())["identity"], "the release wrote it"
    released_cases.run(name, str(stopped))
    last = Path("round-2/training" if name == "agent" else "")
    for found, expected in zip(toy.logged(stopped / last), toy.logged(whole / last), strict=True):
        assert {key: found[key] for key in expected} == pytest.approx(expected, rel=1e-4, abs=1e-5)
    found, expected = (load_file(run / last / "model" / "model.safetensors") for run in (stopped, whole))
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", released_cases.COMMANDS)
def test_a_changed_setting_is_refused(name, folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.setitem(released_cases.COMMANDS, name, released_cases.COMMANDS[name] + " --max_grad_norm 0.5")
    with pytest.raises(SystemExit, match="differ in max_grad_norm"):
        released_cases.run(name, f"whole/{name}")
