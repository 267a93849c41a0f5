"""The formulas of the memory estimate: what each rank holds of each model, where, and when."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from coach.algorithms import Algorithm
from coach.config.strategy import StrategyConfig
from coach.errors import CoachError
from coach.models.head import CHUNK_LOGITS
from coach.models.quantize import BYTES_PER_WEIGHT
from coach.models.sizes import Sizes
from coach.strategies.base import STRATEGIES
from coach.strategies.hardware import DTYPES, host_bytes, is_native
from coach.strategies.model_files import FILE_BYTES

ALWAYS, AFTER_LOADING = "always", "after loading"
LOADING, SAMPLING, SAVING = "loading", "sampling", "saving"

GIB = 2**30
PROCESS_BYTES = 0.5 * GIB
"""Python with torch and transformers."""
CUDA_BYTES = 1 * GIB
"""CUDA's context and the libraries' workspaces, on the GPU and again on the host."""


@dataclass(frozen=True)
class Lengths:
    """What the data decides."""

    row_tokens: int = 1
    """The longest row, or pair. It goes through the model whole, whatever the budgets are."""
    update_tokens: int | None = None
    """The tokens of one update over all ranks. By default, enough for several micro-batches on each."""
    sampled_tokens: int | None = None
    """The tokens of one step's prompts and responses over all ranks. By default, enough to fill each cache."""
    prefix_copies: float = 0
    """For each token of a micro-batch, the tokens of a shared prefix whose keys a continuation keeps for backward."""


@dataclass(frozen=True)
class Workload:
    """All that decides a run's memory but the machine."""

    algorithm: Algorithm[Any]
    settings: Any
    """Those of its command."""
    samples: bool
    """Whether the actor writes responses."""
    reward_models: Sequence[str]
    lengths: Lengths
    sizes: dict[str, Sizes] = field(default_factory=dict)
    """Those of the models that were measured so far. Variants of a workload share them."""


@dataclass(frozen=True)
class Machine:
    """Where a job would run."""

    ranks: int
    ranks_on_host: int
    gpu_bytes: float | None
    """None without a GPU."""
    host_bytes: float | None
    """None where it is not known."""
    native: frozenset[str] = frozenset(DTYPES)
    """The precisions that the device has instructions for."""

    @classmethod
    def find(cls, ranks: int, gpu_gib: float | None = None) -> "Machine":
        """This machine with so many ranks, or some other with GPUs of `gpu_gib`."""
        if ranks < 1 or (gpu_gib is not None and not gpu_gib > 0):
            raise CoachError(f"ranks and gpu_gib must be above 0, not {ranks} and {gpu_gib}")
        if gpu_gib:
            return cls(ranks, 1, gpu_gib * GIB, None)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        gpu = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        launched = os.environ.get("LOCAL_WORLD_SIZE") if os.environ.get("WORLD_SIZE") == str(ranks) else None
        on_host = int(launched) if launched else min(ranks, torch.cuda.device_count()) if gpu else ranks
        native = frozenset(name for name, dtype in DTYPES.items() if is_native(dtype, device))
        return cls(ranks, on_host, gpu, host_bytes(), native)

    def precision(self, settings: StrategyConfig) -> str:
        """What the precision in `settings` means here."""
        if settings.precision != "auto":
            return settings.precision
        needs_half = STRATEGIES[settings.strategy_name(self.ranks)].engine.needs_half_precision
        return "bf16" if "bf16" in self.native or needs_half else "fp32"


@dataclass(frozen=True)
class Part:
    """Some of a rank's memory."""

    model: str
    name: str
    bytes: float
    when: str = ALWAYS
    on_host: bool = False
    """Whether it is in the host's memory even if there is a GPU."""
    once: bool = False
    """Whether a host has it once for all its ranks: the pages of a file, or what rank 0 alone holds."""


@dataclass(frozen=True)
class Model:
    """One of a run's models."""

    role: str
    sizes: Sizes
    trains: bool = False
    checkpoints: bool = False
    random: bool = False
    whole: bool = False
    """Whether no strategy splits it."""
    gives_logits: bool = False
    """Whether its logits are computed while another model learns."""


