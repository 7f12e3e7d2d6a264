"""Each output's gradient on its own, against central differences of the float64 reference."""

import functools
from collections.abc import Iterator, Mapping

import numpy as np

from opdock import Arg, Array, Tolerance, TypeAttr
from opdock_conformance import execution
from opdock_conformance.checks.probe import Probe
from opdock_conformance.compare import (
    Failure,
    Observation,
    allowance,
    mismatch,
    root_mean_square,
    widen,
)
from opdock_conformance.oracle import NUDGES, SLACK_FACTOR, Oracle
from opdock_conformance.sampling.cases import Case
from opdock_conformance.sampling.recipes import Recipe, Recipes
from opdock_conformance.subject import Subject

STEP = 1e-6
DIRECTIONS = 2
CHUNK = 32
FLOOR = Tolerance(rtol=1e-6, atol=1e-7)
"""What central differences can tell in float64."""
BACKWARD_FACTOR = 4.0
"""A backward pass adds its own rounding to that of the forward pass."""


def probes(subject: Subject) -> Iterator[Probe]:
    for arg in differentiable_outputs(subject):
        run = functools.partial(_check, output=arg.name)
        yield Probe(f"gradients.{arg.name}", run, _recipes, every_dtype=True)


def differentiable_outputs(subject: Subject) -> list[Arg]:
    def is_real(arg: Arg) -> bool:
        attr = subject.schema.attributes.get(arg.dtype)
        dtypes = attr.allowed if isinstance(attr, TypeAttr) else (arg.dtype,)
        always_opaque = arg.opaque is not None and not arg.opaque.when
        floats = [d for d in ((subject.dtype,) if arg.dtype == "T" else dtypes) if "float" in d]
        return bool(floats) and not always_opaque and not arg.resource

    if not subject.spec.differentiable or not any(map(is_real, subject.schema.input_args.values())):
        return []
    return [arg for arg in subject.schema.output_args.values() if is_real(arg)]


def upstream_of_all(subject: Subject, case: Case, expected: Observation) -> Observation:
    """A random gradient for every differentiable output."""
    names = {arg.name for arg in differentiable_outputs(subject)}
    labels = [label for label in expected if label.partition("[")[0] in names]
    return execution.upstream_for(expected, labels, subject.dtype, case.rng(1))


def gradient_tolerance(subject: Subject, dtype: str) -> Tolerance:
    scaled = (BACKWARD_FACTOR * bound for bound in subject.tolerance(dtype))
    return Tolerance(*map(max, scaled, FLOOR))


def _recipes(subject: Subject, recipes: Recipes) -> Iterator[Recipe]:
    yield recipes.default()
    yield from recipes.together()
    if subject.is_thorough:
        yield from recipes.each_value()
        yield recipes.all_sizes(1)
    if subject.is_full:
        yield from recipes.pairs(limit=12)


def _check(subject: Subject, case: Case, output: str) -> None:
    key = ("differences", repr(case.recipe))
    if key not in subject.memo:  # All outputs share the cases, and so the reference's work.
        subject.memo[key] = _Differences(Oracle(subject, case), case)
    differences: _Differences = subject.memo[key]
    is_first = subject.memo.setdefault("first case", key) == key
    # Independent upstream gradients cannot cancel each other's errors, so one backward pass
    # clears all outputs. In the quick profile only the first case tries each regardless.
    if not subject.is_full and not (is_first and subject.is_thorough):
        if differences.all_pass is None:
            differences.all_pass = _passes_jointly(subject, case, differences)
        if differences.all_pass:
            return
    _judge(subject, case, differences, [output])


def _passes_jointly(subject: Subject, case: Case, differences: "_Differences") -> bool:
    try:
        _judge(subject, case, differences, [arg.name for arg in differentiable_outputs(subject)])
    except Exception:  # Each output on its own will say which, and why.
        return False
    return True


