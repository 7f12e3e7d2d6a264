"""A case is one call's attributes and inputs. Its request is small, and always draws that case."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from opdock import Array, Schema
from opdock.extend.testing import Request, free_name, numbers


@dataclass(frozen=True)
class Case:
    """`attrs` are those to set on a builder. `inputs` has an array in place of each variable.

    An optional input that is left out is None.
    """

    request: Request
    attrs: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    optional_because: str | None = None
    """Why a kernel may refuse this case."""
    is_elementwise: bool = False
    mistake: str | None = None
    """What is wrong with the inputs, if they are wrong on purpose."""
    scenario: str | None = None
    """The scenario or plugin's check that makes its own inputs from the seed."""
    is_as_drawn: bool = False
    """Whether the request draws these very inputs."""

    def rng(self, purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.request.seed, purpose])

    @property
    def arrays(self) -> list[Array]:
        values = [value for value in self.inputs.values() if value is not None]
        return [a for value in values for a in (value if isinstance(value, list) else [value])]

    def with_dtypes(self, schema: Schema) -> dict[str, Any]:
        """The attributes, and the type attributes that the inputs imply."""
        implied = {
            schema.input_args[name].dtype: numbers.name_of(array.dtype)
            for name, value in self.inputs.items()
            for array in schema.input_args[name].elements(value)
        }
        return {**{k: dtype for k, dtype in implied.items() if k in schema.inferred}, **self.attrs}

    def all_attrs(self, schema: Schema) -> dict[str, Any]:
        """The attributes with their defaults, and the type attributes that the inputs imply."""
        defaults = {name: a.default for name, a in schema.attributes.items() if not a.required}
        return {**defaults, **self.with_dtypes(schema)}

    def kernel_keywords(self, schema: Schema) -> dict[str, Any]:
        """The attributes as a kernel's function takes them."""
        return {
            free_name(name): self.attrs.get(name, attr.default)
            for name, attr in schema.attributes.items()
            if name not in schema.inferred
        }

    def with_inputs(self, inputs: Mapping[str, Any]) -> "Case":
        return replace(self, inputs={**self.inputs, **inputs}, is_as_drawn=False)

    def mapped(self, change: Callable[[Array], Array]) -> "Case":
        """With each array of its inputs changed."""

        def changed(value: Any) -> Any:
            if value is None:
                return None
            return list(map(change, value)) if isinstance(value, list) else change(value)

        return self.with_inputs({name: changed(value) for name, value in self.inputs.items()})

    def element(self, shape: tuple[int, ...], position: tuple[int, ...]) -> "Case":
        """An elementwise case, cut down to one position of its output's shape."""

        def picked(array: Array) -> Array:
            if array.ndim == 0:
                return array
            return np.broadcast_to(array, shape)[(*position, np.newaxis)].copy()

        return self.mapped(picked)


def as_kernels_get_it(value: Any) -> Any:
    """An attribute's value with floats rounded to float32, as TensorFlow stores them."""
    if isinstance(value, list | tuple):
        return tuple(map(as_kernels_get_it, value))
    if isinstance(value, np.ndarray | np.generic):
        return as_kernels_get_it(value.tolist())
    return float(np.float32(value)) if isinstance(value, float) else value
