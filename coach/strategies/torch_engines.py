"""The engines on plain torch: a whole copy on each rank, an offloaded frozen model, DDP and FSDP2."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from coach.models.families import layers_of
from coach.models.sizes import Sizes
from coach.models.transfer import copy_to
from coach.strategies.batches import batches, converted
from coach.strategies.engine import Engine, Shard


class LocalEngine(Engine):
    """Working weights in the chosen precision, beside fp32 masters. In fp32 the two are one, unless offloaded."""

    replicated = True

    @classmethod
    def buffer_bytes(cls, sizes: Sizes, itemsize: int) -> float:
        largest_gradient = (itemsize + 4) * (sizes.trained / sizes.total) * sizes.largest  # and its copy in fp32
        return largest_gradient + itemsize * sizes.layer * bool(sizes.quantized)  # a layer is dequantised at a time

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        self._place_frozen()
        self._parameters = {name: p for name, p in self.module.named_parameters() if name in weights}
        self._shards = []
        for name, parameter in self._parameters.items():
            weight = weights.pop(name)
            master = copy_to(weight, self.master_device, torch.float32)
            source = weight if self.offload else master
            is_master = self.dtype == torch.float32 and not self.offload
            parameter.data = master if is_master else copy_to(source, self.world.device, self.dtype)
            self._shards.append(Shard(name, 0, master.view(-1), parameter))
        self._accumulating = False
        self._gradient_sums: dict[str, Tensor] = {}

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        self._accumulating = True
        try:
            yield
        finally:
            self._accumulating = False

    def backward(self, loss: Tensor) -> None:
        # Half-precision gradients are summed in fp32 and rounded once, however many micro-batches there are.
        sums = self._gradient_sums
        for names in () if self._accumulating else list(batches(sums)):
            rounded = converted([sums.pop(name) for name in names], self.master_device, self.dtype)
            for name, gradient in zip(names, rounded, strict=True):
                self._parameters[name].grad = gradient.to(self.world.device)
        loss.backward()
        if not self._accumulating:
            self._average()
        elif self.dtype != torch.float32:
            for names in batches({name: p for name, p in self._parameters.items() if p.grad is not None}):
                self._accumulate(names)

    def _accumulate(self, names: list[str]) -> None:
        """Move the gradients of `names` into their sums."""
        sums, gradients = self._gradient_sums, list[Tensor]()
        for parameter in (self._parameters[name] for name in names):
            assert parameter.grad is not None
            gradients.append(parameter.grad.to(self.master_device))
            parameter.grad = None
        if len(names) > 1 or names[0] not in sums:  # one kernel adds several tensors only if their types are equal
            gradients = converted(gradients, self.master_device, torch.float32)
        by_name = dict(zip(names, gradients, strict=True))
        if added := [name for name in names if name in sums]:
            torch._foreach_add_([sums[name] for name in added], [by_name.pop(name) for name in added])
        sums.update(by_name)

    def _average(self) -> None:
        if self.world.replicas.size == 1:
            return
        for parameter in self._parameters.values():
            gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
            parameter.grad = self.world.replicas.all_reduce(gradient.div_(self.world.replicas.size))

    def shards(self) -> list[Shard]:
        return self._shards

    def gradients(self) -> dict[str, Tensor]:
        return {name: p.grad.reshape(-1) for name, p in self._parameters.items() if p.grad is not None}

    def zero_grad(self) -> None:
        super().zero_grad()
        self._gradient_sums.clear()

    def publish(self) -> None:
        if self._shards and (self.dtype != torch.float32 or self.offload):
            torch._foreach_copy_([s.key.data.view(-1) for s in self._shards], [s.master for s in self._shards])


class _Replica(nn.Module):
    """Lets DDP run any function of `module`'s parameters."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class DDPEngine(LocalEngine):
    """Averages the gradients over the replicas during the last backward of a step."""

    keeps_gradients = True  # they are views of its buckets

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        super()._wrap(weights)
        self._ddp = DistributedDataParallel(
            _Replica(self.module),
            process_group=self.world.replicas.group,
            init_sync=False,
            gradient_as_bucket_view=True,
        )
        self._ddp.broadcast_buffers = False  # the keyword for this differs between torch releases
        # DDP lays its buckets out anew after its first backward, and from three ranks on their layout decides the order
        # of each sum. With this pass as the first, a resumed run's first step rounds as the unbroken run's did.
        with torch.enable_grad():
            self._ddp(lambda: sum(parameter.sum() for parameter in self._parameters.values())).backward()
        self.module.zero_grad()

    def _average(self) -> None:
        pass

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = partial(self.module, *args, **kwargs)
        return self._ddp(forward) if torch.is_grad_enabled() else forward()

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        with super().accumulating(), self._ddp.no_sync():
            yield


