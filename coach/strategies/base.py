"""The strategies: the interface that they share, the table of their names, and what each cannot split or offload."""

import logging
import os
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from coach.config.model import ExportDtype
from coach.config.strategy import SPLITTING, Mesh, Offload, Precision, StrategyConfig, StrategyName, offloaded_parts
from coach.errors import CoachError
from coach.keys import derive_key
from coach.models import lora, stored
from coach.models.compiling import compiler_error
from coach.models.parallel.limits import MeshLimits
from coach.models.scorer import Scorer
from coach.runs.folder import new_run_folder
from coach.strategies import colossal_compat, model_files
from coach.strategies.adam import ShardAdam
from coach.strategies.colossal import GeminiEngine, Zero2Engine
from coach.strategies.engine import Engine
from coach.strategies.hardware import DTYPES, is_native, keep_freed_memory, make_room
from coach.strategies.prepared import PreparedModel, PreparedOptimizer
from coach.strategies.split_engine import SplitEngine
from coach.strategies.torch_engines import DDPEngine, FSDPEngine, LocalEngine, OffloadedEngine
from coach.strategies.world import World, launched_ranks

log = logging.getLogger(__name__)


class Strategy:
    """Decides where the weights live. Building one seeds every rank alike. Every rank calls every method.

    `offload` keeps state in the host's memory: all that the strategy can, or some of "optimizer", "parameters" and
    "frozen". The three `*_parallel` sizes are the settings of those names.
    """

    name: StrategyName
    compile: Literal["auto"] | bool = "auto"
    """Whether trainers compile their models."""

    def __init__(
        self,
        seed: int = 42,
        precision: Precision = "auto",
        *,
        initial_scale: float | None = None,
        timeout: float = 1800,
        offload: Offload = False,
        context_parallel: int = 1,
        tensor_parallel: int = 1,
        pipeline_parallel: int = 1,
    ) -> None:
        mesh = Mesh(context_parallel, tensor_parallel, pipeline_parallel)
        StrategyConfig(  # for its checks
            strategy=self.name,
            seed=seed,
            precision=precision,
            initial_scale=initial_scale,
            timeout=timeout,
            **mesh.settings(),
        )
        mesh.data(launched_ranks())
        self.seed, self._initial_scale = seed, initial_scale
        self._engine_class = STRATEGIES[self.name].engine
        self.offloaded = offloaded_parts(self.name, offload)
        self.world = self._join(timeout, mesh)
        self.precision = self._default_precision() if precision == "auto" else precision
        if len(set(self.world.all_gather(seed))) > 1:
            raise CoachError(
                "the ranks were given different seeds: give all the same one. Their samples will still differ"
            )
        self.precision = self.world.all_gather(self.precision)[0]  # hosts may differ in what `auto` finds
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):  # transformers' `set_seed` imports PEFT
            set_seed(derive_key(seed) % 2**32)
        self.world.warn(*offload_warnings(self.name, offload, self.device.type))

    def _join(self, timeout: float, mesh: Mesh) -> World:
        return World.join(timeout, mesh=mesh)

    def _default_precision(self) -> Precision:
        if is_native(torch.bfloat16, self.device):
            return "bf16"
        if not self._engine_class.needs_half_precision:
            return "fp32"
        return "bf16" if self.device.type == "cpu" else "fp16"

    @property
    def rank(self) -> int:
        """This process's number, from 0."""
        return self.world.rank

    @property
    def world_size(self) -> int:
        """The number of processes."""
        return self.world.size

    @property
    def device(self) -> torch.device:
        """The device that this process computes on."""
        return self.world.device

    def alone(self) -> "Strategy":
        """One with this seed and precision that holds whole models on the device, and talks to no other rank."""
        alone = object.__new__(NaiveStrategy)
        vars(alone).update(vars(self), name="naive", world=World.alone(), offloaded=frozenset())
        alone._engine_class = LocalEngine
        return alone

    def compiler_error(self) -> str | None:
        """Why some rank cannot compile models, or None. Finding out takes seconds."""
        emulated = self.device.type == "cpu" and not is_native(DTYPES[self.precision], self.device)
        lacking = f"the processor has no {self.precision}"
        return next(filter(None, self.world.each(lambda: lacking if emulated else compiler_error(self.device))), None)

    def model_init_context(self) -> AbstractContextManager[None]:
        """Build models in here. Pretrained weights stay in their files until `prepare` reads each rank's part."""
        return stored.keeping()

    def new_run_folder(self, name: str) -> str:
        """A new folder under runs/, the same on every rank."""
        return self.world.once(lambda: new_run_folder(name))

    def prepare(self, *items: nn.Module | tuple[nn.Module, Optimizer], whole: bool = False) -> Any:
        """Take over (model, optimizer) pairs to train, and lone models to freeze, giving all rank 0's weights.

        Returns them in the same order and shape. Use what it returns: the objects given are no longer whole.
        Gemini and FSDP split a frozen actor, critic or reward model too. With `whole` they do not, so that one rank
        may call it alone.
        """
        pairs = [item if isinstance(item, tuple | list) else (item,) for item in items]
        with self.world.naming_lost_ranks():
            prepared = [self._prepare(*pair, whole=whole) for pair in pairs]
        return prepared[0] if len(prepared) == 1 else prepared

    def _prepare(self, model: nn.Module, optimizer: Optimizer | None = None, *, whole: bool) -> Any:
        if not isinstance(model, nn.Module):
            raise CoachError(f"`prepare` takes models and (model, optimizer) pairs, not {type(model).__name__}")
        if any(hasattr(parameter, "_coach_prepared") for parameter in model.parameters()):
            raise CoachError("this model, or a part of it, is prepared already: `deepcopy` it before `prepare`")
        lora.check_preparable(model, self.name, trains=optimizer is not None)
        shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
        if any(other != shapes for other in self.world.all_gather(shapes)):
            raise CoachError("the ranks built different models: each must prepare the same ones, in the same order")
        adam = None if optimizer is None else ShardAdam(optimizer)
        # A weight takes 4 bytes in fp32, and 16 with its gradient and Adam's two moments.
        make_room(sum(p.numel() * (16 if adam and p.requires_grad else 4) for p in model.parameters()))
        offload = ("optimizer" if adam else "frozen") in self.offloaded
        splits = self._engine_class.splits_weights and self.world_size > 1
        engine_class = self._engine_class
        if not adam and not (splits and isinstance(model, Scorer) and not whole):
            engine_class = OffloadedEngine if offload else LocalEngine
        mesh, arguments = self._mesh_for(model, bool(adam), whole), (adam, self.world, DTYPES[self.precision], offload)
        if isinstance(model, Scorer) and mesh.splits_model:
            engine: Engine = SplitEngine(model, *arguments, mesh=mesh)
        else:
            engine = engine_class(model, *arguments)
        if isinstance(model, Scorer) and mesh.context > 1:
            model.context = self.world.context
        if adam and lora.adapters(model):
            self.world.warn(*lora_warnings(self.name, self.world_size, offload))
        if not adam and splits and isinstance(model, PreTrainedModel):
            kind = type(model).__name__
            self.world.warn(f"{self.name} cannot split the {kind}, so each rank holds all of it; it can be offloaded")
        for parameter in model.parameters():
            vars(parameter)["_coach_prepared"] = True
        prepared = PreparedModel(engine)
        return prepared if optimizer is None else (prepared, PreparedOptimizer(engine, self._initial_scale))

    def _mesh_for(self, model: nn.Module, trains: bool, whole: bool) -> Mesh:
        """The axes over which `model` is split. One that trains must use them all."""
        if (mesh := self.world.mesh).size == 1 or (whole and not trains):
            return Mesh()
        if not isinstance(model, Scorer):
            if trains:
                raise CoachError(f"{mesh.flags()} takes an Actor, a Critic or a RewardModel to train")
            return Mesh()
        limits = MeshLimits.of(model.model, model.has_plain_head)
        if trains:
            limits.check(mesh, model.kind)
        elif (usable := limits.usable(mesh)) != mesh:
            self.world.warn(f"the frozen {limits.family} model is split by {usable.flags() or 'no axis'} of the mesh")
        return limits.usable(mesh)

    def backward(self, loss: Tensor, model: nn.Module, optimizer: Optimizer) -> None:
        """Add the gradient of `loss`, averaged over the data axis. Each model needs its own loss and call."""
        prepared_optimizer(optimizer, model).backward(loss)

    def optimizer_step(self, optimizer: Optimizer, max_grad_norm: float | None = None) -> float:
        """Clip, update and drop the gradients. Returns their norm; if that is not finite, nothing was updated."""
        return prepared_optimizer(optimizer).step(max_grad_norm=max_grad_norm)

    def save_model(
        self,
        model: nn.Module,
        path: str | Path,
        only_rank0: bool = False,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dtype: ExportDtype = "fp32",
    ) -> None:
        """Write a state dict if `path` ends in .pt, and otherwise a transformers folder with LoRA merged.

        Without `only_rank0`, ranks that name different paths each write their own. `dtype` is for a folder.
        """
        if (path := Path(path)).suffix == ".pt":
            model_files.save_file(self.world, path, only_rank0, lambda keep: model_files.weights_of(model, keep))
        else:
            writes = model_files.is_writer(self.world, path, only_rank0)
            model_files.write_model(self.world, model, path, tokenizer, writes, model_files.staging_into, dtype=dtype)

    def save_adapter(
        self,
        model: nn.Module,
        path: str | Path,
        only_rank0: bool = False,
        tokenizer: PreTrainedTokenizerBase | None = None,
        dtype: ExportDtype = "fp32",
    ) -> None:
        """Write the LoRA adapter of `model` as a folder that PEFT opens."""
        scorer = model_files.scorer_of(model)
        if not any(layer.lora_A.requires_grad for layer in lora.adapters(scorer).values()):
            raise CoachError("this model trains no LoRA adapter: save it with `save_model`")
        writes = model_files.is_writer(self.world, Path(path), only_rank0)
        model_files.write_adapter(
            self.world, model, Path(path), tokenizer, writes, model_files.staging_into, dtype=dtype
        )

    def load_model(self, model: nn.Module, path: str | Path, map_location: object = None, strict: bool = True) -> None:
        """Read what `save_model` or `save_adapter` wrote. The weights go where `model` has them, whatever
        `map_location` says."""
        model_files.load_model(self.world, Path(path), model, strict)

    def save_optimizer(self, optimizer: Optimizer, path: str | Path, only_rank0: bool = False) -> None:
        """Write the whole optimizer state to one file, which loads under any strategy and rank count."""
        model_files.save_file(self.world, Path(path), only_rank0, prepared_optimizer(optimizer).state_dict)

    def load_optimizer(self, optimizer: Optimizer, path: str | Path, map_location: object = None) -> None:
        """Read what `save_optimizer` wrote."""
        prepared = prepared_optimizer(optimizer)
        self.world.each(lambda: prepared.load_state_dict(model_files.read_file(Path(path))))


