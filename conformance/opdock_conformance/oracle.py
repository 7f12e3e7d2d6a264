"""What the reference says a case should give."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from opdock import Array, Invocation
from opdock_conformance.compare import Failure, Observation, epsilon, is_inexact, widen
from opdock_conformance.sampling.cases import Case
from opdock_conformance.subject import Subject

NUDGES = 8
SLACK_FACTOR = 4.0


class Oracle:
    """Inputs and results go by label. Results are the outputs and the variables' new values."""

    def __init__(self, subject: Subject, case: Case) -> None:
        self._subject, self._case = subject, case
        self.call = Invocation.of_arrays(subject.schema, case.attrs, case.inputs)
        self.inputs = {
            label: array
            for name, arg in subject.schema.input_args.items()
            for label, array in arg.labelled(case.inputs[name])
        }

    @functools.cached_property
    def expected(self) -> Observation:
        results = self.evaluate({})
        if self._case.recipe.flavor in ("zeros", "zero_state"):
            return {label: _where_finite(array) for label, array in results.items()}
        return results

    def evaluate(self, replaced: Mapping[str, Array]) -> Observation:
        """The results with some inputs replaced. Opaque outputs are left out."""
        schema, reference = self._subject.schema, self._subject.spec.reference
        assert reference is not None
        arrays = {label: widen(replaced.get(label, a)) for label, a in self.inputs.items()}
        arguments: dict[str, Any] = {}
        for name, arg in schema.input_args.items():
            own = [arrays[label] for label, _ in arg.labelled(self._case.inputs[name])]
            arguments[name] = own if arg.count else own[0]
        try:
            with np.errstate(all="ignore"):
                outputs = schema.structure(reference(**arguments, **self.call.kernel_attrs))
        except Exception as error:
            raise Failure(f"the reference raised {type(error).__name__}: {error}") from error
        results = [*zip(schema.output_args.values(), outputs, strict=True)]
        results += [(arg, arguments[n]) for n, arg in schema.input_args.items() if arg.resource]
        return {
            label: np.asanyarray(array)
            for arg, value in results
            if not arg.is_opaque(self.call.attrs)
            for label, array in arg.labelled(value)
        }

    def nudged(self, trial: int, ulps: float = 1.0) -> Observation:
        """The inputs in float64, each element moved by as much as its own dtype rounds."""
        rng = self._case.rng(100 + trial // 2)
        sign = 1 if trial % 2 else -1
        return {
            label: np.asarray(
                widen(a) * (1 + sign * ulps * epsilon(a.dtype) * rng.choice([-1, 1], a.shape))
            )
            for label, a in self.inputs.items()
            if is_inexact(a.dtype)
        }

    def slack(self, label: str) -> Array:
        """No kernel is held closer to the reference than the reference is to itself."""
        if label not in self.expected:
            return np.zeros(())
        with np.errstate(all="ignore"):
            moves = [np.ma.filled(np.abs(n[label] - self.expected[label]), 0) for n in self._nearby]
        steady = np.isfinite(np.ma.filled(self.expected[label], 0))
        largest = np.nan_to_num(np.max(moves, axis=0), nan=np.inf)
        return np.where(steady, SLACK_FACTOR * largest, 0)

    @functools.cached_property
    def _nearby(self) -> list[Observation]:
        return [self.evaluate(self.nudged(trial)) for trial in range(NUDGES)]


def _where_finite(array: Array) -> Array:
    """What a division by 0 gives is the kernel's choice."""
    if not is_inexact(array.dtype):
        return array
    data = np.ma.getdata(array)
    return np.ma.masked_array(data, np.ma.getmaskarray(array) | ~np.isfinite(data))
