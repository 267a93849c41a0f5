"""The tables: coach beside its fastest peer, and what each side pays before its timed steps."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import mean, median

COLUMNS = ["Workload", "Side", "Peer", "coach, s", "Peer, s", "Speed", "Tokens/s", "Floor, s", "Over floor"]
COLUMNS += ["coach, GiB", "Peer, GiB", "Memory"]
SIDE_COLUMNS = ["Workload", "Side", "Loading, s", "First step, s", "Step, s", "Warm-up's extra, s", "Paid back"]


@dataclass(frozen=True)
class Result:
    """The steps of one side. The first `warmup` are not among the timed ones."""

    name: str
    loading: float
    steps: list[dict[str, float]]
    warmup: int

    def timed(self, figure: str = "seconds") -> list[float]:
        """That figure of each timed step."""
        return [step[figure] for step in self.steps[self.warmup :]]

    @property
    def warmup_seconds(self) -> float:
        """Compiling happens in these."""
        return sum(step["seconds"] for step in self.steps[: self.warmup])


def spread(values: Sequence[float], digits: int = 1) -> str:
    """The median, and the range."""
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def ratios(above: Sequence[float], below: Sequence[float]) -> list[float]:
    """A step's rows are the same on all sides, so ratios are taken step by step."""
    return [one / other for one, other in zip(above, below, strict=True)]


def line(cells: Sequence[str]) -> str:
    """A row of a Markdown table."""
    return f"| {' | '.join(cells)} |"


def heading(columns: Sequence[str]) -> str:
    """The first two lines of a Markdown table."""
    return f"{line(columns)}\n{'|---' * len(columns)}|"


def comparison(workload: str, ours: Result, peer: Result | None) -> str:
    """A row under `COLUMNS`. Without a peer, its cells are empty."""
    seconds, floors, peak = ours.timed(), ours.timed("floor"), ours.timed("peak_bytes")[-1] / 2**30
    rates = [median(ratios(ours.timed("tokens"), side.timed())) for side in (ours, peer) if side]
    cells = {
        "Workload": workload,
        "Side": ours.name,
        "coach, s": spread(seconds),
        "Tokens/s": " and ".join(f"{rate:.0f}" for rate in rates),
        "Floor, s": f"{median(floors):.1f}",
        "Over floor": f"{median(ratios(seconds, floors)):.2f}",
        "coach, GiB": f"{peak:.1f}",
    }
    if peer:
        peer_peak = peer.timed("peak_bytes")[-1] / 2**30
        cells |= {"Peer": peer.name, "Peer, s": spread(peer.timed()), "Speed": spread(ratios(peer.timed(), seconds), 2)}
        cells |= {"Peer, GiB": f"{peer_peak:.1f}", "Memory": f"{peak / peer_peak:.2f}"}
    return line([cells.get(column, "") for column in COLUMNS])


def paid_back(side: Result, baseline: Result) -> int | None:
    """The steps after which `side` has taken no longer than `baseline` in all. None if its steps are not faster."""
    if (saving := mean(baseline.timed()) - mean(side.timed())) <= 0:
        return None
    return side.warmup + max(0, math.ceil((side.warmup_seconds - baseline.warmup_seconds) / saving))


def start_up(workload: str, side: Result, baseline: Result | None) -> str:
    """A row under `SIDE_COLUMNS`. Without a warm-up, compiling cannot be told from the timed steps."""
    extra = f"{side.warmup_seconds - side.warmup * median(side.timed()):.1f}" if side.warmup else ""
    paid = ""
    if baseline and side.warmup:
        steps = paid_back(side, baseline)
        paid = f"{'never' if steps is None else f'by step {steps}'}, against {baseline.name}"
    first = f"{side.steps[0]['seconds']:.1f}"
    return line([workload, side.name, f"{side.loading:.1f}", first, spread(side.timed()), extra, paid])