class NaiveStrategy(Strategy):
    """Plain torch, meant for one process. Several each keep a whole copy and average the gradients after backward."""

    name = "naive"

    def _join(self, timeout: float, mesh: Mesh) -> World:
        return World.join(timeout, mesh=mesh) if launched_ranks() > 1 else World.alone()


class DDPStrategy(Strategy):
    """torch's DDP: a whole copy on every rank, with the gradients averaged during backward."""

    name = "ddp"


class FSDPStrategy(Strategy):
    """torch's FSDP2: weights, gradients and optimizer state are split, a frozen LoRA base included."""

    name = "fsdp"


class ColossalAIStrategy(Strategy):
    """Stage 3 is Gemini, which splits weights, gradients and optimizer state. Stage 2 splits the last two.

    The placement "cpu" offloads the optimizer, and under Gemini the parameters.
    """

    def __init__(
        self,
        stage: int = 3,
        placement_policy: str = "cuda",
        precision: Precision = "auto",
        initial_scale: float | None = None,
        *,
        seed: int = 42,
        timeout: float = 1800,
        offload: Offload = False,
        **mesh: int,
    ) -> None:
        if stage not in (2, 3):
            raise CoachError(f"stage must be 2 (ZeRO-2) or 3 (Gemini), not {stage!r}")
        if placement_policy not in ("cuda", "cpu"):
            raise CoachError(
                f"placement_policy {placement_policy!r} is not supported: use 'cuda', which keeps the shards on "
                "the device that computes, be it a GPU or the CPU, or 'cpu', which offloads them"
            )
        colossal_compat.installed_version()
        self.stage = stage
        self.name = "colossalai_gemini" if stage == 3 else "colossalai_zero2"
        if placement_policy == "cpu" and offload is not True:
            offload = [*offloaded_parts(self.name, offload), *offloaded_parts(self.name, ["optimizer"])]
        super().__init__(seed, precision, initial_scale=initial_scale, timeout=timeout, offload=offload, **mesh)


