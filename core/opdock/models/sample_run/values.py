"""The values that flow through a sample run, and how missing ones are made up."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from opdock.testing.domains import ANY

OPEN_FIRST_SIZE = 2
"""For a first axis of unknown size, which is mostly the batch."""
OPEN_SIZE = 32
"""For any other. It leaves room for five poolings."""
MAX_ELEMENTS = 2**27


class Value(NamedTuple):
    """A tensor of the run. A variable's handle stands for the variable's value."""

    tensor: Any
    is_constant: bool = False
    """It does not depend on the model's inputs, so a converter works it out beforehand."""
    is_size: bool = False
    """It is an integer that depends on the sizes of the model's inputs, and on nothing else."""


@dataclass(frozen=True)
class NodeCall:
    """How one node of a model is called, or why that is not known."""

    node: str
    """Its name. In a function, that is `node@function`."""
    op: str
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Every attribute, the inferred ones too."""
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """An array for each input, or a list of them. TensorFlow's CPU has accepted these."""
    constants: frozenset[str] = frozenset()
    """The inputs that are constant in the model, such as `filter` or `values[1]`."""
    is_constant: bool = False
    """Its outputs do not depend on the values of the model's inputs."""
    obstacle: str | None = None
    """Why there is no call to judge."""


def fill_sizes(shape: Sequence[int | None]) -> tuple[int, ...]:
    """Return the shape with a small value for each unknown size."""
    small = [OPEN_FIRST_SIZE, *[OPEN_SIZE] * len(shape)]
    return tuple(small[axis] if size is None else size for axis, size in enumerate(shape))


def made_up_input(rng: np.random.Generator, dtype: tf.DType, shape: tf.TensorShape) -> Value | None:
    """Draw ordinary values. None says that too little is known, or that it is too large."""
    if not _can_be_drawn(dtype, shape):
        return None
    array = ANY.draw(rng, fill_sizes(shape.as_list()), dtype.name, "ordinary")
    if dtype.is_integer and not dtype.is_unsigned:  # Even a small input gets both signs.
        signs = np.resize([-1, 1], array.shape)
        array = (signs * np.maximum(np.abs(array), 1)).astype(array.dtype)
    return Value(tf.constant(array, dtype))


def made_up_weights(
    rng: np.random.Generator, dtype: tf.DType, shape: tf.TensorShape
) -> Value | None:
    """Draw a variable's value, of a scale that keeps a layer's outputs near its inputs'."""
    if not _can_be_drawn(dtype, shape):
        return None
    sizes = fill_sizes(shape.as_list())
    if not dtype.is_floating:
        return Value(tf.constant(ANY.draw(rng, sizes, dtype.name, "positive"), dtype), True)
    if len(sizes) <= 1:  # It may be a variance or a rate.
        array = rng.uniform(0.2, 0.9, sizes)
    else:
        array = rng.normal(0, max(math.prod(sizes[:-1]), 1) ** -0.5, sizes)
    return Value(tf.cast(array, dtype), True)


def tamed(rng: np.random.Generator, tensor: Any) -> Any:
    """Bring a result back to ordinary values, since made-up weights let them vanish or explode."""
    if not tensor.dtype.is_floating or tensor.shape.num_elements() == 0:
        return tensor
    array = tensor.numpy()
    largest = float(np.max(np.abs(array)))
    if math.isnan(largest):
        return tf.cast(rng.uniform(0.2, 0.9, array.shape), tensor.dtype)
    if array.size > 1 and math.isfinite(largest) and largest and not 1e-2 < largest < 1e12:
        return tf.cast(array.astype(np.float64) * (3 / largest), tensor.dtype)
    return tensor


def _can_be_drawn(dtype: tf.DType, shape: tf.TensorShape) -> bool:
    if shape.rank is None or dtype in (tf.resource, tf.variant) or dtype.is_quantized:
        return False
    return math.prod(fill_sizes(shape.as_list())) <= MAX_ELEMENTS
