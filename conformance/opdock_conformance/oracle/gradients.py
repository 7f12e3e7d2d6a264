"""The true gradient, from finite differences of the float64 reference.

The loss is the real part of the inner product of each output with its upstream gradient. The
gradient of a complex input holds the loss's derivatives by its real and its imaginary part, which
is TensorFlow's convention.

A whole gradient would take two runs of the reference for each element. So it is first compared
along a few directions, each of which takes one or two. Only where one of them disagrees are single
elements compared, and only a single element can fail the kernel.
"""

import functools
import itertools
from collections.abc import Iterator, Mapping

import numpy as np

from opdock import Array, Tolerance
from opdock.extend.testing import Mismatch, numbers
from opdock_conformance.oracle.arrays import Observation, gradient_label, tensor_name
from opdock_conformance.oracle.failures import Failure, KitError
from opdock_conformance.oracle.reference import NUDGES, Oracle
from opdock_conformance.oracle.ulps import unit_at, working_epsilon

STEP = 1e-6
COARSE_STEP = 1e-4
"""For a second opinion: beside a large result, such as a long sum, `STEP` drowns in rounding."""
FEW_ELEMENTS = 24
"""Up to this many, all elements are compared once a direction disagrees."""
MANY_ELEMENTS = 10_000
"""From here on a run of the reference is slow, and a fault spoils too many elements to cancel."""
SEARCHES = 3
"""How many suspect elements are looked for along one direction."""
DIRECTION_MARGIN = 0.25
"""The share of its tolerance that each element may use before a direction disagrees."""
BIAS_MARGIN = 1 / 64
"""The share of the tolerance by which all elements may be off in the same way."""
TERMS_SHARE = 1 / 16
"""Where a gradient's terms cancel, its tolerance is relative to this share of their sizes."""
LONG_SUM = 64
SUM_ROUNDINGS = 16
"""The error of a long sum, in roundings of the sum of its terms' sizes."""


