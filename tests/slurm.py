"""A real Slurm of one node, in a network namespace that has only a loopback interface."""

import os
import secrets
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from tests import launch

PROGRAMS = ("slurmctld", "slurmd", "sbatch", "munged", "ip")
_CONFIG = """
ClusterName=coach
SlurmctldHost={host}(127.0.0.1)
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=1
SchedulerParameters=sched_interval=1
SlurmdParameters=config_overrides
KillWait=120
GresTypes=gpu
NodeName={host} NodeAddr=127.0.0.1 CPUs=8 RealMemory=4096 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class Slurm:
    """`slurm("squeue", "-h")` is a command's output."""

    def __init__(self, folder, namespace):
        self.folder, self.inside = folder, ["ip", "netns", "exec", namespace]
        self.env = launch.environment(fresh=True, GLOO_SOCKET_IFNAME="", SLURM_CONF=str(folder / "slurm.conf"))

    def __call__(self, *command, cwd=launch.ROOT):
        status, output = launch.run([*self.inside, *map(str, command)], env=self.env, cwd=cwd)
        assert status == 0, f"{output}\n{self.logs()}"
        return output.strip()

    def job(self, number):
        return dict(word.partition("=")[::2] for word in self("scontrol", "show", "job", number).split())

    def wait_for(self, condition):
        deadline = time.monotonic() + launch.TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, self.logs()
            time.sleep(0.5)

    def logs(self):
        return "\n".join(f"{path.name}:\n{path.read_text()[-3000:]}" for path in self.folder.glob("*.log"))


@contextmanager
def running():
    namespace = f"coach-slurm{os.getpid()}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        (folder / "slurm.conf").write_text(_CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder))
        # Slurm counts a GPU for each device file, whatever the device is.
        (folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        # The namespace shows no cgroups, and none is used. Unless a plugin is named, slurmd looks for them and stops.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        (folder / "spool").mkdir()
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))
        subprocess.run(["ip", "netns", "add", namespace], check=True)
        stack.callback(_remove, namespace)
        slurm = Slurm(folder, namespace)
        slurm("ip", "link", "set", "lo", "up")
        slurm("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # with 127.0.0.1 alone, glibc resolves no IPv4 name

        def start(*command):
            log = stack.enter_context((folder / f"{command[0]}.log").open("w"))
            daemon = subprocess.Popen([*slurm.inside, *command], env=slurm.env, stdout=log, stderr=log, cwd=folder)
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        files = (f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed"))
        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        slurm.wait_for((folder / "munge.socket").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        slurm.wait_for(lambda: slurm("sinfo", "--noheader", "--format=%t") == "idle")
        yield slurm


def _remove(namespace):
    """A job's processes are no children of the daemons, but all are in the namespace."""
    for pid in subprocess.check_output(["ip", "netns", "pids", namespace], text=True).split():
        with suppress(psutil.NoSuchProcess):
            psutil.Process(int(pid)).kill()
    subprocess.run(["ip", "netns", "delete", namespace], check=True)
