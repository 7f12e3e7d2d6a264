"""The sampler of an op whose cases come from its declaration."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from opdock import Invocation, SchemaError
from opdock.extend.testing import numbers
from opdock_conformance.sampling import sampler
from opdock_conformance.sampling.attributes import varied_attrs
from opdock_conformance.sampling.cases import Case, Recipe
from opdock_conformance.sampling.declared_recipes import Recipes
from opdock_conformance.sampling.draft import Draft

_FULL_PROFILE_SIZES = (17, 33, 67, 130, 257)
_MAX_LIST_LENGTH = 20
_REDRAWS = 40
_OTHER_DTYPE_CASES = 6


class DeclaredSampler(sampler.Sampler):
    def valid_case(self, recipe: Recipe) -> Case:
        return super().valid_case(self._supported(recipe))

    def _supported(self, recipe: Recipe) -> Recipe:
        """The recipe, with other values for the attributes that the kernel says it cannot serve."""
        subject, unsupported = self.subject, self.subject.kernel.unsupported
        if unsupported is None or recipe.scenario is not None:
            return recipe

        def is_served(attrs: Mapping[str, object]) -> bool:
            return not unsupported(Invocation.hypothetical(subject.schema, attrs, subject.dtype))

        choices = varied_attrs(subject.schema)
        attrs = {name: values[0] for name, values in choices.items()} | dict(recipe.attrs)
        if is_served(attrs):
            return recipe
        attrs |= {name: values[0] for name, values in choices.items()}
        rng = np.random.default_rng(recipe.seed)
        for name, wanted in recipe.attrs.items():
            served = [value for value in choices.get(name, ()) if is_served({**attrs, name: value})]
            if served:
                attrs[name] = wanted if wanted in served else served[rng.integers(len(served))]
        return replace(recipe, attrs=attrs)

    def draw(self, recipe: Recipe) -> Case:
        if recipe.scenario is not None:
            return Case(recipe)
        schema, prepare = self.subject.schema, self.subject.spec.prepare
        draft = Draft(self.subject, recipe)
        if prepare:
            prepare(draft)
        inputs = {
            name: arg.map(np.asarray, draft.draw(name)) for name, arg in schema.input_args.items()
        }
        attrs = {
            name: value
            for name, value in draft.attrs.items()
            if name not in schema.inferred and value != schema.attributes[name].default
        }
        Invocation.of_arrays(schema, attrs, inputs)
        return Case(recipe, attrs, inputs)

    def alternatives(self, recipe: Recipe) -> Iterator[Recipe]:
        """Other sizes, which grow and become round, for rules such as "a multiple of 8"."""
        rng = np.random.default_rng(recipe.seed)
        # An op that allows no empty size should not take long to say so.
        attempts = 3 if 0 in recipe.sizes.values() else _REDRAWS
        for attempt in range(attempts):
            multiples = [1, 2, 4, 8, 16, 32][: 1 + attempt // 3]
            sizes = {name: int(rng.integers(1, 6) * rng.choice(multiples)) for name in recipe.sizes}
            sizes = self._limited(sizes) | {name: recipe.sizes[name] for name in recipe.fixed}
            yield replace(recipe, seed=int(rng.integers(2**31)), sizes=sizes)

    def smaller(self, recipe: Recipe) -> Iterator[Recipe]:
        if recipe.scenario is not None:
            return
        sizes = recipe.sizes
        defaults = {name: values[0] for name, values in varied_attrs(self.subject.schema).items()}
        yield replace(recipe, attrs=defaults)
        for cap in (1, 2):
            yield replace(recipe, sizes={name: min(size, cap) for name, size in sizes.items()})
        for name, default in defaults.items():
            yield replace(recipe, attrs={**recipe.attrs, name: default})
        for name, size in sizes.items():
            for smaller in (1, size // 8, size // 2, size - 1):
                if 1 <= smaller < size:
                    yield replace(recipe, sizes={**sizes, name: smaller})
        if sizes and re.search(r"_\d+$", last := list(sizes)[-1]):
            yield replace(
                recipe, sizes={name: size for name, size in sizes.items() if name != last}
            )
        if recipe.target is None:
            yield replace(recipe, flavor="regular")

    def resized(self, case: Case) -> Case | None:
        sizes = {name: size + 1 for name, size in case.recipe.sizes.items()}
        return self.redrawn(replace(case, recipe=replace(case.recipe, sizes=sizes)), 1)

    def magnified(self, case: Case) -> Case | None:
        return self._drawn_if_valid(replace(case.recipe, flavor="saturating"))

    def few(self) -> list[Recipe]:
        recipes = self.recipes("few")
        default = recipes.default()
        others = recipes.all_attributes_set() if self.subject.is_full else recipes.random(1)
        return [default, *others]

    def traced(self) -> list[Recipe]:
        recipes = self.recipes("traced")
        first, *others = recipes.all_attributes_set()
        return [first, recipes.default(), *others, *recipes.each_value()]

    def shapes(self) -> Iterator[Recipe]:
        each_value = self.recipes("each value").each_value()
        yield next(each_value)
        yield self.recipes("all ones").all_sizes(1)
        if self.subject.gets_every_case:
            yield from each_value
            yield from self.recipes("each one").each_size(1)

    def empty(self) -> Iterator[Recipe]:
        return self.recipes("empty").each_size(0)

    def values(self) -> Iterator[Recipe]:
        subject, recipes = self.subject, self.recipes("values")
        yield from self.recipes("each value").each_value()
        yield from recipes.random(2)
        if subject.gets_every_case:
            yield from recipes.pairs(limit=12)
            yield from self.recipes("each one").each_size(1)
            yield recipes.default("lowest")
            yield recipes.default("highest")
            yield from recipes.large([19])
            yield from recipes.each_special()
            yield recipes.default("zeros")
            yield from recipes.random(1, flavor="zeros")
            if subject.schema.changed_inputs:
                yield recipes.default("zero_state")
        if subject.is_full:
            yield from recipes.random(30, largest=9)
        # In half precision long sums and large squares overflow, whatever the kernel.
        if subject.is_full and not numbers.is_low_precision(subject.dtype):
            yield from recipes.large(_FULL_PROFILE_SIZES)
            yield from recipes.random(6, flavor="saturating")

    def edges(self) -> Iterator[Recipe]:
        recipes, dtype = self.recipes("edges"), self.subject.dtype
        count = self.subject.scaled(2 if self.subject.gets_every_case else 1)
        yield from recipes.random(count, flavor="ties")
        if not numbers.is_inexact(dtype):
            yield from recipes.random(3 * count, flavor="extreme")
            return
        yield recipes.default("tiny")
        yield from recipes.random(count - 1, flavor="tiny")
        if not numbers.is_low_precision(dtype):
            yield from recipes.random(count, flavor="saturating")

    def special(self) -> list[Recipe]:
        return self._share(self._special())

    def vector_sizes(self) -> list[Recipe]:
        return self._share(self._vector_sizes())

    def long(self) -> list[Recipe]:
        return self._share(self._long())

    def _share(self, recipes: Iterator[Recipe]) -> list[Recipe]:
        """All of them for the first dtype, and a few for each other one."""
        every = list(recipes)
        if self.subject.gets_every_case:
            return every
        chosen = self.rng("share").permutation(len(every))[
            : self.subject.scaled(_OTHER_DTYPE_CASES)
        ]
        return [every[index] for index in sorted(chosen)]

    def _special(self) -> Iterator[Recipe]:
        """One value in one input at a time, since a NaN would hide all else."""
        recipes = self.recipes("special")
        for name, arg in self.subject.schema.input_args.items():
            is_tensor = not arg.shapes or any(shape.signature.text for shape in arg.shapes)
            if is_tensor and not arg.opaque and self.subject.is_inexact(arg):
                yield replace(recipes.with_sizes({}, mixed=True), flavor="nan", target=name)
                if not arg.sampled:  # A declared range may be there to keep infinity out.
                    yield replace(recipes.with_sizes({}), flavor="inf", target=name)
        yield recipes.default("special")

    def _vector_sizes(self) -> Iterator[Recipe]:
        recipes, rng = self.recipes("vector sizes"), self.rng("widths")
        is_first = self.subject.gets_every_case
        offsets = (1, 0, -1) * 2 if is_first else (1, -1)
        for turn, offset in enumerate(offsets[: self.subject.scaled(len(offsets))]):
            for name in recipes.size_names():
                widths = [width for width in sampler.VECTOR_SIZES if width < self._limit(name)]
                if not widths:
                    continue
                # The widest one first, since a kernel that is wrong past a width is wrong there.
                width = widths[-1] if turn == 0 and is_first else rng.choice(widths)
                yield recipes.with_sizes({name: int(width) + offset}, mixed=offset != 1)
        if is_first:
            # In other cases all sizes differ, which hides a path that is taken for square shapes.
            yield recipes.all_sizes(3)

    def _long(self) -> Iterator[Recipe]:
        recipes, is_low = self.recipes("long"), numbers.is_low_precision(self.subject.dtype)
        longest = sampler.LONG_IN_LOW_PRECISION if is_low else sampler.LONG
        for name in recipes.size_names():
            small = {other: 2 + i % 2 for i, other in enumerate(recipes.size_names())}
            lengths = [
                n for n in (longest, 4099, 1031, 521) if n <= min(longest, self._limit(name))
            ]
            candidates = (recipes.with_sizes({**small, name: length}) for length in lengths)
            for recipe in itertools.islice(filter(self._fits, candidates), 1):
                yield replace(recipe, fixed=(name,), flavor="positive" if is_low else "regular")

    def sharded(self) -> Iterator[Recipe]:
        recipes, chosen = self.recipes("sharded"), None
        for size in (8, 14, 24, 40, 66, 110, 180, 300, 500, 5000, 50_000, 250_000):
            sizes = {name: size + i for i, name in enumerate(recipes.size_names())}
            recipe = recipes.with_sizes(self._limited(sizes))
            if not self._fits(recipe):
                break
            chosen = recipe
            if self._element_count(recipe) >= sampler.SHARDED_ELEMENTS:
                break
        if chosen:
            yield chosen

    def gradients(self) -> list[Recipe]:
        recipes = self.recipes("gradients")
        found = [recipes.default(), *recipes.all_attributes_set()]
        if self.subject.gets_every_case:
            found += [*recipes.each_value(), recipes.all_sizes(1)]
        if self.subject.is_full:
            found += recipes.pairs(limit=12)
        return found

    def steps(self) -> Iterator[Recipe]:
        recipes = self.recipes("steps")
        yield recipes.default()
        if self.subject.gets_every_case:
            yield from recipes.each_value()
            yield from recipes.random(2)

    def recipes(self, purpose: str) -> Recipes:
        return Recipes(self.subject.schema, self.rng(purpose))

    def _limit(self, name: str) -> int:
        args = self.subject.schema.input_args.values()
        is_list_length = any(arg.count and arg.count.name == name for arg in args)
        default = _MAX_LIST_LENGTH if is_list_length else sampler.MAX_CASE_ELEMENTS
        return (self.subject.spec.largest or {}).get(name, default)

    def _limited(self, sizes: Mapping[str, int]) -> dict[str, int]:
        return {name: min(size, self._limit(name)) for name, size in sizes.items()}

    def _fits(self, recipe: Recipe) -> bool:
        return self._element_count(recipe) <= sampler.MAX_CASE_ELEMENTS

    def _element_count(self, recipe: Recipe) -> int:
        """Of the inputs and outputs, as far as their declared shapes tell."""
        schema, total = self.subject.schema, 0
        try:
            derived = schema.sizes(recipe.attrs) if schema.sizes else {}
        except SchemaError:
            derived = {}
        sizes = {**recipe.attrs, **derived, **recipe.sizes}
        for arg in (*schema.input_args.values(), *schema.output_args.values()):
            if signature := arg.signature(recipe.attrs):
                dims = signature.expand({signature.rest or "": 2}) or ()
                total += math.prod((dim(sizes) if dim else None) or 1 for dim in dims)
        return total
