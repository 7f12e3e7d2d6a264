"""Draws a recipe's inputs from the op's declaration."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opdock import Arg, Array, Invocation, Schema, SchemaError
from opdock_conformance.compare import is_inexact
from opdock_conformance.sampling.recipes import Recipe
from opdock_conformance.subject import Subject

# Not centred on zero, so that a wrong sign does not cancel out.
_LOW, _HIGH = -0.9, 1.15
_SATURATION = 25.0
_SHARE_OF_ZEROS = 0.2
_ANY_SHAPE = (2, 3)


@dataclass(frozen=True)
class Case:
    """`attrs` are those to set on a builder. `inputs` has an array in place of each variable."""

    recipe: Recipe
    attrs: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)

    def rng(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.recipe.seed, purpose])

    def with_dtypes(self, schema: Schema) -> dict[str, Any]:
        """The attributes, and the dtype attributes that the inputs imply."""
        args = [schema.input_args[name] for name in self.inputs]
        implied = {a.dtype: str(x.dtype) for a in args for x in a.elements(self.inputs[a.name])}
        return {**{k: dtype for k, dtype in implied.items() if k in schema.inferred}, **self.attrs}

    def with_inputs(self, inputs: Mapping[str, Any]) -> "Case":
        return replace(self, inputs={**self.inputs, **inputs})


def draw(subject: Subject, recipe: Recipe) -> Case:
    """Raises `SchemaError` if the recipe's attributes and sizes make no valid call."""
    if recipe.script is not None:
        return Case(recipe)
    schema = subject.schema
    draft = Draft(subject, recipe)
    if subject.spec.prepare:
        subject.spec.prepare(draft)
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


def redraw(subject: Subject, case: Case, turn: int, **changes: Any) -> Case | None:
    """The same recipe with other data, or None if that makes no valid call."""
    try:
        return draw(subject, replace(case.recipe, seed=case.recipe.seed + turn, **changes))
    except SchemaError:
        return None


class Draft:
    """The `opdock.Draft` that an op's `prepare` gets."""

    def __init__(self, subject: Subject, recipe: Recipe) -> None:
        schema = subject.schema
        self.op, self.dtype = schema.name, subject.dtype
        self.rng = np.random.default_rng(recipe.seed)
        self.attrs = {n: a.default for n, a in schema.attributes.items() if not a.required}
        self.attrs.update(recipe.attrs)
        if "T" in schema.attributes:
            self.attrs["T"] = subject.dtype
        self.sizes = dict(recipe.sizes)
        self.inputs: dict[str, Any] = {}
        self._subject, self._flavor, self._filled = subject, recipe.flavor, recipe.filled

    def random(self, shape: Sequence[int], low: float = _LOW, high: float = _HIGH) -> Array:
        return self._uniform(shape, self.dtype, low, high)

    def draw(self, name: str) -> Any:
        if name not in self.inputs:
            arg = self._subject.schema.input_args[name]
            count = self.sizes.get(arg.count.name, 2) if arg.count else 1
            arrays = [self._array(arg) for _ in range(count)]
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
        shape = self._shape(arg, sizes)
        if arg.name in self._filled:
            return np.full(shape, self._filled[arg.name], dtype)
        if arg.within:
            return self._bounded(shape, arg.within.low(sizes), arg.within.high(sizes)).astype(dtype)
        if arg.sampled:
            return self._uniform(
                shape, dtype, arg.sampled.low, arg.sampled.high, bool(arg.resource)
            )
        if not is_inexact(dtype):
            return self._uniform(shape, dtype, 0, 5)
        scale = _SATURATION if self._flavor == "saturating" else 1
        return self._uniform(shape, dtype, scale * _LOW, scale * _HIGH, bool(arg.resource))

    def _shape(self, arg: Arg, sizes: Mapping[str, int]) -> tuple[int, ...]:
        signature = arg.signature(self.attrs)
        if signature is None:
            return _ANY_SHAPE
        rest = (sizes.get(f"{signature.rest}_{i}") for i in itertools.count())
        shape = [dim(sizes) if dim else int(self.rng.integers(2, 6)) for dim in signature.dims]
        shape += itertools.takewhile(lambda size: size is not None, rest)
        return tuple(shape)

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
        if min(shape, default=0) < 0:
            raise SchemaError(f"{self.op}: an input would have the shape {shape}")
        if dtype == "string":
            return np.full(shape, b"", object)
        if dtype == "bool":
            return np.asarray(self.rng.random(tuple(shape)) < 0.5)
        if not is_inexact(dtype):
            return np.asarray(self.rng.integers(int(low), int(high) + 1, tuple(shape)), dtype)
        values: Any = self.rng.uniform(low, high, tuple(shape))
        if np.dtype(dtype).kind == "c":
            values = values + 0.1j * (high - low) * self.rng.uniform(-1, 1, tuple(shape))
        has_zeros = self._flavor == ("zero_state" if is_state else "zeros")
        if has_zeros and low < 0 < high and shape and min(shape) > 0:
            values[self.rng.random(tuple(shape)) < _SHARE_OF_ZEROS] = 0
            values[self.rng.integers(shape[0])] = 0
        return np.asarray(values).astype(dtype)
