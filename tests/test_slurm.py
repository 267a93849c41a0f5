"""examples/slurm.sbatch, unchanged, under a real Slurm."""

import os
import re
import shutil
import sys

import pytest
from safetensors.torch import load_file

from tests import launch, toy
from tests import slurm as cluster
from tests.tiny import tiny_folder

# At steps 2 and 4 the ranks wait for Slurm's signal. They then need longer than torchrun would give them.
CALLBACK = """
import os, pathlib, time
from coach.callbacks import Callback
from coach.strategies import signals

class Slow(Callback):
    def on_step_end(self, metrics):
        step = metrics["step"]
        if step in (2, 4) and "SLURM_JOB_ID" in os.environ:
            pathlib.Path(f"waiting-{step}-{os.environ['RANK']}").touch()
            while not signals.received():
                time.sleep(0.1)
            pathlib.Path(f"signalled-{step}").touch()
            time.sleep(35)
"""


@pytest.fixture
def slurm():
    if os.geteuid() or not all(map(shutil.which, cluster.PROGRAMS)):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2")
    with cluster.running() as running:
        yield running


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_job_that_is_requeued_by_hand_and_at_its_time_limit_equals_the_unbroken_run(slurm, tmp_path):
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "slow.py").write_text(CALLBACK)
    (tmp_path / "rows.txt").write_text("".join(f"the film number {number} was good\n" for number in range(24)))
    command = ["sft", "--pretrain", tiny_folder(tmp_path / "model"), "--data", "rows.txt", "--strategy", "fsdp"]
    command += ["--batch_size", 4, "--max_steps", 6, "--callback", "slow.py:Slow"]
    log = slurm.folder / "job.log"
    size = "--nodes=1", "--ntasks-per-node=2", "--gpus-per-node=2", f"--output={log}"
    script = launch.ROOT / "examples/slurm.sbatch"
    job = slurm("sbatch", "--parsable", *size, script, *command, "--output", "requeued", cwd=tmp_path)

    def wait_for_files(pattern, count=1):
        def are_there():
            assert slurm.job(job)["JobState"] not in ("FAILED", "TIMEOUT", "COMPLETED"), slurm.logs()
            return len(list(tmp_path.glob(pattern))) == count

        slurm.wait_for(are_there)

    wait_for_files("waiting-2-*", 2)
    assert "AllocMem=4096" in slurm("scontrol", "show", "node")  # and not the cluster's small default
    slurm("scontrol", "requeue", job)
    wait_for_files("waiting-4-*", 2)
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # so that the limit is now less than 300 seconds away
    wait_for_files("signalled-4")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    slurm.wait_for(lambda: slurm.job(job)["JobState"] in ("FAILED", "TIMEOUT", "COMPLETED"))
    assert (slurm.job(job)["JobState"], slurm.job(job)["Restarts"]) == ("COMPLETED", "2"), slurm.logs()
    assert re.findall(r"Stopped at step (\d+)", log.read_text()) == ["2", "4"], slurm.logs()
    assert "Traceback" not in log.read_text()

    status, output = launch.run(launch.torchrun(2, "-m", "coach", *command, "--output", "unbroken"), cwd=tmp_path)
    assert status == 0, output
    runs = tmp_path / "requeued", tmp_path / "unbroken"
    assert toy.logged(runs[0]) == toy.logged(runs[1])
    assert toy.same_bits(*(load_file(run / "model/model.safetensors") for run in runs))
