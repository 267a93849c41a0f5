"""An engine holds one model on this rank. A subclass says where the weights and gradients lie, as shards.

Assembling whole tensors, loading state, the gradient norm and checkpoints are written once, in terms of those shards.
"""

import hashlib
import math
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, cast

import numpy as np
import torch
import xxhash
from torch import Tensor, nn

from coach.errors import CoachError
from coach.models import stored
from coach.models.compiling import compile_blocks
from coach.models.scorer import Scorer, initial_weights
from coach.models.sizes import Sizes
from coach.models.transfer import copy_to
from coach.strategies.adam import ShardAdam
from coach.strategies.hardware import ProductsInFp32, is_native
from coach.strategies.world import World

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Shard:
    """The fp32 master weights that this rank holds of one parameter.

    They are `whole[block].flatten()[offset : offset + len(master)]`. That covers a flat interval (ZeRO, FSDP), a block
    of rows or columns (tensor parallelism), and an interval of such a block (FSDP over tensor parallelism).
    """

    name: str
    offset: int
    master: Tensor
    """Flat, as are the shard's gradient and moments."""
    key: Tensor
    """What stands for this shard in the optimizer's groups."""
    block: tuple[slice, ...] = ()
    """By default the whole tensor. Whole rows are best given by `offset` alone, which saves them without gathering."""
    duplicate: bool = False
    """Whether another rank holds the same values and counts for them, in an engine that is not `replicated`."""

    def of(self, whole: Tensor) -> Tensor:
        """This shard's values in a tensor shaped like the parameter. They may be a copy: write with `write_into`."""
        return whole[self.block].reshape(-1)[self.offset : self.offset + len(self.master)]

    def write_into(self, whole: Tensor, values: Tensor) -> None:
        """Set this shard's part of a tensor shaped like the parameter."""
        block = whole[self.block]
        contiguous = block.contiguous()
        contiguous.view(-1)[self.offset : self.offset + len(self.master)].copy_(values)
        if contiguous is not block:
            block.copy_(contiguous)

    def span(self, shape: torch.Size) -> slice:
        """The shortest interval of the flattened parameter that contains this shard."""
        if not len(self.master):
            return slice(0, 0)
        block = torch.empty(shape, device="meta")[self.block]
        first, last = (
            block.storage_offset() + int(np.dot(np.unravel_index(position, block.shape), block.stride()))
            for position in (self.offset, self.offset + len(self.master) - 1)
        )
        return slice(first, last + 1)