class StrategyEntry(NamedTuple):
    """A strategy's engine for the models that train, and what builds the strategy from `Strategy`'s keywords."""

    engine: type[Engine]
    build: Callable[..., Strategy]


STRATEGIES = {
    "naive": StrategyEntry(LocalEngine, NaiveStrategy),
    "ddp": StrategyEntry(DDPEngine, DDPStrategy),
    "fsdp": StrategyEntry(FSDPEngine, FSDPStrategy),
    "colossalai_gemini": StrategyEntry(GeminiEngine, partial(ColossalAIStrategy, stage=3)),
    "colossalai_zero2": StrategyEntry(Zero2Engine, partial(ColossalAIStrategy, stage=2)),
}


def make_strategy(config: StrategyConfig) -> Strategy:
    """The strategy that `config` names. It also sets the process up for training, as the commands do."""
    if not torch.cuda.is_available():
        keep_freed_memory()
    if config.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if config.tf32 and not torch.cuda.is_available():
        log.warning("tf32 changes nothing without a GPU")
    elif config.tf32:
        torch.set_float32_matmul_precision("high")
    strategy = STRATEGIES[config.strategy_name(launched_ranks())].build(
        seed=config.seed,
        precision=config.precision,
        initial_scale=config.initial_scale,
        timeout=config.timeout,
        offload=config.offload_parts or config.offload,
        **config.mesh.settings(),
    )
    strategy.compile = config.compile
    if config.compile is True and (error := strategy.compiler_error()):
        raise CoachError(f"compile is true, but nothing can be compiled here: {error}\nUse --compile auto or false")
    return strategy


