"""Where a run starts: anew, from its own checkpoint, or from another run's. What would not train is refused here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol

from coach.config.training import TrainConfig
from coach.errors import CoachError
from coach.runs import checkpoint
from coach.runs.folder import RunFolder
from coach.strategies.checkpointing import check_fits, first_intact
from coach.strategies.prepared import PreparedOptimizer
from coach.strategies.world import World
from coach.trainers.identity import BASE, CODE, CONFIG, TRAINING, WEIGHTS, Identity, format_changes, identity_changes
from coach.trainers.migration import CORRECTED, is_from_first_release, migrated, migration_command


@dataclass
class Position:
    """Where the last step left the run. Randomness is keyed, so nothing more is needed to resume from there."""

    step: int = 0
    timestep: int | None = None
    """ColossalChat's timesteps, which only `PPOTrainer` counts. None means that every step so far was whole."""
    draws: dict[str, int] = field(default_factory=dict)
    """How many rows were drawn from each stream of data."""
    stream: dict[str, Any] | None = None
    """With streaming: where in the sources the next row lies."""
    unlogged: dict[str, float] | None = None
    """The step's metrics, while they wait for an evaluation that a signal may abandon."""
    best: dict[str, float] = field(default_factory=dict)
    """The step and the score of the best evaluation so far."""
    first: dict[str, Any] = field(default_factory=dict)
    """The score of the evaluation before training, whether that is a reward, and the fingerprint of its data."""
    last: dict[str, float] = field(default_factory=dict)
    """The step and the score of the latest evaluation."""
    updates: dict[str, int] = field(default_factory=dict)
    """For each model the updates that changed it, and those that were `skipped` for a gradient that is not finite."""
    offset: int = 0
    """The steps that do not count toward the epochs, since a fork took them on other rows."""
    chosen: dict[str, Any] = field(default_factory=dict)
    """The values of the automatic settings, as in run.json."""
    lowered: dict[str, int] = field(default_factory=dict)
    """After running out of memory: `from` which micro_batch_tokens the run went `to` which."""


class RunLength(Protocol):
    """What a source of batches knows of the run's length."""

    in_epochs: bool

    def last_step(self, position: Position) -> int:
        """The step at which a run that is at `position` is to end."""

    def steps_for(self, draws: int) -> int:
        """How many steps it takes to draw so many rows."""


@dataclass(frozen=True)
class StoredRun:
    """What is on the disk: the `record` of an earlier start in the run's folder, and the checkpoint to start from."""

    record: dict[str, Any] | None = None
    source: Path | None = None
    manifest: checkpoint.Manifest | None = None
    resumes: bool = False
    """Whether that checkpoint is the run's own, and not one that it forks from."""

    @classmethod
    def find(cls, folder: RunFolder | None, resume_from: str | Path | None, world: World) -> "StoredRun":
        """Every rank calls it, once the folder is locked."""
        record, checkpoints = world.once(lambda: _existing_work(folder, resume_from)) if folder else (None, [])
        if not (paths := checkpoints or (resume_from and world.once(lambda: checkpoint.candidates(Path(resume_from))))):
            return cls(record)
        return cls(record, *first_intact(paths, world), resumes=bool(checkpoints))

    @property
    def state(self) -> dict[str, Any]:
        """What the checkpoint holds beside its tensors."""
        return self.manifest.state if self.manifest else {}

    @property
    def identity(self) -> Identity:
        """The identity of the run which is resumed or forked, if any is."""
        return (self.record or self.state).get("identity", {})


@dataclass(frozen=True)
class StartPlan:
    """Where a run starts."""

    schedule: range
    """The steps that the learning-rate schedule spans."""
    position: Position | None = None
    accepted: Mapping[str, str] = field(default_factory=dict)
    """The changes that `accept_changes` lets pass."""
    finished: bool = False


