"""The shop behind the `Environment` protocol, its scripted expert, and writing both to files."""

import copy
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from coach.environments import react
from coach.environments.base import SPLITS, Message, Step, Task, check_split
from coach.environments.shop import pages
from coach.environments.shop.catalogue import Catalogue, Goal, Product, has_attribute, reward, same_option, type_match
from coach.environments.shop.generator import NUM_GOALS, NUM_PRODUCTS, generate
from coach.environments.shop.webshop import File, ShopSource, load_shop
from coach.errors import CoachError
from coach.keys import uniform
from coach.runs.files import replacing

INSTRUCTIONS = """Buy what the instruction asks for in a web shop. Each turn, write two lines:
Thought: your reasoning
Action: search[words] or click[label]
A label is a product's id, an option or a button on the page. Choose the options, then click Buy Now."""

_INVALID_ACTION = "Invalid format. Write 'Action: search[words]' or 'Action: click[label]'."
_SPEAKERS = {"user": "human", "assistant": "gpt"}
_ACTION = re.compile(r"(\w+)\[(.+)\]")


class ShopEnvironment:
    """WebShop's pages, actions and reward. All instances with the same arguments share one catalogue and index.

    Args:
        products: WebShop's items_shuffle.json, or the number of products to generate.
        goals: items_human_ins.json, or the number of goals to generate. With a file of products and no goals, the
            tasks are the synthetic ones of `attributes`.
        attributes: items_ins_v2.json.
        reviews: reviews.json.
        test: the number of test tasks, or a JSON list of them.
        validation: the same for validation. All other tasks are for training.
        seed: of what is generated, the price limits, and which demonstrations are hasty.
        haste: the share of `expert`'s demonstrations that open the first result and choose only one option.
        instructions: the first message of every conversation.
    """

    max_turns = 10
    stop_strings = react.STOP_STRINGS

    def __init__(
        self,
        *,
        products: File | int = NUM_PRODUCTS,
        goals: File | int | None = None,
        attributes: File | None = None,
        reviews: File | None = None,
        test: File | int = 500,
        validation: File | int = 1000,
        seed: int = 0,
        haste: float = 0.0,
        instructions: str = INSTRUCTIONS,
    ) -> None:
        if not (isinstance(haste, int | float) and 0 <= haste <= 1):
            raise CoachError(f"shop: haste must be a number from 0 to 1, not {haste!r}")
        self._shop = load_shop(ShopSource(products, goals, attributes, reviews, test, validation, seed))
        self._seed, self._haste, self._instructions = seed, haste, instructions
        self._goal = self._shop.goals[0]
        self._page: pages.Page = pages.SearchPage()

    def tasks(self, split: str) -> Sequence[int]:
        """The tasks of `train`, `validation` or `test`, which have none in common."""
        check_split(split)
        return self._shop.splits[split]

    def reset(self, task: Task) -> list[Message]:
        """Start `task` on the search page."""
        self._goal, self._page = self._goal_of(task), pages.SearchPage()
        return react.opening(self._instructions, pages.render(self._page, self._goal.instruction))

    def step(self, message: Message) -> Step:
        """Search, from any page, or click. An unknown verb or label shows the same page again."""
        if not (action := _ACTION.match(react.action_of(message) or "")):
            return Step(react.observation(_INVALID_ACTION), invalid=True)
        verb, argument = action.groups()
        if verb == "search":
            self._page = pages.ResultsPage(self._shop.catalogue.search(argument))
        elif verb == "click":
            self._page = pages.click(self._page, argument)
        shown = react.observation(pages.render(self._page, self._goal.instruction))
        if isinstance(self._page, pages.Receipt):
            return Step(shown, reward(self._goal, self._page.item.product, self._page.item.chosen.values()), done=True)
        return Step(shown)

    def copy(self) -> "ShopEnvironment":
        """Another environment on the same page."""
        return copy.copy(self)

    def expert(self, task: Task) -> list[str] | None:
        """The turns of the scripted shopper, or None if it finds nothing in time."""
        hasty = uniform(self._seed, "haste", task) < self._haste
        turns = _demonstrate(self._shop.catalogue, self._goal_of(task), hasty=hasty)
        return turns if turns and len(turns) <= self.max_turns else None

    def close(self) -> None:
        """There is nothing to free: the index is shared."""

    def _goal_of(self, task: Task) -> Goal:
        goals = self._shop.goals
        if not (str(task).isdecimal() and int(task) < len(goals)):
            raise CoachError(f"shop: there is no task {task!r}: the tasks are the numbers from 0 to {len(goals) - 1}")
        return goals[int(task)]


