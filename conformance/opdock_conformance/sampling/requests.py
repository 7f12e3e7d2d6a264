"""The cases that each check asks for. Every kernel of an op meets the same ones.

Most checks get two kinds. Systematic cases go through the attributes, sizes or inputs in turn, and
random ones leave everything to the generator.
"""

import collections
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from opdock.extend.testing import ROW_CHANGES, Request, Values, numbers
from opdock_conformance.sampling import attributes
from opdock_conformance.sampling.cases import Case
from opdock_conformance.sampling.from_declaration import has_size, marked_values
from opdock_conformance.sampling.request_maker import (
    MODEST_RANK,
    VECTOR_SIZES,
    RequestMaker,
    with_size,
)
from opdock_conformance.sampling.sampler import MIN_ROW

LONG = 65_537
"""One more than fits 16 bits."""
_FEW_ROWS = 16
_PAIRS_OF_INPUTS = 6
_TRIES = 8
"""For a call whose inputs have the shapes that a check needs, where they may also broadcast."""
_SQUARE_SIZES = (3, 4, 8)
"""The later ones are for ops whose rules refuse the first."""


class Requests(RequestMaker):
    """Seeded requests for one op, with one choice of dtypes."""

    def few(self) -> list[Request]:
        """For checks that do not depend on the values. The first is the plainest."""
        mixes = [self._defaults, {}]
        if self.budget.is_full:
            mixes += attributes.all_set(self._attr_values)
        return [*self._with_attrs("few", mixes), *self._without_inputs("few")[:1]]

    def traced(self) -> list[Request]:
        """For checks that can afford few cases. The first sets the most attributes."""
        first, *others = attributes.all_set(self._attr_values)
        head, *rest = self._with_attrs("traced", [first, self._defaults, *others, {}, {}, {}])
        if not self.sampler.is_from_declaration:  # A generator may broadcast a single value.
            head = self._least_broadcast
        return [head, *self._without_inputs("traced")[:1], *rest]

    def shapes(self) -> list[Request]:
        systematic = [self._with_every_size("shapes", 1)]
        if self.budget.is_thorough:
            systematic += [*self._each_value("shapes"), *self._each_size_at("shapes", 1)]
        return self._filled_up("shapes", systematic)

    def empty(self) -> Iterator[Request]:
        """One size at a time is 0."""
        for _, request, number in self._sizes_in_turn("empty", rounds=2):
            yield with_size(request, number, 0)

    def values(self) -> list[Request]:
        """Ordinary values, with every attribute varied."""
        systematic = [*self._each_value("values"), *self._without_inputs("values")]
        if self.budget.is_thorough:
            schema = self.sampler.schema
            mixes = attributes.pairwise(self._attr_values, self.rng("pairs"))
            systematic += [*self._with_attrs("pairs", mixes), *self._each_size_at("ones", 1)]
            plain = self._with_attrs("marked", [self._defaults])[0]
            systematic += [replace(plain, filled=filled) for filled in marked_values(schema)]
            systematic += self._zeros()
        return [*self._filled_up("values", systematic), *self._at_limits(4)]

    def edges(self) -> Iterator[Request]:
        """Finite values that are hard: ties, halves, tiny and large ones, integers' limits."""
        kinds = self._hard_kinds()
        count = max(self.budget.count("edges"), len(kinds))
        for turn, request in enumerate(self._often_wide("edges", count)):
            yield replace(request, values=kinds[turn % len(kinds)])

    def special(self) -> Iterator[Request]:
        """NaN, infinities and signed zeros: alone, since a NaN would hide all else, and mixed."""
        alone = [
            (name, value)
            for name, domain in self.outline.domains.items()
            for value in (math.nan, -math.inf, math.inf)
            if domain.holds(value) and numbers.is_inexact(self.outline.dtype_of(name))
        ]
        count = self.budget.count("special")
        if self.sampler.is_elementwise:  # There one value hides no other.
            alone = []
        elif not self.budget.is_thorough:
            alone = [alone[at] for at in self.rng("share").permutation(len(alone))[: count // 2]]
        for (name, value), request in zip(alone, self.with_axes("alone", len(alone)), strict=True):
            yield replace(request, values="special", targets=(name,), planted=value)
        for request in self._often_wide("special", max(count - len(alone), (count + 1) // 2)):
            yield replace(request, values="special")

    def rows(self) -> Iterator[Request]:
        """Each change of the rows in each input, as far as the budget goes, and then in all."""
        outline = self.outline
        names = [name for name in outline.with_rows if numbers.is_inexact(outline.dtype_of(name))]
        targets = [(name,) for name in names] + ([tuple(names)] if len(names) > 1 else [])
        changes = [
            (how, targets[(at + turn) % len(targets)])
            for turn in range(len(targets))
            for at, how in enumerate(ROW_CHANGES)
        ][: max(self.budget.count("rows"), len(ROW_CHANGES))]
        requests = self.with_axes("rows", len(changes), max_rank=3)
        for request, (how, chosen) in zip(requests, changes, strict=True):
            yield replace(request, values="rows", rows=how, targets=chosen, other_sizes=MIN_ROW)

    def alike_inputs(self) -> Iterator[Request]:
        """Inputs with the same values: all that can have them, and then each two."""
        plain, shared = self._call_with_like_inputs()
        if plain is None:
            return
        pairs = [pair for names in shared for pair in itertools.combinations(names, 2)]
        every = [tuple(name for names in shared for name in names)] if shared else []
        for targets in list(dict.fromkeys([*every, *pairs]))[: 1 + _PAIRS_OF_INPUTS]:
            yield replace(plain.request, targets=targets, are_targets_alike=True)

    def given(self) -> Iterator[Request]:
        """The sizes that the user asked for, with the default attributes and with others."""
        schema, given = self.sampler.schema, self.given_sizes.items()
        is_named = self.sampler.is_from_declaration
        sizes = {name: size for name, size in given if is_named and has_size(schema, name)}
        mixes = [self._defaults, next(attributes.all_set(self._attr_values))] if sizes else []
        for turn, plain in enumerate(self._with_attrs("given", _without_repeats(mixes), 1)):
            request = replace(plain, sizes=sizes, is_given=True)
            if turn == 0 or self._may_be_valid(request):  # Other attributes may forbid the sizes.
                yield request

    def plain(self, count: int) -> list[Request]:
        """With the default attributes, and few axes."""
        return self._with_attrs("plain", [self._defaults] * count, max_rank=2)

    def vector_sizes(self) -> Iterator[Request]:
        """Sizes at and around the multiples of a vector's width."""
        yield from self.given()
        yield from self._around_widths("sizes", rounds=2)
        yield from self._two_large_sizes("pairs of sizes")
        if self.budget.is_thorough:  # Where all sizes differ, no path for square shapes is taken.
            yield self._with_every_size("square", 3)

    def long(self) -> Iterator[Request]:
        """One very long axis. In 16 bits its terms have one sign, and else in every other case."""
        is_low = numbers.is_low_precision(self.sampler.dtype)
        for turn, (_, request, number) in enumerate(self._sizes_in_turn("long", max_rank=2)):
            values: Values = "positive" if is_low or turn % 2 else "ordinary"
            request = replace(request, other_sizes=1, values=values)
            yield self.with_long_size(request, number, self.long_length)

    @property
    def long_length(self) -> int:
        return LONG

    def threaded(self) -> Iterator[Request]:
        """Enough elements for several threads: in like sizes, in long rows, and in short ones."""
        requests = self.with_axes("threads", self.budget.count("threads"), MODEST_RANK)
        for turn, request in enumerate(requests):
            if turn % 3 and (count := self.size_count(request)) > 1:
                small = range(count - 1) if turn % 3 == 1 else [count - 1]
                size = math.ceil(_FEW_ROWS ** (1 / len(small)))
                request = replace(request, sizes=dict.fromkeys(small, size))
            if grown := self._grown_for_threads(request):
                yield grown

    def gradients(self) -> list[Request]:
        """Small cases with ordinary values. The first is the plainest."""
        mixes = [self._defaults, *attributes.all_set(self._attr_values)]
        if self.budget.is_thorough:
            mixes += attributes.each_value(self._attr_values)
        if self.budget.is_full:
            mixes += attributes.pairwise(self._attr_values, self.rng("pairs"))
        systematic = self._with_attrs("first gradients", _without_repeats(mixes), MODEST_RANK)
        if self.budget.is_thorough:
            systematic.append(self._with_every_size("gradients", 1))
            systematic += self._without_inputs("gradients")
        return self._filled_up("gradients", systematic, MODEST_RANK)

    @functools.cached_property
    def first_gradient(self) -> int:
        """The seed of the first of `gradients`."""
        return self.gradients()[0].seed

    def large_gradients(self) -> Iterator[Request]:
        yield from self.given()
        yield from self._around_widths("large gradients", rounds=1)
        yield from self._two_large_sizes("pairs of gradient sizes")
        for request in itertools.islice(self.long(), None if self.budget.is_ample else 1):
            yield replace(request, values="ordinary")  # The others have poles, with no slope.

    def derivatives(self) -> Iterator[Request]:
        """Calls of few shapes, each also with zeros, and with round values."""
        mixes = [self._defaults, *attributes.all_set(self._attr_values)]
        mixes = _without_repeats(mixes)[: None if self.budget.is_full else 2]
        kinds: tuple[Values, ...] = ("ordinary", "zeros", "ties")
        for request in self._with_attrs("derivatives", mixes, max_rank=2):
            yield from (replace(request, values=kind) for kind in kinds)

    def far_gradients(self) -> Iterator[Request]:
        """The rows that are shifted or scaled up. Tiny and equal ones may be at a kink."""
        return (
            r for r in self.rows() if ROW_CHANGES[r.rows].shift or ROW_CHANGES[r.rows].scale > 1
        )

    def swept(self) -> list[Request]:
        """Small calls with each value of the attributes, whose values a sweep replaces."""
        mixes = attributes.each_value(self._attr_values)
        return self._with_attrs("sweep", mixes, max_rank=2)

    def steps(self) -> list[Request]:
        """The cases that an update of variables is repeated on."""
        each_value = self._each_value("steps")
        return self._filled_up("steps", each_value if self.budget.is_thorough else each_value[:1])

    def known_large_sizes(self) -> list[Request]:
        """For a trace that knows that one size is past a vector's width."""
        return self._each_size_at("known sizes", VECTOR_SIZES[2] + 1)

    @functools.cached_property
    def _least_broadcast(self) -> Request:
        """Of several calls that set the most attributes. Each is drawn, so the choice is kept."""
        first, *_ = attributes.all_set(self._attr_values)
        return min(self._with_attrs("traced", [first] * _TRIES), key=self._single_values)

    def _single_values(self, request: Request) -> float:
        """How many inputs have fewer than two values, and so would hide a mix-up of them."""
        case = self.sampler.if_valid(request)
        if case is None or case.optional_because:
            return math.inf
        return sum(array.size < 2 for array in case.arrays)

    def _call_with_like_inputs(self) -> tuple[Case | None, list[list[str]]]:
        """The first call of equal sizes that has such inputs, with their groups."""
        requests = self._with_attrs("alike", [self._defaults] * 2 * _TRIES, MODEST_RANK)
        for size, request in itertools.product(_SQUARE_SIZES, requests):
            case = self.sampler.if_valid(self.with_all_sizes(request, size))
            if case and (groups := self._like_inputs(case)):
                return case, groups
        return None, []

    def _like_inputs(self, case: Case) -> list[list[str]]:
        """Groups of inputs of one shape, dtype and domain. A list is there for each tensor."""
        args, groups = self.sampler.schema.input_args, collections.defaultdict(list)
        for name, domain in self.sampler.outline(case.request).domains.items():
            if not args[name].resource:
                for array in args[name].elements(case.inputs[name]):
                    groups[array.shape, array.dtype, domain].append(name)
        return [names for names in groups.values() if len(names) > 1]

    def _may_be_valid(self, request: Request) -> bool:
        try:
            return self.sampler.if_valid(request) is not None
        except Exception:  # A kernel's error in `prepare`, which the check will report.
            return True

    def _hard_kinds(self) -> list[Values]:
        kinds: list[Values] = ["extreme", "ties", "large"]
        dtypes = [self.sampler.dtype, *map(self.outline.dtype_of, self.outline.inputs)]
        return [*kinds, "extreme", "tiny"] if any(map(numbers.is_inexact, dtypes)) else kinds

    def _zeros(self) -> Iterator[Request]:
        """In the tensors, and apart from that in the variables: they could hide each other."""
        args = self.sampler.schema.input_args.values()
        tensors = [arg.name for arg in args if not arg.resource]
        variables = [arg.name for arg in args if arg.resource]
        plain, mixed = self._with_attrs("zeros", [self._defaults, {}])
        for request, targets in ((plain, tensors), (mixed, tensors), (plain, variables)):
            if targets:
                yield replace(request, values="zeros", targets=tuple(targets))


def _without_repeats(mixes: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [mix for at, mix in enumerate(mixes) if mix not in mixes[:at]]
