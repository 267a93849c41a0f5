"""The tokens in a micro-batch and in the sampler's cache, and whether to compile, for models that are loaded."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from coach.config.training import TrainConfig
from coach.data import Group, Rows
from coach.models.scorer import Scorer
from coach.models.sizes import sizes_of_loaded
from coach.runs.folder import RunFolder
from coach.strategies import Strategy
from coach.strategies.base import world_and_seed
from coach.strategies.prepared import PreparedModel, unwrap
from coach.strategies.recovery import MicroBatchTooLarge
from coach.strategies.world import World
from coach.trainers import choosing
from coach.trainers.estimate import MemoryEstimate
from coach.trainers.memory import AFTER_LOADING, ALWAYS, Choices, Lengths, Machine, Model, Sampling, Workload
from coach.trainers.starting import StoredRun

if TYPE_CHECKING:
    from coach.trainers.trainer import Trainer

T = TypeVar("T")

_BEFORE_FIT = 4096


class MicroBatchSize:
    """The most tokens in a micro-batch, which shrinks when a pass runs out of memory."""

    def __init__(self, tokens: int, world: World) -> None:
        self.tokens, self._world = tokens, world

    def run(self, work: Callable[[int], T]) -> T:
        """What `work` gives for the largest size at which it finishes. Every rank calls it."""
        while True:
            try:
                return work(self.tokens)
            except MicroBatchTooLarge as error:
                if not error.smaller:
                    raise
                self.tokens = error.smaller
                cause = str(error).partition(":")[0]
                self._world.warn(
                    f"{cause}, so the batch starts again with micro_batch_tokens {self.tokens}, which stays"
                )


class Budgets:
    """A trainer's. Every rank calls every method."""

    def __init__(self, trainer: "Trainer[Any]") -> None:
        self._trainer, self._chosen = trainer, trainer.config.micro_batch_tokens or _BEFORE_FIT

    @property
    def micro_batch_tokens(self) -> int:
        """A size that was lowered is part of the position, so that a resume repeats each step at the size it had."""
        lowered = self._trainer.position.lowered
        return lowered["to"] if lowered.get("from") == self._chosen else self._chosen

    def run(self, work: Callable[[int], T]) -> T:
        """What `work` gives for the size of a micro-batch."""
        size = MicroBatchSize(self.micro_batch_tokens, self._trainer.world)
        result = size.run(work)
        if size.tokens != self.micro_batch_tokens:
            self._trainer.position.lowered = {"from": self._chosen, "to": size.tokens}
        return result

    def choose(self, previous: StoredRun) -> list[str]:
        """Settle what the config leaves open, and note it in the run's folder. Gives the lines that say so."""
        trainer, config = self._trainer, self._trainer.config
        # A run without a folder resumes through resume_from, and has only its checkpoint to go by.
        stored = (previous.record or {} if config.output else previous.state.get("position", {})).get("chosen")
        estimate = self._estimate(stored)
        self._chosen = estimate.choices.micro_batch_tokens
        if estimate.workload.samples:
            trainer.source.limit_tokens(estimate.choices.cache_tokens, self.micro_batch_tokens)
        values = choosing.chosen(estimate, config) | self._compile(estimate, stored, previous.resumes)
        trainer.position.chosen = record = values | choosing.layout_of(estimate.machine)
        if config.output:
            trainer.world.once(partial(RunFolder(config.output).note, chosen=record))
        lowered = f"micro_batch_tokens is {self.micro_batch_tokens} since the run ran out of memory"
        return [*choosing.announcement(values, stored), *[lowered] * (self.micro_batch_tokens < self._chosen)]

    def _compile(self, estimate: MemoryEstimate, stored: choosing.Values | None, resumes: bool) -> dict[str, bool]:
        """Compile the models if that is wanted. Gives the choice, if there was one to make."""
        trainer, wanted = self._trainer, self._trainer.strategy.compile
        if automatic := wanted == "auto":
            steps = 0 if resumes and not stored else trainer.total_steps - trainer.step  # the first release did not
            wanted = choosing.compiling_pays(estimate, steps, stored)
            if wanted and (error := trainer.strategy.compiler_error()):
                trainer.world.warn(f"compiling would make this run faster, but does not work here: {error}")
                wanted = False
        for model in trainer.models.values() if wanted else ():
            if isinstance(model, PreparedModel):
                model.engine.compile()
        return {"compile": bool(wanted)} if automatic else {}

    def _estimate(self, stored: choosing.Values | None) -> MemoryEstimate:
        trainer, config, source = self._trainer, self._trainer.config, self._trainer.source
        rows, models = source.data["data"], list(_models(trainer.models, trainer.optimizers))
        for number, model in enumerate(models):
            if getattr(trainer.algorithm.models.get(model.role), "same_vocabulary", False):
                models[number] = replace(model, gives_logits=True)
        lengths = Lengths.of(config, rows, len(source.eval_rows or ()), source.limit, source.step_size)
        fixed = choosing.given(config) | {"gradient_checkpointing": models[0].checkpoints}
        stepped = any(optimizer.engine.adam.steps for optimizer in trainer.optimizers.values())
        workload = Workload(models, not isinstance(rows[0], Group), lengths, sampling=Sampling.of(config))
        return _choose(workload, trainer.strategy, fixed, stored, stepped)