def _judge(subject: Subject, case: Case, differences: "_Differences", outputs: list[str]) -> None:
    expected, source = differences.oracle.expected, ", ".join(outputs)
    labels = [label for label in expected if label.partition("[")[0] in outputs]
    upstream = execution.upstream_for(expected, labels, subject.dtype, case.rng(1))
    if not upstream:
        return
    try:
        got = execution.eager(subject.builder(case.attrs), case.inputs, subject.device, upstream)
    except LookupError as error:
        raise Failure(f"{source} has no gradient: {error}") from None
    for label, array in differences.oracle.inputs.items():
        name = execution.gradient_label(label)
        if name in got:
            if got[name].shape != array.shape:
                raise Failure(f"{name} has shape {got[name].shape}, expected {array.shape}")
            tolerance = gradient_tolerance(subject, str(array.dtype))
            differences.judge(label, widen(got[name]), upstream, tolerance, f"{name} from {source}")


class _Differences:
    """A few dense directions screen a whole gradient; only if they object is each element tried."""

    def __init__(self, oracle: Oracle, case: Case) -> None:
        self.oracle, self._case = oracle, case
        self.all_pass: bool | None = None
        self._screens: dict[str, list[tuple[Array, Observation]]] = {}

    def judge(
        self, label: str, got: Array, upstream: Observation, tolerance: Tolerance, name: str
    ) -> None:
        finite = np.isfinite(got)
        typical = root_mean_square(got[finite])
        # Rounding errors add up along a direction as the root of its length.
        allowed = 0.5 * np.sqrt(got.size) * (tolerance.atol + tolerance.rtol * typical)
        if finite.all() and all(
            abs(np.vdot(got, direction) - _weighted(slopes, upstream)) <= allowed
            for direction, slopes in self._screen(label)
        ):
            return
        indices = list(np.ndindex(got.shape))
        for start in range(0, len(indices), CHUNK):
            chunk = indices[start : start + CHUNK]
            true = np.array([self._element(label, index, upstream, {}) for index in chunk])
            errors = np.nan_to_num(np.abs([got[index] for index in chunk] - true), nan=np.inf)
            limits = allowance(true, tolerance, typical)
            for at in np.argsort(-errors / limits):
                if errors[at] <= limits[at]:
                    break
                limit = limits[at] + self._slack(label, chunk[at], upstream, true[at])
                if errors[at] > limit:
                    raise mismatch(name, chunk[at], got[chunk[at]], true[at], limit)

    def _screen(self, label: str) -> list[tuple[Array, Observation]]:
        if label not in self._screens:
            shape, rng = self.oracle.inputs[label].shape, self._case.rng(2)
            directions = [
                rng.uniform(0.5, 1.5, shape) * rng.choice([-1, 1], shape) for _ in range(DIRECTIONS)
            ]
            self._screens[label] = [(d, self._slopes(label, d, {})) for d in directions]
        return self._screens[label]

    def _slopes(self, label: str, direction: Array, at: Mapping[str, Array]) -> Observation:
        centre = widen(at.get(label, self.oracle.inputs[label]))
        above, below = (
            self.oracle.evaluate({**at, label: np.asarray(centre + step * direction)})
            for step in (STEP, -STEP)
        )
        floats = (name for name in above if above[name].dtype.kind == "f")
        return {name: np.ma.filled((above[name] - below[name]) / (2 * STEP), 0) for name in floats}

    def _element(
        self, label: str, index: tuple[int, ...], upstream: Observation, at: Mapping[str, Array]
    ) -> float:
        direction = np.zeros(self.oracle.inputs[label].shape)
        direction[index] = 1
        return _weighted(self._slopes(label, direction, at), upstream)

    def _slack(
        self, label: str, index: tuple[int, ...], upstream: Observation, true: float
    ) -> float:
        """Large where rounding can put a kernel on the other side of a clamp or a relu."""
        points = (self.oracle.nudged(trial, ulps=2) for trial in range(NUDGES))
        moves = (abs(self._element(label, index, upstream, point) - true) for point in points)
        return SLACK_FACTOR / 2 * max(moves)


def _weighted(slopes: Observation, upstream: Observation) -> float:
    return float(sum(np.vdot(widen(weights), slopes[label]) for label, weights in upstream.items()))
