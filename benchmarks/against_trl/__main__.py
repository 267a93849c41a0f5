"""Step time and peak memory of coach and of its peers on a CPU, step by step in turns. Linux only.

make bench
make bench BENCH="sft dpo --steps 5"
make bench BENCH="grpo --alone --profile"
make bench BENCH="sft --compile false true --trl_compile false true --warmup 2"

The peer is TRL, and for `sampler` the fastest of transformers' samplers and vLLM. Compiling is paid back against the
same library with `false` if that is in the run, and otherwise coach's against the peer. To time it without the
compiler's cache, set TORCHINDUCTOR_CACHE_DIR to an empty folder.

Run nothing beside it. All sides of a workload are in memory at one time, which for two takes up to 19 GiB.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from statistics import median

from benchmarks.against_trl import report
from benchmarks.against_trl.report import Result
from benchmarks.against_trl.turns import ROOT, Side
from benchmarks.against_trl.workloads import WORKLOADS, Run

WITH_PPO = Path(sys.prefix, "trl-1.12.0")
SAMPLERS = ["generate", "generate_batch", "vllm"]


@dataclass(frozen=True)
class Entrant:
    """A side that has yet to be started."""

    name: str
    module: str
    run: Run
    paths: tuple[Path, ...] = ()


def arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, precisions = parser.add_argument, ["fp32", "bf16"]
    add("workloads", nargs="*", default=list(WORKLOADS), help=f"of {', '.join(WORKLOADS)}")
    add("--steps", type=int, default=3, help="timed steps")
    add("--warmup", type=int, default=1, help="steps before those")
    add("--pretrain", help="another model than the workload's")
    add("--precision", choices=precisions, help="of all sides; by default coach's, but fp32 for TRL's PPO")
    add("--trl_precision", choices=precisions, help="of TRL alone")
    add("--compile", nargs="+", choices=["auto", "true", "false"], default=[None], help="coach's; each is a side")
    add("--trl_compile", nargs="+", choices=["true", "false"], default=["false"], help="the faster one is the peer")
    add("--samplers", nargs="+", choices=SAMPLERS, default=SAMPLERS, help="the peers of the sampler workload")
    add("--alone", action="store_true", help="run no peer")
    add("--profile", action="store_true", help="list the operators that take longest in one more step of coach")
    args = parser.parse_args()
    if unknown := set(args.workloads) - WORKLOADS.keys():
        parser.error(f"unknown workload {min(unknown)}: choose from {', '.join(WORKLOADS)}")
    if args.steps < 1 or args.warmup < 0:
        parser.error("--steps must be at least 1, and --warmup at least 0")
    if "ppo" in args.workloads and not args.alone and not WITH_PPO.exists():
        parser.error("the release of TRL that has PPO is not installed: run `make bench`")
    return args


def machine(precision: str | None) -> tuple[str, list[float]]:
    """The precision, by default coach's, and the rates in it. Measuring them here would raise the sides' peaks."""
    command = [sys.executable, "-m", f"{__package__}.floor", precision or "auto"]
    chosen, *rates = subprocess.check_output(command, text=True, cwd=ROOT).split()
    return chosen, [float(rate) for rate in rates]


def coach_sides(run: Run, args: argparse.Namespace) -> list[Entrant]:
    return [
        Entrant(f"coach, compile {mode}" if mode else "coach", "in_coach", replace(run, compile=mode))
        for mode in dict.fromkeys(args.compile)
    ]


def peer_sides(run: Run, args: argparse.Namespace) -> list[Entrant]:
    if args.alone:
        return []
    if run.name == "sampler":
        return [Entrant(name, "in_samplers", replace(run, sampler=name)) for name in dict.fromkeys(args.samplers)]
    is_ppo = run.name == "ppo"  # TRL's PPO is slower in bf16
    precision = args.trl_precision or args.precision or ("fp32" if is_ppo else run.precision)
    name, paths = f"TRL in {precision}", (WITH_PPO,) * is_ppo
    return [
        Entrant(
            name + ", compiled" * (mode == "true"), "in_trl", replace(run, precision=precision, compile=mode), paths
        )
        for mode in dict.fromkeys(args.trl_compile)
    ]


def take_turns(entrants: list[Entrant], args: argparse.Namespace) -> tuple[dict[str, Result], list[str]]:
    """Each side's result by its name, and the profiles of coach's."""
    with ExitStack() as stack:
        sides = [
            (one, stack.enter_context(closing(Side(f"{__package__}.{one.module}", asdict(one.run), one.paths))))
            for one in entrants
        ]
        for _ in range(args.warmup + args.steps):
            for _, side in sides:
                side.step()
        profiled = [(one, side) for one, side in sides if args.profile and one.module == "in_coach"]
        profiles = [f"A step of {one.run.name} in {one.name}:\n{side.profile()}" for one, side in profiled]
    return {one.name: Result(one.name, side.loading, side.steps, args.warmup) for one, side in sides}, profiles


def baseline(entrant: Entrant, entrants: list[Entrant], peer: str | None) -> str | None:
    """The name of the side against which the warm-up of `entrant` is paid back."""
    eager = [one.name for one in entrants if (one.module, one.run.compile) == (entrant.module, "false")]
    if eager and entrant.name not in eager:
        return eager[0]
    return peer if entrant.module == "in_coach" else None


def main(args: argparse.Namespace, folder: str) -> None:
    precision, rates = machine(args.precision)
    print(f"In {precision}: {rates[0] / 1e9:.0f} GFLOP/s, and {rates[1] / 1e9:.1f} billion weights read a second")
    if "sampler" in args.workloads and not args.alone and "vllm" in args.samplers and not find_spec("vllm"):
        print("vLLM is absent: it is not installed")
        args.samplers = [name for name in args.samplers if name != "vllm"]
    print(f"\n{report.heading(report.COLUMNS)}", flush=True)
    steps, start_ups, profiles = args.warmup + args.steps + args.profile, [], []
    for name in args.workloads:
        run = Run(name, args.pretrain or WORKLOADS[name].model, steps, precision, rates, folder)
        ours, peers = coach_sides(run, args), peer_sides(run, args)
        results, tables = take_turns(ours + peers, args)
        peer = min((results[one.name] for one in peers), key=lambda result: median(result.timed()), default=None)
        for one in ours:
            print(report.comparison(name, results[one.name], peer), flush=True)
        for one in ours + peers:
            against = baseline(one, ours + peers, peer.name if peer else None)
            start_ups.append(report.start_up(name, results[one.name], results[against] if against else None))
        profiles += tables
    print("", report.heading(report.SIDE_COLUMNS), *start_ups, *(f"\n{table}" for table in profiles), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(arguments(), temporary)
