"""Planning a run's memory before it loads anything: `--dry_run`, the check before a real run, and what would fit."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations, product, starmap
from pathlib import Path
from typing import Any

import torch

from coach.algorithms import Algorithm
from coach.config.model import TuningConfig
from coach.config.rollouts import SamplingConfig
from coach.config.strategy import Mesh, offloaded_parts
from coach.data import Group, Prompt, Rows
from coach.errors import CoachError
from coach.jobs.disk import DiskEstimate
from coach.jobs.models import plan_models
from coach.jobs.settings import TrainCommand
from coach.models import adapter, families, loading, quantize
from coach.models.sizes import Sizes, sizes_of
from coach.rewards.models import is_classifier
from coach.sampling import check_sampler_settings
from coach.strategies import Strategy, make_strategy
from coach.strategies.base import lora_warnings, offload_warnings
from coach.strategies.world import World, is_divided, launched_ranks, samples_only
from coach.trainers import choosing
from coach.trainers.estimate import ERROR, MemoryEstimate
from coach.trainers.memory import GIB, SAMPLING, Lengths, Machine, Model, Sampling, Workload, measured_rows
from coach.trainers.migration import is_from_first_release, stored_record

_LARGEST_AXIS = 16


@dataclass(frozen=True)
class RunPlan:
    """A run as its settings describe it, before any model is loaded."""

    algorithm: Algorithm[Any]
    settings: Any
    samples: bool
    """Whether the actor writes responses."""
    reward_models: Sequence[str]
    lengths: Lengths
    sizes: dict[str, Sizes] = field(default_factory=dict)
    """Those of the models that were measured so far. Variants of a plan share them."""

    @classmethod
    def of(
        cls,
        algorithm: Algorithm[Any],
        settings: Any,
        ranks: int,
        data: Mapping[str, Rows[Any] | None],
        reward_models: Sequence[str] = (),
    ) -> "RunPlan":
        """Without `data`, the run plays episodes."""
        config, rows = loading.load_config(settings.pretrain), data.get("data")
        if not settings.from_scratch:
            quantize.check_quantization(settings.pretrain, config, {})
        if rows:
            _check_ids(rows, settings.pretrain, config.get_text_config().vocab_size)
        # A pipeline plays as many episodes at once as it may, whatever the size of its training batches.
        tasks = ranks * settings.parallel_episodes // settings.num_samples + 1 if hasattr(settings, "rounds") else None
        limit, eval_rows = families.position_limit(config), len(data.get("eval_data") or ())
        lengths = Lengths.of(settings, rows, eval_rows, limit, tasks, families.packs(config))
        return cls(algorithm, settings, rows is None or isinstance(rows[0], Prompt), reward_models, lengths)

    def estimate(
        self, machine: Machine, record: Mapping[str, Any] | None = None, strategy: Strategy | None = None
    ) -> "RunEstimate":
        """Under the fastest choices that fit, or those in the `record` of a run to resume. A `strategy` is kept."""
        settings, fixed = self.settings, choosing.given(self.settings)
        if strategy:
            fixed["strategy"], placement = strategy.name, (strategy.precision, strategy.offloaded)
        else:
            placement = settings.precision, settings.offload_parts or settings.offload
            if record and is_from_first_release(record["identity"]):
                fixed["strategy"] = settings.strategy_name(machine.ranks)
        mesh = strategy.world.mesh if strategy else settings.mesh
        workload = Workload(self._models(), self.samples, self.lengths, *placement, Sampling.of(settings), mesh)
        mesh.data(machine.ranks)
        for model in workload.models:
            if model.trains or model.gives_logits:
                model.sizes.limits.check(mesh if model.trains else Mesh(mesh.context), model.role)
        choices = choosing.choose(workload, machine, fixed, (record or {}).get("chosen")).choices
        return RunEstimate(workload, machine, choices, self)

    def _models(self) -> list[Model]:
        models: list[Model] = []
        for spec in plan_models(self.algorithm, self.settings, self.reward_models):
            if not (spec.copies_actor and models[0].sizes.holds_reference):
                sizes = self._sizes(spec.source, spec.options, spec.kind == "actor")
                checkpoints = getattr(self.settings, f"{spec.role}_gradient_checkpointing", None)
                gives_logits = getattr(self.algorithm.models[spec.role], "same_vocabulary", False)
                trains, random = spec.optimizer is not None, bool(spec.options.get("from_scratch"))
                models.append(Model(spec.role, sizes, trains, checkpoints, random, gives_logits=gives_logits))
        for number, name in enumerate(self.reward_models):
            role = f"reward {number}" if number else "reward"
            models.append(Model(role, self._sizes(name, {}, False), whole=is_classifier(name)))
        return models

    def _sizes(self, name: str, options: Mapping[str, Any], actor: bool) -> Sizes:
        tuning = TuningConfig(**{key: options[key] for key in TuningConfig.__dataclass_fields__ if key in options})
        if (key := repr((name, tuning, actor))) not in self.sizes:
            self.sizes[key] = sizes_of(name, tuning, actor=actor)
        return self.sizes[key]


@dataclass(frozen=True)
class RunEstimate(MemoryEstimate):
    """An estimate with the plan that it is for, from which others can be made under other settings."""

    plan: RunPlan


def start_ranks(settings: Any) -> Strategy:
    """The strategy. A dry run plans for other ranks, so it builds one without offloading or a mesh, as samplers do."""
    samplers = getattr(settings, "sampler_ranks", 0)
    if launched_ranks() > 1 or is_divided() or (samplers and not settings.dry_run):
        World.join(settings.timeout, samplers)
    plain = {"offload": False, "offload_parts": [], **Mesh().settings()}
    return make_strategy(replace(settings, **plain) if settings.dry_run or samples_only() else settings)


def chosen_strategy(first: Strategy, estimate: RunEstimate) -> Strategy:
    """The strategy for a real run. The ranks met under the `first`, since choosing one takes them all."""
    if (settings := estimate.plan.settings).dry_run or first.name == estimate.choices.strategy:
        return first
    with torch.random.fork_rng(devices=[]):  # a strategy seeds the generator, from which new weights are drawn
        return make_strategy(replace(settings, strategy=estimate.choices.strategy))


def plan_memory(
    algorithm: Algorithm[Any],
    settings: Any,
    world: World,
    data: Mapping[str, Rows[Any] | None],
    reward_models: Sequence[str] = (),
) -> tuple[RunEstimate, list[str]]:
    """The estimate with its choices, which all ranks share, and on rank 0 a dry run's report.

    In a real run, refuse what cannot fit, and warn of what may not. Without `data`, the run plays episodes.
    """
    samplers, record = getattr(settings, "sampler_ranks", 0), world.once(lambda: stored_record(settings))
    if (ranks := settings.dry_run_ranks - samplers if settings.dry_run_ranks else world.size) < 1:
        raise CoachError(f"sampler_ranks {samplers} leaves none of the {settings.dry_run_ranks} ranks to learn")
    if isinstance(settings, SamplingConfig):
        check_sampler_settings(settings, samplers or ranks)
    is_here = ranks == world.size and not settings.dry_run_gpu_gib
    machine = Machine.of(world) if is_here else Machine.find(ranks, settings.dry_run_gpu_gib)
    estimate = RunPlan.of(algorithm, settings, ranks, data, reward_models).estimate(machine, record)
    estimate = replace(estimate, choices=world.all_gather(estimate.choices)[0])
    if "frozen" in settings.offload_parts and all(model.trains for model in estimate.workload.models):
        raise CoachError(
            "offload_parts names frozen, but this run has no reference or reward model. To offload the base weights "
            "under LoRA, name parameters instead, with the strategy fsdp"
        )
    if settings.dry_run:
        return estimate, [] if world.rank else list(_report(estimate, data, (record or {}).get("chosen")))
    if settings.check_memory and cannot_fit(estimate):
        more = "--dry_run shows the parts, and `--check_memory false` starts the run all the same"
        raise CoachError(f"{verdict(estimate)}\n{more}")
    world.warn(*[verdict(estimate)] if settings.check_memory and not estimate.fits else [])
    return estimate, []


def _check_ids(rows: Rows[Any], pretrain: str, vocab: int) -> None:
    parts = (
        [row.prefix, *(c.ids for c in row.continuations)] if isinstance(row, Group) else [row.ids]
        for row in measured_rows(rows)
    )
    if (highest := max(max(ids) for row in parts for ids in row)) >= vocab:
        raise CoachError(
            f"a row has the id {highest}, but {pretrain} knows the ids 0 to {vocab - 1}: use its own "
            "tokenizer, or resize its embeddings for the added tokens"
        )


def _report(
    estimate: RunEstimate, data: Mapping[str, Rows[Any] | None], stored: choosing.Values | None
) -> Iterator[str]:
    settings, rows = estimate.plan.settings, data.get("data")
    yield from (f"{name}: {rows.report}" for name, rows in data.items() if rows)
    yield from choosing.announcement(choosing.chosen(estimate, settings), stored)
    yield from (str(estimate), "", *_notes(estimate), verdict(estimate))
    evaluates = rows is None or bool(data.get("eval_data"))
    yield str(DiskEstimate.of(settings, estimate.workload.models, len(rows) if rows else None, evaluates))


def _notes(estimate: RunEstimate) -> list[str]:
    settings, machine, actor = estimate.plan.settings, estimate.machine, estimate.workload.models[0]
    strategy, device = estimate.choices.strategy, "cuda" if machine.gpu_bytes else "cpu"
    notes = offload_warnings(strategy, settings.offload_parts or settings.offload, device)
    if settings.lora_rank or adapter.is_adapter(settings.pretrain):
        notes += lora_warnings(
            strategy, machine.ranks, "parameters" in offloaded_parts(strategy, estimate.workload.offload)
        )
    if (sampling := estimate.workload.sampling).ranks:
        held = f"{_sampler_rank_bytes(estimate) / GIB:.1f} GiB"
        notes.append(f"each sampler rank holds {held} of weights, and a cache in half of the rest")
    elif estimate.workload.samples and sampling.shards == estimate.workload.mesh.tensor == 1 and not sampling.remote:
        notes.append("to sample, each rank needs the whole actor in the working precision and its cache on its device")
    if machine.gpu_bytes:
        notes.append("the figures for a GPU are calculated, and have not been compared with a run on one")
    folder = Path(settings.pretrain)
    if folder.is_dir() and not actor.random and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        notes.append(f"{folder} has no weights, so a real run needs --from_scratch")
    return [f"Note: {note}." for note in notes]


def _sampler_rank_bytes(estimate: RunEstimate) -> float:
    """A frozen actor, and beside it vLLM's copy."""
    workload, precision = (
        estimate.workload,
        estimate.machine.precision(estimate.workload.precision, estimate.choices.strategy),
    )
    copies = (1 + workload.sampling.vllm) / workload.sampling.shards
    return copies * (4 if precision == "fp32" else 2) * workload.models[0].sizes.total