def scoring_size(
    tokens: int | None, models: Mapping[str, Scorer | PreparedModel], rows: Rows[Group], strategy: Strategy | None
) -> MicroBatchSize:
    """For passes of `models` over `rows` without gradients: `tokens`, or by default the fastest size that fits."""
    TrainConfig(micro_batch_tokens=tokens)  # for its check
    if tokens is None:
        lengths = Lengths.of(TrainConfig(batch_size=min(len(rows), 2**20)), rows)
        tokens = _choose(Workload(list(_models(models)), False, lengths), strategy, {}).choices.micro_batch_tokens
    return MicroBatchSize(tokens, world_and_seed(strategy)[0])


def _models(models: Mapping[str, Any], trained: Iterable[str] = ()) -> Iterable[Model]:
    """Each of `models` once: under LoRA the actor is its own reference."""
    first_roles = {id(model): role for role, model in reversed(list(models.items()))}
    for role, model in models.items():
        if first_roles[id(model)] == role:
            module, engine = unwrap(model), getattr(model, "engine", None)
            shapes = engine.shapes if engine else {name: p.shape for name, p in module.named_parameters()}
            sizes = sizes_of_loaded(
                module.model if isinstance(module, Scorer) else module,
                {name: shape.numel() for name, shape in shapes.items()},
                engine.trained if engine else (),
                actor=getattr(module, "kind", "") == "actor",
            )
            checkpoints = isinstance(module, Scorer) and module.checkpoints
            yield Model(role, sizes, role in trained, checkpoints, whole=not (engine and engine.splits_weights))


def _choose(
    workload: Workload,
    strategy: Strategy | None,
    fixed: choosing.Values,
    stored: choosing.Values | None = None,
    stepped: bool = False,
) -> MemoryEstimate:
    world, name = world_and_seed(strategy)[0], strategy.name if strategy else "naive"
    if strategy:
        workload = replace(workload, precision=strategy.precision, offload=strategy.offloaded, mesh=world.mesh)
    # The models' state is on the device already. It is in the estimate, so it must count as available.
    parts = MemoryEstimate(workload, Machine.find(world.size), Choices(name, False, 1, 1)).parts
    times = (ALWAYS, AFTER_LOADING) if stepped else (ALWAYS,)
    machine = Machine.of(world, resident=sum(part.bytes for part in parts if part.when in times and not part.on_host))
    return world.once(lambda: choosing.choose(workload, machine, {**fixed, "strategy": name}, stored))
