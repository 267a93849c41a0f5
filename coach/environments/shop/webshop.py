"""A shop from WebShop's files, or from generated rows in their format. It is built once in a process.

WebShop draws a price within a range, and a goal's price limit, anew in every process. Here they come from a seed.
"""

import functools
import itertools
import json
import math
import random
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from coach.config.data import DataConfig
from coach.data.cells import Record
from coach.data.files import read_file
from coach.environments.shop.catalogue import Catalogue, Goal, Product
from coach.environments.shop.generator import NUM_GOALS, generate
from coach.errors import CoachError
from coach.keys import permutation, uniform

File = str | Path

_WEBSHOP_SHUFFLE = 233
_LOADING = threading.Lock()

_PRICE = re.compile(r"\$\s*(\d[\d,]*(?:\.\d+)?)")
_UNKNOWN_PRICE = 100.0
_LIMITS = range(10, 1000, 10)
_KINDS: dict[type, str] = {str: "a text", list: "a list", dict: "an object"}
_REQUIRED: Any = object()


@dataclass(frozen=True)
class Shop:
    """What does not change during an episode. A task is an index into `goals`."""

    catalogue: Catalogue
    goals: list[Goal]
    splits: dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class ShopSource:
    """The arguments of `ShopEnvironment` that say which shop it is."""

    products: File | int
    goals: File | int | None
    attributes: File | None
    reviews: File | None
    test: File | int
    validation: File | int
    seed: int

    def __post_init__(self) -> None:
        for name, least in {"products": 1, "goals": 1, "test": 0, "validation": 0}.items():
            value = getattr(self, name)
            is_count = type(value) is int and value >= least
            if not (is_count or isinstance(value, File) or (name == "goals" and value is None)):
                raise CoachError(f"shop: {name} must be a file or a whole number of at least {least}, not {value!r}")
        if isinstance(self.products, int):
            if self.attributes or self.reviews or isinstance(self.goals, File):
                raise CoachError("shop: files of goals, attributes and reviews need their file of products: name it")
        elif isinstance(self.goals, int):
            raise CoachError("shop: goals are generated only for generated products: name a file of goals")
        elif not (self.goals or self.attributes):
            raise CoachError("shop: name the goals (items_human_ins.json), the attributes (items_ins_v2.json) or both")


def load_shop(source: ShopSource) -> Shop:
    """The shop. Threads that ask for it while it is being built wait for it."""
    with _LOADING:
        return _load(source)


@functools.lru_cache(4)
def _load(source: ShopSource) -> Shop:
    rows, attributes, human = _contents(source)
    products = _products(rows, attributes, source.seed)
    catalogue = Catalogue(_with_reviews(products, _read_rows(source.reviews)) if source.reviews else products)
    goals_of, table = (_human_goals, human) if human else (_synthetic_goals, attributes)
    goals = [goal for product in catalogue.products for goal in goals_of(product, table, source.seed)]
    if not goals:
        raise CoachError(f"{table.place} has no goal for a product of {source.products}: do they belong together?")
    # WebShop's own order, so that a task has the number that it has there and in IPR's expert data.
    random.Random(_WEBSHOP_SHUFFLE).shuffle(goals)
    return Shop(catalogue, goals, _splits(len(goals), {"test": source.test, "validation": source.validation}))


def _contents(source: ShopSource) -> tuple[Iterable[Record], Record, Record | None]:
    """The rows of the products, the attributes by product, and the human-written goals by product."""
    if isinstance(source.products, int):
        generated = generate(source.seed, source.products, source.goals if isinstance(source.goals, int) else NUM_GOALS)
        place = "the generated shop"
        rows = [Record(place, row) for row in generated.products]
        return rows, Record(place, generated.attributes), Record(place, generated.goals)
    attributes = _read_object(source.attributes) if source.attributes else Record("no attributes", {})
    return (
        _read_rows(source.products),
        attributes,
        _read_object(source.goals) if isinstance(source.goals, File) else None,
    )


