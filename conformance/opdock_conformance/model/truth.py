"""What a model should give, and whether a difference from that is more than rounding."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from opdock import Array, Tolerance
from opdock.extend import Run
from opdock.extend.models import FrozenGraph, PlainSession, producer, widened
from opdock.extend.testing import excess, mismatch_at, numbers, typical_size
from opdock_conformance import progress
from opdock_conformance.oracle.failures import Failure

Call = Sequence[Array]
"""An array for each input, or for each output."""

RELATIVE = 2e-5
"""Of each element, or four units in the last place if its dtype is coarser."""
OF_THE_TENSOR = 2e-6
"""Of the size that nine tenths of the tensor's elements stay below."""
TIMES_OWN_ERROR = 10
TIMES_SPREAD = 4
_DRAWS, _DRAWS_AT_JUMPS = 4, 24
_SMALLEST = 1e-30
"""Runtimes flush tiny numbers to zero, at different points."""
_ENOUGH_ROWS, _SMALL_CHANNEL = 8, 0.01
_MAX_NARROW_OPS = 8
_JUMPS = (
    *("Angle", "Arg", "Atan2", "Bucketize", "Ceil", "CombinedNon", "CTC", "Equal", "FakeQuant"),
    *("Floor", "Greater", "Histogram", "InTopK", "Less", "LowerBound", "MaxPoolWithArgmax", "Mod"),
    *("NonMax", "NotEqual", "Quantize", "Range", "Rint", "Round", "Sign", "TopK", "Truncate"),
    *("Unique", "UpperBound", "Where"),
)
"""The starts of the names of ops whose result may jump when a float changes a little."""


def with_state(run: Run, state: Sequence[Array]) -> Run:
    """Return a function of a graph's own inputs, which hands its state from call to call."""
    latest = list(state)

    def call(arrays: Call) -> Call:
        results = list(run([*arrays, *latest]))
        own = len(results) - len(latest)
        latest[:] = results[own:]
        return results[:own]

    return call


