"""A simulated CUDA device: real values on the CPU, under the rules of `rules.py`.

It has no streams and no CUDA kernels, so it shows neither speed nor races, and it never counts as a run on a GPU.
`install` patches torch for good, so it needs a process of its own: `on_ranks(module, ranks, simulated=True)`.

The patches turn a device argument into `HOST` or `DEVICE`. torch's own Python sees those names of the CPU, so DDP,
FSDP and Adam run their CPU code. All other code sees `cuda`.
"""

import os
import sys
import threading
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace

import torch
import torch._dynamo  # it checks torch.cuda's real classes on import
import torch.distributed as dist
import torch.distributed.fsdp
from torch import Tensor
from torch.utils import _device

from tests.simulated import kernels
from tests.simulated.rules import CPU, CUDA, DEVICE, HOST, Graph, Rules, current, in_torch, on_device, place_of, wait

MEMORY = 80 * 2**30


def _named(device):
    """`HOST` or `DEVICE` for a device argument. Others, such as meta, stay."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda" and device.index not in (None, CUDA.index):
        raise RuntimeError(f"the rank of {CUDA} uses {device}")
    return DEVICE if device.type == "cuda" or device == DEVICE else HOST if device.type == "cpu" else device


def _replace(owner, name, wrapper):
    """`owner.name(...)` becomes `wrapper(original, ...)`."""
    original = getattr(owner, name)
    setattr(owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs)))


def _to(to, self, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    device = None if device is None else _named(device)
    if device is place_of(self) and not self.is_meta:
        device = None
    options = {"non_blocking": non_blocking, "copy": copy, "memory_format": memory_format or torch.preserve_format}
    return to(self, device=device, dtype=dtype, **options)


def _like(make, *args, device=None, pin_memory=False, **kwargs):
    return make(*args, **kwargs, **{} if device is None else {"device": _named(device)})


def _default_device():
    """That of the innermost `with torch.device(...)`."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def _factory(make, *args, device=None, **kwargs):
    if device is None and "out" not in kwargs:
        device = _default_device() or HOST
    return _like(make, *args, device=device, **kwargs)


def _from_data(make, *args, device=None, pin_memory=False, **kwargs):
    """CUDA too fills the tensor on the host, and then copies it."""
    if device is None:
        device = args[0].device if make.__name__ == "new_tensor" else _default_device()
    if device is None or _named(device).type != "cpu":
        return make(*args, device=device, **kwargs)
    return make(*args, device=CPU, **kwargs).to(device)


def _host_only(method, self, *args, **kwargs):
    if on_device(self):
        raise TypeError(f"{method.__name__} cannot take a tensor on {CUDA}: use Tensor.cpu() first")
    return self.clone() if method.__name__ == "pin_memory" else method(self, *args, **kwargs)


def _clone_storage(_, self):
    (copy := torch.UntypedStorage(self.nbytes())).place = getattr(self, "place", HOST)
    return copy.copy_(self)


def _attribute(name, outside_torch, inside_torch):
    def get(self):
        if on_device(self):
            return inside_torch if in_torch(sys._getframe(1)) else outside_torch
        with torch._C.DisableTorchFunction():
            return getattr(torch._C.TensorBase, name).__get__(self)

    setattr(Tensor, name, property(get))