def _splits(total: int, held_out: dict[str, File | int]) -> dict[str, tuple[int, ...]]:
    """Splits that a file lists have those tasks. The others take the lowest numbers that are left, in turn."""
    splits = {name: _read_tasks(file, total) for name, file in held_out.items() if isinstance(file, File)}
    if len(splits) == 2 and (both := set(splits["test"]) & set(splits["validation"])):
        raise CoachError(f"shop: task {min(both)} is in both {held_out['test']} and {held_out['validation']}: keep one")
    left = sorted(set(range(total)).difference(*splits.values()))
    for name, count in held_out.items():
        if isinstance(count, int):
            if count > len(left):
                raise CoachError(f"shop: {name} is {count}, but {len(left)} of the {total} goals are left: lower it")
            splits[name], left = tuple(left[:count]), left[count:]
    return splits | {"train": tuple(left)}


def _read_tasks(file: File, total: int) -> tuple[int, ...]:
    tasks: dict[int, None] = {}
    for place, task in _read_rows(file):
        if type(task) is not int or not 0 <= task < total:
            raise CoachError(f"{place}: a task is a number from 0 to {total - 1}, not {task!r:.60}")
        tasks[task] = None
    if not tasks:  # those that it was to hold out would be trained on
        raise CoachError(f"{file} lists no task: for a split without any, give 0 instead of a file")
    return tuple(tasks)


def _read_rows(file: File) -> Iterator[Record]:
    """One row at a time: WebShop's products are a list of 5 GB."""
    return read_file(Path(file), DataConfig(), lambda column: True)


def _read_object(file: File) -> Record:
    """A file that is one object, which may be far larger than a row."""
    try:
        return Record(str(file), json.loads(Path(file).read_bytes()))
    except (OSError, ValueError) as error:
        raise CoachError(f"{file}: cannot read it as JSON: {error}") from None


def _products(rows: Iterable[Record], attributes: Record, seed: int) -> Iterator[Product]:
    """The products of items_shuffle.json, without the broken and repeated ids that WebShop skips too."""
    seen = set()
    for row in rows:
        asin = _field(row, "asin", str)
        if asin != "nan" and len(asin) <= 10 and asin not in seen:
            seen.add(asin)
            yield _product(row, _lowered(_texts(_entry(attributes, asin), "attributes", ())), seed)


def _with_reviews(products: Iterable[Product], rows: Iterable[Record]) -> Iterator[Product]:
    """The products, with the ratings and reviews of reviews.json."""
    by_asin = {_field(row, "asin", str): row for row in rows}
    for product in products:
        if row := by_asin.get(product.asin):
            reviews = (Record(row.place, review) for review in _field(row, "reviews", list, []))
            fields = tuple(text for review in reviews for text in _review(review))
            product = replace(product, rating=str(row.value.get("average_rating") or product.rating), reviews=fields)
        yield product


def _human_goals(product: Product, goals: Record, seed: int) -> Iterator[Goal]:
    """The product's goals in items_human_ins.json. As in WebShop, one without attributes is no task."""
    for value in _field(goals, product.asin, list, []):
        row = Record(f"{goals.place}, {product.asin}", value)
        if attributes := _texts(row, "instruction_attributes"):
            instruction = _field(row, "instruction", str).strip(".")
            yield _goal(product, instruction, attributes, _texts(row, "instruction_options"), seed)


def _synthetic_goals(product: Product, attributes: Record, seed: int) -> Iterator[Goal]:
    """The product's instruction in items_ins_v2.json, with every combination of its options."""
    row = _entry(attributes, product.asin)
    if instruction := _field(row, "instruction", str, ""):
        names = sorted(product.options)
        for values in itertools.product(*(product.options[name] for name in names)):
            options = ", and ".join(f"{name}: {value}" for name, value in zip(names, values, strict=True))
            text = f"{instruction} with {options}" if options else instruction
            yield _goal(product, text, _texts(row, "instruction_attributes"), values, seed)


