"""The ranks of a run: the mesh that they form, and the collectives between them.

Errors, signals and checkpoints concern all ranks, and go through the `World` itself. Tensors go along an `Axis`.
"""

import atexit
import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache, cached_property
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from coach.config.strategy import Mesh
from coach.errors import CoachError
from coach.plugins import redacted
from coach.strategies.hardware import patient_threads, wait_until_idle
from coach.strategies.heartbeat import NO_TIMEOUT, Heartbeat, LostRank, State, own_keys
from coach.strategies.link import Link, Split
from coach.strategies.mesh import Axis, Subgroup, build_axes
from coach.strategies.network import choose_gloo_interface
from coach.strategies.signals import Interrupted

log = logging.getLogger(__name__)

T = TypeVar("T")

_LOST_PEER = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")
_TIMED_OUT = re.compile(r"Timed out waiting \d+ms|Read timeout")

_GROUP_OF_ONE_SECONDS = 1800

_heartbeat: Heartbeat | None = None  # like the process group, it belongs to the whole process
_split: Split | None = None


def is_divided() -> bool:
    """Whether some of the launched processes only sample."""
    return _split is not None


def samples_only() -> bool:
    """Whether this is one of those."""
    return _split is not None and _split.sampler_rank is not None


def new_link(timeout: float) -> Link | None:
    """A link to the other side, if the processes were divided by `sampler_ranks`."""
    return _split.new_link(timeout) if _split else None


def launched_ranks() -> int:
    """How many processes torchrun started."""
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