def cannot_fit(estimate: MemoryEstimate) -> bool:
    """Whether the run would not fit even if the estimate were too high by all of its error."""
    return estimate.load() * (1 - ERROR) > 1


def verdict(estimate: RunEstimate) -> str:
    """How the estimate compares with the memory that there is. For a run that does not fit, what would."""
    outcome = "cannot fit" if cannot_fit(estimate) else "may not fit" if estimate.excess() else "fits"
    needs = [f"{need / GIB:.1f} of {there / GIB:.1f} GiB on {name}" for name, need, there in estimate.demands()]
    lines = [f"This run {outcome}: it needs about {', and '.join(needs) or 'what the table says'}."]
    if not estimate.fits:
        remedies = list(_remedies(estimate))
        lines += ["It would fit with any one of:", *remedies] if remedies else ["No setting makes it fit here."]
        if (sampling := _sampling_bytes(estimate)) > min(there for _, _, there in estimate.demands()):
            lines.append(f"Sampling needs {sampling / GIB:.1f} GiB on each device, which only tensor_parallel splits.")
    return "\n".join(lines)


def _sampling_bytes(estimate: MemoryEstimate) -> float:
    return sum(part.bytes for part in estimate.parts if part.when == SAMPLING)


def _remedies(estimate: RunEstimate) -> Iterator[str]:
    """The fewest changes that keep what is learned, without and with a mesh. Then LoRA, QLoRA, and more GPUs."""
    plan, machine, choices = estimate.plan, estimate.machine, estimate.choices
    settings, row_tokens = plan.settings, plan.lengths.row_tokens
    leaner = {
        "gradient_checkpointing": True,
        "micro_batch_tokens": min(choices.micro_batch_tokens, max(row_tokens, 1024)),
        **({"cache_tokens": min(choices.cache_tokens, max(row_tokens, 8192))} if plan.samples else {}),
        "strategy": "fsdp",
    }
    # What is automatic has been tried already. On one GPU, only FSDP can offload the weights.
    tried = set(choosing.automatic(settings)) - ({"strategy"} if machine.ranks == 1 else set())
    free = {name: value for name, value in leaner.items() if name not in tried}
    free |= {"precision": "bf16"} if machine.precision(settings.precision, choices.strategy) == "fp32" else {}
    offload = {"offload": True} if machine.gpu_bytes and not settings.offload_parts else {}
    lora = {"lora_rank": settings.lora_rank or 16}
    qlora = lora | {
        "quantize": "nf4",
        "strategy": settings.strategy if settings.strategy in ("auto", "naive") else "ddp",
    }

    def first(where: Machine, fixed: dict[str, Any], optional: dict[str, Any]) -> str | None:
        for changes in _changes(settings, fixed, optional):
            with suppress(CoachError):  # settings that do not go together
                if (other := replace(plan, settings=replace(settings, **changes)).estimate(where)).fits:
                    gpus = [] if where is machine else [f"{where.ranks} GPUs"]
                    return f"  {' '.join(gpus + _flags(changes))}   ({_for_each_rank(other)})"
        return None

    def simplest(where: Machine, meshes: Sequence[dict[str, Any]]) -> str | None:
        return next(filter(None, (first(where, mesh, free) for mesh in meshes)), None)

    split = simplest(machine, _meshes(machine.ranks, settings))
    found = [first(machine, {}, free | offload), split, *(first(machine, own, free | offload) for own in (lora, qlora))]
    larger = (replace(machine, ranks=machine.ranks * 2**power) for power in range(1, 8) if machine.gpu_bytes)
    with_more = (simplest(where, [{}] if split else [{}, *_meshes(where.ranks, settings)]) for where in larger)
    found.append(next(filter(None, with_more), None))
    yield from dict.fromkeys(filter(None, found))