class TrueGradient:
    """Compares a kernel's gradient of one input with the reference's."""

    def __init__(
        self, oracle: Oracle, label: str, upstream: Observation, got: Array, tolerance: Tolerance
    ) -> None:
        self.oracle, self._label, self._tolerance = oracle, label, tolerance
        self._upstream = {name: numbers.widen(array) for name, array in upstream.items()}
        self._input = numbers.widen(oracle.inputs[label])
        # From here on a complex element counts as two real ones.
        self._got = numbers.widen(got).reshape(-1).view(np.float64)
        self._is_finite = np.isfinite(self._got)
        self._finite_got = np.where(self._is_finite, self._got, 0)
        self._typical = numbers.root_mean_square(self._got)
        self._dtype = numbers.name_of(got.dtype)
        self._largest = numbers.float_format(self._dtype).largest
        # Differences cannot tell the last digits of float64, nor those of a second derivative.
        self._is_measurable = type(oracle) is Oracle and numbers.epsilon(self._dtype) > STEP**2

    def failures(self, name: str, only_not_finite: bool = False) -> Iterator[Failure]:
        """A wrong element that is not finite, and the worst of the others. More are too slow."""
        not_finite = map(int, np.flatnonzero(~self._is_finite)[:FEW_ELEMENTS])
        yield from itertools.islice(self._wrong_among(not_finite, name), 1)
        if not only_not_finite:
            yield from itertools.islice(self._wrong_among(self._suspects(), name), 1)

    def is_excused(self, index: int, got: float, allowed: float) -> bool:
        """Whether it lies between the slopes at a kink, or the reference tells no slope."""
        if not np.isfinite(got) and self._is_at_a_pole(index):
            return True  # The upstream gradient there is 0, and 0 times infinity is NaN.
        lowest, highest = self._slopes_nearby(index)
        return lowest - allowed <= got <= highest + allowed or self._is_unspecified_nearby(index)

    def _wrong_among(self, suspects: Iterator[int], name: str) -> Iterator[Failure]:
        """Those that pass only at a kink, or where long sums cancel, count as slack."""
        for index in suspects:
            got, terms = self._got[index], self._slope_terms(self.unit(index))
            true = float(terms.sum())
            size_of_terms = TERMS_SHARE * float(np.abs(terms).sum())
            size = max(abs(true), self._typical, size_of_terms)
            allowed = self._allowed(size)
            if abs(got - true) <= allowed:
                self._note_error(abs(got - true), size)
                continue
            if abs(got - self._coarse_slope(index)) <= allowed:
                continue
            if np.isinf(got) and np.sign(got) * true + allowed > self._largest:
                continue  # The true gradient overflows the dtype.
            is_rounding = abs(got - true) <= allowed + self._rounding_of_long_sums(index)
            if is_rounding or self.is_excused(index, got, allowed):
                self.oracle.subject.tally.slack_elements += 1
                continue
            self._note_error(abs(got - true), size)
            mismatch = self._mismatch(name, index, true, allowed)
            tensor = tensor_name(gradient_label(self._label))
            yield Failure.of_element(mismatch, tensor, max(self._true_typical, size_of_terms))

    # Which elements to compare.

    def _suspects(self) -> Iterator[int]:
        """Finite ones, of which those with the largest errors come first."""
        # So that a right gradient has an error too. Smaller cases give that for less.
        if self._typical and self._is_measurable and self._got.size < MANY_ELEMENTS:
            yield int(np.argmax(np.abs(self._finite_got)))
        for direction in self._directions():
            direction = np.where(self._is_finite, direction, 0)
            for _ in range(SEARCHES):
                if not self._disagrees(direction):
                    break
                if self._got.size <= FEW_ELEMENTS:
                    finite = map(int, np.flatnonzero(self._is_finite))
                    yield from sorted(finite, key=lambda i: -abs(self._error_along(self.unit(i))))
                    return
                index = self._bisect(direction)
                yield index
                direction[index] = 0

    def _directions(self) -> Iterator[Array]:
        """Each has elements of order 1."""
        rng, count = self.oracle.case.rng(2), self._got.size
        signs = (_away_from_zero(rng.uniform(-1, 1, count)) for _ in range(3))
        # Along the gradient itself, a wrong factor adds up where random errors cancel.
        if self._typical:
            yield self._got / self._typical
        yield next(signs)
        if count < MANY_ELEMENTS:
            yield next(signs)
        if count > 4 * FEW_ELEMENTS:  # A wrong tail would be lost among the many right elements.
            is_last = np.zeros(self._input.shape, bool)
            np.moveaxis(is_last, int(np.argmax(is_last.shape)), 0)[-1] = True
            yield next(signs) * np.repeat(is_last.ravel(), count // is_last.size)

    def _disagrees(self, direction: Array) -> bool:
        """Random errors add up as the direction's length does, and a bias as the slope does."""
        scatter = DIRECTION_MARGIN * self._allowed(self._typical) * np.linalg.norm(direction)
        got = self._got_along(direction)
        bias = BIAS_MARGIN * self._tolerance.rtol * abs(got)
        above = self.moved(STEP * direction, {})

        def is_beyond(start: Observation, distance: float) -> bool:
            slope = self._loss_changes(above, start).sum() / distance
            return bool(abs(got - slope) > scatter + bias)

        # Most directions agree already with the rougher slope on one side, which saves a run.
        if not is_beyond(self.oracle.expected, STEP):
            return False
        return is_beyond(self.moved(-STEP * direction, {}), 2 * STEP)

    def _bisect(self, direction: Array) -> int:
        """The element that is found by always following the half with the larger error."""
        indices, error = np.flatnonzero(direction), self._error_along(direction)
        while indices.size > 1:
            first, second = np.array_split(indices, 2)
            part = np.zeros_like(direction)
            part[first] = direction[first]
            in_first = self._error_along(part)
            if abs(in_first) >= abs(error - in_first):
                indices, error = first, in_first
            else:
                indices, error = second, error - in_first
        return int(indices[0])

    def _error_along(self, direction: Array) -> float:
        return self._got_along(direction) - self.slope(direction)

    def _got_along(self, direction: Array) -> float:
        return float(np.dot(self._finite_got, direction))

    # The reference's slopes.

    def slope(self, direction: Array, at: Mapping[str, Array] | None = None) -> float:
        """The loss's derivative along a direction, by central differences."""
        return float(self._slope_terms(direction, at).sum())

    def _slope_terms(
        self, direction: Array, at: Mapping[str, Array] | None = None, step: float = STEP
    ) -> Array:
        """What each output element adds to `slope`."""
        above, below = (self.moved(sign * step * direction, at or {}) for sign in (1, -1))
        return self._loss_changes(above, below) / (2 * step)

    @functools.cached_property
    def _true_typical(self) -> float:
        """About the root mean square of the true gradient, from slopes in random directions."""
        directions = self.oracle.case.rng(3).choice([-1.0, 1.0], (NUDGES, self._got.size))
        slopes = np.array([self.slope(direction) for direction in directions])
        return float(numbers.root_mean_square(slopes) / np.sqrt(self._got.size))

    def _coarse_slope(self, index: int) -> float:
        return float(self._slope_terms(self.unit(index), step=COARSE_STEP).sum())

    def _slopes_nearby(self, index: int) -> tuple[float, float]:
        """The range of the element's slopes on both sides of a kink, and within rounding of one.

        At a kink, such as Relu's at 0 or a tie in Max, any value in this range is right.
        """
        unit = self.unit(index)
        right = self._loss_changes(self.moved(STEP * unit, {}), self.oracle.expected) / STEP
        left = self._loss_changes(self.oracle.expected, self.moved(-STEP * unit, {})) / STEP
        slopes = [float(np.minimum(left, right).sum()), float(np.maximum(left, right).sum())]
        nearby = [*map(self.oracle.nudged, range(NUDGES)), *self._apart_from_the_others(unit)]
        terms = np.array([self._slope_terms(unit, at) for at in nearby])
        # Each result that it may or may not reach has a kink of its own, and any mix is right.
        has_a_kink = (terms == 0).any(axis=0)
        steady, switching = terms[:NUDGES, ~has_a_kink].sum(axis=1), terms[:, has_a_kink]
        slopes.append(float(steady.min() + switching.min(axis=0).sum()))
        slopes.append(float(steady.max() + switching.max(axis=0).sum()))
        return min(slopes), max(slopes)

    def _apart_from_the_others(self, unit: Array) -> list[Observation]:
        """The input, rounded so that the element wins all of its near ties, and loses them."""
        signs = (2 * unit - 1).view(self._input.dtype).reshape(self._input.shape)
        rounding = signs * numbers.epsilon(self._dtype) * np.abs(self._input)
        return [{self._label: np.asarray(self._input + side * rounding)} for side in (1, -1)]

    def _rounding_of_long_sums(self, index: int) -> float:
        """A backward pass may subtract two sums over the results that the element reaches.

        A softmax's does, and what is left may be 0, so that no slope shows how large they were.
        A NaN shows which results it reaches.
        """
        if sum(upstream.size for upstream in self._upstream.values()) <= LONG_SUM:
            return 0.0
        try:
            spoilt = self.moved(np.where(self.unit(index), np.nan, 0), {})
        except KitError:
            return 0.0
        sizes = []
        for label, upstream in self._upstream.items():
            centre = np.ma.filled(self.oracle.expected[label], 0)
            is_reached = np.isnan(np.ma.filled(spoilt[label], 0)) & np.isfinite(centre)
            sizes.append(np.abs(upstream[is_reached] * centre[is_reached]))
        terms = np.concatenate(sizes)
        epsilon = working_epsilon(self._dtype)
        return SUM_ROUNDINGS * epsilon * float(terms.sum()) if terms.size > LONG_SUM else 0.0

    def _is_unspecified_nearby(self, index: int) -> bool:
        """Whether a step makes the reference mask a result, so that it tells no slope."""
        return any(
            (np.ma.getmaskarray(moved[label]) & (upstream != 0)).any()
            for moved in (self.moved(step * self.unit(index), {}) for step in (STEP, -STEP))
            for label, upstream in self._upstream.items()
        )

    def _is_at_a_pole(self, index: int) -> bool:
        """Whether a result is unspecified at this element's value, and on neither side of it."""
        sides = [self.moved(step * self.unit(index), {}) for step in (STEP, -STEP)]
        mask, centre = np.ma.getmaskarray, self.oracle.expected
        return any(
            (mask(centre[label]) & ~mask(sides[0][label]) & ~mask(sides[1][label])).any()
            for label in self._upstream
        )

    def moved(self, offset: Array, at: Mapping[str, Array]) -> Observation:
        start = at.get(self._label, self._input)
        moved = start + offset.view(self._input.dtype).reshape(self._input.shape)
        return self.oracle.evaluate({**at, self._label: np.asarray(moved)})

    def _loss_changes(self, above: Observation, below: Observation) -> Array:
        """What each output element adds to the loss between two sets of results."""
        changes = []
        with np.errstate(all="ignore"):
            for label, upstream in self._upstream.items():
                one, other = above[label], below[label]
                # Arithmetic on masked arrays would take longer than most references.
                change = (upstream.conj() * (np.asarray(one) - np.asarray(other))).real
                is_masked = np.ma.getmask(one) | np.ma.getmask(other)
                changes.append(np.where(np.isfinite(change) & ~is_masked, change, 0).ravel())
        return np.concatenate(changes)

    # Details.

    def _note_error(self, error: float, size: float) -> None:
        if self._is_measurable and np.isfinite(error) and size > STEP:
            self.oracle.subject.tally.note_ulps(float(error / unit_at(size, self._dtype)))

    def _allowed(self, size: float) -> float:
        return self._tolerance.atol + self._tolerance.rtol * size

    def unit(self, index: int) -> Array:
        direction = np.zeros(self._got.size)
        direction[index] = 1
        return direction

    def _mismatch(self, name: str, index: int, true: float, allowed: float) -> Mismatch:
        got, element = float(self._got[index]), index
        if self._input.dtype.kind == "c":
            element, part = divmod(index, 2)
            name = f"the {('real', 'imaginary')[part]} part of {name}"
        position = tuple(int(i) for i in np.unravel_index(element, self._input.shape))
        return Mismatch(name, position, got, true, allowed)


def _away_from_zero(values: Array) -> Array:
    return np.asarray(values + np.copysign(0.5, values))
