"""Engines that keep the whole model on every rank: a single process, and torch's DDP."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from coach.strategies.engine import Engine, Shard


class LocalEngine(Engine):
    """Working weights in the chosen precision, beside fp32 masters. In fp32 the two are one, unless offloaded."""

    replicated = True

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        self._place_frozen()
        self._parameters = {name: p for name, p in self.module.named_parameters() if name in weights}
        self._shards = []
        for name, parameter in self._parameters.items():
            master = weights.pop(name).to(self.home, torch.float32, copy=True)
            parameter.data = master.to(self.world.device, self.dtype, copy=self.offload)
            self._shards.append(Shard(name, 0, master.view(-1), parameter))
        self._more_to_come = False
        self._sums: dict[str, Tensor] = {}

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._more_to_come = True
        try:
            yield
        finally:
            self._more_to_come = False

    def backward(self, loss: Tensor) -> None:
        # Half-precision gradients are summed in fp32 and rounded once, however many micro-batches there are.
        while self._sums and not self._more_to_come:
            name, total = self._sums.popitem()
            self._parameters[name].grad = total.to(self.world.device, self.dtype)
        loss.backward()
        if not self._more_to_come:
            self._average()
        elif self.dtype != torch.float32:
            for name, parameter in self._parameters.items():
                if parameter.grad is not None:
                    gradient = parameter.grad.to(self.home)
                    self._sums[name] = self._sums[name].add_(gradient) if name in self._sums else gradient.float()
                    parameter.grad = None

    def _average(self) -> None:
        if self.world.size == 1:
            return
        for parameter in self._parameters.values():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.world.all_reduce(gradient.div_(self.world.size))

    def shards(self) -> list[Shard]:
        return self._shards

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad.reshape(-1) for name, p in self._parameters.items() if p.grad is not None}

    def discard(self) -> None:
        super().discard()
        self._sums.clear()

    def publish(self) -> None:
        if self.dtype != torch.float32 or self.offload:
            for shard in self._shards:
                shard.key.data.view(-1).copy_(shard.master)


class DDPEngine(LocalEngine):
    """Averages the gradients over the ranks during the last backward of a step."""

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        super()._wrap(weights)
        self._ddp = DistributedDataParallel(self.module, init_sync=False, gradient_as_bucket_view=True)
        self._ddp.broadcast_buffers = False  # the keyword for this differs between torch releases

    def _average(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return (self._ddp if torch.is_grad_enabled() else self.module)(*args, **kwargs)

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        with super().accumulating(), self._ddp.no_sync():
            yield