class Engine:
    """One model, with its optimizer unless it is frozen. Any method may make collective calls.

    The class attributes and `buffer_bytes` are all that the memory estimate needs to know of a strategy.
    """

    replicated: ClassVar[bool] = False
    """Whether every rank holds all master weights, gradients and moments."""
    splits_weights: ClassVar[bool] = False
    """Whether the working weights are split too, in frozen models as well. Offloading then moves them to the host."""
    splits_lora_base: ClassVar[bool] = False
    """Whether the frozen weights of a model that trains are split."""
    computes_on_masters: ClassVar[bool] = False
    """Whether the masters are rounded as they are used. There are then no working weights, and gradients are fp32."""
    keeps_gradients: ClassVar[bool] = False
    """Whether the gradients' memory stays allocated between steps."""
    needs_half_precision: ClassVar[bool] = False
    compiles_layers: ClassVar[bool] = True
    """False if all ranks must get their gradients in one order. A rank without work runs no compiled code."""

    @classmethod
    def buffer_bytes(cls, sizes: Sizes, itemsize: int) -> float:
        """The memory that a step needs briefly, for gathered weights, their gradients and the collectives' copies.

        `itemsize` is the size of a working weight in bytes.
        """
        raise NotImplementedError

    def __init__(
        self, module: nn.Module, adam: ShardAdam | None, world: World, dtype: torch.dtype, offload: bool = False
    ) -> None:
        self.module, self.world, self.dtype, self._adam = module, world, dtype, adam
        self.offload, self.master_device = offload, HOST if offload else world.device
        self.emulated = world.device.type == "cpu" and not is_native(dtype, world.device)
        """Whether the processor lacks `dtype`, so that matrix products are computed in fp32."""
        _freeze_all_but(module, [p for group in adam.param_groups for p in group["params"]] if adam else [])
        self._in_files = {name for name, p in module.named_parameters() if isinstance(p, stored.Stored)}
        """The parameters whose values on the host other models may share."""
        stored.unmark(module)
        _take_rank_0s([*module.parameters(), *module.buffers()], world)
        self.fingerprint = fingerprint_of(initial_weights(module))
        saved = module.state_dict()
        for name, buffer in module.named_buffers():
            # A computed table, such as one of positions, would widen the activations. Rotary frequencies need fp32.
            table = buffer.is_floating_point() and buffer.ndim > 1 and name not in saved
            buffer.data = buffer.data.to(self._frozen_device, dtype if table else buffer.dtype)
        parameters = dict(module.named_parameters())
        first_name = {id(parameter): name for name, parameter in parameters.items()}
        self.aliases = {name: first_name[id(p)] for name, p in module.named_parameters(remove_duplicate=False)}
        """For each name of a parameter, its first name. They differ for tied weights."""
        self.shapes = {name: parameter.shape for name, parameter in parameters.items()}
        self.trained = [name for name, parameter in parameters.items() if parameter.requires_grad]
        self._unrounded: dict[str, Tensor] = {}
        self._plain_copy = self._copy_without_weights()
        """The same modules without wrappers. `gathered` fills it with whole weights, for sampling."""
        self._wrap({name: parameters[name].data for name in self.trained})

    def _copy_without_weights(self) -> Any:
        empty = {id(p): nn.Parameter(torch.empty(0), requires_grad=False) for p in self.module.parameters()}
        return deepcopy(self.module, empty | {id(buffer): buffer for buffer in self.module.buffers()})

    @property
    def adam(self) -> ShardAdam:
        """The optimizer that steps on the shards."""
        assert self._adam is not None, "a frozen model has no optimizer"
        return self._adam

    def _wrap(self, weights: dict[str, Tensor]) -> None:
        """Take the parameters over. `weights` are those that train, in any type. They may lie in a file that other
        models share, so they are only for reading."""
        raise NotImplementedError

    @property
    def _frozen_device(self) -> torch.device:
        return self.world.device

    def _place_frozen(self) -> None:
        """Keep the parameters that do not train whole."""
        for name, parameter in self.module.named_parameters():
            if not parameter.requires_grad:
                parameter.data = self._round_frozen(name, parameter.data)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Run the model."""
        return self.module(*args, **kwargs)

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of `loss`, averaged over the replicas."""
        loss.backward()

    def accumulating(self) -> AbstractContextManager[object]:
        """Around a forward and backward that another will follow before the step."""
        return nullcontext()

    def shards(self) -> list[Shard]:
        """This rank's master weights."""
        raise NotImplementedError

    def gradients(self) -> dict[str, Tensor]:
        """The gradient of each shard that has one."""
        raise NotImplementedError

    def gradient_norm(self) -> float:
        """The L2 norm of the whole gradient, the same on every rank."""
        gradients = [gradient for name, gradient in self.gradients().items() if name not in self._duplicates]
        gradients = [gradient for gradient in gradients if gradient.numel()]
        if gradients and not gradients[0].is_cpu:
            norms = [torch.stack(torch._foreach_norm(gradients, 2, torch.float32))]
        else:
            matrices = [matrix for gradient in gradients for matrix in _short_rows(gradient) if matrix.numel()]
            norms = [torch.linalg.vector_norm(matrix, dim=1, dtype=torch.float32) for matrix in matrices]
        squares = (torch.cat(norms) if norms else torch.zeros(1)).to(self.world.device).double().square().sum()
        return math.sqrt(squares if self.replicated else self.world.all_reduce(squares))

    @cached_property
    def _duplicates(self) -> set[str]:
        return {shard.name for shard in self.shards() if shard.duplicate}

    def step(self) -> None:
        """Update the masters and the working weights, and drop the gradients."""
        gradients = self.gradients()
        self.adam.update({s.key: (s.master, gradients[s.name]) for s in self.shards() if s.name in gradients})
        self.zero_grad()
        self.publish()

    def zero_grad(self) -> None:
        """Drop the gradients."""
        self.module.zero_grad(set_to_none=True)

    def publish(self) -> None:
        """Round the masters into the working weights."""
        raise NotImplementedError

    def working_weights(self, names: Collection[str]) -> Iterator[tuple[str, Tensor]]:
        """The whole working weights of `names`, as plain tensors."""
        return ((name, p.data) for name, p in self.module.named_parameters() if name in names)

    def _write_frozen(self, name: str, parameter: nn.Parameter, value: Tensor) -> None:
        if parameter.is_cpu and name in self._in_files:
            self._in_files.remove(name)
            parameter.data = value.clone()
        else:  # a CUDA graph may hold its address
            parameter.data.copy_(value)

    def _split_weights(self) -> Collection[str]:
        """The names of the working weights that are not whole on the device."""
        return ()

    def compile(self) -> None:
        """Run what can be compiled of an actor, critic or reward model through `torch.compile` from now on."""
        if not isinstance(self.module, Scorer):
            return
        compile_blocks(self.module, self.compiles_layers)
        if self.world.device.type != "cpu":  # a CPU decodes faster on packed weights, which the compiler refuses
            compile_blocks(cast(Scorer, self._plain_copy))

    def computing(self) -> AbstractContextManager[object]:
        """Around every forward and backward."""
        return ProductsInFp32() if self.emulated else nullcontext()

    def gathered(self, whole: bool = False) -> AbstractContextManager[Any]:
        """A plain copy of the model with whole weights, which each rank may run as often as it likes.

        It is the same module every time. Weights that are whole on the device keep their addresses, and all others
        have fixed places in one new buffer. Without `whole`, the ranks of a tensor axis keep their slices, and must run
        it together.
        """
        shapes = {name: self.shapes[name] for name in self._split_weights()}
        return self._filled(self._plain_copy, shapes, self.working_weights(self.shapes))

    @contextmanager
    def _filled(
        self, copy: nn.Module, shapes: Mapping[str, torch.Size], weights: Iterator[tuple[str, Tensor]]
    ) -> Iterator[Any]:
        parameters, dtype = dict(copy.named_parameters()), torch.float32 if self.emulated else self.dtype
        places = _in_one_buffer(shapes, dtype, self.world.device)
        try:
            for name, weight in weights:
                parameters[name].data = places.pop(name).copy_(weight) if name in places else weight.to(dtype)
            yield copy.eval()
        finally:
            for parameter in parameters.values():
                parameter.data = torch.empty(0)

    def moments(self, shard: Shard) -> dict[str, Tensor]:
        """Adam's moments for `shard`."""
        return self.adam.moments(shard.key, shard.master)

    def assemble(
        self, pieces: Mapping[str, Tensor], only: Container[str] | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Whole fp32 tensors, one trained parameter at a time, from each rank's `pieces`, which lie like its shards."""
        shards = {shard.name: shard for shard in self.shards() if not shard.duplicate}
        for name in (name for name in self.trained if only is None or name in only):
            whole = torch.zeros(self.shapes[name], device=self.world.device)
            if name in shards:
                shards[name].write_into(whole, pieces[name])
            if not self.replicated:
                self.world.all_reduce(whole.view(torch.int32))  # as integers, so that every bit survives
            yield name, whole

    def whole_masters(self, only: Container[str] | None = None) -> Iterator[tuple[str, Tensor]]:
        """The whole master weights, one trained parameter at a time."""
        return self.assemble({shard.name: shard.master for shard in self.shards()}, only)

    def state_shapes(self) -> dict[str, torch.Size]:
        """The shape of each entry of the state dict."""
        shapes = {name: tensor.shape for name, tensor in self._plain_copy.state_dict().items()}
        return {name: self.shapes[self.aliases[name]] if name in self.aliases else shapes[name] for name in shapes}

    def state_dict(self, keep: bool = True, names: Collection[str] | None = None) -> dict[str, Tensor]:
        """The model's state, or `names` of it, in fp32 on the CPU. A rank that does not `keep` it helps to gather."""
        state = self._plain_copy.state_dict()
        names = state.keys() if names is None else names
        wanted = {self.aliases[name] for name in names if name in self.aliases}
        weights = {name: whole.cpu() for name, whole in self.whole_masters(wanted) if keep}
        frozen = self.working_weights(wanted.difference(self.trained))
        weights |= {
            name: self._unrounded.get(name, w).to("cpu", torch.float32, copy=True) for name, w in frozen if keep
        }
        if not keep:
            return {}
        return {name: weights[self.aliases[name]] if name in self.aliases else state[name].cpu() for name in names}

    def load_state_dict(self, state: Mapping[str, Tensor], strict: bool = True) -> None:
        """Set the masters, the frozen weights and the buffers. Nothing changes if `state` does not fit."""
        shapes = self.state_shapes()
        misfits = [name for name in shapes.keys() & state.keys() if shapes[name] != state[name].shape]
        if misfits := misfits + (list(shapes.keys() ^ state.keys()) if strict else []):
            raise CoachError(f"the weights do not fit this model at {', '.join(sorted(misfits)[:4])}")
        weights = {self.aliases[name]: state[name] for name in state if name in self.aliases}
        others = {name: state[name] for name in shapes if name in state and name not in self.aliases}
        self._plain_copy.load_state_dict(others, strict=False)  # buffers and quantised weights, which it shares
        for name, parameter in self.module.named_parameters():
            if name in weights and name not in self.trained:
                self._write_frozen(name, parameter, self._round_frozen(name, weights[name]))
        self.set_masters(weights)
        self.fingerprint = fingerprint_of(weights, self.fingerprint)

    def set_masters(self, weights: Mapping[str, Tensor]) -> None:
        """Set the masters from whole tensors."""
        for shard in self.shards():
            if shard.name in weights:
                shard.master.copy_(shard.of(weights[shard.name]).to(shard.master.device))
        self.publish()

    def copy_masters(self, dtype: torch.dtype = torch.float32) -> list[Tensor]:
        """This rank's shards, in the host's memory."""
        return [shard.master.to(dtype).to(HOST, copy=True) for shard in self.shards()]

    def restore_masters(self, copies: Sequence[Tensor]) -> None:
        """Go back to what `copy_masters` gave."""
        for shard, values in zip(self.shards(), copies, strict=True):
            shard.master.copy_(values.to(shard.master.device))
        self.publish()

    def _round_frozen(self, name: str, weight: Tensor) -> Tensor:
        """A frozen weight in the working type. If that loses bits, the original is kept for the export."""
        moved = weight.to(self._frozen_device)
        rounded = moved if moved.dtype == self.dtype else copy_to(moved, moved.device, self.dtype)
        self._unrounded.pop(name, None)
        if self._adam is not None and not (self._is_exact(moved) or torch.equal(rounded.to(moved.dtype), moved)):
            self._unrounded[name] = weight.cpu()
        return rounded

    def _is_exact(self, weight: Tensor) -> bool:
        return torch.promote_types(weight.dtype, self.dtype) == self.dtype


def _short_rows(flat: Tensor, width: int = 2**13) -> tuple[Tensor, Tensor]:
    """`flat` as two matrices. A CPU sums a long row with an error that would show in the clipped gradient."""
    divisible = len(flat) - len(flat) % width
    return flat[:divisible].view(-1, width), flat[None, divisible:]


def _freeze_all_but(module: nn.Module, trained: list[Tensor]) -> None:
    wanted = {id(parameter) for parameter in trained}
    if wanted - {id(parameter) for parameter in module.parameters()}:
        raise CoachError("the optimizer has parameters of another model: give `prepare` each model with its own")
    for parameter in module.parameters():
        parameter.requires_grad_(id(parameter) in wanted)


def _in_one_buffer(shapes: Mapping[str, torch.Size], dtype: torch.dtype, device: torch.device) -> dict[str, Tensor]:
    """Empty tensors that share a storage. Each is aligned as one of its own would be, which fast kernels need."""
    sizes = [shape.numel() + -shape.numel() % 256 for shape in shapes.values()]
    parts = torch.empty(sum(sizes), dtype=dtype, device=device).split(sizes) if sizes else ()
    return {name: part[: shape.numel()].view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def _take_rank_0s(tensors: list[Tensor], world: World) -> None:
    """Give every rank rank 0's values. Only those whose hashes differ are sent.

    A rank that has them already keeps its own, which may be pages of a file that all ranks share.
    """
    for tensor in tensors:
        tensor.data = tensor.data.contiguous()
    if world.size == 1:
        return
    by_rank = world.each(lambda: [(tensor.dtype, _hash(tensor.data)) for tensor in tensors])
    for tensor, *hashes in zip(tensors, *by_rank, strict=True):
        if len(set(hashes)) > 1:
            received = torch.empty_like(tensor.data, dtype=hashes[0][0]) if world.rank else tensor.data
            world.broadcast(received)
            if hashes[world.rank] != hashes[0]:
                tensor.data = received


def _hash(tensor: Tensor) -> bytes:
    return xxhash.xxh3_128_digest(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)


def fingerprint_of(weights: Mapping[str, Tensor], earlier: str = "") -> str:
    """A hash of a few values of every tensor, which tells one set of initial weights from another."""
    digest = hashlib.sha256(earlier.encode())
    for name, weight in weights.items():
        sample = weight.flatten()[:: max(1, weight.numel() // 256) | 1]
        digest.update(f"{name}{tuple(weight.shape)}".encode() + sample.float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]
