"""What the machine is and can do, and how work on it is timed."""

import os
import platform
import subprocess
import time
from contextlib import contextmanager, suppress
from importlib import metadata

import psutil
import torch
from torch._dynamo.utils import counters

from tests.gpu.plan import ROOT
from tests.gpu.worker import Skipped

GIB = 2**30
PACKAGES = ["torch", "triton", "transformers", "colossalai", "bitsandbytes", "trl", "peft"]


def describe(context):
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    context.report(system=platform.platform(), cores=cores, host_gib=psutil.virtual_memory().total / GIB)
    context.report(commit=_output("git", "-C", ROOT, "describe", "--always", "--dirty"))
    context.report(python=platform.python_version(), **{name: _version(name) for name in PACKAGES})
    if not context.gpu:
        return
    if not torch.cuda.device_count():
        raise Skipped("no CUDA device is visible. --cpu tries this command itself without one")
    assert torch.ones(2, device="cuda").sum().item() == 2
    card = torch.cuda.get_device_properties()
    context.report(gpu=card.name, gpus=torch.cuda.device_count(), gpu_gib=card.total_memory / GIB)
    context.report(capability=f"{card.major}.{card.minor}", cuda=torch.version.cuda)
    context.report(driver=_output("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"))


def _version(package):
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)


def _output(*command):
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=20).strip()


def rates(context):
    """The best of a few bursts. Under lasting load a card lowers its clock, so no run reaches the first."""
    side, size = (8192, 2**28) if context.gpu else (128, 2**20)
    with torch.device(device_of(context)):
        matrix, memory = torch.randn(side, side, dtype=torch.bfloat16), torch.randn(2, size)

    def best(work):
        return min(seconds_of(lambda: [work() is None for _ in range(10)]) for _ in range(5)) / 10

    context.report(bf16_tflops=2 * side**3 / best(lambda: matrix @ matrix) / 1e12)
    reading, copying = best(memory.sum), best(lambda: memory[0].copy_(memory[1]))
    context.report(bandwidth_gb_per_second=memory.nbytes / min(reading, copying) / 1e9)


def device_of(context):
    return "cuda" if context.gpu else "cpu"


def compiled_graphs():
    """How many `torch.compile` has made in this process."""
    return counters["stats"]["unique_graphs"]


def now():
    """The time once the GPU has done its work."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()


def seconds_of(work):
    start = now()
    work()
    return now() - start


@contextmanager
def profiled(context):
    """Gives a dict that afterwards has each kernel's milliseconds and launches. On the CPU they are operators."""
    activity, kernels = getattr(torch.profiler.ProfilerActivity, device_of(context).upper()), {}
    with torch.profiler.profile(activities=[activity]) as profile:
        yield kernels
        now()
    for event in profile.key_averages():
        if event.device_type.name == activity.name:
            microseconds = event.self_device_time_total if context.gpu else event.self_cpu_time_total
            kernels[event.key] = microseconds / 1000, event.count


def top_kernels(kernels, count=25):
    total = [sum(own[column] for own in kernels.values()) for column in (0, 1)]
    rows = [("all kernels", total), *sorted(kernels.items(), key=lambda item: -item[1][0])[:count]]
    return [f"{milliseconds:9.3f} ms {launches:7.0f} x {name[:160]}" for name, (milliseconds, launches) in rows]
