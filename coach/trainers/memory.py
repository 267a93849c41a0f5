"""The formulas of the memory estimate: what each rank holds of each model, where, and when."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Any

import torch

from coach.config.rollouts import SamplingConfig
from coach.config.strategy import Mesh, Offload, offloaded_parts
from coach.data import Group, Rows
from coach.errors import CoachError
from coach.models.head import CHUNK_LOGITS, GPU_CHUNK_LOGITS
from coach.models.prepacking import HOST_SHARE
from coach.models.quantize import BYTES_PER_WEIGHT
from coach.models.sizes import Sizes
from coach.sampling.paged import PAGE_TOKENS, PREFILL_TOKENS
from coach.sampling.step import BUCKETS
from coach.strategies.base import STRATEGIES
from coach.strategies.hardware import DTYPES, free_gpu_bytes, host_bytes, is_native
from coach.strategies.model_files import FILE_BYTES
from coach.strategies.world import World

ALWAYS, AFTER_LOADING = "always", "after loading"
LOADING, SAMPLING, SAVING = "loading", "sampling", "saving"

GIB = 2**30
PROCESS_BYTES = 0.5 * GIB
"""Python with torch and transformers."""
CUDA_BYTES = 1 * GIB
"""CUDA's context and the libraries' workspaces, on the GPU and again on the host."""

_VLLM_BYTES = 3 * GIB
_ROWS_MEASURED = 1000
_EPISODE_TOKENS = 4096
"""The length of an episode, where no setting limits it."""


@dataclass(frozen=True)
class Choices:
    """The settings that change speed, memory and rounding only, and are chosen if they are not given."""

    strategy: str
    gradient_checkpointing: bool
    micro_batch_tokens: int
    cache_tokens: int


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
    largest_update: int | None = None
    """The tokens of an update whose rows are all of the longest. By default, update_tokens."""

    @classmethod
    def of(
        cls,
        settings: Any,
        rows: Rows[Any] | None,
        eval_rows: int = 0,
        limit: int | None = None,
        batch_size: int | None = None,
        packs: bool = True,
    ) -> "Lengths":
        """From rows spread over the data, or without any for episodes. Responses are taken to run to their limit."""
        limit, batch_size = settings.max_length or limit, batch_size or settings.batch_size
        measured = measured_rows(rows) if rows else []
        if measured and isinstance(measured[0], Group):
            lengths = [len(row.prefix) + sum(len(c.ids) for c in row.continuations) for row in measured]
            copied = sum(len(row.prefix) * len(row.continuations) for row in measured if len(row.continuations) > 1)
            update = round(batch_size * fmean(lengths))
            return cls(max(lengths), update, None, packs * copied / sum(lengths), batch_size * max(lengths))
        responses, siblings = batch_size * settings.num_samples, settings.num_samples
        at_once = max(responses, eval_rows * getattr(settings, "eval_samples", 0))
        if not (measured and measured[0].ids):  # episodes, of which only max_length says how long they get
            row = settings.max_length or min(limit or _EPISODE_TOKENS, _EPISODE_TOKENS)
            return cls(row, None, limit and at_once * _in_pages(limit))
        prompt = fmean(len(row.ids) for row in measured)
        lengths = [len(row.ids) + settings.room_after(len(row.ids), limit) for row in measured]
        in_update, mean = min(responses, getattr(settings, "mini_batch_size", responses)), fmean(lengths)
        copies = prompt / (prompt / siblings + mean - prompt) if packs and siblings > 1 else 0
        longest = max(lengths)
        return cls(longest, round(in_update * mean), at_once * _in_pages(longest), copies, in_update * longest)

    def cache_tokens(self, ranks: int) -> int | None:
        """The most tokens that a rank's share of a batch can have in the cache, if that is known."""
        row = _in_pages(self.row_tokens)
        if not self.sampled_tokens:
            return None
        # The sampler decodes only so many rows at a time. Without a longest row, as of episodes, that bounds nothing.
        rows = BUCKETS[-1] if self.largest_update else math.inf
        return min(self.sampled_tokens, row * int(min(rows, math.ceil(self.sampled_tokens / ranks / row))))