class Truth:
    """TensorFlow's results for a series of calls. float64 runs only once a result differs."""

    def __init__(self, graph: FrozenGraph, tolerance: Tolerance | None = None) -> None:
        self.graph, self._tolerance = graph, tolerance
        self.feeds: list[Call] = []
        """Of each call, the inputs and the state."""
        self.results: list[Call] = []
        self.remarks: dict[str, None] = {}
        """What was excused."""
        self.needs_finite = False
        """Whether to judge only finite elements, as for inputs that may lie outside the domain."""
        self._state = list(graph.state)
        self._session = PlainSession(graph)
        self._narrow: set[str] = set()
        self._wide: dict[bool, PlainSession] = {}
        self._runs: dict[tuple[int, int], Call | None] = {}

    @property
    def calls(self) -> list[Call]:
        return [feed[: len(self.graph.own_inputs)] for feed in self.feeds]

    def add(self, call: Call, keeps: Callable[[Call], bool] = lambda results: True) -> bool:
        """Run one more call, unless `keeps` turns its results down. Raises TensorFlow's errors."""
        with progress.of_the_reference():
            results = self._session([*call, *self._state])
        own = len(self.graph.own_outputs)
        if is_kept := keeps(results):
            self.feeds.append([*call, *self._state])
            self.results.append(results[:own])
            self._state = results[own:]
        return is_kept

    @functools.cached_property
    def random_outputs(self) -> set[int]:
        """Their values cannot be compared. Dropout that is turned off makes none random."""
        drawn = self._behind("Random", "Multinomial", "TruncatedNormal")
        varying = self._behind("StatelessRandom", "StatelessMulti", "StatelessTruncated")
        if not drawn:
            return varying
        for feed, first in zip(self.feeds, self.results, strict=True):
            for _ in range(_DRAWS):
                again = self._session(feed)
                varying |= {i for i in drawn if again[i].tobytes() != first[i].tobytes()}
        return varying

    def _behind(self, *words: str) -> set[int]:
        """Return the outputs that depend on an op with one of these in its name."""
        found = {k for k, ops in self._ops.items() if any(w in op for w in words for op in ops)}
        if not found:
            return set()
        for name, node in self.graph.nodes.items():
            if found.intersection(map(producer, node.input)) and node.op != "Shape":
                found.add(name)
        return {i for i, p in enumerate(self.graph.own_outputs) if producer(p.tensor) in found}

    def failures(self, call: int, results: Call) -> Iterator[tuple[int, Failure]]:
        """Yield each wrong output's index with its failure."""
        if len(results) != len(self.results[call]):
            count = f"{len(results)} outputs, expected {len(self.results[call])}"
            yield 0, Failure(f"it gives {count}", "shape")
            return
        for index, got in enumerate(results):
            if failure := self._failure(call, index, np.asarray(got)):
                yield index, failure

    def _failure(self, call: int, index: int, got: Array) -> Failure | None:
        name, own = self.graph.outputs[index].name, self.results[call][index]
        if got.dtype != own.dtype:
            return Failure(f"`{name}` is {got.dtype}, expected {own.dtype}", "shape", name)
        is_random = index in self.random_outputs
        if got.shape == own.shape and (is_random or self._is_near(got, own)):
            return None
        exact = (self._run(call, 0) or self.results[call])[index]
        if got.shape != own.shape:
            others = [exact, *self._rounded(call, index)]
            if any(got.shape == other.shape for other in others) or (is_random and self._has_jumps):
                self.remarks[f"`{name}` has another shape, which rounding decides."] = None
                return None
            return Failure(f"`{name}` has shape {got.shape}, expected {own.shape}", "shape", name)

        exact = exact if exact.shape == own.shape else own
        allowed = self._allowed(own, exact)
        wrong = self._wrong(got, own, exact, allowed)
        for other in self._rounded(call, index) if wrong.any() else ():
            if other.shape == own.shape:
                allowed = np.maximum(allowed, _distance(other, exact) * self._times_spread(own))
                wrong = np.where(
                    got == other, 0, np.minimum(wrong, self._wrong(got, own, exact, allowed))
                )
            if not wrong.any():
                break
        if wrong.any():
            mismatch = mismatch_at(f"`{name}`", int(np.argmax(wrong)), got, exact, allowed)
            return Failure.of_element(mismatch, name, typical_size(np.nan_to_num(exact)))
        self._remark(index, got, own)
        return None

    def _remark(self, index: int, got: Array, own: Array) -> None:
        name, tensor = self.graph.outputs[index][:2]
        is_large = got.dtype.kind in "iubO" or _distance(got, own).max() > 1e-3 * _bulk(own)
        if is_large and any(map(self._jumps, self.graph.upstream([tensor]))):
            self.remarks[f"`{name}` differs where rounding decides at a jump, as in a tie."] = None
        elif is_large:
            self.remarks[f"`{name}` differs, but the model magnifies rounding as much."] = None

    def _is_near(self, got: Array, own: Array) -> bool:
        return not self._wrong(got, own, own, self._allowed(own, own)).any()

    def _wrong(self, got: Array, own: Array, exact: Array, allowed: Array) -> Array:
        """Return each element's error over the allowed one, and 0 where it is right."""
        if got.dtype.kind in "iu":
            return np.where((got == own) | (got == exact) | _is_within(got, exact, allowed), 0, 1.0)
        if not numbers.is_inexact(got.dtype):
            return np.where((got == own) | (got == exact), 0, 1.0)
        is_finite = [np.isfinite(numbers.widen(array)) for array in (own, exact)]
        is_open = ~(is_finite[0] & is_finite[1]) if self.needs_finite else np.not_equal(*is_finite)
        return np.where(is_open, 0, excess(got, exact, allowed))

    def _allowed(self, own: Array, exact: Array) -> Array:
        if not numbers.is_inexact(own.dtype) or not own.size:
            return np.zeros(own.shape)
        size, own_error = _distance(exact, np.zeros(())), _distance(own, exact)
        usual_size, usual_error = np.asarray(_bulk(size)), np.asarray(_bulk(own_error))
        if own.ndim > 1 and own.size >= _ENOUGH_ROWS * own.shape[-1]:
            # A channel of small numbers, such as scores beside boxes, has a scale of its own.
            of_channels = _bulk(size, per_channel=True)
            is_small = (of_channels > 0) & (of_channels < _SMALL_CHANNEL * usual_size)
            usual_size = np.where(is_small, of_channels, usual_size)
            usual_error = np.where(is_small, _bulk(own_error, per_channel=True), usual_error)
        if self._tolerance:
            rtol, atol = self._tolerance
            stated = atol + rtol * np.maximum(size, typical_size(size))
        else:
            rtol = max(RELATIVE, 4 * numbers.epsilon(numbers.name_of(own.dtype)))
            stated = rtol * (size + usual_size * OF_THE_TENSOR / RELATIVE) + _SMALLEST
        return np.asarray(stated + TIMES_OWN_ERROR * np.maximum(own_error, usual_error))

    def _times_spread(self, own: Array) -> int:
        return TIMES_SPREAD if numbers.is_inexact(own.dtype) else 1

    def _rounded(self, call: int, index: int) -> Iterator[Array]:
        """Yield the output as it may come out when each op rounds in another way."""
        for draw in range(_DRAWS_AT_JUMPS if self._has_jumps else _DRAWS):
            if results := self._run(call, draw + 1):
                yield results[index]

    def _run(self, call: int, draw: int) -> Call | None:
        """Return a call's results in float64, exact in draw 0. None says that it raised."""
        if (call, draw) not in self._runs:
            feed = self.feeds[call]
            if self.graph.state and call and (earlier := self._run(call - 1, draw)):
                own = len(self.graph.own_outputs)
                feed = [*self.calls[call], *earlier[own:]]
            with progress.of_the_reference():
                self._runs[call, draw] = self._run_widened(feed, rounds=draw > 0)
        return self._runs[call, draw]

    def _run_widened(self, feed: Call, rounds: bool) -> Call | None:
        while True:
            if rounds not in self._wide:
                self._wide[rounds] = PlainSession(widened(self.graph, self._narrow, rounds))
            try:
                return self._wide[rounds](feed)
            except tf.errors.OpError as error:  # Its float64 kernel may lack a layout.
                op = error.node_def.op if error.node_def else None
                if rounds or not op or op in self._narrow or len(self._narrow) >= _MAX_NARROW_OPS:
                    return None
                self._narrow.add(op)
                self._wide.clear()

    @functools.cached_property
    def _ops(self) -> dict[str, list[str]]:
        graph = self.graph
        return {name: [n.op for n in graph.within(node)] for name, node in graph.nodes.items()}

    @functools.cached_property
    def _has_jumps(self) -> bool:
        return any(map(self._jumps, self.graph.nodes.values()))

    def _jumps(self, outer: Any) -> bool:
        """Whether a tiny change of a float may change the node's result by much."""
        library = self.graph.library
        for node in self.graph.within(outer):
            is_cut = node.op == "Cast" and not _is_inexact(library.output_types(node)[0])
            if (is_cut or node.op.startswith(_JUMPS)) and any(
                map(_is_inexact, library.input_types(node))
            ):
                return True
        return False


