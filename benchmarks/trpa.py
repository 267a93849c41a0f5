"""TRPA beside GRPO on Knights and Knaves, at equal samples, from the recipes for a CPU. It resumes.

python benchmarks/trpa.py --output runs/kk-benchmark

A seed decides the SFT model and the training. Settings were chosen on seed 0.
"""

import argparse
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from statistics import fmean

from coach.runs import files

EXAMPLES = Path(__file__).parents[1] / "examples"
ARMS = {
    "GRPO": ("grpo", "--max_steps 200"),
    "TRPA": ("trpa", ""),
    "TRPA with the published beta": ("trpa", "--beta 0.1"),
}
"""The command, and changes to its recipe."""


def run(folder: Path, *arguments: object) -> None:
    options = {"cwd": folder, "env": os.environ | {"OMP_NUM_THREADS": "1"}}
    subprocess.run([sys.executable, *map(str, arguments)], check=True, **options)  # type: ignore[call-overload]


def train(folder: Path, command: str, seed: int, output: str, flags: str = "") -> Path:
    recipe, start = EXAMPLES / f"recipes/kk_cpu_{command}.yaml", [f"--pretrain=sft-{seed}/model"] * (command != "sft")
    shared = f"--seed={seed} --progress=false --report=false --precision=fp32 {flags}".split()
    run(folder, "-m", "coach", command, "--config", recipe, f"--output={output}", *start, *shared)
    return folder / output


def describe(output: Path) -> str:
    evaluations, steps = (list(files.read_rows(output / name)) for name in (files.EVALUATIONS, files.METRICS))
    entropy, tied = (fmean(row.get(name, 0) for row in steps[-20:]) for name in ("entropy", "equal_groups_share"))
    return f"{evaluations[0]['eval_accuracy']:.1%} to {evaluations[-1]['eval_accuracy']:.1%}, {entropy:.3f}, {tied:.0%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    options = parser.parse_args()
    (folder := options.output).mkdir(parents=True, exist_ok=True)
    if not (folder / "puzzles").exists():
        flags = "puzzles --train 8000 --test 1000 --names Ada Ben Cora --no_reasoning --tiny_model"
        run(folder, EXAMPLES / "knights_and_knaves.py", *flags.split())

    def arm(name: str, seed: int) -> str:
        command, flags = ARMS[name]
        return describe(train(folder, command, seed, f"{name.lower().replace(' ', '-')}-{seed}", flags))

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda seed: train(folder, "sft", seed, f"sft-{seed}"), options.seeds))
        cells = {case: pool.submit(arm, *case) for case in product(ARMS, options.seeds)}
    print("Held-out accuracy; over the last 20 steps, the entropy and the share of groups that tie")
    for name in ARMS:
        print(f"| {name} | {' | '.join(cells[name, seed].result() for seed in options.seeds)} |")


if __name__ == "__main__":
    main()
