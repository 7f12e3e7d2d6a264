"""The parts from which each check's requests are made."""

import functools
import itertools
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdock import OpSpec
from opdock.extend.testing import Request
from opdock.testing import EXACT, IDENTICAL, Draw
from opdock_conformance.sampling import attributes
from opdock_conformance.sampling.budget import Budget
from opdock_conformance.sampling.sampler import MAX_CASE_ELEMENTS, Sampler

VECTOR_SIZES = (8, 16, 32, 64, 128, 256)
"""Multiples of the vector widths and block sizes in use. Cases get them, and their neighbours."""
MANY_VALUES = 131
"""An axis that gives many pairs of values, and a vector loop with a tail."""
THREADED_ELEMENTS = 220_000
"""TensorFlow's thread pool divides work from 210,000 cycles on, and an element costs at least 1."""
MODEST_RANK = 4
"""For cases with a large size, and for gradients, whose reference runs many times."""

_WIDTHS_OF_TWO = (128, 64, 32)
"""Two large sizes pass the first of these that leaves the case small enough."""
_ELEMENTS_OF_TWO = 120_000
_CHEAP_ELEMENTS = 50_000
"""Past this, the sizes that a case is not about are cut to the smallest."""
_LONG_ELEMENTS = 300_000
_RETRIES = 6
_ONE_AXIS_EVERY = 4
"""Most cases need two axes that could be confused. This often, one is enough."""


