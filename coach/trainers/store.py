"""What a run keeps on disk: its folder, its checkpoints, and the model at its end."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from coach.config.base import shared_values
from coach.config.model import ExportConfig
from coach.config.training import TrainConfig
from coach.errors import CoachError
from coach.models.export import describe
from coach.runs import checkpoint, exports, files
from coach.runs.exports import Card
from coach.runs.folder import RunFolder
from coach.runs.report.page import REPORT, write_own_report
from coach.strategies import model_files
from coach.strategies.checkpoint_writer import CheckpointWriter, Extras
from coach.strategies.checkpointing import first_intact, load_checkpoint
from coach.strategies.prepared import PreparedModel, PreparedOptimizer, unwrap
from coach.strategies.world import World
from coach.trainers.identity import Identity, format_changes, identity_changes
from coach.trainers.migration import defaults_of, is_from_first_release, migrated
from coach.trainers.starting import Position, StartPlan, StoredRun


class RunStore:
    """Every rank calls every method. Without `config.output` there is no folder, and only checkpoints asked for."""

    def __init__(
        self,
        config: TrainConfig,
        world: World,
        optimizers: Mapping[str, PreparedOptimizer],
        tokenizer: PreTrainedTokenizerBase | None,
        extras: Callable[[World], Extras],
    ) -> None:
        self._extras = extras
        self.folder = RunFolder(config.output) if config.output else None
        self.saved_step: int | None = None
        """The step of the latest checkpoint in the run's folder."""
        self._config, self._world, self._optimizers, self._tokenizer = config, world, optimizers, tokenizer
        self._model = PreparedModel(next(iter(optimizers.values())).engine)
        self._exports = model_files.folders_of(self._model, config)
        self._writer = CheckpointWriter(optimizers, tokenizer)
        self._latest: tuple[Path, int | None] = Path(), None
        """The checkpoint that was last begun, and its step if it is in the run's folder."""
        self._written: set[Path] = set()
        self._kept: int | None = None
        self._kept_masters: list[list[Tensor]] = []
        self._rewound = False

    def find(self, resume_from: str | Path | None) -> StoredRun:
        """Lock the folder, and find the checkpoint to start from."""
        if self.folder:
            self._world.once(self.folder.lock)
        self._forked_from = str(Path(resume_from).resolve()) if resume_from else None
        return StoredRun.find(self.folder, resume_from, self._world)

    def open(
        self,
        previous: StoredRun,
        start: StartPlan,
        settings: dict[str, Any],
        identity: Identity,
        sources: Mapping[str, str],
    ) -> None:
        """Load that checkpoint, and write the settings. `identity` and `sources` are as a `StartPlanner` has them."""
        self.card = Card.of(settings, identity, unwrap(self._model).model.name_or_path)
        self._run_state = {"identity": identity, "sources": sources, "schedule_start": start.schedule.start}
        self._saved_at, self._identity = time.monotonic(), identity
        if previous.source and previous.manifest:
            load_checkpoint(previous.source, previous.manifest, self._world, self._optimizers)
            if previous.resumes:
                self._written, self.saved_step = {previous.source.resolve()}, previous.state["position"]["step"]
        if self.folder and not start.finished:
            self._world.once(partial(self._start_folder, self.folder, previous, start, settings))

    def close(self) -> None:
        """Give up any write, and unlock the folder. It talks to no other rank, so it is safe after an error."""
        self._writer.close()
        if self.folder:
            self.folder.unlock()

    def continue_alone(self) -> bool:
        """The other ranks are lost. True on rank 0 if it holds all that a checkpoint needs."""
        if self._world.rank or not all(optimizer.engine.replicated for optimizer in self._optimizers.values()):
            return False
        self._world = replace(self._world, size=1)
        return True

    # Checkpoints.

    def is_due(self, step: int) -> bool:
        """Whether this rank's clock asks for a checkpoint. It talks to no other rank."""
        saved = 0, self.saved_step, self._latest[1]
        minutes = self._config.save_minutes if self.folder and step not in saved else 0
        return bool(minutes) and time.monotonic() - self._saved_at >= 60 * minutes

    def check_checkpoint_folder(self, parent: Path, step: int) -> None:
        """Refuse a folder with a later checkpoint of another run, which a resume would load by mistake."""
        for path in (path for later, path in checkpoint.find(parent).items() if later > step):
            with suppress(checkpoint.DamagedCheckpoint):
                stored = migrated(checkpoint.Manifest.read(path).state["identity"], self._identity, self._config)
                if changed := identity_changes(stored, self._identity):
                    raise CoachError(
                        f"{path} is from another run, which differs in {format_changes(changed)}: give a new folder"
                    )

    def save(
        self, parent: Path | None, position: Position, state: dict[str, Any], *, wait: bool = True, prune: bool = True
    ) -> None:
        """Write a checkpoint into `parent`, by default the run folder's. Without `wait` it is only copied and begun."""
        folder = self.folder if parent is None else None
        if not (parent := folder.checkpoints if folder else parent):
            raise CoachError("a checkpoint was asked for, but the run has no output folder: set one, or name a folder")
        self.wait()
        path, world = checkpoint.path_of(parent, position.step), self._world
        state = state | self._run_state | {"position": asdict(position), "card": asdict(self.card)}
        protected = position.best.get("step"), self._kept  # as this checkpoint knows them, whatever training does next

        def flush_logs() -> None:
            if folder:
                folder.flush_logs()

        def remove_older() -> None:
            if folder and prune:
                folder.prune(self._config.keep_checkpoints, *protected)

        def rewrite_manifest() -> None:
            flush_logs()
            replace(checkpoint.Manifest.read(path), state=state).write(path)
            remove_older()

        self._latest = path, position.step if folder else None
        if world.once(lambda: path.resolve() in self._written and path.exists()):  # the weights are the same
            world.once(rewrite_manifest)
            self._note_written()
        elif self._rewound:
            raise CoachError(
                f"the weights are back at step {self._kept} by now: ask for a checkpoint before on_fit_end"
            )
        else:
            world.once(lambda: self.check_checkpoint_folder(path.parent, position.step))
            described = {role: describe(unwrap(o.engine.module)) for role, o in self._optimizers.items()}
            around = {"before_commit": flush_logs, "after_commit": remove_older}
            self._writer.start(path, world, described, state, self._extras(world), background=not wait, **around)
        if wait:
            self.wait()
        if folder:
            self._saved_at = time.monotonic()

    def write_has_ended(self) -> bool:
        """Whether this rank knows that `wait` has a result or an error ready. It talks to no other rank."""
        return self._writer.has_ended()

    def wait(self) -> None:
        """Wait for the checkpoint in progress, if any. If it fails on any rank, all raise that error."""
        if self._writer.wait():
            self._note_written()

    def wait_alone(self) -> None:
        """As `wait`, after a rank has failed. It talks to no other rank, and raises nothing."""
        if self._writer.wait_alone():
            self._note_written()

    def end_writing(self) -> None:
        """Wait for the checkpoint in progress, and free the memory of its copy for the export."""
        self.wait()
        self._writer.close()

    # The run's model.

    def keep(self, step: int, is_current: bool) -> None:
        """Make the weights of `step` the run's result. Without a folder they are kept in the host's memory."""
        self._kept = step
        if not self.folder:
            self._kept_masters = [o.engine.copy_masters() for o in self._optimizers.values() if is_current]
            self._kept = step if is_current else None

    def rewind(self, step: int) -> int:
        """Go back from `step` to the weights that were kept, if any were. Gives the step that they are from."""
        if self._kept in (None, step):
            return step
        assert self._kept is not None
        if self.folder:
            if not self._world.once((path := checkpoint.path_of(self.folder.checkpoints, self._kept)).exists):
                self._world.warn(
                    f"the checkpoint of step {self._kept} is gone, so the weights stay those of step {step}"
                )
                return step
            load_checkpoint(*first_intact([path], self._world), self._world, self._optimizers)
        else:
            for optimizer, kept in zip(self._optimizers.values(), self._kept_masters, strict=True):
                optimizer.engine.restore_masters(kept)
        self._rewound = True
        return self._kept

    def weights_step(self, step: int) -> int | None:
        """The step that the weights are from, in a run that is at `step`."""
        return self._kept if self._rewound else step

    def has_export(self) -> bool:
        """Whether the model of the step that was kept is whole, and as the settings ask for it."""
        folder, wanted = self.folder, self._export_record(self._kept)
        assert folder is not None

        def check() -> bool:
            record = folder.read_record()
            exported = {**asdict(ExportConfig()), "step": folder.exported_step(record), **record.get("exported", {})}
            return exported == wanted and all(exports.is_whole(folder.path / name) for name in self._exports)

        return self._world.once(check)

    def export(self, step: int) -> int:
        """Write the weights, which are those of `step`, as model/ and adapter/. Gives the step of what those hold."""
        folder, world, kept = self.folder, self._world, self._kept
        assert folder is not None
        written = world.once(lambda: folder.exported_step(folder.read_record()) if folder.holds_model() else -1)
        if written == kept != step:  # its checkpoint is gone, so it could not be written again
            return written

        @contextmanager
        def staging(path: Path) -> Iterator[Path]:
            with exports.updating(path) as staged:
                yield staged
                self.card.write(staged, f"step {step}")

        world.once(folder.adopt_exports)
        for name in self._exports:
            write = model_files.write_model if name == "model" else model_files.write_adapter
            arguments = world, self._model, folder.path / name, self._tokenizer, world.rank == 0, staging
            write(*arguments, dtype=self._config.export_dtype)
        if "model" not in self._exports and exports.holds_weights(folder.path / "model"):
            world.warn(f"{folder.path / 'model'} stays as an earlier start wrote it, since adapter_only is set")
        world.once(partial(folder.note, exported=self._export_record(step)))
        return step

    def note_end(self, step: int, early: bool) -> None:
        """Record that the run has written its model, at its last step or at the one where a callback stopped it."""
        assert self.folder is not None
        self._world.once(partial(self.folder.note_end, step, early))

    def wrap_up(self, exported: bool, again: bool = True) -> list[Path]:
        """Write report.html if it is wanted, and unless `again` only if it is missing. Gives what the run has left."""
        folder = self.folder
        assert folder is not None

        def work() -> list[Path]:
            report = folder.path / REPORT
            reported = self._config.report and ((not again and report.exists()) or write_own_report(folder.path))
            names = self._exports * exported + [files.METRICS, files.SAMPLES] + [REPORT] * reported
            latest = list(checkpoint.find(folder.checkpoints).values())[:1]
            return [folder.path / name for name in names if (folder.path / name).exists()] + latest

        return self._world.once(work)

    def _note_written(self) -> None:
        path, step = self._latest
        self._written.add(path.resolve())
        if step is not None:
            self.saved_step = step

    def _export_record(self, step: int | None) -> dict[str, Any]:
        return {"step": step} | shared_values(self._config, ExportConfig)

    def _start_folder(self, folder: RunFolder, previous: StoredRun, start: StartPlan, settings: dict[str, Any]) -> None:
        record, position, logged_until = dict(previous.record or {}), start.position or Position(), None
        if previous.resumes:
            # A step whose evaluation was abandoned is logged again, and so is the evaluation before step 1.
            logged_until = position.step - bool(position.unlogged) if position.step else None
            for step, damaged in checkpoint.find(folder.checkpoints).items():
                if step > position.step:  # kept for the user, out of the way of pruning
                    files.set_aside(damaged, f"damaged-{damaged.name}")
        else:
            record["forked_from"] = self._forked_from
        if previous.record and is_from_first_release(record["identity"]):
            folder.adopt_exports()
            record["defaults"] = defaults_of(record, self._config)
            record["exported"] = {"step": folder.exported_step(record)}
        record |= {
            "identity": self._identity,
            "schedule_start": start.schedule.start,
            "schedule_end": start.schedule.stop,
        }
        folder.start(settings, record, logged_until, start.accepted, {"step": position.step})
