"""Brings the inputs of every Enqueue op to one form: which ids go to which cell of an output."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from opdock import Array, SchemaError
from opdock_tpu_embedding.config import Config, RecvOutput, check_count

COMBINERS = ("sum", "mean", "sqrtn")


class ListEntry(NamedTuple):
    """What one position of an Enqueue op's three lists holds."""

    indices: Array
    ids: Array
    weights: Array


@dataclass(frozen=True)
class Lookup:
    """output[cells[i]] += scales[i] * table[ids[i]], where the output is flattened to rows."""

    ids: Array
    cells: Array | None
    """None if id i fills cell i."""
    scales: Array | None
    """None if all are 1."""

    def all_scales(self) -> Array:
        return np.ones(len(self.ids), np.float32) if self.scales is None else self.scales


def check_mode_override(mode: object) -> str:
    if not isinstance(mode, bytes) or mode not in (b"unspecified", b"train", b"inference"):
        raise SchemaError(
            f"mode_override is {mode!r}, expected 'unspecified', 'train' or 'inference'"
        )
    return mode.decode()


def by_output(
    config: Config,
    entries: Sequence[ListEntry],
    combiners: Sequence[str],
    *,
    rank_1_is_splits: bool,
) -> list[Lookup]:
    """The batch of an op whose lists have one entry for each output of Recv."""
    config.check_output_count("N", len(entries))
    combiner_of = _combiners(config, combiners)
    lookups = []
    for output, entry in zip(config.outputs, entries, strict=True):
        feature = _Feature(config, output.table_id, output.label, entry)
        cells = feature.shaped_cells(output) if rank_1_is_splits else feature.flat_cells(output)
        lookups.append(feature.lookup(cells, combiner_of[output.table_id]))
    return lookups


