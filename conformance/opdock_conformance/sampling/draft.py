"""Draws a recipe's inputs from the op's declaration.

Failure scripts of large cases hold only their recipe, so the order of the draws for a flavor must
never change.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from opdock import Arg, Array, SchemaError
from opdock.extend.testing import MAX_ELEMENTS, numbers
from opdock.testing import ANY, WIDE
from opdock_conformance.sampling.cases import Recipe, as_kernels_get_it

if TYPE_CHECKING:
    from opdock_conformance.subject import Subject

# Not centred on zero, so that a wrong sign does not cancel out.
_LOW, _HIGH = -0.9, 1.15
_SATURATION = 25.0
_SHARE_OF_ZEROS = 0.2
_ANY_SHAPE = (2, 3)


class Draft:
    """The `opdock.Draft` that an op's `prepare` gets."""

    def __init__(self, subject: "Subject", recipe: Recipe) -> None:
        schema = subject.schema
        self.op, self.dtype = schema.name, subject.dtype
        self.rng = np.random.default_rng(recipe.seed)
        defaults = {name: a.default for name, a in schema.attributes.items() if not a.required}
        self.attrs = {k: as_kernels_get_it(v) for k, v in {**defaults, **recipe.attrs}.items()}
        if "T" in schema.attributes:
            self.attrs["T"] = subject.dtype
        self.sizes = dict(recipe.sizes)
        self.inputs: dict[str, Any] = {}
        self._subject, self._recipe, self._flavor = subject, recipe, recipe.flavor

    def random(self, shape: Sequence[int], low: float = _LOW, high: float = _HIGH) -> Array:
        return self._uniform(shape, self.dtype, low, high)

    def draw(self, name: str) -> Any:
        if name not in self.inputs:
            arg = self._subject.schema.input_args[name]
            count = self.sizes.get(arg.count.name, 2) if arg.count else 1
            arrays = [self._array(arg) for _ in range(count)]
            if name == self._recipe.target and arrays:
                self._plant_special_value(arrays[-1])
            self.inputs[name] = arrays if arg.count else arrays[0]
        return self.inputs[name]

    def run(self, op: str, attrs: Mapping[str, Any], inputs: Mapping[str, Any]) -> Any:
        return self._subject.run(op, attrs, inputs)

    def _array(self, arg: Arg) -> Array:
        schema = self._subject.schema
        sizes = {name: value for name, value in self.attrs.items() if type(value) is int}
        sizes.update({**(schema.sizes(self.attrs) if schema.sizes else {}), **self.sizes})
        dtype = str(self.attrs.get(arg.dtype, arg.dtype))
        if dtype in schema.attributes:
            dtype = "float32"
        if arg.size:
            return np.asarray(sizes[arg.size.name], dtype)
        shape, is_state = self._checked(self._shape(arg, sizes)), bool(arg.resource)
        if arg.name in self._recipe.filled:
            return np.full(shape, self._recipe.filled[arg.name], dtype)
        if arg.within:
            return self._bounded(shape, arg.within.low(sizes), arg.within.high(sizes)).astype(dtype)
        if arg.sampled:
            return self._uniform(shape, dtype, arg.sampled.low, arg.sampled.high, is_state)
        if not numbers.is_inexact(dtype):
            return self._exact(arg, shape, dtype)
        if self._flavor in ("ties", "tiny"):
            return ANY.draw(self.rng, shape, dtype, self._flavor)
        scale = _SATURATION if self._flavor == "saturating" else 1
        return self._uniform(shape, dtype, scale * _LOW, scale * _HIGH, is_state)

    def _shape(self, arg: Arg, sizes: Mapping[str, int]) -> tuple[int, ...]:
        signature = arg.signature(self.attrs)
        if signature is None:
            return _ANY_SHAPE
        ranks = {}
        if signature.rest:
            missing = (i for i in itertools.count() if f"{signature.rest}_{i}" not in sizes)
            ranks[signature.rest] = next(missing)
        dims = signature.expand(ranks) or ()
        return tuple(dim(sizes) if dim else int(self.rng.integers(2, 6)) for dim in dims)

    def _checked(self, shape: Sequence[int]) -> tuple[int, ...]:
        if min(shape, default=0) < 0 or math.prod(shape) > MAX_ELEMENTS:
            raise SchemaError(f"{self.op}: an input would have the shape {tuple(shape)}")
        return tuple(shape)

    def _exact(self, arg: Arg, shape: tuple[int, ...], dtype: str) -> Array:
        """Integers, bools or strings. Integers of another type than T may be counts or indices."""
        is_data = arg.dtype == "T" or dtype == "string"
        if is_data and self._flavor in ("ties", "extreme"):
            return WIDE.draw(self.rng, shape, dtype, self._flavor)
        return self._uniform(shape, dtype, 0, 5)

    def _bounded(self, shape: tuple[int, ...], low: int, high: int) -> Array:
        if self._flavor in ("lowest", "highest") or high < low:
            return np.full(shape, high if self._flavor == "highest" else low)
        if not shape:  # One length: long enough for a step to depend on an earlier one.
            return np.asarray(self.rng.integers((low + high + 1) // 2, high + 1))
        values = self.rng.integers(low, high + 1, shape)
        if values.size > 1 and self.rng.random() < 0.7:  # Indices repeat, in most cases.
            values.flat[-1] = values.flat[0]
        if values.size > 2:
            values.flat[1] = high
        return values

    def _uniform(
        self, shape: Sequence[int], dtype: str, low: float, high: float, is_state: bool = False
    ) -> Array:
        shape = self._checked(shape)
        if dtype == "string":
            return np.full(shape, b"", object)
        if dtype == "bool":
            return np.asarray(self.rng.random(shape) < 0.5)
        if not numbers.is_inexact(dtype):
            return np.asarray(self.rng.integers(int(low), int(high) + 1, shape), dtype)
        values: Any = self.rng.uniform(low, high, shape)
        if numbers.is_complex(dtype):
            values = values + 0.1j * (high - low) * self.rng.uniform(-1, 1, shape)
        zeros = ("zero_state",) if is_state else ("zeros", "special")
        if self._flavor in zeros and low < 0 < high and shape and min(shape) > 0:
            # Multiplying keeps the signs, so that some zeros are negative.
            zero = 0 * values if self._flavor == "special" else np.zeros_like(values)
            values = np.where(self.rng.random(shape) < _SHARE_OF_ZEROS, zero, values)
            values[self.rng.integers(shape[0])] = 0
        if self._flavor == "positive" and low < 0 < high:
            values = np.where(values.real < 0, values * high / low, values)
        return np.asarray(values).astype(dtype)

    def _plant_special_value(self, array: Array) -> None:
        if array.size:
            value = math.nan if self._flavor == "nan" else self.rng.choice([math.inf, -math.inf])
            array.flat[self.rng.integers(array.size)] = value
