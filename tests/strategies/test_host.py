"""What coach learns of its host: the limit on memory, the interface for gloo, and the operating system."""

import os
import subprocess
import sys

import psutil
import pytest
import torch.distributed as dist

from coach.strategies import hardware
from coach.strategies.network import choose_gloo_interface
from tests.launch import ROOT

JOB = "slurm/job_7/step_0/task_0"
V2 = "30 20 0:25 {} {}/all rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = "31 20 0:26 {} {}/memory rw - cgroup cgroup rw,memory\n"
V1_LIMIT = "memory.limit_in_bytes"
CGROUPS = {
    "v2": (V2, "/", f"0::/{JOB}", {f"all/{JOB}/memory.max": "max", "all/slurm/job_7/memory.max": 500}),
    "v2, less above": (V2, "/", f"0::/{JOB}", {f"all/{JOB}/memory.max": 900, "all/slurm/memory.max": 500}),
    "v2 in a container": (V2, "/", "0::/", {"all/memory.max": 500, "all/other/memory.max": 1}),
    "v1": (
        V1,
        "/",
        f"5:cpu,cpuacct:/other\n4:memory:/{JOB}\n0::/",
        {f"memory/{V1_LIMIT}": 2**63 - 4096, f"memory/slurm/job_7/{V1_LIMIT}": 500, f"memory/other/{V1_LIMIT}": 1},
    ),
    "v1 in a container": (V1, "/docker/ab", f"4:memory:/docker/ab/{JOB}", {f"memory/slurm/job_7/{V1_LIMIT}": 500}),
}


@pytest.mark.parametrize("case", CGROUPS)
def test_the_memory_limit_is_the_least_of_the_cgroup_and_its_ancestors(case, tmp_path, monkeypatch):
    mount, root, memberships, limits = CGROUPS[case]
    monkeypatch.setattr(hardware, "_PROCESS", tmp_path)
    assert hardware.host_bytes() == psutil.virtual_memory().total  # as on macOS
    for name, content in (limits | {"cgroup": memberships, "mountinfo": mount.format(root, tmp_path).strip()}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert hardware.host_bytes() == 500
    (limit,) = (tmp_path / name for name, content in limits.items() if content == 500)
    usage, prefix = ("memory.current", "") if mount == V2 else ("memory.usage_in_bytes", "total_")
    limit.with_name(usage).write_text("400\n")
    limit.with_name("memory.stat").write_text(f"anon 370\n{prefix}active_file 10\n{prefix}inactive_file 20\n")
    assert hardware.available_host_bytes() == 500 - 400 + 30


@pytest.mark.parametrize(("given", "expected"), [("", ("lo", "lo0")), ("ib0", ("ib0",))])
def test_ranks_on_one_host_use_the_loopback_unless_the_user_chose(given, expected, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", given)
    monkeypatch.setenv("COACH_CHOSEN_IFNAME", "")
    choose_gloo_interface(dist.HashStore(), 0, 1)
    assert os.environ["GLOO_SOCKET_IFNAME"] in expected


@pytest.mark.parametrize(
    ("program", "code", "start"),
    [
        ("coach.exe", "from coach.cli.main import main", "coach: error: coach runs on"),
        ("-m", "import coach.__main__", "coach: error: coach runs on"),
        ("train.py", "from coach.trainers import SFTTrainer", "Traceback"),
    ],
)
def test_windows_users_are_sent_to_wsl(program, code, start):
    # The standard library reads the platform as it is imported, so that comes first.
    windows = f"import sys, hashlib, pathlib; sys.platform, sys.argv[0] = 'win32', {program!r}; {code}"
    ended = subprocess.run([sys.executable, "-S", "-c", windows], cwd=ROOT, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stderr.startswith(start)) == (1, True)
    assert "install coach inside WSL" in ended.stderr.splitlines()[-1]


def test_an_interface_that_a_parent_process_chose_is_chosen_anew(monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "COACH_CHOSEN_IFNAME"):
        monkeypatch.setenv(name, "ib0")
    choose_gloo_interface(dist.HashStore(), 0, 1)
    assert os.environ["GLOO_SOCKET_IFNAME"] in ("lo", "lo0")
