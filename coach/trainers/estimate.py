"""A run's memory, from the formulas' parts to its peaks, and whether those fit."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from coach.trainers.memory import AFTER_LOADING, ALWAYS, GIB, LOADING, Choices, Machine, MemoryFormulas, Part, Workload

ERROR = 0.25
"""The share by which an estimate may be off."""
GPU_RESERVE = 2 * GIB
"""Left free on a GPU for CUDA graphs, the sampler's logits, NCCL's buffers and fragmentation."""


class _Memory(NamedTuple):
    name: str
    parts: list[Part]
    size: float


@dataclass(frozen=True)
class MemoryEstimate:
    """What each rank needs. Its text is a table by part."""

    workload: Workload
    machine: Machine
    choices: Choices

    @cached_property
    def parts(self) -> list[Part]:
        """All that a rank holds at some time."""
        return MemoryFormulas(self.workload, self.machine, self.choices).parts()

    @property
    def device_bytes(self) -> int:
        """A rank's peak on the device that it computes on. On a CPU that is all its memory."""
        return _peak(self._on_device)

    @property
    def host_bytes(self) -> int:
        """A rank's peak in the host's memory, beside a GPU. 0 without one."""
        return _peak(filter(self._apart, self.parts))

    @property
    def fits(self) -> bool:
        """Whether the estimate is within the memory that there is."""
        return self.load() <= 1

    def demands(self) -> list[tuple[str, float, float]]:
        """For each memory of known size: its name, the bytes needed in it, and those that it has."""
        return [(memory.name, _peak(memory.parts), memory.size) for memory in self._memories(margins=False)]

    def load(self) -> float:
        """The share that is needed of the fullest memory."""
        return max((needed / there for _, needed, there in self.demands()), default=0)

    def excess(self) -> float:
        """The shares by which the memories are too small, with a margin for the estimate's error. 0 is a safe fit."""
        return sum(max(0, _peak(memory.parts) / memory.size - 1) for memory in self._memories(margins=True))

    def spare_bytes(self, when: str) -> float | None:
        """What a rank may safely add on its device at that time. None if the device's memory is not known."""
        if not (memories := self._memories(margins=True)):
            return None
        sharing = 1 if self.machine.gpu_bytes is not None else self.machine.ranks_on_host
        return (memories[0].size - _totals(memories[0].parts)[when]) / sharing

    def _memories(self, margins: bool) -> list[_Memory]:
        """The GPU's and the host's, as far as they are known. The host's margin is larger, since others use it too."""
        machine, ranks, memories = self.machine, self.machine.ranks_on_host, []
        if machine.gpu_bytes is not None:
            parts = [replace(p, bytes=p.bytes / (1 - ERROR)) if margins and p.rough else p for p in self._on_device]
            memories.append(_Memory("each GPU", parts, max(1, machine.gpu_bytes - margins * GPU_RESERVE)))
        if machine.host_bytes is not None:
            hosted = [part for part in self.parts if part.on_host or machine.gpu_bytes is None]
            parts = [part if part.once else replace(part, bytes=part.bytes * ranks) for part in hosted]
            name = "the host" + (f", for its {ranks} ranks together" if ranks > 1 else "")
            memories.append(_Memory(name, parts, machine.host_bytes * (1 - margins * ERROR)))
        return memories

    @property
    def _on_device(self) -> list[Part]:
        return [part for part in self.parts if not self._apart(part)]

    def _apart(self, part: Part) -> bool:
        return part.on_host and self.machine.gpu_bytes is not None

    def __str__(self) -> str:
        strategy, machine, gpu = self.choices.strategy, self.machine, self.machine.gpu_bytes is not None
        where = f"{strategy}, in {machine.precision(self.workload.precision, strategy)}, on {machine.ranks} x "
        mesh = self.workload.mesh.flags()
        lines = [f"GiB for each rank under {where}{'GPU' if gpu else 'CPU'}{mesh and f', with {mesh}'}", ""]

        def row(name: str, device: str, host: str, when: str) -> None:
            lines.append(f"{name:<44}{device:>8}{f'{host:>8}' if gpu else ''}   {when}".rstrip())

        row("part", "GPU" if gpu else "memory", "host", "when")
        for part in self.parts:
            size = f"{part.bytes / GIB:.2f}"
            cells = ("", size) if self._apart(part) else (size, "")
            row(f"{part.model}: {part.name}" if part.model else part.name, *cells, part.when)
        totals = _totals(self._on_device)
        when = max(totals, key=totals.__getitem__)
        row("peak", f"{self.device_bytes / GIB:.2f}", f"{self.host_bytes / GIB:.2f}", when)
        return "\n".join(lines)


def _totals(parts: Iterable[Part]) -> dict[str, float]:
    """For each time, all that is held then."""
    sums = {ALWAYS: 0.0, AFTER_LOADING: 0.0, LOADING: 0.0}
    for part in parts:
        sums[part.when] = sums.get(part.when, 0) + part.bytes
    always, later = sums.pop(ALWAYS), sums[AFTER_LOADING]
    return {when: always + size + (0 if when in (LOADING, AFTER_LOADING) else later) for when, size in sums.items()}


def _peak(parts: Iterable[Part]) -> int:
    return round(max(_totals(parts).values()))