class RequestMaker:
    """Makes seeded requests for one op, with one choice of dtypes."""

    def __init__(
        self,
        sampler: Sampler,
        spec: OpSpec,
        budget: Budget,
        seed: int,
        given_sizes: Mapping[str, int],
    ) -> None:
        self.sampler, self.spec, self.budget, self._seed = sampler, spec, budget, seed
        self.given_sizes = given_sizes
        self._size_counts: dict[tuple[int, int], int] = {}

    def rng(self, purpose: str) -> np.random.Generator:
        sampler = self.sampler
        text = "/".join([sampler.schema.name, sampler.dtype, purpose, *sampler.types.values()])
        return np.random.default_rng([self._seed, zlib.crc32(text.encode())])

    # What the generator asks for.

    @functools.cached_property
    def outline(self) -> Draw:
        return self.sampler.outline(self._with_attrs("outline", [{}], MODEST_RANK)[0])

    @property
    def _attr_values(self) -> attributes.AttrValues:
        return self.outline.attribute_options

    @property
    def _defaults(self) -> dict[str, Any]:
        return next(attributes.each_value(self._attr_values))

    @property
    def may_sum(self) -> bool:
        """Whether a result may be a sum of many terms. An exact or elementwise op has none."""
        return self.spec.compare not in (EXACT, IDENTICAL) and not self.sampler.is_elementwise

    @property
    def _example_count(self) -> int:
        """Each of a spec's examples must come up, however many there are."""
        return len(self.spec.samples) if isinstance(self.spec.samples, Sequence) else 0

    def size_count(self, request: Request) -> int:
        """It does not depend on the sizes themselves, so small ones are drawn, and only once."""
        key = request.seed, request.max_rank
        if key not in self._size_counts:
            small = Request(request.seed, max_rank=request.max_rank, other_sizes=1)
            self._size_counts[key] = self.sampler.size_count(small)
        return self._size_counts[key]

    def with_long_size(self, request: Request, number: int, length: int) -> Request:
        """With as many of the other sizes cut to 1 as it takes to keep the case affordable."""
        request = with_size(request, number, length)
        others = [at for at in range(self.size_count(request)) if at != number]
        for other in np.random.default_rng(request.seed).permutation(others)[1:]:
            if _elements(self.sampler.outline(request)) <= _LONG_ELEMENTS:
                break
            request = with_size(request, int(other), 1)
        return request

    def _grown_for_threads(self, request: Request) -> Request | None:
        """With about the smallest other sizes that give enough elements, if those grow at all."""
        size, found, before = 4, None, 0
        while True:
            grown = replace(request, other_sizes=size)
            outline = self.sampler.outline(grown)
            elements = _elements(outline)
            if elements > MAX_CASE_ELEMENTS or sum(outline.sizes) <= before:
                return found
            if elements >= THREADED_ELEMENTS:
                return grown
            found, before = grown, sum(outline.sizes)
            # Elements grow at most as the power of the sizes that is their number.
            free = max(len(outline.sizes) - len(request.sizes), 1)
            size = math.ceil(size * max((THREADED_ELEMENTS / max(elements, 1)) ** (1 / free), 1.1))

    # Building blocks.

    def in_succession(
        self, purpose: str, count: int, max_rank: int = Request.max_rank
    ) -> list[Request]:
        """With successive seeds, on which `Draw.in_turn` relies."""
        first = int(self.rng(purpose).integers(2**30))
        return [Request(first + turn, max_rank=max_rank) for turn in range(count)]

    def _filled_up(
        self, purpose: str, systematic: list[Request], max_rank: int = Request.max_rank
    ) -> list[Request]:
        """These, and random ones for the rest of the budget, or else for half of it."""
        count = self.budget.count(purpose)
        count = max(count - len(systematic), (count + 1) // 2, self._example_count)
        return [*systematic, *self.in_succession(purpose, count, max_rank)]

    def with_axes(
        self, purpose: str, count: int, max_rank: int = Request.max_rank
    ) -> list[Request]:
        """Random ones whose sizes all differ. It passes over scalars, as far as it can."""
        candidates = self.in_succession(f"{purpose} with axes", 4 * (count + 1), max_rank)
        chosen: list[Request] = []
        for request in candidates:
            needed = 1 if (len(chosen) + 1) % _ONE_AXIS_EVERY == 0 else 2
            if len(chosen) < count and self.size_count(request) >= needed:
                chosen.append(request)
        if len(chosen) < count:
            chosen += sorted(candidates, key=lambda r: (r in chosen, -self.size_count(r)))
        return [replace(request, distinct_sizes=True) for request in chosen[:count]]

    def _with_attrs(
        self, purpose: str, mixes: Iterable[Mapping[str, Any]], max_rank: int = Request.max_rank
    ) -> list[Request]:
        """One for each mix. The attributes that it leaves out are random. It has every input."""
        mixes = list(mixes)
        pairs = zip(self.with_axes(purpose, len(mixes), max_rank), mixes, strict=True)
        return [replace(request, attrs=attrs, omitted=()) for request, attrs in pairs]

    def _without_inputs(self, purpose: str) -> list[Request]:
        """With all optional inputs left out, and then with each."""
        names = self.sampler.schema.optional_inputs
        groups = list(dict.fromkeys([names, *((name,) for name in names)])) if names else []
        requests = self._with_attrs(f"{purpose} with fewer inputs", [{}] * len(groups), MODEST_RANK)
        return [replace(r, omitted=group) for r, group in zip(requests, groups, strict=True)]

    def _at_limits(self, count: int) -> list[Request]:
        """For an op with indices, since the checks of hard values meet only one index type."""
        requests = self.with_axes("limits", count, MODEST_RANK) if self.outline.has_limits else []
        return [replace(request, at_limits=True) for request in requests]

    def _each_value(self, purpose: str) -> list[Request]:
        return self._with_attrs(purpose, attributes.each_value(self._attr_values))

    def _with_every_size(self, purpose: str, size: int) -> Request:
        (request,) = self._with_attrs(f"{purpose} of one size", [self._defaults], MODEST_RANK)
        return self.with_all_sizes(request, size)

    def with_all_sizes(self, request: Request, size: int) -> Request:
        return replace(request, sizes=dict.fromkeys(range(self.size_count(request)), size))

    def _each_size_at(self, purpose: str, size: int) -> list[Request]:
        (request,) = self._with_attrs(f"{purpose} of each size", [self._defaults], MODEST_RANK)
        return [with_size(request, number, size) for number in range(self.size_count(request))]

    def _sizes_in_turn(
        self, purpose: str, rounds: int = 1, max_rank: int = MODEST_RANK
    ) -> Iterator[tuple[bool, Request, int]]:
        """Requests, each with the number of the size to set, and whether it is of the first round.

        That round sets each size of one call with the default attributes. Later calls are random.
        """
        count = self.budget.count(purpose)
        if self.budget.for_cases_of(purpose).is_thorough and not self.budget.is_runtime:
            (first,) = self._with_attrs(f"first {purpose}", [self._defaults], max_rank)
            sizes = self.size_count(first)
            yield from ((True, first, number) for number in reversed(range(sizes)))
            count = max(count - sizes, (count + 1) // 2, (rounds - 1) * sizes)
        for turn, request in enumerate(self.with_axes(purpose, count, max_rank)):
            if sizes := self.size_count(request):
                yield False, request, sizes - 1 - turn % sizes

    def _around_widths(self, purpose: str, rounds: int) -> Iterator[Request]:
        rng, offsets = self.rng(f"widths of {purpose}"), itertools.cycle((1, -1, 0))
        for is_first, request, number in self._sizes_in_turn(purpose, rounds):
            if is_first:  # A kernel that is wrong past some width is wrong past the widest.
                yield (wide := with_size(request, number, VECTOR_SIZES[-1] + 1))
                if optional := self.sampler.schema.optional_inputs:  # That is often a fast path.
                    yield replace(wide, omitted=optional)
            else:
                yield with_size(request, number, int(rng.choice(VECTOR_SIZES)) + next(offsets))

    def _two_large_sizes(self, purpose: str) -> Iterator[Request]:
        """Each two sizes at once, since a blocked kernel has a tail in both."""
        (plain,) = self._with_attrs(purpose, [self._defaults], MODEST_RANK)
        pairs = list(itertools.combinations(range(self.size_count(plain)), 2))
        order = self.rng(purpose).permutation(len(pairs))
        for first, second in (pairs[at] for at in order[: self.budget.count(purpose)]):
            for width in _WIDTHS_OF_TWO:
                request = replace(plain, sizes={first: width + 1, second: width + 3})
                if _elements(self.sampler.outline(request)) > _CHEAP_ELEMENTS:
                    request = replace(request, other_sizes=1)
                outline = self.sampler.outline(request)
                is_as_asked = {width + 1, width + 3} <= {*outline.sizes}  # An op may limit a size.
                if is_as_asked and _elements(outline) <= _ELEMENTS_OF_TWO:
                    yield request
                    break

    def _often_wide(self, purpose: str, count: int) -> Iterator[Request]:
        """Random ones, of which every other has an axis of `MANY_VALUES`."""
        for turn, request in enumerate(self.in_succession(purpose, count, max_rank=3)):
            if turn % 2 == 0:
                later = (replace(request, seed=request.seed + count * n) for n in range(_RETRIES))
                request = next(filter(self.size_count, later), request)  # A scalar has no axis.
                if sizes := self.size_count(request):
                    request = with_size(request, sizes - 1 - turn // 2 % sizes, MANY_VALUES)
            yield request


def with_size(request: Request, number: int, size: int) -> Request:
    return replace(request, sizes={**request.sizes, number: size})


def _elements(outline: Draw) -> int:
    return outline.elements or math.prod(outline.sizes)  # Fill has its sizes in no input.
