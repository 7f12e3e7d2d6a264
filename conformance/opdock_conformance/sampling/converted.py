"""The sampler for a kernel that converts or compiles each new call, as a runtime does."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from opdock import SchemaError
from opdock.extend.testing import Values, numbers
from opdock.testing import IDENTICAL
from opdock_conformance.sampling.cases import Recipe
from opdock_conformance.sampling.generated import GeneratedSampler

_LONG_AXIS = 131
"""Long enough for many pairs of values, and for a vector loop with a tail."""
_MOVED_AXIS = 17
"""Enough for an op that only moves its values. A compiler may write code for each of its rows."""
_LONGEST = 2053
"""In the quick profile, since converting some ops takes time in the square of a length."""


class ConvertedSampler(GeneratedSampler):
    """Draws few shapes and many values.

    New shapes or attributes cost a conversion, and new values cost almost nothing. So the checks
    of values share their calls, and differ in what they feed them.
    """

    @property
    def max_shrink_attempts(self) -> int:
        return 24 if self.subject.gets_every_case else 4

    def few(self) -> list[Recipe]:
        return self.values()[:1]

    def shapes(self) -> list[Recipe]:
        return self.values()

    def empty(self) -> Iterator[Recipe]:
        return itertools.islice(super().empty(), self._count(2, 1, 1))

    def values(self) -> list[Recipe]:
        """The first has a long axis."""
        key = "shared recipes"
        if key not in self.subject.memo:
            first = self._recipes("long axis", 1, with_axes=True, rank=3)[0]
            others = self._recipes("values", max(self._count(8, 2, 1) - 1, self._example_count))
            only_moves = self.subject.spec.compare == IDENTICAL and not self.subject.gets_every_case
            length = _MOVED_AXIS if only_moves else _LONG_AXIS
            self.subject.memo[key] = [next(self._with_size(first, 0, length), first), *others]
        return list(self.subject.memo[key])

    def vector_sizes(self) -> Iterator[Recipe]:
        if not self.subject.gets_every_case:
            return iter(self.values()[:1])
        return itertools.islice(super().vector_sizes(), self._count(2, 1, 1))

    def long(self) -> Iterator[Recipe]:
        return itertools.islice(super().long(), self._count(2, 1, 1))

    def gradients(self) -> list[Recipe]:
        return self.values()[: self._count(3, 1, 1)]

    def _long_length(self) -> int:
        may_stall = numbers.is_low_precision(self.subject.dtype) and self._may_sum()
        return super()._long_length() if may_stall or self.subject.is_full else _LONGEST

    def _with_values(self, purpose: str, kinds: list[Values], count: int) -> Iterator[Recipe]:
        for kind in dict.fromkeys(kinds):
            for recipe in [*self.values(), *self._with_other_values(self.values()[0])]:
                yield replace(recipe, flavor=kind)

    def _with_other_values(self, recipe: Recipe) -> list[Recipe]:
        """Recipes that replay this one's sizes and choices from other seeds."""
        try:
            drawn = self.valid_case(recipe).recipe
        except SchemaError:
            return []
        return [drawn.with_seed(drawn.seed + step) for step in (1, 2)]
