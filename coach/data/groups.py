"""The one record that every model scores and every trainer learns from."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, total_ordering
from itertools import accumulate, chain, pairwise
from typing import ClassVar, Self, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from coach.errors import CoachError

N = TypeVar("N", int, float)


@total_ordering
class _ArrayTuple(Sequence[N]):
    """Numbers in one array, which behave as their tuple does: `+` concatenates, and `==` and `hash` agree with it.

    It is made from a tuple, a list, an array or a tensor. `np.asarray` gives a read-only view, without a copy.
    """

    __slots__ = ("_array",)
    _array: array
    _typecode: ClassVar[str]
    _expected: ClassVar[str]

    def __new__(cls, values: Iterable[N] = ()) -> Self:
        if type(values) is cls:
            return values
        if isinstance(values, np.ndarray) and values.ndim == 1 and np.can_cast(values.dtype, cls._typecode):
            return cls._wrap(array(cls._typecode, values.astype(cls._typecode, copy=False).tobytes()))
        try:
            if not isinstance(values, (list, tuple, array)):
                values = values.tolist() if hasattr(values, "tolist") else list(values)
            return cls._wrap(array(cls._typecode, values))
        except (TypeError, OverflowError) as error:
            raise CoachError(f"{cls._expected}: {error}") from None

    @classmethod
    def _wrap(cls, values: array) -> Self:
        """Without a copy, for an array that nothing else refers to."""
        self = object.__new__(cls)
        self._array = values
        return self

    def tolist(self) -> list[N]:
        """As Python numbers, such as `json.dumps` needs."""
        return self._array.tolist()

    def count(self, value: float) -> int:
        return self._array.count(value)

    def index(self, value: float, start: int = 0, stop: int = sys.maxsize) -> int:
        return self._array.index(value, start, stop)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(memoryview(self._array).toreadonly(), dtype, copy=copy or None)

    def __len__(self) -> int:
        return len(self._array)

    def __iter__(self) -> Iterator[N]:
        return iter(self._array)

    @overload
    def __getitem__(self, index: int) -> N: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> N | Self:
        return self._wrap(self._array[index]) if type(index) is slice else self._array[index]

    def __add__(self, other: Self | tuple[N, ...]) -> Self:
        if not isinstance(other, (tuple, type(self))):
            return NotImplemented
        return self._wrap(self._array + type(self)(other)._array)

    def __radd__(self, other: tuple[N, ...]) -> Self:
        # Python tries this first for `some_list += tokens`, which must go on to extend the list.
        return type(self)(other) + self if isinstance(other, tuple) else NotImplemented

    def __mul__(self, times: int) -> Self:
        return self._wrap(self._array * times)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, tuple):
            return len(other) == len(self._array) and other == tuple(self._array)
        return self._array == other._array if isinstance(other, _ArrayTuple) else NotImplemented

    def __lt__(self, other: Self | tuple[N, ...]) -> bool:
        return self._array < other._array if isinstance(other, _ArrayTuple) else tuple(self._array) < other

    def __hash__(self) -> int:
        return hash(tuple(self._array))

    def __reduce__(self) -> tuple[type[Self], tuple[array]]:
        return type(self), (self._array,)

    def __repr__(self) -> str:
        return repr(tuple(self._array))


class Tokens(_ArrayTuple[int]):
    """Token ids, as an immutable sequence with four bytes (int32) for each."""

    __slots__ = ()
    _typecode, _expected = "i", "token ids must be a flat sequence of whole numbers below 2**31"


class Weights(_ArrayTuple[float]):
    """Tokens' weights. They are float64, since rounding one would change the fingerprints that runs have stored."""

    __slots__ = ()
    _typecode, _expected = "d", "weights must be a flat sequence of numbers"


