"""One shard of a table: its variables, and the work that is done on their device."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from opdock import Array
from opdock_tpu_embedding import devices
from opdock_tpu_embedding._tf_private import ResourceVariable
from opdock_tpu_embedding.config import Table
from opdock_tpu_embedding.engine import rules

# A rule's temporaries cover this many elements, so they fit in the cache for any table.
_BLOCK_ELEMENTS = 1 << 19


class Shard:
    def __init__(self, table: Table, device: str, values: Sequence[tf.Tensor]) -> None:
        """`values` holds each slot, and may end with the accumulation buffer."""
        self._table = table
        self.block_rows = max(1, _BLOCK_ELEMENTS // table.dimension)
        with tf.device(device):
            # tf.Variable would be mirrored inside a distribution strategy's scope.
            self._stored = [ResourceVariable(value, trainable=False) for value in values]
        self.slots = self._stored[: len(table.algorithm.slots)]
        self.device: str = self.slots[0].device
        self._is_remote = not self.device.startswith(f"{devices.this_task()}/")
        self.is_on_this_cpu = not self._is_remote and "/device:CPU:" in self.device
        for slot in self.slots:
            # A variable shares its first value's memory until a sparse access makes it copy that.
            # Now is the time, or the first step would allocate a whole table.
            self._wait_for(slot)

    def read(self, count: int) -> list[tf.Tensor]:
        """Copies of the first `count` slots."""
        with tf.device(self.device):
            return [variable.read_value() for variable in self._stored[:count]]

    def rows(self, local_ids: Array) -> tf.Tensor:
        return self._gather(self.slots[0], local_ids)

    def update(self, local_ids: Array, gradients: tf.Tensor, rate: float) -> None:
        """One optimizer step on distinct rows, in rising order."""
        with tf.device(self.device):
            if self._table.updates_every_row:
                self._update_every_row(local_ids, gradients, rate)
            elif self._table.algorithm.field == "adagrad" and rules.is_bare(self._table):
                # The commonest rule has a kernel that needs one pass over memory, not eight.
                parameters, accumulators = (slot.handle for slot in self.slots)
                tf.raw_ops.ResourceSparseApplyAdagrad(
                    var=parameters, accum=accumulators, lr=rate, grad=gradients, indices=local_ids
                )
            else:
                self._apply_rule(local_ids, gradients, rate)
        if self._is_remote:
            self._wait_for(self.slots[-1])

    def _wait_for(self, slot: tf.Variable) -> None:
        """Reads no rows. Ops on a remote task are only queued; this raises if one of them fails."""
        self._gather(slot, np.zeros(0, np.int64)).numpy()

    def _update_every_row(self, local_ids: Array, gradients: tf.Tensor, rate: float) -> None:
        rows = self.slots[0].shape[0]
        for start in range(0, rows, self.block_rows):
            stop = min(start + self.block_rows, rows)
            hits = slice(*np.searchsorted(local_ids, [start, stop]))
            dense = tf.math.unsorted_segment_sum(
                gradients[hits], local_ids[hits] - start, stop - start
            )
            self._apply_rule(tf.range(start, stop, dtype=tf.int64), dense, rate)

    def _apply_rule(self, local_ids: Array | tf.Tensor, gradients: tf.Tensor, rate: float) -> None:
        indices = tf.convert_to_tensor(local_ids)
        before = [self._gather(slot, indices) for slot in self.slots]
        after = rules.updated(self._table, rate, gradients, before)
        for slot, rows in zip(self.slots, after, strict=True):
            tf.raw_ops.ResourceScatterUpdate(resource=slot.handle, indices=indices, updates=rows)

    @staticmethod
    def _gather(slot: tf.Variable, local_ids: Array | tf.Tensor) -> tf.Tensor:
        # An op on a resource runs where the resource is, so only these rows leave its device.
        return tf.raw_ops.ResourceGather(resource=slot.handle, indices=local_ids, dtype=tf.float32)