@dataclass(frozen=True)
class StartPlanner:
    """Decides whether a run resumes, forks or starts anew. It loads nothing, and talks to no other rank."""

    config: TrainConfig
    length: RunLength
    identity: Identity
    optimizers: Mapping[str, PreparedOptimizer]
    sources: Mapping[str, str]
    """By the name of each model, where it was loaded from."""

    def start(self, previous: StoredRun) -> StartPlan:
        """Refuses a start that would lose work, go on with something else than was trained, or make no update."""
        if previous.resumes:
            start = self._resume(previous)
        else:
            changed = self._changes(previous.identity) if previous.record else {}
            check_changes(changed, previous.identity, self.config)
            start = self._fork(previous) if previous.source else StartPlan(range(self._end(Position())))
            start = replace(start, accepted={**changed, **start.accepted})
        self._check_rates(start)
        return start

    def _end(self, position: Position) -> int:
        return max(position.step, self.length.last_step(position))

    def _changes(self, stored: Identity) -> dict[str, str]:
        changed = identity_changes(migrated(stored, self.identity, self.config), self.identity)
        return changed | {name: name for name in changed if name.startswith(CORRECTED)}

    def _resume(self, previous: StoredRun) -> StartPlan:
        record, position, output = previous.record, self._position(previous), self.config.output
        assert record is not None
        changed = self._changes(record["identity"])
        schedule = range(record.get("schedule_start", 0), record["schedule_end"])
        if self._end(position) == position.step:  # a correction cannot change what is done
            # With epochs, other data asks for a new pass.
            ignores_data = is_from_first_release(record["identity"]) and not self.length.in_epochs
            irrelevant = (CORRECTED, "data") if ignores_data else CORRECTED
            changed = {name: text for name, text in changed.items() if not name.startswith(irrelevant)}
        check_changes(changed, record["identity"], self.config)
        check_fits(*_checkpoint_of(previous), self.optimizers)
        finished = record["finished_at"] == position.step
        if "data" in changed and (finished or (self._end(position) == position.step and not position.unlogged)):
            position = self._onto_new_rows(position)
            schedule = range(position.step, self._end(position))
        elif changed.keys() & {"data", "batch_size"}:
            position = self._recounted(position)
        end = self._end(position)
        if changed and finished and end == position.step:
            raise CoachError(f"the run in {output} is at its last step, {end}, so a change has no effect: ask for more")
        if end > max(schedule.stop, position.step) and not all(self._factors(schedule.stop, schedule)):
            if not self.config.accept_changes:
                raise CoachError(
                    f"the learning rate of the run in {output} is 0 from step {schedule.stop} on, where its schedule "
                    f"ends, so further steps would learn nothing. Add --accept_changes to stretch it to step {end}"
                )
            changed["the schedule's end"] = f"the schedule's end: {schedule.stop} and {end}"
            schedule = range(schedule.start, end)
        exported = RunFolder.exported_step(record)
        if exported > position.step and (changed or end < exported) and RunFolder(str(output)).holds_model():
            raise CoachError(
                f"{output} holds the model of step {exported}, which this run would replace and could not write "
                f"again, since its latest checkpoint is of step {position.step}: move that model away, or fork the run"
            )
        return StartPlan(schedule, position, changed, finished=finished and end == position.step)

    def _fork(self, previous: StoredRun) -> StartPlan:
        source, manifest = _checkpoint_of(previous)
        check_fits(source, manifest, self.optimizers)
        stored, before = migrated(manifest.state["identity"], self.identity, self.config), self._position(previous)
        if (changed := self._unintended_changes(stored, previous)) and not self.config.accept_changes:
            raise CoachError(
                f"the run of {source} and this fork differ in {format_changes(changed)}. Give the models and the "
                "code that it was trained with, or add --accept_changes. To start a new stage, give its model as "
                "pretrain"
            )
        # A fork has evaluations and logs of its own, and its steps may be of another size.
        position = Position(before.step, draws=before.draws, stream=before.stream, offset=before.offset)
        new_rows = stored["data"] != self.identity["data"]
        if new_rows:
            position = self._onto_new_rows(position)
        elif stored["batch_size"] != self.identity["batch_size"]:
            position = self._recounted(position)
        end = self.length.last_step(position)
        if not self.config.output and end == position.step:  # this is how a run without a folder resumes
            position.updates, position.lowered = before.updates, before.lowered
        elif end <= position.step:
            raise CoachError(
                f"{source} is at step {position.step}, and this run ends at step {end}. With resume_from, steps are "
                "counted from the checkpoint's: ask for more, or export the checkpoint and give that as pretrain"
            )
        return StartPlan(
            range(position.step if new_rows else manifest.state.get("schedule_start", 0), end), position, changed
        )

    def _unintended_changes(self, stored: Identity, previous: StoredRun) -> dict[str, str]:
        """A fork may name other models and code. What has changed under the same name is likely a mistake."""
        saved, named = _checkpoint_of(previous)[1].models, previous.state.get("sources", {})
        entries = [CODE + name for name in self.identity if stored.get(name) == self.identity[name]]
        roles = dict(zip(self.sources, self.optimizers, strict=False))
        for name, path in self.sources.items():
            if name in roles:  # the checkpoint replaces the weights that train, and no others
                entries.append(CONFIG + name)
                if not saved[roles[name]].description["trains_all"]:
                    entries.append((WEIGHTS if is_from_first_release(previous.state["identity"]) else BASE) + name)
            elif path and path == named.get(name):
                entries += [CONFIG + name, BASE + name]
        both = [name for name in entries if name in stored and name in self.identity]
        changed = identity_changes({name: stored[name] for name in both}, {name: self.identity[name] for name in both})
        # Another trainer is another stage, whose reference would be the checkpoint's model and not pretrain.
        starts = [
            [self.identity.get(kind + name) for kind in (WEIGHTS, TRAINING)] for name in ("pretrain", "reference")
        ]
        if stored["trainer"] != self.identity["trainer"] and starts[0] == starts[1]:
            changed["trainer"] = "the trainer, so that the reference would be pretrain and not the checkpoint's model"
        return changed

    def _position(self, previous: StoredRun) -> Position:
        stored = previous.state["position"]
        return Position(**{"updates": dict.fromkeys(self.optimizers, stored["step"])} | stored)

    def _onto_new_rows(self, position: Position) -> Position:
        return self._recounted(replace(position, draws=position.draws | {"data": 0}, stream=None))

    def _recounted(self, position: Position) -> Position:
        """Epochs count rows, so after a change of data or batch size, offset the steps taken so far."""
        offset = position.step - self.length.steps_for(position.draws.get("data", 0))
        return replace(position, timestep=None, offset=offset)

    def _factors(self, step: int, schedule: range) -> list[float]:
        return [
            self.config.schedule_of(role).lr_factor(step - schedule.start, len(schedule)) for role in self.optimizers
        ]

    def _check_rates(self, start: StartPlan) -> None:
        position, (role, optimizer) = start.position or Position(), next(iter(self.optimizers.items()))
        steps = range(position.step, self._end(position))
        if steps and not any(group["lr"] for group in optimizer.param_groups):
            raise CoachError(f"the {role}'s learning rate is 0, so this run can make no update: give an lr above 0")
        if steps and not position.updates.get(role) and not any(self._factors(n, start.schedule)[0] for n in steps):
            raise CoachError(
                "this run can make no update, since its only step is the warm-up's first, at a learning rate of 0: ask "
                "for more steps, or leave the warm-up out"
            )


