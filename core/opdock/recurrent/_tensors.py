"""The tensors of a scan by name, and small helpers for them."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from opdock.recurrent._cell import Tensors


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


def size(tensor: tf.Tensor, axis: int) -> int | tf.Tensor:
    """Return a dimension: a number where it is known, else a tensor."""
    known = tensor.shape[axis]
    return tf.shape(tensor)[axis] if known is None else known


def of_rank(rank: int, tensors: Sequence[tf.Tensor]) -> Tensors:
    """Convert to tensors whose rank is known."""
    converted = map(tf.convert_to_tensor, tensors)
    return tuple(
        t if t.shape.rank == rank else tf.ensure_shape(t, [None] * rank) for t in converted
    )


def transpose_steps(sequence: tf.Tensor) -> tf.Tensor:
    """Transpose each step's matrix: callers have a row for each sequence, and cells a column."""
    return tf.transpose(sequence, [0, 2, 1])