def by_feature(
    config: Config,
    entries: Sequence[ListEntry],
    combiners: Sequence[str],
    *,
    table_ids: Sequence[int],
    max_sequence_lengths: Sequence[int],
    num_features: Sequence[int],
    ragged: bool,
) -> list[Lookup]:
    """The batch of an op with `table_ids`, where features take columns of their table's output."""
    combiner_of = _combiners(config, combiners)
    widths = feature_widths(len(entries), table_ids, max_sequence_lengths, num_features)
    lookups = []
    for output, members in zip(config.outputs, _members(config, table_ids), strict=True):
        columns = sum(widths[i] for i in members)
        samples = _samples(config, output, columns)
        parts, first = [], 0
        for i in members:
            label = f"feature {i}" if config.legacy_batch_size else output.label
            feature, width = _Feature(config, output.table_id, label, entries[i]), widths[i]
            is_sequence = bool(max_sequence_lengths and max_sequence_lengths[i])
            own = feature.column_cells(samples, width, is_sequence=is_sequence, ragged=ragged)
            cells = np.where(own < 0, -1, own // width * columns + first + own % width)
            parts.append(feature.lookup(cells, combiner_of[output.table_id]))
            first += width
        lookups.append(_joined(parts))
    return lookups


def feature_widths(
    count: int, table_ids: Sequence[int], lengths: Sequence[int], num_features: Sequence[int]
) -> list[int]:
    """How many cells each feature fills for one sample."""
    lengths, num_features = lengths or [0] * count, num_features or [1] * count
    for name, values, least in (
        ("table_ids", table_ids, 0),
        ("max_sequence_lengths", lengths, 0),
        ("num_features", num_features, 1),
    ):
        check_count(f"the length of {name}", len(values), count, "one for each input feature")
        if min(values) < least:
            raise SchemaError(f"{name} is {list(values)}, expected entries of at least {least}")
    for i, (length, repeats) in enumerate(zip(lengths, num_features, strict=True)):
        if length and repeats > 1:
            raise SchemaError(f"num_features[{i}] is {repeats}, expected 1 for a sequence feature")
    return [length or repeats for length, repeats in zip(lengths, num_features, strict=True)]


def _members(config: Config, table_ids: Sequence[int]) -> list[list[int]]:
    """For each output, the features that fill it."""
    if not config.legacy_batch_size:
        if list(table_ids) != (expected := [output.table_id for output in config.outputs]):
            raise SchemaError(
                f"table_ids is {list(table_ids)}, expected the feature descriptors' {expected}"
            )
        return [[i] for i in range(len(table_ids))]
    members: list[list[int]] = [[] for _ in config.tables]
    for i, table_id in enumerate(table_ids):
        if table_id >= len(members):
            raise SchemaError(f"table_ids[{i}] is {table_id}, expected 0 to {len(members) - 1}")
        members[table_id].append(i)
    return members


def _samples(config: Config, output: RecvOutput, columns: int) -> int:
    samples = config.legacy_batch_size or output.cells // columns
    if samples * columns != output.cells:
        raise SchemaError(
            f"table_ids, max_sequence_lengths and num_features give table "
            f"{config.tables[output.table_id].name!r} {columns} columns of {samples} samples, "
            f"expected the {output.cells} rows that the config gives its output"
        )
    return samples


def _combiners(config: Config, combiners: Sequence[str]) -> Sequence[str]:
    combiners = combiners or ["sum"] * len(config.tables)
    check_count("the length of combiners", len(combiners), len(config.tables), "one for each table")
    for combiner in combiners:
        if combiner not in COMBINERS:
            raise SchemaError(f"combiners holds {combiner!r}, expected one of {COMBINERS}")
    return combiners


def _joined(parts: Sequence[Lookup]) -> Lookup:
    return Lookup(
        np.concatenate([part.ids for part in parts]),
        np.concatenate([np.asarray(part.cells) for part in parts]),
        np.concatenate([part.all_scales() for part in parts]),
    )


class _Feature:
    """One checked entry. Its methods give each id's cell, or -1 past the end of a sequence."""

    def __init__(self, config: Config, table_id: int, label: str, entry: ListEntry) -> None:
        table = config.tables[table_id]
        self._where = f"{label} of table {table.name!r}"
        if entry.ids.ndim != 1:
            raise self._refusal(f"the ids have shape {entry.ids.shape}, expected rank 1")
        if entry.weights.size and entry.weights.shape != entry.ids.shape:
            raise self._refusal(
                f"aggregation_weights has shape {entry.weights.shape}, "
                f"expected it empty or shaped as embedding_indices, {entry.ids.shape}"
            )
        self._ids = self._below(entry.ids.astype(np.int64, copy=False), table.rows, "id")
        self._indices = entry.indices.astype(np.int64, copy=False)
        self._weights = entry.weights.astype(np.float32) if entry.weights.size else None

    def flat_cells(self, output: RecvOutput) -> Array | None:
        """The indices are the cells themselves."""
        if not self._indices.size:
            return self._dense(output.cells)
        self._check_indices(())
        return self._below(self._indices, output.cells, "sample index")

    def shaped_cells(self, output: RecvOutput) -> Array | None:
        """The indices are row splits or sparse coordinates, as their rank says."""
        if not self._indices.size:
            return self._dense(output.cells)
        if self._indices.ndim == 1:
            rows = len(self._indices) - 1
            if not rows or output.cells % rows:
                raise self._refusal(
                    f"the row splits describe {rows} rows, expected {output.cells} for "
                    f"input_shape {list(output.shape)}, or a divisor of that for a sequence"
                )
            row = self._rows_from_splits(rows)
            return row if rows == output.cells else self._in_sequence(row, output.cells // rows)
        self._check_indices((len(output.shape) + 1,))
        *axes, _ = self._indices.T
        if len(axes) == 2:
            samples, length = output.shape
            return self._in_sequence(self._below(axes[0], samples, "sample index"), length, axes[1])
        for axis, size in zip(axes, output.shape, strict=True):
            self._below(axis, size, "sample index")
        return np.asarray(np.ravel_multi_index(axes, output.shape))

    def column_cells(self, samples: int, width: int, *, is_sequence: bool, ragged: bool) -> Array:
        """Cells in the feature's own (samples, width) block."""
        if not self._indices.size:
            self._dense(samples * width)
            return np.arange(len(self._ids))
        rows, positions = samples if is_sequence else samples * width, None
        if ragged:
            row = self._rows_from_splits(rows)
        else:
            self._check_indices((), (2,))
            row, positions = self._indices.T if self._indices.ndim == 2 else (self._indices, None)
            self._below(row, rows, "sample index")
        return self._in_sequence(row, width, positions) if is_sequence else row

    def lookup(self, cells: Array | None, combiner: str) -> Lookup:
        ids, weights = self._ids, self._weights
        if cells is not None and not (kept := cells >= 0).all():
            ids, cells, weights = ids[kept], cells[kept], None if weights is None else weights[kept]
        if combiner == "sum" or (cells is None and weights is None):
            return Lookup(ids, cells, weights)
        groups = np.arange(len(ids)) if cells is None else cells
        wide = np.ones(len(ids)) if weights is None else weights.astype(np.float64)
        if combiner == "mean":
            totals = np.bincount(groups, wide)[groups]
        else:
            totals = np.sqrt(np.bincount(groups, wide * wide))[groups]
        scales = np.divide(wide, totals, out=np.zeros_like(wide), where=totals != 0)
        return Lookup(ids, cells, scales.astype(np.float32))

    def _dense(self, cells: int) -> Array | None:
        if len(self._ids) not in (0, cells):
            raise self._refusal(
                f"got {len(self._ids)} ids and no sample indices, expected one id for each of "
                f"the {cells} output rows"
            )
        return None if len(self._ids) else np.zeros(0, np.int64)

    def _rows_from_splits(self, rows: int) -> Array:
        splits, count = self._indices, len(self._ids)
        if splits.shape != (rows + 1,):
            raise self._refusal(f"the row splits have shape {splits.shape}, expected ({rows + 1},)")
        if splits[0] != 0 or splits[-1] != count or (splits[1:] < splits[:-1]).any():
            raise self._refusal(
                f"the row splits are {np.array2string(splits, threshold=12)}, expected them to "
                f"rise from 0 to the number of ids, {count}"
            )
        return np.repeat(np.arange(rows), np.diff(splits))

    def _in_sequence(self, row: Array, length: int, positions: Array | None = None) -> Array:
        if positions is None:
            positions = occurrence_numbers(row)
        elif positions.min() < 0:
            raise self._refusal(f"a sequence position is {positions.min()}, expected 0 or more")
        return np.where(positions < length, row * length + positions, -1)

    def _check_indices(self, *row_shapes: tuple[int, ...]) -> None:
        allowed = [(len(self._ids), *shape) for shape in row_shapes]
        if self._indices.shape not in allowed:
            raise self._refusal(
                f"the sample indices have shape {self._indices.shape}, "
                f"expected {' or '.join(map(str, allowed))} for {len(self._ids)} ids"
            )

    def _below(self, values: Array, limit: int, what: str) -> Array:
        if values.size and (values.min() < 0 or values.max() >= limit):
            at = np.argmax((values < 0) | (values >= limit))
            raise self._refusal(
                f"{what} {values[at]} at position {at} is out of range, expected 0 to {limit - 1}"
            )
        return values

    def _refusal(self, cause: str) -> SchemaError:
        return SchemaError(f"{self._where}: {cause}")


def stable_order(values: Array) -> Array:
    """A stable argsort of integers from 0 up. Sorting them with their positions is much faster."""
    bits = len(values).bit_length()
    if int(values.max(initial=0)).bit_length() + bits > 63:
        return np.argsort(values, kind="stable")
    return np.sort(values << bits | np.arange(len(values))) & ((1 << bits) - 1)


def occurrence_numbers(values: Array) -> Array:
    """For each element, how many equal ones come before it."""
    order = stable_order(values)
    ranked = values[order]
    numbers = np.empty(len(values), np.int64)
    numbers[order] = np.arange(len(values)) - np.searchsorted(ranked, ranked)
    return numbers
