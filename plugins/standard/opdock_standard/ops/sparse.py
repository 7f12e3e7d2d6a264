"""Sparse tensors, the gradients of sparse segments, and histograms."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from opdock import Array
from opdock.extend.testing import numbers
from opdock.testing import EXACT, IDENTICAL, WIDE, Accumulates, Draw, Sample, masking_overflow
from opdock_standard.arithmetic import masked, without_nan
from opdock_standard.family import OVERFLOW, Family
from opdock_standard.indexing import draw_coordinates, expect_shape, limit_size
from opdock_standard.ops.segments import dense_bincount, draw_bins, sparse_segments, unsorted_sum

family = Family("Sparse and ragged", effort=0.5)


def _entries(draw: Draw, name: str, shape: Sequence[int]) -> Array:
    """Distinct coordinates in any order: a few, half of all, or all."""
    cells = math.prod(shape)
    count = draw.choice([min(draw.size(), cells), cells // 2, cells])
    limit_size(draw, [8, count])
    if cells:
        return draw_coordinates(draw, name, [count], shape, unique=True)
    return np.zeros([0, len(shape)], int)


def _row_major_order(indices: Array) -> Array:
    return np.asarray(np.lexsort(indices.T[::-1]))


def sparse_products(draw: Draw) -> Sample:
    """A matrix from empty to full with its entries in any order, and a dense one."""
    rows, inner, columns = draw.size(), draw.size(), draw.size()
    flips = {name: draw.attribute(name, [False, True]) for name in ("adjoint_a", "adjoint_b")}
    a_shape = [inner, rows] if flips["adjoint_a"] else [rows, inner]
    indices = _entries(draw, "a_indices", a_shape)
    limit_size(draw, [max(rows, len(indices)), columns])
    b = draw.array("b", [columns, inner] if flips["adjoint_b"] else [inner, columns])
    values = draw.array("a_values", [len(indices)])
    return {"a_indices": indices, "a_values": values, "a_shape": a_shape, "b": b, **flips}


def sparse_dense_matmul(
    a_indices: Array, a_values: Array, a_shape: Array, b: Array, *, adjoint_a: bool, adjoint_b: bool
) -> Array:
    rows, columns = a_indices.T[::-1] if adjoint_a else a_indices.T
    values, dense = a_values.conj() if adjoint_a else a_values, b.conj().T if adjoint_b else b
    return unsorted_sum(values[:, None] * dense[columns], rows, a_shape[int(adjoint_a)])


family.add(
    "SparseTensorDenseMatMul",
    masking_overflow(sparse_dense_matmul, "a_indices", "a_shape"),
    sparse_products,
    Accumulates(),
    unspecified=OVERFLOW,
)


def unordered_tensors(draw: Draw) -> Sample:
    """Sparse tensors of rank 1 to 5, from empty to full, with their entries in any order."""
    shape = draw.shape(1, 5)
    indices = _entries(draw, "input_indices", shape)
    values = draw.array("input_values", [len(indices)], WIDE)
    return {"input_indices": indices, "input_values": values, "input_shape": shape}


@family.spec("SparseReorder", samples=unordered_tensors, compare=IDENTICAL)
def sparse_reorder(input_indices: Array, input_values: Array) -> tuple[Array, Array]:
    expect_shape("input_values", input_values, input_indices.shape[:1])
    order = _row_major_order(input_indices)
    return input_indices[order], input_values[order]


def tensors_with_gaps(draw: Draw) -> Sample:
    """Sparse tensors of rank 1 to 4 whose rows are in order or interleaved, and some empty."""
    shape = draw.shape(1, 4)
    indices = _entries(draw, "indices", shape)
    if draw.boolean(0.7):
        indices = indices[draw.rng.random(shape[0])[indices[:, 0]] < 0.6]
    ordered = indices[_row_major_order(indices)]
    if draw.boolean():  # Each row's own entries stay in order.
        ordered[np.argsort(indices[:, 0], kind="stable")] = ordered.copy()
    values, default = draw.array("values", [len(indices)], WIDE), draw.array("default_value", [])
    return {"indices": ordered, "values": values, "dense_shape": shape, "default_value": default}


@family.spec("SparseFillEmptyRows", samples=tensors_with_gaps, compare=IDENTICAL)
def fill_empty_rows(
    indices: Array, values: Array, dense_shape: Array, default_value: Array
) -> tuple[Array, ...]:
    expect_shape("indices", indices, (*values.shape, *dense_shape.shape))
    is_empty = np.bincount(indices[:, 0], minlength=dense_shape[0]) == 0
    added = np.pad(np.flatnonzero(is_empty)[:, None], [(0, 0), (0, len(dense_shape) - 1)])
    all_indices = np.concatenate([indices, added])
    all_values = np.concatenate([values, np.repeat(default_value, len(added))])
    order = _row_major_order(all_indices)
    return all_indices[order], all_values[order], is_empty, np.argsort(order)[: len(indices)]


def reshapings(draw: Draw) -> Sample:
    """Shapes of rank 1 to 5 with the same factors, up to 2^55 cells, and perhaps a size of -1."""
    factors, count = draw.shape(1, 4), draw.size()
    limit_size(draw, factors)
    factors += [2**35 - 1] if draw.at_limits(0.2) else []
    old, new = [1] * draw.rank(1, 5), [1] * draw.rank(1, 5)
    for shape in (old, new):
        for factor in factors:
            shape[draw.integer(0, len(shape) - 1)] *= factor
    indices = draw.rng.integers(np.maximum(old, 1), size=[count if all(old) else 0, len(old)])
    if all(new) and draw.boolean():
        new[draw.axis(len(new))] = -1
    return {"input_indices": indices, "input_shape": old, "new_shape": new}


@family.spec("SparseReshape", samples=reshapings, compare=EXACT)
def sparse_reshape(input_indices: Array, input_shape: Array, new_shape: Array) -> tuple[Array, ...]:
    missing = input_shape.prod() // max(-new_shape.prod(), 1)
    shape = np.where(new_shape == -1, missing, new_shape)
    flat = np.ravel_multi_index(tuple(input_indices.T), np.maximum(input_shape, 1))
    return np.stack(np.unravel_index(flat, np.maximum(shape, 1)), axis=-1), shape


# Segments of chosen rows.


def counted_segments(draw: Draw) -> Sample:
    """Data of rank 1 to 5, indices of its rows, their sorted ids, and empty segments at the end."""
    sample = sparse_segments(draw)
    count = int(sample["segment_ids"].max(initial=-1)) + 1 + draw.choice([0, 0, 1, 5])
    return {**sample, "num_segments": count}


def counted_sum(data: Array, indices: Array, segment_ids: Array, num_segments: Array) -> Array:
    return unsorted_sum(data[indices], segment_ids, num_segments)


family.add(
    "SparseSegmentSumWithNumSegments",
    masking_overflow(counted_sum, "indices", "segment_ids", "num_segments"),
    counted_segments,
    Accumulates(),
    unspecified=OVERFLOW,
)


def segment_gradients(draw: Draw) -> Sample:
    """Gradients of rank 1 to 5, and sorted ids for rows that repeat or are never chosen."""
    rows, segments, count, inner = draw.size(1), draw.size(1), draw.size(), draw.shape(max_rank=4)
    segments += count // 16  # The rounding errors of adding one row again and again do not cancel.
    limit_size(draw, [max(rows, count), *inner])
    return {
        "grad": draw.array("grad", [segments, *inner]),
        "indices": draw.indices("indices", [count], rows),
        "segment_ids": np.sort(draw.indices("segment_ids", [count], segments)),
        "output_dim0": rows,
    }


def _spread_back(power: float) -> Callable[..., Array]:
    """Each row gets its segments' gradients, divided by this power of their lengths."""

    def reference(grad: Array, indices: Array, segment_ids: Array, output_dim0: Array) -> Array:
        lengths = np.bincount(segment_ids)[segment_ids]
        return unsorted_sum((grad[segment_ids].T / lengths**power).T, indices, output_dim0)

    return reference


