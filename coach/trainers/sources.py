"""Where the loop's batches come from. This file has the interface, and the source that goes through rows."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from coach.algorithms import Algorithm, Batch, Group
from coach.config.base import names_of
from coach.config.data import DataConfig
from coach.config.rollouts import SamplingConfig
from coach.data import Prompt, Rows, load_groups, load_prompts
from coach.data.batching import drawn
from coach.data.dataset import natural_kind
from coach.data.streaming import StreamedRows
from coach.errors import CoachError
from coach.experience import groups_of
from coach.models.scorer import Scorer
from coach.rollouts.responders import Job, Responder
from coach.rollouts.statistics import summarise_lengths
from coach.rollouts.workers import LocalWorker
from coach.runs.checkpoint import Manifest
from coach.sampling import Sampler, make_sampler
from coach.strategies.checkpoint_writer import Extras
from coach.strategies.prepared import PreparedModel
from coach.strategies.world import World
from coach.trainers.identity import Identity
from coach.trainers.starting import Position
from coach.trainers.streams import EndlessStream, Stream

if TYPE_CHECKING:
    from coach.trainers.trainer import Trainer

SLICE_ROWS = 256
"""How many rows of an evaluation are in memory at one time."""


@dataclass(frozen=True)
class Evaluation:
    """What an evaluation found. The checkpoint with the highest `score` is the best."""

    metrics: dict[str, float]
    score: float
    samples: list[dict[str, Any]] = field(default_factory=list)


class Source(ABC):
    """Gives the batches of each step, and evaluates. Every rank has one, and makes the same calls."""

    def __init__(self, trainer: "Trainer[Any]", sampler: Sampler | None = None) -> None:
        self._trainer, self._config, self._seed = trainer, trainer.config, trainer.strategy.seed
        check_sampler(sampler, self._config)
        self._given_sampler = sampler
        self.streams: dict[str, Stream[Any]] = {}
        self.eval_rows: Rows[Any] | None = None
        self.limit = trainer.position_limit
        self.step_size = self._config.batch_size
        """The rows or prompts in a step."""
        self.in_epochs = not self._config.max_steps
        """Whether the run's length follows from the number of rows."""
        self.metrics: dict[str, float] = {}
        """Those of the latest step, beside its updates'."""

    def load(self, data: Any, eval_data: Any, extra_data: Mapping[str, Any]) -> None:
        """Read what `fit` was given."""
        trainer = self._trainer
        rows, self.eval_rows = self._read(data, eval_data)
        self.streams = {"data": (EndlessStream if isinstance(rows, StreamedRows) else Stream)(rows, (self._seed,))}
        for name, extra in extra_data.items():
            rows = read_extra_rows(extra, trainer.tokenizer, self._config, self._seed, self.limit)
            self.streams[name] = Stream(rows, (self._seed, name.removesuffix("_data")))

    @property
    def data(self) -> dict[str, Rows[Any]]:
        """All rows, by the name of their setting."""
        evaluation = {} if self.eval_rows is None else {"eval_data": self.eval_rows}
        return {"data": self.streams["data"].rows} | evaluation | {name: s.rows for name, s in self.streams.items()}

    @property
    def evaluates(self) -> bool:
        """Whether `evaluate` has something to work on."""
        return self.eval_rows is not None

    def state_dict(self) -> dict[str, int]:
        """How many rows were drawn from each stream."""
        return {name: stream.drawn for name, stream in self.streams.items()}

    def load_state_dict(self, draws: Mapping[str, int]) -> None:
        """Go on from `state_dict`."""
        for name, stream in self.streams.items():
            stream.drawn = draws.get(name, 0)

    def last_step(self, position: Position) -> int:
        """The step at which a run that is at `position` is to end."""
        return self._steps() + self.in_epochs * position.offset

    @contextmanager
    def episode(self) -> Iterator[None]:
        """Around a step, with its evaluation and its logs. For callbacks that is an episode."""
        self._trainer.hooks.fire("on_episode_start", number := self._trainer.step)
        yield
        self._trainer.hooks.fire("on_episode_end", number)

    @abstractmethod
    def batches(self) -> Iterator[Batch]:
        """The next step's batches, one for each update."""

    @abstractmethod
    def evaluate(self) -> Evaluation | None:
        """Evaluate, if there is data for it."""

    @abstractmethod
    def steps_for(self, draws: int) -> int:
        """How many steps it takes to draw so many rows."""

    @abstractmethod
    def limit_tokens(self, cache_tokens: int, micro_batch_tokens: int) -> None:
        """Sample with at most so many tokens in the key-value cache from now on."""

    def settings(self) -> dict[str, Any]:
        """Settings whose values came from outside the config."""
        return {}

    def identity(self) -> Identity:
        """What decides the result beside the settings, the rows and the models, such as a reward's code."""
        return {}

    def to_store(self, world: World) -> Extras:
        """What a checkpoint needs beside `state_dict`. `world` has the ranks that are left."""
        return Extras()

    def restore(self, path: Path, manifest: Manifest) -> None:  # noqa: B027
        """Take that back, from a checkpoint of this same run."""

    def has_signal(self) -> bool:
        """Whether the step in progress has anything to learn from. Without that, a gradient is rounding alone."""
        return True

    def close(self) -> None:  # noqa: B027
        """The run is over."""

    @abstractmethod
    def _steps(self) -> int:
        """The length that the settings ask for."""

    def _read(self, data: Any, eval_data: Any) -> tuple[Rows[Any], Rows[Any] | None]:
        trainer = self._trainer
        return read_rows(trainer.algorithm, data, eval_data, trainer.tokenizer, self._config, self._seed, self.limit)


