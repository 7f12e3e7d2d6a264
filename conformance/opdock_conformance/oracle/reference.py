"""What the reference says a case should give."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from opdock import Array, Invocation
from opdock.extend import Arg
from opdock.extend.testing import Arguments, numbers
from opdock_conformance import progress
from opdock_conformance.oracle.arrays import Observation
from opdock_conformance.oracle.failures import KitError
from opdock_conformance.sampling.cases import Case, as_kernels_get_it
from opdock_conformance.subject.subject import Subject

NUDGES = 8
SLACK_FACTOR = 4.0
_PROBE_STEP = 1e-9
"""The relative step with which the reference's slope is measured."""


class Oracle:
    """The reference's results for one case, by label: the outputs and the variables' new values."""

    def __init__(self, subject: Subject, case: Case) -> None:
        self.subject, self.case = subject, case
        self.inputs = {
            label: array
            for name, arg in subject.schema.input_args.items()
            for label, array in arg.labelled(case.inputs[name])
        }

    @functools.cached_property
    def call(self) -> Invocation:
        """The validated call. Only a declared op has one."""
        return Invocation.of_arrays(self.subject.schema, self.case.attrs, self.case.inputs)

    @functools.cached_property
    def attrs(self) -> Mapping[str, Any]:
        """Every attribute, inferred ones too."""
        if self.subject.is_declared:
            return self.call.attrs
        attrs = {**self.case.all_attrs(self.subject.schema), **self.subject.all_types}
        return {name: as_kernels_get_it(value) for name, value in attrs.items()}

    @functools.cached_property
    def expected(self) -> Observation:
        return self.evaluate({})

    @functools.cached_property
    def inexact_inputs(self) -> Observation:
        """In float64 or complex128."""
        inputs = self.inputs.items()
        return {k: numbers.widen(array) for k, array in inputs if numbers.is_inexact(array.dtype)}

    def arguments(self, replaced: Mapping[str, Array] | None = None) -> Arguments:
        """The reference's arguments, with copies of the inputs, some of them perhaps replaced."""
        arrays = {**self.inputs, **self.inexact_inputs, **(replaced or {})}
        inputs = {
            arg.name: arg.value_of([numbers.widen(arrays[label]) for label in labels])
            for arg, labels in self._labels
        }
        return Arguments(inputs, *self._attrs_and_inferred)

    @functools.cached_property
    def shared_arguments(self) -> Arguments:
        """For a comparison, which only reads them."""
        return self.arguments()

    def evaluate(self, replaced: Mapping[str, Array]) -> Observation:
        """The results with some inputs replaced."""
        return self.results_of(self.arguments(replaced))

    def results_of(self, arguments: Arguments) -> Observation:
        """Run the reference. Opaque outputs are left out."""
        schema, reference = self.subject.schema, self.subject.spec.reference
        assert reference is not None
        try:
            with progress.of_the_reference(), np.errstate(all="ignore"):
                outputs = schema.structure(arguments.pass_to(reference))
        except Exception as error:
            raise KitError(f"the reference raised {type(error).__name__}: {error}") from error
        results = list(zip(schema.output_args.values(), outputs, strict=True))
        results += [
            (arg, arguments.inputs[name]) for name, arg in schema.input_args.items() if arg.resource
        ]
        return {
            label: np.asanyarray(array, object if isinstance(array, bytes) else None)
            for arg, value in results
            if value is not None and not arg.is_opaque(self.attrs)
            for label, array in arg.labelled(value)
        }

    def fits_dtypes_of(self, got: Observation) -> bool:
        """Whether every inexact result is finite in the dtype that the kernel gave it."""
        return all(
            (np.abs(np.ma.filled(array, 0)) <= numbers.float_format(dtype).largest).all()
            for label, array in self.expected.items()
            if label in got and numbers.is_inexact(dtype := numbers.name_of(got[label].dtype))
        )

    def nudged(self, trial: int, ulps: float = 1.0) -> Observation:
        """The inexact inputs in float64, each element moved by as much as its own dtype rounds.

        An odd trial moves them the opposite way from the trial before it.
        """
        rng = self.case.rng(100 + trial // 2)
        step = ulps if trial % 2 else -ulps
        return {
            label: np.asarray(
                numbers.widen(array)
                * (1 + step * numbers.epsilon(array.dtype) * rng.choice([-1, 1], array.shape))
            )
            for label, array in self.inputs.items()
            if numbers.is_inexact(array.dtype)
        }

    def dependents(self, label: str, chosen: Callable[[Array], Array]) -> Array:
        """The elements of a result that change with the chosen elements of the inexact inputs."""
        masks = {name: chosen(array) for name, array in self.inexact_inputs.items()}
        if not any(mask.any() for mask in masks.values()):
            return np.zeros((), bool)

        def result_with(value: float) -> Array:
            inputs = {k: np.where(masks[k], value, a) for k, a in self.inexact_inputs.items()}
            return np.asarray(np.ma.filled(self.evaluate(inputs)[label], 0))

        # A comparison may drop a NaN, where it would notice numbers that are far apart.
        ordinary = result_with(0.7)
        others = map(result_with, (np.nan, 1.3, -1e6, 1e6))
        changes = [
            (other != ordinary) & ~(np.isnan(other) & np.isnan(ordinary)) for other in others
        ]
        return np.asarray(np.logical_or.reduce(changes))

    def slack(self, label: str) -> Array:
        """Extra tolerance: how far the reference moves when its inputs are rounded.

        It is worked out from the slope at the inputs themselves. So it is zero at a jump, at a
        kink, and where the result is not finite.
        """
        if label not in self.expected:
            return np.zeros(())
        centre = np.ma.filled(self.expected[label], 0)
        slack = np.zeros(centre.shape)
        with np.errstate(all="ignore"):
            for below, above in self._probes:
                down, up = (np.ma.filled(side[label], 0) - centre for side in (below, above))
                is_smooth = np.abs(up + down) <= 0.1 * np.abs(up - down)
                move = np.abs(up - down) / 2 / self._probe_ulps
                slack = np.fmax(slack, np.where(is_smooth & np.isfinite(move), move, 0))
        return SLACK_FACTOR * slack

    @functools.cached_property
    def _labels(self) -> list[tuple[Arg, list[str]]]:
        args, inputs = self.subject.schema.input_args.values(), self.case.inputs
        return [(arg, [label for label, _ in arg.labelled(inputs[arg.name])]) for arg in args]

    @functools.cached_property
    def _attrs_and_inferred(self) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        inferred = self.subject.schema.inferred
        return (
            {name: value for name, value in self.attrs.items() if name not in inferred},
            {name: value for name, value in self.attrs.items() if name in inferred},
        )

    @functools.cached_property
    def _probe_ulps(self) -> float:
        inexact = [a.dtype for a in self.inputs.values() if numbers.is_inexact(a.dtype)]
        return _PROBE_STEP / max(map(numbers.epsilon, inexact), default=1.0)

    @functools.cached_property
    def _probes(self) -> list[tuple[Observation, Observation]]:
        results = [self.evaluate(self.nudged(trial, self._probe_ulps)) for trial in range(NUDGES)]
        return list(zip(results[::2], results[1::2], strict=True))
