"""CUDA's rules on where tensors must be, when the host waits, and what a graph replays, for tensors on the CPU.

Each storage has a tag that says where it is. `HOST` and `DEVICE` are two names of the CPU that reach the dispatcher as
an operator's device argument.
"""

import os
import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

CPU, HOST, DEVICE = torch.device("cpu"), torch.device("cpu", 0), torch.device("cpu", 1)
CUDA = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))

_COPIES = {"copy_", "_foreach_copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Counts:
    waits: list[str] = field(default_factory=list)
    """What made the host wait for the device, and on which line."""
    launches: Counter = field(default_factory=Counter)
    """The operators that ran on the device, by name."""


class _Thread(threading.local):
    """What one thread waits for, such as the one that writes checkpoints, holds up no other."""

    def __init__(self):
        self.counts, self.graph = [], None


current = _Thread()


@contextmanager
def counting():
    """The `Counts` of the block."""
    current.counts.append(Counts())
    try:
        yield current.counts[-1]
    finally:
        current.counts.pop()


def wait(cause):
    frame = sys._getframe()
    while frame.f_back and (in_torch(frame) or frame.f_globals.get("__name__") in (__name__, f"{__package__}.device")):
        if frame.f_globals.get("__name__") == "torch.distributed.distributed_c10d":
            return  # gloo finishes a reduce-scatter with a copy, which NCCL does not
        frame = frame.f_back
    cause += f" at {frame.f_globals.get('__name__')}:{frame.f_lineno}"
    if current.graph:
        raise RuntimeError(f"operation not permitted when stream is capturing: {cause}")
    for counts in current.counts:
        counts.waits.append(cause)


def in_torch(frame):
    """bitsandbytes counts too: it would load its CUDA library."""
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "bitsandbytes")


def _storage(tensor):
    while hasattr(type(tensor), "__tensor_flatten__"):  # a DTensor is where its shard is
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()


def place_of(tensor):
    """None for what C++ has just made: it cannot name the device, so that takes the first place that it meets."""
    return getattr(_storage(tensor), "place", HOST)


def on_device(tensor):
    """The mode is off inside an operator, so a kernel sees plain CPU tensors."""
    return torch._C._len_torch_dispatch_stack() > 0 and place_of(tensor) is DEVICE


def _tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


def _common_place(name, tensors, writes):
    """Where an operator on `tensors` runs. A scalar on the host may be read by one on the device."""
    places = [place_of(tensor) for tensor in tensors]
    if len(set(places)) == 1:
        return places[0]
    scalars = [not t.ndim and name != "stack" and not (writes and t is tensors[0]) for t in tensors]
    if DEVICE in places and any(place is HOST and not scalar for place, scalar in zip(places, scalars, strict=True)):
        found = (
            f"{list(t.shape)} on {'cpu' if p is HOST else CUDA}" for t, p in zip(tensors, places, strict=True) if p
        )
        raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {', '.join(found)}")
    known = [p for p, scalar in zip(places, scalars, strict=True) if p is DEVICE or (p and not scalar)]
    for tensor in (tensor for tensor, place in zip(tensors, places, strict=True) if known and not place):
        _storage(tensor).place = known[0]
    return known[0] if known else None


def _apply_rules(func, name, args, kwargs):
    """Refuse what CUDA would, note its waits, and say where the result is."""
    tensors, reads = list(_tensors((*args, *kwargs.values()))), not _READS.isdisjoint(func.tags)
    if name in _COPIES and all(map(place_of, tensors)):
        blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
        if blocking and place_of(tensors[0]) is not place_of(tensors[1]):
            wait("a blocking copy")
        return place_of(tensors[0])
    if name in _INDEXING and place_of(args[0]) is DEVICE:
        indices = list(_tensors(args[1]))
        if any(place_of(index) is HOST for index in indices):  # CUDA takes these, and copies them over
            wait("an index from the host")
        tensors = [t for t in tensors if not (place_of(t) is HOST and any(t is index for index in indices))]
        masked_fill = name != "index" and len(indices) == 1 and not args[2].ndim and place_of(args[2]) is not DEVICE
        reads = any(index.dtype == torch.bool and place_of(index) is DEVICE for index in indices) and not masked_fill
    place = _common_place(name, tensors, func._schema.is_mutable)
    if reads and place is DEVICE and kwargs.get("output_size") is None:
        wait(name)
    target = {HOST: HOST, DEVICE: DEVICE}.get(kwargs.get("device"), place)
    if name == "_to_copy" and place and target is not place and not kwargs.get("non_blocking"):
        wait("a blocking copy")
    return target


class Rules(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and the wrapper for that is slow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, func._opname
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a DTensor comes back here with its shard
        if func.is_view or torch.Tag.inplace_view in func.tags or func.namespace == "prim":
            return func(*args, **kwargs)
        if name.startswith("_foreach"):  # each position of the lists may be on its own device
            columns = (tuple(a[n] if isinstance(a, list) else a for a in args) for n in range(len(args[0])))
            places = [_apply_rules(func, name, column, kwargs) for column in columns]
        else:
            places = [_apply_rules(func, name, args, kwargs)]
        kwargs |= {"device": CPU} if kwargs.get("device") in (HOST, DEVICE) else {}
        written = list(_tensors([kwargs.get("out", args[0])])) if func._schema.is_mutable else []
        return _launch(name, func, args, kwargs, places, written)


def _launch(name, function, args, kwargs, places, written=()):
    graph = current.graph if DEVICE in places else None
    if graph:
        graph.undo += [(tensor.detach(), tensor.clone()) for tensor in written]
    result = function(*args, **kwargs)
    made = [] if written else list(_tensors([result]))
    for number, tensor in enumerate(made):
        _storage(tensor).place = HOST if tensor.is_meta else places[number % len(places)]
    for counts in current.counts if DEVICE in places else ():
        counts.launches[name] += 1
    if graph:
        graph.calls.append((function, *tree_map_only(Tensor, Tensor.detach, (args, kwargs, made))))
    return result


def kernel(function):
    """`function` as one launch on the device. Inside, its tensors are plain ones on the CPU."""

    def launch(*args):
        assert all(map(on_device, _tensors(args))), f"{function.__name__} got a tensor that is not on the device"
        with _disable_current_modes():
            return _launch(function.__name__, function, args, {}, [DEVICE])

    return launch


class Graph:
    """`torch.cuda.CUDAGraph`. A replay repeats the launches on the same memory, and none of the Python around them."""

    def capture_begin(self, **options):
        current.graph, self.calls, self.undo = self, [], []

    def capture_end(self):
        """A real capture runs nothing."""
        current.graph = None
        while self.undo:
            Tensor.copy_(*self.undo.pop())

    def pool(self):
        pass

    @kernel
    def replay(self):
        for function, args, kwargs, made in self.calls:
            for tensor, value in zip(made, _tensors([function(*args, **kwargs)]), strict=False):
                tensor.copy_(value)
