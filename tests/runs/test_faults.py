import os
import re
import shutil
import signal
import subprocess
import time

import pytest
from safetensors.torch import load_file

from tests import launch, toy
from tests.runs import kill_and_resume
from tests.runs.fault_cases import MISTAKES, flags, write_inputs
from tests.runs.test_stages import assert_each_starts_at_its_reference

TROUBLE = """
import os, pathlib, signal, time
from coach.models import Critic
calls = 0
def reward(completion_ids):
    global calls
    calls += 1
    trouble = os.environ.get("TROUBLE") if calls == 3 else None
    if trouble == "sleep":
        pathlib.Path(__file__).with_name("asleep" + os.environ["RANK"]).touch()
        time.sleep(600)
    if trouble == "die" and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)
    if trouble == "stop" and os.environ["RANK"] == "1":
        os.kill(os.getpid(), signal.SIGSTOP)
    if trouble == "fail" and os.environ["RANK"] == "1":
        Critic.forward = lambda *args: {}["out of memory on rank 1"]
    return [len(set(ids)) / 4 for ids in completion_ids]
"""


@pytest.fixture
def faults(on_ranks):
    return on_ranks("tests.runs.fault_cases", 2)


@pytest.fixture
def command(tmp_path):
    write_inputs(tmp_path)
    (tmp_path / "trouble.py").write_text(TROUBLE)
    own = {"reward": "{}/trouble.py:reward", "max_steps": 4, "batch_size": 4}
    return lambda **changes: ["-m", "coach", "ppo", *flags(tmp_path, **own | changes)]


@pytest.mark.parametrize("mistake", MISTAKES)
@pytest.mark.parametrize("entry", ["command", "example"])
def test_a_mistake_ends_all_ranks_with_its_cause(faults, entry, mistake):
    for status, message in faults(entry, mistake):
        assert status
        assert re.search(MISTAKES[mistake][1], message), message


def test_an_unknown_family_ends_all_ranks(faults):
    assert all(status == 2 and "invalid choice: 'gpt9'" in said for status, said in faults("example", "unknown family"))


def test_data_that_differs_between_ranks_is_refused(faults):
    assert all(error.startswith("CoachError: ranks 0 and 1 differ in data") for error in faults("other_data"))


def test_a_callbacks_error_on_one_rank_ends_all_after_the_step(faults):
    assert faults("failing_callback") == [("CoachError: rank 1 failed: KeyError: 'mine'", 1), ("KeyError: 'mine'", 1)]


@pytest.mark.parametrize("where", ["reward", "loss"])
def test_a_users_error_on_one_rank_leaves_a_sharded_checkpoint_of_the_step_before(faults, where):
    for error, saved, resumed_exactly in faults("failing", where):
        assert "KeyError: 'mine'" in error
        assert (saved, resumed_exactly) == ([1], True)


def test_a_rank_that_is_slow_in_a_users_code_is_named_and_outlasts_the_timeout(faults):
    waiting, slow = faults("slow_rank")
    assert sum(bool(re.fullmatch(r"rank 0 has waited .* for rank 1, which is still at work", s)) for s in waiting) >= 4
    assert not any("for rank 1" in line for line in slow)


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("name", toy.STRATEGIES[1:])
def test_chained_stages_start_at_their_reference_under_every_strategy(faults, name, lora_rank):
    for dpo, grpo in faults("chained", name, lora_rank):
        assert_each_starts_at_its_reference(dpo, grpo, 1e-2 if name == "colossalai_gemini" else 1e-5)


def test_a_callback_on_one_rank_keeps_the_ranks_in_step(faults):
    assert faults("lone_callback") == [[True], []]


def test_a_full_disk_is_a_clear_error_and_leaves_the_last_checkpoint_usable(faults):
    for error, left, resumed_exactly in faults("full_disk"):
        assert re.match(r"CoachError: cannot write .*step-2: .*File too large", error)
        assert (left, resumed_exactly) == (["step-1"], True)


def test_a_checkpoint_is_published_by_the_threads_once_the_slowest_rank_has_written(faults):
    assert faults("slow_disk") == [([], ["step-1"])] * 2


def test_the_ranks_of_a_host_share_half_its_available_memory(faults):
    assert faults("shared_memory") == [[10, 20]] * 2


def test_sigterm_abandons_the_rollout_and_saves_on_all_ranks(tmp_path, command):
    process = launch.start(launch.torchrun(2, *command()), env=launch.environment(TROUBLE="sleep"))
    deadline = time.monotonic() + launch.TIMEOUT
    while len(list(tmp_path.glob("asleep*"))) < 2 and time.monotonic() < deadline and process.poll() is None:
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    status, output = launch.finish(process)
    assert status
    assert re.search(r"Stopped at step 2\. Wrote:.*To go on: .* -m coach ppo --config", output, re.DOTALL)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-2"]