def measured_rows(rows: Rows[Any]) -> Sequence[Any]:
    """Rows spread over the data."""
    return rows[:: max(1, len(rows) // _ROWS_MEASURED)]


def _in_pages(tokens: int) -> int:
    return PAGE_TOKENS * math.ceil(tokens / PAGE_TOKENS)


@dataclass(frozen=True)
class Machine:
    """Where a job would run."""

    ranks: int
    ranks_on_host: int
    gpu_bytes: float | None
    """What is free on each. None without a GPU."""
    host_bytes: float | None
    """None where it is not known."""
    native: frozenset[str] = frozenset(DTYPES)
    """The precisions that the device has instructions for."""

    @classmethod
    def find(cls, ranks: int, gpu_gib: float | None = None, resident: float = 0) -> "Machine":
        """This machine with so many ranks, or some other with GPUs of `gpu_gib`.

        Up to `resident` bytes of the tensors on the GPU are the run's own, and count as free.
        """
        if ranks < 1 or (gpu_gib is not None and not gpu_gib > 0):
            raise CoachError(f"ranks and gpu_gib must be above 0, not {ranks} and {gpu_gib}")
        if gpu_gib:
            return cls(ranks, 1, gpu_gib * GIB, None)
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        gpu = max(1, free_gpu_bytes() + min(resident, torch.cuda.memory_allocated())) if device.type == "cuda" else None
        launched = os.environ.get("LOCAL_WORLD_SIZE") if os.environ.get("WORLD_SIZE") == str(ranks) else None
        on_host = int(launched) if launched else min(ranks, torch.cuda.device_count()) if gpu else ranks
        native = frozenset(name for name, dtype in DTYPES.items() if is_native(dtype, device))
        return cls(ranks, on_host, gpu, host_bytes(), native)

    @classmethod
    def of(cls, world: World, resident: float = 0) -> "Machine":
        """The least that any of the ranks has. Every rank calls it, and gets the same."""
        machines = world.all_gather(cls.find(world.size, resident=resident))
        tightest = min(machines, key=lambda machine: (machine.host_bytes or math.inf) / machine.ranks_on_host)
        gpu = min((machine.gpu_bytes for machine in machines if machine.gpu_bytes), default=None)
        return replace(tightest, gpu_bytes=gpu, native=machines[0].native)

    def precision(self, precision: str, strategy: str) -> str:
        """What the setting `precision` means here."""
        if precision != "auto":
            return precision
        needs_half = STRATEGIES[strategy].engine.needs_half_precision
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
    rough: bool = False
    """Whether it is estimated, where the others are counted."""


@dataclass(frozen=True)
class Model:
    """One of a run's models."""

    role: str
    sizes: Sizes
    trains: bool = False
    checkpoints: bool | None = None
    """Whether its activations are computed again. By default, as is chosen for the run."""
    random: bool = False
    whole: bool = False
    """Whether no strategy splits it."""
    gives_logits: bool = False
    """Whether its logits are computed while another model learns."""


@dataclass(frozen=True)
class Sampling:
    """Where responses are drawn."""

    vllm: bool = False
    shards: int = 1
    remote: bool = False
    """Whether that is on servers or sampler ranks, and not on the ranks that learn."""
    ranks: int = 0
    staleness: int = 0

    @classmethod
    def of(cls, settings: Any) -> "Sampling":
        """As `settings` say, if they are those of a run that samples."""
        if not isinstance(settings, SamplingConfig):
            return cls()
        ranks, staleness = getattr(settings, "sampler_ranks", 0), getattr(settings, "max_staleness", 0)
        remote = bool(settings.sampler_url or ranks)
        return cls(settings.sampler == "vllm", settings.sampler_tensor_parallel, remote, ranks, staleness)


@dataclass(frozen=True)
class Workload:
    """All that decides a run's memory but the machine and the choices."""

    models: Sequence[Model]
    """The first is the one that samples and is exported."""
    samples: bool
    """Whether it writes responses."""
    lengths: Lengths
    precision: str = "auto"
    offload: Offload = False
    sampling: Sampling = Sampling()
    mesh: Mesh = field(default_factory=Mesh)

    def cache_tokens(self, ranks: int) -> int | None:
        """As that of `lengths`. The ranks of a tensor axis have the same rows in their caches."""
        return self.lengths.cache_tokens(ranks if self.sampling.vllm else ranks // self.mesh.tensor)


class MemoryFormulas:
    """The parts of one run's memory on one machine. What differs by strategy comes from its engine's class."""

    def __init__(self, workload: Workload, machine: Machine, choices: Choices) -> None:
        self._models, self._checkpoints = workload.models, choices.gradient_checkpointing
        self._mesh = mesh = workload.mesh
        self._lengths = lengths = workload.lengths
        self._samples, self._gpu = workload.samples, machine.gpu_bytes is not None
        self._ranks = mesh.data(machine.ranks) * mesh.context
        self._sampler = workload.sampling
        self._engine = STRATEGIES[choices.strategy].engine
        self._offloaded = offloaded_parts(choices.strategy, workload.offload)
        precision = machine.precision(workload.precision, choices.strategy)
        self._itemsize = 4 if precision == "fp32" else 2
        self._emulated = not self._gpu and precision not in machine.native
        self._most_prepacked = 0 if self._gpu else HOST_SHARE * (machine.host_bytes or 0)
        share = (lengths.update_tokens or math.inf) / mesh.data(machine.ranks)
        self._tokens = max(lengths.row_tokens, min(choices.micro_batch_tokens, share))
        self._accumulates = share > self._tokens
        self._in_flight = min(mesh.pipeline, math.ceil(min(share / self._tokens, mesh.pipeline)))
        usable = workload.cache_tokens(machine.ranks) or math.inf
        self.cache_tokens = max(lengths.row_tokens, min(choices.cache_tokens, usable))
        self._sampled = self._models[0].sizes.on_a_rank(Mesh(tensor=1 if self._sampler.vllm else mesh.tensor))
        self.cache_bytes_per_token = (4 if self._emulated else self._itemsize) * self._sampled.cache
        self.cache_bytes_per_token *= not workload.sampling.remote

    def parts(self) -> list[Part]:
        """All that a rank holds at some time."""
        models = self._models
        parts = [Part("", "Python and its libraries", PROCESS_BYTES + self._gpu * CUDA_BYTES, on_host=True)]
        parts.append(Part("", "CUDA", self._gpu * CUDA_BYTES))
        for model in models:
            own = (
                model
                if model.whole and self._engine.splits_weights
                else replace(model, sizes=model.sizes.on_a_rank(self._mesh))
            )
            parts += [*self._state(own), *self._learning(own)] if model.trains else self._frozen(own)
            built = 4 * model.sizes.total if model.random else model.sizes.file_bytes * model.sizes.experts
            parts.append(Part(model.role, "weights that are in no file", built, LOADING, on_host=True))
            if model.gives_logits:
                head = self._itemsize * own.sizes.logits * model.sizes.width
                parts.append(Part(model.role, "a copy of the output layer", head, f"{models[0].role} learns"))
        parts += self._sampling(models[0]) if self._samples else ()
        parts += self._saving(models) if models[0].trains else ()
        return [part for part in parts if part.bytes]

    def _memory_mapped(self, model: Model) -> bool:
        """Whether the weights stay in the pages of their file, which the ranks of a host share. Pinned ones do not."""
        return not self._gpu and not model.random and model.sizes.file_bytes == self._itemsize

    def _frozen(self, model: Model) -> Iterator[Part]:
        sizes, offloaded = model.sizes, "frozen" in self._offloaded
        split = self._ranks if self._engine.splits_weights and not model.whole else 1
        held = self._itemsize * (sizes.trained + sizes.frozen) / split + BYTES_PER_WEIGHT * sizes.quantized
        yield Part(model.role, "weights", held, on_host=offloaded, once=split == 1 and self._memory_mapped(model))
        scoring = f"{model.role} scores"
        if offloaded or split > 1:
            yield Part(model.role, "whole layers", self._itemsize * (sizes.rest + 2 * sizes.layer), scoring)
        tokens = self._tokens / sizes.limits.usable(self._mesh).context
        activations = self._layer_activations(sizes, tokens) + self._logits(sizes, tokens)
        yield Part(model.role, "activations", activations, scoring, rough=True)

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
            yield Part(role, "frozen weights", self._itemsize * sizes.frozen, once=self._memory_mapped(model))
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
        yield Part(role, "buffers", widened + engine.buffer_bytes(sizes, self._itemsize), when, rough=True)
        layer = self._layer_activations(sizes, tokens := self._tokens / self._mesh.context)
        checkpoints = self._checkpoints if model.checkpoints is None else model.checkpoints
        kept = self._itemsize * tokens * sizes.width if checkpoints else layer
        yield Part(
            role,
            "activations",
            self._in_flight * sizes.layers * kept + (2 if checkpoints else 1) * layer,
            when,
            rough=True,
        )
        yield Part(role, "logits", self._logits(sizes, tokens), when, rough=True)

    def _layer_activations(self, sizes: Sizes, tokens: float) -> float:
        kept = self._itemsize * sizes.kept / sizes.layers
        scores = (
            (4 if self._itemsize == 4 else 6) * sizes.score_heads * self._lengths.row_tokens
        )  # in fp32, and rounded
        copies = 2 * self._itemsize * sizes.width * self._lengths.prefix_copies
        return tokens * (kept + scores + copies)

    def _logits(self, sizes: Sizes, tokens: float) -> float:
        """A chunk of them in fp32, its softmax, and their gradients."""
        copies, chunk = (5, GPU_CHUNK_LOGITS) if self._gpu else (4, CHUNK_LOGITS)
        return 4 * copies * min(tokens * sizes.logits, chunk)

    def _sampling(self, model: Model) -> Iterator[Part]:
        sizes, lengths, itemsize = self._sampled, self._lengths, 4 if self._emulated else self._itemsize
        earlier = (
            self._itemsize
            * self._shard_size(model.sizes.on_a_rank(self._mesh))
            * (self._sampler.staleness + bool(self._sampler.staleness))
        )
        yield Part(model.role, "earlier weights, for checkpoints", earlier, AFTER_LOADING, on_host=True)
        if self._sampler.vllm or self._sampler.remote:
            sent = self._itemsize * max(min(sizes.total, FILE_BYTES / 4), sizes.rest, sizes.layer)
            yield Part(model.role, "layers on their way to the sampler", sent, SAMPLING)
            if not self._sampler.remote:
                when = SAMPLING if self._gpu else AFTER_LOADING  # vLLM sleeps on a GPU only
                yield Part(model.role, "vLLM's weights", self._itemsize * sizes.total / self._sampler.shards, when)
                yield Part(model.role, "key-value cache", self.cache_bytes_per_token * self.cache_tokens, when)
                yield Part(model.role, "vLLM's activations and graphs", self._gpu * _VLLM_BYTES, SAMPLING, rough=True)
            return
        gathered = sizes.total if self._engine.splits_lora_base else sizes.trained if self._engine.splits_weights else 0
        copied = sizes.trained + sizes.frozen if self._emulated else gathered
        yield Part(
            model.role,
            f"{'a whole' if self._mesh.tensor == 1 else 'its part of a'} copy to sample from",
            itemsize * copied,
            SAMPLING,
        )
        if itemsize * sizes.total <= self._most_prepacked:
            yield Part(model.role, "prepacked weights", itemsize * (sizes.trained + sizes.frozen), SAMPLING)
        yield Part(model.role, "key-value cache", self.cache_bytes_per_token * self.cache_tokens, SAMPLING)
        prefill = self._layer_activations(sizes, min(self._tokens, max(lengths.row_tokens, PREFILL_TOKENS)))
        logits = self._logits(sizes, min(self._tokens, BUCKETS[-1]))
        yield Part(model.role, "activations", prefill + logits, SAMPLING, rough=True)

    def _saving(self, models: Sequence[Model]) -> Iterator[Part]:
        """The export. A checkpoint needs less: it takes more than a small buffer only from what is free."""
        role, sizes = models[0].role, models[0].sizes
        gathered = min(4 * sizes.total, max(FILE_BYTES, 4 * sizes.rest, 4 * sizes.layer))
        exported = gathered * (2 if sizes.trained < sizes.total / 2 else 1)  # merging LoRA makes a copy
        yield Part(role, "a file of the export, on rank 0", exported, SAVING, on_host=True, once=True)
        yield Part(role, "a whole weight", 4 * sizes.largest, SAVING)
