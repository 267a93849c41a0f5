"""A run of an earlier release whose data this one refuses. The error then gives a command that goes on with it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from coach.data.inputs import Source, refuse_pooled
from coach.errors import CoachError
from coach.jobs.settings import TrainCommand
from coach.runs.folder import RunFolder
from coach.strategies.world import World
from coach.trainers.migration import is_from_first_release, migration_command

S = TypeVar("S", bound=TrainCommand)


@contextmanager
def with_resume_advice(settings: S, world: World, read: Callable[[S], Any]) -> Iterator[None]:
    """Around reading the data of `settings`. Other settings are offered only if `read` takes them."""
    try:
        yield
    except CoachError as error:
        record = RunFolder(settings.output).record() if settings.output and not settings.dry_run else None
        if not record or not is_from_first_release(record["identity"]) or _passes(read, settings):
            raise
        offer, how = settings, "once that is mended"
        for changes in _remedies(settings):
            with suppress(CoachError):
                read(changed := replace(settings, **changes))
                offer, how = changed, "under " + ", ".join(f"{name}={value}" for name, value in changes.items())
                break
        raise CoachError(
            f"{error}. An earlier release began the run in {settings.output}, and this one reads data more exactly. To "
            f"go on, {how}, with its weights, moments and step: {world.once(lambda: migration_command(offer))}"
        ) from error


def _remedies(settings: TrainCommand) -> Iterator[dict[str, Any]]:
    """Changes to try, the smallest first: no held-out file in training, then another evaluation, then none."""
    given = {name: getattr(settings, name, None) or () for name in ("data", "ptx_data", "eval_data")}
    found = {
        name: [_with_split(spec, "all" if name == "eval_data" else "train") for spec in given[name]] for name in given
    }
    if not _passes(refuse_pooled, [Path(spec) for spec in found["data"]]):
        found["data"] = [
            spec for spec in found["data"] if _passes(refuse_pooled, [Path(spec), Path(spec).parent / "_"])
        ]
    changes: dict[str, Any] = {name: specs for name, specs in found.items() if specs != list(given[name])}
    yield changes
    if settings.eval_data:
        yield changes | {"eval_data": [], "eval_ratio": 0.1}
    yield changes | {"eval_data": [], "eval_ratio": None, "eval_steps": None}


def _with_split(spec: str, split: str) -> str:
    with suppress(CoachError):
        if Path((source := Source(spec)).name).is_dir() and not source.split and not _passes(Source.locate, source):
            return spec.replace(source.name, f"{source.name}#{split}", 1)
    return spec


def _passes(check: Callable[[Any], Any], value: Any) -> bool:
    with suppress(CoachError):
        check(value)
        return True
    return False
