"""Reductions over the rows that share a segment id."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from opdock import Array
from opdock.extend.testing import numbers
from opdock.testing import Accumulates, Comparison, Draw, Sample, Samples, masking_overflow
from opdock_standard import accumulation
from opdock_standard.accumulation import Reduce, as_factors, like_a_product
from opdock_standard.arithmetic import PARTIAL_PRODUCTS, limits_of, masked
from opdock_standard.family import OVERFLOW, Family
from opdock_standard.indexing import limit_size

family = Family("Segments")

INDICES = ("segment_ids", "num_segments", "indices")


def by_segment(ids: Array, count: Array | None = None, empty: Any = None) -> Reduce:
    """Rows with a negative id are dropped. By default, the highest id is the last segment's."""
    segments = int(ids.max(initial=-1)) + 1 if count is None else int(count.item())
    order = np.argsort(ids, axis=None, kind="stable")
    order = order[ids.ravel()[order] >= 0]
    present, starts = np.unique(ids.ravel()[order], return_index=True)

    def reduce(function: np.ufunc, data: Array) -> Array:
        if data.shape[: ids.ndim] != ids.shape:
            raise ValueError("the shape of segment_ids must be a prefix of that of data")
        row = data.shape[ids.ndim :]
        result = np.full(
            (segments, *row), function.identity if empty is None else empty, data.dtype
        )
        result[present] = function.reduceat(data.reshape(ids.size, *row)[order], starts)
        return result

    return reduce


