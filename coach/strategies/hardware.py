"""What the machine offers: half precision, host memory and thread scheduling, and what coach does about each."""

import ctypes
import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

_aten = torch.ops.aten
_FLASH = _aten._scaled_dot_product_flash_attention_for_cpu.default
_PRODUCTS = {
    *(op.default for op in (_aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm, _aten._grouped_mm)),
    _FLASH,
    _aten._scaled_dot_product_flash_attention_for_cpu_backward.default,
}

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_PROCESS = Path("/proc/self")
_CGROUP_MOUNT = re.compile(r"^(?:\S+ ){3}(\S+) (\S+) .* - (cgroup2?) \S+ (\S+)$", re.MULTILINE)
_STATUS = re.compile(r"^(?:Name|State|\w+_ctxt_switches):\t(\S*)", re.MULTILINE)


def is_native(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `device` has instructions for matrix products in `dtype`."""
    if dtype == torch.float32:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.is_bf16_supported(including_emulation=False)
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float16:
        return torch.ops.mkldnn._is_mkldnn_fp16_supported()
    # oneDNN also claims bf16 on plain AVX-512, where it emulates it slowly.
    emulated = torch.cpu._is_avx512_supported() and not torch.cpu._is_avx512_bf16_supported()
    return torch.ops.mkldnn._is_mkldnn_bf16_supported() and not emulated


class ProductsInFp32(TorchDispatchMode):
    """Computes half-precision matrix products in fp32 and rounds the result, forward and backward.

    On a processor without half precision torch's own products are about 70 times slower than that.
    """

    def __torch_dispatch__(
        self, func: Callable, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or (dtype := args[0].dtype) not in (torch.bfloat16, torch.float16):
            return func(*args, **kwargs)

        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

        result = func(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
        if func is _FLASH:  # its second output, a log-sum-exp, is always fp32
            return result[0].to(dtype), result[1]
        return result.to(dtype) if isinstance(result, Tensor) else tuple(part.to(dtype) for part in result)


def free_gpu_bytes() -> int:
    """What this process can still allocate on its GPU."""
    return torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - torch.cuda.memory_allocated()


def host_bytes() -> int:
    """The host's memory, or the limit of this process's container or Slurm job if that is less."""
    limits = [psutil.virtual_memory().total]
    for file in _memory_limit_files():
        with suppress(OSError, ValueError):  # where there is no limit, the file is absent or says "max"
            limits.append(int(file.read_text()))
    return min(limits)


def available_host_bytes() -> int:
    """The memory that this process could still take, within the limits of its cgroups. Cached files count as free."""
    spare = [psutil.virtual_memory().available]
    for file in _memory_limit_files():
        usage, prefix = ("memory.current", "") if file.name == "memory.max" else ("memory.usage_in_bytes", "total_")
        with suppress(OSError, ValueError):
            counts = dict(map(str.split, file.with_name("memory.stat").read_text().splitlines()))
            cached = sum(int(counts.get(f"{prefix}{kind}_file", 0)) for kind in ("active", "inactive"))
            spare.append(int(file.read_text()) - int(file.with_name(usage).read_text()) + cached)
    return max(0, min(spare))


def _memory_limit_files() -> Iterator[Path]:
    """Those of this process's cgroup and of its ancestors, whose limits all apply, under cgroup v2 and v1."""
    try:
        memberships, mounts = (os.fsdecode((_PROCESS / name).read_bytes()) for name in ("cgroup", "mountinfo"))
    except OSError:  # only Linux has cgroups
        return
    entries = (line.split(":", 2) for line in memberships.splitlines())
    groups = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    for root, mount_point, kind, options in _CGROUP_MOUNT.findall(mounts):
        controller, file = ("", "memory.max") if kind == "cgroup2" else ("memory", "memory.limit_in_bytes")
        if controller in groups and controller in ("", *options.split(",")):
            # A container is shown only its own part of the tree.
            own = groups[controller].relative_to(root) if groups[controller].is_relative_to(root) else Path()
            yield from (Path(mount_point, group, file) for group in (own, *own.parents))


def keep_freed_memory() -> None:
    """Stop glibc from returning each large tensor to the system, which costs the next one a fault for each page."""
    _mallopt({_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1})


def make_room(needed_bytes: float) -> None:
    """Undo `keep_freed_memory` if memory is getting scarce, since the memory that glibc keeps is fragmented."""
    if needed_bytes > host_bytes() / 4:
        _mallopt({_M_MMAP_MAX: 2**16, _M_MMAP_THRESHOLD: 2**21})


def _mallopt(settings: dict[int, int]) -> None:
    for setting in settings.items() if platform.libc_ver()[0] == "glibc" else ():
        ctypes.CDLL(None).mallopt(*setting)


@contextmanager
def patient_threads() -> Iterator[None]:
    """Threads that start in here get Linux's batch policy, under which they do not preempt others when they wake.

    gloo's network thread otherwise preempts the thread whose lock it needs, and then spins for its whole time slice.
    """
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):  # only Linux has this policy, and a sandbox may refuse it
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *before)
        yield


def wait_until_idle(name: str, timeout: float) -> None:
    """Return once the native threads called `name` have slept through a whole pause, in which the GIL was free.

    Only Linux shows what threads do. Elsewhere they get the one pause.
    """
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        before = _activity(name)
        time.sleep(0.01)
        if before == _activity(name) and all(state == "S" for state, *_ in before):
            return


def _activity(name: str) -> list[list[str]]:
    """For each thread called `name`: its state, and how often it has left a processor."""
    threads = []
    for folder in Path("/proc/self/task").glob("*"):
        with suppress(FileNotFoundError, ProcessLookupError):  # the thread has just ended
            thread_name, *activity = _STATUS.findall((folder / "status").read_text(errors="replace"))
            if thread_name == name:
                threads.append(activity)
    return threads
