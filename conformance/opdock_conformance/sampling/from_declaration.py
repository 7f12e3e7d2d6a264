"""The sample generator that an op's declaration gives."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from opdock import Array, OpSpec, Schema
from opdock.extend import Arg
from opdock.extend.testing import MAX_ELEMENTS, MAX_RANK, RunOp, numbers
from opdock.testing import ANY, WIDE, Domain, Draw, Sample, between
from opdock_conformance.sampling.attributes import varied_attrs
from opdock_conformance.sampling.cases import as_kernels_get_it

# Small enough that a network does not saturate, and not centred on zero.
_LOW, _HIGH = -0.9, 1.15
_FLOATS = ANY.mostly(_LOW, _HIGH)
_ANY_SHAPE = (2, 3)
_MAX_STARRED_RANK = 3
_MAX_LIST_LENGTH = 20
_EXTRA_VALUE = 0.5
"""No integer is this, so in `Request.filled` it stands for the `also` of a `Within`."""


@dataclass(frozen=True)
class FromDeclaration:
    """Asks a `Draw` for the attributes and sizes, lets `prepare` fit them, and draws inputs."""

    spec: OpSpec
    run: RunOp
    """Gives another op's outputs, for `prepare`."""
    is_served: Callable[[Mapping[str, Any]], bool]
    """Whether the kernel supports these attributes."""

    def __call__(self, draw: Draw) -> Sample:
        attrs = self._attrs(draw)
        draft = _Draft(draw, attrs, self._sizes(draw, attrs), self.run)
        draft.inputs |= {name: None for name in draw.inputs if not draw.gives(name)}
        if self.spec.prepare:
            self.spec.prepare(draft)
        for name in draft.given:
            if (size := draft.sizes.get(name)) != draw.request.sizes[name]:
                draw.reject(f"`prepare` changes {name} from {draw.request.sizes[name]} to {size}")
        draft.reserve_outputs()
        return {**draft.attrs, **{name: draft.draw(name) for name in draw.inputs}}

    def draw_sizes(self, draw: Draw) -> None:
        """Ask only as far as the sizes, and draw no values."""
        self._sizes(draw, self._attrs(draw))

    def _attrs(self, draw: Draw) -> dict[str, Any]:
        schema = draw.schema
        options = varied_attrs(schema)
        attrs = default_attrs(schema)
        attrs |= {name: value for name, value in draw.request.attrs.items() if name not in options}
        for name, values in options.items():
            wanted = draw.attribute(name, values)
            if not self.is_served({**attrs, name: wanted}):
                served = [value for value in values if self.is_served({**attrs, name: value})]
                wanted = served[draw.rng.integers(len(served))] if served else wanted
            attrs[name] = wanted
        return {name: as_kernels_get_it(value) for name, value in {**attrs, **draw.types}.items()}

    def _sizes(self, draw: Draw, attrs: Mapping[str, Any]) -> dict[str, int]:
        names, starred = size_names(draw.schema, attrs)
        for rest in starred:
            rank = _rank(rest, draw.request.sizes) or draw.rank(0, _MAX_STARRED_RANK)
            names += [f"{rest}_{axis}" for axis in range(rank)]
        counts = [arg.count.name for arg in draw.schema.input_args.values() if arg.count]
        largest = {**dict.fromkeys(counts, _MAX_LIST_LENGTH), **(self.spec.largest or {})}
        smallest = draw.schema.minimum
        return {
            name: draw.size(smallest.get(name, 0), largest.get(name, MAX_ELEMENTS), name)
            for name in names
        }


