"""WebShop's pages. A page never changes: it shows its fields, and each of its labels leads to another page."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from coach.environments.shop.catalogue import Product

PAGE_SIZE = 10
BUY, BACK, PREVIOUS, NEXT = "Buy Now", "Back to Search", "< Prev", "Next >"


class Page(Protocol):
    """What the agent sees."""

    def fields(self, instruction: str) -> list[str]:
        """The texts on the page, from top to bottom."""

    def links(self) -> dict[str, "Page"]:
        """Where each label leads."""


@dataclass(frozen=True)
class SearchPage:
    """Where an episode starts."""

    def fields(self, instruction: str) -> list[str]:
        return ["WebShop", "Instruction:", instruction, "Search"]

    def links(self) -> dict[str, Page]:
        return {}


@dataclass(frozen=True)
class ResultsPage:
    """Ten of the products that a search found. As in WebShop, even the last page has a next one, which is empty."""

    products: tuple[Product, ...]
    number: int = 1

    @property
    def shown(self) -> tuple[Product, ...]:
        return self.products[(self.number - 1) * PAGE_SIZE : self.number * PAGE_SIZE]

    def fields(self, instruction: str) -> list[str]:
        position = f"Page {self.number} (Total results: {len(self.products)})"
        rows = (text for product in self.shown for text in (product.asin, product.title, product.price_tag))
        return ["Instruction:", instruction, BACK, position, *self._other_pages(), *rows]

    def links(self) -> dict[str, Page]:
        items = {product.asin: ItemPage(product, self) for product in self.shown}
        return {**items, BACK: SearchPage(), **self._other_pages()}

    def _other_pages(self) -> dict[str, Page]:
        numbers = {PREVIOUS: self.number - 1, NEXT: self.number + 1}
        return {label: replace(self, number=number) for label, number in numbers.items() if number}


@dataclass(frozen=True)
class ItemPage:
    """One product. It does not show which options are chosen, and leaving it for the results forgets them."""

    product: Product
    results: ResultsPage
    chosen: Mapping[str, str] = field(default_factory=dict)

    def fields(self, instruction: str) -> list[str]:
        product = self.product
        options = (text for name, values in product.options.items() for text in (name, *values))
        facts = product.title, f"Price: {product.price_tag}", f"Rating: {product.rating}"
        return ["Instruction:", instruction, BACK, PREVIOUS, *options, *facts, *self._details(), BUY]

    def links(self) -> dict[str, Page]:
        options = {
            value: replace(self, chosen={**self.chosen, name: value})
            for name, values in self.product.options.items()
            for value in values
        }
        return {**options, **self._details(), BACK: SearchPage(), PREVIOUS: self.results, BUY: Receipt(self)}

    def _details(self) -> dict[str, Page]:
        return {
            "Description": DetailPage(self, (self.product.description,)),
            "Features": DetailPage(self, self.product.bullets),
            "Reviews": DetailPage(self, self.product.reviews or ("No reviews found",)),
        }


@dataclass(frozen=True)
class DetailPage:
    """A product's description, features or reviews."""

    item: ItemPage
    texts: tuple[str, ...]

    def fields(self, instruction: str) -> list[str]:
        return ["Instruction:", instruction, BACK, PREVIOUS, *self.texts]

    def links(self) -> dict[str, Page]:
        return {BACK: SearchPage(), PREVIOUS: self.item}


@dataclass(frozen=True)
class Receipt:
    """Where an episode ends."""

    item: ItemPage

    def fields(self, instruction: str) -> list[str]:
        return ["Thank you for shopping with us!"]

    def links(self) -> dict[str, Page]:
        return {}


def render(page: Page, instruction: str) -> str:
    """The page as the agent reads it."""
    return " [SEP] ".join(text.strip() for text in page.fields(instruction) if text.strip())


def click(page: Page, label: str) -> Page:
    """The page that `label` leads to, whatever its case, or the same page if it has no such label."""
    return {name.lower(): target for name, target in page.links().items()}.get(label.strip().lower(), page)