class RowSource(Source):
    """One step is one batch. An epoch's last batch is short, so that each epoch has every row once.

    If the rows are prompts, the actor completes them.
    """

    _worker: LocalWorker | None = None

    def load(self, data: Any, eval_data: Any, extra_data: Mapping[str, Any]) -> None:
        super().load(data, eval_data, extra_data)
        trainer, rows = self._trainer, self.streams["data"].rows
        self._in_epoch, self._caches = False, dict[bool, _Cache]()
        self._responder = self._worker = None
        if isinstance(rows[0], Prompt):
            sampler = self._given_sampler or make_sampler(self._config, trainer.model, trainer.tokenizer, trainer.world)
            options = {"tokenizer": trainer.tokenizer, "strategy": trainer.strategy, "limit": self.limit}
            self._responder = Responder(trainer.model, config=self._config, sampler=sampler, **options)
            responders = dict.fromkeys(("train", "evaluation"), self._responder)
            self._worker = LocalWorker(trainer.model, sampler, responders, trainer.world, ahead=False)
            trainer.model.add_stop_ids(self._config.stop_token_ids)
        draws = trainer.position.draws  # a second `fit` starts an epoch of its own
        draws["data"] = 0 if self._config.streaming else math.ceil(draws.get("data", 0) / len(rows)) * len(rows)

    def batches(self) -> Iterator[Batch]:
        trainer, stream = self._trainer, self.streams["data"]
        size, first_draw = stream.size, stream.drawn
        epoch, done = divmod(first_draw, size)
        if not self._in_epoch:
            trainer.hooks.fire("on_learn_epoch_start", epoch)
        batch = self._batch(stream.take(min(self._config.batch_size, size - done)), first_draw, training=True)
        trainer.logged |= {"tokens": batch.tokens} | (stream.metrics() or {"epoch": stream.drawn / size})
        yield batch
        self._in_epoch = stream.drawn % size != 0 and trainer.step + 1 < trainer.total_steps
        if not self._in_epoch:
            trainer.hooks.fire("on_learn_epoch_end", epoch)

    def evaluate(self) -> Evaluation | None:
        """Each term as if the evaluation rows were one batch."""
        if self.eval_rows is None:
            return None
        trainer, coefficients = self._trainer, dict[str, float]()
        sums, counts = defaultdict[str, float](float), defaultdict[str, float](float)
        for numbers in slices(len(self.eval_rows)):
            trainer.check_for_signal()
            batch = self._batch(numbers, numbers.start, training=False)
            with self._rewound():
                objectives = trainer.objectives_of(batch)
            means = trainer.run_objectives(objectives, learn=False) | (logged := trainer.take_logged())
            terms = {name: term for objective in objectives for name, term in objective.terms.items()}
            coefficients |= {name: term.coefficient for name, term in terms.items() if term.coefficient}
            for name, count in (dict.fromkeys(logged, len(numbers)) | {n: t.count for n, t in terms.items()}).items():
                sums[name] += means[name] * count
                counts[name] += count
        means = {name: sums[name] / counts[name] for name in sums}
        loss = sum(coefficient * means[name] for name, coefficient in coefficients.items())
        return Evaluation({"loss": loss} | means, -loss)

    def steps_for(self, draws: int) -> int:
        size, batch_size = self.streams["data"].size, self._config.batch_size
        epochs, done = divmod(draws, size)
        return (epochs + 1) * math.ceil(size / batch_size) - math.ceil((size - done) / batch_size)

    def limit_tokens(self, cache_tokens: int, micro_batch_tokens: int) -> None:
        if self._responder:
            self._responder.limit_tokens(cache_tokens, micro_batch_tokens)

    def close(self) -> None:
        if self._worker:
            self._worker.close()

    def _steps(self) -> int:
        per_epoch = math.ceil(len(self.streams["data"].rows) / self._config.batch_size)
        return self._config.max_steps or math.ceil(round((self._config.epochs or 1) * per_epoch, 9))

    @contextmanager
    def _rewound(self) -> Iterator[None]:
        """In here each stream gives its first rows. Training goes on from where it was."""
        draws = self.state_dict()
        self.load_state_dict({})
        try:
            yield
        finally:
            self.load_state_dict(draws)

    def _batch(self, numbers: Sequence[int], first_draw: int, training: bool) -> Batch:
        if self._worker is None:
            return Batch(
                self._groups(training, numbers), training, False, numbers, partial(self._cached, training, numbers)
            )
        prompts = [self._rows(training)[number] for number in numbers]
        job = Job(prompts, "train" if training else "evaluation", first_draw, self._trainer.step)
        samples = self._worker.draw(job).samples
        self._trainer.logged |= summarise_lengths(samples)
        return Batch(groups_of(samples), training, True, numbers)

    def _rows(self, training: bool) -> Any:
        return self.streams["data"] if training else self.eval_rows

    def _groups(self, training: bool, numbers: Sequence[int]) -> list[Group]:
        rows = self._rows(training)
        groups = readable([rows[number] for number in numbers], self._trainer.models)
        return groups if self._trainer.model.per_token else [group.last_turns() for group in groups]

    def _cached(self, training: bool, numbers: Sequence[int], score: Callable[[Sequence[Group]], Tensor]) -> Tensor:
        if training not in self._caches:
            size, batch_size = len(self.data["data" if training else "eval_data"]), self._config.batch_size
            order = drawn(size, 0, size, self._seed)
            first_epoch = (order[start : start + batch_size] for start in range(0, size, batch_size))
            self._caches[training] = _Cache(list(first_epoch if training else slices(size)))
        cache = self._caches[training]
        for unscored in cache.take_unscored(numbers):
            self._trainer.check_for_signal()
            groups = self._groups(training, unscored)
            by_row = score(groups).split([len(group.completions) for group in groups])
            cache.scores |= {number: scores.tolist() for number, scores in zip(unscored, by_row, strict=True)}
        return torch.tensor([value for number in numbers for value in cache.scores[number]])


