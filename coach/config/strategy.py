"""Where the weights live, and how they are updated."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, get_args

from coach.config.base import Config
from coach.errors import CoachError, is_out_of_memory

_TITLE = "These settings save memory:"
_SAVINGS = {
    "micro_batch_tokens": "fewer tokens in a forward pass, with the same results",
    "cache_tokens": "a smaller cache for sampling, with the same results",
    "gradient_checkpointing": "compute activations again, with the same results",
    "max_length": "a row is never split, so the longest one bounds a forward pass",
    "strategy": "fsdp splits weights, gradients and optimizer over the ranks",
    "context_parallel": "split a row's activations over ranks",
    "tensor_parallel": "split each layer over ranks, also for sampling",
    "precision": "bf16 halves activations and frozen models",
    "offload": "on GPUs, keep the optimizer and idle weights on the host",
    "lora_rank": "train small adapters, with no second model as the reference",
    "quantize": "with LoRA, nf4 holds the frozen weights in 4 bits",
    "dry_run": "estimate what a run needs, and list the settings with which it would fit",
}


@contextmanager
def with_memory_advice(settings: Config) -> Iterator[None]:
    """Add to an error for lack of memory those of `settings` that help. It replaces the note of an inner block."""
    try:
        yield
    except Exception as error:
        names = [name for name in _SAVINGS if hasattr(settings, name)]
        if is_out_of_memory(error) and names:
            error.__notes__ = [note for note in getattr(error, "__notes__", ()) if not note.startswith(_TITLE)]
            lines = (f"  {name}{_now(getattr(settings, name))}: {_SAVINGS[name]}" for name in names)
            error.add_note("\n".join([_TITLE, *lines]))
        raise


def _now(value: object) -> str:
    return f" (now {value})" if value else ""


StrategyName = Literal["auto", "naive", "ddp", "colossalai_gemini", "colossalai_zero2", "fsdp"]
Precision = Literal["auto", "fp32", "bf16", "fp16"]
Offloadable = Literal["optimizer", "parameters", "frozen"]
Offload = bool | Collection[Offloadable]
"""All that a strategy can offload, nothing, or the parts named."""

SPLITTING = ("fsdp", "colossalai_gemini")
"""The strategies that split weights over the ranks."""


class Mesh(NamedTuple):
    """The sizes of the axes that split a row or a model. The ranks that are left over form the data axis."""

    context: int = 1
    tensor: int = 1
    pipeline: int = 1

    @property
    def size(self) -> int:
        """The ranks that work on one micro-batch."""
        return self.context * self.tensor * self.pipeline

    @property
    def splits_model(self) -> bool:
        """Whether a rank has only a part of a layer, or only some layers. That takes FSDP."""
        return self.tensor * self.pipeline > 1

    def data(self, ranks: int) -> int:
        """The size of the data axis on so many ranks."""
        if ranks % self.size:
            raise CoachError(
                f"{self.flags()} needs a multiple of {self.size} ranks that learn, and there are {ranks}: start "
                f"{ranks + -ranks % self.size} with torchrun, or lower those sizes"
            )
        return ranks // self.size

    def settings(self) -> dict[str, Any]:
        """As keywords."""
        return {f"{axis}_parallel": size for axis, size in self._asdict().items()}

    def flags(self) -> str:
        """Those of the axes of more than one rank."""
        return " ".join(f"--{name} {size}" for name, size in self.settings().items() if size > 1)


@dataclass(frozen=True, kw_only=True)
class StrategyConfig(Config):
    """Strategy and precision."""

    strategy: StrategyName = "auto"
    """Where the weights live. auto is naive for one process, and for several ddp if that fits, and otherwise fsdp."""

    context_parallel: int = 1
    """Split each micro-batch's tokens over so many ranks, for rows whose activations do not fit on one."""

    tensor_parallel: int = 1
    """Split each layer's weights over so many ranks, also while they sample. It takes fsdp, and fast links."""

    pipeline_parallel: int = 1
    """Split the layers into so many stages. It takes fsdp, and suits slow links between hosts."""

    precision: Precision = "auto"
    """The type that models compute in; master weights are fp32. auto is bf16 where the hardware has it and
    otherwise fp32, but always half precision under Gemini."""

    seed: int = 42
    """Decides new weights, the order of the data and the sampled tokens."""

    initial_scale: float | None = None
    """The loss scale to start from. By default 65536 in fp16, and no scaling otherwise."""

    timeout: float = 1800
    """Seconds that a rank waits for the others before it gives up. The time that one spends in a reward, an environment
    or a callback does not count."""

    deterministic: bool = False
    """Use only deterministic GPU kernels, so that a resumed run repeats the unbroken one bit for bit."""

    tf32: bool = False
    """Let a GPU round the inputs of fp32 matrix products to ten bits, which makes them several times as fast."""

    compile: Literal["auto"] | bool = "auto"
    """Compile the models' passes. auto does so where it pays and the machine can. It changes speed and rounding."""

    offload: bool = False
    """Keep in the host's memory all that the strategy can, to save the GPU's. It changes memory and speed only."""

    offload_parts: list[Offloadable] = field(default_factory=list)
    """Offload only these: optimizer (master weights and moments), parameters (the weights of the models that train),
    frozen (the reference and reward models)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "seed")
        self.check_at_least(1, "initial_scale", *Mesh().settings())
        if self.mesh.splits_model and self.strategy not in ("auto", "fsdp"):
            raise CoachError(
                f"{self.strategy} has no tensor_parallel or pipeline_parallel: use --strategy fsdp, or "
                "context_parallel, which every strategy has"
            )
        self.check_positive("timeout")
        if self.strategy == "colossalai_gemini" and self.precision == "fp32":
            raise CoachError("Gemini has no fp32 mode: use bf16 or fp16, or another strategy")
        offloaded_parts(self.strategy_name(1), self.offload_parts)  # refuses parts that the strategy cannot offload

    @property
    def mesh(self) -> Mesh:
        """The three sizes."""
        return Mesh(self.context_parallel, self.tensor_parallel, self.pipeline_parallel)

    def strategy_name(self, ranks: int) -> str:
        """What `strategy` means on so many ranks, before it is known what fits."""
        if self.strategy != "auto":
            return self.strategy
        return "fsdp" if self.mesh.splits_model else "ddp" if ranks > 1 else "naive"


def offloaded_parts(strategy: str, offload: Offload) -> frozenset[Offloadable]:
    """What goes to the host under `strategy`. Those that split weights keep them and the optimizer in one place."""
    if isinstance(offload, bool):
        everything = frozenset(get_args(Offloadable) if offload else ())
        return everything if strategy in SPLITTING else everything - {"parameters"}
    parts: frozenset[Any] = frozenset([offload] if isinstance(offload, str) else offload)
    if unknown := parts.difference(get_args(Offloadable)):
        raise CoachError(f"cannot offload {min(unknown)!r}: choose from {', '.join(get_args(Offloadable))}")
    if strategy in SPLITTING:
        return parts | {"optimizer", "parameters"} if parts - {"frozen"} else parts
    if "parameters" in parts:
        raise CoachError(f"{strategy} cannot offload parameters: use {' or '.join(SPLITTING)}, or leave that part out")
    return parts


@dataclass(frozen=True, kw_only=True)
class DryRunConfig(Config):
    """Whether the run fits."""

    dry_run: bool = False
    """Check the data and the settings, print the memory and disk that a run needs, and stop before loading."""

    dry_run_ranks: int | None = None
    """The number of ranks that a dry run plans for. By default, those that were started."""

    dry_run_gpu_gib: float | None = None
    """Let a dry run plan for GPUs of this many GiB, and not for this machine."""

    check_memory: bool = True
    """Refuse to start a run that cannot fit in memory."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_positive("dry_run_ranks", "dry_run_gpu_gib")
        if (self.dry_run_ranks or self.dry_run_gpu_gib) and not self.dry_run:
            raise CoachError("dry_run_ranks and dry_run_gpu_gib have no effect without dry_run: add that")


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Config):
    """The optimizer, AdamW."""

    _full_lr = 2e-5

    lr: float | None = None
    """The learning rate at the schedule's peak. By default 2e-5, and ten times that under LoRA."""

    adam_beta1: float = 0.9
    """The decay of Adam's mean gradient."""

    adam_beta2: float = 0.999
    """The decay of Adam's mean squared gradient."""

    adam_eps: float = 1e-8
    """Added to Adam's denominator."""

    weight_decay: float = 0.0
    """Decoupled weight decay. Biases and normalisation weights get none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_at_least(0, "lr", "weight_decay", "adam_beta1", "adam_beta2")
        self.check_positive("adam_eps")
        if max(self.adam_beta1, self.adam_beta2) >= 1:
            raise CoachError(f"adam_beta1 and adam_beta2 must be below 1, not {self.adam_beta1} and {self.adam_beta2}")

    def lr_for(self, *, lora: bool) -> float:
        """`lr`, or its default for a model with or without LoRA adapters."""
        return default_lr(self._full_lr, lora=lora) if self.lr is None else self.lr


def default_lr(full: float, *, lora: bool) -> float:
    """The default rate of a job that trains all weights at `full`. Adapters start from nothing, and need more."""
    return round(10 * full, 12) if lora else full
