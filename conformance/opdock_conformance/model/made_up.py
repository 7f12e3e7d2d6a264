"""Inputs for a model that came with no data."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from opdock import Array
from opdock.extend import Port
from opdock.extend.models import FrozenGraph, producer
from opdock.extend.testing import numbers
from opdock_conformance.errors import UsageError
from opdock_conformance.model.truth import Call, Truth, cause_of

MAX_ELEMENTS = 2**28
_Draw = Callable[[np.random.Generator, tuple[int, ...]], Array]
_KINDS: dict[str, _Draw] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "round": lambda rng, shape: rng.choice([0, 1, -1, 0.5, -0.5, 2, 2.5, -3], shape),
    "unit": lambda rng, shape: rng.uniform(0.01, 1, shape),
    "zeros": lambda rng, shape: np.zeros(shape),
    "large": lambda rng, shape: rng.normal(0, 100, shape),
    "small": lambda rng, shape: rng.normal(0, 0.01, shape),
    "pixels": lambda rng, shape: rng.integers(0, 256, shape),
}
_OPEN_BATCHES = (2, 3)
_OPEN_SIZES = (32, 128, 1)
_WORDS = (b"a", b"the", b"Two words", b"12", b"")
_INDEXES = {"Gather": 1, "GatherV2": 1, "GatherNd": 1, "OneHot": 0}
"""Which input holds the indices."""


class _Guess(NamedTuple):
    """What a model may need of its inputs. The first that TensorFlow takes is used."""

    open_size: int
    integers: tuple[int, int] | None
    """The lowest, and the highest plus one, in place of each input's own range."""


def add_made_up_calls(truth: Truth, ports: Sequence[Port], seed: int, is_quantized: bool) -> None:
    """A quantized file holds only the range that it was calibrated for, so it gets no scales."""
    graph = truth.graph
    for port in ports:
        if port.shape is None:
            raise UsageError(f"the input {port.name} has no known rank; give --data or --input")
    ranges, words = _index_ranges(graph), _words(graph)

    def draw(kind: str, turn: int, guess: _Guess) -> Call:
        rng, arrays = np.random.default_rng([seed, turn]), []
        for port in ports:
            shape = _shape(port, _OPEN_BATCHES[turn % 2], guess.open_size)
            integers = guess.integers or ranges.get(producer(port.tensor))
            arrays.append(_drawn(rng, port, shape, kind, integers, words))
        return arrays

    truth.needs_finite = True
    kinds = ["unit"] * 8 if is_quantized else list(_KINDS)
    errors = []
    has_open = any(None in (port.shape or ())[1:] for port in ports)
    has_integers = any(numbers.is_integer(port.dtype) for port in ports)
    narrower = [(0, 10), (1, 4), (0, 2), (1, 2), (0, 1)] if has_integers else []
    sizes = _OPEN_SIZES if has_open else _OPEN_SIZES[:1]
    guesses = [_Guess(*pair) for pair in itertools.product(sizes, [None, *narrower])]
    # A result that is not finite says that the inputs lie outside the model's domain.
    for keeps, guess in itertools.product((_are_finite, lambda results: True), guesses):
        for turn, kind in enumerate(kinds):
            try:
                truth.add(draw(kind, turn, guess), keeps)
            except tf.errors.OpError as error:
                errors.append(error)
                if turn == 2 and not truth.feeds:
                    break
        if truth.feeds:
            return
    raise UsageError(
        f"TensorFlow cannot run the model on made-up inputs; give --data, or --input for open "
        f"sizes. `opdock inspect` finds nodes that lack a kernel. It said: {cause_of(errors[0])}"
    )


def _shape(port: Port, batch: int, open_size: int) -> tuple[int, ...]:
    sizes = enumerate(port.shape or ())
    shape = tuple((open_size if axis else batch) if n is None else n for axis, n in sizes)
    if math.prod(shape) > MAX_ELEMENTS:
        raise UsageError(f"the input {port.name} is too large: over {MAX_ELEMENTS} elements")
    return shape


def _drawn(
    rng: np.random.Generator,
    port: Port,
    shape: tuple[int, ...],
    kind: str,
    integers: tuple[int, int] | None,
    words: Sequence[bytes],
) -> Array:
    if port.dtype == "string":
        return np.asarray(np.array(words, object)[rng.integers(len(words), size=shape)], object)
    dtype = numbers.numpy_dtype(port.dtype)
    if port.dtype == "bool":
        return np.asarray(rng.random(shape) < 0.7)
    if numbers.is_integer(port.dtype):
        low, high = integers or ((0, 256) if dtype.kind == "u" else (-20, 21))
        high = min(high, np.iinfo(dtype).max + 1)
        return np.asarray(rng.integers(low, high, shape) * (kind != "zeros" or low > 0), dtype)
    if port.limits:
        return np.asarray(rng.uniform(*port.limits, shape), dtype)
    values = _KINDS[kind](rng, shape)
    if numbers.is_complex(port.dtype):
        values = values + 1j * _KINDS[kind](rng, shape)
    return np.asarray(values).astype(dtype)


def _index_ranges(graph: FrozenGraph) -> dict[str, tuple[int, int]]:
    """Return the range of each node from which indices are computed: that of their table."""
    ranges: dict[str, tuple[int, int]] = {}
    for node in graph.nodes.values():
        if node.op in _INDEXES and (size := _table_size(graph, node)):
            waiting, seen = [producer(node.input[_INDEXES[node.op]])], set()
            while waiting:
                name = waiting.pop()
                source = graph.nodes[name]
                if name not in seen and source.op not in ("Shape", "Size", *_INDEXES):
                    seen.add(name)
                    ranges[name] = 0, min(size, ranges.get(name, (0, size))[1])
                    waiting += map(producer, source.input)
    return ranges


def _table_size(graph: FrozenGraph, node: tf.compat.v1.NodeDef) -> int | None:
    def constant(index: int) -> int | None:
        value = tf.get_static_value(graph.imported.get_tensor_by_name(node.input[index]))
        return None if value is None else int(value)

    if node.op == "OneHot":
        return constant(1)
    shape = graph.imported.get_tensor_by_name(node.input[0]).shape
    axis = (constant(2) or 0) if node.op == "GatherV2" else 0
    return (shape.rank and shape[axis]) or 10


def _words(graph: FrozenGraph) -> list[bytes]:
    """Return some text, much of it known to the model's tables."""
    fills = (node for node in graph.nodes.values() if node.op == "LookupTableImportV2")
    keys = [graph.value(producer(node.input[1])).ravel()[:20] for node in fills]
    known = [key for own in keys for key in own if isinstance(key, bytes)]
    return [*_WORDS, *known, *map(b" ".join, itertools.pairwise(known))]


def _are_finite(results: Call) -> bool:
    inexact = (array for array in results if numbers.is_inexact(array.dtype))
    return all(np.isfinite(numbers.widen(array)).all() for array in inexact)
