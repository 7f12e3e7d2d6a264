"""Which cases a check runs. A recipe is small, and always draws the same case."""

import itertools
import typing
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from opdock import Attr, Schema
from opdock_conformance.subject import Subject

Flavor = Literal["regular", "lowest", "highest", "saturating", "zeros", "zero_state"]

_LARGE = (17, 33, 67, 130, 257)
_MAX_RANK = 3


@dataclass(frozen=True)
class Recipe:
    seed: int
    attrs: Mapping[str, Any] = field(default_factory=dict)
    sizes: Mapping[str, int] = field(default_factory=dict)
    flavor: Flavor = "regular"
    """`lowest` and `highest` put bounded integers at that end of their range.

    `zeros` clears a slice and some elements of each tensor whose range has 0 inside.
    `zero_state` does so for the variables. Both at once could hide each other's effect.
    """
    script: str | None = None
    """The scenario or plugin's check that makes its own inputs from the seed."""
    filled: Mapping[str, float] = field(default_factory=dict)
    """Inputs that hold one value throughout."""


def attr_values(attr: Attr[Any]) -> list[Any]:
    """The values that an attribute declares, its default first."""
    annotation = attr.annotation
    while typing.get_origin(annotation) is Annotated:
        annotation = typing.get_args(annotation)[0]
    choices = typing.get_args(annotation) if typing.get_origin(annotation) is Literal else ()
    default = () if attr.required else (attr.default,)
    booleans = (False, True) if annotation is bool else ()
    return list(dict.fromkeys([*default, *attr.samples, *choices, *booleans]))


def varied_attrs(schema: Schema) -> dict[str, list[Any]]:
    """T is the subject's, and a list's length is a size."""
    counts = {arg.count.name for arg in schema.input_args.values() if arg.count}
    varied = {n: attr_values(a) for n, a in schema.attributes.items() if n not in {"T", *counts}}
    return {name: values for name, values in varied.items() if values}


class Recipes:
    """Seeded recipes for one check of one subject."""

    def __init__(self, subject: Subject, purpose: str) -> None:
        self._subject = subject
        self._rng = subject.rng(purpose)
        self._values = varied_attrs(subject.schema)
        self._base = {name: values[0] for name, values in self._values.items()}
        self._names, self._rests = _size_names(subject.schema, self._base)
        self._ranks = itertools.cycle((2, 1, _MAX_RANK, 0))

    def default(self, flavor: Flavor = "regular") -> Recipe:
        return self._recipe(self._base, flavor=flavor)

    def each_value(self) -> Iterator[Recipe]:
        """The defaults, then every other value of each attribute on its own."""
        yield self.default()
        for name, values in self._values.items():
            for value in values[1:]:
                yield self._recipe({**self._base, name: value})

    def each_special(self) -> Iterator[Recipe]:
        """Each special value of each input on its own, since one may hide another."""
        for name, arg in self._subject.schema.input_args.items():
            for value in arg.sampled.special if arg.sampled else ():
                yield replace(self.default(), filled={name: value})

    def together(self) -> Iterator[Recipe]:
        """Every attribute's last value at once, then their last but one, and so on."""
        for turn in range(1, max(map(len, self._values.values()), default=1) + 1):
            yield self._recipe(
                {n: values[-turn % len(values)] for n, values in self._values.items()}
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

    def random(self, count: int, largest: int = 0, flavor: Flavor = "regular") -> Iterator[Recipe]:
        for _ in range(count):
            sizes = self._sizes()
            if largest:
                sizes = {name: int(self._rng.integers(1, largest + 1)) for name in sizes}
            yield self._recipe(self._mix(), sizes, flavor)

    def rich(self) -> Iterator[Recipe]:
        """For checks that can afford few cases: all attributes set, none set, then the rest."""
        first, *others = self.together()
        yield from (first, self.default(), *others)
        yield from self.each_value()

    def each_size(self, size: int) -> Iterator[Recipe]:
        """Each size in turn is `size`, with the default attributes and with a mix."""
        for attrs in [self._base, *([self._mix()] if self._values else [])]:
            sizes = self._sizes(rank=2)
            for name in sizes:
                yield self._recipe(attrs, {**sizes, name: size})

    def all_sizes(self, size: int) -> Recipe:
        return self._recipe(self._base, dict.fromkeys(self._sizes(), size))

    def large(self, sizes: Sequence[int] = _LARGE) -> Iterator[Recipe]:
        """One size at a time is past a vector's width or a block's, and no multiple of it."""
        for name, size in itertools.product(self._sizes(rank=2), sizes):
            yield self._recipe(self._base, {**self._sizes(rank=2), name: size})

    def _recipe(
        self, attrs: dict[str, Any], sizes: dict[str, int] | None = None, flavor: Flavor = "regular"
    ) -> Recipe:
        seed = int(self._rng.integers(2**31))
        return Recipe(seed, attrs, self._sizes() if sizes is None else sizes, flavor)

    def _mix(self) -> dict[str, Any]:
        return {n: values[self._rng.integers(len(values))] for n, values in self._values.items()}

    def _sizes(self, rank: int | None = None) -> dict[str, int]:
        """All different and above 1, so that no two axes can be mistaken for each other."""
        rank = next(self._ranks) if rank is None else rank
        names = [*self._names, *(f"{rest}_{i}" for rest in self._rests for i in range(rank))]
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
