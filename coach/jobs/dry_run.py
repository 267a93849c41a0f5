"""Whether a run fits in memory, and which settings would make it: `--dry_run`, and the check before a real run."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from statistics import fmean
from typing import Any

from coach.algorithms import Algorithm
from coach.config.model import TuningConfig
from coach.data import Group, Prompt, Rows
from coach.errors import CoachError
from coach.jobs.memory import (
    AFTER_LOADING,
    ALWAYS,
    GIB,
    LOADING,
    SAMPLING,
    Lengths,
    Machine,
    MemoryFormulas,
    Model,
    Part,
    Workload,
)
from coach.jobs.models import plan_models
from coach.jobs.settings import TrainCommand
from coach.models import adapter, families, loading, quantize
from coach.models.sizes import Sizes, sizes_of
from coach.rewards.models import is_classifier
from coach.strategies import Strategy, make_strategy
from coach.strategies.base import lora_warnings, offload_warnings
from coach.strategies.world import World

_ROWS_MEASURED = 1000

ERROR = 0.25
"""The share of an estimate that may not be needed after all."""


@dataclass(frozen=True)
class MemoryEstimate:
    """What each rank needs. Its text is a table by part."""

    workload: Workload
    machine: Machine
    models: list[Model]
    parts: list[Part]

    @property
    def device_bytes(self) -> int:
        """A rank's peak on the device that it computes on. On a CPU that is all its memory."""
        return self._peak(part for part in self.parts if not self._apart(part))[0]

    @property
    def host_bytes(self) -> int:
        """A rank's peak in the host's memory, beside a GPU. 0 without one."""
        return self._peak(filter(self._apart, self.parts))[0]

    @property
    def fits(self) -> bool:
        """Whether the estimate is within the memory that there is."""
        return self.load() <= 1

    def demands(self) -> list[tuple[str, float, float]]:
        """For each memory of known size: its name, the bytes needed in it, and those that it has."""
        machine, ranks = self.machine, self.machine.ranks_on_host
        hosted = [part for part in self.parts if part.on_host or machine.gpu_bytes is None]
        together = self._peak(part if part.once else replace(part, bytes=part.bytes * ranks) for part in hosted)[0]
        host = "the host" + (f", for its {ranks} ranks together" if ranks > 1 else "")
        both = [("each GPU", self.device_bytes, machine.gpu_bytes), (host, together, machine.host_bytes)]
        return [(name, needed, there) for name, needed, there in both if there is not None]

    def load(self) -> float:
        """The share that is needed of the fullest memory."""
        return max((needed / there for _, needed, there in self.demands()), default=0)

    def _apart(self, part: Part) -> bool:
        return part.on_host and self.machine.gpu_bytes is not None

    @staticmethod
    def _peak(parts: Iterable[Part]) -> tuple[int, str]:
        """The most that is held at one time, and that time."""
        sums = {ALWAYS: 0.0, AFTER_LOADING: 0.0, LOADING: 0.0}
        for part in parts:
            sums[part.when] = sums.get(part.when, 0) + part.bytes
        always, later = sums.pop(ALWAYS), sums[AFTER_LOADING]
        totals = {when: size + (0 if when in (LOADING, AFTER_LOADING) else later) for when, size in sums.items()}
        when = max(totals, key=totals.__getitem__)
        return round(always + totals[when]), when

    def __str__(self) -> str:
        settings, machine, gpu = self.workload.settings, self.machine, self.machine.gpu_bytes is not None
        where = f"{settings.strategy_name(machine.ranks)}, in {machine.precision(settings)}, on {machine.ranks} x "
        lines = [f"GiB for each rank under {where}{'GPU' if gpu else 'CPU'}", ""]

        def row(name: str, device: str, host: str, when: str) -> None:
            lines.append(f"{name:<44}{device:>8}{f'{host:>8}' if gpu else ''}   {when}".rstrip())

        row("part", "GPU" if gpu else "memory", "host", "when")
        for part in self.parts:
            size = f"{part.bytes / GIB:.2f}"
            cells = ("", size) if self._apart(part) else (size, "")
            row(f"{part.model}: {part.name}" if part.model else part.name, *cells, part.when)
        when = self._peak(part for part in self.parts if not self._apart(part))[1]
        row("peak", f"{self.device_bytes / GIB:.2f}", f"{self.host_bytes / GIB:.2f}", when)
        return "\n".join(lines)


def start_ranks(settings: Any) -> Strategy:
    """The strategy. A dry run builds it without offloading, whose warnings would be about this machine only."""
    return make_strategy(replace(settings, offload=False, offload_parts=[]) if settings.dry_run else settings)