for _name, _power in {"Sum": 0, "Mean": 1, "SqrtN": 0.5}.items():
    _bound = Accumulates(3, terms=_spread_back(0))
    family.add(f"SparseSegment{_name}Grad", _spread_back(_power), segment_gradients, _bound)


# Counting.


def counted_bins(draw: Draw) -> Sample:
    """Bins of rank 0 to 4, some past the last one, counted or weighted."""
    size, shape, is_weighted = draw.size(), draw.shape(max_rank=4), draw.boolean()
    if is_weighted:
        draw.optional("the kernel does not take weights")  # No GPU kernel does.
    return {
        "arr": draw_bins(draw, "arr", shape, size),
        "size": size,
        "weights": draw.array("weights", shape if is_weighted else [0]),
    }


@family.spec("Bincount", samples=counted_bins, compare=Accumulates(), unspecified=OVERFLOW)
def bincount(arr: Array, size: Array, weights: Array) -> Array:
    return dense_bincount(arr.ravel(), size, weights.ravel(), binary_output=False)


def histograms(draw: Draw) -> Sample:
    """Values inside, outside and on the edges of the bins, whose width may be any fraction."""
    values = without_nan(draw.array("values", draw.shape(max_rank=4), WIDE))
    nbins, low = draw.size(1, 1025), draw.choice([0, 1, -2, -100])
    high = low + draw.choice([4, 1, 3, 7, 120, min(nbins, 100)])
    return {"values": values, "value_range": [low, high], "nbins": nbins}


@family.spec(
    "HistogramFixedWidth",
    samples=histograms,
    compare=EXACT,
    unspecified="The bins on both sides of a value that rounding may put into either.",
)
def histogram(values: Array, value_range: Array, nbins: Array, *, T: str) -> Array:
    (low, high), count = value_range.astype(float), nbins.item()
    width, inside = (high - low) / count, np.clip(values.ravel().astype(float), low, high)
    places = (inside - low) * count / (high - low)
    counts = np.bincount(np.minimum(places.astype(int), count - 1), minlength=count)
    edges = np.rint(places).astype(int)
    epsilon = numbers.epsilon(T if numbers.is_inexact(T) else "float64")
    error = 2 * epsilon * max(-low, high - low, high)
    is_exact = (inside == low + edges * width) & (width * 8 % 1 == 0) & (error < 1 / 8)
    is_near_an_edge = np.abs(places - edges) * width <= error
    is_open = is_near_an_edge & ~is_exact & (low < inside) & (inside < high)
    reach = np.ones(2 * math.ceil(error / width))
    doubts = np.convolve(np.bincount(edges[is_open], minlength=count + 1), reach)
    return masked(counts, doubts[len(reach) // 2 :][:count] > 0)