def offload_warnings(strategy: str, offload: Offload, device: str) -> list[str]:
    """Warnings about where `offload` does less, or more, than its name says."""
    parts, notes = offloaded_parts(strategy, offload), []
    if offload is True and "parameters" not in parts:
        notes.append(f"{strategy} cannot offload the weights of a model that trains: {' and '.join(SPLITTING)} can")
    if not isinstance(offload, bool) and any(part not in offload for part in parts):
        notes.append(f"{strategy} offloads the optimizer and the parameters together")
    if parts and device == "cpu":
        notes.append("offloading saves nothing without a GPU: the CPU computes in the host's memory")
    return notes


def lora_warnings(strategy: str, ranks: int, offload: bool) -> list[str]:
    """A warning if a strategy that splits weights leaves those under LoRA whole. `offload` is for the parameters."""
    engine = STRATEGIES[strategy].engine
    if not engine.splits_weights or engine.splits_lora_base or (ranks == 1 and not offload):
        return []
    return [f"{strategy} cannot split or offload the frozen weights under LoRA, so each device has all: fsdp can"]


def prepared_optimizer(optimizer: Optimizer, model: nn.Module | None = None) -> PreparedOptimizer:
    """`optimizer`, if it came out of `prepare`, and with `model`."""
    if not isinstance(optimizer, PreparedOptimizer) or not (
        model is None or getattr(model, "engine", None) is optimizer.engine
    ):
        raise CoachError(
            "this model and optimizer were not prepared together: use the pair that "
            "`model, optimizer = strategy.prepare((model, optimizer))` returns"
        )
    return optimizer


def world_and_seed(strategy: Strategy | None) -> tuple[World, int]:
    """The world and the seed of `strategy`. Without one, this process alone and the default seed."""
    return (strategy.world, strategy.seed) if strategy else (World.alone(), StrategyConfig.seed)