def check_memory(
    algorithm: Algorithm[Any],
    settings: Any,
    world: World,
    data: Mapping[str, Rows[Any] | None],
    reward_models: Sequence[str] = (),
) -> list[str]:
    """On rank 0, a dry run's report. In a real run, refuse what cannot fit, and warn of what may not.

    Without `data`, the run plays episodes.
    """
    if not (settings.dry_run or settings.check_memory):
        return []
    samples = (rows := data.get("data")) is None or isinstance(rows[0], Prompt)
    workload = Workload(algorithm, settings, samples, reward_models, _lengths(settings, rows))
    estimate = estimate_of(workload, Machine.find(settings.dry_run_ranks or world.size, settings.dry_run_gpu_gib))
    if "frozen" in settings.offload_parts and all(model.trains for model in estimate.models):
        raise CoachError(
            "offload_parts names frozen, but this run has no reference or reward model. To offload the base weights "
            "under LoRA, name parameters instead, with the strategy fsdp"
        )
    if settings.dry_run:
        reports = [f"{name}: {rows.report}" for name, rows in data.items() if rows]
        return [] if world.rank else [*reports, str(estimate), "", *_notes(estimate), verdict(estimate)]
    if cannot_fit(estimate):
        more = "--dry_run shows the parts, and `--check_memory false` starts the run all the same"
        raise CoachError(f"{verdict(estimate)}\n{more}")
    world.warn(*[] if estimate.fits else [verdict(estimate)])
    return []


def estimate_of(workload: Workload, machine: Machine) -> MemoryEstimate:
    """For the models that a run would load."""

    def sizes(name: str, options: Mapping[str, Any], actor: bool) -> Sizes:
        tuning = TuningConfig(**{key: options[key] for key in TuningConfig.__dataclass_fields__ if key in options})
        if (key := repr((name, tuning, actor))) not in workload.sizes:
            workload.sizes[key] = sizes_of(name, tuning, actor=actor)
        return workload.sizes[key]

    models: list[Model] = []
    for spec in plan_models(workload.algorithm, workload.settings, workload.reward_models):
        if not (spec.copies_actor and models[0].sizes.holds_reference):
            measured, options = sizes(spec.source, spec.options, spec.kind == "actor"), spec.options
            checkpoints, random = bool(options.get("checkpoint")), bool(options.get("from_scratch"))
            gives_logits = getattr(workload.algorithm.models[spec.role], "same_vocabulary", False)
            models.append(
                Model(spec.role, measured, spec.optimizer is not None, checkpoints, random, False, gives_logits)
            )
    for number, name in enumerate(workload.reward_models):
        models.append(
            Model(f"reward {number}" if number else "reward", sizes(name, {}, False), whole=is_classifier(name))
        )
    return MemoryEstimate(workload, machine, models, MemoryFormulas(workload, machine).parts(models))