def check_changes(changed: Mapping[str, str], stored: Identity, config: TrainConfig, alternative: str = "") -> None:
    """Refuse to resume in the run's folder with what has `changed`, unless that is accepted."""
    output = RunFolder(str(config.output)).outermost()
    if not changed or (config.accept_changes and "trainer" not in changed):
        return
    problem = f"the run in {output} and this one differ in {format_changes(changed)}"
    if "trainer" in changed:
        raise CoachError(f"{problem}. Give a new output, and that run's model as pretrain, or fork it with resume_from")
    if is_from_first_release(stored) and all(
        name.endswith(("data", "chat template")) or name.startswith(CORRECTED) for name in changed
    ):
        effect = "would not end as it would have. To go on"
        if RunFolder(output).read_record()["finished_at"] is not None:
            effect = "would not end as it did. It is finished, and its model can be used as it is. To train further"
        raise CoachError(
            f"{problem}. An earlier release began it, and this one reads data and grades answers more exactly, so it "
            f"{effect} with its weights, moments and step: {migration_command(config)}"
        )
    alternative = alternative or f"fork it: give a new output, and resume_from {output}"
    raise CoachError(
        f"{problem}. Add --accept_changes (in Python, accept_changes=True) to go on with that, go back to what it had, "
        f"or {alternative}"
    )


def _checkpoint_of(previous: StoredRun) -> tuple[Path, checkpoint.Manifest]:
    assert previous.source is not None and previous.manifest is not None
    return previous.source, previous.manifest


def _existing_work(folder: RunFolder, resume_from: str | Path | None) -> tuple[dict[str, Any] | None, list[Path]]:
    """The record of an earlier start, and its checkpoints, the latest first."""
    record, checkpoints = folder.record(), list(checkpoint.find(folder.checkpoints).values())
    if record is None:
        return None, checkpoints
    if not checkpoints and (record["finished_at"] is not None or folder.holds_model()):
        ended = "is finished" if record["finished_at"] is not None else "has written a model"
        raise CoachError(
            f"the run in {folder.path} {ended}, and cannot go on since its checkpoints are gone. To train further, "
            "give its model as pretrain, and a new output"
        )
    source = record["forked_from"]
    has_moved = source and not Path(source).exists()
    expected = [Path(path).resolve() for path in (folder.path, folder.checkpoints, *checkpoints[:1], source) if path]
    if resume_from and not has_moved and Path(resume_from).resolve() not in expected:
        raise CoachError(f"{folder.path} holds a run already: give a new output to fork from {resume_from}")
    return record, checkpoints
