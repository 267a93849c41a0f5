"""A shop's products and goals, its full-text search, and WebShop's reward for a purchase."""

import functools
import re
import sqlite3
import threading
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

from rapidfuzz import fuzz, utils

MAX_RESULTS = 50

_SEARCH = "SELECT rowid FROM products WHERE products MATCH ? ORDER BY bm25(products), rowid LIMIT ?"


_WORD = re.compile(r"[^\W_]+")
# The stem of four letters keeps "table", "cable" and "bed" among the nouns.
_ADJECTIVE = re.compile(r"\w{4,}(?:able|ible|less|proof|weight|ful|ous|ed)")
_FUNCTION_WORDS = """a all an and any are as at be but by each for from i if in into is it its my no not of off on or
our out over per s so than that the their then there these they this to under up was will with without x you your"""
_FUNCTION = frozenset(_FUNCTION_WORDS.split())

# WebShop's list. Its order counts: the first that an option contains stands for the option.
_COLOUR_WORDS = """alabaster apricot aqua ash asphalt azure banana beige black blue blush bordeaux bronze brown burgundy
camel camo caramel champagne charcoal cheetah chestnut chocolate christmas coffee cognac copper coral cranberry cream
crystal dark denim eggplant elephant espresso fuchsia gold granite grape graphite grass gray green grey heather indigo
ivory ivy khaki lavender lemon leopard light lilac lime magenta maroon mauve merlot midnight mint mocha multicolor
mushroom mustard natural navy nude olive orange peach pewter pink plum purple rainbow red rose royal rust sand sapphire
seashell silver skull slate steel stone stonewash sunflower tan taupe teal tiger turquoise violet walnut wheat white
wine yellow"""
_COLOURS = tuple(_COLOUR_WORDS.split())


@dataclass(frozen=True, kw_only=True, slots=True)
class Product:
    """One product. Its attributes, its query and its options are in lower case."""

    asin: str
    title: str
    price: float
    price_tag: str
    """What the pages show, which may be a range."""
    query: str = ""
    """The search that the product was collected under."""
    categories: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()
    """Hidden from the agent."""
    options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    description: str = ""
    bullets: tuple[str, ...] = ()
    rating: str = "N.A."
    reviews: tuple[str, ...] = ()
    """The fields of the page of reviews."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Goal:
    """One task. The agent sees only the instruction."""

    instruction: str
    product: Product
    """The product that the instruction was written for. Others may score as much."""
    attributes: tuple[str, ...]
    options: tuple[str, ...]
    price_limit: float


class Catalogue:
    """Searches products by BM25, from any thread. All environments of a process share one."""

    def __init__(self, products: Iterable[Product]) -> None:
        self.products = tuple(products)
        self._lock = threading.Lock()
        self._index = sqlite3.connect(":memory:", check_same_thread=False)
        with self._index:
            self._index.execute("CREATE VIRTUAL TABLE products USING fts5(text, content='', tokenize='porter')")
            rows = enumerate(map(_indexed_text, self.products))
            self._index.executemany("INSERT INTO products(rowid, text) VALUES (?, ?)", rows)
        # Rollouts repeat each other's searches.
        self.search = functools.lru_cache(2**14)(self._search)

    def _search(self, text: str) -> tuple[Product, ...]:
        """The best products that have any of the words. Ties keep the catalogue's order."""
        # Quoted, a word is never one of FTS5's operators.
        if not (query := " OR ".join(f'"{word}"' for word in dict.fromkeys(_content_words(text)))):
            return ()
        with self._lock:
            return tuple(self.products[row] for (row,) in self._index.execute(_SEARCH, (query, MAX_RESULTS)))


def _indexed_text(product: Product) -> str:
    """The fields that WebShop indexes."""
    options = (word for name, values in product.options.items() for word in (name, *values))
    return " ".join((product.title, product.description, *product.bullets[:1], *options))


def reward(goal: Goal, bought: Product, chosen: Collection[str]) -> float:
    """The share of the goal's attributes, options and price that are met, times the match of the product's type."""
    attributes = sum(has_attribute(bought, wanted) for wanted in goal.attributes)
    options = sum(any(same_option(wanted, value) for value in chosen) for wanted in goal.options)
    met = attributes + options + (bought.price <= goal.price_limit)
    return type_match(goal.product, bought) * met / (len(goal.attributes) + len(goal.options) + 1)


def has_attribute(product: Product, wanted: str) -> bool:
    """Whether the product lists something like `wanted`, or its texts contain it."""
    texts = product.title, " ".join(product.bullets), product.description
    return any(_alike(wanted, attribute) for attribute in product.attributes) or any(
        wanted in text.lower() for text in texts
    )


def same_option(wanted: str, value: str) -> bool:
    """Whether choosing `value` counts as choosing `wanted`."""
    return _alike(_plain_colour(wanted), _plain_colour(value))


def type_match(wanted: Product, bought: Product) -> float:
    """0, 0.1, 0.5 or 1: how surely `bought` is the same kind of thing as `wanted`."""
    named = _nouns(wanted.title)
    # With no noun to go by, WebShop takes the share that leaves the decision to the query and the categories.
    share = len(set(named) & set(_nouns(bought.title))) / len(named) if named else 0.2
    if share < 0.1:
        return 0.1 if share else 0.0
    related = wanted.query == bought.query or len(set(wanted.categories) & set(bought.categories)) >= 2
    return 1.0 if related or share > 0.2 else 0.5


def _alike(first: str, second: str) -> bool:
    # WebShop's library rounds the ratio to a whole number.
    return round(fuzz.token_set_ratio(first, second, processor=utils.default_process)) > 85


def _content_words(text: str) -> list[str]:
    """The words and numbers of `text` in lower case, without articles, prepositions and their like."""
    return [word for word in _WORD.findall(text.lower()) if word not in _FUNCTION]


def _nouns(title: str) -> list[str]:
    """The content words that hold no digit and do not end like an adjective. WebShop asks spaCy's tagger instead."""
    return [word for word in _content_words(title) if word.isalpha() and not _ADJECTIVE.fullmatch(word)]


def _plain_colour(option: str) -> str:
    """The colour that `option` contains, or else all of it."""
    return next((colour for colour in _COLOURS if colour in option), option)