class MemoryFormulas:
    """The parts of one run's memory on one machine. What differs by strategy comes from its engine's class."""

    def __init__(self, workload: Workload, machine: Machine) -> None:
        self._settings = settings = workload.settings
        self._lengths = lengths = workload.lengths
        self._samples, self._ranks, self._gpu = workload.samples, machine.ranks, machine.gpu_bytes is not None
        self._engine = STRATEGIES[settings.strategy_name(machine.ranks)].engine
        self._offloaded = settings.offloaded(machine.ranks)
        precision = machine.precision(settings)
        self._itemsize = 4 if precision == "fp32" else 2
        self._emulated = not self._gpu and precision not in machine.native
        share = (lengths.update_tokens or math.inf) / machine.ranks
        self._tokens = max(lengths.row_tokens, min(settings.micro_batch_tokens, share))
        self._accumulates = share > self._tokens

    def parts(self, models: list[Model]) -> list[Part]:
        """All that a rank holds at some time. The first of `models` is the one that samples and is exported."""
        parts = [Part("", "Python and its libraries", PROCESS_BYTES + self._gpu * CUDA_BYTES, on_host=True)]
        parts.append(Part("", "CUDA", self._gpu * CUDA_BYTES))
        for model in models:
            parts += [*self._state(model), *self._learning(model)] if model.trains else self._frozen(model)
            built = 4 * model.sizes.total if model.random else model.sizes.file_bytes * model.sizes.experts
            parts.append(Part(model.role, "weights that are in no file", built, LOADING, on_host=True))
            if model.gives_logits:
                head = self._itemsize * model.sizes.logits * model.sizes.width
                parts.append(Part(model.role, "a copy of the output layer", head, f"{models[0].role} learns"))
        parts += self._sampling(models[0]) if self._samples else ()
        return [part for part in (*parts, *self._saving(models)) if part.bytes]

    def _memory_mapped(self, model: Model, on_host: bool) -> bool:
        """Whether the weights stay in the pages of their file, which the ranks of a host share."""
        return (on_host or not self._gpu) and not model.random and model.sizes.file_bytes == self._itemsize

    def _frozen(self, model: Model) -> Iterator[Part]:
        sizes, offloaded = model.sizes, "frozen" in self._offloaded
        split = self._ranks if self._engine.splits_weights and not model.whole else 1
        held = self._itemsize * (sizes.trained + sizes.frozen) / split + BYTES_PER_WEIGHT * sizes.quantized
        yield Part(
            model.role, "weights", held, on_host=offloaded, once=split == 1 and self._memory_mapped(model, offloaded)
        )
        scoring = f"{model.role} scores"
        if offloaded or split > 1:
            yield Part(model.role, "whole layers", self._itemsize * (sizes.rest + 2 * sizes.layer), scoring)
        yield Part(model.role, "activations", self._layer_activations(sizes) + self._logits(sizes), scoring)

    def _shard_size(self, sizes: Sizes) -> float:
        """The trained weights whose masters, gradients and moments a rank holds."""
        return sizes.trained if self._engine.replicated else sizes.trained / self._ranks

    def _state(self, model: Model) -> Iterator[Part]:
        role, sizes, engine, offloaded = model.role, model.sizes, self._engine, "optimizer" in self._offloaded
        shard = self._shard_size(sizes)
        if not engine.computes_on_masters:
            weights = shard if engine.splits_weights else sizes.trained
            yield Part(role, "weights", self._itemsize * weights, on_host=offloaded and engine.splits_weights)
        if engine.splits_lora_base:
            yield Part(role, "frozen weights", self._itemsize * sizes.frozen / self._ranks, on_host=offloaded)
        else:
            yield Part(role, "frozen weights", self._itemsize * sizes.frozen, once=self._memory_mapped(model, False))
        yield Part(role, "4-bit weights", BYTES_PER_WEIGHT * sizes.quantized)
        if model.random and self._itemsize == 2:
            yield Part(role, "frozen weights in fp32", 4 * (sizes.frozen + sizes.quantized), on_host=True)
        if self._itemsize == 2 or engine.computes_on_masters or offloaded:
            yield Part(role, "master weights", 4 * shard, on_host=offloaded)
        yield Part(role, "Adam's moments", 8 * shard, AFTER_LOADING, on_host=offloaded)
        if engine.keeps_gradients:
            yield Part(role, "gradients", self._itemsize * shard)

    def _learning(self, model: Model) -> Iterator[Part]:
        role, sizes, engine, offloaded = model.role, model.sizes, self._engine, "optimizer" in self._offloaded
        when, shard = f"{role} learns", self._shard_size(sizes)
        if not engine.keeps_gradients or self._accumulates:  # a step's last backward writes into the kept ones
            itemsize = 4 if engine.computes_on_masters else self._itemsize
            name = "new gradients" if engine.keeps_gradients else "gradients"
            yield Part(role, name, itemsize * shard, when, on_host=offloaded and engine.splits_weights)
        if engine.replicated and self._accumulates and self._itemsize == 2:
            yield Part(role, "sums of gradients", 4 * shard, when, on_host=offloaded)
        widened = 8 * sizes.largest if self._emulated else 0  # a weight and its gradient in fp32
        yield Part(role, "buffers", widened + engine.buffer_bytes(sizes, self._itemsize), when)
        layer = self._layer_activations(sizes)
        kept = self._itemsize * self._tokens * sizes.width if model.checkpoints else layer
        yield Part(role, "activations", sizes.layers * kept + (2 if model.checkpoints else 1) * layer, when)
        yield Part(role, "logits", self._logits(sizes), when)

    def _layer_activations(self, sizes: Sizes) -> float:
        kept = self._itemsize * sizes.kept / sizes.layers
        scores = (
            (4 if self._itemsize == 4 else 6) * sizes.score_heads * self._lengths.row_tokens
        )  # in fp32, and rounded
        copies = 2 * self._itemsize * sizes.width * self._lengths.prefix_copies
        return self._tokens * (kept + scores + copies)

    def _logits(self, sizes: Sizes) -> float:
        """A chunk of them in fp32, its softmax, and their gradients."""
        return 4 * 4 * min(self._tokens * sizes.logits, CHUNK_LOGITS)

    def _sampling(self, model: Model) -> Iterator[Part]:
        sizes, lengths, itemsize = model.sizes, self._lengths, 4 if self._emulated else self._itemsize
        gathered = sizes.total if self._engine.splits_lora_base else sizes.trained if self._engine.splits_weights else 0
        copied = sizes.trained + sizes.frozen if self._emulated else gathered
        yield Part(model.role, "a whole copy to sample from", itemsize * copied, SAMPLING)
        tokens = max(
            lengths.row_tokens,
            min(self._settings.cache_tokens or 32768, (lengths.sampled_tokens or math.inf) / self._ranks),
        )
        yield Part(model.role, "key-value cache", itemsize * sizes.cache * tokens, SAMPLING)
        yield Part(model.role, "activations", self._layer_activations(sizes) + self._logits(sizes), SAMPLING)

    def _saving(self, models: list[Model]) -> Iterator[Part]:
        """A checkpoint and the export come one after the other, so only the larger counts."""
        role, sizes = models[0].role, models[0].sizes
        gathered = min(4 * sizes.total, max(FILE_BYTES, 4 * sizes.rest, 4 * sizes.layer))
        exported = gathered * (2 if sizes.trained < sizes.total / 2 else 1)  # merging LoRA makes a copy
        copied = self._gpu and "optimizer" not in self._offloaded
        checkpoint = 12 * max(model.sizes.trained for model in models if model.trains) / self._ranks * copied
        if checkpoint > exported:
            yield Part(role, "a checkpoint's slices", checkpoint, SAVING, on_host=True)
        else:
            yield Part(role, "a file of the export, on rank 0", exported, SAVING, on_host=True, once=True)
        yield Part(role, "a whole weight", 4 * sizes.largest, SAVING)
