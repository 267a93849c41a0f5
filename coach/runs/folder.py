"""The run folder: who may write to it, what run it holds, and which checkpoints stay."""

import json
import time
from collections.abc import Container, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from coach.config.parsing import dump_document
from coach.errors import CoachError
from coach.locks import Lock
from coach.runs import checkpoint, exports, files
from coach.runs.settings import library_versions

FORMAT = 1
_RECORD, _LOCK = "run.json", ".lock"

INPUTS = "inputs"
"""The folder for copies of the loaded models that `coach.train` was given."""

_IGNORED = {INPUTS, f".{_RECORD}.partial", "lost+found", ".DS_Store", ".gitkeep"}
"""What a folder may hold, beside its lock's files, and still count as empty."""
_RUN_FOLDERS = (*exports.NAMES, "checkpoints", "tensorboard")


def new_run_folder(name: str) -> str:
    """A folder under runs/ that no other run has."""
    stem = Path("runs") / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    path, numbers = stem, count(2)
    with files.writing(stem):
        stem.parent.mkdir(exist_ok=True)
        while True:
            with suppress(FileExistsError):  # another run started in the same second
                path.mkdir()
                return str(path)
            path = stem.with_name(f"{stem.name}-{next(numbers)}")


class RunFolder:
    """Only rank 0 calls the methods that write."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.checkpoints = self.path / "checkpoints"
        self._lock = Lock(self.path / _LOCK)

    def check(self) -> None:
        """Refuse a path that holds something other than a run."""
        if self.path.is_file():
            raise CoachError(f"the output {self.path} is a file: give a folder")
        for path in (self.path, *(self.path / name for name in _RUN_FOLDERS)):
            if path.is_symlink() and not path.is_dir():
                raise CoachError(
                    f"{path} is a link to a folder that is not there: make that folder, or remove the link"
                )
        if (self.path / _RECORD).exists():
            self.read_record()
        elif not _is_empty(self.path, but=_RUN_FOLDERS):
            raise CoachError(f"{self.path} holds something that is not a coach run: give a new or empty output folder")

    def lock(self) -> None:
        """Lock the folder, and delete what a killed run left half-written."""
        self.check()
        with files.writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire():
                raise CoachError(f"another run is using {self.path}: stop it, or give another output")
            for partial in (*self.path.glob(".*.partial"), *self.checkpoints.glob(".*.partial")):
                files.remove(partial)

    def unlock(self) -> None:
        """Release the folder's lock."""
        self._lock.release()

    def record(self) -> dict[str, Any] | None:
        """The content of run.json. None if no step or stage was finished, so that any other run may take the folder."""
        return self.read_record() if self._has_work() else None

    def read_record(self) -> dict[str, Any]:
        """The content of run.json."""
        try:
            record = json.loads((self.path / _RECORD).read_bytes())
        except PermissionError as error:
            raise CoachError(f"only its owner may read {self.path / _RECORD}: ask them for a copy") from error
        except OSError as error:
            within = sorted(str(path.parent) for path in self.path.glob(f"*/{_RECORD}"))
            advice = f"give the runs in it, such as {within[0]}" if within else "give the output folder of a run"
            raise CoachError(f"{self.path} is not a run ({_RECORD}: {error.strerror}): {advice}") from error
        except ValueError as error:
            raise CoachError(
                f"{self.path / _RECORD} is damaged ({error}): go on in a new output, with resume_from {self.path}"
            ) from error
        match record:
            case {"format": int(number), "identity": dict()} if number <= FORMAT:
                return record
            case {"format": int(number)} if number > FORMAT:
                raise CoachError(f"{self.path} was written by a newer coach: upgrade coach")
        raise CoachError(f"{self.path} is not a coach run, and its {_RECORD} is another program's: give another folder")

    def start(
        self,
        settings: Mapping[str, Any],
        record: Mapping[str, Any],
        resumed_at: int | None,
        accepted: Mapping[str, str],
        when: Mapping[str, int],
    ) -> None:
        """Write the settings, and cut the logs back to the checkpoint that the run resumes from.

        `accepted` are changes, which are recorded with the step or round `when` they came.
        """
        history = [*record.get("accepted_changes", ()), *([{**when, "changes": [*accepted.values()]}] * bool(accepted))]
        ends = {"finished_at": None, "stopped_at": None}
        self._write_record({"format": FORMAT, **record, **ends, "accepted_changes": history})
        self.write_settings("config.yaml", settings)
        for manifest in self.checkpoints.glob(f"*/{checkpoint.MANIFEST}"):
            with suppress(OSError):  # an earlier release left it open to all; some file systems have no modes
                manifest.chmod(files.PRIVATE)
        for name in files.LOGS:
            # A step's rollouts are written within it, and its metrics after its evaluation, which a resume may repeat.
            last = when.get("step") if name == files.ROLLOUTS else resumed_at
            files.truncate_log(self.path / name, -1 if last is None else last)

    def write_settings(self, name: str, settings: Mapping[str, Any]) -> None:
        """Write a file for `--config`. With `accept_changes` in it, a command would accept every later change too."""
        text = dump_document({**settings, "accept_changes": False, "versions": library_versions()})
        files.write_text(self.path / name, text, private=True)

    def note(self, **entries: Any) -> None:
        """Add `entries` to run.json."""
        self._write_record(self.read_record() | entries)

    def note_end(self, step: int, early: bool) -> None:
        """Note that the run's model is written, at its last step or at the one where a callback stopped it."""
        self.note(**{"stopped_at" if early else "finished_at": step})

    @staticmethod
    def exported_step(record: Mapping[str, Any]) -> int:
        """The step whose weights the run last wrote as its model, or -1."""
        steps = record.get("exported", {}).get("step"), record["finished_at"], record.get("stopped_at")
        return next((step for step in steps if step is not None), -1)

    def holds_model(self) -> bool:
        """Whether model/ or adapter/ has weights."""
        return any(exports.holds_weights(self.path / name) for name in exports.NAMES)

    def adopt_exports(self) -> None:
        """Mark a model that an earlier release wrote as written by coach, so that it may be replaced."""
        if "version" not in self.read_record()["identity"]:
            for name in exports.NAMES:
                exports.adopt(self.path / name)

    def outermost(self) -> Path:
        """The folder of the agent pipeline that this is a training of, or else this one."""
        is_stage = self.path.match("round-*/training") and (self.path.parent.parent / _RECORD).exists()
        return self.path.parent.parent if is_stage else self.path

    def flush_logs(self) -> None:
        """Put the logs on the disk, so that no checkpoint is ahead of them."""
        self._lock.check()
        for name in files.LOGS:
            if (self.path / name).exists():
                files.flush(self.path / name)

    def prune(self, keep: int, *steps: float | None) -> None:
        """Remove all checkpoints but the latest `keep` and those of `steps`. 0 keeps all."""
        for step, path in list(checkpoint.find(self.checkpoints).items())[keep:]:
            if keep and step not in steps:
                checkpoint.remove(path)

    def _has_work(self) -> bool:
        metrics = self.path / files.METRICS
        if checkpoint.find(self.checkpoints) or self.holds_model() or (metrics.exists() and metrics.stat().st_size):
            return True
        # An agent pipeline keeps its stages' results, and the run folders of its training, in a folder for each round.
        trained = (RunFolder(path)._has_work() for path in self.path.glob("round-*/training"))
        return any(self.path.glob("round-*/*.json")) or any(trained)

    def _write_record(self, record: Mapping[str, Any]) -> None:
        self._lock.check()
        files.write_text(self.path / _RECORD, json.dumps(record, indent=2) + "\n", private=True)


def _is_empty(folder: Path, but: Container[str] = ()) -> bool:
    """The folders named in `but` may be there if they are empty too, as links to another disk are."""
    entries = (entry for entry in folder.glob("*") if entry.name not in _IGNORED and not entry.name.startswith(_LOCK))
    return all(entry.name in but and entry.is_dir() and _is_empty(entry) for entry in entries)
