"""XLA compiles a program for each shape, so a scan's tensors are padded to one of a few sizes."""

from collections.abc import Sequence

import tensorflow as tf

from opdock.recurrent._cell import Tensors
from opdock.recurrent._lengths import Extent
from opdock.recurrent._tensors import Size, sizes
from opdock.runtime import _tf_private

# 32, 48, 64, 96, 128, ... Padded steps take memory, but are never run.
_STEP_BUCKETS = [factor << shift for shift in range(4, 30) for factor in (2, 3)]
# ..., 24, 32, 40, 48, 56, 64, 80, 96, ... Padded rows are run, so these lie closer together.
_ROW_BUCKETS = [0, 1, 2, 3, 4, 8, 16, 24]
_ROW_BUCKETS += [factor << shift for shift in range(3, 29) for factor in (4, 5, 6, 7)]

_STEPS, _ROWS, _WIDTH = range(3)


class Padding:
    """Pads the tensors of one pass over `x`, and cuts its results back.

    They all share the nodes that work out the sizes. A backward pass makes its own `Padding`, since
    XLA must see that its sizes follow from a shape.
    """

    def __init__(self, x: tf.Tensor, is_compiled: bool) -> None:
        self.is_compiled = is_compiled
        self.steps, self.rows, _ = sizes(x)
        if is_compiled:
            room = _bucket(self.steps, _STEP_BUCKETS)
        else:  # The first step is what tells the widths of the results.
            room = max(self.steps, 1) if isinstance(self.steps, int) else tf.maximum(self.steps, 1)
        # Inside a caller's own compiled function, padded rows would save no program.
        pads_rows = is_compiled and not _tf_private.inside_xla()
        more_rows = _bucket(self.rows, _ROW_BUCKETS) - self.rows if pads_rows else 0
        self._added = {_STEPS: room - self.steps, _ROWS: more_rows, _WIDTH: 0}
        self._paddings: dict[tuple[int, ...], tf.Tensor] = {}
        self._bounds: dict[tuple[int, ...], tuple[tf.Tensor, tf.Tensor]] = {}

    def sequence(self, sequence: tf.Tensor) -> tf.Tensor:
        return self._padded(sequence, (_STEPS, _ROWS, _WIDTH))

    def columns(self, values: Tensors) -> Tensors:
        """Pad values of [time, width, batch], as the forward loop leaves them."""
        return tuple(self._padded(value, (_STEPS, _WIDTH, _ROWS)) for value in values)

    def state(self, state: Tensors) -> Tensors:
        return tuple(self._padded(part, (_ROWS, _WIDTH)) for part in state)

    def extent(self, extent: Extent) -> Extent:
        if extent.lengths is None:
            return extent
        return Extent(extent.steps, *(self._padded(of_rows, (_ROWS,)) for of_rows in extent[1:]))

    def cut_sequence(self, sequence: tf.Tensor) -> tf.Tensor:
        return self._cut(sequence, (_STEPS, _ROWS, _WIDTH))

    def cut_state(self, state: Tensors) -> Tensors:
        return tuple(self._cut(part, (_ROWS, _WIDTH)) for part in state)

    def _padded(self, tensor: tf.Tensor, axes: tuple[int, ...]) -> tf.Tensor:
        if self._stays(axes):
            return tensor
        added = [self._added[axis] for axis in axes]
        if axes not in self._paddings:
            self._paddings[axes] = tf.convert_to_tensor([[0, count] for count in added])
        padded = tf.raw_ops.Pad(input=tensor, paddings=self._paddings[axes])
        shape = tensor.shape.with_rank(len(axes))
        padded.set_shape(list(map(_sum_if_known, shape, added)))
        return padded

    def _cut(self, tensor: tf.Tensor, axes: tuple[int, ...]) -> tf.Tensor:
        if self._stays(axes):
            return tensor
        kept = [self.steps if axis == _STEPS else self.rows for axis in axes[:-1]]
        if axes not in self._bounds:
            self._bounds[axes] = tf.constant([0] * len(axes)), tf.convert_to_tensor([*kept, -1])
        cut = tf.slice(tensor, *self._bounds[axes])
        width = tensor.shape.with_rank(len(axes))[-1]
        cut.set_shape([*(size if isinstance(size, int) else None for size in kept), width])
        return cut

    def _stays(self, axes: tuple[int, ...]) -> bool:
        return all(isinstance(self._added[axis], int) and not self._added[axis] for axis in axes)


def _bucket(count: Size, buckets: Sequence[int]) -> Size:
    """Return the smallest bucket that holds `count`."""
    if isinstance(count, int):
        return next(bucket for bucket in buckets if bucket >= count)
    choices = tf.constant(buckets)
    return tf.reduce_min(tf.where(choices >= count, choices, buckets[-1]), 0)


def _sum_if_known(size: int | None, added: Size) -> int | None:
    return size + added if size is not None and isinstance(added, int) else None
