"""A seeded shop with short pages and few words, as the rows of WebShop's files."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from coach.errors import CoachError
from coach.keys import derive_key, subset

T = TypeVar("T")
Row = dict[str, Any]

NUM_PRODUCTS, NUM_GOALS = 240, 3500


class Department(NamedTuple):
    """Kinds of products, and the attributes that they may have."""

    name: str
    kinds: tuple[str, ...]
    attributes: tuple[str, ...]


DEPARTMENTS = (
    Department(
        "fashion",
        ("jacket", "sweater", "glove", "hat"),
        ("washable", "waterproof", "lightweight", "padded", "breathable", "recycled"),
    ),
    Department(
        "electronics",
        ("speaker", "keyboard", "lamp", "headset"),
        ("wireless", "portable", "rechargeable", "waterproof", "powerful", "adjustable"),
    ),
    Department(
        "home",
        ("chair", "desk", "shelf", "basket"),
        ("foldable", "stackable", "varnished", "adjustable", "lightweight", "recycled"),
    ),
)
OPTIONS = {
    "color": ("black", "white", "red", "blue", "green", "yellow", "pink", "brown"),
    "size": ("mini", "small", "medium", "large", "jumbo"),
}
PRICES = range(5, 100, 10)


class Generated(NamedTuple):
    """The contents of items_shuffle.json, items_ins_v2.json and items_human_ins.json."""

    products: list[Row]
    attributes: dict[str, Row]
    goals: dict[str, list[Row]]


def generate(seed: int, num_products: int, num_goals: int) -> Generated:
    """A shop in which every goal can be met in full, and no two goals ask for the same things."""
    kinds = [(department, kind) for department in DEPARTMENTS for kind in department.kinds]
    shop = Generated([], {}, {})
    candidates: dict[str, list[tuple[str, Row]]] = {}
    for number in range(num_products):
        department, kind = kinds[number % len(kinds)]
        asin = f"B{number:09d}"
        attributes = _sample(department.attributes, 2, seed, asin, "attributes")
        options = {name: _sample(values, 3, seed, asin, name) for name, values in OPTIONS.items()}
        price = PRICES[derive_key(seed, asin, "price") % len(PRICES)]
        shop.products.append(_product(asin, department, kind, attributes, options, price))
        shop.attributes[asin] = {"attributes": attributes}
        for goal in _goals(kind, attributes, options):
            candidates.setdefault(goal["instruction"], []).append((asin, goal))
    if num_goals > len(candidates):
        raise CoachError(
            f"{num_products} products give only {len(candidates)} different goals: "
            f"ask for fewer goals than {num_goals}, or for more products"
        )
    for instruction in _sample(list(candidates), num_goals, seed, "goals"):
        [(asin, goal)] = _sample(candidates[instruction], 1, seed, instruction)
        shop.goals.setdefault(asin, []).append(goal)
    return shop


def _product(
    asin: str, department: Department, kind: str, attributes: list[str], options: dict[str, list[str]], price: int
) -> Row:
    return {
        "asin": asin,
        "name": " ".join((*attributes, kind)).title(),
        "category": department.name,
        "query": kind,
        "product_category": f"{department.name} \N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK} {kind}".title(),
        "full_description": f"This {kind} is {' and '.join(attributes)}.",
        "small_description": [f"A {kind} for daily use", *(attribute.title() for attribute in attributes)],
        "pricing": f"${price}.00",
        "customization_options": {name: [{"value": value} for value in values] for name, values in options.items()},
        "images": [""],
    }


def _goals(kind: str, attributes: list[str], options: dict[str, list[str]]) -> list[Row]:
    """Every goal that asks for one or both of a product's attributes, with a colour and a size."""
    subsets = (attributes[:1], attributes[1:], attributes)
    return [
        {
            "instruction": f"i need one {' '.join(wanted)} {kind} in {colour}, size {size}",
            "instruction_attributes": wanted,
            "instruction_options": [colour, size],
        }
        for wanted, colour, size in itertools.product(subsets, *options.values())
    ]


def _sample(items: Sequence[T], count: int, *key: int | str) -> list[T]:
    return subset(items, count, "shop", *key)