def _product(row: Record, attributes: tuple[str, ...], seed: int) -> Product:
    asin, prices = row.value["asin"], _prices(row)
    path = _field(row, "product_category", str).split("\N{SINGLE RIGHT-POINTING ANGLE QUOTATION MARK}")
    bullets = row.value.get("small_description")
    return Product(
        asin=asin,
        title=_field(row, "name", str),
        price=prices[0] + (prices[-1] - prices[0]) * uniform(seed, "price", asin),
        price_tag=" to ".join(f"${price}" for price in prices),
        query=_field(row, "query", str).strip().lower(),
        categories=tuple(level.strip() for level in path),
        attributes=attributes,
        options=_options(Record(row.place, _field(row, "customization_options", dict, {}))),
        description=_field(row, "full_description", str, ""),
        bullets=(bullets,) if isinstance(bullets, str) else _texts(row, "small_description", ()),
    )


def _prices(row: Record) -> list[float]:
    """One price, or the two ends of a range."""
    if not (text := _field(row, "pricing", str, "")):
        return [_UNKNOWN_PRICE]
    if not (amounts := _PRICE.findall(text)):
        raise CoachError(f"{row.place}: pricing must be like '$12.99' or '$5.00 - $9.00', not {text!r}")
    return [float(amount.replace(",", "")) for amount in amounts[:2]]


def _options(row: Record) -> Mapping[str, tuple[str, ...]]:
    options = {}
    for name in (name for name, choices in row.value.items() if choices is not None):
        values = (_field(Record(f"{row.place}, {name}", choice), "value", str) for choice in _field(row, name, list))
        options[name.lower()] = _lowered(value.replace("/", " | ") for value in values)
    return options


def _review(row: Record) -> tuple[str, str, str]:
    title = _field(row, "title", str, "")
    return f'"{title}"', str(row.value.get("score", row.value.get("stars", ""))), _field(row, "review", str, "")


def _goal(product: Product, text: str, attributes: Iterable[str], options: Iterable[str], seed: int) -> Goal:
    """The price limit is the higher of two of the next four multiples of ten."""
    limits, limit = [limit for limit in _LIMITS if limit > product.price][:4], math.inf
    if len(limits) >= 2:
        limit = limits[max(permutation(len(limits), seed, "limit", product.asin, text)[:2])]
        text += f", and price lower than {limit:.2f} dollars"
    return Goal(
        instruction=text, product=product, attributes=_lowered(attributes), options=_lowered(options), price_limit=limit
    )


def _entry(table: Record, asin: str) -> Record:
    return Record(f"{table.place}, {asin}", _field(table, asin, dict, {}))


def _field(row: Record, name: str, kind: type, default: Any = _REQUIRED) -> Any:
    """A field of the given type. WebShop's files leave an optional one out, or have null or "" for it."""
    if not isinstance(row.value, dict):
        raise CoachError(f"{row.place}: expected a JSON object as in WebShop's files, not {row.value!r:.60}")
    value = row.value.get(name)
    if value in (None, "") and default is not _REQUIRED:
        return default
    if not isinstance(value, kind):
        problem = f"not {value!r:.60}" if name in row.value else "but is missing"
        raise CoachError(f"{row.place}: {name} must be {_KINDS[kind]}, {problem}")
    return value


def _texts(row: Record, name: str, default: Any = _REQUIRED) -> tuple[str, ...]:
    values = _field(row, name, list, default)
    if not all(isinstance(value, str) for value in values):
        raise CoachError(f"{row.place}: {name} must be a list of texts, not {values!r:.60}")
    return tuple(values)


def _lowered(texts: Iterable[str]) -> tuple[str, ...]:
    return tuple(text.strip().lower() for text in texts)
