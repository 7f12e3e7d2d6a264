"""The sampler of an op whose cases come from a sample generator."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, cast

import numpy as np

from opdock import Array, Invocation, SchemaError, TypeAttr
from opdock.extend.testing import Request, Values, numbers
from opdock.testing import EXACT, IDENTICAL, Draw, Samples, examples, same_shape
from opdock_conformance.sampling import sampler
from opdock_conformance.sampling.attributes import varied_attrs
from opdock_conformance.sampling.cases import Case, Recipe, as_kernels_get_it

OTHER_SIZES, MAX_RANK = "others", "rank"
"""Keys of `Recipe.sizes`, besides the numbers of the calls of `Draw.size`."""

_REDRAWS = 20
_SEED_STEP = 7919


class GeneratedSampler(sampler.Sampler):
    @property
    def max_shrink_attempts(self) -> int:
        """A generator's answers are shrunk one by one, which takes more steps."""
        return 120

    def draw(self, recipe: Recipe) -> Case:
        if recipe.scenario is not None:
            return Case(recipe)
        return self._generate(recipe)[0]

    def alternatives(self, recipe: Recipe) -> Iterator[Recipe]:
        for attempt in range(1, _REDRAWS + 1):
            yield recipe.with_seed(recipe.seed + attempt * _SEED_STEP)

    def smaller(self, recipe: Recipe) -> Iterator[Recipe]:
        choices = recipe.choices or ()

        def changed(new: Sequence[int]) -> Recipe:
            return replace(recipe, choices=tuple(new))

        for cap in (1, 2):
            yield changed([min(choice, cap) for choice in choices])
        # The largest first, since those are the sizes.
        for at in sorted(range(len(choices)), key=lambda at: -choices[at]):
            value, before, after = choices[at], choices[:at], choices[at + 1 :]
            for smaller in dict.fromkeys((1, 0, value // 8, value // 2, value - 1)):
                if 0 <= smaller < value:
                    yield changed([*before, smaller, *after])
            if value and after:  # One axis or element less, so that the later answers stay aligned.
                yield changed([*before, value - 1, *after[1:]])
        yield replace(recipe, flavor="ordinary")

    def resized(self, case: Case) -> Case | None:
        """A trace with unknown sizes can serve it only if its attributes and ranks are the same."""
        recipe = replace(case.recipe, choices=None, sizes={**case.recipe.sizes, OTHER_SIZES: 3})
        return self._drawn_if_valid(recipe)

    def magnified(self, case: Case) -> Case | None:
        return self._drawn_if_valid(replace(case.recipe, flavor="large"))

    def few(self) -> list[Recipe]:
        return self._recipes("few", 5 if self.subject.is_full else 3, with_axes=True)

    def traced(self) -> list[Recipe]:
        return self._recipes("traced", 6, with_axes=True)

    def shapes(self) -> list[Recipe]:
        return self.values()[: self._count(12, 3, 2)]

    def empty(self) -> Iterator[Recipe]:
        for turn, recipe in enumerate(self._recipes("empty", self._count(10, 3, 2), True)):
            yield from self._with_size(recipe, turn, 0)

    def values(self) -> list[Recipe]:
        return self._recipes("values", max(self._count(30, 8, 4), self._example_count))

    def edges(self) -> Iterator[Recipe]:
        kinds: list[Values] = ["extreme", "ties", "extreme", "large"]
        if any(map(self.subject.is_inexact, self.subject.schema.input_args.values())):
            kinds.append("tiny")
        return self._with_values("edges", kinds, self._count(20, 10, 4))

    def special(self) -> Iterator[Recipe]:
        return self._with_values("special", ["special"], self._count(14, 8, 4))

    def vector_sizes(self) -> Iterator[Recipe]:
        rng = self.rng("widths")
        for turn, recipe in enumerate(self._recipes("sizes", self._count(15, 4, 2), True, rank=4)):
            width = int(rng.choice(sampler.VECTOR_SIZES))
            if turn == 0 and self.subject.gets_every_case:
                width = max(sampler.VECTOR_SIZES)  # A kernel that is wrong past a width is so here.
            size = width + (1, -1, 0)[turn % 3]
            for stretched in self._with_size(recipe, turn, size):
                if rng.random() < 0.3:  # Blocked kernels have a tail in two axes at once.
                    second = int(rng.choice(sampler.VECTOR_SIZES[:3])) + 1
                    stretched = next(self._with_size(stretched, turn + 1, second), stretched)
                yield stretched

    def long(self) -> Iterator[Recipe]:
        length, flavor, count = self._long_length(), "ordinary", self._count(4, 2, 1)
        if numbers.is_low_precision(self.subject.dtype):
            flavor = "positive"
            if self._may_sum():  # It takes more cases to make the summed axis the long one.
                count = self._count(8, 8, 1)
        for turn, recipe in enumerate(self._recipes("long", count, with_axes=True, rank=2)):
            sizes = {**recipe.sizes, OTHER_SIZES: 1}
            recipe = replace(recipe, flavor=cast(Values, flavor), sizes=sizes)
            yield from self._with_size(recipe, turn, length)

    def sharded(self) -> Iterator[Recipe]:
        for recipe in self._recipes("sharded", self._count(2, 1, 1), with_axes=True, rank=4):
            # The number of elements is about a power of the sizes, which two small cases tell.
            small, large = (self._element_count(recipe, size) for size in (3, 9))
            if small and large > small:
                power = max(math.log(large / small, 10 / 4), 1)
                size = round(10 * (sampler.SHARDED_ELEMENTS / large) ** (1 / power))
                yield replace(recipe, sizes={**recipe.sizes, OTHER_SIZES: size})

    def gradients(self) -> list[Recipe]:
        recipes = self._recipes("gradients", self._count(10, 4, 2), rank=4)
        recipes[0] = self._recipes("first gradient", 1, with_axes=True, rank=4)[0]
        return recipes

    def steps(self) -> list[Recipe]:
        return self._recipes("steps", self._count(4, 1, 1), with_axes=True)

    # Recipes.

    @property
    def _example_count(self) -> int:
        """Each of a spec's examples must come up, however many there are."""
        samples = self.subject.spec.samples
        return len(samples) if isinstance(samples, Sequence) else 0

    def _long_length(self) -> int:
        is_low = numbers.is_low_precision(self.subject.dtype)
        return sampler.LONG_IN_LOW_PRECISION if is_low else sampler.LONG

    def _may_sum(self) -> bool:
        """Whether a result may be a sum of many terms. An exact or elementwise op has none."""
        if self.subject.spec.compare in (EXACT, IDENTICAL):
            return False
        try:
            return not self.valid_case(self._recipes("long", 1)[0]).is_elementwise
        except SchemaError:
            return True

    def _count(self, first_dtype: int, other_dtype: int, other_types: int) -> int:
        """A number of cases: most for the first dtype, and fewest where another type varies."""
        subject = self.subject
        if subject.is_full:
            return subject.scaled(3 * (first_dtype if subject.has_first_types else other_dtype))
        if not subject.has_first_types:
            return subject.scaled(other_types)
        return subject.scaled(first_dtype if subject.gets_every_case else other_dtype)

    def _recipes(
        self, purpose: str, count: int, with_axes: bool = False, rank: int | None = None
    ) -> list[Recipe]:
        """Recipes with successive seeds. `with_axes` passes over scalars, as far as it can."""
        first = int(self.rng(purpose).integers(2**30))
        sizes = {MAX_RANK: rank} if rank else {}
        recipes = [Recipe(first + i, sizes=sizes, flavor="ordinary") for i in range(3 * count + 3)]
        if not with_axes:
            return recipes[:count]
        # Few of one axis too, in which no two axes can be confused.
        chosen = (r for r in recipes if self._size_count(r) >= (1 if r.seed % 4 == 0 else 2))
        return [*itertools.islice(chosen, count), *recipes][:count]

    def _with_values(self, purpose: str, kinds: list[Values], count: int) -> Iterator[Recipe]:
        """Every other case has a long axis, for many pairs of values and for the vector path."""
        for turn, recipe in enumerate(self._recipes(purpose, count, rank=3)):
            recipe = replace(recipe, flavor=kinds[turn // 2 % len(kinds)])
            if turn % 2 == 0:
                recipe = next(self._with_size(recipe, turn // 2, 131), recipe)
            yield recipe

    def _with_size(self, recipe: Recipe, turn: int, size: int) -> Iterator[Recipe]:
        """The recipe with one of its sizes set, or nothing if it has none."""
        if count := self._size_count(recipe):
            number = count - 1 - turn % count
            yield replace(recipe, sizes={**recipe.sizes, str(number): size})

    def _size_count(self, recipe: Recipe) -> int:
        """How often the generator asks for a size. That does not depend on the answers."""
        key = ("size count", recipe.seed, recipe.sizes.get(MAX_RANK))
        if key not in self.subject.memo:
            sizes = {k: size for k, size in recipe.sizes.items() if k == MAX_RANK}
            plain = replace(recipe, flavor="ordinary", sizes={**sizes, OTHER_SIZES: 1})
            draw = self._source(plain)
            try:
                self._generator(draw)
            except SchemaError:
                draw.sizes.clear()
            self.subject.memo[key] = len(draw.sizes)
        return int(self.subject.memo[key])

    def _element_count(self, recipe: Recipe, size: int) -> int:
        try:
            case, sizes = self._generate(replace(recipe, sizes={**recipe.sizes, OTHER_SIZES: size}))
        except SchemaError:
            return 0
        elements = sum(array.size for array in case.arrays)
        # An op such as Fill has its sizes in no input.
        return elements if elements > sum(sizes) else math.prod(sizes)

    # Cases.

    @property
    def _generator(self) -> Samples:
        samples = self.subject.spec.samples
        if samples is None:
            return same_shape()
        return samples if callable(samples) else examples(*samples)

    def _source(self, recipe: Recipe) -> Draw:
        subject, sizes = self.subject, recipe.sizes
        request = Request(
            recipe.seed,
            values=cast(Values, "ordinary" if recipe.flavor == "regular" else recipe.flavor),
            sizes={int(number): size for number, size in sizes.items() if number.isdigit()},
            other_sizes=sizes.get(OTHER_SIZES),
            max_rank=sizes.get(MAX_RANK, Request.max_rank),
            choices=recipe.choices,
        )
        return Draw(subject.schema, subject.dtype, subject.all_types, request)

    def _generate(self, recipe: Recipe) -> tuple[Case, list[int]]:
        """The case, and the sizes that its generator was given."""
        schema, draw = self.subject.schema, self._source(recipe)
        sample = self._generator(draw)
        if unknown := sample.keys() - {*schema.input_args, *schema.attributes}:
            raise ValueError(f"{schema.name} has no input or attribute {min(unknown)}")
        if missing := schema.input_args.keys() - sample.keys():
            raise ValueError(f"the sample of {schema.name} lacks the input {min(missing)}")
        inputs = {
            name: arg.map(lambda value, name=name: _array(draw, name, value), sample[name])  # type: ignore[misc]
            for name, arg in schema.input_args.items()
        }
        case = Case(
            replace(recipe, choices=None),
            self._attrs(draw, sample),
            inputs,
            draw.optional_because,
            draw.is_elementwise,
        )
        if sum(array.size for array in case.arrays) > sampler.MAX_CASE_ELEMENTS:
            draw.reject(f"the sample has more than {sampler.MAX_CASE_ELEMENTS} elements")
        if self.subject.is_declared:
            Invocation.of_arrays(schema, case.attrs, inputs)
        return replace(case, recipe=replace(recipe, choices=tuple(draw.choices))), draw.sizes

    def _attrs(self, draw: Draw, sample: dict[str, Any]) -> dict[str, Any]:
        """The sample's attributes, the task's types, and a value for each one that is left."""
        schema, memo = self.subject.schema, self.subject.memo
        attrs = {name: value for name, value in sample.items() if name not in schema.input_args}
        if "attribute values" not in memo:
            memo["attribute values"] = varied_attrs(schema, with_types=False)
        for name, values in memo["attribute values"].items():
            if name not in attrs:
                if len(values) == 1 and isinstance(values[0], float):
                    # Smaller values are valid for rates, epsilons and factors alike.
                    values = [values[0], values[0] / 2, values[0] / 8]
                attrs[name] = draw.choice(values)
        attrs = {name: as_kernels_get_it(value) for name, value in attrs.items()}
        return {
            name: value
            for name, value in {**draw.types, **attrs}.items()
            if name not in schema.inferred
            if value != schema.attributes[name].default
            or isinstance(schema.attributes[name], TypeAttr)
        }


def _array(draw: Draw, name: str, value: Any) -> Array:
    """A sample's input in the dtype under test. A variable keeps the dtype that it was given."""
    is_variable = draw.schema.input_args[name].dtype == "resource"
    if is_variable and isinstance(value, np.ndarray):
        return value
    dtype, given = numbers.numpy_dtype(draw.dtype_of(name)), np.asarray(value)
    if dtype.kind == "O":
        encode = np.frompyfunc(lambda text: text.encode() if isinstance(text, str) else text, 1, 1)
        return np.asarray(encode(np.asarray(value, object)), object)
    with np.errstate(all="ignore"):
        array = given.astype(dtype, copy=False)
    if given.dtype.kind in "iu" and dtype.kind in "iu" and not np.array_equal(array, given):
        draw.reject(f"{name} does not fit {dtype}")
    return array
