"""A whole table: routes ids to shards, combines rows into activations and sums gradients."""

import functools
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from opdock import Array, NotReadyError
from opdock_tpu_embedding.config import Config, Table
from opdock_tpu_embedding.engine import fusing, rules
from opdock_tpu_embedding.engine.batches import Lookup, occurrence_numbers, stable_order
from opdock_tpu_embedding.engine.progress import ShardKey, Update
from opdock_tpu_embedding.engine.shards import Shard

Job: TypeAlias = Callable[[], None]


class ShardedTable:
    def __init__(self, config: Config, table: Table, host: str) -> None:
        self.table = table
        self.shards: dict[int, Shard] = {}
        self._config = config
        self._host = host
        if table.updates_every_row and not table.accumulates:
            warnings.warn(
                f"table {table.name!r} has non-lazy Adam without gradient accumulation, which a "
                "TPU needs for correct results. The emulator accumulates the gradients anyway",
                stacklevel=1,
            )

    def read(self, shard_id: int, count: int) -> list[tf.Tensor]:
        """The first `count` slots of a shard, of which the last may be the accumulation buffer."""
        values = self._loaded(shard_id).read(count)
        if len(values) < count:
            # TensorFlow marks "no gradient here" with the float whose bit pattern is 1.
            values.append(tf.bitcast(tf.ones(values[0].shape, tf.int32), tf.float32))
        return values

    def check_loaded(self, ids: Array) -> None:
        """Raises if one of these rows is in a shard that has no contents."""
        if len(self.shards) < self._config.hosts:
            for shard_id, positions, _ in self._routes(ids):
                if len(positions):
                    self._loaded(shard_id)

    def lookups(self, lookups: Sequence[tuple[Lookup, int]]) -> list[Callable[[], list[tf.Tensor]]]:
        """Jobs that give, in order, the (cells, dimension) result of each (lookup, cells)."""
        shard = self._only_shard()
        is_quantized = self.table.optimization.simulated_quantization.enabled
        if shard is None or is_quantized or not self._is_worth_fusing:
            return [functools.partial(self._activations, lookups)]

        def look_up(lookup: Lookup, cells: int) -> list[tf.Tensor]:
            return [fusing.look_up(shard, lookup, cells)]

        return [functools.partial(look_up, lookup, cells) for lookup, cells in lookups]

    def _activations(self, lookups: Sequence[tuple[Lookup, int]]) -> list[tf.Tensor]:
        fetched = self._rows([lookup.ids for lookup, _ in lookups])
        results = []
        for (lookup, cells), stored in zip(lookups, fetched, strict=True):
            rows = _scaled(rules.quantized(self.table, stored), lookup)
            if lookup.cells is not None:
                rows = tf.math.unsorted_segment_sum(rows, lookup.cells, cells)
            results.append(rows)
        return results

    def updates(self, gradients: Sequence[tuple[Lookup, tf.Tensor]], rate: float) -> list[Update]:
        """Plans one step from the gradient of each lookup on every core. Nothing is applied yet."""
        ids = np.concatenate([lookup.ids for lookup, _ in gradients])
        matrices = [(lookup, self._as_matrix(gradient)) for lookup, gradient in gradients]
        if self._has_fused_update():
            return self._fused_updates(ids, fusing.TableGradients.joined(matrices), rate)
        parts = [_gradient_per_id(lookup, matrix) for lookup, matrix in matrices]
        rows = parts[0] if len(parts) == 1 else tf.concat(parts, axis=0)
        updates: list[Update] = []
        for shard_id, positions, local_ids in self._routes(ids):
            if len(positions) or (self.table.updates_every_row and shard_id in self.shards):
                jobs = self._jobs(self.shards[shard_id], local_ids, positions, rows, rate)
                updates += [Update(ShardKey(self.table.name, shard_id), job) for job in jobs]
        return updates

    def _has_fused_update(self) -> bool:
        sums_gradients = self.table.accumulates or self._is_linear()
        return (
            sums_gradients
            and fusing.has_update(self.table)
            and len(self.shards) == self._config.hosts
            and all(shard.is_on_this_cpu for shard in self.shards.values())
            and self._is_worth_fusing
        )

    @functools.cached_property
    def _is_worth_fusing(self) -> bool:
        return fusing.is_worthwhile(self._config)

    def _fused_updates(
        self, ids: Array, gradients: fusing.TableGradients, rate: float
    ) -> list[Update]:
        updates = []
        for shard_id, positions, local_ids in self._routes(ids):
            if len(positions):
                arguments = self.shards[shard_id], local_ids, gradients.at(positions), rate
                job = functools.partial(fusing.update, self.table, *arguments)
                updates.append(Update(ShardKey(self.table.name, shard_id), job))
        return updates

    def _jobs(
        self, shard: Shard, local_ids: Array, positions: Array, rows: tf.Tensor, rate: float
    ) -> list[Job]:
        """`rows[positions[i]]` is a gradient for the shard's row `local_ids[i]`."""
        # Rows are met in the order of their addresses, which halves the time on a large table.
        order = stable_order(local_ids)
        local_ids, positions = local_ids[order], positions[order]
        is_first = np.diff(local_ids, prepend=-1) != 0

        def apply_sums(start: int, stop: int) -> None:
            firsts, sums = is_first[start:stop], _take(rows, positions[start:stop])
            if not firsts.all():
                sums = tf.math.segment_sum(sums, np.cumsum(firsts) - 1)
            shard.update(local_ids[start:stop][firsts], sums, rate)

        def apply_one_by_one() -> None:
            numbers = occurrence_numbers(local_ids)
            for turn in np.split(stable_order(numbers), np.cumsum(np.bincount(numbers))[:-1]):
                shard.update(local_ids[turn], _take(rows, positions[turn]), rate)

        if self.table.updates_every_row:
            return [functools.partial(apply_sums, 0, len(order))]
        if not (self.table.accumulates or self._is_linear()):
            return [apply_one_by_one]
        edges = [*np.flatnonzero(is_first)[:: shard.block_rows], len(order)]
        return [functools.partial(apply_sums, *block) for block in itertools.pairwise(edges)]

    def _is_linear(self) -> bool:
        """Whether one update by a sum equals an update by each term."""
        is_sgd = self.table.algorithm.field == "stochastic_gradient_descent"
        return is_sgd and rules.is_bare(self.table)

    def _as_matrix(self, gradient: tf.Tensor) -> tf.Tensor:
        if gradient.shape.rank == 2:
            return gradient
        return tf.reshape(gradient, (-1, self.table.dimension))

    def _only_shard(self) -> Shard | None:
        """The shard that holds the whole table, if there is one on the host's own device."""
        shard = self.shards.get(0)
        return shard if shard and self._config.hosts == 1 and shard.device == self._host else None

    def _rows(self, id_lists: Sequence[Array]) -> list[tf.Tensor]:
        if only := self._only_shard():
            return [only.rows(ids) for ids in id_lists]
        # Each distinct row is fetched once, in one request to each shard.
        distinct, inverse = np.unique(np.concatenate(id_lists), return_inverse=True)
        places, parts = [np.zeros(0, np.int32)], [tf.zeros((0, self.table.dimension))]
        for shard_id, positions, local_ids in self._routes(distinct):
            if len(positions):
                places.append(positions.astype(np.int32))
                parts.append(self.shards[shard_id].rows(local_ids))
        rows = tf.dynamic_stitch(places, parts)
        ends = np.cumsum([len(ids) for ids in id_lists])
        return [_take(rows, indices) for indices in np.split(inverse, ends[:-1])]

    def _routes(self, ids: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each shard: its number, the positions of its ids, and their rows within it."""
        shards = self._config.hosts
        if shards == 1:
            yield 0, np.arange(len(ids)), ids
            return
        if self._config.mod_sharding:
            local_ids, owners = np.divmod(ids, shards)
        else:
            quotient, remainder = divmod(self.table.rows, shards)
            starts = np.arange(shards) * quotient + np.minimum(np.arange(shards), remainder)
            owners = np.searchsorted(starts, ids, side="right") - 1
            local_ids = ids - starts[owners]
        order = stable_order(owners)
        ends = np.cumsum(np.bincount(owners, minlength=shards))
        for shard_id, positions in enumerate(np.split(order, ends[:-1])):
            yield shard_id, positions, local_ids[positions]

    def _loaded(self, shard_id: int) -> Shard:
        if shard_id not in self.shards:
            raise NotReadyError(
                f"shard {shard_id} of table {self.table.name!r} was never loaded, so on a TPU its "
                "contents are undefined. Run a Load op for it first"
            )
        return self.shards[shard_id]


def _take(rows: tf.Tensor, positions: Array) -> tf.Tensor:
    # tf.gather spends longer in Python than a small batch spends in the kernel.
    return tf.raw_ops.Gather(params=rows, indices=positions)


def _gradient_per_id(lookup: Lookup, gradient: tf.Tensor) -> tf.Tensor:
    return _scaled(gradient if lookup.cells is None else _take(gradient, lookup.cells), lookup)


def _scaled(rows: tf.Tensor, lookup: Lookup) -> tf.Tensor:
    return rows if lookup.scales is None else rows * lookup.scales[:, None]
