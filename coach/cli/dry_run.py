"""Whether a training command fits in memory: `--dry_run`, and the check at the start of a real run."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from coach.cli.terminal import show
from coach.config.commands.training import AgentCommand, OnlineCommand, TrainCommand
from coach.data import Group, Rows
from coach.errors import CoachError
from coach.memory.advice import cannot_fit, verdict
from coach.memory.estimate import Estimator, MemoryEstimate
from coach.memory.job import Job, Machine
from coach.memory.parts import Model
from coach.models import adapter, families, loading, tensors
from coach.rewards.loading import model_rewards
from coach.strategies import Strategy, limits, make_strategy
from coach.strategies.world import World

_ROWS_MEASURED = 1000


def start_ranks(settings: TrainCommand | AgentCommand) -> Strategy:
    """The strategy. A dry run builds it without offloading, whose warnings would be about this machine only."""
    return make_strategy(replace(settings, offload=False, offload_parts=[]) if settings.dry_run else settings)


def check_memory(
    trainer: str,
    settings: TrainCommand | AgentCommand,
    world: World,
    data: Rows[Any] | None = None,
    eval_data: Rows[Any] | None = None,
) -> None:
    """Print a dry run's findings. In a real run, refuse what cannot fit, and warn of what may not."""
    if not (settings.dry_run or settings.check_memory):
        return
    tokens = _tokens(settings, data)
    reward_models = model_rewards(settings) if isinstance(settings, OnlineCommand) else []
    job, estimator = settings.part(Job, trainer=trainer, reward_models=reward_models, **tokens), Estimator()
    models = estimator.models(job)
    if "frozen" in job.offload_parts and all(model.trains for model in models):
        raise CoachError(
            "offload_parts names frozen, but this run has no reference or reward model. To offload the base weights "
            "under LoRA, name parameters instead, with the strategy fsdp"
        )
    estimate = estimator(job, Machine.find(settings.dry_run_ranks or world.size, settings.dry_run_gpu_gib))
    if settings.dry_run:
        if world.rank == 0:
            reports = [f"{name}: {rows.report}" for name, rows in (("data", data), ("eval_data", eval_data)) if rows]
            show([*reports, str(estimate), "", *_notes(estimate, models), verdict(estimate, estimator)])
    elif not estimate.fits:
        if cannot_fit(estimate):
            more = "--dry_run shows the parts, and `--check_memory false` starts the run all the same"
            raise CoachError(f"{verdict(estimate, estimator)}\n{more}")
        world.warn(verdict(estimate, estimator))


def _tokens(settings: TrainCommand | AgentCommand, data: Rows[Any] | None) -> dict[str, float]:
    """The lengths in the job, from rows spread over the data. Responses are taken to run to their limit."""
    config = loading.load_config(settings.pretrain)
    if not settings.from_scratch:
        tensors.check_quantization(settings.pretrain, config, {})
    limit, vocab = settings.max_length or families.position_limit(config), config.get_text_config().vocab_size
    if data is None:  # episodes, of which only max_length says how long they get
        return {"row_tokens": settings.max_length or min(limit or 1, settings.micro_batch_tokens)}
    measured = data[:: max(1, len(data) // _ROWS_MEASURED)]
    rows = [_ids(row) for row in measured]
    if (highest := max(map(max, rows))) >= vocab:
        raise CoachError(
            f"a row has the id {highest}, but {settings.pretrain} knows the ids 0 to {vocab - 1}: use its own "
            "tokenizer, or resize its embeddings for the added tokens"
        )
    lengths = [len(ids) for ids in rows]
    if not isinstance(settings, OnlineCommand):
        copied = sum(len(row.prefix) * len(row.continuations) for row in measured if len(row.continuations) > 1)
        sizes = {"row_tokens": max(lengths), "update_tokens": round(settings.batch_size * fmean(lengths))}
        return sizes | {"prefix_copies": families.packs(config) * copied / sum(lengths)}
    prompt, shared = fmean(lengths), settings.num_samples > 1 and families.packs(config)
    lengths = [length + settings.room_after(length, limit) for length in lengths]
    responses = settings.batch_size * settings.num_samples
    return {
        "row_tokens": max(lengths),
        "update_tokens": round(min(responses, settings.mini_batch_size) * fmean(lengths)),
        "sampled_tokens": round(responses * fmean(lengths)),
        "prefix_copies": shared * prompt / (prompt / settings.num_samples + fmean(lengths) - prompt),
    }


def _ids(row: Any) -> tuple[int, ...]:
    return sum((own.ids for own in row.continuations), row.prefix) if isinstance(row, Group) else row.ids


def _notes(estimate: MemoryEstimate, models: list[Model]) -> list[str]:
    job, machine = estimate.job, estimate.machine
    strategy = job.strategy_name(machine.ranks)
    notes = limits.of_offload(strategy, job.offload_parts or job.offload, "cuda" if machine.gpu_bytes else "cpu")
    adapted = job.lora_rank or adapter.is_adapter(job.pretrain)
    if strategy == "colossalai_gemini" and adapted and (machine.ranks > 1 or "parameters" in job.offloaded(2)):
        notes.append(limits.LORA_BASE)
    if job.samples:
        notes.append("to sample, each rank needs the whole actor in the working precision and its cache on its device")
    if machine.gpu_bytes:
        notes.append("the figures for a GPU are calculated, and have not been compared with a run on one")
    folder = Path(job.pretrain)
    if folder.is_dir() and not models[0].random and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        notes.append(f"{folder} has no weights, so a real run needs --from_scratch")
    return [f"Note: {note}." for note in notes]
