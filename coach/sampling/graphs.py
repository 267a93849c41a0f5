"""CUDA graphs of the decoding step, which replace its hundreds of kernel launches by one."""

import logging
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from coach.errors import is_out_of_memory
from coach.models import Actor, families
from coach.sampling.attention import has_kernel

log = logging.getLogger(__name__)


class Graphs:
    """A graph for each kind of step, captured at its first use. It reads the weights in place, so it sees updates."""

    def __init__(self, actor: Actor) -> None:
        on_gpu = actor.device.type == "cuda"
        # The ranks of a tensor axis would have to agree on each new capture.
        on_gpu = on_gpu and not actor.vocabulary
        self.enabled = on_gpu and has_kernel(actor.device) and not families.reads_device_values(actor.model)
        self.captures = 0
        self._actor, self._addresses = actor, list[int]()
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._stream = torch.cuda.Stream(actor.device) if self.enabled else None

    def check_addresses(self) -> None:
        """Drop the graphs if a weight has moved, as gathered ones may."""
        addresses = [tensor.data_ptr() for tensor in (*self._actor.parameters(), *self._actor.buffers())]
        if addresses != self._addresses:
            self._addresses = addresses
            self.clear()

    def clear(self) -> None:
        """Drop the graphs, and with them their memory."""
        self._graphs.clear()

    def run(self, kind: Hashable, step: Callable[[], Tensor], state: Sequence[Tensor]) -> None:
        """Take a `step`, which changes `state` in place, and otherwise nothing that it reads."""
        if self.enabled and kind not in self._graphs:
            self._capture(kind, step, state)
        if self.enabled:
            self._graphs[kind].replay()
        else:
            with torch.inference_mode():  # it makes each of the step's many views cheaper
                step()

    def _capture(self, kind: Hashable, step: Callable[[], Tensor], state: Sequence[Tensor]) -> None:
        """Keep the graph only if it does what the eager step does. `state` ends as it began."""
        before = [tensor.clone() for tensor in state]

        def restore() -> None:
            for tensor, saved in zip(state, before, strict=True):
                tensor.copy_(saved)

        expected = step()  # this also builds the kernels, which a capture must not do
        restore()
        try:
            graph, output = self._record(step)
            graph.replay()
            torch.testing.assert_close(output, expected, rtol=1e-2, atol=1e-2, equal_nan=True)
        except (AssertionError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            log.warning("this model's decoding step does not work as a CUDA graph, so sampling is slower: %s", error)
            self.enabled = False
        else:
            self._graphs[kind] = graph
            self.captures += 1
        restore()

    def _record(self, step: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs.values()), None)
        torch.cuda.synchronize()
        free, total = torch.cuda.mem_get_info()
        if free < total / 8:  # a capture can neither use nor release cached memory. Emptying takes longer than it does
            torch.cuda.empty_cache()
        with torch.cuda.stream(self._stream):
            # Other threads, such as NCCL's and the checkpoint writer, go on using the GPU.
            graph.capture_begin(pool=other.pool() if other else None, capture_error_mode="thread_local")
            try:
                output = step()
            finally:
                graph.capture_end()
        return graph, output
