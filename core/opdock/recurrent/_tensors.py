"""The tensors of a scan by name, and small helpers for them."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

from opdock.recurrent._cell import Tensors

Size: TypeAlias = int | tf.Tensor
"""A number where it is known while tracing, else a tensor."""


class Inputs(NamedTuple):
    """The tensors that `scan` takes."""

    weights: Tensors
    x: tf.Tensor
    state: Tensors


class Scanned(NamedTuple):
    """The result of `scan`."""

    values: Tensors
    """The cell's leading values at every step, each [time, batch, width]."""
    state: Tensors
    """The state after each row's last step."""


class Gradients(NamedTuple):
    """The result of `scan_backward`: a gradient for each tensor that `scan` takes."""

    weights: Tensors
    x: tf.Tensor
    state: Tensors


def size(tensor: tf.Tensor, axis: int) -> Size:
    """Return a dimension, in the form that converters fold."""
    known = tensor.shape[axis]
    return tf.shape(tensor)[axis] if known is None else known


def sizes(tensor: tf.Tensor) -> list[Size]:
    """Return all dimensions, from two nodes. `size` takes five for each."""
    known: list[Size] = tensor.shape.as_list()
    if None not in known:
        return known
    at_run_time = tf.unstack(tf.shape(tensor), len(known))
    return [at_run_time[axis] if size is None else size for axis, size in enumerate(known)]


def of_rank(rank: int, tensors: Sequence[tf.Tensor]) -> Tensors:
    """Convert to tensors whose rank is known."""
    converted = map(tf.convert_to_tensor, tensors)
    return tuple(
        t if t.shape.rank == rank else tf.ensure_shape(t, [None] * rank) for t in converted
    )


def transpose_steps(sequence: tf.Tensor) -> tf.Tensor:
    """Transpose each step's matrix: callers have a row for each sequence, and cells a column."""
    return tf.transpose(sequence, [0, 2, 1])