def size_names(schema: Schema, attrs: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """The sizes that a sample chooses, and the names that stand for any number of them."""
    args = schema.input_args.values()
    signatures = [shape.signature for arg in args for shape in arg.shapes]
    dims = [dim for signature in signatures for dim in signature.dims if dim]
    names = [name for dim in dims for name in dim.names]
    names += [arg.size.name for arg in args if arg.size]
    given = {*schema.attributes, *(schema.sizes(attrs) if schema.sizes else ())}
    names = [name for name in names if name not in given]
    names += [arg.count.name for arg in args if arg.count]
    starred = [signature.rest for signature in signatures if signature.rest]
    return list(dict.fromkeys(names)), list(dict.fromkeys(starred))


def has_size(schema: Schema, name: str) -> bool:
    """The axes of `*batch` are called `batch_0`, `batch_1` and so on."""
    names, starred = size_names(schema, default_attrs(schema))
    rest, _, axis = name.rpartition("_")
    return name in names or (rest in starred and axis.isdecimal() and int(axis) < MAX_RANK)


def all_size_names(schema: Schema) -> list[str]:
    names, starred = size_names(schema, default_attrs(schema))
    return [*names, *(f"{rest}_0" for rest in starred)]


def default_attrs(schema: Schema) -> dict[str, Any]:
    attrs = {name: a.default for name, a in schema.attributes.items() if not a.required}
    return attrs | {name: values[0] for name, values in varied_attrs(schema).items()}


def marked_values(schema: Schema) -> Iterator[dict[str, float]]:
    """Inputs to fill: bounded integers with each limit and extra value, and each special value."""
    if bounded := [name for name, arg in schema.input_args.items() if arg.within]:
        yield dict.fromkeys(bounded, -math.inf)
        yield dict.fromkeys(bounded, math.inf)
    for name, arg in schema.input_args.items():
        if arg.within and arg.within.also:
            yield {name: _EXTRA_VALUE}
        if arg.sampled:
            yield from ({name: value} for value in arg.sampled.special)


class _Draft:
    """The `opdock.Draft` that an op's `prepare` gets."""

    def __init__(
        self, draw: Draw, attrs: dict[str, Any], sizes: dict[str, int], run: RunOp
    ) -> None:
        self.op, self.dtype, self.rng = draw.schema.name, draw.dtype, draw.rng
        self.attrs, self.sizes, self._run = attrs, sizes, run
        self.given = frozenset(sizes.keys() & draw.request.sizes if draw.request.is_given else ())
        self.inputs: dict[str, Any] = {}
        self._draw, self._schema = draw, draw.schema

    def random(self, shape: Sequence[int], low: float = _LOW, high: float = _HIGH) -> Array:
        domain = replace(between(low, high), fills_integers=True)
        # These values may have to fit the others, so they keep their scale.
        values = self._draw.values if self._draw.values in ("zeros", "positive") else "ordinary"
        return domain.draw(self.rng, self._draw.reserve(shape), self.dtype, values)

    def draw(self, name: str) -> Any:
        if name not in self.inputs:
            arg = self._schema.input_args[name]
            count = self.sizes.get(arg.count.name, 2) if arg.count else 1
            arrays = [self._array(arg) for _ in range(count)]
            self.inputs[name] = arrays if arg.count else arrays[0]
        return self.inputs[name]

    def run(self, op: str, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        return self._run(op, attrs, inputs)

    def reserve_outputs(self) -> None:
        for arg in self._schema.output_args.values():
            if signature := arg.signature(self.attrs):
                sizes = self._all_sizes()
                dims = signature.expand({signature.rest or "": _rank(signature.rest, sizes)}) or ()
                self._draw.reserve([max((dim(sizes) if dim else None) or 1, 1) for dim in dims])

    def _all_sizes(self) -> dict[str, int]:
        of_attrs = {name: value for name, value in self.attrs.items() if type(value) is int}
        derived = self._schema.sizes(self.attrs) if self._schema.sizes else {}
        return {**of_attrs, **derived, **self.sizes}

    def _array(self, arg: Arg) -> Array:
        sizes = self._all_sizes()
        self._draw.types = {**self._draw.types, **self._types()}
        dtype = self._draw.dtype_of(arg.name)
        if arg.size:
            return np.asarray(sizes[arg.size.name], dtype)
        shape = self._shape(arg, sizes)
        if arg.within:
            self._draw.reserve(shape)
            make = functools.partial(self._bounded, arg, shape, sizes)
            return self._draw.values_of(arg.name, make).astype(dtype)
        return self._draw.array(arg.name, shape, _domain(arg, shape, dtype))

    def _types(self) -> dict[str, str]:
        """The type attributes of the inputs, which `prepare` may have changed."""
        names = {arg.dtype for arg in self._schema.input_args.values()} & {*self._schema.attributes}
        return {name: str(self.attrs.get(name, "float32")) for name in names}

    def _shape(self, arg: Arg, sizes: Mapping[str, int]) -> tuple[int, ...]:
        signature = arg.signature(self.attrs)
        if signature is None:
            return _ANY_SHAPE
        dims = signature.expand({signature.rest or "": _rank(signature.rest, sizes)}) or ()
        return tuple(dim(sizes) if dim else int(self.rng.integers(2, 6)) for dim in dims)

    def _bounded(
        self, arg: Arg, shape: tuple[int, ...], sizes: Mapping[str, int], rng: np.random.Generator
    ) -> Array:
        assert arg.within is not None
        low, high = arg.within.low(sizes), arg.within.high(sizes)
        filled, also = self._draw.request.filled.get(arg.name), arg.within.extra(sizes)
        if also is not None and (filled == _EXTRA_VALUE or high < low):
            return np.full(shape, also)
        if filled is not None or high < low:
            return np.full(shape, int(max(min(filled or 0, high), low)))
        if not shape:  # One length: long enough for a step to depend on an earlier one.
            return np.asarray(rng.integers((low + high + 1) // 2, high + 1))
        values = rng.integers(low, high + 1, shape)
        if values.size > 1 and rng.random() < 0.7:  # Indices repeat, in most cases.
            values.flat[-1] = values.flat[0]
        if also is not None and values.size > 1 and rng.random() < 0.8:
            values[rng.random(shape) < 0.2] = values.flat[rng.integers(values.size)] = also
        if values.size > 2:
            values.flat[1] = high
        return values


def _rank(starred: str | None, sizes: Mapping[Any, int]) -> int:
    return max((axis + 1 for axis in range(MAX_RANK) if f"{starred}_{axis}" in sizes), default=0)


def _domain(arg: Arg, shape: tuple[int, ...], dtype: str) -> Domain:
    if not (arg.sampled or numbers.is_inexact(dtype)):
        # Bytes beside another dtype are packed or quantized numbers, which use all their bits.
        return replace(WIDE, fills_integers=arg.dtype != "T" and dtype in ("int8", "uint8"))
    # A scalar is a setting, such as a rate, which no caller makes NaN.
    is_setting = not shape and all(not each.signature.text for each in arg.shapes)
    ends = (arg.sampled.low, arg.sampled.high) if arg.sampled else None
    return _domain_between(ends, has_special=not (is_setting or arg.opaque))


@functools.cache
def _domain_between(ends: tuple[float, float] | None, has_special: bool) -> Domain:
    domain = replace(between(*ends), fills_integers=True) if ends else _FLOATS
    return replace(domain, has_special=has_special)