class _Cache:
    """The scores of rows, by their number.

    A row's neighbours change its last bits. So it is always scored in the same one of `batches`, whenever it is
    first needed, and a resumed run, whose cache starts empty, gets what the unbroken run had.
    """

    def __init__(self, batches: list[Sequence[int]]) -> None:
        self._unscored = dict(enumerate(batches))
        self._batch_of = np.empty(sum(map(len, batches)), dtype=np.int64)
        for number, batch in enumerate(batches):
            self._batch_of[batch] = number
        self.scores: dict[int, list[float]] = {}

    def take_unscored(self, rows: Sequence[int]) -> list[Sequence[int]]:
        """The batches that the caller must score before it reads the scores of `rows`."""
        needed = np.unique(self._batch_of[rows]).tolist()
        return [self._unscored.pop(number) for number in needed if number in self._unscored]


def check_sampler(sampler: object, config: DataConfig) -> None:
    """Refuse what is no sampler, and one that would go unused."""
    if sampler is not None and not (isinstance(sampler, Sampler) and isinstance(config, SamplingConfig)):
        raise CoachError("sampler takes a `coach.sampling.Sampler`, and only for an algorithm that samples")
    if sampler is not None and getattr(config, "sampler", "") == "vllm":
        raise CoachError("a Sampler is given, and the settings name vLLM: keep one")


