"""What the checks ask of a sampler, whichever way an op's cases are made."""

import abc
import zlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from opdock import SchemaError
from opdock_conformance.sampling.cases import Case, Recipe

if TYPE_CHECKING:
    from opdock_conformance.subject import Subject

VECTOR_SIZES = (8, 16, 32, 64, 128, 256)
"""Multiples of the vector widths and block sizes in use. Cases get them, and their neighbours."""
LONG = 65_537
"""One more than fits 16 bits."""
LONG_IN_LOW_PRECISION = 10_007
"""A sum of this many ordinary numbers stalls in 16 bits, but does not overflow."""
SHARDED_ELEMENTS = 200_000
"""Enough for a kernel to divide its work among threads."""
MAX_CASE_ELEMENTS = 1_200_000


class Sampler(abc.ABC):
    """Seeded recipes for one subject. Every kernel of an op meets the same cases."""

    def __init__(self, subject: "Subject") -> None:
        self.subject = subject

    @property
    def max_shrink_attempts(self) -> int:
        """The limit on shrinking. It is a count and not a time, so that runs are repeatable."""
        return 30

    def rng(self, purpose: str) -> np.random.Generator:
        subject = self.subject
        text = "/".join([subject.schema.name, subject.dtype, purpose, *subject.types.values()])
        return np.random.default_rng([subject.options.seed, zlib.crc32(text.encode())])

    def valid_case(self, recipe: Recipe) -> Case:
        """The recipe's case, drawn again while it is refused. Raises the first `SchemaError`."""
        try:
            return self.draw(recipe)
        except SchemaError:
            for other in self.alternatives(recipe):
                try:
                    return self.draw(other)
                except SchemaError:
                    continue
            raise

    @abc.abstractmethod
    def draw(self, recipe: Recipe) -> Case:
        """Raises `SchemaError` if the recipe makes no valid call."""

    @abc.abstractmethod
    def alternatives(self, recipe: Recipe) -> Iterator[Recipe]:
        """Recipes that serve the same purpose as one that made no valid call."""

    @abc.abstractmethod
    def smaller(self, recipe: Recipe) -> Iterator[Recipe]:
        """Simpler recipes to try when this one fails, the boldest steps first."""

    @abc.abstractmethod
    def resized(self, case: Case) -> Case | None:
        """A case like this one in which sizes differ, or None if there is none."""

    @abc.abstractmethod
    def magnified(self, case: Case) -> Case | None:
        """The case with values large enough to saturate and to be clipped, if that is valid."""

    def redrawn(self, case: Case, turn: int) -> Case | None:
        """The same recipe with other data, or None if that makes no valid call."""
        return self._drawn_if_valid(case.recipe.with_seed(case.recipe.seed + turn))

    def _drawn_if_valid(self, recipe: Recipe) -> Case | None:
        try:
            return self.draw(recipe)
        except SchemaError:
            return None

    # The recipes for each purpose.

    @abc.abstractmethod
    def few(self) -> list[Recipe]:
        """For checks that do not depend on the values. The first is the plainest."""

    @abc.abstractmethod
    def traced(self) -> list[Recipe]:
        """For checks that can afford few cases. The first sets the most attributes."""

    @abc.abstractmethod
    def shapes(self) -> Iterable[Recipe]:
        """Most of these are among those of `values`, which then need not run again."""

    @abc.abstractmethod
    def empty(self) -> Iterable[Recipe]:
        """One size at a time is 0."""

    @abc.abstractmethod
    def values(self) -> Iterable[Recipe]:
        """Ordinary values, with every attribute varied."""

    @abc.abstractmethod
    def edges(self) -> Iterable[Recipe]:
        """Finite values that are hard: ties, halves, tiny and large ones, integers' limits."""

    @abc.abstractmethod
    def special(self) -> Iterable[Recipe]:
        """NaN, infinities and signed zeros."""

    @abc.abstractmethod
    def vector_sizes(self) -> Iterable[Recipe]:
        """Sizes at and around the multiples of a vector's width."""

    @abc.abstractmethod
    def long(self) -> Iterable[Recipe]:
        """One very long axis."""

    @abc.abstractmethod
    def sharded(self) -> Iterable[Recipe]:
        """Enough elements for a kernel to use several threads."""

    @abc.abstractmethod
    def gradients(self) -> list[Recipe]:
        """Small cases with ordinary values."""

    @abc.abstractmethod
    def steps(self) -> Iterable[Recipe]:
        """The cases that an update of variables is repeated on."""