class OffloadedEngine(LocalEngine):
    """A frozen model in the host's memory. Each layer is copied to the device for its own forward.

    What lies outside the layers stays there for the whole pass. The host keeps its copy, so nothing is copied back.
    """

    @property
    def _frozen_device(self) -> torch.device:
        return self.master_device

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        super()._wrap(weights)
        if self.world.device.type == "cuda":  # every forward copies the weights
            self._in_files.clear()
            for parameter in self.module.parameters():
                parameter.data = parameter.data.pin_memory()
        self._host_data: dict[Tensor, Tensor] = {}
        layers = {layer: _tensors(layer) for layer in layers_of(self.module)}
        for unit, tensors in (layers | {self.module: _tensors(self.module).difference(*layers.values())}).items():
            unit.register_forward_pre_hook(lambda *_, tensors=tensors: self._to_device(tensors))
            unit.register_forward_hook(lambda *_, tensors=tensors: self._to_host(tensors), always_call=True)

    @contextmanager
    def gathered(self, whole: bool = False) -> Iterator[Any]:
        self._to_device(buffers := list(self.module.buffers()))  # the plain copy shares them
        try:
            with super().gathered() as model:
                yield model
        finally:
            self._to_host(buffers)

    def _split_weights(self) -> Collection[str]:
        return self.shapes.keys() if self.world.device != self.master_device else ()

    def _to_device(self, tensors: Collection[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = self._host_data.setdefault(tensor, tensor.data).to(self.world.device, copy=True)

    def _to_host(self, tensors: Collection[Tensor]) -> None:
        for tensor in tensors:
            tensor.data = self._host_data.pop(tensor, tensor.data)


def _tensors(module: nn.Module) -> set[Tensor]:
    return {*module.parameters(), *module.buffers()}


class FSDPEngine(Engine):
    """Parameters, gradients and optimizer state are all split by rows. FSDP rounds the masters as it gathers them."""

    splits_weights = splits_lora_base = computes_on_masters = True

    @classmethod
    def buffer_bytes(cls, sizes: Sizes, itemsize: int) -> float:
        gathered = sizes.rest + 2 * sizes.layer  # the root, the layer that runs and the one that is prefetched
        return gathered * (2 * itemsize + 4 * (sizes.trained / sizes.total))

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        weights.clear()  # so that each layer's whole weights are freed as soon as it is split
        names = {parameter: name for name, parameter in self.module.named_parameters()}
        mesh = self.world.replicas.mesh
        policy = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=self.world.device.type == "cuda") if self.offload else OffloadPolicy()
        elsewhere = {parameter for parameter, name in names.items() if not self._holds(name)}
        options: dict[str, Any] = {"mp_policy": policy, "offload_policy": offload, "ignored_params": elsewhere}
        for unit in (*reversed(layers_of(self.module)), self.module):
            whole = [parameter for parameter in unit.parameters() if parameter in names and parameter not in elsewhere]
            for parameter in whole:
                parameter.data = self._on_device(names[parameter], parameter)
            # The root too: left gathered by a forward without gradients, it would miss the next update.
            if whole or unit is self.module:
                fully_shard(unit, mesh=mesh, reshard_after_forward=True, **options)
            for parameter in set(whole).difference(self.module.parameters()):
                parameter.data = torch.empty(0)
        self._parameters = dict(self.module.named_parameters())
        if self._adam:
            for group in self._adam.param_groups:
                group["params"] = [self._parameters[names[parameter]] for parameter in group["params"]]

    def _holds(self, name: str) -> bool:
        """Whether this rank computes with that weight."""
        return True

    def _on_device(self, name: str, weight: nn.Parameter) -> Tensor:
        """What FSDP is to split."""
        return (
            weight.data.to(self.world.device).float() if weight.requires_grad else self._round_frozen(name, weight.data)
        )

    def _shard(self, name: str) -> Shard:
        rows, *rest = self._parameters[name].shape
        first_row = min(rows, self.world.replicas.rank * math.ceil(rows / self.world.replicas.size))
        return Shard(name, first_row * math.prod(rest), _local(self._parameters[name]), self._parameters[name])

    def shards(self) -> list[Shard]:
        return [self._shard(name) for name in self.trained if self._holds(name)]

    def gradients(self) -> dict[str, Tensor]:
        return {name: _local(p.grad) for name, p in self._parameters.items() if p.grad is not None}

    def publish(self) -> None:
        pass

    def working_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        for name, parameter in self._parameters.items():
            if name in names:
                rounded = parameter.detach().to(self.world.device).to(self.dtype)
                assert isinstance(rounded, DTensor)
                yield name, rounded.full_tensor()

    def _split_weights(self) -> Collection[str]:
        # A single rank's frozen weights are whole and in the working type, so gathering them copies nothing.
        return self.shapes.keys() if self.world.replicas.size > 1 or self.offload else self.trained

    def _write_frozen(self, name: str, parameter: nn.Parameter, value: Tensor) -> None:
        shard = self._shard(name)
        shard.master.copy_(shard.of(value))


def _local(tensor: Tensor) -> Tensor:
    assert isinstance(tensor, DTensor)
    return tensor._local_tensor.detach().view(-1)
