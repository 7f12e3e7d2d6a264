"""When a shard uses the kernels of `compiled`, and the calls of those kernels."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from opdock import Array
from opdock_tpu_embedding.config import Config, Table
from opdock_tpu_embedding.engine import compiled, rules
from opdock_tpu_embedding.engine.batches import Lookup
from opdock_tpu_embedding.engine.shards import Shard

MIN_STEP_ELEMENTS = 1 << 17
"""A smaller step, counted in one replica's activations, is not worth waiting for a compilation."""

_NO_SCALES = np.zeros(0, np.float32)


class TableGradients(NamedTuple):
    """A table's step on all cores: `scales[i] * rows[sources[i]]` is the gradient for id i."""

    rows: tf.Tensor
    sources: Array
    scales: Array | None

    @classmethod
    def joined(cls, parts: Sequence[tuple[Lookup, tf.Tensor]]) -> "TableGradients":
        sources, first_cell = [], 0
        for lookup, gradient in parts:
            cells = np.arange(len(lookup.ids)) if lookup.cells is None else lookup.cells
            sources.append(first_cell + cells)
            first_cell += gradient.shape[0]
        scales = None
        if any(lookup.scales is not None for lookup, _ in parts):
            scales = np.concatenate([lookup.all_scales() for lookup, _ in parts])
        rows = parts[0][1] if len(parts) == 1 else tf.concat([g for _, g in parts], axis=0)
        return cls(rows, np.concatenate(sources), scales)

    def at(self, positions: Array) -> "TableGradients":
        if len(positions) == len(self.sources):  # One shard has all ids, in their order.
            return self
        scales = None if self.scales is None else self.scales[positions]
        return TableGradients(self.rows, self.sources[positions], scales)


def is_worthwhile(config: Config) -> bool:
    is_large = config.step_elements >= MIN_STEP_ELEMENTS
    return is_large and compiled.embedding_gather.loads()


def has_update(table: Table) -> bool:
    has_kernel = table.algorithm.field in compiled.UPDATES
    return has_kernel and rules.is_bare(table) and not table.updates_every_row


def look_up(shard: Shard, lookup: Lookup, cells: int) -> tf.Tensor:
    table = shard.slots[0]
    if lookup.cells is None and lookup.scales is None:
        return compiled.embedding_gather(table=table, ids=lookup.ids).activations
    return compiled.embedding_combine(
        table=table,
        ids=lookup.ids,
        targets=np.arange(cells) if lookup.cells is None else lookup.cells,
        cells=cells,
        **_scale_arguments(lookup.scales),
    ).activations


def update(
    table: Table, shard: Shard, local_ids: Array, gradients: TableGradients, rate: float
) -> None:
    """Sums the gradients of equal ids, and applies the table's rule once to each of their rows."""
    with tf.device(shard.device):
        compiled.UPDATES[table.algorithm.field](
            **dict(zip(table.algorithm.slots, shard.slots, strict=True)),
            ids=local_ids,
            sources=gradients.sources,
            gradients=gradients.rows,
            lr=rate,
            **_scale_arguments(gradients.scales),
            **_hyperparameters(table),
        )


def _scale_arguments(scales: Array | None) -> dict[str, Any]:
    return {"is_scaled": scales is not None, "scales": _NO_SCALES if scales is None else scales}


def _hyperparameters(table: Table) -> dict[str, float]:
    if table.algorithm.field != "adam":
        return {}
    adam = table.hyperparameters
    return {
        "beta1": adam.beta1,
        "beta2": adam.beta2,
        "inside_root": adam.epsilon**2 if adam.use_sum_inside_sqrt else 0.0,
        "outside_root": 0.0 if adam.use_sum_inside_sqrt else adam.epsilon,
    }
