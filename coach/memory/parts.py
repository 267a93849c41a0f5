"""The formulas of the memory estimate: what each rank holds of each model, where, and when."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from coach.memory.job import GIB, Job, Machine
from coach.models.head import CHUNK_LOGITS
from coach.models.quantize import BYTES_PER_WEIGHT
from coach.models.sizes import Sizes
from coach.strategies.base import STRATEGIES
from coach.strategies.model_files import FILE_BYTES

ALWAYS, AFTER_LOADING = "always", "after loading"
LOADING, SAMPLING, SAVING = "loading", "sampling", "saving"

PROCESS_BYTES = 0.5 * GIB
"""Python with torch and transformers."""
CUDA_BYTES = 1 * GIB
"""CUDA's context and the libraries' workspaces, on the GPU and again on the host."""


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
    """One of a job's models."""

    role: str
    sizes: Sizes
    trains: bool = False
    checkpoints: bool = False
    random: bool = False
    whole: bool = False
    """Whether no strategy splits it."""


class MemoryFormulas:
    """The parts of one job's memory on one machine. What differs by strategy comes from its engine's class."""

    def __init__(self, job: Job, machine: Machine) -> None:
        self._job, self._ranks, self._gpu = job, machine.ranks, machine.gpu_bytes is not None
        self._engine = STRATEGIES[job.strategy_name(machine.ranks)].engine
        self._offloaded = job.offloaded(machine.ranks)
        precision = machine.precision(job)
        self._itemsize = 4 if precision == "fp32" else 2
        self._emulated = not self._gpu and precision not in machine.native
        share = (job.update_tokens or math.inf) / machine.ranks
        self._tokens = max(job.row_tokens, min(job.micro_batch_tokens, share))
        self._accumulates = share > self._tokens

    def parts(self, models: list[Model]) -> list[Part]:
        """All that a rank holds at some time. The first of `models` is the one that samples and is exported."""
        parts = [Part("", "Python and its libraries", PROCESS_BYTES + self._gpu * CUDA_BYTES, on_host=True)]
        parts.append(Part("", "CUDA", self._gpu * CUDA_BYTES))
        for model in models:
            parts += [*self._state(model), *self._learning(model)] if model.trains else self._frozen(model)
            built = 4 * model.sizes.total if model.random else model.sizes.file_bytes * model.sizes.experts
            parts.append(Part(model.role, "weights that are in no file", built, LOADING, on_host=True))
        parts += self._sampling(models[0]) if self._job.samples else ()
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
        scores = (4 if self._itemsize == 4 else 6) * sizes.score_heads * self._job.row_tokens  # in fp32, and rounded
        copies = 2 * self._itemsize * sizes.width * self._job.prefix_copies
        return self._tokens * (kept + scores + copies)

    def _logits(self, sizes: Sizes) -> float:
        """A chunk of them in fp32, its softmax, and their gradients."""
        return 4 * 4 * min(self._tokens * sizes.logits, CHUNK_LOGITS)

    def _sampling(self, model: Model) -> Iterator[Part]:
        sizes, job, itemsize = model.sizes, self._job, 4 if self._emulated else self._itemsize
        gathered = sizes.total if self._engine.splits_lora_base else sizes.trained if self._engine.splits_weights else 0
        copied = sizes.trained + sizes.frozen if self._emulated else gathered
        yield Part(model.role, "a whole copy to sample from", itemsize * copied, SAMPLING)
        tokens = max(job.row_tokens, min(job.cache_tokens, (job.sampled_tokens or math.inf) / self._ranks))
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


Reckoning = MemoryFormulas  # RENAMED
