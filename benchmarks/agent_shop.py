"""The shop recipe on three seeds, beside controls that start from each seed's SFT model. It resumes.

python benchmarks/agent_shop.py --output runs/shop-benchmark

Run it from the repository's root. A seed decides the shop, its demonstrations and the training.
"""

import argparse
import json
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from coach import exit_on_error
from coach.agents.config import AgentCommand
from coach.agents.results import standard_error
from coach.cli.train import agent

Recipe = dict[str, Any]
Rewards = list[float]
"""Of each test task."""

_OF_SFT = ("from_scratch", "sft_lr", "sft_batch_size", "sft_lr_schedule", "sft_warmup_ratio", "sft_eval_epochs")


def read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def rewards(folder: Path, number: int) -> Rewards:
    return [episode["reward"] for episode in read(folder / f"round-{number}/test.json")]


def run(recipe: Recipe, folder: Path) -> Rewards:
    """`coach agent`. Gives the rewards of the round that is best on the validation tasks."""
    settings: Recipe = recipe | {"output": str(folder)}
    agent(AgentCommand(**settings))
    return rewards(folder, read(folder / "results.json")["best_round"])


def more_sft(recipe: Recipe, demonstrations: list[Any], steps: int, folder: Path) -> Rewards:
    """SFT with a round's batch size, rate and schedule. It has as many checkpoints to choose from as IPR has rounds."""
    data = folder.with_suffix(".json")
    data.write_text(json.dumps(demonstrations), encoding="utf-8")
    epochs = steps / math.ceil(len(demonstrations) / recipe["batch_size"])
    own = {f"sft_{name}": recipe[name] for name in ("batch_size", "lr", "lr_schedule")}
    own |= {"sft_epochs": epochs, "sft_warmup_ratio": 0.0, "sft_eval_epochs": epochs / recipe["rounds"]}
    return run(recipe | own | {"data": [str(data)], "rounds": 0}, folder)


def measure(recipe: Recipe, folder: Path, controls: bool) -> dict[str, str]:
    """One seed's column of the table."""
    found = {"IPR": run(recipe, folder / "ipr")}
    sft, demonstrations = rewards(folder / "ipr", 0), read(folder / "ipr/experts.json")
    steps = sum(row["steps"] for row in read(folder / "ipr/results.json")["rounds"][1:])
    after_sft = {name: value for name, value in recipe.items() if name not in _OF_SFT}
    after_sft |= {"pretrain": str(folder / "ipr/round-0/training/model"), "sft_epochs": 0}
    if controls:
        found["Outcome pairs alone"] = run(after_sft | {"pairs": "outcome"}, folder / "outcome")
    if controls and steps:
        highest = max(one["reward"] for one in demonstrations)
        best = [one for one in demonstrations if one["reward"] == highest]
        found["Further SFT"] = more_sft(after_sft, demonstrations, steps, folder / "more-sft")
        found["Further SFT on the best demonstrations"] = more_sft(after_sft, best, steps, folder / "best-sft")
    column = {"Demonstrations": figure([one["reward"] for one in demonstrations]), "SFT": figure(sft)}
    for name, own in found.items():
        gains = [after - before for after, before in zip(own, sft, strict=True)]
        column[name] = f"{figure(own)} ({figure(gains, '+')})"
    return column | {"Steps after SFT": str(steps)}


def figure(values: Sequence[float], sign: str = "") -> str:
    """The mean in points, and its standard error."""
    return f"{100 * fmean(values):{sign}.1f} ± {100 * (standard_error(values) or 0):.1f}"


def table(columns: dict[str, dict[str, str]]) -> str:
    names = max(columns.values(), key=len)
    rows = [["Test reward (gain over SFT)", *columns], ["---"] * (len(columns) + 1)]
    rows += [[name, *(column.get(name, "") for column in columns.values())] for name in names]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, required=True, help="the folder for all the runs")
    parser.add_argument("--config", type=Path, default="examples/recipes/agent_shop.yaml", help="the recipe")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--haste", type=float, help="another share of hasty demonstrations than the recipe's")
    parser.add_argument("--no_controls", action="store_true", help="run the recipe alone")
    args = parser.parse_args(argv)
    recipe, columns = yaml.safe_load(args.config.read_bytes()), {}
    for seed in args.seeds:
        shop = recipe["env_args"] | {"seed": seed} | ({} if args.haste is None else {"haste": args.haste})
        own = recipe | {"seed": seed, "env_args": shop}
        columns[f"Seed {seed}"] = measure(own, args.output / f"seed-{seed}", not args.no_controls)
    print(table(columns))


if __name__ == "__main__":
    main()
