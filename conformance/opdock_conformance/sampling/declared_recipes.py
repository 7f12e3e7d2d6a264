"""Seeded recipes over a declaration's attributes and named sizes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from opdock import Schema
from opdock.extend.testing import Values
from opdock_conformance.sampling.attributes import varied_attrs
from opdock_conformance.sampling.cases import Flavor, Recipe

_MAX_RANK = 3


class Recipes:
    """Each call takes new seeds and sizes from `rng`."""

    def __init__(self, schema: Schema, rng: np.random.Generator) -> None:
        self._schema, self._rng = schema, rng
        self._values = varied_attrs(schema)
        self._defaults = {name: values[0] for name, values in self._values.items()}
        self._names, self._rests = _size_names(schema, self._defaults)
        self._ranks = itertools.cycle((2, 1, _MAX_RANK, 0))

    def default(self, flavor: Flavor | Values = "regular") -> Recipe:
        return self._recipe(self._defaults, flavor=flavor)

    def each_value(self) -> Iterator[Recipe]:
        """The defaults, then every other value of each attribute on its own."""
        yield self.default()
        for name, values in self._values.items():
            for value in values[1:]:
                yield self._recipe({**self._defaults, name: value})

    def each_special(self) -> Iterator[Recipe]:
        """Each special value of each input on its own, since one may hide another."""
        for name, arg in self._schema.input_args.items():
            if arg.sampled:
                for value in arg.sampled.special:
                    yield replace(self.default(), filled={name: value})

    def all_attributes_set(self) -> Iterator[Recipe]:
        """Every attribute's last value at once, then their last but one, and so on."""
        for turn in range(1, max(map(len, self._values.values()), default=1) + 1):
            yield self._recipe(
                {name: values[-turn % len(values)] for name, values in self._values.items()}
            )

    def pairs(self, limit: int) -> Iterator[Recipe]:
        """Mixes chosen greedily, so that each two attribute values meet in one of them."""
        met: set[object] = set()
        for _ in range(limit):
            mixes = [self._mix() for _ in range(16)]
            best = max(mixes, key=lambda mix: len(_pairs(mix) - met))
            if _pairs(best) <= met:
                return
            met |= _pairs(best)
            yield self._recipe(best)

    def random(
        self, count: int, largest: int = 0, flavor: Flavor | Values = "regular"
    ) -> Iterator[Recipe]:
        """Any mix of attributes. With `largest`, any sizes up to that."""
        for _ in range(count):
            sizes = self._sizes()
            if largest:
                sizes = {name: int(self._rng.integers(1, largest + 1)) for name in sizes}
            yield self._recipe(self._mix(), sizes, flavor)

    def each_size(self, size: int) -> Iterator[Recipe]:
        """Each size in turn is `size`, with the default attributes and with a mix."""
        mixes = [self._mix()] if self._values else []
        for attrs in [self._defaults, *mixes]:
            sizes = self._sizes(rank=2)
            for name in sizes:
                yield replace(self._recipe(attrs, {**sizes, name: size}), fixed=(name,))

    def all_sizes(self, size: int) -> Recipe:
        return self._recipe(self._defaults, dict.fromkeys(self._sizes(), size))

    def large(self, sizes: Sequence[int]) -> Iterator[Recipe]:
        """Each named size in turn takes each of these values."""
        for name, size in itertools.product(self.size_names(), sizes):
            yield self.with_sizes({name: size})

    def with_sizes(self, sizes: Mapping[str, int], mixed: bool = False) -> Recipe:
        """These sizes among small ones, with the default attributes or with a mix."""
        attrs = self._mix() if mixed else self._defaults
        return replace(self._recipe(attrs, {**self._sizes(rank=2), **sizes}), fixed=tuple(sizes))

    def size_names(self, rank: int = 2) -> list[str]:
        return [*self._names, *(f"{rest}_{i}" for rest in self._rests for i in range(rank))]

    def _recipe(
        self,
        attrs: dict[str, Any],
        sizes: dict[str, int] | None = None,
        flavor: Flavor | Values = "regular",
    ) -> Recipe:
        seed = int(self._rng.integers(2**31))
        return Recipe(seed, attrs, self._sizes() if sizes is None else sizes, flavor)

    def _mix(self) -> dict[str, Any]:
        return {n: values[self._rng.integers(len(values))] for n, values in self._values.items()}

    def _sizes(self, rank: int | None = None) -> dict[str, int]:
        """All different and above 1, so that no two axes can be mistaken for each other."""
        names = self.size_names(next(self._ranks) if rank is None else rank)
        sizes = 2 + self._rng.permutation(max(len(names), 4))
        return dict(zip(names, sizes.tolist(), strict=False))


def _pairs(attrs: Mapping[str, Any]) -> set[object]:
    return set(itertools.combinations(attrs.items(), 2))


def _size_names(schema: Schema, attrs: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The sizes that a sample chooses, and the names that stand for any number of them."""
    args = schema.input_args.values()
    signatures = [shape.signature for arg in args for shape in arg.shapes]
    dims = [dim for signature in signatures for dim in signature.dims if dim]
    names = [name for dim in dims for name in dim.names]
    names += [arg.size.name for arg in args if arg.size]
    given = {*schema.attributes, *(schema.sizes(attrs) if schema.sizes else ())}
    names = [name for name in names if name not in given]
    names += [arg.count.name for arg in args if arg.count]
    rests = [signature.rest for signature in signatures if signature.rest]
    return list(dict.fromkeys(names)), list(dict.fromkeys(rests))
