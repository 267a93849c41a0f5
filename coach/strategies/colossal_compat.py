"""Imports ColossalAI's ZeRO classes, with the patches that they need on today's Python, torch and CPUs."""

import dataclasses
import functools
import importlib.metadata
import importlib.util
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType
from typing import TYPE_CHECKING, Any
from unittest import mock

import torch

from coach.errors import CoachError
from coach.strategies.adam import ShardAdam

if TYPE_CHECKING:
    from colossalai.zero import GeminiDDP, LowLevelZeroOptimizer
    from colossalai.zero.gemini.chunk import Chunk

VERSIONS = ("0.3.6", "0.5.0")
_INSTALL = f"pip install colossalai=={VERSIONS[0]}"
_OTHER_VIEWS = {"__getitem__", "T", "mT", "type_as", "float", "half", "bfloat16"}


def installed_version() -> str:
    """ColossalAI's release, if it is one that the patches were tested on."""
    if importlib.util.find_spec("colossalai") is None:
        raise CoachError(f"the colossalai_* strategies need ColossalAI, which is not installed: run `{_INSTALL}`")
    if (version := importlib.metadata.version("colossalai")) not in VERSIONS:
        raise CoachError(f"coach works with ColossalAI {' and '.join(VERSIONS)}, not {version}: run `{_INSTALL}`")
    return version


@functools.cache
def load(device: torch.device) -> ModuleType:
    """`colossalai.zero`, ready for `device`."""
    with warnings.catch_warnings(), _hashable_defaults() if installed_version() == "0.3.6" else _stand_ins():
        warnings.simplefilter("ignore")  # about optional kernels that the ZeRO classes do not use
        import colossalai.zero
        from colossalai.logging import DistributedLogger
        from colossalai.zero.gemini import GeminiManager, gemini_optimizer
        from colossalai.zero.gemini.chunk import Chunk

    warnings.filterwarnings("ignore", message="TypedStorage is deprecated", module="colossalai")
    # Gemini takes only ColossalAI's own Adam classes, which need CUDA and a compiler.
    gemini_optimizer._AVAIL_OPTIM_LIST.add(ShardAdam)
    # This cache is keyed by the running number of an operation, so ranks with different inputs free different chunks.
    GeminiManager._get_layout_info = GeminiManager._get_layout_info.__wrapped__
    # Two passes over each gradient chunk and a wait for the device, for the scaler that coach replaces.
    Chunk.has_inf_or_nan = False
    # Gemini has a debug message for each backward pass, and this reads the source of the whole stack to head it.
    DistributedLogger._DistributedLogger__get_call_info = staticmethod(lambda: ("colossalai", 0, ""))
    _copy_before_viewing()
    _convert_on(device)
    if device.type == "cpu":
        _run_on_cpu()
    return colossalai.zero


def without_scaling() -> Any:
    """What replaces ColossalAI's fp16 loss scaling. coach scales and skips by itself, alike under every strategy."""
    from colossalai.amp.naive_amp.mixed_precision_mixin import BF16MixedPrecisionMixin

    return BF16MixedPrecisionMixin()


def gemini_options() -> dict[str, Any]:
    """0.5.0 reduces on a stream of its own by default, which needs CUDA and races with reading the gradients."""
    return {} if installed_version() == "0.3.6" else {"enable_async_reduce": False}


def accumulation_owner(gemini: "GeminiDDP") -> Any:
    """The object whose `accumulating_grads` says that Gemini holds gradients."""
    return gemini if hasattr(gemini, "accumulating_grads") else gemini.chunk_manager


def gradient_store(zero: "LowLevelZeroOptimizer") -> Any:
    """Where ZeRO keeps this rank's gradients."""
    return zero._grad_store if hasattr(zero, "_grad_store") else next(iter(zero.pg_to_grad_store.values()))


@contextmanager
def _hashable_defaults() -> Iterator[None]:
    """0.3.6 has a dataclass with an unhashable default, which Python refuses since 3.11."""
    original = dataclasses.dataclass

    def tolerant(cls: Any = None, /, **options: Any) -> Any:
        if cls is None:
            return functools.partial(tolerant, **options)
        for default in vars(cls).values():
            if type(default).__name__ == "_DistSpec":
                type(default).__hash__ = object.__hash__  # type: ignore[assignment]
        return original(cls, **options)

    with mock.patch.object(dataclasses, "dataclass", tolerant):
        yield


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (), {})


@contextmanager
def _stand_ins() -> Iterator[None]:
    """0.5.0 imports packages that its ZeRO classes do not use, and TorchScript, which newer torch lacks."""
    unused = {
        "peft": ["utils", "utils.other", "utils.save_and_load"],
        "galore_torch": [],
        "bitsandbytes": ["optim", "optim.optimizer"],
    }
    with ExitStack() as cleanup:
        cleanup.enter_context(mock.patch.object(torch.jit, "script", lambda function: function, create=True))
        for package, parts in unused.items():
            if importlib.util.find_spec(package) is None:
                for name in (package, *(f"{package}.{part}" for part in parts)):
                    sys.modules[name] = _StandIn(name)
                    cleanup.callback(sys.modules.pop, name)
        yield