def cause_of(error: Exception) -> str:
    """Return one line of a Session's error, without the stack that made the node."""
    text = str(getattr(error, "message", error)).partition("Original stack trace")[0]
    text = re.sub(r"(?s).*\nNode: '([^\n]*)'\n", r"in \1: ", text)
    return text.strip().partition("\n")[0][:300]


def _is_inexact(dtype: int) -> bool:
    return bool(tf.as_dtype(dtype).is_floating or tf.as_dtype(dtype).is_complex)


def _is_within(got: Array, exact: Array, allowed: Array) -> Array:
    return np.asarray((allowed > 0) & (_distance(got, exact) <= allowed))


def _distance(first: Array, second: Array) -> Array:
    """It is 0 where one is not finite, or no number."""
    if first.dtype.kind in "bO":
        return np.zeros(first.shape)
    wide = np.complex128 if first.dtype.kind == "c" else np.float64
    with np.errstate(all="ignore"):
        return np.asarray(np.nan_to_num(np.abs(first.astype(wide) - second.astype(wide)), posinf=0))


def _bulk(array: Array, per_channel: bool = False) -> Array:
    """The size that nine tenths of the elements stay below, so that an outlier hides nothing."""
    sizes = _distance(array, np.zeros(())).reshape(-1, array.shape[-1] if per_channel else 1)
    found = np.quantile(sizes, 0.9, axis=0, method="lower")
    return np.asarray(found if per_channel else found[0])