def _sorted_ids(draw: Draw, count: int) -> Array:
    bound = draw.choice([3, 1, count // 2 + 1, count + 3])
    return np.sort(draw.indices("segment_ids", [count], bound))


def sorted_segments(draw: Draw) -> Sample:
    """Data of rank 1 to 6 and sorted ids, with long, short and empty segments."""
    shape = draw.shape(min_rank=1)
    return {"data": draw.array("data", shape), "segment_ids": _sorted_ids(draw, shape[0])}


def unsorted_segments(draw: Draw) -> Sample:
    """Data of rank 0 to 6, and ids for its leading axes: in any order, and some negative."""
    count, shape = draw.size(), draw.shape()
    ids = draw.indices("segment_ids", shape[: draw.integer(0, len(shape))], max(count, 1))
    if count == 0:
        ids = np.asarray(-1 - ids)
    elif draw.at_limits(0.3):
        ids = draw.with_strays(ids, count, above=False)
    limit_size(draw, [count, *shape[ids.ndim :]], most=10**6)
    return {"data": draw.array("data", shape), "segment_ids": ids, "num_segments": count}


def sparse_segments(draw: Draw) -> Sample:
    """Data of rank 1 to 5, indices of its rows that may repeat, and their sorted ids."""
    shape, count = [draw.size(1), *draw.shape(max_rank=4)], draw.size()
    shape[0] += count // 16  # The rounding errors of adding one row again and again do not cancel.
    limit_size(draw, [count, *shape[1:]], most=10**6)
    return {
        "data": draw.array("data", shape),
        "indices": draw.indices("indices", [count], shape[0]),
        "segment_ids": _sorted_ids(draw, count),
    }


def of_factors(generator: Samples) -> Samples:
    def samples(draw: Draw) -> Sample:
        sample = generator(draw)
        _, counts = np.unique(sample["segment_ids"], return_counts=True)
        return {**sample, "data": as_factors(sample["data"], counts.max(initial=0), draw.rng)}

    samples.__doc__ = f"{generator.__doc__} The product of each segment fits the dtype."
    return samples


def add_sum(op: str, reference: Callable[..., Array], samples: Samples) -> None:
    reference = masking_overflow(reference, *INDICES)
    family.add(op, reference, samples, Accumulates(), unspecified=OVERFLOW)


# Sorted ids.


def segment_sum(data: Array, segment_ids: Array) -> Array:
    return by_segment(segment_ids)(np.add, data)


add_sum("SegmentSum", segment_sum, sorted_segments)


@family.spec(
    "SegmentMean",
    samples=sorted_segments,
    compare=Accumulates(terms=segment_sum),
    unspecified="The mean of integers whose sum overflows their dtype.",
)
def segment_mean(data: Array, segment_ids: Array, *, T: str) -> Array:
    result = accumulation.mean(by_segment(segment_ids), data, sum_dtype=T)
    result[np.bincount(segment_ids) == 0] = 0
    return result


@family.spec(
    "SegmentProd",
    samples=of_factors(sorted_segments),
    compare=like_a_product(segment_sum),
    unspecified=PARTIAL_PRODUCTS,
)
def segment_prod(data: Array, segment_ids: Array, *, T: str) -> Array:
    return accumulation.product(by_segment(segment_ids), data, T)


def _may_skip_nan(neutral: float) -> Comparison:
    """The CPU's kernels propagate a NaN, a GPU's skip it, and no document says which is right."""

    def skips_nan(got: Array, expected: Any) -> Array | bool:
        """A NaN in a segment may also be skipped."""
        if not numbers.is_inexact(got.dtype):
            return False
        others = expected.arguments.mapped(lambda a: np.where(np.isnan(a), neutral, a))
        skipping, wide = expected.evaluate(others), numbers.widen(got)
        # With nothing else in the segment, what is left may be the last finite number.
        is_start = (skipping == neutral) & (wide == np.sign(neutral) * limits_of(expected.dtype)[1])
        return np.asarray(np.isnan(expected.values) & ((wide == skipping) | is_start))

    return Comparison(also_right=skips_nan)


LARGEST, SMALLEST = _may_skip_nan(-np.inf), _may_skip_nan(np.inf)


@family.spec("SegmentMax", samples=sorted_segments, compare=LARGEST)
def segment_max(data: Array, segment_ids: Array) -> Array:
    return by_segment(segment_ids, empty=0)(np.maximum, data)


@family.spec("SegmentMin", samples=sorted_segments, compare=SMALLEST)
def segment_min(data: Array, segment_ids: Array) -> Array:
    return by_segment(segment_ids, empty=0)(np.minimum, data)


# Unsorted ids.


def unsorted_sum(data: Array, segment_ids: Array, num_segments: Array) -> Array:
    return by_segment(segment_ids, num_segments)(np.add, data)


add_sum("UnsortedSegmentSum", unsorted_sum, unsorted_segments)


@family.spec(
    "UnsortedSegmentProd",
    samples=of_factors(unsorted_segments),
    compare=like_a_product(unsorted_sum),
    unspecified=PARTIAL_PRODUCTS,
)
def unsorted_prod(data: Array, segment_ids: Array, num_segments: Array, *, T: str) -> Array:
    return accumulation.product(by_segment(segment_ids, num_segments), data, T)


@family.spec("UnsortedSegmentMax", samples=unsorted_segments, compare=LARGEST)
def unsorted_max(data: Array, segment_ids: Array, num_segments: Array, *, T: str) -> Array:
    return by_segment(segment_ids, num_segments, empty=limits_of(T)[0])(np.maximum, data)


@family.spec("UnsortedSegmentMin", samples=unsorted_segments, compare=SMALLEST)
def unsorted_min(data: Array, segment_ids: Array, num_segments: Array, *, T: str) -> Array:
    return by_segment(segment_ids, num_segments, empty=limits_of(T)[1])(np.minimum, data)


# Chosen rows.


def sparse_sum(data: Array, indices: Array, segment_ids: Array) -> Array:
    return segment_sum(data[indices], segment_ids)


add_sum("SparseSegmentSum", sparse_sum, sparse_segments)


@family.spec("SparseSegmentMean", samples=sparse_segments, compare=Accumulates(terms=sparse_sum))
def sparse_mean(data: Array, indices: Array, segment_ids: Array) -> Array:
    counts = np.maximum(sparse_sum(np.ones_like(data), indices, segment_ids), 1)
    return np.asarray(sparse_sum(data, indices, segment_ids) / counts)


@family.spec(
    "SparseSegmentSqrtN", samples=sparse_segments, compare=Accumulates(3, terms=sparse_sum)
)
def sparse_sqrt_n(data: Array, indices: Array, segment_ids: Array) -> Array:
    counts = np.maximum(sparse_sum(np.ones_like(data), indices, segment_ids), 1)
    return np.asarray(sparse_sum(data, indices, segment_ids) / np.sqrt(counts))


# Counting.


def draw_bins(draw: Draw, name: str, shape: list[int], size: int) -> Array:
    """Numbers of bins, of which some lie just past the last one, or far past it."""
    chosen = draw.indices(name, shape, size + 2)
    strays = draw.with_strays(chosen, size)
    return np.where(strays < 0, chosen, strays) if draw.boolean() else chosen


def bins(draw: Draw) -> Sample:
    """A vector or a matrix of bins, some past the last one: counted, weighted or only marked."""
    size, shape = draw.size(), draw.shape(1, 2)
    limit_size(draw, [*shape[:-1], size], most=10**6)
    mode = draw.choice(["weighted", "counted", "marked"])
    if mode == "weighted" and len(shape) == 1:
        draw.optional("the kernel does not take weights for a vector")  # No GPU kernel does.
    return {
        "input": draw_bins(draw, "input", shape, size),
        "size": size,
        "weights": draw.array("weights", shape if mode == "weighted" else [0]),
        "binary_output": mode == "marked",
    }


@family.spec("DenseBincount", samples=bins, compare=Accumulates(), unspecified=OVERFLOW)
def dense_bincount(input: Array, size: Array, weights: Array, *, binary_output: bool) -> Array:
    rows, width = math.prod(input.shape[:-1]), size.item()
    first_bins = np.arange(rows).reshape(*input.shape[:-1], 1) * width
    reduce = by_segment(np.where(input < width, first_bins + input, -1), np.array(rows * width))
    terms = weights if weights.size else np.ones(input.shape, weights.dtype)
    sums = reduce(np.add, terms)
    if terms.dtype.kind == "i":
        sums = masked(sums, np.abs(reduce(np.add, terms * 1.0)) >= np.iinfo(terms.dtype).max)
    return (np.sign(sums) if binary_output else sums).reshape(*input.shape[:-1], width)
