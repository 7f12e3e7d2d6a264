"""Sorting and searching."""

import math
from typing import Any

import numpy as np

from opdock import Array
from opdock.extend.testing import numbers
from opdock.testing import ANY, EXACT, TIES, WIDE, Draw, Sample, assert_close, unary
from opdock_standard.arithmetic import limits_of, masked, without_nan
from opdock_standard.family import Family

family = Family("Sorting and searching")

NO_NAN = "Where NaN belongs in the order. None is drawn."


def orderable(draw: Draw, name: str, shape: list[int]) -> Array:
    return without_nan(draw.array(name, shape, draw.choice([WIDE, TIES])))


def top_k_calls(draw: Draw) -> Sample:
    """Rows of rank 1 to 5, often with ties, and any k from 0 to their length."""
    shape = [*draw.shape(max_rank=4), draw.size(largest=limits_of(draw.types["index_type"])[1])]
    k = draw.integer(0, min(shape[-1], limits_of(draw.types["Tk"])[1]))
    sample = {"input": orderable(draw, "input", shape), "k": k, "sorted": not draw.boolean()}
    if draw.values == "ordinary" and numbers.is_inexact(draw.dtype):
        # Gradients are measured at these, which takes distinct values in the reference's order.
        if shape[-1] * numbers.epsilon(draw.dtype) > 3:
            draw.reject("the dtype has too few values for a row without ties")
        ranks = draw.rng.random(shape).argsort(axis=-1)
        sample |= {"input": (ranks - shape[-1] // 3) / 4, "sorted": True}
    return sample


def same_top_k(got: Any, expected: Any, *, sorted: bool) -> None:
    """Exactly equal, with the lower index first in a tie. Unless `sorted`, in any order."""

    def in_order(result: Any, array: Array) -> Array:
        return array if sorted else np.take_along_axis(array, result.indices.argsort(-1), -1)

    for name in ("values", "indices"):
        actual, wanted = (in_order(each, getattr(each, name)) for each in (got, expected))
        assert_close(name, actual, wanted)


@family.spec("TopKV2", samples=top_k_calls, compare=same_top_k, unspecified=NO_NAN)
def top_k(input: Array, k: Array) -> tuple[Array, Array]:
    if input.ndim == 0 or input.shape[-1] < k.item():
        raise ValueError("the last axis must have at least k elements")
    # Sorting the reversed rows keeps ties in order, and needs no negation of unsigned values.
    ascending = np.argsort(input[..., ::-1], axis=-1, kind="stable")
    indices = (input.shape[-1] - 1 - ascending[..., ::-1])[..., : k.item()]
    return np.take_along_axis(input, indices, -1), indices


def rows_and_positions(draw: Draw) -> Sample:
    """Rows of rank 1 to 5, often with ties, and any position in them."""
    shape = [*draw.shape(max_rank=4), draw.size(1)]
    rows = orderable(draw, "input", shape)
    can_differ = numbers.is_inexact(draw.dtype) and shape[-1] * numbers.epsilon(draw.dtype) < 3
    if draw.values == "ordinary" and can_differ:
        # Gradients are measured at these. The middle of three equal values has no slope.
        rows = (draw.rng.random(shape).argsort(axis=-1) - shape[-1] // 3) / 4
    return {"input": rows, "n": draw.integer(0, shape[-1] - 1)}


@family.spec("NthElement", samples=rows_and_positions, compare=EXACT, unspecified=NO_NAN)
def nth_element(input: Array, n: Array, *, reverse: bool) -> Array:
    if input.ndim == 0 or n.ndim or input.shape[-1] <= n:
        raise ValueError("n must be a position in the last axis")
    return np.sort(input)[..., -1 - n if reverse else n]


def predictions_and_targets(draw: Draw) -> Sample:
    """A matrix of predictions, often with ties, a class for each row, and k of any size."""
    batch, classes = draw.size(), draw.size(1)
    domain = ANY if draw.values == "special" else draw.choice([WIDE, TIES])
    return {
        "predictions": draw.array("predictions", [batch, classes], domain),
        "targets": draw.indices("targets", [batch], classes),
        "k": draw.or_limit("k", draw.integer(0, classes + 1)),
    }


@family.spec(
    "InTopKV2",
    samples=predictions_and_targets,
    compare=EXACT,
    unspecified="Rows in which another class than the target has NaN or an infinity.",
)
def in_top_k(predictions: Array, targets: Array, k: Array) -> Array:
    if predictions.ndim != 2 or targets.shape != predictions.shape[:1]:
        raise ValueError("each row of predictions must have one target")
    own = predictions[np.arange(len(targets)), targets]
    is_inside = (predictions > own[:, np.newaxis]).sum(axis=1) < k.item()
    is_finite = np.isfinite(own)
    return masked(is_inside & is_finite, is_finite & ~np.isfinite(predictions).all(axis=1))


def vectors(draw: Draw) -> Sample:
    """A vector with few or with many distinct values."""
    return {"x": orderable(draw, "x", [draw.size()])}


EQUAL_NAN = "Whether NaN equals NaN. None is drawn."


@family.spec("UniqueWithCounts", samples=vectors, compare=EXACT, unspecified=EQUAL_NAN)
def unique_with_counts(x: Array) -> tuple[Array, Array, Array]:
    if x.ndim != 1:
        raise ValueError("x must be a vector")
    _, first, inverse, counts = np.unique(x, True, True, True)
    by_appearance = np.argsort(first)
    return x[first[by_appearance]], np.argsort(by_appearance)[inverse], counts[by_appearance]


family.add("Unique", lambda x: unique_with_counts(x)[:2], vectors, EXACT, unspecified=EQUAL_NAN)


def repeated_slices(draw: Draw) -> Sample:
    """A tensor of rank 1 to 4 whose slices along any axis repeat, or a vector with no axis."""
    # Slices are small, since XLA compiles a comparison for each of their elements.
    shape = [draw.size(largest=4) for _ in range(draw.rank(1, 4))]
    axis = draw.axis(len(shape))
    shape[axis] = length = draw.size()
    x = orderable(draw, "x", shape)
    x = x.take(draw.rng.integers(length or 1, size=length), axis) if draw.boolean(0.8) else x
    return {"x": x, "axis": [] if len(shape) == 1 and draw.boolean() else [axis]}


@family.spec("UniqueV2", samples=repeated_slices, compare=EXACT, unspecified=EQUAL_NAN)
def unique_slices(x: Array, axis: Array) -> tuple[Array, Array]:
    along = axis.item() if axis.size else 0
    slices = np.moveaxis(x, along, 0)
    rows = slices.reshape(len(slices), math.prod(slices.shape[1:])).tolist()
    seen: dict[tuple[Any, ...], int] = {}
    indices = np.array([seen.setdefault(tuple(row), len(seen)) for row in rows], int)
    return x.take(np.unique(indices, return_index=True)[1], along), indices


def two_lists(draw: Draw) -> Sample:
    """Two vectors with repeated values, of which some are in both."""
    x, y = (orderable(draw, name, [draw.size()]) for name in "xy")
    if x.size:
        y = np.where(draw.rng.random(y.size) < 0.3, x[draw.rng.integers(x.size, size=y.size)], y)
    return {"x": x, "y": y}


@family.spec("ListDiff", samples=two_lists, compare=EXACT, unspecified=EQUAL_NAN)
def list_diff(x: Array, y: Array) -> tuple[Array, Array]:
    if x.ndim != 1 or y.ndim != 1:
        raise ValueError("x and y must be vectors")
    removed = set(y.tolist())
    kept = np.flatnonzero([value not in removed for value in x.tolist()])
    return x[kept], kept


def permutations(draw: Draw) -> Sample:
    """A permutation of any length."""
    size = draw.size()
    return {"x": draw.indices("x", [size], size, unique=True)}


family.add("InvertPermutation", lambda x: np.argsort(x), permutations, EXACT)


def searches(draw: Draw) -> Sample:
    """A matrix of sorted rows and one of values to look for, many of which are in their row."""
    batch, length, count = draw.size(), draw.size(), draw.size()
    rows = orderable(draw, "sorted_inputs", [batch, length])
    rows = np.sort(numbers.widen(rows), axis=1).astype(rows.dtype)
    return {"sorted_inputs": rows, "values": orderable(draw, "values", [batch, count])}


def bound(op: str, precedes: np.ufunc) -> None:
    @family.spec(op, samples=searches, compare=EXACT, unspecified=NO_NAN)
    def reference(sorted_inputs: Array, values: Array) -> Array:
        if sorted_inputs.ndim != 2 or values.ndim != 2 or len(values) != len(sorted_inputs):
            raise ValueError("the inputs must be matrices with as many rows")
        pairs = precedes(sorted_inputs[:, np.newaxis, :], values[:, :, np.newaxis])
        return np.asarray(np.count_nonzero(pairs, axis=2))


bound("LowerBound", np.less)
bound("UpperBound", np.less_equal)


def buckets(draw: Draw) -> Sample:
    """A tensor of rank 0 to 6, and up to 100 boundaries, which may repeat or equal its values."""
    boundaries = np.round(draw.rng.normal(0, 6, draw.choice([1, 0, 3, 8, 100]))) / 2
    return {**unary(draw.choice([TIES, WIDE]))(draw), "boundaries": np.sort(boundaries).tolist()}


@family.spec("Bucketize", samples=buckets, compare=EXACT, unspecified="The bucket of NaN.")
def bucketize(input: Array, *, boundaries: tuple[float, ...]) -> Array:
    return masked(np.searchsorted(boundaries, input, side="right"), np.isnan(input))


def with_zeros(draw: Draw) -> Sample:
    """A tensor of rank 0 to 6, of which none, half or nearly all elements are set to zero."""
    values = draw.array("input", draw.shape(), draw.choice([TIES, WIDE]))
    is_cleared = draw.rng.random(values.shape) < draw.choice([0.5, 0, 0.98])
    return {"input": np.where(is_cleared, np.zeros_like(values), values)}


family.add("Where", lambda input: np.argwhere(input), with_zeros, EXACT)
