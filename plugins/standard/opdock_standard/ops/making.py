"""Ops that make a tensor from a few numbers, or measure one."""

import math
from fractions import Fraction

import numpy as np

from opdock import Array
from opdock.extend.testing import numbers
from opdock.testing import EXACT, FINITE, IDENTICAL, WIDE, Draw, Sample, Ulps, unary
from opdock_standard.arithmetic import limits_of
from opdock_standard.family import Family
from opdock_standard.indexing import limit_size

family = Family("Making and measuring")


def any_tensor(draw: Draw) -> Sample:
    """One tensor of rank 0 to 6."""
    return {"input": draw.array("input", draw.shape(), WIDE)}


family.add("Identity", lambda input: input, unary(), IDENTICAL)
family.add("Rank", lambda input: input.ndim, any_tensor, EXACT)
family.add("Shape", lambda input: np.array(input.shape, np.int64), any_tensor, EXACT)
family.add("Size", lambda input: input.size, any_tensor, EXACT)
family.add("OnesLike", lambda x: np.ones_like(x), unary(), IDENTICAL)


@family.spec("ZerosLike", samples=unary(), compare=IDENTICAL)
def zeros_like(x: Array, *, T: str) -> Array:
    return np.full_like(x, b"" if T == "string" else 0)


def tensor_lists(draw: Draw) -> Sample:
    """One to four tensors, each of a rank from 0 to 6."""
    return {"input": [draw.array("input", draw.shape(), WIDE) for _ in range(draw.integer(1, 4))]}


@family.spec("ShapeN", samples=tensor_lists, compare=EXACT, effort=0.3)
def shapes(input: list[Array]) -> list[Array]:
    return [np.array(tensor.shape, np.int64) for tensor in input]


def two_shapes(draw: Draw) -> Sample:
    """Two shapes of rank 0 to 6 that broadcast together, some with a size at the dtype's limit."""
    first, second = draw.broadcast_shapes(2, max_rank=6)
    if first and second[-1:] in ([], [1]):
        first[-1] = draw.or_limit("s0", first[-1])
    return {"s0": first, "s1": second}


@family.spec("BroadcastArgs", samples=two_shapes, compare=EXACT)
def broadcast_args(s0: Array, s1: Array) -> Array:
    if s0.ndim != 1 or s1.ndim != 1:
        raise ValueError("the shapes must be vectors")
    rank = max(s0.size, s1.size)
    s0, s1 = (np.pad(shape, (rank - shape.size, 0), constant_values=1) for shape in (s0, s1))
    if ((s0 != s1) & (s0 != 1) & (s1 != 1)).any():
        raise ValueError("the shapes do not broadcast")
    return np.where(s0 == 1, s1, s0)


def fills(draw: Draw) -> Sample:
    """A shape of rank 0 to 6, and one value."""
    shape = draw.shape()
    limit_size(draw, shape, most=10**6)
    return {"dims": shape, "value": draw.array("value", [], WIDE)}


@family.spec("Fill", samples=fills, compare=IDENTICAL)
def fill(dims: Array, value: Array) -> Array:
    if dims.ndim != 1 or value.ndim != 0:
        raise ValueError("dims must be a vector, and value a scalar")
    return np.broadcast_to(value, tuple(dims)).copy()


def intervals(draw: Draw) -> Sample:
    """Two finite ends in either order, and at least one point."""
    start, stop = (draw.array(name, [], FINITE) for name in ("start", "stop"))
    return {"start": start, "stop": stop, "num": draw.size(1)}


@family.spec(
    "LinSpace",
    samples=intervals,
    compare=Ulps(3, scale=lambda start, stop: np.abs(start) + np.abs(stop)),
)
def lin_space(start: Array, stop: Array, num: Array) -> Array:
    return np.linspace(start.item(), stop.item(), num.item())


def ranges(draw: Draw) -> Sample:
    """Ranges that rise or fall, with a limit on or between two steps, and at an integer's ends."""
    direction = draw.choice([1, -1])
    if numbers.is_integer(draw.dtype):
        count, step = draw.size(), draw.choice([1, 2, 7, 1000])
        span = max(count * step - draw.integer(0, step - 1), 0)
        lowest, highest = limits_of(draw.dtype)
        start = min(max(draw.array("start", [], WIDE).item(), lowest + span), highest - span)
        return {"start": start, "limit": start + direction * span, "delta": direction * step}
    # The dtype must tell a limit between two steps from both of them.
    count = draw.size(largest=min(int(0.1 / numbers.epsilon(draw.dtype)), 10**6))
    delta = draw.choice([1.0, 0.25, 0.1, 1.7])
    steps = max(count - (0.5 if delta in (0.1, 1.7) or draw.boolean() else 0), 0)
    first = draw.integer(-4, 4) * delta
    return {"start": first, "limit": first + direction * steps * delta, "delta": direction * delta}


@family.spec(
    "Range",
    samples=ranges,
    compare=Ulps(2, scale=lambda start: 2 * start),
    unspecified="The length where only rounding separates the limit from a step. None is drawn.",
)
def range_(start: Array, limit: Array, delta: Array) -> Array:
    count = math.ceil((Fraction(limit.item()) - Fraction(start.item())) / Fraction(delta.item()))
    return np.asarray(start.item() + np.arange(count) * delta.item())
