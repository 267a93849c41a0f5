"""Keeping the ranks in step when one runs out of memory in a micro-batch, so that all can try again with smaller ones.

The rank that failed makes the remaining calls without work, as one that was dealt none does. That is possible only if
the failure did not come between two collectives that the others are waiting in:

- Whole weights (naive, DDP, ZeRO-2) need no collective in a forward pass.
- Replicas (naive, DDP) send gradients only in the last backward pass, which can be completed with zeros.
- ZeRO-2 sends gradients in every backward pass, and FSDP and Gemini gather weights in every pass.
- The ranks that share a micro-batch exchange its activations in every pass.
- FSDP on one rank has no one to wait for, and recent releases of torch can reset it.
"""

import gc
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import torch
from torch import Tensor, nn

from coach.data.batching import MicroBatch
from coach.errors import is_out_of_memory
from coach.strategies.engine import Engine
from coach.strategies.world import World

T = TypeVar("T")


class MicroBatchTooLarge(torch.OutOfMemoryError):
    """Raised on every rank, with the models ready for another pass."""

    def __init__(self, message: str, smaller: int | None = None) -> None:
        super().__init__(message)
        self.smaller = smaller
        """The tokens in a micro-batch to try next. None if what failed cannot be split."""


class MemoryGuard:
    """For one pass of `models` over this rank's micro-batches, each with whether its groups must stay whole."""

    def __init__(self, models: Iterable[nn.Module], world: World, work: Sequence[tuple[MicroBatch, bool]]) -> None:
        self._engines: list[Engine] = [engine for model in models if (engine := getattr(model, "engine", None))]
        self._world = world
        self._divisible = [m.tokens for m, whole in work if len(m.groups if whole else m.rows) > 1]
        self._failure: tuple[str, int | None] | None = None
        self._without_gradient: set[Tensor] = set()

    @property
    def failed(self) -> bool:
        """Whether this rank has run out of memory."""
        return self._failure is not None

    def forward(self, run: Callable[[MicroBatch], T], micro: MicroBatch) -> T:
        """What `run` gives for `micro`, or after a failure for an empty micro-batch."""
        if not self.failed:
            with self.catching(micro, all(not e.splits_weights or self._can_reset(e) for e in self._engines)):
                return run(micro)
            self._free()
        return run(MicroBatch())

    def backward(self, run: Callable[[], None], micro: MicroBatch, last: bool) -> None:
        """Call `run`, the backward pass of the first model. After the `last` one, call `complete_backward`."""
        engine, pending = self._engines[0], set[Tensor]()
        with ExitStack() as hooks, self.catching(micro, engine.replicated or self._can_reset(engine)):
            if last and engine.replicated:
                pending |= {parameter for parameter in engine.module.parameters() if parameter.requires_grad}
                for parameter in pending:
                    hooks.callback(parameter.register_post_accumulate_grad_hook(pending.discard).remove)
            run()
            return
        self._without_gradient = pending
        if last and engine.replicated and not pending and self._world.size > 1:  # it failed while averaging
            raise self._final_error()

    def complete_backward(self, backward: Callable[[Tensor], None], idle_pass: Callable[[], None]) -> None:
        """Finish what a failed backward pass left half done. Call it once nothing refers to that pass's graph."""
        if pending := self._without_gradient:  # the other ranks wait for the gradients of these weights
            self._free()
            backward(0 * torch.stack([parameter.sum() for parameter in pending]).sum())
        elif self.failed and self._can_reset(self._engines[0]):
            self._free()
            idle_pass()  # a reset leaves the gathered weights' gradients, which only a backward pass takes away

    def check(self) -> None:
        """Raise `MicroBatchTooLarge` if any rank has run out of memory. Every rank calls it."""
        if failures := [failure for failure in self._world.all_gather(self._failure) if failure]:
            self._free()
            message, smaller = min(failures, key=lambda failure: failure[1] or 0)
            error = MicroBatchTooLarge(message, smaller)
            if not smaller:
                error.add_note("That micro-batch is a single row or pair, so a lower micro_batch_tokens cannot help.")
            raise error

    @contextmanager
    def catching(self, micro: MicroBatch, recoverable: bool = True) -> Iterator[None]:
        """Note a lack of memory in the block. The error is not kept, since its traceback holds the activations."""
        try:
            yield
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            largest = max(self._divisible, default=0)
            smaller = largest // 2 if largest and largest >= micro.tokens else None
            if not recoverable or self._world.mesh.size > 1:
                error.add_note(_cannot_retry(micro.tokens, smaller))
                raise
            where = f"rank {self._world.rank} ran out of memory in a micro-batch of {micro.tokens:,} tokens"
            self._failure = self._failure or (f"{where}: {error}", smaller)
        else:
            return
        for engine in filter(self._can_reset, self._engines):
            engine.module.reset_iter_state()  # type: ignore[operator]

    def _can_reset(self, engine: Engine) -> bool:
        return self._world.size == 1 and hasattr(type(engine.module), "reset_iter_state")

    def _final_error(self) -> torch.OutOfMemoryError:
        assert self._failure is not None
        error = torch.OutOfMemoryError(self._failure[0])
        error.add_note(_cannot_retry(None, self._failure[1]))
        return error

    @staticmethod
    def _free() -> None:
        gc.collect()
        torch.cuda.empty_cache()


def _cannot_retry(tokens: int | None, smaller: int | None) -> str:
    size = f" of {tokens:,} tokens" if tokens else ""
    advice = f"Go on with --micro_batch_tokens {smaller}" if smaller else "No lower micro_batch_tokens can split it"
    return (
        f"The micro-batch{size} cannot be tried again, since the ranks were exchanging its tensors and "
        f"cannot leave that half done. {advice}."
    )