def offload_on_cpu(gemini: "GeminiDDP") -> None:
    """Let `gemini` run its offloading on a CPU too, where the host and the device are one."""

    def to_host(chunk: "Chunk", *args: Any, **kwargs: Any) -> None:  # accessing a chunk moves it back
        if chunk.cuda_shard is not None:
            chunk.real_shard_move(torch.device("cpu"))

    gemini.chunk_manager.move_chunk = to_host
    for chunk in gemini.chunk_manager.get_chunks([*gemini.fp16_params, *gemini.fp32_params]):
        to_host(chunk)


class _CpuAsCuda:
    """A device that a chunk takes for the accelerator's."""

    type = "cuda"

    def __eq__(self, other: object) -> bool:
        return other == torch.device("cpu")


def _run_on_cpu() -> None:
    from colossalai.accelerator import CpuAccelerator, set_accelerator
    from colossalai.zero.gemini.chunk import Chunk

    # ZeRO wants an accelerator that is called cuda and has streams.
    accelerator = CpuAccelerator()
    accelerator._name = "cuda"
    accelerator.device_count = lambda: 1
    accelerator.Stream = accelerator.current_stream = torch.cpu.Stream
    accelerator.stream = nullcontext
    accelerator.synchronize = lambda device=None: None
    set_accelerator(accelerator)

    # A chunk takes the device "cpu" to mean that it is offloaded. Here that is where it computes.
    close_chunk = Chunk.close_chunk

    def close_in_place(chunk: "Chunk") -> None:
        close_chunk(chunk)
        if chunk.cpu_shard is not None:
            chunk.cuda_shard, chunk.cpu_shard = chunk.cpu_shard, None

    def fetch_if_offloaded(chunk: "Chunk", *args: Any, **kwargs: Any) -> None:
        if chunk.cuda_shard is None:
            chunk.real_shard_move(_CpuAsCuda())

    Chunk.close_chunk = close_in_place
    Chunk.real_shard_move, Chunk.shard_move = Chunk.shard_move, fetch_if_offloaded

    # gloo's all-gather goes through a buffer of its own, and takes about three times as long as these broadcasts.
    def gather(chunk: "Chunk", async_op: bool = False) -> None:
        if not chunk.is_gathered:
            chunk.cuda_global_chunk.untyped_storage().resize_(chunk.chunk_mem)
            parts = chunk.cuda_global_chunk.chunk(chunk.pg_size)
            parts[chunk.pg_rank].copy_(chunk.cuda_shard)
            broadcast = functools.partial(torch.distributed.broadcast, group=chunk.torch_pg, async_op=True)
            for work in [broadcast(part, group_src=rank) for rank, part in enumerate(parts)]:
                work.wait()
            chunk.cuda_shard, chunk.is_gathered = None, True

    Chunk._Chunk__gather = gather


def _convert_on(device: torch.device) -> None:
    """Move each weight to `device` just before Gemini takes it, since Gemini rounds and widens it where it lies."""
    from colossalai.zero import GeminiDDP

    preprocess = GeminiDDP._preprocess_param

    def move_first(gemini: "GeminiDDP", parameter: torch.Tensor) -> None:
        parameter.data = parameter.data.to(device)
        preprocess(gemini, parameter)

    GeminiDDP._preprocess_param = move_first


def _copy_before_viewing() -> None:
    """Make a model that takes a view of a weight, as Falcon and recurrent layers do, view a copy.

    Gemini frees a parameter after each operation on it, so a view of the parameter itself would read freed memory.
    """
    from colossalai.tensor.colo_parameter import ColoParameter
    from colossalai.tensor.param_op_hook import ColoParamOpHookManager

    run = ColoParameter.__torch_function__.__func__

    def run_on_a_copy(cls: Any, func: Callable, types: tuple[type, ...], args: Any = (), kwargs: Any = None) -> Any:
        if ColoParamOpHookManager.has_hook() and args and type(args[0]) is ColoParameter and _may_view(func):
            return func(args[0].clone(), *args[1:], **kwargs or {})
        return run(cls, func, types, args, kwargs)

    ColoParameter.__torch_function__ = classmethod(run_on_a_copy)


@functools.cache
def _may_view(func: Any) -> bool:
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    operator = getattr(torch.ops.aten, name, None)
    if not isinstance(operator, torch._ops.OpOverloadPacket):
        return name in _OTHER_VIEWS
    return name in _OTHER_VIEWS or any(getattr(operator, overload).is_view for overload in operator.overloads())