@pytest.mark.parametrize(("trouble", "shown"), [("fail", "KeyError: 'out of memory on rank 1'"), ("die", "SIGKILL")])
def test_a_rank_that_fails_or_dies_ends_the_other_and_its_error_is_the_one_shown(tmp_path, command, trouble, shown):
    name = "ddp" if trouble == "die" else "colossalai_gemini"
    status, output = launch.run(launch.torchrun(2, *command(strategy=name)), env=launch.environment(TROUBLE=trouble))
    assert status
    assert shown in output
    assert "[rank0]: Traceback" not in output
    assert "forcefully exiting" not in output, "torchrun did not have to wait and kill it"
    assert "To go on (after a change" in output
    assert (tmp_path / "run/checkpoints/step-2").exists() == (name == "ddp"), "where rank 0 holds all, it saves alone"


@pytest.mark.slow
def test_a_stopped_rank_is_named_and_ends_the_run_with_a_checkpoint(tmp_path, command):
    arguments = launch.torchrun(2, *command(strategy="ddp", timeout=20))
    status, output = launch.run(arguments, env=launch.environment(TROUBLE="stop"))
    assert status
    assert "coach: error: rank 0 gives up waiting for rank 1 after 20 seconds" in output
    assert "[rank0]: Traceback" not in output
    assert (tmp_path / "run/checkpoints/step-2").exists()


def test_a_run_killed_at_random_moments_ends_as_the_unbroken_one(tmp_path):
    found = kill_and_resume.check(tmp_path, kills=2, strategy="colossalai_gemini")
    assert found["kills"] == 2
    assert found["in a background write"] >= 1


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_fifty_kills(tmp_path):
    found = kill_and_resume.check(tmp_path, kills=50, strategy="colossalai_gemini")
    assert found["kills"] == 50
    assert found["in a background write"] >= 15, found


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a cable and by nothing else."""
    if not os.environ.get("CI") and (os.geteuid() or not shutil.which("ip")):
        pytest.skip("network namespaces need root and iproute2")
    hosts = [f"coach{os.getpid()}-{number}" for number in (1, 2)]

    def ip(*arguments):
        subprocess.run(["ip", *arguments], check=True, timeout=launch.TIMEOUT)

    try:
        for host in hosts:
            ip("netns", "add", host)
        ip("link", "add", "cable", "netns", hosts[0], "type", "veth", "peer", "name", "cable", "netns", hosts[1])
        for number, host in enumerate(hosts, 1):
            ip("-n", host, "address", "add", f"192.0.2.{number}/24", "dev", "cable")
            ip("-n", host, "link", "set", "cable", "up")
            ip("-n", host, "link", "set", "lo", "up")
        yield hosts
    finally:
        for host in hosts:
            subprocess.run(["ip", "netns", "delete", host], check=False, timeout=launch.TIMEOUT)


def test_a_run_on_two_hosts_equals_the_run_on_one(tmp_path, command, two_hosts):
    """As on Debian, each host's own name resolves to an address that the other cannot reach."""
    status, output = launch.run(launch.torchrun(2, *command(output="{}/one")))
    assert status == 0, output
    processes = []
    for rank, host in enumerate(two_hosts):
        cluster = ["--nnodes", 2, "--node_rank", rank, "--master_addr", "host0", "--master_port", 29500]
        torchrun = launch.torchrun(1, *command(output="{}/two"), meeting=cluster)
        names = tmp_path / f"hosts{rank}"
        names.write_text(f"127.0.0.1 localhost\n127.0.1.1 host{rank}\n192.0.2.{2 - rank} host{1 - rank}\n")
        rename = f'hostname host{rank} && mount --bind "$0" /etc/hosts && exec "$@"'
        inside = ["ip", "netns", "exec", host, "unshare", "--uts", "--mount", "sh", "-c", rename, names]
        processes.append(launch.start([*inside, *torchrun], env=launch.environment(GLOO_SOCKET_IFNAME="")))
    try:
        for status, output in map(launch.finish, processes):
            assert status == 0, output
    finally:
        for process in processes:
            launch.kill(process)
    assert toy.logged(tmp_path / "two") == toy.logged(tmp_path / "one")
    assert toy.same_bits(*(load_file(tmp_path / run / "model" / "model.safetensors") for run in ("one", "two")))
