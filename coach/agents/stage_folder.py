"""The pipeline's run folder. A stage is finished when its file is there, and a file appears whole or not at all."""

import json
import shutil
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from coach.agents.config import IPRConfig
from coach.config.training import FREE_ON_RESUME
from coach.errors import CoachError
from coach.runs import checkpoint, exports, files
from coach.runs.exports import Card
from coach.runs.folder import RunFolder
from coach.runs.settings import as_stored
from coach.strategies import signals
from coach.strategies.world import World
from coach.trainers.identity import VERSION, check_ranks_agree, identity_changes, without_paths
from coach.trainers.migration import defaults_of, migrated
from coach.trainers.starting import check_changes

_FREE = FREE_ON_RESUME - {"max_steps", "epochs"} | {"rounds", "worked_example"}
"""What may change on a resume. A round's length may not, since later rounds build on it, but more rounds may follow."""

_PARTS = ".parts"
"""The folder for what the stage in progress has done so far."""


class StageFolder:
    """Stores each stage's result, so that a resumed pipeline skips it. Every rank calls every method."""

    def __init__(self, world: World, say: Callable[[str], None]) -> None:
        self._world, self._say, self._is_open = world, say, False

    def open(
        self,
        config: IPRConfig,
        settings: Mapping[str, Any],
        contents: Callable[[], Mapping[str, Any]],
        chosen: Mapping[str, Any],
    ) -> None:
        """Lock the folder and write the settings, unless it holds something else.

        `contents` gives fingerprints of what the settings only name, such as the data. `chosen` has the values of the
        automatic settings.
        """
        self.path, self._run = Path(str(config.output)), RunFolder(str(config.output))
        try:
            self._world.once(self._run.lock)
            identity = {"trainer": "IPRPipeline", "version": VERSION} | without_paths(settings, _FREE)
            identity = as_stored(identity | dict(contents()))
            check_ranks_agree(identity | {"rounds": config.rounds}, self._world)
            self._world.once(lambda: self._start(config, settings, identity, chosen))
        except BaseException:
            self.close()
            raise
        self._is_open, self._clock = True, time.monotonic()

    def close(self) -> None:
        """Unlock it. This talks to no other rank, so it is safe after an error."""
        self._is_open = False
        self._run.unlock()

    def note_stop(self, last_round: int) -> None:
        """Record that a callback let no round follow this one."""
        self._world.once(lambda: self._run.note_end(last_round, early=True))

    def _start(
        self, config: IPRConfig, settings: Mapping[str, Any], identity: dict[str, Any], chosen: Mapping[str, Any]
    ) -> None:
        done, changed = len(list(self.path.glob("round-*/test.json"))) - 1, {}
        if (record := self._run.record()) is None:
            files.remove(self.path / "experts.json")  # an aborted start may have left it, with other settings
        elif record["identity"].get("trainer") != identity["trainer"]:
            raise CoachError(f"{self.path} holds a run of another command: give a new output")
        elif self._run.holds_model() and not (self.path / "round-0/trained.json").exists():
            raise CoachError(f"{self.path} holds a model, but no longer the rounds that made it: give a new output")
        elif done > config.rounds:
            raise CoachError(f"the run in {self.path} has finished {done} rounds: set rounds to that or more")
        else:
            changed = identity_changes(migrated(record["identity"], identity, config, _FREE), identity)
            alternative = (
                "give a new output. To start that from this run's SFT model, give it as pretrain, with sft_epochs 0"
            )
            check_changes(changed, record["identity"], config, alternative)
            self._run.adopt_exports()
            record |= {"defaults": defaults} if (defaults := defaults_of(record, config)) else {}
        if changed or record is None:
            files.remove(self.path / _PARTS)
        # A resume cuts the log after the step that it is given. This log is written whole with each report.
        record = (record or {}) | {"identity": identity, "chosen": chosen}
        self._run.start(settings, record, 2**63, changed, {"round": done + 1})

    def has(self, name: str) -> bool:
        """Whether the file or folder `name` is there."""
        if not self._is_open:
            raise CoachError("a pipeline's stages run inside `with IPRPipeline(...) as pipeline:`")
        return self._world.once((self.path / name).exists)

    def stage(self, name: str, work: Callable[[], Any]) -> Any:
        """The JSON data in the file `name`. If that is missing, all ranks first call `work` to compute it."""
        if not self.has(name):
            self._world.each(signals.check)
            self.write(name, content := work())
            self._world.once(lambda: files.remove(self.path / _PARTS))
            began, self._clock = self._clock, time.monotonic()
            timing = {"stage": name, "seconds": self._clock - began}
            self._world.once(lambda: files.append_rows(self.path / files.STAGES, [timing]))
            rows = f"{len(content):,} rows, " if isinstance(content, list) else ""
            self._say(f"Wrote {name} ({rows}{self._clock - began:.1f} s)")
        return self.read(name)

    def part(self, key: str, work: Callable[[], Any]) -> Any:
        """As `stage`, for a part of a stage. Its file is deleted when the stage is finished."""
        if not self.has(name := f"{_PARTS}/{key}.json"):
            self.write(name, work())
        return self.read(name)

    def read(self, name: str) -> Any:
        """The JSON data in the file `name`."""

        def read() -> Any:
            try:
                return json.loads((self.path / name).read_bytes())
            except (OSError, ValueError) as error:
                raise CoachError(f"cannot read {self.path / name} ({error}): delete it to repeat its stage") from error

        return self._world.once(read)

    def write(self, name: str, content: Any) -> None:
        """Write JSON data."""
        self.write_text(name, lambda: json.dumps(content, indent=1, ensure_ascii=False) + "\n")

    def write_text(self, name: str, text: Callable[[], str]) -> None:
        """Write what `text` gives on rank 0."""
        self._world.once(lambda: files.write_text(self.path / name, text()))

    def publish(self, results: Mapping[str, Any], best: Path, card: Card) -> None:
        """Write results.json, after the log and the copies of what the run in the folder `best` gave."""
        before = self.read("results.json") if self.has("results.json") else {}

        def copy(name: str) -> None:
            stale = before.get("best_round") != results["best_round"] or not exports.is_whole(self.path / name)
            if stale and exports.holds_weights(best / name):
                with exports.updating(self.path / name) as staged:
                    shutil.copytree(best / name, staged, dirs_exist_ok=True, ignore=shutil.ignore_patterns("README.md"))
                    card.write(staged, f"round {results['best_round']}")

        for name in exports.NAMES:
            self._world.once(partial(copy, name))
        if before != results:
            self._join_metrics(len(results["rounds"]))
            self.write("results.json", results)

    def remove_checkpoints(self, name: str) -> None:
        """Remove the checkpoints of the training in the folder `name`."""

        def remove(parent: Path) -> None:
            for path in checkpoint.find(parent).values():
                checkpoint.remove(path)
            with suppress(OSError):  # it is gone, or a user's files are left
                parent.rmdir()

        self._world.once(partial(remove, RunFolder(self.path / name).checkpoints))

    def _join_metrics(self, rounds: int) -> None:
        """Write the logs of the first `rounds` rounds as one, with the steps numbered consecutively."""

        def text() -> str:
            paths = {number: self.path / f"round-{number}/training" / files.METRICS for number in range(rounds)}
            lines = [(n, line) for n, path in paths.items() if path.exists() for line in path.read_bytes().splitlines()]
            rows = (json.loads(line) | {"step": step, "round": n} for step, (n, line) in enumerate(lines, 1))
            return "".join(json.dumps(row) + "\n" for row in rows)

        self.write_text(files.METRICS, text)
