"""The messages that a run prints at its start and at its end."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean, variance
from typing import Any

from coach.callbacks.base import TrainerView
from coach.config.base import PRIVATE
from coach.data import Rows
from coach.runs import files
from coach.runs.command import resume_command
from coach.runs.folder import RunFolder
from coach.runs.settings import shown
from coach.strategies.prepared import unwrap
from coach.trainers.identity import format_changes
from coach.trainers.starting import Position, StartPlan, StoredRun

_MIN_STEPS = 5
"""How many of a run's first and last steps are needed to compare their training metrics."""


def opening(
    trainer: TrainerView, data: Mapping[str, Rows[Any]], previous: StoredRun, start: StartPlan
) -> Iterator[str]:
    """The models that train, the data, the run's length and strategy, and any checkpoint that it starts from."""
    for role, optimizer in trainer.optimizers.items():
        model, engine = unwrap(trainer.models[role]).model, optimizer.engine
        trained = sum(engine.shapes[name].numel() for name in engine.trained)
        name = shown("pretrain", model.name_or_path).replace(PRIVATE, "") or type(model).__name__
        yield f"{role}: {name}, with {trained:,} parameters to train"
    for name, rows in data.items():
        yield f"{name}: {rows.report}"
    strategy, output = trainer.strategy, trainer.config.output
    steps = "1 step" if trainer.total_steps == 1 else f"{trainer.total_steps:,} steps"
    where = f"on {strategy.world_size} x {strategy.device.type}" + (f", into {output}" if output else "")
    mesh = strategy.world.mesh.flags()
    yield f"{steps} under {strategy.name}{mesh and f' with {mesh}'}, in {strategy.precision}, {where}"
    if previous.source:
        yield f"Resuming from {previous.source if previous.resumes else f'step {trainer.step} of resume_from'}"
    if start.accepted:
        yield f"Going on with changes in {format_changes(start.accepted)}"
    if "data" in start.accepted and start.position and start.position.draws.get("data"):
        yield f"It keeps its place in the data, row {start.position.draws['data']:,}. A fork would start a new pass"
    yield from resume_hint(output, "If it ends early, to go on")  # a kill leaves no time to say so


def resume_hint(output: str | None, lead: str = "To go on") -> Iterator[str]:
    """The command that resumes the run in `output`. A pipeline says that for its stages."""
    if output and RunFolder(output).outermost() == Path(output):
        yield f"{lead}: {resume_command(output) or f'run it again with the output {output}'}"


def closing(step: int, model_step: int, written: Sequence[Path], *, complete: bool) -> Iterator[str]:
    """How the run ended, and what it left."""
    kept = "" if model_step == step else f", with the best model, that of step {model_step}"
    yield f"{'Finished' if complete else 'Stopped'} at step {step}{kept}. Wrote:"
    yield from (f"  {path}" for path in written)


def after_error(step: int, saved: int | None, output: str | None, why_not: str) -> Iterator[str]:
    """What an error in the step after `step` has left. `why_not` is the reason, if the latest steps are not saved."""
    if output:
        lost = f", since {why_not}" if why_not and (saved or 0) < step else ""
        left = "It has no checkpoint" if saved is None else f"Its latest checkpoint is that of step {saved}"
        yield f"The run ends on an error after step {step}. {left}{lost}."
        yield from resume_hint(output, "To go on (after a change to code, data or settings, add --accept_changes)")


def no_update(role: str, position: Position, precision: str, online: bool) -> str:
    """The error of a run whose steps have left the model as it was."""
    problem = f"the run made no update to the {role} in {position.step} step{'s' * (position.step != 1)}"
    if position.updates.get("skipped"):
        return f"{problem}, since the gradients were not finite. {not_finite_advice(precision)}"
    if not online:
        return f"{problem}, since no step had a gradient: check that the loss depends on the model's outputs"
    return (
        f"{problem}, since no step had a gradient: the rewards were equal within every group, or all samples were left "
        "out. Check that the reward tells responses apart and that they are not all cut off, and give a new output"
    )


def not_finite_advice(precision: str) -> str:
    """What to do about gradients that are not finite."""
    if precision == "fp16":
        return "fp16 overflows above 65,504: go on with precision bf16 or fp32"
    return "Check the rewards and the weights, or fork from an earlier checkpoint with a lower lr"


def regression(position: Position, model_step: int, output: str | None) -> Iterator[str]:
    """That the run ended worse than it began: by its evaluations, and without any by its steps."""
    first, last, best = position.first, position.last, position.best
    if first and last and not last["score"] >= first["score"]:
        name, sign = ("reward", 1) if first["is_reward"] else ("loss", -1)
        advice = "No evaluation beat the model that it started from"
        if model_step != position.step:
            advice = f"Its model is that of step {model_step}"
        elif best.get("score", -math.inf) > first["score"]:
            export = f": coach export --best --pretrain {output} --output NEW" if output else ""
            advice = f"It was at its best at step {best['step']}{export}"
        yield (
            f"the run ended worse than it began: its evaluation {name} went from {sign * first['score']:.4g} to "
            f"{sign * last['score']:.4g}. {advice}"
        )
    elif not first and output:
        yield from _training_regression(list(files.read_rows(Path(output, files.METRICS))))


def _training_regression(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Batches differ, so only a change of three standard errors counts."""
    name, sign = ("reward", 1) if any("reward" in row for row in rows) else ("loss", -1)
    values = [row[name] for row in rows if row.get(name) is not None]
    if len(values) >= 2 * (count := max(_MIN_STEPS, len(values) // 10)):
        before, after = values[:count], values[-count:]
        if sign * (fmean(before) - fmean(after)) > 3 * math.sqrt((variance(before) + variance(after)) / count):
            yield (
                f"the run ended worse than it began: its {name} went from {fmean(before):.4g} in the first {count} "
                f"steps to {fmean(after):.4g} in the last. A lower lr may help"
            )
