"""Choosing the settings that were left automatic: the fastest that fit, or on a resume those that the run had."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, replace
from itertools import product
from typing import Any

from coach.config.base import Config
from coach.sampling.actor_sampler import CPU_CACHE_TOKENS
from coach.trainers.estimate import MemoryEstimate
from coach.trainers.memory import SAMPLING, Choices, Machine, MemoryFormulas, Workload

COMPILE_FROM_FLOPS = {"cuda": 2e17, "cpu": math.inf}
"""The training that a rank must have before it, for compiling to pay: about ten minutes of an H100."""

_CACHE_STEP = 1024
_USEFUL_ROWS = 16
"""A cache is useful if it holds so many of the longest rows, and no less than a CPU's."""
_SAME_EXCESS = 0.02

# Fastest first: whether to checkpoint activations, and the sizes of micro-batch. Within a line replicas come before
# FSDP. A GPU is faster on large micro-batches with checkpointing than on very small ones without.
_ON_GPU = [(False, (16384, 8192, 4096)), (False, (2048,)), (True, (16384, 8192, 4096)), (True, (2048, 1024, 512))]
_ON_CPU = [(False, (4096, 2048, 1024, 512)), (True, (4096, 2048, 1024, 512))]

Values = Mapping[str, Any]
"""Some of the fields of `Choices`."""


def automatic(settings: Config) -> list[str]:
    """The names of those `settings` that are left to be chosen."""
    return [field.name for field in fields(Choices) if getattr(settings, field.name, ...) in (None, "auto")]


def given(settings: Config) -> dict[str, Any]:
    """The values of those that are not."""
    names = [field.name for field in fields(Choices) if hasattr(settings, field.name)]
    return {name: getattr(settings, name) for name in names if name not in automatic(settings)}


def choose(workload: Workload, machine: Machine, fixed: Values, stored: Values | None = None) -> MemoryEstimate:
    """The estimate under the `fixed` values, and for the others the fastest that fit.

    `stored` is the entry `chosen` in run.json of the run that is resumed. It holds while it fits, on as many ranks of
    the same kind, since other values would round differently.
    """
    fixed = {"strategy": "fsdp", **fixed} if workload.mesh.splits_model else fixed
    if not (stored and layout_of(machine).items() <= stored.items()):
        return _fastest(workload, machine, fixed)
    earlier = {field.name: stored[field.name] for field in fields(Choices) if field.name in stored}
    if (kept := _fastest(workload, machine, {**earlier, **fixed})).fits:
        return kept
    return fresh if (fresh := _fastest(workload, machine, fixed)).excess() < kept.excess() - _SAME_EXCESS else kept


def chosen(estimate: MemoryEstimate, settings: Config) -> dict[str, Any]:
    """The values that were chosen for `settings`."""
    names = [name for name in automatic(settings) if name != "cache_tokens" or estimate.workload.samples]
    return {name: getattr(estimate.choices, name) for name in names}


def compiling_pays(estimate: MemoryEstimate, steps: int, stored: Values | None) -> bool:
    """Whether a run of so many `steps` is long enough. A resumed one keeps its choice, as it does the others."""
    workload, layout = estimate.workload, layout_of(estimate.machine)
    if stored and layout.items() <= stored.items():
        return bool(stored.get("compile"))
    tokens = workload.lengths.update_tokens or estimate.choices.micro_batch_tokens * layout["ranks"]
    weights = sum(model.sizes.total for model in workload.models if model.trains)
    return 6 * weights * steps * tokens / layout["ranks"] >= COMPILE_FROM_FLOPS[layout["device"]]


def announcement(values: Values, stored: Values | None) -> Iterator[str]:
    """The line that says what was chosen, as flags, and what the run had if that was something else."""

    def flags(values: Values) -> str:
        return " ".join(f"--{name} {str(value).lower()}" for name, value in values.items())

    if values:
        before = {name: stored[name] for name in values if stored and stored.get(name, values[name]) != values[name]}
        change = f", in place of {flags(before)}, which changes rounding" if before else ""
        yield f"Chosen for speed and memory: {flags(values)}{change}"


def layout_of(machine: Machine) -> dict[str, Any]:
    """What run.json stores beside the choices, since they hold only there."""
    return {"ranks": machine.ranks, "device": "cpu" if machine.gpu_bytes is None else "cuda"}


def _fastest(workload: Workload, machine: Machine, fixed: Values) -> MemoryEstimate:
    """If nothing fits safely, the fastest of those that come about as close as any."""
    lengths, tried = workload.lengths, []
    worst = replace(workload, lengths=replace(lengths, update_tokens=lengths.largest_update or lengths.update_tokens))
    for choices in _options(worst, machine, fixed):
        tried.append((MemoryEstimate(worst, machine, choices).excess(), choices))
        if not tried[-1][0]:
            break
    least = min(excess for excess, _ in tried)
    best = next(choices for excess, choices in tried if excess <= least + _SAME_EXCESS * bool(least))
    if "cache_tokens" not in fixed and workload.samples:
        best = replace(best, cache_tokens=_largest_cache(worst, machine, best))
    return MemoryEstimate(workload, machine, best)


def _options(workload: Workload, machine: Machine, fixed: Values) -> Iterator[Choices]:
    """Fastest first, each with the smallest cache. The cache is freed before learning, so it is sized afterwards."""
    strategies = [fixed["strategy"]] if "strategy" in fixed else _strategies(workload, machine, fixed)
    for checkpointing, sizes in _ON_CPU if machine.gpu_bytes is None else _ON_GPU:
        for strategy, tokens in product(strategies, sizes):
            yield replace(Choices(strategy, checkpointing, tokens, _CACHE_STEP), **fixed)


def _strategies(workload: Workload, machine: Machine, fixed: Values) -> list[str]:
    """Only torch's own, which work in every precision. Replicas come first unless they leave too small a cache."""
    if machine.ranks == 1:
        return ["naive"]
    if any(model.sizes.quantized for model in workload.models):
        return ["ddp"]
    if workload.samples and "cache_tokens" not in fixed:
        useful = max(CPU_CACHE_TOKENS, _USEFUL_ROWS * workload.lengths.row_tokens)
        whole, split = (
            _largest_cache(workload, machine, replace(Choices(name, False, 4096, _CACHE_STEP), **fixed))
            for name in ("ddp", "fsdp")
        )
        if whole < min(useful, split):
            return ["fsdp", "ddp"]
    return ["ddp", "fsdp"]


def _largest_cache(workload: Workload, machine: Machine, choices: Choices) -> int:
    """What fits beside the gathered weights, and no more than a batch can use."""
    formulas, most = MemoryFormulas(workload, machine, choices), math.inf
    spare = MemoryEstimate(workload, machine, choices).spare_bytes(SAMPLING)
    if spare is not None and formulas.cache_bytes_per_token:
        most = _CACHE_STEP * max(1, (formulas.cache_tokens + spare / formulas.cache_bytes_per_token) // _CACHE_STEP)
    if usable := workload.cache_tokens(machine.ranks):
        most = min(most, _CACHE_STEP * math.ceil(usable / _CACHE_STEP))
    paged_on_gpu = machine.gpu_bytes is not None and workload.models[0].sizes.packs
    return int(most if paged_on_gpu and most < math.inf else min(most, CPU_CACHE_TOKENS))
