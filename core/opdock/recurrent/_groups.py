"""A large batch as two loops that run side by side.

XLA spreads only a step's products over the cores, so one loop leaves them idle in between. The
shorter sequences share a loop, which ends with the longest of them.
"""

from collections.abc import Sequence

import tensorflow as tf

from opdock.recurrent._lengths import Extent
from opdock.runtime import _tf_private

# Below this a product spends its time reading the weights, which each loop would do again.
FEWEST_ROWS = 16


class Groups:
    """The rows of a batch, as one group or two."""

    def __init__(self, x: tf.Tensor, extent: Extent) -> None:
        self.extents = [extent]
        self._rows: Sequence[tf.Tensor] = ()
        if not _is_worth_halving(x):
            return
        batch = x.shape[1]
        sizes = [batch - batch // 2, batch // 2]
        if extent.lengths is None:
            order, self.extents = tf.range(batch), [extent, extent]
            self._rows = tf.split(order, sizes)
        else:
            # A row with a bad length yields NaN to the end.
            reach = tf.where(tf.math.is_nan(extent.filler), extent.steps, extent.lengths)
            reach, order = tf.math.top_k(tf.maximum(reach, 1), batch)
            self._rows = tf.split(order, sizes)
            lengths, fillers = self.split(extent.lengths, 0), self.split(extent.filler, 0)
            self.extents = list(map(Extent, (reach[0], reach[sizes[0]]), lengths, fillers))
        self._places = tf.math.invert_permutation(order)

    def split(self, tensor: tf.Tensor | None, axis: int) -> list[tf.Tensor | None]:
        """Each group's rows of a tensor whose batch is on `axis`."""
        if tensor is None or not self._rows:
            return [tensor] * len(self.extents)
        return [tf.gather(tensor, rows, axis=axis) for rows in self._rows]

    def split_each(
        self, tensors: Sequence[tf.Tensor | None], axis: int
    ) -> list[tuple[tf.Tensor | None, ...]]:
        """For each group, its rows of all the tensors."""
        return list(zip(*(self.split(tensor, axis) for tensor in tensors), strict=True))

    def join(self, parts: Sequence[tf.Tensor], axis: int) -> tf.Tensor:
        """The inverse of `split`."""
        if not self._rows:
            return parts[0]
        return tf.gather(tf.concat(list(parts), axis), self._places, axis=axis)

    def join_each(self, parts: Sequence[Sequence[tf.Tensor]], axis: int) -> tuple[tf.Tensor, ...]:
        """The inverse of `split_each`."""
        return tuple(self.join(own, axis) for own in zip(*parts, strict=True))


def _is_worth_halving(x: tf.Tensor) -> bool:
    """Only TensorFlow's graph executor, on a CPU, runs two loops at once."""
    if tf.executing_eagerly() or (x.shape[1] or 0) < 2 * FEWEST_ROWS:
        return False
    return not _tf_private.inside_xla() and not tf.config.get_visible_devices("GPU")