@dataclass(frozen=True, init=False)
class Continuation:
    """Token ids with a weight each. Weight 0 marks context, such as an observation or a user's turn."""

    ids: Tokens
    weights: Weights

    def __init__(self, ids: Iterable[int], weights: Iterable[float]) -> None:
        object.__setattr__(self, "ids", Tokens(ids))
        object.__setattr__(self, "weights", Weights(weights))
        if not 0 < len(self.ids) == len(self.weights):
            raise CoachError(
                f"a continuation needs at least one token and a weight for each, not {len(self.ids)} ids and "
                f"{len(self.weights)} weights"
            )

    @classmethod
    def of(cls, ids: Iterable[int]) -> "Continuation":
        """A continuation in which every token has weight 1."""
        ids = Tokens(ids)
        return cls(ids, Weights((1.0,)) * len(ids))

    @cached_property
    def trained(self) -> np.ndarray:
        """[weighted tokens] Their positions, as read-only int64."""
        positions = np.asarray(self.weights).nonzero()[0]
        positions.flags.writeable = False
        return positions

    def __reduce__(self) -> tuple[type["Continuation"], tuple[Tokens, Iterable[float]]]:
        """Weights of 0 and 1 travel between ranks as one byte each, and `trained` does not travel."""
        weights = np.asarray(self.weights)
        mask = weights != 0
        return type(self), (self.ids, mask if (mask == weights).all() else self.weights)


@dataclass(frozen=True, init=False)
class Group:
    """A prefix and its continuations: one for an SFT row, two for a preference pair, n for n samples of a prompt."""

    prefix: Tokens
    continuations: tuple[Continuation, ...]
    sizes: tuple[int, ...] = ()
    """How many continuations each completion has, if not one. A completion of several turns takes several where the
    chat template rewrites earlier turns."""
    labels: tuple[bool, ...] = ()
    """In unpaired preference data, whether each completion is desirable."""

    def __init__(
        self,
        prefix: Iterable[int],
        continuations: Iterable[Continuation],
        sizes: Iterable[int] = (),
        labels: Iterable[bool] = (),
    ) -> None:
        labels = tuple(labels)
        object.__setattr__(self, "prefix", Tokens(prefix))
        object.__setattr__(self, "continuations", tuple(continuations))
        object.__setattr__(self, "sizes", tuple(sizes))
        object.__setattr__(self, "labels", tuple(map(bool, labels)))
        if not self.prefix or not self.continuations:
            raise CoachError("a group needs a prefix of at least one token, and at least one continuation")
        if self.sizes and (min(self.sizes) < 1 or sum(self.sizes) != len(self.continuations)):
            raise CoachError(f"the sizes {self.sizes} do not divide {len(self.continuations)} continuations")
        if labels and (labels != self.labels or len(labels) != len(self.sizes or self.continuations)):
            raise CoachError(
                f"a group's labels must be True or False for each of its {len(self.completions)} completions, not "
                f"{labels}"
            )

    @classmethod
    def of(
        cls, prefix: Iterable[int], completions: Sequence[Sequence[Continuation]], labels: Iterable[bool] = ()
    ) -> "Group":
        """The group whose `completions` these are."""
        sizes = tuple(map(len, completions))
        return cls(prefix, chain.from_iterable(completions), sizes if set(sizes) != {1} else (), labels)

    @property
    def completions(self) -> list[tuple[Continuation, ...]]:
        """The continuations of each completion. Those of a pair are its chosen and its rejected side."""
        ends = accumulate(self.sizes or [1] * len(self.continuations), initial=0)
        return [self.continuations[start:end] for start, end in pairwise(ends)]

    def last_turns(self) -> "Group":
        """With the last continuation of each completion: the whole conversation, which a reward model scores."""
        return Group(self.prefix, [completion[-1] for completion in self.completions], labels=self.labels)


def shared_length(*sequences: Sequence[object]) -> int:
    """How many items the sequences have in common at their start."""
    shortest = min(map(len, sequences))
    if all(sequence[:shortest] == sequences[0][:shortest] for sequence in sequences[1:]):
        return shortest
    return next(
        i for i, (first, *others) in enumerate(zip(*sequences, strict=False)) if others != [first] * len(others)
    )
