"""Sampling ahead with a fixed lag: under `max_staleness` K, step s learns from the weights after step s - 1 - K.

So a run depends on its seed and K, and not on timing. A checkpoint has each batch that is on its way, or else the
weights that draw it.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor

from coach.data import Prompt
from coach.experience import Sample
from coach.rollouts import ExperienceMaker, storage
from coach.rollouts.responders import Job
from coach.rollouts.workers import Drawn, Share, share_of_whole
from coach.runs.checkpoint import Manifest
from coach.strategies.checkpoint_writer import Extras
from coach.strategies.checkpointing import read_masters
from coach.strategies.world import World
from coach.trainers.streams import Stream

if TYPE_CHECKING:
    from coach.trainers.trainer import Trainer

ROLLOUTS = "rollouts.json"

_REPLACEMENTS = 2**40
"""Prompts that replace ties are drawn from here on, since the next ones are taken."""


@dataclass
class _Batch:
    first_draw: int
    version: int
    share: Share | None = None
    """None until it is submitted. A batch after the run's last step never is."""
    samples: list[Sample] | None = None
    """All ranks' samples, without scores, once this rank has them."""
    weights: list[Tensor] | None = None
    """This rank's shards of the weights that draw it, while they may be needed."""


class Ahead:
    """The batches of the next steps, by the number of steps before each. Every rank calls every method."""

    def __init__(self, trainer: "Trainer[Any]", maker: ExperienceMaker, stream: Stream[Prompt], size: int) -> None:
        self._trainer, self._maker, self._stream, self._size = trainer, maker, stream, size
        self._replaces = getattr(trainer.config, "replace_equal_groups", False)
        self._batches: dict[int, _Batch] = {}
        self._scored: list[Sample] | None = None

    def advance(self) -> None:
        """At a step's start: submit the batches that the weights of this moment draw, and any that a resume lacks."""
        trainer, step, weights = self._trainer, self._trainer.step, None
        self._batches = {number: batch for number, batch in self._batches.items() if number >= step}
        self._scored, self._replaced = None, 0
        for number in range(step, step + trainer.config.max_staleness + 1):
            batch = self._batches.get(number) or _Batch(self._stream.drawn + (number - step) * self._size, step)
            if batch.share is None and number < trainer.total_steps:
                self._submit(batch)
            if number > step and batch.weights is None and (batch.samples is None or self._replaces):
                batch.weights = weights = weights or trainer.model.engine.copy_masters(trainer.model.engine.dtype)
            self._batches[number] = batch

    def take(self, count: int) -> list[Sample]:
        """The scored samples of this step's next `count` prompts."""
        batch, first_draw = self._batches[self._trainer.step], self._stream.drawn
        if self._scored is None:
            assert batch.share is not None
            self._scored = self._maker.collect(batch.share, "train", batch.version)
        self._stream.take(count)
        return [sample for sample in self._scored if first_draw <= sample.draw < first_draw + count]

    def take_replacements(self, count: int) -> list[Sample]:
        """The scored samples of `count` other prompts, from the same weights."""
        step, batch = self._trainer.step, self._batches[self._trainer.step]
        first_draw = _REPLACEMENTS + step * self._size * self._trainer.config.replace_rounds + self._replaced
        self._replaced += count
        with self._weights_of(batch):
            share = self._maker.submit(self._job(first_draw, count, batch.version))
        return self._maker.collect(share, "train", batch.version)

    def to_store(self, world: World) -> Extras:
        """What a checkpoint needs. It waits for nothing. `world` has the ranks that are left."""
        step, stored, weights = self._trainer.step, [], dict[str, list[Tensor]]()
        for number, batch in self._batches.items():
            if number >= step > batch.version:
                if batch.samples is None and batch.share and world.size == self._trainer.world.size:
                    own = batch.share.drawn
                    parts = world.all_gather(own.result().samples if own.done() and not own.exception() else None)
                    batch.samples = None if None in parts else [sample for part in parts for sample in part or ()]
                samples = None if batch.samples is None or world.rank else list(map(storage.to_json, batch.samples))
                stored.append({"step": number, "first_draw": batch.first_draw, "version": batch.version})
                stored[-1]["samples"] = samples  # type: ignore[assignment]
                if batch.samples is None or self._replaces:
                    assert batch.weights is not None
                    weights[_role_of(batch.version)] = batch.weights
        return Extras({ROLLOUTS: json.dumps(stored, default=str).encode()} if stored else {}, weights)

    def restore(self, path: Path, manifest: Manifest) -> None:
        """Go on from a checkpoint of this same run."""
        engine, weights = self._trainer.model.engine, dict[str, list[Tensor]]()
        with self._trainer.world.failing_together():
            for stored in json.loads((path / ROLLOUTS).read_bytes()) if ROLLOUTS in manifest.checksums else ():
                batch = self._batches[stored["step"]] = _Batch(stored["first_draw"], stored["version"])
                if stored["samples"] is not None:
                    prompts = dict(
                        enumerate(self._job(batch.first_draw, self._size, batch.version).prompts, batch.first_draw)
                    )
                    batch.samples = [storage.from_json(sample, prompts[sample["draw"]]) for sample in stored["samples"]]
                if (role := _role_of(batch.version)) in manifest.models:
                    batch.weights = weights[role] = weights.get(role) or read_masters(
                        path, manifest.models[role], engine, engine.dtype
                    )

    def _submit(self, batch: _Batch) -> None:
        job, maker = self._job(batch.first_draw, self._size, batch.version), self._maker
        if batch.samples is not None:
            batch.share = share_of_whole(Drawn(batch.samples), job, maker.responders["train"], self._trainer.world)
            return
        with self._weights_of(batch):
            batch.share = maker.submit(job)
        batch.samples = batch.share.whole

    def _job(self, first_draw: int, count: int, version: int) -> Job:
        prompts = [self._stream[number] for number in self._stream.numbers(first_draw, count)]
        return self._maker.job(prompts, "train", first_draw, version)

    @contextmanager
    def _weights_of(self, batch: _Batch) -> Iterator[None]:
        """Within this the actor has the weights that draw `batch`, and no checkpoint can be written."""
        trainer, engine = self._trainer, self._trainer.model.engine
        if batch.version == trainer.step:
            yield
            return
        assert batch.weights is not None
        current, trainer.mid_step = engine.copy_masters(), True
        try:
            engine.restore_masters(batch.weights)
            yield
        finally:
            engine.restore_masters(current)
            trainer.mid_step = False


def _role_of(version: int) -> str:
    return f"sampler-{version}"