def _lengths(settings: Any, data: Rows[Any] | None) -> Lengths:
    """From rows spread over the data. Responses are taken to run to their limit."""
    config = loading.load_config(settings.pretrain)
    if not settings.from_scratch:
        quantize.check_quantization(settings.pretrain, config, {})
    limit, vocab = settings.max_length or families.position_limit(config), config.get_text_config().vocab_size
    if data is None:  # episodes, of which only max_length says how long they get
        return Lengths(settings.max_length or min(limit or 1, settings.micro_batch_tokens))
    measured = data[:: max(1, len(data) // _ROWS_MEASURED)]
    rows = [
        [row.prefix, *(c.ids for c in row.continuations)] if isinstance(row, Group) else [row.ids] for row in measured
    ]
    if (highest := max(max(ids) for row in rows for ids in row)) >= vocab:
        raise CoachError(
            f"a row has the id {highest}, but {settings.pretrain} knows the ids 0 to {vocab - 1}: use its own "
            "tokenizer, or resize its embeddings for the added tokens"
        )
    lengths, packs = [sum(map(len, row)) for row in rows], families.packs(config)
    if isinstance(measured[0], Group):
        copied = sum(len(row.prefix) * len(row.continuations) for row in measured if len(row.continuations) > 1)
        return Lengths(max(lengths), round(settings.batch_size * fmean(lengths)), None, packs * copied / sum(lengths))
    prompt, responses = fmean(lengths), settings.batch_size * settings.num_samples
    lengths = [length + settings.room_after(length, limit) for length in lengths]
    in_update, mean = min(responses, getattr(settings, "mini_batch_size", responses)), fmean(lengths)
    copies = prompt / (prompt / settings.num_samples + mean - prompt) if packs and settings.num_samples > 1 else 0
    return Lengths(max(lengths), round(in_update * mean), round(responses * mean), copies)


def _notes(estimate: MemoryEstimate) -> list[str]:
    settings, machine = estimate.workload.settings, estimate.machine
    strategy, device = settings.strategy_name(machine.ranks), "cuda" if machine.gpu_bytes else "cpu"
    notes = offload_warnings(strategy, settings.offload_parts or settings.offload, device)
    if settings.lora_rank or adapter.is_adapter(settings.pretrain):
        notes += lora_warnings(strategy, machine.ranks, "parameters" in settings.offloaded(2))
    if estimate.workload.samples:
        notes.append("to sample, each rank needs the whole actor in the working precision and its cache on its device")
    if machine.gpu_bytes:
        notes.append("the figures for a GPU are calculated, and have not been compared with a run on one")
    folder = Path(settings.pretrain)
    if folder.is_dir() and not estimate.models[0].random and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        notes.append(f"{folder} has no weights, so a real run needs --from_scratch")
    return [f"Note: {note}." for note in notes]


def cannot_fit(estimate: MemoryEstimate) -> bool:
    """Whether the run would not fit even if the estimate were too high by all of its error."""
    return estimate.load() * (1 - ERROR) > 1


def verdict(estimate: MemoryEstimate) -> str:
    """How the estimate compares with the memory that there is. For a run that does not fit, what would."""
    outcome = "cannot fit" if cannot_fit(estimate) else "may not fit" if estimate.load() > 1 - ERROR else "fits"
    needs = [f"{need / GIB:.1f} of {there / GIB:.1f} GiB on {name}" for name, need, there in estimate.demands()]
    lines = [f"This run {outcome}: it needs about {', and '.join(needs) or 'what the table says'}."]
    if not estimate.fits:
        remedies = list(_remedies(estimate))
        lines += ["It would fit with any one of:", *remedies] if remedies else ["No setting makes it fit here."]
        if (sampling := _sampling_bytes(estimate)) > min(there for _, _, there in estimate.demands()):
            lines.append(f"Sampling needs the whole actor and its cache on each device: {sampling / GIB:.1f} GiB.")
    return "\n".join(lines)


def _sampling_bytes(estimate: MemoryEstimate) -> float:
    return sum(part.bytes for part in estimate.parts if part.when == SAMPLING)


def _remedies(estimate: MemoryEstimate) -> Iterator[str]:
    """The fewest changes that keep what is learned, then those with LoRA, with QLoRA, and with more GPUs."""
    workload, machine, row_tokens = estimate.workload, estimate.machine, estimate.workload.lengths.row_tokens
    settings = workload.settings
    free = {
        "gradient_checkpointing": True,
        "micro_batch_tokens": min(settings.micro_batch_tokens, max(row_tokens, 1024)),
        **({"cache_tokens": min(settings.cache_tokens or 32768, max(row_tokens, 8192))} if workload.samples else {}),
        "precision": "bf16" if machine.precision(settings) == "fp32" else settings.precision,
        "strategy": "fsdp",
    }
    offload = {"offload": True} if machine.gpu_bytes and not settings.offload_parts else {}
    lora = {"lora_rank": settings.lora_rank or 16}
    qlora = lora | {
        "quantize": "nf4",
        "strategy": settings.strategy if settings.strategy in ("auto", "naive") else "ddp",
    }

    def first(where: Machine, fixed: dict[str, Any], optional: dict[str, Any]) -> str | None:
        for changes in _choices(settings, fixed, optional):
            with suppress(CoachError):  # settings that do not go together
                if (other := estimate_of(replace(workload, settings=replace(settings, **changes)), where)).fits:
                    gpus = [] if where is machine else [f"{where.ranks} GPUs"]
                    return f"  {' '.join(gpus + _flags(changes))}   ({_for_each_rank(other)})"
        return None

    found = [first(machine, fixed, free | offload) for fixed in ({}, lora, qlora)]
    larger = (replace(machine, ranks=machine.ranks * 2**power) for power in range(1, 8) if machine.gpu_bytes)
    found.append(next(filter(None, (first(where, {"strategy": "fsdp"}, free) for where in larger)), None))
    yield from dict.fromkeys(filter(None, found))


def _for_each_rank(estimate: MemoryEstimate) -> str:
    host = f", and {estimate.host_bytes / GIB:.1f} on the host" if estimate.host_bytes else ""
    return f"{estimate.device_bytes / GIB:.1f} GiB for each rank{host}"


def _choices(settings: TrainCommand, fixed: dict[str, Any], free: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The changes `fixed` with ever more of those in `free`."""
    names = [name for name, value in free.items() if value != getattr(settings, name) and name not in fixed]
    needed = {name: value for name, value in fixed.items() if value != getattr(settings, name)}
    for count in range(len(names) + 1):
        yield from (needed | {name: free[name] for name in chosen} for chosen in combinations(names, count))


def _flags(changes: dict[str, Any]) -> list[str]:
    return [f"--{name}" if value is True else f"--{name} {value}" for name, value in changes.items()]
