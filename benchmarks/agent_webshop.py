"""SFT, rejection sampling, outcome pairs alone and IPR on WebShop's products, split by product. It resumes.

python -m benchmarks.agent_webshop --data data/webshop --output runs/webshop-benchmark

Run it from the repository's root. The products are dealt into a fold for each seed. A seed tests on its fold,
and has one demonstration for each other product. Its arms share one SFT model and one exploration.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from benchmarks.agent_shop import figure
from coach import CoachError, exit_on_error
from coach.agents import IPRPipeline
from coach.agents.config import AgentCommand
from coach.agents.pipeline import pipeline_for
from coach.environments.shop.webshop import ShopSource, load_shop
from coach.keys import permutation

Row = dict[str, Any]

SEEDS = (1, 2, 3)
TEST_TASKS_PER_PRODUCT = 3


def tasks_by_product(products: str, attributes: str) -> list[list[int]]:
    """Those with the most tasks come first, so that dealing them out gives folds that are alike."""
    tasks = defaultdict(list)
    for task, goal in enumerate(load_shop(ShopSource(products, None, attributes, None, 0, 0, 0)).goals):
        tasks[goal.product.asin].append(task)
    return sorted(tasks.values(), key=len, reverse=True)


def split(products: list[list[int]], seed: int) -> dict[str, list[int]]:
    """The tasks of each split. `validation` has all that are not used, so that training cannot see them."""
    splits: dict[str, list[int]] = {"train": [], "test": [], "validation": []}
    for number, tasks in enumerate(products):
        name, count = ("test", TEST_TASKS_PER_PRODUCT) if SEEDS[number % len(SEEDS)] == seed else ("train", 1)
        shuffled = [tasks[index] for index in permutation(len(tasks), seed, "tasks", number)]
        splits[name] += shuffled[:count]
        splits["validation"] += shuffled[count:]
    return splits


def accepted(explored: list[Row]) -> list[Row]:
    """Of each task's explored episodes with the full reward, that in which the agent took over first."""
    solved = sorted((row for row in explored if row["reward"] == 1), key=lambda row: -row["step"])
    best = {row["id"]: row for row in solved}
    return [{"id": task, "conversations": best[task]["conversations"]} for task in sorted(best)]


def written(path: Path, content: Any) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content), encoding="utf-8")
    return str(path)


def pipeline(settings: Row, folder: Path) -> IPRPipeline:
    settings = settings | {"output": str(folder)}
    return pipeline_for(AgentCommand(**settings))[0]


def outcome(run: IPRPipeline, number: int) -> Row:
    """A round's steps, and its greedy episodes on the test tasks."""
    return run.train(number) | {"test": run.evaluate(number, "test")}


def measure(recipe: Row, folder: Path) -> dict[str, Row]:
    """One seed's arms."""
    with pipeline(recipe, folder / "ipr") as ipr:
        sft, explored, full = outcome(ipr, 0), ipr.explore(1), outcome(ipr, 1)
    shared = {name: value for name, value in recipe.items() if not name.startswith(("sft_", "from_scratch"))}
    shared["pretrain"] = str(folder / "ipr/round-0/training/model")

    with pipeline(shared | {"sft_epochs": 0}, folder / "outcome") as eto:
        # A stage whose file is there is finished. Episodes from the first state give outcome pairs, and no others.
        written(folder / "outcome/round-1/explored.json", [row for row in explored if row["step"] == 0])
        pairs = outcome(eto, 1)

    settings = shared | {f"sft_{name}": recipe[name] for name in ("epochs", "batch_size", "lr", "lr_schedule")}
    settings |= {"sft_warmup_ratio": 0.0, "data": [written(folder / "accepted.json", accepted(explored))]}
    with pipeline(settings, folder / "rejection") as rejection:
        best = outcome(rejection, 0)
    return {"SFT": sft, "Rejection sampling": best, "Outcome pairs alone": pairs, "IPR": full}


def table(seeds: dict[int, dict[str, Row]], products: list[list[int]]) -> str:
    """A product's tasks are alike, so the means and their standard errors are over products."""

    def rewards(arm: str, *chosen: int) -> list[float]:
        by_task = {row["id"]: row["reward"] for seed in chosen for row in seeds[seed][arm]["test"]}
        tested = ([by_task[task] for task in tasks if task in by_task] for tasks in products)
        return [fmean(own) for own in tested if own]

    def lead(arm: str, other: str) -> str:
        pairs = zip(rewards(arm, *seeds), rewards(other, *seeds), strict=True)
        return "" if arm == other else figure([one - another for one, another in pairs], "+")

    header = ["Test reward", *(f"Seed {seed}" for seed in seeds), "All products", "Over SFT", "IPR over it", "Steps"]
    rows = [header, ["---"] * len(header)]
    for arm in next(iter(seeds.values())):
        row = [arm, *(figure(rewards(arm, seed)) for seed in seeds), figure(rewards(arm, *seeds))]
        steps = ", ".join(str(arms[arm]["steps"]) for arms in seeds.values())
        rows.append([*row, lead(arm, "SFT"), lead("IPR", arm), steps])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


@exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the folder of the files that the recipe names")
    parser.add_argument("--output", type=Path, required=True, help="the folder for all the runs")
    parser.add_argument("--config", type=Path, default="examples/recipes/agent_webshop_small.yaml", help="the recipe")
    args = parser.parse_args(argv)
    recipe, arms = yaml.safe_load(args.config.read_bytes()), {}
    if recipe.get("sft_eval_epochs"):
        raise CoachError("sft_eval_epochs would choose a model on tasks of the test products: leave it out")
    files = {name: str(args.data / Path(recipe["env_args"][name]).name) for name in ("products", "attributes")}
    products = tasks_by_product(**files)
    for seed in SEEDS:
        folder, tasks = args.output / f"seed-{seed}", split(products, seed)
        held_out = {name: written(folder / f"{name}.json", tasks[name]) for name in ("test", "validation")}
        arms[seed] = measure(recipe | {"seed": seed, "env_args": recipe["env_args"] | files | held_out}, folder)
    print(table(arms, products))


if __name__ == "__main__":
    main()