def _patch_tensors():
    _attribute("device", CUDA, DEVICE)
    _attribute("is_cuda", True, False)
    _attribute("is_cpu", False, True)
    _device._device_constructors()  # it keeps the real functions, by which `with torch.device(...)` knows them
    for name in ("empty", "zeros", "ones", "full", "rand", "randn", "randint", "empty_strided"):
        _replace(torch, name, _factory)
        for owner, like in ((torch, f"{name}_like"), (Tensor, f"new_{name}")):
            if hasattr(owner, like):
                _replace(owner, like, _like)
    for name in ("arange", "linspace", "eye", "randperm", "scalar_tensor", "tril_indices", "triu_indices"):
        _replace(torch, name, _factory)
    for owner, name in ((torch, "tensor"), (torch, "as_tensor"), (torch, "asarray"), (Tensor, "new_tensor")):
        _replace(owner, name, _from_data)
    _replace(Tensor, "to", _to)
    _replace(Tensor, "cpu", lambda _, self: self.to(HOST))
    _replace(Tensor, "cuda", lambda _, self, device=None, **options: self.to(device or CUDA, **options))
    _replace(Tensor, "type_as", lambda _, self, other: self.to(other))
    _replace(Tensor, "tolist", lambda tolist, self: tolist(self.cpu() if on_device(self) else self))
    _replace(Tensor, "numpy", _host_only)
    _replace(Tensor, "pin_memory", _host_only)
    _replace(Tensor, "is_pinned", lambda _, self: not on_device(self))
    _replace(torch, "histc", lambda histc, x, **options: histc(x.double(), **options).to(x.dtype))  # CUDA takes ints
    _replace(Tensor, "record_stream", _nothing)
    _replace(torch.UntypedStorage, "clone", _clone_storage)


def _nothing(*args, **kwargs):
    pass


def _giving(value):
    return lambda *args, **kwargs: value


class _StreamOrEvent:
    """All work is done as soon as it is queued."""

    __init__ = __enter__ = __exit__ = record = wait = wait_event = wait_stream = _nothing
    query = _giving(True)

    def record_event(self, event=None):
        return event or self

    def synchronize(self):
        wait("synchronize")


def _patch_cuda():
    properties = SimpleNamespace(name="simulated", total_memory=MEMORY, major=9, minor=0, multi_processor_count=132)
    properties.memory_clock_rate, properties.memory_bus_width = 2_619_000, 5120  # all as on an H100
    answers = {
        "current_device": CUDA.index,
        "device_count": int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        "get_device_properties": properties,  # the name and the capability come from this
        "is_bf16_supported": True,
        "mem_get_info": (MEMORY, MEMORY),
        "memory_stats": {},
        **dict.fromkeys(["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0),
        **dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "set_device"]),
        **dict.fromkeys(["current_stream", "default_stream"], _StreamOrEvent()),
        **dict.fromkeys(["stream", "device"], nullcontext()),
    }
    vars(torch.cuda).update({name: _giving(answer) for name, answer in answers.items()})
    torch.cuda.Stream = torch.cuda.Event = _StreamOrEvent
    torch.cuda.CUDAGraph, torch.cuda.is_current_stream_capturing = Graph, lambda: bool(current.graph)
    torch.cuda.synchronize = lambda device=None: wait("synchronize")
    torch.cuda.is_available = lambda: not in_torch(sys._getframe(1))
    # `sdpa_kernel` may leave only kernels that the CPU lacks.
    _replace(torch._C, "_set_sdp_use_math", lambda enable, _: enable(True))


def _patch_distributed():
    _replace(dist, "init_process_group", lambda init, backend=None, device_id=None, **options: init("gloo", **options))
    _replace(dist.DeviceMesh, "__init__", lambda init, self, device_type, *a, **k: init(self, "cpu", *a, **k))
    sys.modules["torch.distributed.fsdp._fully_shard._fully_shard"]._get_device_from_mesh = _giving(DEVICE)


def _with_rules(run, thread):
    with Rules():
        run(thread)


def install():
    """From now on this process has one CUDA device for each local rank."""
    torch.jit._state.disable()  # ColossalAI scripts functions on import, and TorchScript cannot read the patches
    torch.compile = lambda function, **options: function  # compiled code would bypass the rules
    # Under inference mode composite operators reach the rules whole, and `to` would pass for a view.
    _replace(torch, "inference_mode", lambda real, mode=True: torch.no_grad() if mode else real(mode))
    kernels.register()
    _patch_tensors()
    _patch_cuda()
    _patch_distributed()
    _replace(threading.Thread, "_bootstrap_inner", _with_rules)  # a mode belongs to one thread
    Rules().__enter__()