def _meshes(ranks: int, settings: TrainCommand) -> list[dict[str, Any]]:
    """Simplest first: the fewest axes, the fewest ranks to a micro-batch, and context before tensor before pipeline."""
    sizes = [size for size in range(1, min(ranks, _LARGEST_AXIS) + 1) if not ranks % size]
    meshes = [
        mesh for mesh in starmap(Mesh, product(sizes, repeat=3)) if not ranks % mesh.size and mesh != settings.mesh
    ]
    meshes.sort(key=lambda mesh: (sum(size > 1 for size in mesh), mesh.size, mesh.pipeline, mesh.tensor))
    return [mesh.settings() | ({"strategy": "fsdp"} if settings.strategy != "auto" else {}) for mesh in meshes]


def _for_each_rank(estimate: MemoryEstimate) -> str:
    host = f", and {estimate.host_bytes / GIB:.1f} on the host" if estimate.host_bytes else ""
    return f"{estimate.device_bytes / GIB:.1f} GiB for each rank{host}"


def _changes(settings: TrainCommand, fixed: dict[str, Any], free: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The changes `fixed` with ever more of those in `free`."""
    names = [name for name, value in free.items() if value != getattr(settings, name) and name not in fixed]
    needed = {name: value for name, value in fixed.items() if value != getattr(settings, name)}
    for count in range(len(names) + 1):
        yield from (needed | {name: free[name] for name in chosen} for chosen in combinations(names, count))


def _flags(changes: dict[str, Any]) -> list[str]:
    return [f"--{name}" if value is True else f"--{name} {value}" for name, value in changes.items()]
