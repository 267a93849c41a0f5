"""The interface that all strategies share."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from transformers import set_seed

from coach.config.model import ExportDtype
from coach.config.strategy import SPLITTING, Offload, Precision, StrategyConfig, StrategyName, offloaded_parts
from coach.errors import CoachError
from coach.keys import derive_key
from coach.models import lora, stored, tuning
from coach.models.scorer import Scorer
from coach.runs.folder import new_run_folder
from coach.strategies import exporting, limits, loading, saving
from coach.strategies.adam import ShardAdam
from coach.strategies.engine import Engine
from coach.strategies.host import make_room
from coach.strategies.offload import VisitingEngine
from coach.strategies.precision import DTYPES, is_native
from coach.strategies.prepared import PreparedModel, PreparedOptimizer
from coach.strategies.replicated import LocalEngine
from coach.strategies.world import World


class Strategy:
    """Decides where the weights live. Building one seeds every rank alike. Every rank calls every method.

    `offload` keeps state in the host's memory: all that the strategy can, or some of "optimizer", "parameters" and
    "frozen".
    """

    name: StrategyName
    _engine: type[Engine]

    def __init__(
        self,
        seed: int = 42,
        precision: Precision = "auto",
        *,
        initial_scale: float | None = None,
        timeout: float = 1800,
        offload: Offload = False,
    ) -> None:
        StrategyConfig(  # for its checks
            strategy=self.name, seed=seed, precision=precision, initial_scale=initial_scale, timeout=timeout
        )
        self.seed, self._initial_scale = seed, initial_scale
        self.offloaded = offloaded_parts(self.name, offload)
        self.world = self._join(timeout)
        self.precision = self._default_precision() if precision == "auto" else precision
        if len(set(self.world.all_gather(seed))) > 1:
            raise CoachError(
                "the ranks were given different seeds: give all the same one. Their samples will still differ"
            )
        self.precision = self.world.all_gather(self.precision)[0]  # hosts may differ in what `auto` finds
        set_seed(derive_key(seed) % 2**32)
        self.world.warn(*limits.of_offload(self.name, offload, self.device.type))

    def _join(self, timeout: float) -> World:
        return World.join(timeout)

    def _default_precision(self) -> Precision:
        return "bf16" if is_native(torch.bfloat16, self.world.device) else "fp32"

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
        tuning.check_preparable(model, self.name, trains=optimizer is not None)
        shapes = [(name, tuple(parameter.shape)) for name, parameter in model.named_parameters()]
        if any(other != shapes for other in self.world.all_gather(shapes)):
            raise CoachError("the ranks built different models: each must prepare the same ones, in the same order")
        adam = None if optimizer is None else ShardAdam(optimizer)
        # A weight takes 4 bytes in fp32, and 16 with its gradient and Adam's two moments.
        make_room(sum(p.numel() * (16 if adam and p.requires_grad else 4) for p in model.parameters()))
        offload = ("optimizer" if adam else "frozen") in self.offloaded
        split = self.name in SPLITTING and self.world_size > 1 and isinstance(model, Scorer) and not whole
        unsplit = VisitingEngine if offload else LocalEngine
        kind = self._engine if adam or split else unsplit
        engine = kind(model, adam, self.world, DTYPES[self.precision], offload)
        self.world.warn(*limits.of_engine(self.name, engine))
        for parameter in model.parameters():
            vars(parameter)["_coach_prepared"] = True
        prepared = PreparedModel(engine)
        return prepared if optimizer is None else (prepared, PreparedOptimizer(engine, self._initial_scale))

    def backward(self, loss: Tensor, model: nn.Module, optimizer: Optimizer) -> None:
        """Add the gradient of `loss`, averaged over the ranks. Each model needs a loss and a call of its own."""
        prepared_optimizer(optimizer, model).backward(loss)

    def optimizer_step(self, optimizer: Optimizer, max_grad_norm: float | None = None) -> float:
        """Clip, update and drop the gradients. Returns their norm; if that is not finite, nothing was updated."""
        return prepared_optimizer(optimizer).step(max_grad_norm=max_grad_norm)

    def save_model(
        self,
        model: nn.Module,
        path: str | Path,
        only_rank0: bool = False,
        tokenizer: Any = None,
        dtype: ExportDtype = "fp32",
    ) -> None:
        """Write a state dict if `path` ends in .pt, and otherwise a transformers folder with LoRA merged.

        Without `only_rank0`, ranks that name different paths each write their own. `dtype` is for a folder.
        """
        if (path := Path(path)).suffix == ".pt":
            saving.save_file(self.world, path, only_rank0, lambda keep: saving.weights_of(model, keep))
        else:
            writes = saving.is_writer(self.world, path, only_rank0)
            exporting.write_model(self.world, model, path, tokenizer, writes, saving.joining, dtype=dtype)

    def save_adapter(
        self,
        model: nn.Module,
        path: str | Path,
        only_rank0: bool = False,
        tokenizer: Any = None,
        dtype: ExportDtype = "fp32",
    ) -> None:
        """Write the LoRA adapter of `model` as a folder that PEFT opens."""
        scorer = saving.scorer_of(model)
        if not any(layer.lora_A.requires_grad for layer in lora.adapters(scorer).values()):
            raise CoachError("this model trains no LoRA adapter: save it with `save_model`")
        writes = saving.is_writer(self.world, Path(path), only_rank0)
        exporting.write_adapter(self.world, model, Path(path), tokenizer, writes, saving.joining, dtype=dtype)

    def load_model(self, model: nn.Module, path: str | Path, map_location: Any = None, strict: bool = True) -> None:
        """Read what `save_model` or `save_adapter` wrote. The weights go where `model` has them, whatever
        `map_location` says."""
        loading.load_model(self.world, Path(path), model, strict)

    def save_optimizer(self, optimizer: Optimizer, path: str | Path, only_rank0: bool = False) -> None:
        """Write the whole optimizer state to one file, which loads under any strategy and rank count."""
        saving.save_file(self.world, Path(path), only_rank0, prepared_optimizer(optimizer).state_dict)

    def load_optimizer(self, optimizer: Optimizer, path: str | Path, map_location: Any = None) -> None:
        """Read what `save_optimizer` wrote."""
        prepared = prepared_optimizer(optimizer)
        self.world.each(lambda: prepared.load_state_dict(loading.read_file(Path(path))))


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
    """Those of `strategy`. Without one, this process alone and the default seed."""
    return (strategy.world, strategy.seed) if strategy else (World.alone(), StrategyConfig.seed)