def _demonstrate(catalogue: Catalogue, goal: Goal, *, hasty: bool) -> list[str] | None:
    """The turns of a purchase, or None if the first page of results has nothing to buy.

    A careful shopper opens the results whose type, attributes and price fit, until one has all the options.
    A hasty one opens the first result whatever it is, and chooses only the first of the options.
    """
    query = " ".join((*goal.attributes, goal.product.query, *goal.options))
    turns = [_turn("I search for it.", f"search[{query}]")]
    shown = pages.ResultsPage(catalogue.search(query)).shown
    for product in shown[:1] if hasty else (product for product in shown if _fits(goal, product)):
        turns.append(_turn("I open this product.", f"click[{product.asin}]"))
        choices = _choices(goal, product)
        if hasty or len(choices) == len(goal.options):
            for name, value in list(choices.items())[: 1 if hasty else None]:
                turns.append(_turn(f"I choose the {name}.", f"click[{value}]"))
            return [*turns, _turn("I buy it.", f"click[{pages.BUY}]")]
        turns.append(_turn("It lacks an option.", f"click[{pages.PREVIOUS}]"))
    return None


def _fits(goal: Goal, product: Product) -> bool:
    described = all(has_attribute(product, wanted) for wanted in goal.attributes)
    return described and product.price <= goal.price_limit and type_match(goal.product, product) == 1


def _choices(goal: Goal, product: Product) -> dict[str, str]:
    """For each wanted option that the product has, its name and the value to click."""
    offered = [(name, value) for name, values in product.options.items() for value in values]
    choices: dict[str, str] = {}
    for wanted in goal.options:
        close = [(name, value) for name, value in offered if name not in choices and same_option(wanted, value)]
        exact = [(name, value) for name, value in close if value == wanted]
        choices.update((exact or close)[:1])
    return choices


def _turn(thought: str, action: str) -> str:
    return f"Thought: {thought}\nAction: {action}"


def write_shop(
    folder: str | Path, *, products: int = NUM_PRODUCTS, goals: int = NUM_GOALS, seed: int = 0, **arguments: Any
) -> None:
    """Write the shop that `ShopEnvironment` generates from these arguments, its splits, and demonstrations."""
    if not (isinstance(products, int) and isinstance(goals, int)):
        raise CoachError("only a generated shop can be written: give products and goals as numbers")
    env = ShopEnvironment(products=products, goals=goals, seed=seed, **arguments)
    generated = generate(seed, products, goals)
    contents = {
        "items_shuffle.json": generated.products,
        "items_ins_v2.json": generated.attributes,
        "items_human_ins.json": generated.goals,
        "expert.json": [_trajectory(env, task, turns) for task in env.tasks("train") if (turns := env.expert(task))],
        **{f"{split}_indices.json": env.tasks(split) for split in SPLITS if env.tasks(split)},
    }
    if taken := [name for name in contents if Path(folder, name).exists()]:
        raise CoachError(f"{folder} already has {taken[0]}: remove it or choose another folder")
    for name, content in contents.items():
        with replacing(Path(folder, name)) as staged:
            staged.write_text(json.dumps(content), encoding="utf-8")


def _trajectory(env: ShopEnvironment, task: int, turns: list[str]) -> dict[str, Any]:
    messages: list[Message] = env.reset(task)
    outcome = 0.0
    for text in turns:
        messages.append({"role": "assistant", "content": text})
        step = env.step(messages[-1])
        outcome += step.reward
        messages += [] if step.done else step.messages
    conversation = [{"from": _SPEAKERS[message["role"]], "value": message["content"]} for message in messages]
    return {"id": task, "conversations": conversation, "reward": outcome}
