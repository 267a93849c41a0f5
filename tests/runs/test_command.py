"""The command that goes on with a run."""

import shlex
import subprocess
import sys

import pytest

from coach.runs.command import resume_command, running
from tests import launch

SCRIPT = """
import os, sys
from coach.runs.command import resume_command, running
if os.environ.get("RANK", "0") == "0":
    print(resume_command("my run"))
    with running("sft"):
        print(resume_command("my run", "--accept_changes"))
"""
FLAGS = ["sft", "--config", "my run/config.yaml", "--output", "my run", "--accept_changes"]


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    return lambda *command: [
        shlex.split(line)
        for line in subprocess.check_output(
            command, cwd=tmp_path, env=launch.environment(fresh=True), text=True
        ).splitlines()
    ]


def test_a_script_gets_its_own_command_unless_that_holds_a_text(script):
    python = [sys.executable, "train.py", "--output", "my run", "--steps=20", "--lr", "1e-5"]
    assert script(*python)[0][1:] == python[1:]
    assert script(*python, "--key", "secret")[0] == ["None"]


def test_torchrun_comes_with_its_own_options(script):
    launcher = launch.torchrun(2)
    own, coach = script(*launcher, "train.py", "--steps", "3")
    assert own[1:] == [*launcher[1:], "train.py", "--steps", "3"]
    assert coach[1:] == [*launcher[1:], "-m", "coach", *FLAGS]


def test_behind_a_wrapper_torchruns_variables_give_the_launcher(monkeypatch):
    variables = {"TORCHELASTIC_RUN_ID": "none", "LOCAL_WORLD_SIZE": "8", "GROUP_WORLD_SIZE": "2", "GROUP_RANK": "1"}
    for name, value in (variables | {"MASTER_ADDR": "first", "MASTER_PORT": "29500"}).items():
        monkeypatch.setenv(name, value)
    with running("dpo"):
        command = resume_command("old", "--accept_changes")
    assert command.endswith(
        "torchrun --nnodes=2 --node_rank=1 --master_addr=first --master_port=29500 --nproc_per_node=8 -m coach dpo "
        "--config old/config.yaml --output old --accept_changes"
    )
