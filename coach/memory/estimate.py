"""From a job to its peak memory, and to whether that fits."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

from coach.config.model import TuningConfig, loading_pretrain
from coach.errors import CoachError
from coach.memory.job import GIB, Job, Machine
from coach.memory.parts import AFTER_LOADING, ALWAYS, LOADING, Model, Part, Reckoning
from coach.models.sizes import Sizes, sizes_of
from coach.rewards.loading import critic_source, is_classifier

ERROR = 0.25
"""The share of an estimate that may not be needed after all."""


@dataclass(frozen=True)
class MemoryEstimate:
    """What each rank needs. Its text is a table by part."""

    job: Job
    machine: Machine
    parts: list[Part]

    @property
    def device_bytes(self) -> int:
        """A rank's peak on the device that it computes on. On a CPU that is all its memory."""
        return self._peak(part for part in self.parts if not self._apart(part))[0]

    @property
    def host_bytes(self) -> int:
        """A rank's peak in the host's memory, beside a GPU. 0 without one."""
        return self._peak(filter(self._apart, self.parts))[0]

    @property
    def fits(self) -> bool:
        """Whether the estimate is within the memory that there is."""
        return self.load() <= 1

    def demands(self) -> list[tuple[str, float, float]]:
        """For each memory of known size: its name, the bytes needed in it, and those that it has."""
        machine, ranks = self.machine, self.machine.ranks_on_host
        hosted = [part for part in self.parts if part.on_host or machine.gpu_bytes is None]
        together = self._peak(part if part.once else replace(part, bytes=part.bytes * ranks) for part in hosted)[0]
        host = "the host" + (f", for its {ranks} ranks together" if ranks > 1 else "")
        both = [("each GPU", self.device_bytes, machine.gpu_bytes), (host, together, machine.host_bytes)]
        return [(name, needed, there) for name, needed, there in both if there is not None]

    def load(self) -> float:
        """The share that is needed of the fullest memory."""
        return max((needed / there for _, needed, there in self.demands()), default=0)

    def _apart(self, part: Part) -> bool:
        return part.on_host and self.machine.gpu_bytes is not None

    @staticmethod
    def _peak(parts: Iterable[Part]) -> tuple[int, str]:
        """The most that is held at one time, and that time."""
        sums = {ALWAYS: 0.0, AFTER_LOADING: 0.0, LOADING: 0.0}
        for part in parts:
            sums[part.when] = sums.get(part.when, 0) + part.bytes
        always, later = sums.pop(ALWAYS), sums[AFTER_LOADING]
        totals = {when: size + (0 if when in (LOADING, AFTER_LOADING) else later) for when, size in sums.items()}
        when = max(totals, key=totals.__getitem__)
        return round(always + totals[when]), when

    def __str__(self) -> str:
        job, machine, gpu = self.job, self.machine, self.machine.gpu_bytes is not None
        where = f"{job.strategy_name(machine.ranks)}, in {machine.precision(job)}, on {machine.ranks} x "
        lines = [f"GiB for each rank under {where}{'GPU' if gpu else 'CPU'}", ""]

        def row(name: str, device: str, host: str, when: str) -> None:
            lines.append(f"{name:<44}{device:>8}{f'{host:>8}' if gpu else ''}   {when}".rstrip())

        row("part", "GPU" if gpu else "memory", "host", "when")
        for part in self.parts:
            size = f"{part.bytes / GIB:.2f}"
            cells = ("", size) if self._apart(part) else (size, "")
            row(f"{part.model}: {part.name}" if part.model else part.name, *cells, part.when)
        when = self._peak(part for part in self.parts if not self._apart(part))[1]
        row("peak", f"{self.device_bytes / GIB:.2f}", f"{self.host_bytes / GIB:.2f}", when)
        return "\n".join(lines)


class Estimator:
    """Estimates variants of a job, and sizes each model once."""

    def __init__(self) -> None:
        self._known: dict[str, Sizes] = {}
        self._is_classifier, self._critic_source = cache(is_classifier), cache(critic_source)

    def __call__(self, job: Job, machine: Machine) -> MemoryEstimate:
        return MemoryEstimate(job, machine, Reckoning(job, machine).parts(self.models(job)))

    def models(self, job: Job) -> list[Model]:
        """Those that the commands would load for `job`."""
        first = self._sizes(job.pretrain, job.part(TuningConfig), actor=job.trainer != "rm")
        role = "reward" if job.trainer == "rm" else "actor"
        models = [Model(role, first, trains=True, checkpoints=job.gradient_checkpointing, random=job.from_scratch)]
        if job.trainer == "ppo":
            models.append(self._critic(job))
        if job.trainer not in ("sft", "rm") and job.needs_reference and (job.reference or not first.holds_reference):
            sizes = self._sizes(job.reference or job.pretrain, TuningConfig(quantize=job.quantize), actor=True)
            models.append(Model("reference", sizes, random=job.from_scratch and not job.reference))
        for number, name in enumerate(job.reward_models):
            role, sizes = f"reward {number}" if number else "reward", self._sizes(name, TuningConfig(), actor=False)
            models.append(Model(role, sizes, whole=self._is_classifier(name)))
        return models

    def _critic(self, job: Job) -> Model:
        source = job.critic or self._critic_source(job.pretrain, tuple(job.reward_models))
        sizes = self._sizes(source, TuningConfig(lora_rank=job.lora_rank, quantize=job.quantize), actor=False)
        own, random = job.critic_gradient_checkpointing, job.from_scratch and source == job.pretrain
        checkpoints = job.gradient_checkpointing if own is None else own
        return Model("critic", sizes, trains=True, checkpoints=checkpoints, random=random)

    def _sizes(self, name: str, tuning: TuningConfig, actor: bool) -> Sizes:
        if (key := repr((name, tuning, actor))) not in self._known:
            self._known[key] = sizes_of(name, tuning, actor=actor)
        return self._known[key]


def estimate_memory(
    trainer: str, pretrain: str | Path, *, ranks: int = 1, gpu_gib: float | None = None, **settings: Any
) -> MemoryEstimate:
    """What each of `ranks` needs to train `pretrain`, on this machine or on GPUs of `gpu_gib`. No weights are read.

    `trainer` is a command's name. The keywords are that command's settings that bear on memory, `reward_models`, and
    `row_tokens`, `update_tokens`, `sampled_tokens` and `prefix_copies`, which a command takes from its data.
    """
    if unknown := settings.keys() - Job.__dataclass_fields__.keys():
        raise CoachError(f"the estimate has no use for {min(unknown)}: it takes {', '.join(Job.__dataclass_fields__)}")
    job = Job(trainer=trainer, pretrain=str(pretrain), **settings)  # type: ignore[arg-type]
    with loading_pretrain(job):
        return Estimator()(job, Machine.find(ranks, gpu_gib))
