"""The real vLLM on a CPU, through the plugin beside this file: its settings, a server, and a model that it runs."""

import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from importlib.util import find_spec

import pytest

from coach.errors import CoachError
from coach.sampling.vllm.client import Client
from tests import launch
from tests.tiny import tiny_folder

INSTALLED = find_spec("vllm_torch_cpu") is not None
needs_engine = [pytest.mark.slow, pytest.mark.skipif(not INSTALLED, reason="`make test-vllm` runs these")]

VARIABLES = {
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOOPBACK_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
ARGUMENTS = {"enforce_eager": True, "max_num_seqs": 64, "kernel_config": {"enable_jit_warmup": False}, "block_size": 32}
SHAPE = {"head_dim": 32, "max_position_embeddings": 384}
"""The CPU's attention takes no smaller heads, and the probe's prompt must fill pages."""

_ON_A_CPU = "--distributed-executor-backend uni --enforce-eager --max-num-seqs 64 --kv-cache-memory-bytes"
_DOCUMENTED = "--host 127.0.0.1 --logprobs-mode processed_logprobs --generation-config vllm"


def model_folder(path, family="llama", seed=0, **changes):
    return tiny_folder(path, family, seed, **SHAPE | changes)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def serving(model, log, *flags, dtype="float32", port=None, cache_bytes=2**25, **variables):
    """Gives the address of a `vllm serve`, once it answers."""
    port = port or free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--port", port, "--dtype", dtype]
    command += [*_DOCUMENTED.split(), *_ON_A_CPU.split(), cache_bytes, "--kernel-config", '{"enable_jit_warmup":false}']
    variables |= {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    env = launch.environment(fresh=True, **VARIABLES | variables)
    with log.open("a") as output:
        process = subprocess.Popen([*map(str, command), *flags], env=env, stdout=output, stderr=output)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + 600
        while not _answers(url):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield url
    finally:
        launch.kill(process)
        process.wait()


def _answers(url):
    with suppress(CoachError):
        return Client(url, 5).call("/health") is not None
    return False