@dataclass(frozen=True)
class World:
    """This process among the others. Every rank must make the same calls in the same order."""

    rank: int
    size: int
    device: torch.device
    axes: Mapping[str, DeviceMesh] = field(default_factory=dict, compare=False, repr=False)
    """The mesh's axes by name. A process without a process group has none."""

    @classmethod
    def alone(cls) -> "World":
        """One process that talks to no other."""
        return cls(0, 1, _local_device())

    @classmethod
    def join(cls, timeout: float, sampler_ranks: int | None = None, mesh: Mesh | None = None) -> "World":
        """The processes that torchrun started, or a group of one without it.

        The last `sampler_ranks` form a world of their own. That is decided once for a process, and None accepts it.
        """
        global _heartbeat
        device = _local_device()
        _wait_for_gloo_at_exit()
        if not dist.is_initialized():
            with patient_threads():
                _init_process_group(
                    "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", timeout, sampler_ranks or 0
                )
            if device.type == "cpu":  # NCCL can hang here on a failed peer
                atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
        if sampler_ranks not in (None, _split.samplers if _split else 0):
            raise CoachError(
                "sampler_ranks divides the processes as they first meet, so all runs of a script need the same: "
                "start this one with torchrun, in a script of its own"
            )
        if _heartbeat and _heartbeat.default_group is not dist.group.WORLD:  # a script has made a new one
            _heartbeat.close()
            _heartbeat = None
        if dist.get_world_size() > 1:
            with patient_threads():
                _heartbeat = _heartbeat or Heartbeat(timeout)
            _heartbeat.timeout = timeout
        return cls(dist.get_rank(), dist.get_world_size(), device, build_axes(mesh or Mesh(), device, timeout))

    @staticmethod
    def default_group_rank() -> int:
        """This process's rank in torch's default process group, which is made if there is none."""
        return dist.get_rank() if dist.is_initialized() else World.join(_GROUP_OF_ONE_SECONDS).rank

    def subgroup(self, size: int) -> Subgroup:
        """The `size` neighbours that this rank is among. Every rank calls it."""
        return Subgroup(self.rank % size, size, _neighbours(dist.group.WORLD, size))

    @cached_property
    def data(self) -> Axis:
        """The axis over which batches are dealt."""
        return Axis(self, "data")

    @cached_property
    def context(self) -> Axis:
        """The axis over which a micro-batch's tokens are split."""
        return Axis(self, "context")

    @cached_property
    def replicas(self) -> Axis:
        """Those two as one: the ranks that compute with the same weights, and average their gradients."""
        return Axis(self, "replicas")

    @cached_property
    def tensor(self) -> Axis:
        """The axis over which a layer's weights are split."""
        return Axis(self, "tensor")

    @cached_property
    def pipeline(self) -> Axis:
        """The axis over which the layers are split."""
        return Axis(self, "pipeline")

    @property
    def mesh(self) -> Mesh:
        """The sizes of the axes beside `data`."""
        return Mesh(self.context.size, self.tensor.size, self.pipeline.size)

    @property
    def reports_outputs(self) -> bool:
        """True on one of the ranks that work on a micro-batch, which has the model's outputs."""
        return self.pipeline.is_last and not (self.context.rank or self.tensor.rank)

    def all_gather(self, value: T) -> list[T]:
        """Every rank's `value`, by rank. The values are pickled."""
        values = [value] * self.size
        if heartbeat := self._heartbeat:
            with self.naming_lost_ranks(), heartbeat.doing("waiting"):
                dist.all_gather_object(values, value, heartbeat.group)
        return values

    @property
    def _heartbeat(self) -> Heartbeat | None:
        return _heartbeat if self.size > 1 else None

    def _doing(self, state: State) -> AbstractContextManager[None]:
        return self._heartbeat.doing(state) if self._heartbeat else nullcontext()

    @contextmanager
    def unhurried(self) -> Iterator[None]:
        """Around work that may take a rank any time. All then wait for the slowest, without a timeout."""
        with self._doing("working"):
            yield
        if heartbeat := self._heartbeat:
            with heartbeat.doing("waiting"):
                dist.barrier(heartbeat.group)

    def all_failed(self, error: BaseException) -> bool:
        """Whether every rank has an error now, as this one has. Only then may they make further collective calls."""
        return not self._heartbeat or (not isinstance(error, LostRank) and self._heartbeat.all_failed())

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`, which must make no collective call. An error on one is raised on all.

        The others wait for as long as a rank is at work.
        """
        try:
            with self._doing("working"):
                result = work()
        except (Exception, Interrupted, SystemExit) as error:
            self.all_gather((None, self.picklable(error)))
            raise
        outcomes: list[tuple[Any, BaseException | None]] = self.all_gather((result, None))
        if failure := next((failure for _, failure in outcomes if failure is not None), None):
            raise failure
        return [result for result, _ in outcomes]

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """As `each`, around a block whose results stay on their rank."""
        try:
            with self._doing("working"):
                yield
        except (Exception, Interrupted, SystemExit) as error:
            self.all_gather(self.picklable(error))
            raise
        if failure := next(filter(None, self.all_gather(None)), None):
            raise failure

    def picklable(self, error: BaseException, who: str = "") -> BaseException:
        """What the other ranks raise in place of `error`, which may not survive pickling."""
        if isinstance(error, Interrupted):
            return error
        if isinstance(error, CoachError):
            return CoachError(str(error))
        who = who or f"rank {self.rank}"
        return CoachError(f"{who} failed: {type(error).__name__}: {redacted(str(error))}")

    def once(self, work: Callable[[], T]) -> T:
        """Rank 0's result of `work`, or its error, on every rank."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None)
        return results[0]

    def warn(self, *messages: str) -> None:
        """Log warnings that every rank has, once. It makes no collective call."""
        if self.rank == 0:
            for message in messages:
                log.warning("%s", message)

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Replace `tensor` by its sum over all ranks."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> None:
        """Replace `tensor` by rank 0's."""
        if self.size > 1:
            dist.broadcast(tensor, src=0)

    @contextmanager
    def naming_lost_ranks(self) -> Iterator[None]:
        """Turn gloo's errors about a dead peer into a short `LostRank`, so that the peer's own error stands out."""
        try:
            yield
        except RuntimeError as error:
            if self._heartbeat and _TIMED_OUT.search(str(error)):
                raise self._heartbeat.timed_out() from None
            if self._heartbeat and _LOST_PEER.search(str(error)):
                raise LostRank(f"rank {self.rank} stops because another rank failed or was killed") from None
            raise

    @contextmanager
    def rescuing(self, rescue: Callable[[BaseException], None]) -> Iterator[None]:
        """Call `rescue` with whatever error ends the block, also if that is a wait from which no error returns."""
        if heartbeat := self._heartbeat:
            outer_rescue, heartbeat.rescue = heartbeat.rescue, rescue
        try:
            with self.naming_lost_ranks():
                yield
        except BaseException as error:
            rescue(error)
            raise
        finally:
            if heartbeat:
                heartbeat.rescue = outer_rescue


def _init_process_group(backend: str, seconds: float, samplers: int) -> None:
    """The ranks meet in the store first, since they need it to choose gloo's interface."""
    global _split
    if samplers and samplers >= (ranks := launched_ranks()):
        raise CoachError(
            f"sampler_ranks {samplers} leaves none of the {ranks} processes to learn: start more with torchrun, or "
            "lower it"
        )
    timeout, launched = timedelta(seconds=seconds), "RANK" in os.environ
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout)) if launched else (dist.HashStore(), 0, 1)
    store.set_timeout(timeout)
    store = dist.PrefixStore("default_pg", store)  # torch adds this prefix to a store that it makes itself
    choose_gloo_interface(own_keys(store), rank, size)
    _split, learners = None, size - samplers
    if samplers:
        _split = Split(own_keys(store), samplers, rank - learners if rank >= learners else None)
        side, rank, size = ("learners", rank, learners) if rank < learners else ("samplers", rank - learners, samplers)
        store = dist.PrefixStore(side, store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


@cache
def _neighbours(world: dist.ProcessGroup, size: int) -> dist.ProcessGroup:
    with patient_threads():
        return dist.new_subgroups(size, world, NO_TIMEOUT, "gloo")[0]


@cache
def _wait_for_gloo_at_exit() -> None:
    """Keep Python from shutting down until gloo's workers are idle, whoever made their groups.

    A worker releases a collective's tensors after the caller has returned, and needs the GIL for that. One that is
    still waiting for it at the shutdown aborts the process. Destroying a group stops its workers only if nothing else
    refers to it, and sharded models do.
    """
    atexit.register(wait_until_idle, "pt_gloo_runloop", timeout=30)


def _local_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())), torch.cuda.device_count()
    if index >= count:
        raise CoachError(f"this host has {count} GPUs, too few for its processes: use --nproc_per_node {count}")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)