def read_rows(
    algorithm: Algorithm[Any],
    data: Any,
    eval_data: Any,
    tokenizer: PreTrainedTokenizerBase,
    config: DataConfig,
    seed: int,
    limit: int | None,
) -> tuple[Rows[Any], Rows[Any] | None]:
    """The rows to train on and to evaluate on, of the kind that `algorithm` reads."""
    if (kind := algorithm.rows) is None:
        found = isinstance(data[0], Prompt) if isinstance(data, Rows) else natural_kind(data, config) == "prompts"
        kind = "prompts" if found else "supervised"
    if kind == "prompts":
        return load_prompts(data, eval_data, tokenizer, config, seed=seed, limit=limit)
    if isinstance(config, SamplingConfig):
        idle = set(names_of(SamplingConfig, beyond=DataConfig)) - {"temperature"}
        config.refuse("on the data's own completions, since nothing is sampled", *sorted(idle))
    options = {"pairs": kind == "pairs", "labels": kind == "unpaired"}
    return load_groups(data, eval_data, tokenizer, config, seed=seed, limit=limit, **options)


def read_extra_rows(
    data: Any, tokenizer: PreTrainedTokenizerBase, config: DataConfig, seed: int, limit: int | None
) -> Rows[Group]:
    """An algorithm's `extra_data`. Settings that describe the main files do not apply to it."""
    plain = DataConfig(max_length=config.max_length, chat_template=config.chat_template, encoding=config.encoding)
    return load_groups(data, None, tokenizer, plain, seed=seed, pairs=False, limit=limit)[0]


def slices(size: int) -> Iterator[range]:
    """The numbers below `size`, a few at a time."""
    return (range(start, min(start + SLICE_ROWS, size)) for start in range(0, size, SLICE_ROWS))


def readable(groups: list[Group], models: Mapping[str, Scorer | PreparedModel]) -> list[Group]:
    """`groups`, if each of the `models` knows all their ids and has a position for each token."""
    rows = [
        np.concatenate([group.prefix, continuation.ids]) for group in groups for continuation in group.continuations
    ]
    lowest, highest, longest = min(map(np.min, rows)), max(map(np.max, rows)), max(map(len, rows))
    for role, model in models.items():
        if lowest < 0 or highest >= model.vocab_size:
            raise CoachError(
                f"a row has the id {lowest if lowest < 0 else highest}, but the {role} model knows the ids 0 to "
                f"{model.vocab_size - 1}: use its own tokenizer, or resize its embeddings for the added tokens"
            )
        if model.position_limit and longest > model.position_limit:
            raise CoachError(
                f"a row has {longest} tokens, but the {role} model takes {model.position_limit}: lower max_length"
            )
    return groups
